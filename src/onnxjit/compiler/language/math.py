"""Vector math, written in the kernel language so that generated code calls no library.

Each function is within a few units in the last place, and treats NaN and infinity as NumPy does.
The float32 coefficients are minimax fits of the relative error; float64 uses plain series.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import F32, F64, I32, I64
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.language.shuffles import by_registers
from onnxjit.compiler.language.tables import has_tables, saturating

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
_ATAN = (
    -0.333331527,
    0.199937728,
    -0.142110551,
    0.106660037,
    -0.0755221217,
    0.0432118343,
    -0.0163679108,
    0.00292068769,
)
"""(atan(t) - t) / t**3 as a polynomial in t**2, for |t| <= 1."""

_SCALED_BYTES = 64

_NEAR = 2.0**20
"""Below this, the multiples of pi that an angle holds are exact with pieces of 32 bits."""
_PIECE_BITS, _PIECES = 26, 45
"""Half of a float64's mantissa times such a piece of 1 / pi is exact. They outreach any float64."""


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial whose coefficients start at the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _layout(x: Value) -> tuple[np.dtype[np.generic], int, int]:
    """The integer type of the same size, the mantissa's bits and the exponent's bias."""
    return (I32, 23, 127) if x.dtype == F32 else (I64, 52, 1023)


def _reduce_exponent(x: Value) -> tuple[Value, Value, Value]:
    """Splits x into n * ln(2) + r. Gives n as an integer and as a float, and r."""
    integer, mantissa, _ = _layout(x)
    shifter = x.like(1.5 * 2.0**mantissa)  # adding it rounds to a whole number in the low bits
    shifted = x.fma(1 / math.log(2), shifter)
    whole, (high, low) = shifted - shifter, _LN2[x.dtype]
    r = whole.fma(-low, whole.fma(-high, x))
    return shifted.bits(integer) - shifter.bits(integer), whole, r


def _small_exp(r: Value) -> Value:
    return _polynomial(r, (1, 1, *_EXP_TAIL[r.dtype]))


def _power_of_two(n: Value, like: Value, more: int = 0) -> Value:
    _, mantissa, bias = _layout(like)
    return ((n + (bias + more)) << mantissa).bits(like.dtype)


def _can_scale(x: Value) -> bool:
    return "scale" in x.function.builtins and x.lanes * x.dtype.itemsize >= _SCALED_BYTES


def _scaled(x: Value, exponent: Value) -> Value:
    """x * 2**exponent by one instruction, with the bits that two products give."""
    lanes = _SCALED_BYTES // x.dtype.itemsize
    return by_registers(lambda a, b: a.apply("scale", b), lanes, x, exponent)


def exp(x: Value) -> Value:
    _, mantissa, bias = _layout(x)
    reach = (bias + mantissa + 2) * math.log(2)
    n, whole, r = _reduce_exponent(x.max(-reach).min(reach))
    if _can_scale(x):
        return _scaled(_small_exp(r), whole)
    # Scaling in two steps reaches both infinity and the subnormals.
    return _small_exp(r) * _power_of_two(n >> 1, x) * _power_of_two(n - (n >> 1), x)


def exp_nonpositive(x: Value) -> Value:
    """exp(x) for x <= 0. A masked score gives 0 without a subnormal number on the way."""
    _, mantissa, bias = _layout(x)
    if _can_scale(x):
        # One fused step loses less than rounding x, a difference of scores, has lost.
        whole = _reduce_exponent(x)[1]
        r = whole.fma(-math.log(2), x)
        is_lost = whole <= -(bias + mantissa + 1)
        return _scaled(is_lost.select(0, _small_exp(r)), whole)
    n, _, r = _reduce_exponent(x.max(-(bias + mantissa + 1) * math.log(2)))
    scale = _power_of_two(n, x, mantissa + 1)  # the lowest n gives an exponent field of 0, and so 0
    return _small_exp(r) * scale * 2.0 ** -(mantissa + 1)


def expm1(x: Value) -> Value:
    n, _, r = _reduce_exponent(x.max(-40).min(40))
    growth, scale = _polynomial(r, _EXP_TAIL[x.dtype]).fma(r * r, r), _power_of_two(n, x)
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
    if has_tables(x):
        return saturating(x, math.erf, 1 / 8, 4)
    if x.dtype == F32:
        return _odd_ratio(x, *_ERF)
    # A series whose terms are all positive, so that nothing cancels. It has converged by |x| = 6.
    near = x.max(-6).min(6)
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(100)]
    value = near * _polynomial(near * near, terms) * exp(-(near * near)) * (2 / math.sqrt(math.pi))
    return (x.apply("abs") > 6).select(x, value).max(-1).min(1)


def atan(x: Value) -> Value:
    size = x.apply("abs")
    t = (size > 1).select(1 / size, size)
    if x.dtype == F32:
        angle = _polynomial(t * t, _ATAN).fma(t * t * t, t)
    else:  # halving the angle twice leaves less than 0.2, where the plain series is short
        for _ in range(2):
            t = t / (t.fma(t, 1).apply("sqrt") + 1)
        angle = t * _polynomial(t * t, [4 * (-1) ** n / (2 * n + 1) for n in range(12)])
        angle = (size < 2.0**-30).select(size, angle)  # halving loses the bits of a subnormal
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


@functools.cache
def _pi(bits: int) -> int:
    """Pi times 2**bits, by Machin's formula."""
    one = 1 << bits + 16

    def arccot(x: int) -> int:
        return sum((-1) ** n * (one // (x ** (2 * n + 1) * (2 * n + 1))) for n in range(bits // 4))

    return 16 * arccot(5) - 4 * arccot(239) >> 16


def _pieces(number: int, bits: int, count: int) -> list[int]:
    """The number's last digits to the base 2**bits, the highest first."""
    return [number >> bits * place & (1 << bits) - 1 for place in reversed(range(count))]


def _half_turns(x: Value, phase: float) -> tuple[Value, Value]:
    """Splits x / pi + phase, for x of any size, into a whole number modulo 2 and what is left.

    The products of both halves of x with each piece of 1 / pi lose their even parts exactly. They
    are added up with twice float64's precision.
    """
    k, bits = x.function, _PIECE_BITS * _PIECES
    assert isinstance(k, Code)
    upper = (x.bits(I64) & -(1 << 27)).bits(F64)
    halves = [k.var(upper), k.var(x - upper)]
    high, low = (k.var(x.like(start).splat(x.lanes)) for start in (phase, 0))
    for index in k.range(0, _PIECES):
        piece = x.like(0)
        for place, digits in enumerate(_pieces((1 << 2 * bits) // _pi(bits), _PIECE_BITS, _PIECES)):
            piece = index.eq(place).select(x.like(digits), piece)
        for half in halves:
            half.set(half.get() * 2.0**-_PIECE_BITS)
            term, before = _modulo_two(half.get() * piece), high.get()
            total = before + term
            taken = total - before
            low.set(low.get() + ((before - (total - taken)) + (term - taken)))
            high.set(_modulo_two(total))
    whole = high.get().apply("round")
    return whole, high.get() - whole + low.get()


def _modulo_two(x: Value) -> Value:
    return x - (x * 0.5).apply("round") * 2


def _sine(x: Value, phase: float) -> Value:
    """The sine of x + phase * pi, computed in float64."""
    k, wide, shifter = x.function, x.to(F64), 1.5 * 2.0**52
    assert isinstance(k, Code)
    shifted = wide.fma(1 / math.pi, phase) + shifter
    multiple, rest = shifted - shifter - phase, wide
    for place, piece in enumerate(_pieces(_pi(126), 32, 4)[: 3 if x.dtype == F32 else 4]):
        rest = multiple.fma(-piece * 2.0 ** (-30 - 32 * place), rest)
    whole, angle, is_far = k.var(shifted), k.var(rest), x.apply("abs") >= _NEAR
    with k.when(is_far.fold(Value.__or__)):
        turns, left = _half_turns(wide, phase)
        whole.set(is_far.select(turns + shifter, shifted))
        angle.set(is_far.select(left * math.pi, rest))
    terms = range(7 if x.dtype == F32 else 12)
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in terms]
    size = angle.get() * _polynomial(angle.get() * angle.get(), series)
    return size.bits(I64).apply("xor", whole.get().bits(I64) << 63).bits(F64).to(x.dtype)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 0.5)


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
