"""Quantizing, and products of quantized tensors, whose sums are exact in int32."""

from __future__ import annotations

from typing import Any

from onnxjit.compiler.dtypes import F32, I32, NARROW, U8
from onnxjit.compiler.frontend.builder import Builder, Quantized, Tensor, normal_axis, with_size
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.ops.linear import matmul_integer
from onnxjit.compiler.frontend.ops.windows import conv
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.values.low_precision import encode, is_integer
from onnxjit.compiler.frontend.values.requantize import requantized, saturated
from onnxjit.plan import dims


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Broadcasts a per-tensor, per-axis or per-block scale or zero point to the rank of `x`."""
    if block_size:
        axis = normal_axis(axis, x.rank)
        count = dims.ceil_div(x.shape[axis], block_size)
        parameter = parameter.conform(with_size(x.shape, axis, count))
        return parameter.take(x.g.positions(x.shape[axis]) / block_size, axis)
    if x.g.assume.equal(dims.product(parameter.shape), 1, likely=False):
        return parameter.scalar().with_rank(x.rank)
    axis = normal_axis(axis, x.rank)
    return parameter.conform((x.shape[axis],)).along(axis, x.rank)


@operator("QuantizeLinear", widens=False)
def quantize_linear(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else U8
    usual = F32 if scale.dtype in NARROW or scale.dtype.kind == "i" else scale.dtype
    working = element_type(precision) if precision else usual
    scale = _spread(scale.cast(working).widen(), x, axis, block_size)
    if (x.dtype, working, dtype.itemsize) == (F32, F32, 1) and dtype.kind in "iu":
        return requantized(x, scale, zero and _spread(zero, x, axis, block_size), dtype)
    ratio = (x.cast(working).widen() / scale).cast(working).widen()
    zero = zero and _spread(zero.widen(), x, axis, block_size)
    if is_integer(dtype):
        return saturated(ratio, zero, dtype)
    if zero:  # adding 0 would lose the sign of a zero
        ratio = g.where(zero.map("eq", 0), ratio, ratio + zero.cast(ratio.dtype))
    return encode(ratio, dtype, bool(saturate))


@operator("DequantizeLinear", widens=False)
def dequantize_linear(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    usual = F32 if scale.dtype in NARROW else scale.dtype
    dtype = element_type(output_dtype) if output_dtype else usual
    centred = x.cast(I32 if is_integer(x.dtype) else F32)
    if zero:
        centred = centred - _spread(zero.cast(centred.dtype), x, axis, block_size)
    scale = _spread(scale.widen(), x, axis, block_size)
    y = (centred.cast(scale.dtype) * scale).cast(dtype)
    if is_integer(x.dtype) and x.dtype.itemsize == 1 and dtype == F32:
        offset = zero.node if zero else None
        g.quantized[y.node] = Quantized(centred.node, scale.node, x.node, offset)
    return y


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def extreme(name: str) -> Tensor:
        """The range includes 0, so one more 0 keeps a reduction over no rows from being empty."""
        if any(map(g.assume.may_be_empty, x.shape)):
            return x.reduce(name, [x.rank - 1]).flat().pad(0, 0, 1).reduce(name, [0]).scalar()
        return x.reduce(name, range(x.rank)).scalar().map(name, 0)

    low, high = extreme("min"), extreme("max")
    scale = g.where(high > low, (high - low) / 255, 1)
    zero = saturated(-low / scale, None, U8)
    return saturated(x / scale, zero, U8), scale, zero


def _rescaled(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    if not is_integer(zero.dtype):
        return (sums.cast(F32) * factor + zero.cast(F32)).cast(zero.dtype)
    return saturated(sums.cast(F32) * factor, zero, zero.dtype)


@operator("QLinearMatMul", widens=False)
def qlinear_matmul(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    def per_row(x: Tensor) -> Tensor:
        return x.along(0, 2) if x.rank == 1 and a.rank > 1 and x.shape != (1,) else x

    factor = per_row(a_scale.widen()) * b_scale.widen() / per_row(scale.widen())
    return _rescaled(matmul_integer(g, a, b, a_zero, b_zero), factor, per_row(zero))


@operator("ConvInteger")
def conv_integer(
    g: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    x, w = (
        t.cast(I32) - _spread(zero.cast(I32), t, 0) if zero else t.cast(I32)
        for t, zero in ((x, x_zero), (w, w_zero))
    )
    return conv(g, x, w, **attributes)


@operator("QLinearConv")
def qlinear_conv(
    g: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = conv_integer(g, x, w, x_zero, w_zero, **attributes)
    sums = sums + _spread(bias, sums, 1) if bias else sums
    factor = x_scale.scalar() * _spread(w_scale, sums, 1) / scale.scalar()
    return _rescaled(sums, factor, zero.scalar())
