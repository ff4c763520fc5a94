"""Operators whose weights have a few bits each, and a scale for each block."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, I64, U8
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis, with_size
from onnxjit.compiler.frontend.ops.linear import matmul
from onnxjit.compiler.frontend.registry import Refused, operator
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.frontend.values.lookup import unsigned
from onnxjit.compiler.graph.primitives import (
    BlockQuantizedConstant,
    BlockScales,
    Constant,
    MatMul,
    unpacked,
)
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array

_FEW_ROWS = 3
"""Up to so many rows, unpacking the weights anew for each costs less than storing them unpacked."""

_FP4 = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
_NF4 = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635
-0.18477343022823334 -0.09105003625154495 0 0.07958029955625534 0.16093020141124725
0.24611230194568634 0.33791524171829224 0.44070982933044434 0.5626170039176941
0.7229568362236023 1"""
_BNB4 = {0: [*_FP4, *(-x for x in _FP4)], 1: list(map(float, _NF4.split()))}
"""What the 16 codes of bitsandbytes' two types stand for."""


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Each byte's fields as int32 along the last axis, the lowest first."""
    shifts = packed.g.constant(range(0, 8, bits), I32)
    fields = packed.cast(I32).insert(-1).map("shr", shifts) & (1 << bits) - 1
    return fields.reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def kept_packed(x: Tensor) -> Tensor:
    """Marks a constant so that constant folding computes nothing larger from it."""
    op = x.node.op
    return x.g.emit(Constant(op.value, frozen=True)) if isinstance(op, Constant) else x


def reshaped(x: Tensor, shape: Shape, name: str) -> Tensor:
    """Converters spell the shape of packed data in several ways, so only its size is checked."""
    assume = x.g.assume
    if not assume.equal(dims.product(x.shape), dims.product(shape)):
        raise Mismatch(f"{name} of shape {assume.show(x.shape)} should hold {assume.show(shape)}")
    return x.reshape(shape)


class _Weights(NamedTuple):
    """The weights of MatMulNBits, in whatever shapes the model gives them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor | None
    """For each element of the depth, its block."""
    width: int
    bits: int
    block: int


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: Refused[int] = 0,
) -> Tensor:
    """The weights stay packed. An `accuracy_level` of 4 lets `a` be rounded to int8."""
    if bits not in (2, 4, 8) or block_size < 8 or block_size % 8 or min(K, N) < 1:
        raise Mismatch(f"it cannot have blocks of {block_size} in {bits} bits for {K}×{N}")
    blocks, a = -(-K // block_size), a.conform((*a.shape[:-1], K))
    if 0 in b.shape:  # stands for a projection that is left out
        y = g.full((*a.shape[:-1], N), 0, a.dtype)
    else:
        reshaped(b, (N, blocks * block_size * bits // 8), "weights")
        reshaped(scales, (N, blocks), "scales")
        if zeros:
            count = -(-blocks * bits // 8) if zeros.dtype == U8 else blocks
            reshaped(zeros, (N, count), "zero points")
        if groups and not g.assume.equal(groups.shape[0], blocks * block_size):
            groups = groups.conform((K,))
        weights = _Weights(b, scales, zeros, groups and groups.slice(0, 0, K), N, bits, block_size)
        y = _with_constants(a, weights, accuracy_level == 4) or _dequantizing(a, weights)
    return y + bias.conform((N,)) if bias else y


def _by_rows(x: Tensor, rows: int) -> Tensor:
    return x.reshape((rows, dims.product(x.shape) // rows))


def _dequantizing(a: Tensor, given: _Weights) -> Tensor:
    """The product for weights that are not constant. Each run dequantizes them first."""
    b, scales, zeros, groups, width, bits, block = given
    g, depth = a.g, a.shape[-1]
    b, scales = _by_rows(kept_packed(b), width), _by_rows(scales, width)
    groups = unsigned(groups or g.positions(depth) / block, "g_idx")
    weights = unpack(b, bits).slice(1, 0, depth).move(0, 1).cast(a.dtype)
    if zeros:
        zeros = _by_rows(zeros, width)
        zeros = unpack(zeros, bits).slice(1, 0, scales.shape[1]) if zeros.dtype == U8 else zeros
    weights -= zeros.cast(a.dtype).move(0, 1).take(groups, 0) if zeros else 1 << bits - 1
    return matmul(g, a, weights * scales.move(0, 1).take(groups, 0))


def _with_constants(a: Tensor, weights: _Weights, takes_int8: bool) -> Tensor | None:
    """The product for constant weights whose groups are whole blocks, once the depth is sorted."""
    b, scales, zeros, groups, width, bits, block = weights
    g, depth = a.g, dims.static(a.shape[-1])
    if any(x and g.known.sources(x.node) for x in (b, scales, zeros, groups)):
        return None
    packed, factors = (g.array(x).reshape(width, -1) for x in (b, scales))
    blocks = factors.shape[1]
    if groups:
        order = np.argsort(g.array(groups), kind="stable")
        if (g.array(groups)[order] != np.arange(depth) // block).any():
            return None
        if (order != np.arange(depth)).any():
            codes, a = unpacked(packed, bits), a.take(g.constant(order, I64), a.rank - 1)
            codes[:, :depth] = codes[:, order]
            packed = _packed(codes.reshape(width, -1, 8 // bits), bits, 2)[..., 0]
    given = g.array(zeros).reshape(width, -1) if zeros else None
    given = unpacked(given, bits)[:, :blocks] if given is not None and given.dtype == U8 else given
    if matrix := for_gemm(a, packed, BlockScales(bits, block, factors, given, takes_int8), depth):
        return g.emit(MatMul(), a, matrix)
    codes = unpacked(packed, bits).reshape(width, blocks, block)
    return _through_maps(a, codes, factors, given, bits)


def for_gemm(a: Tensor, packed: Array, how: BlockScales, depth: int) -> Tensor | None:
    """The weights as the CPU's GEMM multiplies `a` by them, if it can: in blocks of at most 32."""
    unit, middle = math.gcd(how.block, 32), 1 << how.bits - 1
    if not a.g.is_on_cpu or a.dtype != F32 or unit * how.bits < 32:
        return None
    units = -(-depth // unit)

    def by_unit(x: Array) -> Array:
        repeated = np.repeat(x, how.block // unit, -1) if how.block > unit else x
        return np.asarray(repeated[..., :units], F32)

    zeros = None if how.zeros is None or (how.zeros == middle).all() else by_unit(how.zeros)
    scaling = replace(how, block=unit, scales=by_unit(how.scales), zeros=zeros)
    used = packed[..., : units * unit * how.bits // 8]
    return a.g.emit(BlockQuantizedConstant(used, depth=depth, scaling=scaling))


def _packed(codes: Array, bits: int, axis: int) -> Array:
    """Joins the codes along an axis, which has as many as a byte, and keeps that axis."""
    shifts = np.arange(0, 8, bits, dtype=U8).reshape(-1, *[1] * (codes.ndim - axis - 1))
    return np.asarray(np.bitwise_or.reduce(codes << shifts, axis, keepdims=True))


def _through_maps(a: Tensor, codes: Array, scales: Array, zeros: Array | None, bits: int) -> Tensor:
    """The product in elementwise primitives, for any device. Arrays are `[columns, blocks, ...]`.

    Each byte is repacked to hold elements that lie far apart along the depth, so that a vector of
    bytes unpacks to vectors of neighbours.
    """
    g, (width, blocks, _), fields = a.g, codes.shape, 8 // bits

    def by_field(x: Array) -> Array:
        padded = np.pad(x.reshape(width, blocks, -1), [(0, 0), (0, -blocks % fields), (0, 0)])
        return padded.reshape(width, fields, -1, padded.shape[2])

    codes, shifts = by_field(codes), np.arange(0, 8, bits, dtype=U8).reshape(fields, 1, 1)
    packed = g.emit(Constant(_packed(codes, bits, 1), frozen=True))
    weights = (packed.cast(I32).map("shr", g.constant(shifts, I32)) & (1 << bits) - 1).cast(a.dtype)
    weights -= 1 << bits - 1 if zeros is None else g.constant(by_field(zeros), a.dtype)
    weights *= g.constant(by_field(scales), a.dtype)

    *rows, given = a.shape
    depth = codes[0].size
    a = a.pad(len(rows), 0, depth - given)
    count = dims.product(rows)  # one that may be 0 is an expert's, and each would want a variant
    if not (g.assume.may_be_empty(count) or g.assume.non_negative(_FEW_ROWS - count, likely=False)):
        return matmul(g, a, weights.reshape((width, depth)).move(1, 0))
    axes = range(len(rows) + 1, len(rows) + 4)
    return (weights * a.reshape((*rows, 1, *codes.shape[1:]))).fold("add", *axes)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    g: Builder,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """Blocks run on through the rows of `[N, K]`. A byte has its first code in its high half.
    `training_mode` changes nothing in the result."""
    if quant_type not in _BNB4 or block_size < 2 or block_size % 2 or min(K, N) < 1:
        raise TypeError(f"it cannot have quant_type {quant_type} in blocks of {block_size}")
    blocks, count = -(-N * K // block_size), -(-N * K // 2)
    packed = reshaped(kept_packed(b), (count,), "weights")
    scales = reshaped(scales, (blocks, 1, 1), "absmax")
    if transB and K % 2 == 0 and not (g.known.sources(b.node) or g.known.sources(scales.node)):
        unit = math.gcd(K, block_size, 32)  # a block of this size lies within one row
        factors = np.repeat(g.array(scales), block_size // unit)[: N * K // unit].reshape(N, -1)
        how = BlockScales(4, unit, factors, None, levels=tuple(_BNB4[quant_type]))
        codes = g.array(b).reshape(N, -1)
        if matrix := for_gemm(a, codes >> 4 | codes << 4, how, K):
            return g.emit(MatMul(), a.conform((*a.shape[:-1], K)), matrix)
    packed = packed.pad(0, 0, blocks * block_size // 2 - count)
    pairs = packed.reshape((blocks, block_size // 2, 1)).cast(I32)
    halves = pairs.map("shr", g.constant([4, 0], I32))
    weights = g.constant(_BNB4[quant_type], a.dtype).take(halves & 15, 0)
    weights = weights * scales
    weights = weights.reshape([blocks * block_size]).slice(0, 0, N * K).reshape((N, K))
    return matmul(g, a, weights.move(0, 1) if transB else weights)


@operator("com.microsoft.GatherBlockQuantized", widens=False)
def gather_block_quantized(
    g: Builder,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only the gathered slices are unpacked. An index out of range gives zeros."""
    picked, blocked = (normal_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    in_bytes = data.dtype == U8
    is_unpackable = bits in (2, 4, 8) and not picked and (bits == 8 or blocked)
    if block_size < 0 or (in_bytes and not is_unpackable):
        raise TypeError("its bits, block_size and axes do not fit its data")
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits if in_bytes else 1))
    block: Dim = block_size or shape[blocked]
    blocks = with_size(shape, blocked, dims.ceil_div(shape[blocked], block))
    index = indices.cast(I64)
    index = g.where(index < 0, index + shape[picked], index)
    inside = (index >= 0) & (index < shape[picked])
    index = g.where(inside, index, 0)

    def integers(x: Tensor) -> Tensor:
        return unpack(x, bits) if in_bytes else x.widen()

    def spread(parameter: Tensor, packed: bool) -> Tensor:
        """A scale or zero point for each element of the result."""
        wanted = (*blocks[:-1], dims.ceil_div(blocks[-1] * bits, 8)) if packed else blocks
        x = parameter.expand(wanted).take(index / block if picked == blocked else index, picked)
        x = integers(x).slice(x.rank - 1, 0, blocks[-1]) if packed else x.widen()
        axis = blocked + (index.rank - 1) * (blocked > picked)
        x = x if picked == blocked else x.take(g.positions(shape[blocked]) / block, axis)
        return x.cast(F32)

    y = integers(data.take(index, picked)).cast(F32)
    y = y - (spread(zeros, in_bytes) if zeros else (1 << bits - 1) * in_bytes)
    return g.where(inside.along(picked, y.rank), y * spread(scales, False), 0).cast(scales.dtype)
