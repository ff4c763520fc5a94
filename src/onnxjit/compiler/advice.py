"""Finds out whether another `precision` would make a model faster, for `explain` to say."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.formats import FORMATS, Format
from onnxjit.compiler.kernels.engine import EngineChoice
from onnxjit.compiler.problems import Contraction, FusedModel, Problem, parts
from onnxjit.plan import dims

_FEWEST_PRODUCTS = 1 << 22


def advice_on_half(
    program: FusedModel, sites: Sequence[DeviceTarget], formats: frozenset[Format]
) -> str:
    """A sentence, if "half" would give the largest product an engine that it cannot have now."""
    problems = (x for x in program.work if isinstance(x, Problem))
    products = [x for one in problems for x in parts(one) if isinstance(x, Contraction)]
    largest = max(products, key=_size, default=None)
    if formats != FORMATS["float32"] or not largest or _size(largest) < _FEWEST_PRODUCTS:
        return ""
    largest, family = replace(largest, takes_pairs=False), sites[largest.body.device].family
    menus = (family.menu(largest.under(x)) for x in (formats, FORMATS["half"]))
    now, then = (menu.resolve(EngineChoice())[0].name for menu in menus)
    return 'With precision "half", its products would be faster and less exact.' * (now != then)


def _size(product: Contraction) -> int:
    return dims.hint(dims.product(product.body.shape) * product.depth)
