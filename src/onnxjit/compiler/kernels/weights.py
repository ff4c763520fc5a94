"""Says which types hold constant weights, and which weights a shortcut may multiply.

A direct sum is exact for some weights, and users rely on that: a mask's dilation, a count, a
selection. A shortcut that rounds in between would show there, so it takes only weights that look
like the result of training, for which the direct sum rounds as well.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, I32, U8, U16, U32, holds, with_half_exponent
from onnxjit.compiler.formats import Format
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan.records import Array, DType

_Result = TypeVar("_Result")

_LARGEST = 2.0**40
"""Up to this size, a shortcut's own sums overflow no sooner than the direct one."""

_MOST_ZEROS = 1 / 8
_FEW_SIZES = 16
_WHOLE_BITS = 12
"""So many bits of fixed point count as whole numbers, as the sixteenths of a blur do."""

_FIRST = 40

PAIR_RANGE = 2.0**-100, 2.0**16
"""The sizes of weights for three bfloat16 products. The low part of a smaller one would underflow,
and a larger one would show what the low part of an input has lost that way."""


def once_per_object(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Remembers results for as long as the first argument lives, since engines ask many times.

    It is an array or a problem, which no result may refer to.
    """
    results: dict[tuple[Hashable, ...], _Result] = {}

    @functools.wraps(function)
    def remembered(first: object, *others: Hashable) -> _Result:
        if (key := (id(first), *others)) not in results:
            results[key] = function(first, *others)
            weakref.finalize(first, results.pop, key, None)
        return results[key]

    return remembered


def exact_types(b: Array, target: Target) -> list[DType]:
    """The types that hold these weights without any loss, the narrowest first. Many float32 files
    come from 16-bit ones."""
    if b.dtype != F32:
        return [b.dtype]
    halves = [BF16, F16] if target.is_arm or target.has("f16c") else [BF16]
    return [*next(([t] for t in halves if holds(t, b)), []), F32]


def stored_bits(x: Array, dtype: DType) -> Array:
    """The bits of weights in a type that holds them. NumPy takes five times as long to round."""
    if x.dtype != F32 or dtype == F32:
        return x.astype(dtype, copy=False).view(storage(dtype))
    bits = (with_half_exponent(x) if dtype == F16 else x).view(U32)
    halves: Array = (bits >> 16).astype(U16)
    return halves & 0x8000 | (bits >> 13).astype(U16) if dtype == F16 else halves


def allows_pairs(problem: Contraction) -> bool:
    """Whether a float32 contraction may be three products of bfloat16 numbers."""
    if Format.BFLOAT16_PAIR not in problem.formats:
        return False
    return isinstance(problem.b, Access) or _fit_pairs(problem.b, problem.batch_rank)


@once_per_object
def _fit_pairs(weights: Array, batch_rank: int) -> bool:
    sizes, (least, most) = np.abs(_filters(weights, batch_rank)), PAIR_RANGE
    peaks = sizes.max((0, 1))
    in_range = 0 < peaks.min() <= peaks.max() <= most and not sizes[sizes < least].any()
    return bool(in_range) and are_ordinary(sizes)


@once_per_object
def look_trained(weights: Array, batch_rank: int, most_zeros: float = _MOST_ZEROS) -> bool:
    return are_ordinary(_filters(weights, batch_rank), most_zeros)


def _filters(weights: Array, batch_rank: int) -> Array:
    """All as `[taps, depth, filters]`. Each group, or matrix of a batch, has filters of its own."""
    has_taps = math.prod(weights.shape[batch_rank:-2]) > 1
    each = sizes_of(weights) if has_taps else weights
    each = each.reshape(math.prod(weights.shape[:batch_rank]), -1, *weights.shape[-2:])
    return np.moveaxis(each, 0, 2).reshape(*each.shape[1:3], -1)


def sizes_of(weights: Array) -> Array:
    """The absolute values of `[..., depth, filters]`, as `[taps, depth, filters]`.

    In a model's file the taps lie side by side, which makes NumPy's inner loops a few steps long.
    """
    if weights.strides[-1] <= weights.strides[-2]:
        return np.abs(weights, order="C").reshape(-1, *weights.shape[-2:])
    return sizes_of(weights.swapaxes(-1, -2)).swapaxes(-1, -2)


def are_ordinary(weights: Array, most_zeros: float = _MOST_ZEROS) -> bool:
    """Whether no filter of `[taps, depth, filters]` is sparse, whole numbers, or a few sizes
    repeated. Filters and input channels that are 0 throughout do not count."""
    if not max(weights.max(), -weights.min()) < _LARGEST:
        return False
    features, filters = map(np.arange, weights.shape[1:])
    if not (filled := weights != 0).all():
        counts = filled.view(U8).sum((0, 1), I32)
        features, filters = np.flatnonzero(filled.any((0, 2))), np.flatnonzero(counts)
        fewest = (1 - most_zeros) * len(weights) * len(features)
        if not filters.size or counts[filters].min() < fewest:
            return False
    depth = len(weights) * len(features)
    # What holds of a whole filter holds of its first weights, so these can clear it.
    first = weights[: -(-_FIRST // len(features)), features[:_FIRST]][..., filters]
    suspects = weights[..., filters[_are_simple(first.reshape(-1, len(filters))[:_FIRST], depth)]]
    return not _are_simple(suspects[:, features].reshape(depth, -1)).any()


def _are_simple(weights: Array, depth: int = 0) -> Array:
    """For each column, whether it is whole numbers or has few sizes, for a filter of that depth."""
    ordered = np.sort(np.abs(weights), 0).astype(np.promote_types(weights.dtype, F32))
    fixed = np.ldexp(ordered, np.maximum(_WHOLE_BITS - np.frexp(ordered[-1])[1], 0))
    changes = np.count_nonzero(np.diff(ordered, axis=0), 0)
    few = changes < min(_FEW_SIZES, max((depth or len(weights)) // 2, 1))
    return np.asarray(few | (fixed == np.rint(fixed)).all(0))
