"""Convolutions and recurrences over many sequences at once, whose states lie in slots of a pool.

After its first operand each takes the pool, the parts and the saves, as `plan/paging.py` has them.
The pool is an input that the run may change. No slot is both read and written, so running twice
does no harm. A token's result does not depend on where its sequence was cut into parts.
"""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.graph.node import Node, Size
from onnxjit.compiler.graph.serial import Serial
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Shape
from onnxjit.plan.paging import STRIP
from onnxjit.plan.records import Array, DType


class Slotted(Serial):
    def contiguous_operand(self) -> int | None:
        return 0

    def changed_operand(self) -> int | None:
        return 1


@frozen()
class CausalConv(Slotted):
    """A depthwise convolution of `[token, channel]`, whose last operand is `[tap, channel]`.

    A slot has the tokens that the first tap reaches back to, as `[token, channel]`.
    """

    dilation: int

    def compute(self, size: Size, *inputs: Array) -> Array:
        x, pool, parts, saves, weights = inputs
        result, reach = np.empty_like(x), pool.shape[1]
        for first, count, source in parts:
            rows = np.concatenate([pool[source], x[first : first + count]])
            for i in range(count):
                result[first + i] = (rows[i : i + reach + 1 : self.dilation] * weights).sum(0)
                if slot := saves[first + i]:
                    pool[slot] = rows[i + 1 : i + 1 + reach]
        return result


@frozen()
class Recurrence(Slotted):
    """Linear attention of the values `[token, head, size]`. Each head's state is a matrix.

    Its last operands are the queries and the keys, which lie likewise, and then the decays and the
    betas, if it has them. Heads share keys and queries in groups, or else have several queries.
    A decay is a factor, for a whole state or for each of its rows.
    """

    decays: bool
    corrects: bool
    """Whether it follows the delta rule, and adds only what the state lacks of a value."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (tokens, heads, width), queries = inputs[0].shape, inputs[4].shape[1]
        assert isinstance(heads, int) and isinstance(queries, int)
        return (tokens, max(heads, queries), width), inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        v, pool, parts, saves, q, k, *gates = inputs
        (tokens, heads, width), readers = v.shape, max(v.shape[1], q.shape[1])
        q, k = q.repeat(readers // q.shape[1], 1), k.repeat(heads // k.shape[1], 1)
        result, states = np.empty((tokens, readers, width), v.dtype), pool.swapaxes(2, 3)
        for first, count, source in parts:
            now = states[source].reshape(heads, k.shape[2], -1).astype(float)
            for t in range(first, first + count):
                now = now * gates[0][t, ..., None] if self.decays else now
                added = np.pad(v[t], ((0, 0), (0, -width % STRIP)))
                if self.corrects:
                    added = (added - np.einsum("hk,hkv->hv", k[t], now)) * gates[-1][t]
                now = now + k[t, ..., None] * added[:, None]
                result[t] = np.einsum("hk,hkv->hv", q[t], now.repeat(readers // heads, 0))[
                    :, :width
                ]
                if saves[t]:
                    states[saves[t]] = now.reshape(states.shape[1:])
        return result
