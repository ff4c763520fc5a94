"""The engine `planar`, and the copies by which other engines take its problems."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu import elementwise
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.planar.kernel import FilterTile, PlanarKernel
from onnxjit.compiler.kernels.cpu.planar.planes import Planes, halo, phases, pitch_of
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options, likely_best
from onnxjit.compiler.kernels.launch import Arguments, Launch, merge_axes, show
from onnxjit.compiler.kernels.windows import WindowAxis, window_axes
from onnxjit.compiler.problems import (
    Access,
    Body,
    Buffer,
    Contraction,
    Formula,
    Problem,
    Rows,
    Step,
)
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape, ceil_div, maximum, minimum
from onnxjit.plan.records import THREADS, Deferred

_PLANES_KB = (192, 24, 96, 384)
"""About how much of its input a block keeps."""

_FEWEST_RESULTS, _MOST_RESULTS = 128, 4096

_MOST_SUMS = 4096
"""The sums that wait for the epilogue stay in the first-level cache."""

_MOST_SIDE, _IN_FLIGHT = 8, 8

_BRIEF = 96
"""With no more terms than this, a sum's way through memory to its epilogue would show."""

_SHALLOW, _FEWEST_VECTORS = 256, 16
"""With a deeper sum or a smaller image, two transposes cost less than the lanes that are idle."""


def pays(
    problem: Contraction,
    target: Target,
    is_first: bool,
    is_last: bool,
    is_plain: Callable[[Contraction], bool],
) -> bool:
    """Answers `Family.convolves_along_lines`. `is_plain` says that no shortcut would be faster."""
    (groups, _, *positions, width), lanes = problem.body.shape, target.lanes(problem.dtype)
    filters, channels = dims.static(width), dims.static(problem.depth)
    if positions[2:]:
        return False
    vectors = dims.hint(dims.product(positions)) / lanes
    if groups == 1 and vectors >= 2 and 4 * filters <= (3 if is_first else 2) * lanes:
        if problem.is_pointwise:
            return is_first and (is_last or filters < channels)
        # A line of few taps over whole vectors of channels is not worth transposing.
        return is_first or len(positions) > 1 or channels % lanes != 0
    if isinstance(problem.b, Access):
        return is_plain(problem)
    is_shallow = problem.is_pointwise or problem.b[0, ..., 0].size <= _SHALLOW
    return is_first and is_last and is_shallow and vectors >= _FEWEST_VECTORS and is_plain(problem)


def _tiles(problem: Contraction, target: Target) -> dict[str, tuple[int, int]]:
    """Filters and vectors by name, with the likely fastest first. Most loads cross a cache line."""
    filters, lanes = dims.static(problem.body.shape[-1]), target.lanes(problem.dtype)
    down, along = _axes(problem)[0]
    numbers = (down.positions - 1) * pitch_of(along, along.positions) + along.positions
    widest = int(min(-(-dims.bounds(numbers)[1] // lanes), _MOST_SIDE))

    def cost(tile: tuple[int, int]) -> float:
        rows, vectors = tile
        step = max(rows * vectors, rows + 2 * vectors, _IN_FLIGHT) + (rows + 2 * vectors) / 8
        return math.ceil(filters / rows) * step / vectors

    counts = range(1, min(filters, _MOST_SIDE) + 1)
    tiles = ((n, min((target.registers - 1) // (n + 1), widest)) for n in counts)
    return {f"{n}x{vectors * lanes}": (n, vectors) for n, vectors in sorted(tiles, key=cost)[:3]}


def _options(problem: Contraction, target: Target) -> Options:
    return {"tile": tuple(_tiles(problem, target)), "block_kb": _PLANES_KB}


def _axes(problem: Contraction) -> tuple[list[WindowAxis], list[Shape]]:
    """The axes down and along, and each operand's strides for them.

    The positions of a pointwise convolution are one line, where all operands allow that.
    """
    assert problem.windows
    body, spatial = problem.body, problem.windows.spatial
    axes, strides = (
        window_axes(problem.windows, problem.a.strides[2:-1]),
        [x.strides[2:-1] for x in body.operands],
    )
    merged = merge_axes(spatial, [problem.a.strides[2:-1], *strides], range(len(spatial)), True)
    if problem.is_pointwise and len(merged.sizes) == 1:
        spatial, ((stride,), *strides) = merged.sizes, merged.strides
        axes = [WindowAxis(spatial[0], stride)]
    axes = [replace(axis, limit=size) for axis, size in zip(axes, spatial, strict=True)]
    if axes[1:]:
        return axes, strides
    return [WindowAxis(1, 0, limit=1), *axes], [(0, *x) for x in strides]


def _block(axes: list[WindowAxis], results: int, longest: int, lanes: int) -> tuple[Dim, Dim]:
    """The lines and columns of a block of about so many results, whose halo is a small part."""
    down, along = axes
    lowest = dims.minimum(down.positions, 4 * halo(down) or 1)
    widest = maximum(minimum(results // lowest, longest), max(_FEWEST_RESULTS, 4 * halo(along)))
    width = ceil_div(along.positions, ceil_div(along.positions, widest))
    width = minimum(dims.round_up(width, lanes), along.positions)
    tallest = maximum(results // width, lowest)
    return ceil_div(down.positions, ceil_div(down.positions, tallest)), width


def _weights(problem: Contraction) -> Access:
    """Each filter's weights follow each other, as in ONNX."""
    if isinstance(b := problem.b, Access):
        return b
    make = functools.partial(np.moveaxis, b, (-1, -2), (1, 2))
    return Access(Buffer(b.dtype, b.size, Deferred(b.dtype, b.size, make)), 0, (b[0].size,))


def _launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    args, body, a, dtype = Arguments(), problem.body, problem.a, problem.dtype
    (groups, images, *_, filters), channels = body.shape, dims.static(problem.depth)
    (rows, vectors), lanes = _tiles(problem, target)[knobs["tile"]], target.lanes(dtype)
    axes, strides = _axes(problem)
    depth, (down, along) = channels * math.prod(axis.taps for axis in axes), axes
    is_flat = problem.is_pointwise and down.positions == 1 and along.stride == 1
    in_place = is_flat and filters == rows
    kept = channels * phases(down) * phases(along) * dtype.itemsize
    results, most = max(knobs["block_kb"] * 1024 // kept, _FEWEST_RESULTS), _MOST_SUMS // rows
    high, wide = _block(
        axes, min(results, _MOST_RESULTS), most, vectors * lanes if down.positions == 1 else lanes
    )
    blocks = groups, images, ceil_div(down.positions, high), ceil_div(along.positions, wide)
    tiles = ceil_div(filters, rows)
    each = ceil_div(tiles, minimum(ceil_div(8 * THREADS, dims.product(blocks)), tiles))
    lines = ceil_div(high, ceil_div(high, maximum(most // wide, 1)))
    grid, pitch = (*blocks, ceil_div(tiles, each)), lines * pitch_of(along, wide)
    pitch = dims.round_up(pitch + lanes, 2 * lanes) + lanes

    turned = replace(body, shape=(groups, images, filters, down.positions, along.positions))
    pairs = zip((x.strides for x in body.operands), strides, strict=True)
    on_operands = [(*whole[:2], whole[-1], *within) for whole, within in pairs]
    operands = (replace(x, strides=s) for x, s in zip(body.operands, on_operands, strict=True))
    ending = replace(problem, body=replace(turned, operands=tuple(operands)))
    weights, scratch = _weights(problem), (channels, a.strides[-1], dtype, lanes)
    tables = args.local(depth, I64), args.size(depth), args.local(rows * pitch, dtype)
    if is_one_line := down.positions == 1:  # then a tile's rows are its filters
        on_operands = [(*s[:3], s[2], s[4]) for s in on_operands]
    epilogue = Epilogue.plan(args, target, ending, on_operands, is_one_line and depth <= _BRIEF)
    kernel = PlanarKernel(
        tile=FilterTile(rows, vectors, lanes, in_place, *tables, args.size(pitch)),
        planes=None if in_place else Planes.plan(args, axes, (high, wide), *scratch),
        x=args.strided(a, (*a.strides[:2], a.strides[-1])),
        weights=args.strided(weights, weights.strides[:1]),
        epilogue=epilogue,
        grid=tuple(map(args.size, grid)),
        sizes=tuple(map(args.size, (down.positions, along.positions, filters))),
        block=tuple(map(args.size, (high, wide, each * rows))),
        lines_at_once=args.size(lines),
    )
    sizes = show((dims.product(body.shape[:-1]), depth, filters))
    detail, flops = (*sizes, f", tile {knobs['tile']}"), 2 * dims.product(body.shape) * depth
    effort = 4 * dtype.itemsize * a.memory.size
    return Launch("planar", kernel, args, dims.product(grid), flops, detail, effort=effort)


ENGINE = Engine("planar", _launch, _options)


def _temporary(like: Access, shape: Shape) -> Access:
    strides = (dims.product(shape[axis + 1 :]) * (n != 1) for axis, n in enumerate(shape))
    return Access(Buffer(like.memory.dtype, dims.product(shape)), 0, tuple(strides))


def _copy(source: Access, to: Access, shape: Shape, body: Body) -> Rows:
    formula = Formula((Step("load", source.memory.dtype, operand=0),), ((0, 1),))
    return Rows(Body(shape, formula, (source, to), body.nodes, device=body.device), ())


def _copied(source: Access, shape: Shape, body: Body) -> tuple[Access, Rows]:
    """A dense copy of a tensor, and the problem that makes it."""
    return (to := _temporary(source, shape)), _copy(source, to, shape, body)


def _channels_last(problem: Contraction) -> tuple[Contraction, list[Rows]]:
    """The problem as other engines take it, and the copies that they need."""
    assert problem.windows
    a, b, body, depth = problem.a, problem.b, problem.body, problem.depth
    (groups, images, *_, filters), (on_groups, *strides, on_channels) = body.shape, a.strides
    source = replace(a, strides=(*strides, on_groups * (groups != 1), on_channels))
    a, copy = _copied(source, (images, *problem.windows.spatial, groups, depth), body)
    a, copies = replace(a, strides=(depth, *a.strides[:-2], a.strides[-1])), [copy]
    if isinstance(b, Access):
        taps = math.prod(problem.windows.sliding.taps)
        source = replace(b, strides=(b.strides[0], 1, taps, taps * depth))
        b, copy = _copied(source, (groups, taps, depth, filters), body)
        b, copies = replace(b, strides=(b.strides[0], filters, 1)), [*copies, copy]
    return replace(problem, a=a, b=b, along_lines=False), copies


def after_copies(engine: Engine) -> Engine:
    """An engine for channels-last images, for a user or a tuning result that asks for it."""

    def asked(question: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda problem, target: question(_channels_last(problem)[0], target)

    def launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
        def mapped(x: Rows) -> Launch:
            return elementwise.MAP.launch(
                x, target, likely_best(elementwise.MAP.options(x, target))
            )

        (moved, copies), body = _channels_last(problem), problem.body
        steps: list[tuple[Problem, Launch]] = [(x, mapped(x)) for x in copies]
        result, *others = body.written()
        if others or result.strides[-1] in (0, 1):
            return replace(engine.launch(moved, target, knobs), preparations=tuple(steps))
        # One more copy is faster than a store for each element.
        rows = _temporary(result, body.shape)
        operands = tuple(rows if x is result else x for x in body.operands)
        moved = replace(moved, body=replace(body, operands=operands))
        steps.append((moved, engine.launch(moved, target, knobs)))
        copy = mapped(_copy(rows, result, body.shape, body))
        return replace(copy, preparations=tuple(steps), last_stores=())

    return Engine(engine.name, launch, *map(asked, (engine.options, engine.objection, engine.pays)))
