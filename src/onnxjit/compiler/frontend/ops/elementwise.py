"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from onnxjit.compiler.dtypes import BOOL, F32, F64
from onnxjit.compiler.frontend.builder import Builder, Operand, Tensor
from onnxjit.compiler.frontend.model import element_type
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Unsupported

_UNARY = {
    "Abs": "abs",
    "BitwiseNot": "not",
    "Ceil": "ceil",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "neg",
    "Not": "not",
    "Round": "round",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_FOLDED = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "div",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Max": "max",
    "Min": "min",
    "Mul": "mul",
    "Or": "or",
    "Sub": "sub",
    "Sum": "add",
    "Xor": "xor",
}


def _unary(name: str) -> Callable[..., Tensor]:
    return lambda g, x: x.map(name)


def _folded(name: str) -> Callable[..., Tensor]:
    return lambda g, *inputs: functools.reduce(lambda a, b: a.map(name, b), inputs)


for _operator, _name in _UNARY.items():
    operator(_operator)(_unary(_name))
for _operator, _name in _FOLDED.items():
    operator(_operator)(_folded(_name))


@operator("Greater")
def greater(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator("GreaterOrEqual")
def greater_or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator("Mean")
def mean(g: Builder, first: Tensor, *rest: Tensor) -> Tensor:
    return sum(rest, first) / (1 + len(rest))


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
    return g.where(g.where(b < 0, rest > 0, rest < 0), rest + b, rest)


@operator("Erf")
def erf(g: Builder, x: Tensor) -> Tensor:
    return x.map("erf") if x.dtype.kind == "f" else x.cast(F32).map("erf").cast(x.dtype)


def _circular(name: str, x: Tensor) -> Tensor:
    if x.dtype == F64:
        raise Unsupported("it has no kernel for float64")
    return x.map(name)


@operator("Sin")
def sin(g: Builder, x: Tensor) -> Tensor:
    return _circular("sin", x)


@operator("Cos")
def cos(g: Builder, x: Tensor) -> Tensor:
    return _circular("cos", x)


@operator("Tan")
def tan(g: Builder, x: Tensor) -> Tensor:
    return _circular("sin", x) / _circular("cos", x)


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
    if min is not None:
        x = x.map("max", min.reshape(()) if isinstance(min, Tensor) and _single(min) else min)
    if max is not None:
        x = x.map("min", max.reshape(()) if isinstance(max, Tensor) and _single(max) else max)
    return x


def _single(x: Tensor) -> bool:
    return all(size == 1 for size in x.shape)


@operator("Where", widens=False)
def where(g: Builder, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return g.where(condition, yes, no)


@operator("Cast", widens=False)
def cast(g: Builder, x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.cast(element_type(to))


@operator("CastLike", widens=False)
def cast_like(
    g: Builder, x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return x.cast(like.dtype)


@operator("Identity", widens=False)
def identity(g: Builder, x: Tensor) -> Tensor:
    return x


@operator("Dropout", widens=False)
def dropout(
    g: Builder,
    x: Tensor,
    ratio: Operand | None = None,
    training_mode: Tensor | None = None,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    if training_mode and np.any(g.array(training_mode)):
        raise Unsupported("it is in training mode")
    return x, g.constant(1, BOOL if g.opset >= 10 else x.dtype).expand(x.shape)
