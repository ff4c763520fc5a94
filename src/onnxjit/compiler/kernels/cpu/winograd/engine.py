"""The engine `winograd`: a convolution of stride 1 in one or two dimensions, with fewer products.

F(4,3) in two dimensions takes a quarter of them, and four times the memory for weights.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.gemm.tiles import RegisterTile, best_tiles
from onnxjit.compiler.kernels.cpu.winograd import guard as winograd_guard
from onnxjit.compiler.kernels.cpu.winograd.kernel import Planes, WinogradKernel
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import MOST_POINTS, Transform
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Arguments, Launch, Strided, divides, show
from onnxjit.compiler.kernels.operands import pack_constant
from onnxjit.compiler.kernels.windows import TABLE_LANES, KernelAxis, WindowAxis, window_axes
from onnxjit.compiler.problems import Access, Buffer, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS, Array, Deferred

_MOST_POINTS_IN_A_PLANE = 6
"""The most points along each of two axes. Their errors multiply, and more would pass 1e-5."""

_BLOCK_KB = (128, 64, 256, 512)
"""A block's transformed inputs, which each panel of filters reads again."""

_STREAMED_BYTES = 2.5
"""The weights that come from memory in the time of one vector FMA."""

_WORTHWHILE = 0.85


@frozen()
class _Form:
    """A problem with its transforms."""

    problem: Contraction
    axes: tuple[WindowAxis, ...]
    transforms: tuple[Transform, ...]

    @staticmethod
    def of(problem: Contraction, outputs: int) -> _Form:
        assert problem.windows
        axes = window_axes(problem.windows, problem.a.strides[2:-1])
        # A last patch may overhang the result, and then reads past the input.
        limits = zip(axes, problem.windows.spatial, strict=True)
        padded = tuple(dataclasses.replace(axis, limit=size) for axis, size in limits)
        transforms = (Transform(outputs if x.taps > 1 else 1, x.taps) for x in axes)
        return _Form(problem, padded, tuple(transforms))

    @property
    def points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @property
    def patches(self) -> tuple[Dim, ...]:
        along = (
            ceil_div(axis.positions, transform.outputs * axis.dilation) * axis.dilation
            for axis, transform in zip(self.axes, self.transforms, strict=True)
        )
        return self.problem.body.shape[1], *along

    def tiles(self, target: Target) -> Mapping[str, RegisterTile]:
        dtype, depth = self.problem.a.memory.dtype, dims.static(self.problem.depth)
        shape = dims.product(self.patches), depth, self.problem.body.shape[-1]
        return best_tiles(target, dtype, dtype, shape, depth)

    def cost(self, target: Target) -> float:
        """The cost of one image, in the time of vector FMAs."""
        depth, width = dims.static(self.problem.depth), dims.static(self.problem.body.shape[-1])
        dtype, patches = self.problem.a.memory.dtype, dims.hint(dims.product(self.patches[1:]))
        lanes, streamed = target.lanes(dtype), self.points * depth * width
        moves = 5 + sum(transform.points for transform in self.transforms) / 3
        vectors = ceil_div(depth, lanes) + ceil_div(width, lanes)
        work = streamed / lanes + self.points * moves * dims.static(vectors) + 150
        return overlapped(patches * work, streamed * dtype.itemsize)


def overlapped(work: float, weight_bytes: int) -> float:
    """The time of computing while fetching the weights: a little more than the longer of the
    two."""
    return math.cbrt(work**3 + (weight_bytes / _STREAMED_BYTES) ** 3)


def _sizes(problem: Contraction) -> list[int]:
    """The outputs along an axis that a patch may have."""
    assert problem.windows
    taps = problem.windows.sliding.taps
    most = MOST_POINTS if sum(n > 1 for n in taps) == 1 else _MOST_POINTS_IN_A_PLANE
    return [outputs for outputs in (2, 3, 4, 6) if outputs + max(taps) - 1 <= most]


def _objection(problem: Contraction, target: Target) -> str:
    assert problem.windows
    sliding = problem.windows.sliding
    faults = {
        "the precision allows direct sums alone": Format.WINOGRAD not in problem.formats,
        "it takes floats only": problem.a.memory.dtype.kind != "f",
        "it takes constant weights only": isinstance(problem.b, Access),
        "it takes no groups": problem.body.shape[0] != 1,
        "it takes a stride of 1 only": set(sliding.strides) != {1},
        "it takes one or two spatial dims only": len(sliding.taps) > 2,
        "a window of one tap leaves nothing to save": max(sliding.taps) == 1,
        "so large a window would lose accuracy": not _sizes(problem),
    }
    return next((fault for fault, found in faults.items() if found), "")


def _forms(problem: Contraction, target: Target) -> dict[int, _Form]:
    forms = ((outputs, _Form.of(problem, outputs)) for outputs in _sizes(problem))
    return dict(sorted(forms, key=lambda pair: pair[1].cost(target)))


def relative_cost(problem: Contraction, target: Target) -> float:
    """The likely time of the best form, as a part of that of the direct way.

    With weights that the guard cannot vouch for, the kernel takes the direct way after all.
    """
    assert not isinstance(problem.b, Access)
    positions = dims.hint(dims.product(problem.body.shape[2:-1]))
    direct = overlapped(
        positions * problem.b.size / target.lanes(problem.b.dtype), problem.b.nbytes
    )
    best = next(iter(_forms(problem, target).values()))
    share = best.cost(target) / direct
    return share if share >= 1 or winograd_guard.suits(problem.b, best.transforms) else 1 + share


def _pays(problem: Contraction, target: Target) -> bool:
    return relative_cost(problem, target) < _WORTHWHILE


def _tiles(problem: Contraction, target: Target) -> Mapping[str, RegisterTile]:
    return next(iter(_forms(problem, target).values())).tiles(target)


def _options(problem: Contraction, target: Target) -> Options:
    forms, tiles = _forms(problem, target), _tiles(problem, target)
    return {"outputs": tuple(forms), "tile": tuple(tiles), "block_kb": _BLOCK_KB}


def _transformed(b: Array, form: _Form) -> Array:
    """Transforms `[*taps, depth, filters]` to `[*points, depth, filters]`, with one rounding."""
    result = np.empty((*(x.points for x in form.transforms), *b.shape[-2:]), b.dtype)
    step = max((1 << 16) // (form.points * b.shape[-1]), 1)  # a part that stays in cache
    for first in range(0, b.shape[-2], step):
        part = b[..., first : first + step, :].astype(np.float64, order="C")
        for axis, transform in enumerate(form.transforms):
            spec = "pt,t...->p..." if axis == 0 else "pt,at...->ap..."
            with np.errstate(all="ignore"):
                part = np.einsum(spec, transform.for_weights(), part)
        with np.errstate(over="ignore"):
            result[..., first : first + step, :] = part
    return result


def _launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    assert not isinstance(problem.b, Access)
    args, body, form = Arguments(), problem.body, _Form.of(problem, knobs["outputs"])
    tile, (b,) = _tiles(problem, target)[knobs["tile"]], problem.b
    scales = winograd_guard.channel_scales(problem.b)
    (depth, width), dtype, lanes = b.shape[-2:], b.dtype, target.lanes(b.dtype)
    total, pitch = dims.product(form.patches), dims.static(round_up(depth, lanes))

    tallest = max(knobs["block_kb"] * 1024 // (form.points * pitch * dtype.itemsize), 4 * tile.rows)
    tall = round_up(ceil_div(total, ceil_div(total, tallest)), tile.rows)
    down, panels = ceil_div(total, tall), dims.static(ceil_div(width, tile.columns))
    wide = ceil_div(panels, minimum(ceil_div(4 * THREADS, down), panels))
    across, each = ceil_div(panels, wide), depth * panels * tile.columns

    def constant(size: int, make: Callable[[], Array]) -> Strided:
        return args.strided(Access(Buffer(dtype, size, Deferred(dtype, size, make)), 0, ()), ())

    def packed(array: Array) -> Array:
        return pack_constant(array, 0, tile.columns, tile.group)

    def planes(length: int) -> Planes:
        plane = (
            maximum(tall, tile.rows) * length + lanes
        )  # so that planes meet different cache sets
        return Planes(args.local(form.points * plane, dtype), args.size(length), args.size(plane))

    strides = [x.strides[1:] for x in body.operands]
    columns = dims.static(round_up(tile.columns, lanes))
    kernel = WinogradKernel(
        tile=tile,
        transforms=form.transforms,
        axes=tuple(dataclasses.replace(KernelAxis.plan(args, axis), step=1) for axis in form.axes),
        x=args.strided(problem.a, problem.a.strides[1:2]),
        weights=constant(form.points * each, lambda: packed(_transformed(b, form))),
        plain_weights=constant(math.prod(b.shape[:-2]) * each, lambda: packed(b)),
        scales=constant(scales.size, lambda: scales),
        epilogue=Epilogue.plan(args, target, problem, strides),
        patches=tuple(map(args.size, form.patches)),
        channels=args.size(depth),
        filters=args.size(width),
        block=(args.size(tall), args.size(wide * tile.columns)),
        blocks_across=args.size(across),
        ragged_channels=not divides(max(lanes, tile.round), depth),
        inputs=planes(pitch + lanes * divides(256, pitch)),
        products=planes(columns),
        origins=args.local(tall * len(form.patches), I64),
        failed=args.local(tall, I64),
        table=args.local(MOST_POINTS * 2 * TABLE_LANES, I64),
        outputs=args.local(form.points * columns + lanes, dtype),
        padding=args.local(depth + TABLE_LANES, dtype),
    )
    direct = Blocking.of(problem, target)
    name = " ".join(f"F({x.outputs},{x.taps})" for x in form.transforms if x.taps > 1)
    sizes = show((direct.height, b.size // width, width))
    return Launch(
        "winograd", kernel, args, down * across, direct.flops, (*sizes, f", {name}, tile {tile}")
    )


ENGINE = Engine("winograd", _launch, _options, _objection, _pays)
