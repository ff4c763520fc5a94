"""The engines of a GPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.serial import Eliminate, Scatter, Serial, Sort, Suppress, Survivors
from onnxjit.compiler.kernels import elimination, forest, nonzero, suppression
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.gpu import (
    attention,
    flash_attention,
    maps,
    rows,
    scatter,
    sort,
    stencil,
    suppress,
)
from onnxjit.compiler.kernels.gpu.gemm import contraction, few_rows, tile_rules
from onnxjit.compiler.kernels.gpu.gemm.panels import in_panels
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling
from onnxjit.compiler.kernels.gpu.scores import Attention
from onnxjit.compiler.kernels.gpu.workgroups import architecture_of, group_size, lanes_of
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.scatter import scatter_run
from onnxjit.compiler.kernels.weights import allows_pairs
from onnxjit.compiler.problems import (
    Chain,
    Contraction,
    Problem,
    Rows,
    SerialWork,
    Stencil,
    parts,
)
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen

_FAST_PAIRS = frozenset({80, 87, 90, 100, 103, 110})
"""The architectures whose tensor cores have at least eight times the rate of their FMAs. On the
others it may be as little as twice, and three products are then slower."""

_ROW_GROUP = 32
"""A work-group whose threads each take a row. Rows take very different times, so small groups waste
the least."""


def tensor_form(problem: Contraction, traits: Traits) -> Form | None:
    """How tensor cores may multiply the operands, if they may."""
    if (dtype := problem.a.memory.dtype) != F32:
        return Form(dtype.name) if dtype.name in traits.tensor_types else None
    if "tf32" in traits.tensor_types:
        return Form.TF32
    has_pairs = "bfloat16" in traits.tensor_types and allows_pairs(problem)
    return Form.PAIRS if has_pairs else None


@frozen()
class _Tiled:
    """The engines that multiply tiles, with or without tensor cores."""

    name: str
    on_tensor_cores: bool

    def forms(self, problem: Contraction | Chain, traits: Traits) -> list[Form]:
        products = (x for x in parts(problem) if isinstance(x, Contraction))
        return [(self.on_tensor_cores and tensor_form(x, traits)) or Form.FMA for x in products]

    def objection(self, problem: Contraction | Chain, traits: Traits) -> str:
        products = [
            x for x in parts(problem) if isinstance(x, Contraction) and self.on_tensor_cores
        ]
        if refused := [x.a.memory.dtype for x in products if not tensor_form(x, traits)]:
            if refused[0] == F32 and architecture_of(traits) >= 80:
                return "the precision asks for FMAs, at least for these weights"
            return f"this device's tensor cores do not take {refused[0]}"
        return ""

    def pays(self, problem: Contraction | Chain, traits: Traits) -> bool:
        return (
            Form.PAIRS not in self.forms(problem, traits) or architecture_of(traits) in _FAST_PAIRS
        )

    def tilings(self, problem: Contraction | Chain, traits: Traits) -> Mapping[str, AnyTiling]:
        if isinstance(problem, Chain):
            return attention.tilings(Attention.of(problem), traits, self.forms(problem, traits))
        return contraction.tilings(problem, traits, *self.forms(problem, traits))

    def options(self, problem: Contraction | Chain, traits: Traits) -> Options:
        if isinstance(problem, Chain):
            return {"tile": tuple(self.tilings(problem, traits))[: contraction.MOST_OFFERED]}
        return contraction.options(problem, traits, *self.forms(problem, traits))

    def accepted(self, problem: Contraction | Chain, traits: Traits) -> Options:
        return {"tile": tuple(self.tilings(problem, traits))}

    def launch(self, problem: Contraction | Chain, traits: Traits, knobs: Knobs) -> Launch:
        forms, copies = self.forms(problem, traits), list[Rows]()
        if isinstance(problem, Chain):
            tile, stages = self.tilings(problem, traits)[knobs["tile"]], Attention.of(problem)
            if not tile_rules.is_staged(traits):
                (keys, scores), (values, mix) = (in_panels(x, tile) for x in problem.products)
                copies, stages = keys + values, stages._replace(scores=scores, mix=mix)
            launch = attention.launch(stages, traits, forms, tile)
        elif tile_rules.is_staged(traits):
            launch = contraction.staged_launch(problem, traits, forms[0], knobs)
        else:
            tile = self.tilings(problem, traits)[knobs["tile"]]
            assert isinstance(tile, Tiling)
            copies, problem = in_panels(problem, tile)
            launch = contraction.direct_launch(problem, tile)
        first = tuple((copy, maps.launch(copy, traits)) for copy in copies)
        return dataclasses.replace(launch, engine=self.name, preparations=first)

    def engine(self) -> Engine:
        return Engine(
            self.name, self.launch, self.options, self.objection, self.pays, self.accepted
        )


class _Flash(_Tiled):
    def objection(self, problem: Contraction | Chain, traits: Traits) -> str:
        assert isinstance(problem, Chain)
        form = self.forms(problem, traits)[0]
        return super().objection(problem, traits) or flash_attention.objection(
            Attention.of(problem), traits, form
        )

    def options(self, problem: Contraction | Chain, traits: Traits) -> Options:
        assert isinstance(problem, Chain)
        return flash_attention.options(
            Attention.of(problem), traits, self.forms(problem, traits)[0]
        )

    def launch(self, problem: Contraction | Chain, traits: Traits, knobs: Knobs) -> Launch:
        assert isinstance(problem, Chain)
        launch = flash_attention.launch(
            Attention.of(problem), traits, self.forms(problem, traits)[0], knobs
        )
        return dataclasses.replace(launch, engine=self.name)


def _groups(traits: Traits, usual: int) -> tuple[int, ...]:
    """The sizes of work-groups that the device allows, with the usual one first."""
    return tuple(dict.fromkeys(min(n, group_size(traits)) for n in (usual, 32, 64, 128, 256)))


def _in_groups(name: str, launch: Callable[..., Launch], usual: int = 256) -> Engine:
    """An engine whose knob is the size of its work-groups."""
    return Engine(
        name,
        lambda problem, _, knobs: launch(problem, **knobs),
        lambda _, traits: {"group": _groups(traits, usual)},
    )


def _scatter(problem: SerialWork, traits: Traits, knobs: Knobs) -> Launch:
    lanes = lanes_of(traits, problem.output.access.memory.dtype, scatter_run(problem))
    few = scatter.in_order(problem, lanes, min(group_size(traits), _ROW_GROUP))
    return few if traits.serial else scatter.in_parallel(few, **knobs)


def _scatter_options(problem: SerialWork, traits: Traits) -> Options:
    return {} if traits.serial else {"group": _groups(traits, 256), "few_steps": (16, 4, 64, 256)}


def _serial(op: Serial, traits: Traits) -> Engine:
    """Where a work-group's threads take turns, it is no use that they share a row."""
    match op:
        case Scatter():
            return Engine("scatter", _scatter, _scatter_options)
        case Sort():
            return _in_groups("sort", sort.heap_sort if traits.serial else sort.sort)
        case Suppress():
            launch = functools.partial(suppress.launch, is_strict=traits.has_strict_barriers)
            return _in_groups("suppress", launch)
        case Survivors():
            return _in_groups("nonzero", suppression.survivors)
        case Eliminate():
            return _in_groups("eliminate", elimination.launch, _ROW_GROUP)
        case Forest():
            return _in_groups("forest", forest.launch, 64)
    return _in_groups("nonzero", nonzero.launch)


def engines_for(problem: Problem, traits: Traits) -> list[Engine]:
    match problem:
        case Rows(reduced=()):
            engines = [Engine("map", lambda x, on, _: maps.launch(x, on))]
        case Rows():
            engines = [Engine("rows", lambda x, on, _: rows.launch(x, on))]
        case Stencil():
            name = "depthwise" if problem.weights else "pool"
            engines = [Engine(name, lambda x, on, _: stencil.launch(x, on))]
        case SerialWork():
            engines = [_serial(problem.op, traits)]
        case Contraction():
            name = "conv" if problem.windows else "matmul"
            engines = [few_rows.ENGINE] * (name == "matmul") + _in_order(traits, (_Tiled, name))
        case Chain():
            engines = _in_order(traits, (_Flash, "flash_attention"), (_Tiled, "attention"))
        case _:
            raise AssertionError(f"{type(problem).__name__} is made for the CPU alone")
    return engines


def _in_order(traits: Traits, *kinds: tuple[type[_Tiled], str]) -> list[Engine]:
    """Each kind of engine on tensor cores, if the device has them, and then each without."""
    prefixes = ("tensor_", "") if traits.tensor_types else ("",)
    return [kind(x + name, bool(x)).engine() for x in prefixes for kind, name in kinds]
