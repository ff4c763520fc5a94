"""Resize by nearest, linear or cubic interpolation: gathers along one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axes
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch, Unsupported
from onnxjit.plan.dims import Dim


@dataclass(frozen=True)
class _Method:
    mode: str
    coordinates: str
    rounding: str
    cubic_a: float = -0.75
    exclude_outside: bool = False


@operator("Upsample")
def upsample(
    g: Builder, x: Tensor, scales: Tensor | Sequence[float], mode: str = "nearest"
) -> Tensor:
    factors = scales if isinstance(scales, Tensor) else g.constant(scales, F32)
    return _interpolate(
        x, range(x.rank), factors, None, _Method(mode, "asymmetric", "by_direction")
    )


@operator("Resize")
def resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if g.opset < 11 and roi:  # the second input was the scales
        return upsample(g, x, roi, mode)
    if antialias or keep_aspect_ratio_policy != "stretch":
        raise Unsupported("antialiasing and aspect ratio policies have no lowering")
    chosen = normal_axes(range(x.rank) if axes is None else axes, x.rank)
    scales, sizes = (t if t and t.shape != (0,) else None for t in (scales, sizes))
    method = _Method(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(exclude_outside)
    )
    return _interpolate(x, chosen, scales, sizes, method)


def _interpolate(
    x: Tensor, axes: Sequence[int], scales: Tensor | None, sizes: Tensor | None, method: _Method
) -> Tensor:
    g, mode = x.g, method.mode
    if mode != "nearest" and (mode not in ("linear", "cubic") or x.dtype.kind != "f"):
        raise Unsupported(f"mode {mode!r} has no lowering for {x.dtype}")
    factors: list[float | None] = [None] * len(axes)
    if scales and not sizes:
        factors = g.array(scales.conform((len(axes),))).tolist()
        counts = [_scaled(g, x.shape[a], f or 0) for a, f in zip(axes, factors, strict=True)]
    elif sizes and not scales:
        counts = g.sizes(sizes.conform((len(axes),)))
    else:
        raise TypeError("it needs either scales or sizes")
    for axis, factor, count in zip(axes, factors, extents(g, counts), strict=True):
        size = x.shape[axis]
        if count == size and factor in (None, 1):
            continue
        scale = g.tensor(count, F32) / size if factor is None else g.constant(factor, F32)
        place = _source(g.positions(count).cast(F32), size, count, scale, method.coordinates)
        if mode == "nearest":
            x = x.take(_nearest(place, scale, method.rounding).cast(I64).clamp(0, size - 1), axis)
            continue
        first, *others = (
            x.take(index.cast(I64).clamp(0, size - 1), axis)
            * weight.cast(x.dtype).along(axis, x.rank)
            for index, weight in _neighbours(place, size, method)
        )
        x = sum(others, first)
    return x


def _neighbours(place: Tensor, size: Dim, method: _Method) -> list[tuple[Tensor, Tensor]]:
    """The indices around each place, which may lie outside the axis, and their weights."""
    if method.mode == "linear":
        place = place.clamp(0, size - 1)
        below = place.map("floor")
        return [(below, 1 - (place - below)), (below + 1, place - below)]
    a, g, indices, weights = method.cubic_a, place.g, [], []
    for offset in (-1, 0, 1, 2):
        indices.append(index := place.map("floor") + offset)
        t = (place - index).map("abs")
        near = offset in (0, 1)
        weight = (t * (a + 2) - (a + 3)) * t * t + 1 if near else (((t - 5) * t + 8) * t - 4) * a
        inside = (index >= 0) & (index < size)
        weights.append(g.where(inside, weight, 0) if method.exclude_outside else weight)
    if method.exclude_outside:
        total = sum(weights[1:], weights[0])
        weights = [weight / total for weight in weights]
    return list(zip(indices, weights, strict=True))


def _scaled(g: Builder, size: Dim, factor: float) -> Dim:
    if not 0 < factor < np.inf:
        raise Mismatch(f"scale {factor} is not a positive number")
    top, bottom = Fraction(factor).as_integer_ratio()
    if bottom <= 1024:
        return size * top // bottom
    # The product is rounded to float32 first, which lifts it to a whole number that is less than
    # 2**-25 to 2**-24 of it away. Only a size for which that range leaves doubt must be fixed.
    least, most = (size * top * (2**bits + 1) // (bottom << bits) for bits in (25, 24))
    if g.assume.equal(least, most):
        return least
    return int(np.float32(g.assume.fix(size)) * np.float32(factor))


def _source(index: Tensor, size: Dim, count: Dim, scale: Tensor, mode: str) -> Tensor:
    """Where in the input each element of the result lies."""
    g = index.g
    centred = (index + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + (g.tensor(size, F32) - g.tensor(count, F32) / scale) / 2
        case "pytorch_half_pixel":
            return g.where(g.tensor(count, I64) > 1, centred, 0)
        case "align_corners":
            return index * (size - 1) / g.tensor(count - 1, F32).map("max", 1)
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
    raise Unsupported(f"coordinate mode {mode!r} has no lowering")


def _nearest(place: Tensor, scale: Tensor, mode: str) -> Tensor:
    match mode:
        case "round_prefer_floor":
            return (place - 0.5).map("ceil")
        case "round_prefer_ceil":
            return (place + 0.5).map("floor")
        case "floor" | "ceil":
            return place.map(mode)
        case "by_direction":  # what ONNX Runtime does before opset 11, which left it open
            return place.g.where(scale < 1, place.map("ceil"), place.map("floor"))
    raise TypeError(f"nearest_mode {mode!r} is unknown")
