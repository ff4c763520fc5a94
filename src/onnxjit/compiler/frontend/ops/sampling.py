"""Operators that sample images at computed coordinates."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.frontend.builder import Builder, Tensor, add_up
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.ops.linear import matmul
from onnxjit.compiler.frontend.ops.resize import cubic_weight
from onnxjit.compiler.frontend.ops.windows import Geometry
from onnxjit.compiler.frontend.registry import operator
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape


class _Tap(NamedTuple):
    """One neighbour along one axis."""

    place: Tensor
    """The neighbour's index, which may lie outside the axis."""
    weight: Tensor | None


def linear_taps(place: Tensor) -> list[_Tap]:
    below = place.map("floor")
    return [_Tap(below, 1 - (place - below)), _Tap(below + 1, place - below)]


def weighted_corners(
    x: Tensor, leading: Sequence[int | Tensor], shape: Shape, taps: Sequence[Sequence[_Tap]]
) -> list[Tensor]:
    """The weighted corners, with 0 outside the image. `leading` has, for each axis of `x` before
    the spatial ones, the result's axis that it follows, or its indices."""
    g, terms = x.g, []
    follows = [*(a if isinstance(a, int) else None for a in leading), *[None] * len(taps)]
    for corner in itertools.product(*taps):
        sizes = zip(corner, x.shape[len(leading) :], strict=True)
        clamped = [tap.place.clamp(0, size - 1) for tap, size in sizes]
        term = x.gather(follows, shape, *(a for a in leading if isinstance(a, Tensor)), *clamped)
        for tap, near in zip(corner, clamped, strict=True):
            term = term * tap.weight.cast(x.dtype) if tap.weight else term
            term = g.where(near.map("eq", tap.place), term, 0)
        terms.append(term)
    return terms


def _reflected(place: Tensor, size: Dim, corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    length = place.g.tensor(span, place.dtype)
    phase = (place - low).map("abs").map("rem", length * 2)
    return place.g.where(length > 0, phase.map("min", length * 2 - phase) + low, 0)


@operator("GridSample", widens=False)
def grid_sample(
    g: Builder,
    x: Tensor,
    grid: Tensor,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    (batch, channels, *spatial), grid = x.shape, grid.widen()
    grid = grid.conform((batch, *grid.shape[1 : 1 + len(spatial)], len(spatial))).insert(1)

    def mirrored(place: Tensor, size: Dim) -> Tensor:
        reflects = padding_mode == "reflection"
        return _reflected(place, size, bool(align_corners)) if reflects else place

    def padded(place: Tensor, size: Dim) -> Tensor:
        return place if padding_mode == "zeros" else mirrored(place, size).clamp(0, size - 1)

    taps = []
    for axis, size in enumerate(spatial):
        unit = grid.at(-1, len(spatial) - 1 - axis) + 1
        place = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode in ("cubic", "bicubic"):
            near = [place.map("floor") + offset for offset in (-1, 0, 1, 2)]
            taps.append([_Tap(padded(n, size), cubic_weight(place - n, -0.75)) for n in near])
        elif mode == "nearest":
            taps.append([_Tap(padded(place, size).map("round"), None)])
        else:
            low, high = linear_taps(padded(place, size))
            if padding_mode != "zeros":  # before the first pixel, the second is no neighbour
                high = high._replace(place=g.where(mirrored(place, size) < 0, -1, high.place))
            taps.append([low, high])
    values = x.widen() if x.widen().dtype.kind == "f" or mode == "nearest" else x.cast(F32)
    shape = (batch, channels, *grid.shape[2:-1])
    return add_up(weighted_corners(values, (0, 1), shape, taps)).cast(x.dtype)


@operator("DeformConv")
def deform_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Tensor:
    """Samples `[batch, offset group, channel, *taps, *positions]`, and applies the weights."""
    (batch, _, *spatial), (filters, depth, *window), positions = x.shape, w.shape, offsets.shape[2:]
    rank, channels, count = len(spatial), depth * group, dims.product(window)
    strides, dilations, pads = Geometry.of(attributes).steps(rank)
    shape = (batch, offset_group, channels // offset_group, *window, *positions)
    x = x.unflatten(1, *shape[1:3])
    offsets = offsets.conform((batch, offset_group * count * rank, *positions))
    offsets, taps = offsets.reshape((batch, offset_group, 1, *window, rank, *positions)), []
    for a in range(rank):
        tap, position = (g.positions(shape[i], i, len(shape)) for i in (3 + a, 3 + rank + a))
        regular = tap * dilations[a] + position * strides[a] - pads[a]
        taps.append(linear_taps(regular.cast(x.dtype) + offsets.at(3 + rank, a)))
    patches = add_up(weighted_corners(x, (0, 1, 2), shape, taps))
    if mask:
        mask = mask.conform((batch, offset_group * count, *positions))
        patches = patches * mask.reshape((*shape[:2], 1, *shape[3:]))
    w = w.conform((filters // group * group, depth, *window))
    weights = w.reshape((group, filters // group, depth * count))
    y = matmul(g, weights, patches.reshape((batch, group, depth * count, dims.product(positions))))
    y = y.reshape((batch, filters, *positions))
    return y + bias.conform((filters,)).along(1, y.rank) if bias else y


@operator("AffineGrid")
def affine_grid(g: Builder, theta: Tensor, size: Tensor, align_corners: int = 0) -> Tensor:
    """ONNX's own definition squeezes away a batch of one."""
    batch, _, *spatial = extents(g, g.sizes(size))
    rank = len(spatial)
    theta = theta.conform((batch, rank, rank + 1)).reshape((batch, *[1] * rank, rank, rank + 1))
    grid = theta.at(-1, rank)
    for axis, count in enumerate(spatial):
        index = g.positions(count, 1 + axis, rank + 2).cast(theta.dtype)
        if align_corners:
            place = index * 2 / g.tensor(count - 1, theta.dtype).map("max", 1) - 1
        else:
            place = (index * 2 + 1) / count - 1
        grid = theta.at(-1, rank - 1 - axis) * place + grid
    return grid
