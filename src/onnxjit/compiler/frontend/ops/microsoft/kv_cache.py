"""How GroupQueryAttention stores keys and values, as `[batch, head, position, size]`."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnxjit.compiler.dtypes import I8, I32, U8
from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.compiler.frontend.ops.microsoft.block_quantized import unpack
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_FLOAT8, _FLOAT8_MOST = np.dtype(ml_dtypes.float8_e4m3fn), 448


@dataclass(frozen=True)
class CacheFormat:
    """The element format of a cache: floats, int8, float8, or 4 bits offset by 8, two in a byte."""

    scale: Tensor | None
    bits: int
    is_float: bool = False

    @staticmethod
    def of(
        kind: str, bits: int, scale: Tensor | None, new: Tensor, cache: Tensor | None
    ) -> CacheFormat:
        if kind == "NONE" and not bits:
            return CacheFormat(None, 0)
        if kind not in ("PER_TENSOR", "PER_CHANNEL") or bits not in (4, 8) or not scale:
            raise TypeError("a quantized cache needs a quant_type, 4 or 8 bits, and its scales")
        shape = (1, new.shape[1], 1, new.shape[3]) if kind == "PER_CHANNEL" else (1, 1, 1, 1)
        scale = scale.flat().conform((dims.product(shape),)).reshape(shape)
        return CacheFormat(scale, bits, bits == 8 and bool(cache and cache.dtype.kind not in "iu"))

    def codes(self, x: Tensor) -> Tensor:
        """The numbers that stand for `x`, if the cache is quantized."""
        if not self.scale:
            return x
        limit, x = 1 << self.bits - 1, x * x.g.where(self.scale.map("eq", 0), 1, 1 / self.scale)
        if self.is_float:
            return x.clamp(-_FLOAT8_MOST, _FLOAT8_MOST).cast(_FLOAT8).widen()
        return x.map("round").clamp(-limit, limit - 1)

    def encode(self, x: Tensor) -> Tensor:
        if not self.scale:
            return x
        limit, codes = 1 << self.bits - 1, self.codes(x)
        if self.bits == 8:
            return codes if self.is_float else codes.cast(I8)
        low, high = (codes.slice(3, i, x.shape[3] // 2, 2).cast(I32) + limit for i in (0, 1))
        return (low | high.map("shl", 4)).cast(U8)

    def narrowed(self, present: Tensor) -> Tensor:
        """A cache in its output's type. One of float8 has been widened, as all operands are."""
        return present.cast(_FLOAT8) if self.is_float else present

    def decode(self, stored: Tensor) -> Tensor:
        if not self.scale:
            return stored
        codes = stored if self.bits == 8 else unpack(stored, 4) - 8
        return codes.cast(self.scale.dtype) * self.scale


def append(past: Tensor, new: Tensor, start: Tensor, capacity: Dim) -> Tensor:
    """A cache whose rows hold `start` positions of the past, then the new ones, and then zeros.

    Each row of a batch has its own `start`. Selecting, unlike scattering, copies the past once.
    """
    g, had, (batch, heads, length, size) = new.g, past.shape[2], new.shape

    def arriving(first: Dim, count: Dim) -> Tensor:
        shape, index = (batch, heads, count, size), g.positions(count, 2, 4) + first - start
        if length == 0:
            return g.full(shape, 0, new.dtype)
        picked = new.gather([0, 1, None, 3], shape, index.clamp(0, length - 1))
        return g.where(index < length, picked, 0)

    kept = g.where(g.positions(had, 2, 4) < start, past, arriving(0, had))
    return g.concat([kept, arriving(had, capacity - had)], 2)


@dataclass(frozen=True)
class SlidingWindow:
    """A cache that holds only the latest positions, from its first row on. When it is full, it
    drops all that the window no longer needs at once."""

    capacity: Dim
    window: int

    def evicted(self, count: Tensor) -> Tensor:
        """How many positions have been dropped after `count` tokens."""
        stride = self.capacity - self.window + 1
        return ((count - self.capacity).map("max", 0) + (stride - 1)) / stride * stride

    def positions(self, start: Tensor, length: Dim) -> Tensor:
        """For the rows of the past and then the new ones, their positions. Unused rows get -1."""
        g = start.g
        rows = g.positions(self.capacity + length, 2, 4)
        old, new = rows + self.evicted(start), rows - self.capacity + start
        return g.where(rows < self.capacity, g.where(old < start, old, -1), new)

    def present(self, joined: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """The cache after the step, from the rows of the past followed by the new ones."""
        g = joined.g
        places = g.positions(self.capacity, 2, 4) + self.evicted(end)
        rows = g.where(places < start, places - self.evicted(start), places - start + self.capacity)
        shape = (*joined.shape[:2], self.capacity, joined.shape[3])
        moved = joined.gather([0, 1, None, 3], shape, g.where(places < end, rows, 0))
        return g.where(places < end, moved, 0)
