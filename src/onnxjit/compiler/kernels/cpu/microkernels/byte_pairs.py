"""Exact products of bytes on x86 without VNNI, by `pmaddubsw`.

That instruction adds two products in int16, and saturates. Constant weights tell where it cannot,
whatever the other operand holds, and where even the results of two steps fit int16 together.
Flags in a panel mark the few places whose weights are too large for that, which take a slower way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.compiler.dtypes import I8, I16, I32, U8, U16
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing, Tile
from onnxjit.compiler.kernels.operands import pack_constant
from onnxjit.compiler.kernels.weights import once_per_object
from onnxjit.compiler.language.byte_vectors import pair_sums
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array

_Way = Callable[[Value, Sequence[Value], Sequence[Value]], Value]

STEP, _CHUNK = 4, 32
"""The depth of one instruction, and of a chunk of a panel."""

_STEPS = _CHUNK // STEP

_MOST = 128
"""The largest sum of weights of one sign whose products with 255 fit int16."""

_LIKELY_COLUMNS, _SAMPLED_CHUNKS = 16, 16

_APART, _FLAGGED, _WIDENED, _IN_INT16 = 1.2, 1.35, 2.3, 1.6
"""The time of a step on Zen 4, beside one whose sums are joined: by itself, in a flagged chunk,
with its operands widened in registers, and with rows that are stored as int16."""


def serves(target: Target) -> bool:
    needs = {16: "ssse3", 32: "avx2", 64: "avx512bw"}[target.vector_bytes]
    return target.has(needs) and not (target.has("avx512vnni") or target.has("avxvnni"))


def pays(weights: Array) -> bool:
    return min(_times(weights)) < _IN_INT16


def _chunks(runs: Array, columns: int) -> Array:
    """`[batch, taps, depth, n]` as `[batch, panels, chunks, steps, STEP, columns]`."""
    runs = np.pad(runs, [(0, 0), (0, 0), (0, -runs.shape[2] % _CHUNK), (0, 0)])
    panels = np.ascontiguousarray(pack_constant(runs, 1, columns))
    return panels.reshape(*panels.shape[:2], -1, _STEPS, STEP, columns)


def _too_large(chunks: Array, joined: bool) -> Array:
    """For each step of the chunks, or each two that are joined, whether int16 may overflow."""
    terms = chunks.reshape(*chunks.shape[:3], -1, 1 + joined, 2, 2, chunks.shape[-1])
    positive = np.maximum(terms, 0).sum((-4, -2), I16)
    negative = positive - terms.sum((-4, -2), I16)
    return np.asarray(np.maximum(positive, negative).max((-2, -1)) > _MOST)


@once_per_object
def _times(weights: Array) -> tuple[float, float]:
    """The likely time of a step, without and with joining."""
    first = weights[(0,) * (weights.ndim - 2)][: _CHUNK * _SAMPLED_CHUNKS]
    sample = _chunks(first[None, None], _LIKELY_COLUMNS)
    apart, joined = (_too_large(sample, joins) for joins in (False, True))
    widening = apart.mean() * (_WIDENED - _FLAGGED)
    return (
        _APART + apart.any(-1).mean() * (_FLAGGED - _APART) + widening,
        1 + joined.any(-1).mean() * (_FLAGGED - 1) + widening,
    )


@frozen()
class BytePairs:
    """The panels and the inner loop of a register tile.

    A chunk has its weights, a flag for each step that may saturate, and one for the whole chunk.
    """

    columns: int
    lanes: int
    joins: bool
    """Whether a chunk without a flag adds up two steps in int16."""
    widens: bool
    """Whether any step may saturate."""

    @staticmethod
    def of(weights: Array, columns: int, lanes: int) -> BytePairs:
        (apart, joined), largest = _times(weights), max(-int(weights.min()), int(weights.max()))
        return BytePairs(columns, lanes, bool(joined < apart), 2 * largest > _MOST)

    @property
    def format(self) -> Packing:
        return Packing(I8, _CHUNK, _CHUNK * self.columns + STEP * self.lanes)

    def pack(self, runs: Array) -> Array:
        """Lays out `[batch, taps, depth, columns]` as `[batch, panels, chunks, size]`."""
        chunks = _chunks(runs, self.columns)
        packed = np.zeros((*chunks.shape[:3], self.format.size), I8)
        weights, flags = np.split(packed, [_CHUNK * self.columns], -1)
        weights[...] = chunks.swapaxes(-1, -2).reshape(weights.shape)
        if self.widens:
            flags[..., :_STEPS] = _too_large(chunks, False)
        flags[..., _STEPS] = (_too_large(chunks, True) if self.joins else flags).any(-1)
        return packed

    def accumulate(self, k: Code, tile: Tile) -> None:
        start, depth, _, ahead, *_ = tile.panel
        # LLVM spills the sums of a longer loop.
        add, length = (_joined, 4 * STEP) if self.joins else (_apart, 2 * STEP)
        cursor = k.var(start)
        for first in k.range(0, depth, _CHUNK):
            chunk, count = cursor.get(), (depth - first).min(_CHUNK)
            flags, usual = chunk + _CHUNK * self.columns, count // length * length
            if self.joins or self.widens:
                usual = (flags + _STEPS).load().eq(0).select(usual, 0)
            for step in k.range(0, usual, length):
                for offset in range(0, length, 2 * STEP):
                    self._steps(tile, chunk, first, step + offset, add, 2)
            for step in k.range(usual, count, STEP):
                if not self.widens:
                    self._steps(tile, chunk, first, step, _apart)
                    continue
                with k.when((flags + step // STEP).load().eq(0)):
                    self._steps(tile, chunk, first, step, _apart)
                with k.otherwise():
                    self._steps(tile, chunk, first, step, _widened)
            if ahead:
                ahead.advance(k)
            cursor.set(chunk + self.format.size)

    def _steps(
        self, tile: Tile, chunk: Value, first: Value, step: Value, add: _Way, count: int = 1
    ) -> None:
        span, steps = Span(STEP * self.lanes), range(0, STEP * count, STEP)
        weights, columns = chunk + step * self.columns, range(0, self.columns, self.lanes)
        right = [
            [(weights + (x * self.columns + STEP * i)).load(span) for x in steps] for i in columns
        ]
        for row, sums in zip(tile.rows, tile.sums, strict=True):
            left = [(row + (first + step) + x).pointer(I32).load().splat(self.lanes) for x in steps]
            for total, vectors in zip(sums, right, strict=True):
                total.set(add(total.get(), left, vectors))


def _with_halves(total: Value, halves: Value) -> Value:
    return total.dot(halves.bits(I32), halves.like(1).splat(halves.lanes), I16)


def _joined(total: Value, left: Sequence[Value], right: Sequence[Value]) -> Value:
    first, second = (pair_sums(a.bits(U8), b) for a, b in zip(left, right, strict=True))
    return _with_halves(total, first + second)


def _apart(total: Value, left: Sequence[Value], right: Sequence[Value]) -> Value:
    for a, b in zip(left, right, strict=True):
        total = _with_halves(total, pair_sums(a.bits(U8), b))
    return total


def _widened(total: Value, left: Sequence[Value], right: Sequence[Value]) -> Value:
    a, b = left[0].bits(U16), right[0].bits(I16)
    return total.dot((a & 0xFF).bits(I32), b << 8 >> 8, I16).dot((a >> 8).bits(I32), b >> 8, I16)
