"""Finds values among constant keys, and checks conditions while a model runs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.compiler.graph import primitives as p
from onnxjit.plan.records import Array, DType

_FEW_KEYS = 8
_SMALL_TABLE = 1 << 12


def required(holds: Tensor, complaint: str, dtype: DType = I64) -> Tensor:
    """Zeros of the condition's shape. Computing them fails the run where it does not hold.

    The check is an index into a table of one zero, which every device already reports.
    """
    g = holds.g
    return g.emit(p.Gather((None,), complaint), g.constant([0], dtype), (~holds).cast(I64))


def require(x: Tensor, holds: Tensor, complaint: str) -> Tensor:
    """The integers `x`. A run that uses them fails with `complaint` where `holds` is false."""
    return x + required(holds, complaint, x.dtype)


def unsigned(indices: Tensor, name: str) -> Tensor:
    """Indices of which none may count from the end, as they do in ONNX's Gather."""
    return require(indices, indices >= 0, f"{name} holds a negative index")


def _as_integers(x: Tensor, keys: Array) -> tuple[Tensor, Array]:
    """Integers that are equal where the floats are, or where both are NaN."""
    kind = I32 if x.dtype.itemsize == 4 else I64
    bits = x.g.where(x.map("eq", x), (x + 0.0).bits(kind), -1)
    return bits, np.where(np.isnan(keys), -1, (keys.astype(x.dtype) + 0).view(kind))


def look_up(x: Tensor, keys: Sequence[float] | Array, values: Array, default: object) -> Tensor:
    """The value of the first key that each element equals, or else the default."""
    g, x, keys = x.g, x.widen(), np.asarray(keys)
    if x.dtype.kind == "f":
        x, keys = _as_integers(x, keys)
    keys, first = np.unique(keys.astype(I64), return_index=True)
    values, x = np.append(values[first], np.array(default, values.dtype)), x.cast(I64)
    if len(keys) <= _FEW_KEYS:
        result = g.constant(values[-1]).expand(x.shape)
        for key, value in zip(keys.tolist(), values, strict=False):
            result = g.where(x.map("eq", key), g.constant(value), result)
        return result
    low, high = int(keys[0]), int(keys[-1])
    if high - low < max(_SMALL_TABLE, 8 * len(keys)):
        table = np.full(high - low + 2, values[-1])
        table[keys - low] = values[:-1]
        return g.constant(table).take(g.where((x >= low) & (x <= high), x - low, -1), 0)
    # A binary search for the last key that is not greater.
    ordered, place, count = g.constant(keys), g.full(x.shape, 0, I64), len(keys)
    while count > 1:
        further = place + count // 2
        place, count = g.where(ordered.take(further, 0) <= x, further, place), count - count // 2
    return g.constant(values).take(g.where(ordered.take(place, 0).map("eq", x), place, -1), 0)
