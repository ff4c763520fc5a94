"""The engine `winograd`: a convolution in one or two dimensions, with fewer products.

F(4,3) in two dimensions takes a quarter of them, and four times the memory for weights.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.compiler.dtypes import I16, I32, I64, U8
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry, geometry, overlapped
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.cpu.winograd import guard as winograd_guard
from onnxjit.compiler.kernels.cpu.winograd.kernel import Planes, Repair, WinogradKernel
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import (
    MOST_POINTS,
    Transform,
    factors_of_points,
    transformed_weights,
)
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Arguments, Launch, Strided, divides, show
from onnxjit.compiler.kernels.operands import pack_constant, packed_size
from onnxjit.compiler.kernels.weights import once_per_object
from onnxjit.compiler.kernels.windows import (
    TABLE_LANES,
    KernelAxis,
    WindowAxis,
    fill_of,
    window_axes,
)
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.problems import Access, Buffer, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS, Array, Deferred, DType

_MOST_POINTS_IN_A_PLANE = 6
"""The most points along each of two axes. Their errors multiply, and more would pass 1e-5."""

_LARGEST_PATCH = 36
"""The most inputs. A larger patch loses more to the caches than it saves."""

_OUTPUTS = 2, 3, 4, 6

_OBLONG = (1, 4), (1, 7), (2, 4), (3, 4)
"""Patches that fit a small image better, or whose weights take less memory."""

_MOST_OFFERED = 4

_BLOCK_KB = (128, 64, 256, 512)
"""A block's transformed inputs, which each panel of filters reads again."""

_CACHED_WEIGHTS, _FEWEST_PATCHES = 1 << 20, 64
"""Each block reads all weights. If they are larger than this, it needs so many patches to pay."""

_WORTHWHILE = 0.85

_WHOLE_SIZES = {2: 1 << 29, 4: 1 << 25}
"""The outputs of a patch of bytes under a window of 3×3, whose transforms fit int16. With each is
the bound on the results that `divided` can restore."""

_WITHOUT_VNNI = {U8: 1.9, I16: 1.4}
"""The time of one vector's dot products there, in that of an FMA."""


@frozen()
class _Form:
    """A problem with its transforms."""

    problem: Contraction
    axes: tuple[WindowAxis, ...]
    transforms: tuple[Transform, ...]

    @staticmethod
    def of(problem: Contraction, outputs: Sequence[int]) -> _Form:
        assert problem.windows
        axes = window_axes(problem.windows, problem.a.strides[2:-1])
        # A last patch may overhang the result, and then reads past the input.
        limits = zip(axes, problem.windows.spatial, strict=True)
        padded = tuple(dataclasses.replace(axis, limit=size) for axis, size in limits)
        return _Form(problem, padded, _transforms(problem, outputs))

    @property
    def points(self) -> int:
        return math.prod(transform.points for transform in self.transforms)

    @property
    def factors(self) -> int:
        return math.prod(transform.factors for transform in self.transforms)

    @property
    def matrix(self) -> tuple[int, int]:
        """The channels and the filters."""
        return dims.static(self.problem.depth), dims.static(self.problem.body.shape[-1])

    @property
    def patches(self) -> tuple[Dim, ...]:
        along = (
            ceil_div(axis.positions, transform.outputs * axis.dilation) * axis.dilation
            for axis, transform in zip(self.axes, self.transforms, strict=True)
        )
        return self.problem.body.shape[1], *along

    @property
    def inner(self) -> Geometry:
        """The product of one point."""
        rows = WindowAxis(dims.product(self.patches), 0)
        a = dataclasses.replace(self.problem.a, buffer=Buffer(self.dtype, 0))
        problem = dataclasses.replace(self.problem, a=a)
        return Geometry(problem, (rows,), problem.depth, transformed=True)

    @property
    def dtype(self) -> DType:
        """The type of the transformed operands."""
        return I16 if self.problem.dtype == I32 else self.problem.dtype

    def cost(self, target: Target) -> float:
        """The cost of one image, in the time of vector FMAs."""
        depth, width = self.matrix
        dtype, patches = self.dtype, dims.hint(dims.product(self.patches[1:]))
        lanes, matrix = target.lanes(dtype), depth * width
        moves = 5 + sum(x.points for x in self.transforms if not x.is_direct) / 3
        vectors = dims.static(ceil_div(depth, lanes) + ceil_div(width, lanes))
        products = (patches + 1) * matrix * _product_time(dtype, target)  # a last tile is not full
        work = self.points * (products + patches * moves * vectors) + patches * 150
        return overlapped(work, self.factors * matrix * dtype.itemsize, target)


def _product_time(left: DType, target: Target) -> float:
    """The time of one product, in that of vector FMAs."""
    slower = 1 if target.quantized == U8 else _WITHOUT_VNNI.get(left, 1)
    return slower * left.itemsize / target.vector_bytes


@once_per_object
def _largest_sum(weights: Array) -> int:
    """A bound on the products of bytes with any one filter."""
    sizes = np.abs(weights).view(U8)
    return 255 * int(sizes.sum(tuple(range(sizes.ndim - 1)), I32).max())


def _sizes(problem: Contraction) -> dict[int | str, tuple[int, ...]]:
    """The outputs along each axis that a patch may have, by the value of the knob."""
    assert problem.windows
    sliding = problem.windows.sliding
    if problem.dtype == I32:
        fits = sliding.taps == (3, 3) and not isinstance(problem.b, Access)
        bounds = _WHOLE_SIZES.items()
        return {n: (n, n) for n, bound in bounds if fits and _largest_sum(problem.b) < bound}
    gains = [taps > step for taps, step in zip(sliding.taps, sliding.strides, strict=True)]
    sizes: dict[int | str, tuple[int, ...]] = {
        n: tuple(n if gain else 1 for gain in gains) for n in _OUTPUTS
    }
    if gains == [True, True]:
        sizes |= {f"{down}x{across}": (down, across) for down, across in _OBLONG}

    def is_allowed(outputs: Sequence[int]) -> bool:
        transforms = _transforms(problem, outputs)
        mixed = [x.phases[0].points for x in transforms if not x.is_direct]
        is_accurate = max(mixed) <= (_MOST_POINTS_IN_A_PLANE if mixed[1:] else MOST_POINTS)
        return is_accurate and math.prod(x.points for x in transforms) <= _LARGEST_PATCH

    return {name: outputs for name, outputs in sizes.items() if is_allowed(outputs)}


def _transforms(problem: Contraction, outputs: Sequence[int]) -> tuple[Transform, ...]:
    assert problem.windows
    axes = zip(outputs, problem.windows.sliding.taps, problem.windows.sliding.strides, strict=True)
    return tuple(Transform(n, taps, problem.dtype == I32, step) for n, taps, step in axes)


def _objection(problem: Contraction, target: Target) -> str:
    assert problem.windows
    sliding, left = problem.windows.sliding, problem.a.memory.dtype
    is_whole = left in (U8, I16) and target.is_x86
    axes = list(zip(sliding.taps, sliding.strides, sliding.dilations, strict=True))
    faults = {
        "the precision allows direct sums alone": Format.WINOGRAD not in problem.formats,
        "it takes floats, or bytes on x86": left.kind != "f" and not is_whole,
        "it takes bytes under a window of 3×3 only": is_whole and sliding.taps != (3, 3),
        "it takes constant weights only": isinstance(problem.b, Access),
        "it takes no groups": problem.body.shape[0] != 1,
        "it takes bytes with a stride of 1 only": is_whole and max(sliding.strides) > 1,
        "it takes no stride beside a dilation": any(step > 1 < gap for _, step, gap in axes),
        "it takes one or two spatial dims only": len(sliding.taps) > 2,
        "windows that do not overlap leave nothing to save": all(n <= step for n, step, _ in axes),
    }
    fault = next((fault for fault, found in faults.items() if found), "")
    return fault or ("" if _sizes(problem) else "so large a window would lose accuracy")


def _forms(problem: Contraction, target: Target) -> dict[int | str, _Form]:
    forms = ((name, _Form.of(problem, outputs)) for name, outputs in _sizes(problem).items())
    return dict(sorted(forms, key=lambda pair: pair[1].cost(target)))


@once_per_object
def _relative_cost(problem: Contraction, target: Target) -> float:
    """The likely time of the best form, as a part of that of the direct way.

    With weights that the guard cannot vouch for, the kernel takes the direct way after all.
    """
    assert not isinstance(problem.b, Access)
    positions = dims.hint(dims.product(problem.body.shape[2:-1]))
    work = positions * problem.b.size * _product_time(problem.a.memory.dtype, target)
    best = _best(problem, target)
    share = best.cost(target) / overlapped(work, problem.b.nbytes, target)
    is_safe = share >= 1 or problem.dtype == I32 or winograd_guard.suits(problem.b, best.transforms)
    return share if is_safe else 1 + share


def share(problem: Contraction, target: Target) -> float:
    """The part of the direct way's time that the faster of the two ways takes."""
    if not problem.windows or _objection(problem, target):
        return 1
    return min(_relative_cost(problem, target), 1)


def _best(problem: Contraction, target: Target) -> _Form:
    return next(iter(_forms(problem, target).values()))


def _options(kind: type[MicroKernel], problem: Contraction, target: Target) -> Options:
    own = kind.options(_best(problem, target).inner, target)
    return {"outputs": tuple(_forms(problem, target))[:_MOST_OFFERED], **own, "block_kb": _BLOCK_KB}


def _axis(args: Arguments, axis: WindowAxis, rank: int) -> KernelAxis:
    """Audio models have the same layer at many dilations, which then share their transforms."""
    planned = dataclasses.replace(KernelAxis.plan(args, axis), step=axis.step)
    return dataclasses.replace(planned, dilation=args.size(axis.dilation)) if rank == 1 else planned


def _block_height(form: _Form, tile: MicroKernel, kilobytes: int) -> Dim:
    """The patches of a block. Threads that share one by its filters each transform its inputs."""
    total, (depth, width) = dims.product(form.patches), form.matrix
    is_streamed = form.factors * depth * width * form.dtype.itemsize > _CACHED_WEIGHTS
    fewest = _FEWEST_PATCHES if is_streamed else 4 * tile.rows
    tallest = max(kilobytes * 1024 // (form.points * depth * form.dtype.itemsize), fewest)
    shares = ceil_div(THREADS, ceil_div(width, tile.columns)) if is_streamed else THREADS
    height = ceil_div(total, ceil_div(total, tallest * shares) * shares)
    return round_up(height, tile.rows)


def _launch(kind: type[MicroKernel], problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    assert not isinstance(problem.b, Access)
    args, body = Arguments(), problem.body
    form = _Form.of(problem, _sizes(problem)[knobs["outputs"]])
    tile, (b,) = kind.of(_best(problem, target).inner, target, knobs).planned(args), problem.b
    (depth, width), dtype, lanes = b.shape[-2:], form.dtype, target.lanes(form.dtype)
    across_channels = target.vector_bytes // dtype.itemsize
    total, pitch = dims.product(form.patches), dims.static(round_up(depth, across_channels))

    tall = _block_height(form, tile, knobs["block_kb"])
    down, panels = ceil_div(total, tall), dims.static(ceil_div(width, tile.columns))
    wide = ceil_div(panels, minimum(ceil_div(4 * THREADS, down), panels))
    across, stored = ceil_div(panels, wide), tile.panel_format
    assert stored and not tile.expansion
    chunks = dims.static(form.inner.chunks(stored.step))

    def constant(size: int, make: Callable[[], Array], dtype: DType = dtype) -> Strided:
        return args.strided(Access(Buffer(dtype, size, Deferred(dtype, size, make)), 0, ()), ())

    def transformed() -> Array:
        return tile.pack_weights(transformed_weights(b, form.transforms, dtype)[None], form.inner)

    def repair(weights: Array) -> Repair:
        group = tile.spread if isinstance(tile, RegisterTile) else 1
        plain = RegisterTile(1, tile.vectors, tile.lanes, dtype, dtype, dtype, group, compact=True)
        scales = winograd_guard.channel_scales(weights)
        packed = functools.partial(pack_constant, b, 0, plain.columns, group)
        tables = (
            constant(packed_size(b, plain.columns), packed),
            constant(scales.size, lambda: scales),
        )
        return Repair(plain, *tables, args.local(tall, I64))

    def planes(length: int, dtype: DType) -> Planes:
        # One more vector makes the planes meet different cache sets.
        plane = maximum(tall, tile.rows) * length + target.vector_bytes // dtype.itemsize
        return Planes(args.local(form.points * plane, dtype), args.size(length), args.size(plane))

    strides = [x.strides[1:] for x in body.operands]
    columns = dims.static(round_up(tile.columns, lanes))
    kernel = WinogradKernel(
        tile=tile,
        repair=None if problem.dtype == I32 else repair(problem.b),
        lanes=lanes,
        packer=RowPacker.plan(args, tile, depth, tall, form.points) if tile.packs_rows else None,
        transforms=form.transforms,
        point_count=args.size(form.points),
        axes=tuple(_axis(args, axis, len(form.axes)) for axis in form.axes),
        x=args.strided(problem.a, problem.a.strides[1:2]),
        weights=constant(
            panels * form.factors * chunks * stored.size, transformed, storage(stored.dtype)
        ),
        factors=args.table(np.array([*factors_of_points(form.transforms), form.factors], I64)),
        epilogue=Epilogue.plan(args, target, problem, strides),
        patches=tuple(map(args.size, form.patches)),
        channels=args.size(depth),
        filters=args.size(width),
        block=(args.size(tall), args.size(wide * tile.columns)),
        blocks_across=args.size(across),
        ragged_filters=not divides(tile.columns, width),
        ragged_channels=not divides(across_channels, depth),
        inputs=planes(pitch + across_channels * divides(256, pitch), dtype),
        products=planes(columns, problem.dtype),
        ready=args.local(1, I64),
        origins=args.local(tall * len(form.patches), I64),
        table=args.local(form.points + form.transforms[0].points * TABLE_LANES, I64),
        outputs=args.local(form.points * columns + lanes, problem.dtype),
        padding=args.local(depth + TABLE_LANES, problem.a.memory.dtype),
        fill=fill_of(args, problem),
    )
    direct = geometry(problem)
    name = " ".join(f"F({x.outputs},{x.taps})" for x in form.transforms if not x.is_direct)
    sizes = show((direct.height, b.size // width, width))
    detail = (*sizes, f", {name}, {tile}")
    return Launch(f"{kind.prefix}winograd", kernel, args, down * across, direct.flops, detail)


def engine(kind: type[MicroKernel]) -> Engine:
    def pays(problem: Contraction, target: Target) -> bool:
        inner = _best(problem, target).inner
        return _relative_cost(problem, target) < _WORTHWHILE and kind.pays([inner], target, 1)

    def objection(problem: Contraction, target: Target) -> str:
        return _objection(problem, target) or kind.objection(problem, target)

    own = functools.partial(_launch, kind), functools.partial(_options, kind)
    return Engine(
        f"{kind.prefix}winograd", *own, objection, pays, lambda x, _: {"outputs": tuple(_sizes(x))}
    )
