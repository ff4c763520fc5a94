"""Lays out the right operand of a contraction in panels, each as wide as a tile."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, U32
from onnxjit.compiler.kernels.cpu.gemm.tiles import RegisterTile
from onnxjit.compiler.kernels.cpu.transpose import transposed
from onnxjit.compiler.kernels.operands import pack_constant, packed_size
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast, storage
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.target import Target
from onnxjit.plan.records import Array, Deferred, DType


def exact_types(b: Array, target: Target) -> list[DType]:
    """The types that hold these weights without any loss, the narrowest first. Many float32 files
    come from 16-bit ones."""
    if b.dtype != F32:
        return [b.dtype]

    def holds(dtype: DType, x: Array) -> bool:
        if dtype == BF16:
            return not np.bitwise_or.reduce(x.view(U32), None) & 0xFFFF
        with np.errstate(over="ignore"):
            return np.array_equal(x.astype(F16), x)

    halves = [BF16, F16] if target.is_arm or target.has("f16c") else [BF16]
    sample = b.flat[:: max(b.size // 61, 1)]
    return [*next(([t] for t in halves if holds(t, sample) and holds(t, b)), []), F32]


def deferred(b: Array, batch_rank: int, tile: RegisterTile) -> Deferred:
    """The panels of constant weights, in the type that the tile stores them in."""

    def make() -> Array:
        stored = b.astype(tile.weights, copy=False).view(storage(tile.weights))
        return pack_constant(stored, batch_rank, tile.columns, tile.group)

    return Deferred(storage(tile.weights), packed_size(b, tile.columns), make)


def pack_panel(
    k: Code,
    tile: RegisterTile,
    panel: Value,
    b: Value,
    strides: Sequence[Value],
    depth: Value,
    count: Value,
) -> None:
    """Copies `depth` rows of `b`. Columns from `count` on are filled with harmless values."""
    (down, across), lanes = strides, tile.lanes
    done = k.const(0)
    if down.known == 1 and across.known != 1:
        done = depth // lanes * lanes
        for start in k.range(0, tile.columns, lanes):
            sources = [b + (start + i).min(count - 1) * across for i in range(lanes)]
            for row in k.range(0, done, lanes):
                square = transposed([(source + row).load(Span(lanes)) for source in sources])
                for i, vector in enumerate(square):
                    (panel + ((row + i) * tile.columns + start)).store(vector)

    def copy(ragged: bool) -> None:
        offsets = None if across.known == 1 else k.lane_numbers(lanes) * across
        for row in k.range(done, depth):
            for start in (
                range(0, tile.columns, lanes) if not offsets else k.range(0, tile.columns, lanes)
            ):
                span = Span(lanes, (count - start).max(0) if ragged else None)
                vector = (b + (row * down + across * start)).load(span, offsets)
                (panel + (row * tile.columns + start)).store(vector)

    if across.known != 1:
        copy(ragged=True)
        return
    with k.when(count >= tile.columns):
        copy(ragged=False)
    with k.otherwise():
        copy(ragged=True)


def in_bfloat16(x: Value) -> Value:
    """The bits of the nearest bfloat16."""
    return x.round_bfloat16() if "round_bfloat16" in x.function.builtins else cast(x, F32, BF16)


def widen_panel(k: Code, tile: RegisterTile, panel: Value, stored: Value, depth: Value) -> None:
    """Converts weights of 16 bits once, for all the tiles that are going to read them."""
    span = Span(tile.lanes * tile.group)
    for start in k.range(0, depth * tile.columns, tile.vectors * span.lanes):
        for offset in range(0, tile.vectors * span.lanes, span.lanes):
            vector = (stored + (start + offset)).load(span)
            (panel + (start + offset)).store(tile.widened(vector, tile.dtype))
