"""Operators that make a tensor from attributes or sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.dtypes import F32, F64, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis, same_type
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.ops.strings import decoded
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.shapes.float_sizes import Ratio, Rounded
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.graph.primitives import OPAQUE, Ramp
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array

_CONSTANT_TYPES = {"float": F32, "int": I64, "string": OPAQUE}


@operator("Constant", widens=False)
def constant(g: Builder, **attributes: Any) -> Tensor:
    """A tensor has its own type. Any other value's is in its name, as in `value_floats`."""
    if not attributes:
        raise TypeError("it has no value")
    name, value = next(iter(attributes.items()))
    dtype = _CONSTANT_TYPES.get(name.removeprefix("value_").removesuffix("s"))
    return g.constant(decoded(value) if name == "value_strings" else value, dtype)


def extents(g: Builder, sizes: Sequence[Dim]) -> Shape:
    """Sizes that a model asks for, as a shape."""
    if not all(g.assume.non_negative(size) for size in sizes):
        raise Mismatch(f"shape {g.assume.show(sizes)} has a negative size")
    return tuple(g.assume.extent(size) for size in sizes)


@operator("ConstantOfShape", widens=False)
def constant_of_shape(g: Builder, shape: Tensor, value: Array | None = None) -> Tensor:
    fill = np.zeros((), F32) if value is None else value.reshape(())
    return g.constant(fill).cast(fill.dtype).expand(extents(g, g.sizes(shape)))


@operator("Shape", widens=False)
def shape_of(g: Builder, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    if all(isinstance(size, int) for size in sizes):
        return g.constant(sizes, I64)
    return g.vector(sizes)


@operator("Size", widens=False)
def size_of(g: Builder, x: Tensor) -> Tensor:
    return g.tensor(dims.product(x.shape), I64)


@operator("Range")
def arange(g: Builder, start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Tensor:
    dtype = same_type(start, limit, delta)
    first, last, step = (_whole(g, scalar) for scalar in (start, limit, delta))
    if step is not None and g.assume.equal(step, 0, likely=False):
        raise Mismatch("its delta is 0")
    if step is not None and first is not None and last is not None:
        sign = 1 if g.assume.non_negative(step) else -1
        length = dims.ceil_div(sign * (last - first), sign * step)
        return g.emit(Ramp((g.assume.extent(length),), first, (step,))).cast(dtype)
    start, span, delta = start.scalar(), limit.scalar() - start.scalar(), delta.scalar()
    if dtype.kind == "f":
        # ONNX Runtime and NumPy divide in float64, which a GPU may not have.
        on_gpu = not g.is_on_cpu and any(g.known.sources(x.node) for x in (span, delta))
        wide = dtype if on_gpu else F64
        rounds = (span.cast(wide) / delta.cast(wide)).map("ceil")
    else:
        rounds = (span + delta - g.where(delta < 0, g.constant(-1, dtype), 1)) / delta
    # A delta of 0, or bounds that are not finite, give a count that is refused.
    finite = ~delta.map("eq", 0) & (rounds.cast(F32).map("abs") < math.inf)
    (count,) = g.sizes(g.where(finite, rounds.cast(I64).map("max", 0), -1))
    if not g.assume.non_negative(count):
        raise Mismatch("its delta is 0, or its bounds are not finite")
    return g.positions(g.assume.extent(count)).cast(dtype) * delta + start


def _whole(g: Builder, scalar: Tensor) -> Dim | None:
    if g.known.sources(scalar.node):
        return None
    value = g.known.symbolic(scalar.node).item()
    if isinstance(value, Ratio):
        return dims.exact_quotient(value.top, value.bottom)
    if isinstance(value, Rounded):
        return None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    whole: Dim = value
    return whole


@operator("EyeLike", widens=False)
def eye_like(g: Builder, x: Tensor, dtype: int | None = None, k: int = 0) -> Tensor:
    rows, columns = x.shape
    diagonal = (g.positions(columns, 1, 2) - g.positions(rows, 0, 2)).map("eq", k)
    return diagonal.cast(x.dtype if dtype is None else element_type(dtype))


@operator("OneHot", widens=False)
def one_hot(g: Builder, indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    (classes,) = extents(g, g.sizes(depth.cast(I64)))
    axis = normal_axis(axis, indices.rank + 1)
    index = indices.cast(I64).insert(axis)
    index = g.where(index < 0, index + classes, index)
    off, on = (values.conform((2,)).slice(0, i, 1).reshape(()) for i in (0, 1))
    return g.where(index.map("eq", g.positions(classes, axis, index.rank)), on, off)
