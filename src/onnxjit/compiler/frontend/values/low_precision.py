"""Converts from and to the 8-bit floats and the types of fewer bits, in terms of their bytes."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnxjit.compiler.dtypes import F32, I32, U8
from onnxjit.compiler.frontend.builder import Codec, Tensor
from onnxjit.plan.records import DType


def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


def limits(dtype: DType) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def decode(x: Tensor) -> Tensor:
    """Converts a tensor of a narrow type to int32 or float32."""
    code = x.bits(U8).cast(I32)
    if is_integer(x.dtype):
        least, most = limits(x.dtype)
        return ((code - least) & (most - least)) + least
    with np.errstate(invalid="ignore"):
        table = np.arange(256, dtype=U8).view(x.dtype).astype(F32)
    return x.g.constant(table).take(code, 0)


def encode(x: Tensor, dtype: DType, saturate: bool = True, rounding: str = "up") -> Tensor:
    """Converts to a narrow type.

    Floats round to even, exponents as `rounding` says, and integers wrap.
    """
    if is_integer(dtype):
        least, most = limits(dtype)
        code = x.cast(I32) & (most - least)
    elif ml_dtypes.finfo(dtype).nmant == 0:
        code = _exponent_code(x.cast(F32), saturate, rounding)
    else:
        code = _float_code(x.cast(F32), dtype, saturate)
    return code.cast(U8).bits(dtype)


def _float_code(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    def code_of(value: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(value, F32).astype(dtype).view(U8))

    g, info, size = x.g, ml_dtypes.finfo(dtype), x.map("abs")
    bits, dropped, largest = size.bits(I32), 23 - info.nmant, code_of(float(info.max))
    rebased = bits - ((126 + info.minexp) << 23) + ((1 << dropped - 1) - 1)
    normal = (rebased + (bits.map("shr", dropped) & 1)).map("shr", dropped)
    subnormal = (size * 2.0 ** (info.nmant - info.minexp)).map("round").cast(I32)
    code = g.where(size < 2.0**info.minexp, subnormal, normal)
    code = g.where(code > largest, largest if saturate else code_of(np.inf), code)
    negative, sign = x.bits(I32) < 0, 1 << info.bits - 1
    if code_of(-0.0) == 0:  # that code is NaN's
        negative = negative & (code > 0)
        if g.opset < 24:
            code = g.where(size < np.inf, code, sign)
    return g.where(x.map("eq", x), g.where(negative, code | sign, code), code_of(np.nan))


def _exponent_code(x: Tensor, saturate: bool, rounding: str) -> Tensor:
    added = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}[rounding]
    size = x.map("abs")
    code = (size.map("min", np.inf).bits(I32).map("min", 255 << 23) + added).map("shr", 23)
    code = x.g.where(size <= 2.0**-127, 0, code)
    return x.g.where(x.map("eq", x), code.map("min", 254 if saturate else 255), 255)


CODEC = Codec(decode, encode)
