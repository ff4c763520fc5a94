"""Attention of many sequences at once, each over its own pages of one KV cache."""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph.node import Node, Size
from onnxjit.compiler.graph.serial import Serial
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Shape
from onnxjit.plan.paging import PAGE
from onnxjit.plan.records import Array, DType


@frozen()
class PagedAttention(Serial):
    """Causal attention, which first writes the new keys and values into its cache.

    It takes the queries as `[token, head, size]`, the cache, the tiles and the pages as
    `plan/paging.py` has them, and each head's sink. Then come the new keys and values, which lie
    as the queries do. The cache is an input that the run may change, and writing it twice does no
    harm. A layer that uses another's cache takes that layer's result in place of keys and values.
    Under ALiBi the sinks are followed by each head's slope, by which a score falls with distance.

    A token's result depends on nothing but its query and the keys and values that it sees.
    """

    scale: float
    value_size: int
    window: int = 0
    """If it is not 0, a token sees only so many keys, of which its own is the last."""
    softcap: float = 0.0

    def contiguous_operand(self) -> int | None:
        return 0

    def changed_operand(self) -> int | None:
        return 1

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (*inputs[0].shape[:2], self.value_size), F32

    def compute(self, size: Size, *inputs: Array) -> Array:
        q, cache, tiles, pages, sinks, *new = inputs
        (count, shared), (_, heads, depth) = cache.shape[:2], q.shape
        keys = cache[:, :, :depth].transpose(0, 3, 1, 2)
        values = cache[:, :, depth:].reshape(count, shared, PAGE, -1).swapaxes(1, 2)
        values = values[..., : self.value_size]
        sinks, slopes = sinks[:heads], sinks[heads:] if len(sinks) > heads else 0
        result = np.empty((len(q), heads, self.value_size), F32)
        tokens = [(row + i, at + i, own) for row, n, at, own in tiles for i in range(n)]
        for row, at, own in tokens if new[1:] else ():
            place = pages[own, at // PAGE], at % PAGE
            keys[place], values[place] = new[0][row], new[1][row]
        for row, at, own in tokens:
            seen = np.arange(at + 1)[-self.window :]
            k, v = (x[pages[own, seen // PAGE], seen % PAGE].astype(float) for x in (keys, values))
            k, v = (x.repeat(heads // shared, 1) for x in (k, v))
            scores = np.einsum("hd,nhd->nh", q[row], k) * self.scale
            scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
            scores -= (at - seen)[:, None] * slopes
            peak = np.maximum(scores.max(0), sinks)
            weights = np.exp(scores - peak)
            weights /= weights.sum(0) + np.exp(sinks - peak)
            result[row] = np.einsum("nh,nhd->hd", weights, v)
        return result
