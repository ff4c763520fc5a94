"""Vector math, written in the kernel language so that generated code calls no library.

Each function is within a few units in the last place, and treats NaN and infinity as NumPy does.
The float32 coefficients are minimax fits of the relative error; float64 uses plain series.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import F32, F64, I32, I64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value

_EXP_TAIL = {  # (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2
    F32: (0.499999934, 0.166665203, 0.0416683918, 0.00836875603, 0.00138145177),
    F64: tuple(1 / math.factorial(n) for n in range(2, 14)),
}
_LN2 = {  # in two parts, the first so short that its multiples are exact
    F32: (0.693359375, math.log(2) - 0.693359375),
    F64: (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10),
}
_ERF = (  # erf(x) / x as a ratio of polynomials in x**2, up to where erf rounds to 1
    (1.12837915, 0.190594758, 0.0527694355, 0.00377259438, 0.00028484475, 2.04602266e-06),
    (1.0, 0.502242937, 0.11418314, 0.0149832864, 0.00116386892, 3.80477891e-05),
    3.925,
)
_TANH = (
    (1.0, 0.133797192, 0.00349403597, 2.05835031e-05, 1.33190995e-08),
    (1.0, 0.467130344, 0.0258710787, 0.000328309509, 7.76203133e-07),
    9.02,
)
_TURNS_PER_RADIAN = (  # 1 / (2 pi), 28 bits at a time
    "0x1.45f3068p-3",
    "0x1.727220ap-29",
    "0x1.29fc274p-58",
    "0x1.7d1f534p-86",
    "0x1.bb81b68p-115",
    "0x1.14acc9ep-141",
    "0x1.0e4107p-172",
)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial whose coefficients start at the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _layout(x: Value) -> tuple[np.dtype[np.generic], int, int]:
    """The integer type of the same size, the mantissa's bits and the exponent's bias."""
    return (I32, 23, 127) if x.dtype == F32 else (I64, 52, 1023)


def _reduce_exponent(x: Value) -> tuple[Value, Value]:
    """Splits x into n * ln(2) + r. Gives n as an integer, and exp(r) - 1."""
    integer, mantissa, _ = _layout(x)
    shifter = x.like(1.5 * 2.0**mantissa)  # adding it rounds to a whole number in the low bits
    shifted = x.fma(1 / math.log(2), shifter)
    whole, (high, low) = shifted - shifter, _LN2[x.dtype]
    r = whole.fma(-low, whole.fma(-high, x))
    n = shifted.bits(integer) - shifter.bits(integer)
    return n, _polynomial(r, _EXP_TAIL[x.dtype]).fma(r * r, r)


def _power_of_two(n: Value, like: Value, more: int = 0) -> Value:
    _, mantissa, bias = _layout(like)
    return ((n + (bias + more)) << mantissa).bits(like.dtype)


def exp(x: Value) -> Value:
    _, mantissa, bias = _layout(x)
    reach = (bias + mantissa + 2) * math.log(2)
    n, growth = _reduce_exponent(x.max(-reach).min(reach))
    # Scaling in two steps reaches both infinity and the subnormals.
    first = _power_of_two(n >> 1, x)
    return growth.fma(first, first) * _power_of_two(n - (n >> 1), x)


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0. A masked score gives 0 without a subnormal number on the way."""
    _, mantissa, bias = _layout(x)
    n, growth = _reduce_exponent(x.max(-(bias + mantissa + 1) * math.log(2)))
    scale = _power_of_two(n, x, mantissa + 1)  # the lowest n gives an exponent field of 0, and so 0
    return growth.fma(scale, scale) * 2.0 ** -(mantissa + 1)


def expm1(x: Value) -> Value:
    n, growth = _reduce_exponent(x.max(-40).min(40))
    scale = _power_of_two(n, x)
    return (x > 40).select(exp(x), growth.fma(scale, scale - 1))


def log(x: Value) -> Value:
    integer, mantissa, _ = _layout(x)
    subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = subnormal.select(x * 2.0**mantissa, x).bits(integer)
    # x is m * 2**n with m between sqrt(1/2) and sqrt(2), and log(m) is 2 * atanh((m-1) / (m+1)).
    n = (bits - x.like(math.sqrt(0.5)).bits(integer)) >> mantissa
    m = (bits - (n << mantissa)).bits(x.dtype)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / k for k in range(3, 11 if x.dtype == F32 else 23, 2)])
    power, (high, low) = (
        n.to(I32).to(x.dtype) - subnormal.select(x.like(mantissa), 0),
        _LN2[x.dtype],
    )
    result = power.fma(high, s.fma(2, series.fma(s * s * s, power * low)))
    edge = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, edge)


def log1p(x: Value) -> Value:
    # The ratio makes up for what rounding 1 + x loses.
    u = x + 1
    return (u.eq(1) | u.eq(math.inf)).select(x, log(u) * (x / (u - 1)))


def _odd_ratio(x: Value, top: Sequence[float], bottom: Sequence[float], limit: float) -> Value:
    """An odd function that levels off at exactly 1."""
    square = x * x
    ratio = x * _polynomial(square, top) / _polynomial(square, bottom)
    # Just short of the limit the ratio may pass 1, and far beyond it overflows.
    return (square > limit * limit).select(x, ratio).max(-1).min(1)


def tanh(x: Value) -> Value:
    if x.dtype == F32:
        return _odd_ratio(x, *_TANH)
    grown = expm1((x.apply("abs") * 2).min(40))
    return (grown / (grown + 2)).apply("copysign", x)


def erf(x: Value) -> Value:
    if x.dtype == F32:
        return _odd_ratio(x, *_ERF)
    # A series whose terms are all positive, so that nothing cancels. It has converged by |x| = 6.
    near = x.max(-6).min(6)
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)]
    value = near * _polynomial(near * near, terms) * exp(-(near * near)) * (2 / math.sqrt(math.pi))
    return (x.apply("abs") > 6).select(x, value).max(-1).min(1)


def atan(x: Value) -> Value:
    """Halving the angle twice leaves less than 0.2, where the plain series is short."""
    size = x.apply("abs")
    t = (size > 1).select(1 / size, size)
    for _ in range(2):
        t = t / (t.fma(t, 1).apply("sqrt") + 1)
    terms = 6 if x.dtype == F32 else 12
    angle = t * _polynomial(t * t, [4 * (-1) ** n / (2 * n + 1) for n in range(terms)])
    angle = (size < 2.0**-30).select(size, angle)  # halving would lose the bits of a subnormal
    return (size > 1).select(math.pi / 2 - angle, angle).apply("copysign", x)


def remainder(a: Value, b: Value) -> Value:
    """C's fmod, which is exact: long division, in which every subtraction is."""
    k, lanes = a.function, max(a.lanes, b.lanes)
    assert isinstance(k, Code)
    (integer, mantissa, _), size, divisor = _layout(a), a.apply("abs"), b.apply("abs")
    defined = (size < math.inf) & (divisor > 0)
    rest = k.var(defined.select(size, math.nan).splat(lanes))

    def normal(x: Value) -> tuple[Value, Value]:
        """The bits of a value that is scaled if it is subnormal, and what undoes that."""
        tiny = x < float(np.finfo(x.dtype).tiny)
        scaled = tiny.select(x * 2.0**mantissa, x).bits(integer)
        return scaled, tiny.select(x.like(2.0**-mantissa), 1)

    fraction = normal(divisor)[0] & (1 << mantissa) - 1
    with k.loop():
        left = rest.get()
        k.break_if(~(left >= divisor).fold(Value.__or__))
        # The largest multiple of the divisor by a power of two that fits is over half of the rest.
        bits, undo = normal(left)
        alike = (bits & -(1 << mantissa)) | fraction
        multiple = alike.bits(a.dtype) * (alike > bits).select(undo * 0.5, undo)
        rest.set((left >= divisor).select(left - multiple, left))
    return rest.get().apply("copysign", a)


def _sine_of_turns(x: Value, phase: float) -> Value:
    """The sine of a float32, whose product with each piece of 1 / (2 pi) is exact in float64."""
    wide = x.to(F64)
    turns = wide.like(phase)
    for piece in _TURNS_PER_RADIAN:
        part = wide * float.fromhex(piece)
        turns = turns + (part - part.apply("round"))
    turns = turns - turns.apply("round")
    mirrored = turns.like(0.5).apply("copysign", turns) - turns
    angle = (turns.apply("abs") > 0.25).select(mirrored, turns) * math.tau
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    return (angle * _polynomial(angle * angle, series)).to(F32)


def sin(x: Value) -> Value:
    return _sine_of_turns(x, 0)


def cos(x: Value) -> Value:
    return _sine_of_turns(x, 0.25)


def power(base: Value, exponent: Value) -> Value:
    # The logarithm's error grows with the exponent, so float32 goes through float64.
    size = base.apply("abs")
    result = exp(log(size.to(F64)) * exponent.to(F64)).to(base.dtype)
    result = (size.eq(1) & exponent.eq(exponent)).select(1, result)
    whole = exponent.apply("floor").eq(exponent)
    odd = whole & (exponent * 0.5).apply("floor").ne(exponent * 0.5)
    result = odd.select(result.apply("copysign", base), result)
    result = ((base < 0) & (size < math.inf) & ~whole).select(math.nan, result)
    return (exponent.eq(0) | base.eq(1)).select(1, result)
