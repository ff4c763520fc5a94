"""The engines `matmul` and `conv`, with or without tensor cores: a work-group for each tile.

Where the tiles are too few, several work-groups take a part of the depth each. A second phase adds
their sums in the order of the parts, so the bits are the same in every run.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import U32
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.gpu.gemm import tile_rules
from onnxjit.compiler.kernels.gpu.gemm.direct_tile import Direct
from onnxjit.compiler.kernels.gpu.gemm.epilogue import Epilogue, TileWriter, put
from onnxjit.compiler.kernels.gpu.gemm.operands import Gemm, staged_strides, steps_of
from onnxjit.compiler.kernels.gpu.gemm.panels import height_of, terms_of
from onnxjit.compiler.kernels.gpu.gemm.staged_tile import Pipelined, StagedTile
from onnxjit.compiler.kernels.gpu.gemm.tile_rules import Sizes
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling
from onnxjit.compiler.kernels.gpu.workgroups import architecture_of
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    Strided,
    is_positive,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

AUTO = "auto"
"""The value of a knob that leaves the choice to the sizes of each run."""

MOST_OFFERED = 5

_BAND = 16
"""Work-groups go down this many tiles and then across, so that those which run together share their
rows and columns in the cache."""


def _corner(
    k: Code, number: Value, batch: Sequence[Size], epilogue: Epilogue, tiling: AnyTiling
) -> tuple[list[Value], Value, Value]:
    """The batch coordinates, the first row and the first column of the tile of that number."""
    down = (value(k, epilogue.height) + (tiling.height - 1)) // tiling.height
    across = (value(k, epilogue.width) + (tiling.width - 1)) // tiling.width
    *where, item = k.unravel(number, [*values(k, batch), down * across])
    first = item // (across * _BAND) * _BAND
    column, row = k.unravel(item - first * across, [across, (down - first).min(_BAND)])
    return where, (first + row) * tiling.height, column * tiling.width


@frozen()
class DirectKernel:
    plan: Direct
    batch: tuple[Size, ...]

    def write(self, k: Code) -> None:
        plan = self.plan
        plan.multiply(k, *_corner(k, k.group(), self.batch, plan.epilogue, plan.tiling), 0)


@frozen()
class StagedKernel:
    plan: Pipelined
    batch: tuple[Size, ...]
    parts: Size
    partials: Strided | None
    """The sums of each part of each tile, if this kernel may split the depth."""

    def write(self, k: Code) -> None:
        plan, tiling, epilogue = self.plan, self.plan.tiling, self.plan.gemm.epilogue
        if self.partials is None:
            plan.multiply(k, *_corner(k, k.group(), self.batch, epilogue, tiling), plan.words)
            return
        parts, area = value(k, self.parts), tiling.height * tiling.width
        number, part = k.group() // parts, k.group() % parts
        corner = _corner(k, number, self.batch, epilogue, tiling)
        memory, is_first = k.shared("tiles", plan.words, U32), k.phase().eq(0)
        product = StagedTile(k, plan, memory, *corner).add(part, parts, is_first.to(k.index))
        writer, partials = TileWriter(k, epilogue, tiling, *corner), self.partials.at(k)
        writer.write(strips := product.strips(), memory, plan.words, parts.eq(1).to(k.index))

        def added(row: Value, column: Value, span: Span) -> Value:
            first = partials + (number * parts * area + row * tiling.width + column)
            total = k.var(first.load(span))
            for other in k.range(1, parts):
                total.set(OPERATIONS["add"](total.get(), (first + other * area).load(span)))
            return total.get()

        with k.when(is_first & (parts > 1)):
            for strip in strips:
                put(strip, partials + k.group() * area, tiling.width)
        with k.when(~is_first):
            writer.write_rows(k.const(0), tiling.height, added, part, parts, at_once=1)


def sizes_of(problem: Contraction) -> Sizes:
    shape = problem.body.shape
    return Sizes(dims.product(shape[: problem.batch_rank]), height_of(problem), shape[-1])


def tilings(problem: Contraction, traits: Traits, form: Form) -> dict[str, AnyTiling]:
    """The tilings by name, with the likely best first. A name gives the tile and the threads."""
    every = tile_rules.tilings(traits, form, problem.dtype, sizes := sizes_of(problem))
    return {str(x): x for x in tile_rules.ranked(traits, every, sizes)}


def options(problem: Contraction, traits: Traits, form: Form) -> Options:
    tiles = tuple(tilings(problem, traits, form))[:MOST_OFFERED]
    if not tile_rules.is_staged(traits):
        return {"tile": tiles}
    most = min(dims.hint(steps_of(problem, form)), tile_rules.MOST_PARTS)
    knobs = {"tile": (AUTO, *tiles), "split": (AUTO, *(n for n in (1, 2, 4, 8, 16) if n <= most))}
    return knobs | ({"stages": (AUTO, 2, 3, 4)} if architecture_of(traits) >= 80 else {})


def direct_launch(problem: Contraction, tiling: Tiling) -> Launch:
    args, shape = Arguments(), problem.body.shape
    batch = merge_axes(shape, batch_strides(problem, tiling.width), range(problem.batch_rank))
    plan = Direct.plan(args, problem, tiling, batch)
    kernel = DirectKernel(plan, tuple(map(args.size, batch.sizes)))
    sizes, terms = sizes_of(problem), terms_of(problem)
    detail = (*show((*batch.sizes, sizes.height, terms, sizes.width)), f", tile {tiling}")
    flops = 2 * dims.product(shape) * terms
    return Launch("", kernel, args, sizes.tiles(tiling), flops, detail, tiling.group)


def staged_launch(problem: Contraction, traits: Traits, form: Form, knobs: Knobs) -> Launch:
    args, shape, sizes = Arguments(), problem.body.shape, sizes_of(problem)
    batch = merge_axes(shape, staged_strides(problem, form), range(problem.batch_rank))
    gemm = Gemm.plan(args, problem, form, architecture_of(traits), batch)
    named, steps = tilings(problem, traits, form), steps_of(problem, form)
    rungs: Sequence[tuple[AnyTiling, Dim]]
    if knobs["tile"] == AUTO:
        every = sorted(named.values(), key=str)
        if gemm.architecture == 90 and form is not Form.FMA:  # wgmma reads any packed weights
            every = [x for x in every if (x.rows == 1 if gemm.is_packed else x.rows * x.across > 1)]
        rungs = tile_rules.ladder(traits, form, every, sizes, steps)
    else:
        rungs = [(named[knobs["tile"]], 1)]

    def picked(each: Sequence[Dim]) -> Dim:
        return sum(takes * dim for (_, takes), dim in zip(rungs, each, strict=True))

    splits: list[Dim] = [knobs["split"]] * len(rungs)
    if knobs["split"] == AUTO:
        splits = [tile_rules.usual_parts(traits, form, sizes.tiles(x), steps) for x, _ in rungs]
        if knobs["tile"] == AUTO:  # the largest is taken only where it fills the device
            splits = [1 if x.height >= 128 else n for (x, _), n in zip(rungs, splits, strict=True)]
    parts = dims.maximum(picked(splits), 1)
    groups = picked([sizes.tiles(x) * n for (x, _), n in zip(rungs, splits, strict=True)])
    height, width = picked([x.height for x, _ in rungs]), picked([x.width for x, _ in rungs])
    partials = None
    if parts != 1:
        area = picked([x.height * x.width for x, _ in rungs])
        partials = args.temporary(is_positive(parts - 1) * groups * area, problem.dtype)
    stages = 0 if knobs.get("stages", AUTO) == AUTO else knobs["stages"]
    passed = tuple(map(args.size, batch.sizes)), args.size(parts)
    first, *others = (
        StagedKernel(
            tile_rules.pipelined(traits, gemm, x, stages), *passed, None if n == 1 else partials
        )
        for (x, _), n in zip(rungs, splits, strict=True)
    )
    terms, phases = terms_of(problem), 1 + is_positive(parts - 1)
    detail = (
        *show((*batch.sizes, sizes.height, terms, sizes.width)),
        ", tile ",
        height,
        "x",
        width,
    )
    detail += (", depth in ", parts, " parts") * (parts != 1)
    detail += (f", {form.value}",) * (form is not Form.FMA)
    return Launch(
        "",
        first,
        args,
        groups * phases,
        2 * dims.product(shape) * terms,
        detail,
        first.plan.tiling.group,
        phases=phases,
        alternatives=tuple((x, x.plan.tiling.group) for x in others),
        choice=picked(range(len(rungs))),
    )
