"""The element types that kernels handle."""

import ml_dtypes
import numpy as np

from onnxjit.plan.records import Array, DType

BOOL: DType = np.dtype(np.bool_)
U8: DType = np.dtype(np.uint8)
I8: DType = np.dtype(np.int8)
U4: DType = np.dtype(ml_dtypes.uint4)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
U64: DType = np.dtype(np.uint64)
U32: DType = np.dtype(np.uint32)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

HALVES = (F16, BF16)
"""The 16-bit floats. Kernels load and store them, but compute in float32."""

ROUNDS = 1.5 * 2**23
"""In the sum of this and a small float32, the low bits are the nearest even integer."""

INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))

_NARROW = "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn"
_NARROW += " float6_e2m3fn float6_e3m2fn int4 uint4 int2 uint2"
NARROW = frozenset(
    np.dtype(getattr(ml_dtypes, n)) for n in _NARROW.split() if hasattr(ml_dtypes, n)
)
"""The types of 8 bits or fewer that kernels only move. Each element takes a byte."""

COMPILED = frozenset((BOOL, *INTEGERS, *HALVES, F32, F64, *NARROW))


def identity(reduction: str, dtype: DType) -> float:
    """The value that a reduction starts from."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    highest = reduction == "min"
    if dtype == BOOL:
        return highest
    if dtype.kind == "f":
        return np.inf if highest else -np.inf
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


def conversion_type(integer: DType) -> DType:
    """The type that a float is converted to first. Narrow integers then wrap, as they do in C."""
    return I32 if integer.itemsize < 4 else integer


def sum_type(operand: DType) -> DType:
    """The type in which a contraction adds up its products."""
    if operand in HALVES:
        return F32
    return I32 if operand.itemsize < 4 and operand.kind in "iu" else operand


def window_type(fold: str, operand: DType) -> DType:
    """The type of a window's result. Bytes are added up in int32."""
    return I32 if fold == "add" and operand in (U8, I8) else operand


def holds(half: DType, values: Array) -> bool:
    """Whether a float type of 16 bits has all these float32 numbers. A sample refutes most."""

    def has(x: Array) -> bool:
        if half == BF16:
            return not np.bitwise_or.reduce(x.view(U32), None) & 0xFFFF
        shifted = with_half_exponent(x)
        fits = not np.bitwise_or.reduce(shifted.view(U32), None) & 0x7000_1FFF
        return fits and np.array_equal(shifted * F32.type(2.0**112), x)

    return has(values.flat[:: max(values.size // 61, 1)]) and has(values)


def with_half_exponent(x: Array) -> Array:
    """The float32 that has the bits of exponent that `x` has as a float16."""
    with np.errstate(all="ignore"):
        return np.asarray(x * F32.type(2.0**-112))
