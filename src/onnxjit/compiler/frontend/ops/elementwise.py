"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

import functools
import math

from onnxjit.compiler.dtypes import BOOL, COMPILED, F32, F64, NARROW
from onnxjit.compiler.frontend.builder import Builder, Operand, Tensor, Value, add_up, numbers
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.ops import strings
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.frontend.values import low_precision
from onnxjit.compiler.frontend.values.strings import Strings
from onnxjit.compiler.graph.primitives import OPAQUE
from onnxjit.plan.records import DType

_NAMED_ALIKE = """Abs Add And Atan Ceil Div Exp Expm1 Floor Log Log1p Max Min Mul Neg Not Or Round
Sqrt Sub Tanh Xor"""
_MAPS = {name: name.lower() for name in _NAMED_ALIKE.split()}
_MAPS |= {f"Bitwise{name}": name.lower() for name in ("And", "Not", "Or", "Xor")}
_MAPS |= {"Less": "lt", "LessOrEqual": "le", "Sum": "add"}
"""The operators that are one map, with its name."""


def _map(name: str, g: Builder, first: Tensor, *others: Tensor) -> Tensor:
    """Max, Min and Sum take any number of inputs, and give a single one back as it is."""
    if not others and name not in ("add", "max", "min"):
        return first.map(name)
    return functools.reduce(functools.partial(g.map, name), others, first)


for _operator, _name in _MAPS.items():
    operator(_operator)(functools.partial(_map, _name))


@operator("Greater")
def greater(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Mean")
def mean(g: Builder, *terms: Tensor) -> Tensor:
    return add_up(terms) / len(terms)


@operator("Reciprocal")
def reciprocal(g: Builder, x: Tensor) -> Tensor:
    return 1 / x


@operator("Pow")
def power(g: Builder, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind != "f" and exponent.dtype.kind == "f":
        return base.cast(F64).map("pow", exponent.cast(F64)).cast(base.dtype)
    return base.map("pow", exponent.cast(base.dtype))


@operator("Mod")
def mod(g: Builder, a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    rest = a.map("rem", b)
    if fmod or a.dtype.kind == "u":
        return rest
    # The result takes the divisor's sign.
    rest = g.where(g.where(b < 0, rest > 0, rest < 0), rest + b, rest)
    if a.dtype.kind != "f":
        return rest
    return g.where(rest.map("eq", 0), g.where(b < 0, g.constant(-0.0, a.dtype), 0), rest)


@operator("Erf")
def erf(g: Builder, x: Tensor) -> Tensor:
    return x.map("erf") if x.dtype.kind == "f" else x.cast(F32).map("erf").cast(x.dtype)


@operator("Sign")
def sign(g: Builder, x: Tensor) -> Tensor:
    positive = g.where(x > 0, 1, x)
    return positive if x.dtype.kind == "u" else g.where(x < 0, -1, positive)


@operator("IsNaN")
def is_nan(g: Builder, x: Tensor) -> Tensor:
    return ~x.map("eq", x)


@operator("IsInf")
def is_inf(g: Builder, x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    high, low = x.map("eq", math.inf), x.map("eq", -math.inf)
    return (high & bool(detect_positive)) | (low & bool(detect_negative))


@operator("Clip")
def clip(g: Builder, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    for name, limit in (("max", min), ("min", max)):
        if isinstance(limit, Tensor) and set(limit.shape) <= {1}:
            limit = limit.reshape(())
        x = x if limit is None else x.map(name, limit)
    return x


@operator("Where", widens=False)
def where(g: Builder, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return g.where(condition, yes, no)


@operator("Cast", widens=False, composite=True)
def cast(g: Builder, x: Value, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(x, element_type(to), saturate, round_mode)


@operator("CastLike", widens=False, composite=True)
def cast_like(
    g: Builder, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    dtype = OPAQUE if isinstance(like, Strings) else numbers(like)[0].dtype
    return _cast(x, dtype, saturate, round_mode)


def _cast(value: Value, dtype: DType, saturate: int, rounding: str) -> Value:
    if dtype.hasobject:
        return strings.spelled(value)
    x = strings.parsed(value, dtype) if isinstance(value, Strings) else numbers(value)[0]
    if dtype in NARROW and dtype != x.dtype:
        return low_precision.encode(x, dtype, bool(saturate), rounding)
    # A cast within another operator's definition only restores the type of that operator.
    return x.cast(dtype, rounds=x.g.origin.operator in ("Cast", "CastLike"))


@operator("Identity", widens=False, composite=True)
def identity(g: Builder, x: Value) -> Value:
    return x


@operator("Equal", composite=True)
def equal(g: Builder, a: Value, b: Value) -> Value:
    return strings.equal(a, b) if isinstance(a, Strings) else g.map("eq", *numbers(a, b))


@operator("BitCast", widens=False)
def bit_cast(g: Builder, x: Tensor, to: int) -> Tensor:
    dtype = element_type(to)
    if {x.dtype, dtype} & NARROW or dtype == BOOL or dtype not in COMPILED:
        raise Unsupported(f"it has no kernel from {x.dtype} to {dtype}")
    if dtype.itemsize != x.dtype.itemsize:
        raise TypeError(f"{x.dtype} and {dtype} differ in size")
    return x.cast(dtype) if x.dtype == BOOL else x.bits(dtype)


@operator("BitShift")
def bit_shift(g: Builder, x: Tensor, count: Tensor, direction: str) -> Tensor:
    last = 8 * x.dtype.itemsize - 1
    valid = (count >= 0) & (count <= last)
    shifted = x.map({"LEFT": "shl", "RIGHT": "shr"}[direction], g.where(valid, count, last))
    return shifted if direction == "RIGHT" and x.dtype.kind == "i" else g.where(valid, shifted, 0)
