"""The engine `winograd`: a convolution in one or two dimensions, with fewer products.

F(4,3) in two dimensions takes a quarter of them, and four times the memory for weights.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.geometry import geometry
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.cpu.winograd import forms
from onnxjit.compiler.kernels.cpu.winograd import guard as winograd_guard
from onnxjit.compiler.kernels.cpu.winograd.forms import Form
from onnxjit.compiler.kernels.cpu.winograd.kernel import Repair, WinogradKernel
from onnxjit.compiler.kernels.cpu.winograd.products import Planes, Products
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import (
    factors_of_points,
    transformed_weights,
)
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Arguments, Launch, Strided, divides, show
from onnxjit.compiler.kernels.operands import pack_constant, packed_size
from onnxjit.compiler.kernels.windows import (
    TABLE_LANES,
    KernelAxis,
    WindowAxis,
    fill_of,
)
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.problems import Access, Buffer, Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, minimum, round_up
from onnxjit.plan.records import THREADS, Array, Deferred, DType

_MOST_OFFERED = 4

_BLOCK_KB = (128, 64, 256, 512)
"""A block's transformed inputs, which each panel of filters reads again."""

_TALLEST = 7
"""The most rows of a tile of direct sums."""

_WIDEST_STRIP = 256
"""The filters for which a point's patches are packed once."""

_CACHED_WEIGHTS, _FEWEST_PATCHES = 1 << 20, 64
"""Each block reads all weights. If they are larger than this, it needs so many patches to pay."""


def _options(kind: type[MicroKernel], problem: Contraction, target: Target) -> Options:
    own = kind.options(forms.best_form(kind, problem, target).inner, target)
    outputs = tuple(forms.costs(problem, kind, target))[:_MOST_OFFERED]
    return {"outputs": outputs, **own, "block_kb": _BLOCK_KB}


def _axis(args: Arguments, axis: WindowAxis, rank: int) -> KernelAxis:
    """Audio models have the same layer at many dilations, which then share their transforms."""
    planned = dataclasses.replace(KernelAxis.plan(args, axis), step=axis.step)
    return dataclasses.replace(planned, dilation=args.size(axis.dilation)) if rank == 1 else planned


def _block_height(form: Form, tile: MicroKernel, kilobytes: int) -> Dim:
    """The patches of a block. Threads that share one by its filters each transform its inputs."""
    total, (depth, width) = dims.product(form.patches), form.matrix
    is_streamed = form.factors * depth * width * form.dtype.itemsize > _CACHED_WEIGHTS
    fewest = _FEWEST_PATCHES if is_streamed else 4 * tile.rows
    tallest = max(kilobytes * 1024 // (form.points * depth * form.dtype.itemsize), fewest)
    others = form.problem.body.shape[0] * (ceil_div(width, tile.columns) if is_streamed else 1)
    shares = ceil_div(THREADS, others)
    height = ceil_div(total, ceil_div(total, tallest * shares) * shares)
    return round_up(height, tile.rows)


def _launch(kind: type[MicroKernel], problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    assert not isinstance(problem.b, Access)
    args, body = Arguments(), problem.body
    form, best = forms.form_of(problem, knobs["outputs"]), forms.best_form(kind, problem, target)
    tile, b = kind.of(best.inner, target, knobs).planned(args), problem.b
    (depth, width), dtype, lanes = b.shape[-2:], form.dtype, target.lanes(form.dtype)
    across_channels = target.vector_bytes // dtype.itemsize
    total, pitch = dims.product(form.patches), dims.static(round_up(depth, across_channels))

    tall = _block_height(form, tile, knobs["block_kb"])
    down, panels = ceil_div(total, tall), dims.static(ceil_div(width, tile.columns))
    items = THREADS if tile.packs_rows else 4 * THREADS  # each one packs the rows again
    wide = ceil_div(panels, minimum(ceil_div(items, len(b) * down), panels))
    across, stored = ceil_div(panels, wide), tile.panel_format
    assert stored and not tile.expansion
    chunks = dims.static(form.inner.chunks(stored.step))

    def constant(size: int, make: Callable[[], Array], dtype: DType = dtype) -> Strided:
        """It has so many elements for each group."""
        content = Deferred(dtype, len(b) * size, make)
        whole = Access(Buffer(dtype, len(b) * size, content), 0, ())
        return args.strided(whole, [size * (len(b) > 1)])

    def transformed() -> Array:
        side_by_side = np.moveaxis(b, 0, -3).reshape(*b.shape[1:-2], -1, width)
        points = transformed_weights(side_by_side, form.transforms, dtype)
        by_group = np.moveaxis(points.reshape(-1, len(b), depth, width), 1, 0)
        return tile.pack_weights(by_group, form.inner)

    def repair(weights: Array) -> Repair:
        group = tile.spread if isinstance(tile, RegisterTile) else 1
        plain = RegisterTile(1, tile.vectors, tile.lanes, dtype, dtype, dtype, group, compact=True)
        scales = winograd_guard.channel_scales(weights)
        packed = functools.partial(pack_constant, b, 1, plain.columns, group)
        tables = constant(packed_size(b[0], plain.columns), packed), args.table(scales)
        outputs = math.prod(x.outputs for x in form.transforms)
        by_patches = outputs <= _TALLEST and (outputs + 1) * plain.vectors < target.registers
        return Repair(plain, *tables, args.local(tall, I64), by_patches)

    def planes(length: Dim, dtype: DType) -> Planes:
        # One more vector makes the planes meet different cache sets.
        plane = tall * length + target.vector_bytes // dtype.itemsize
        return Planes(args.local(form.points * plane, dtype), args.size(length), args.size(plane))

    strides = [x.strides for x in body.operands]
    columns = dims.static(round_up(tile.columns, lanes))
    strip = minimum(wide, _WIDEST_STRIP // tile.columns) if tile.packs_rows else 1
    size = form.factors * chunks * (panels * stored.size + stored.table)
    products = Products(
        tile=tile,
        packer=RowPacker.plan(args, tile, depth, tall) if tile.packs_rows else None,
        inputs=planes(pitch + across_channels * divides(256, pitch), dtype),
        results=planes(strip * columns + lanes * tile.packs_rows, problem.dtype),
        weights=constant(size, transformed, storage(stored.dtype)),
        factors=args.table(np.array([*factors_of_points(form.transforms), form.factors], I64)),
        points=args.size(form.points),
        channels=args.size(depth),
        filters=args.size(width),
        ragged_chunks=tile.packs_rows and not divides(stored.step, depth),
    )
    kernel = WinogradKernel(
        products=products,
        columns=tile.columns,
        vector=tile.lanes,
        repair=None if problem.dtype == I32 else repair(problem.b),
        lanes=lanes,
        transforms=form.transforms,
        axes=tuple(_axis(args, axis, len(form.axes)) for axis in form.axes),
        x=args.strided(problem.a, problem.a.strides[:2]),
        epilogue=Epilogue.plan(args, target, problem, strides),
        patches=tuple(map(args.size, form.patches)),
        channels=products.channels,
        filters=products.filters,
        block=(args.size(tall), args.size(wide * tile.columns), args.size(strip * tile.columns)),
        blocks=(args.size(down), args.size(across)),
        ragged_filters=not divides(tile.columns, width),
        ragged_channels=not divides(across_channels, depth),
        inputs=products.inputs,
        results=products.results,
        ready=args.local(1, I64),
        origins=args.local(tall * (1 + len(form.patches)), I64),
        table=args.local(form.points + form.transforms[0].points * TABLE_LANES, I64),
        outputs=args.local(form.points * columns + lanes, problem.dtype),
        padding=args.local(depth + TABLE_LANES, problem.a.memory.dtype),
        fill=fill_of(args, problem),
    )
    direct = geometry(problem)
    name = " ".join(f"F({x.outputs},{x.taps})" for x in form.transforms if not x.is_direct)
    sizes = show((*[len(b)] * (len(b) > 1), direct.height, b[0].size // width, width))
    detail = (*sizes, f", {name}, {tile}")
    return Launch(
        f"{kind.prefix}winograd", kernel, args, len(b) * down * across, direct.flops, detail
    )


def engine(kind: type[MicroKernel]) -> Engine:
    def accepted(problem: Contraction, target: Target) -> Options:
        return {"outputs": tuple(forms.costs(problem, kind, target))}

    own = functools.partial(_launch, kind), functools.partial(_options, kind)
    rules = functools.partial(forms.objection, kind), functools.partial(forms.pays, kind)
    return Engine(f"{kind.prefix}winograd", *own, *rules, accepted)
