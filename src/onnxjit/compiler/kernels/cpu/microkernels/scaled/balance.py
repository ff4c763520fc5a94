"""Splits constant weights into a factor for each feature, a scale for each column, and the rest.

The rows take the factors as they are packed. So a feature's activations count for as much as they
add to the result, however the model has shared that between them and the weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import F32, U32
from onnxjit.plan.records import Array

_FAINTEST, _LEAST_SIZE = 2.0**-60, 2.0**-100
"""The least factor, and the least size of a column. Their inverses cannot overflow a weight."""

_MOST_GROWTH = 16

_PIECE = 1 << 16
"""So many weights stay in cache through all the passes over them."""


class Balanced(NamedTuple):
    """A weight is its feature's factor, times its element of `rest`, times its column's size."""

    factors: Array
    """Powers of two up to 1, and 0 for a feature that no column reads."""
    rest: Array
    """Its columns have sizes near 1. Only powers of two have been taken out, so it is exact."""
    sizes: Array
    norms: Array
    """The L2 norm of each column of `rest`."""
    spare: Array
    """Memory like that of `rest`, for any use."""


def in_chunks(b: Array, chunk: int, width: int) -> Iterator[tuple[slice, Array]]:
    """Cuts `[runs, depth, columns]` into `[chunks, chunk, width]`, filled up with zeros.

    It gives a few chunks at a time, with their numbers, always in the same memory.
    """
    runs, depth, columns = b.shape
    each, together = -(-depth // chunk), max(_PIECE // (chunk * width), 1)
    room = np.zeros((min(together, runs * each), chunk, width), F32)
    if b.strides[1] < b.strides[2]:  # to transpose is slow, so it is left for the last copy
        room = room.reshape(-1, width, chunk).swapaxes(1, 2)
    for first in range(0, runs * each, together):
        numbers = range(first, min(first + together, runs * each))
        piece = room[: len(numbers)]
        for to, number in zip(piece, numbers, strict=True):
            part = b[number // each, number % each * chunk :][:chunk]
            to[: len(part), :columns], to[len(part) :] = part, 0
        yield slice(numbers.start, numbers.stop), piece


def balanced(w: Array) -> Balanced:
    """For `[chunks, features, columns]`, which it overwrites."""
    sizes = np.abs(w)
    # A large column would decide a plain mean over the columns, and a large feature the reverse.
    features = np.einsum("cfn->cf", sizes)
    # Nor may a faint feature decide it for a faint column, in which it need not be any fainter.
    usual = np.maximum(features, np.sort(features)[:, features.shape[1] // 2, None])
    columns = np.einsum("cfn,cf->cn", sizes, inverse(_relative(usual)))
    per_column = inverse(np.maximum(columns, _LEAST_SIZE))
    shares = np.einsum("cfn,cn->cf", sizes, per_column) / sizes.shape[2]
    # A small factor must not make an outlier of a weight in one of the columns.
    faint = np.nonzero(shares * _MOST_GROWTH < shares.max(1, keepdims=True))
    peaks = (sizes[faint] * per_column[faint[0]]).max(1)
    shares[faint] = np.maximum(shares[faint], peaks / _MOST_GROWTH)
    factors = power_of_two(np.where(features > 0, np.maximum(_relative(shares), _FAINTEST), 0))
    columns = power_of_two(np.maximum(columns, _LEAST_SIZE))
    w *= inverse(factors)[..., None]
    w *= inverse(columns)[:, None]
    return Balanced(factors, w, columns, np.sqrt(np.einsum("cfn,cfn->cn", w, w)), sizes)


def power_of_two(x: Array) -> Array:
    """The nearest, by ratio."""
    bits: Array = (x * 2**0.5).astype(F32).view(U32) & 0x7F80_0000
    return bits.view(F32)


def _relative(x: Array) -> Array:
    shares = x / np.maximum(x.max(-1, keepdims=True), np.finfo(F32).smallest_subnormal)
    return np.where(x > 0, np.maximum(shares, _FAINTEST), 0)


def inverse(x: Array) -> Array:
    """It is 0 for 0."""
    return np.divide(1, x, out=np.zeros_like(x), where=x > 0)
