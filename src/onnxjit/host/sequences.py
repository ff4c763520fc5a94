"""Converts between lists of arrays and the tensors that hold a compiled sequence."""

from __future__ import annotations

import math

import numpy as np

from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType


@frozen()
class Pack:
    """Gives a list's elements end to end, and a table with the offset and the shape of each.

    The table has no columns if an element does not fit `shape`, in which None is any size.
    """

    dtype: DType
    shape: tuple[int | None, ...]

    def __call__(self, items: list[Array]) -> tuple[Array, Array]:
        rank = len(self.shape)
        if any(x.ndim != rank for x in items):
            return np.empty(0, self.dtype), np.empty((0, 0), np.int64)
        table = np.zeros((len(items), 1 + rank), np.int64)
        table[:, 1:] = np.reshape([x.shape for x in items], (len(items), rank))
        table[1:, 0] = np.cumsum([x.size for x in items[:-1]])
        if any(n is not None and (table[:, 1 + a] != n).any() for a, n in enumerate(self.shape)):
            return np.empty(0, self.dtype), np.empty((0, 0), np.int64)
        return np.concatenate([np.empty(0, self.dtype), *items], axis=None), table


def collect(*items: Array) -> tuple[list[Array]]:
    return ([x.copy() for x in items],)


def unstack(stacked: Array) -> tuple[list[Array]]:
    return ([stacked[i, ...].copy() for i in range(len(stacked))],)


def unpack(data: Array, table: Array) -> tuple[list[Array]]:
    rows = table.tolist()
    return ([data[at : at + math.prod(shape)].reshape(shape).copy() for at, *shape in rows],)


def only_element(items: list[Array]) -> tuple[Array | None]:
    """An optional as a caller gets it: its value, or None."""
    return (items[0] if items else None,)
