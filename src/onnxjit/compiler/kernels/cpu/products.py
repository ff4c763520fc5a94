"""Makes engines of the micro-kernels, and asks them in which format producers should write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels import catalog
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import geometry
from onnxjit.compiler.kernels.cpu.winograd import forms as winograd
from onnxjit.compiler.kernels.engine import Engine, Options
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import Contraction, Problem, parts
from onnxjit.compiler.target import Target


def engine(
    kind: type[MicroKernel],
    noun: str,
    launch: Callable[..., Launch],
    options: Callable[[type[MicroKernel], Any, Target], Options] = lambda *_: {},
) -> Engine:
    """The engine that multiplies all of a problem's products with this kind of micro-kernel.

    `launch` takes the engine's name and the kind first, and `options` the kind.
    """

    def objection(problem: Problem, target: Target) -> str:
        return next(filter(None, (kind.objection(x, target) for x in _products(problem))), "")

    def pays(problem: Problem, target: Target) -> bool:
        share = winograd.share(problem, target) if isinstance(problem, Contraction) else 1
        return kind.pays(list(map(geometry, _products(problem))), target, share)

    name = kind.prefix + noun
    own = functools.partial(launch, name, kind), functools.partial(options, kind)
    return Engine(name, *own, objection, pays)


def _products(problem: Problem) -> Sequence[Contraction]:
    return [part for part in parts(problem) if isinstance(part, Contraction)]


def wanting(form: Format, problem: Contraction, target: Target) -> list[type[MicroKernel]]:
    """Those that want the producer to write float32 rows in this format, for constant weights."""
    kinds = catalog.serving(Use.CONV if problem.windows else Use.MATMUL)
    able = (kind for kind in kinds if not kind.objection(problem, target))
    shape, share = geometry(problem), winograd.share(problem, target)
    return [kind for kind in able if kind.from_producer(shape, target, share) is form]
