"""The patches that a convolution may have, and the cost rule that picks one and a micro-kernel."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import I16, I32, U8
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.microkernels.catalog import best, serving
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry, geometry, overlapped
from onnxjit.compiler.kernels.cpu.winograd import guard as winograd_guard
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import (
    MOST_POINTS,
    Transform,
    growth,
)
from onnxjit.compiler.kernels.weights import once_per_object
from onnxjit.compiler.kernels.windows import (
    WindowAxis,
    window_axes,
)
from onnxjit.compiler.problems import Access, Buffer, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div
from onnxjit.plan.records import Array, DType

Patches: TypeAlias = Mapping[int | str, tuple[Transform, ...]]
"""The transform along each axis, by the value of the knob `outputs`."""

_MOST_POINTS_IN_A_PLANE = 6
"""The most points along each of two axes. Their errors multiply, and more would pass 1e-5."""

_LARGE_PATCH, _LARGEST_PATCH = 36, 90
"""With more inputs than the first, a block of patches outgrows the cache."""

_OUTPUTS = 2, 3, 4, 6

_OBLONG = (1, 2), (1, 4), (1, 7), (2, 4), (3, 4)
"""Patches that fit a small image better, or whose weights take less memory."""

_WORTHWHILE = 0.85

_SMALL_WEIGHTS = 2 << 20

_WHOLE_SIZES = {2: 1 << 29, 4: 1 << 25}
"""The outputs of a patch of bytes under a window of 3×3, whose transforms fit int16. With each is
the bound on the results that `divided` can restore."""

_WITHOUT_VNNI = {U8: 1.9, I16: 1.4}
"""The time of one vector's dot products there, in that of an FMA."""


@frozen()
class Form:
    """A problem with its transforms."""

    problem: Contraction
    axes: tuple[WindowAxis, ...]
    transforms: tuple[Transform, ...]

    @staticmethod
    def of(problem: Contraction, transforms: tuple[Transform, ...]) -> Form:
        assert problem.windows
        axes = window_axes(problem.windows, problem.a.strides[2:-1])
        # A last patch may overhang the result, and then reads past the input.
        limits = zip(axes, problem.windows.spatial, strict=True)
        padded = tuple(dataclasses.replace(axis, limit=size) for axis, size in limits)
        return Form(problem, padded, transforms)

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

    @functools.cached_property
    def patches(self) -> tuple[Dim, ...]:
        along = (
            ceil_div(axis.positions, transform.outputs * axis.dilation) * axis.dilation
            for axis, transform in zip(self.axes, self.transforms, strict=True)
        )
        return self.problem.body.shape[1], *along

    @property
    def inner(self) -> Geometry:
        """The product of one point, for one image."""
        rows = WindowAxis(dims.product(self.patches[1:]), 0)
        a = dataclasses.replace(self.problem.a, buffer=Buffer(self.dtype, 0))
        problem = dataclasses.replace(self.problem, a=a)
        return Geometry(problem, (rows,), problem.depth, transformed=True)

    @property
    def dtype(self) -> DType:
        """The type of the transformed operands."""
        return I16 if self.problem.dtype == I32 else self.problem.dtype

    @property
    def is_safe(self) -> bool:
        b = self.problem.b
        assert not isinstance(b, Access)
        return self.problem.dtype == I32 or winograd_guard.suits(b, self.transforms)

    def cost(self, kind: type[MicroKernel], target: Target) -> float:
        """The cost of one image, in the time of vector FMAs."""
        depth, width = self.matrix
        dtype, patches = self.dtype, dims.hint(dims.product(self.patches[1:]))
        lanes, matrix = target.lanes(dtype), depth * width
        mixed = [x for x in self.transforms if not x.is_direct]
        # The phases of a stride are small, so their transforms spill no registers.
        moves = 5 / max(x.step for x in mixed) + sum(x.phases[-1].points for x in mixed) / 3
        vectors = dims.static(ceil_div(depth, lanes) + ceil_div(width, lanes))
        products = (patches + 1) * matrix * _product_time(dtype, target)  # a last tile is not full
        products *= kind.time(self.inner, target) * (1 + max(self.points - _LARGE_PATCH, 0) / 60)
        work = self.points * (products + patches * moves * vectors) + patches * 150
        stored = self.factors * matrix * dtype.itemsize * kind.bulk
        return dims.static(self.problem.body.shape[0]) * overlapped(work, stored, target)


def _product_time(left: DType, target: Target) -> float:
    """The time of one product, in that of vector FMAs."""
    slower = 1 if target.quantized == U8 else _WITHOUT_VNNI.get(left, 1)
    return slower * left.itemsize / target.vector_bytes


@once_per_object
def _largest_sum(weights: Array) -> int:
    """A bound on the products of bytes with any one filter."""
    sizes = np.abs(weights).view(U8)
    return 255 * int(sizes.sum(tuple(range(sizes.ndim - 1)), I32).max())


def _patches(problem: Contraction) -> Patches:
    assert problem.windows
    sliding = problem.windows.sliding
    if problem.dtype != I32:
        return _patches_of_floats(sliding.taps, sliding.strides)
    fits = sliding.taps == (3, 3) and not isinstance(problem.b, Access)
    sizes = (n for n, bound in _WHOLE_SIZES.items() if fits and _largest_sum(problem.b) < bound)
    return {n: (Transform(n, 3, is_whole=True),) * 2 for n in sizes}


@functools.lru_cache(256)
def _patches_of_floats(taps: tuple[int, ...], strides: tuple[int, ...]) -> Patches:
    gains = [count > step for count, step in zip(taps, strides, strict=True)]
    sizes: dict[int | str, Sequence[int]] = {n: [n if x else 1 for x in gains] for n in _OUTPUTS}
    if gains == [True, True]:
        sizes |= {f"{down}x{across}": (down, across) for down, across in _OBLONG}
    patches = {}
    for name, outputs in sizes.items():
        axes = zip(outputs, taps, strides, strict=True)
        transforms = tuple(Transform(n, count, step=step) for n, count, step in axes)
        mixed = [x.phases[0].points for x in transforms if not x.is_direct]
        is_accurate = max(mixed) <= (_MOST_POINTS_IN_A_PLANE if mixed[1:] else MOST_POINTS)
        if is_accurate and math.prod(x.points for x in transforms) <= _LARGEST_PATCH:
            patches[name] = transforms
    return patches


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
        "it takes bytes with a stride of 1 only": is_whole and max(sliding.strides) > 1,
        "it takes no stride beside a dilation": any(step > 1 < gap for _, step, gap in axes),
        "it takes one or two spatial dims only": len(sliding.taps) > 2,
        "windows that do not overlap leave nothing to save": all(n <= step for n, step, _ in axes),
    }
    return next((fault for fault, found in faults.items() if found), "")


def _accurate(kind: type[MicroKernel], problem: Contraction) -> Patches:
    patches = _patches(problem)
    if kind.most_growth == math.inf:
        return patches
    return {name: x for name, x in patches.items() if growth(x) <= kind.most_growth}


def objection(kind: type[MicroKernel], problem: Contraction, target: Target) -> str:
    fault = _objection(problem, target) or kind.objection(problem, target)
    return fault or ("" if _accurate(kind, problem) else "so large a window would lose accuracy")


def form_of(problem: Contraction, knob: int | str) -> Form:
    return Form.of(problem, _patches(problem)[knob])


@once_per_object
def costs(problem: Contraction, kind: type[MicroKernel], target: Target) -> dict[int | str, float]:
    """For each value of the knob, the likely time as a part of that of direct FMA.

    The best is first. Twice the weights must save a fifth of the time, unless they are small.
    """
    assert not isinstance(problem.b, Access)
    positions = dims.hint(dims.product(problem.body.shape[2:-1]))
    work = positions * problem.b.size * _product_time(problem.a.memory.dtype, target)
    direct, patches = overlapped(work, problem.b.nbytes, target), _accurate(kind, problem)
    found = {name: Form.of(problem, x).cost(kind, target) / direct for name, x in patches.items()}
    each = problem.b.nbytes * kind.bulk / math.prod(problem.b.shape[1:-2])

    def price(name: int | str) -> float:
        stored = each * math.prod(x.factors for x in patches[name])
        return found[name] * math.cbrt(max(stored, _SMALL_WEIGHTS))

    return {name: found[name] for name in sorted(found, key=price)}


def best_form(kind: type[MicroKernel], problem: Contraction, target: Target) -> Form:
    return form_of(problem, next(iter(costs(problem, kind, target))))


@once_per_object
def _shares(problem: Contraction, target: Target) -> dict[type[MicroKernel], float]:
    """The least cost with each micro-kernel for which the transforms beat the best direct way.

    With weights that the guard cannot vouch for, the kernel would take the direct way after all.
    """
    if _objection(problem, target):
        return {}
    shares, direct = {}, best(Use.CONV, problem, target)
    bar = _WORTHWHILE * (direct.time(geometry(problem), target) if direct else 1)
    for kind in serving(Use.WINOGRAD):
        if objection(kind, problem, target):
            continue
        least, *_ = costs(problem, kind, target).values()
        form = best_form(kind, problem, target)
        if least < bar and kind.pays([form.inner], target, 1) and form.is_safe:
            shares[kind] = least
    return shares


def share(problem: Contraction, target: Target) -> float:
    """The part of direct FMA's time that the transforms take, or 1 if they do not pay."""
    return min(_shares(problem, target).values(), default=1) if problem.windows else 1


def pays(kind: type[MicroKernel], problem: Contraction, target: Target) -> bool:
    return _shares(problem, target).get(kind) == share(problem, target)
