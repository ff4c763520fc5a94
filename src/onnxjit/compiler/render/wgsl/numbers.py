"""Spells the arithmetic of one lane.

An int64 is a `vec2<u32>`, with the low word first. A narrower integer than 32 bits is kept extended
to 32. A shader compiler may assume that no float is NaN or infinite, and may reorder float
arithmetic. So such floats are told by their bits, and `opaque` hides where a float came from.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import BOOL, F32, U32
from onnxjit.compiler.render.c import COMPARISONS, OPERATORS
from onnxjit.plan.records import DType

_BUILT_IN = ("fma", "floor", "ceil", "round")


def type_name(dtype: DType) -> str:
    if dtype.kind == "f":
        assert dtype == F32, dtype
        return "f32"
    return "bool" if dtype == BOOL else "vec2<u32>" if dtype.itemsize == 8 else f"{dtype.kind}32"


def literal(dtype: DType, number: float) -> str:
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = np.float32(number)
        if np.finfo(F32).tiny <= abs(rounded) < math.inf or not rounded.view(U32):
            return f"({float(rounded)!r}f)"
        return f"float_of({int(rounded.view(U32)):#x}u)"
    size = 1 << 8 * dtype.itemsize
    bits = int(number) % size
    if dtype.itemsize == 8:
        return f"vec2({bits & 0xFFFFFFFF}u, {bits >> 32}u)"
    return f"{bits}u" if dtype.kind == "u" else f"i32({bits - size * (bits >= size // 2)})"


def as_word(dtype: DType, x: str) -> str:
    """The number's lowest 32 bits."""
    if dtype.itemsize == 8:
        return f"{x}.x"
    return x if dtype.kind == "u" else f"u32({x})" if dtype == BOOL else f"bitcast<u32>({x})"


def from_word(dtype: DType, word: str) -> str:
    """The number whose bits are the lowest of that word."""
    if dtype == BOOL:
        return f"(({word} & 255u) != 0u)"
    return _wrapped(dtype, word if dtype.kind == "u" else f"bitcast<{type_name(dtype)}>({word})")


def _wrapped(dtype: DType, x: str) -> str:
    if (spare := 32 - 8 * dtype.itemsize) <= 0:
        return x
    if dtype.kind == "u":
        return f"(({x}) & {0xFFFFFFFF >> spare}u)"
    return f"((({x}) << {spare}u) >> {spare}u)"


def spell(op: str, result: DType, source: DType, args: Sequence[str]) -> str:
    """The expression for an instruction whose first operand has the type `source`."""
    a, b = args[0], args[-1]
    match op:
        case "select":
            return f"select({b}, {args[1]}, {a})"
        case "bitcast":
            return a if result.itemsize == 8 else from_word(result, as_word(source, a))
        case "convert":
            return _converted(a, source, result)
        case "widen_half":
            return f"unpack2x16float({a}).x"
        case "shuffle_xor":
            return f"subgroupShuffleXor({a}, u32({b}))"
    if source.kind == "f":
        return _on_floats(op, args)
    if source == BOOL:
        if op in ("lt", "le"):
            return f"u32({a}) {COMPARISONS[op]} u32({b})"
        signs = {"and": "&", "min": "&", "or": "|", "max": "|", "xor": "!=", **COMPARISONS}
        return f"{a} {signs[op]} {b}"
    return (_on_longs if source.itemsize == 8 else _on_words)(op, source, a, b)


def _on_floats(op: str, args: Sequence[str]) -> str:
    if op in ("add", "mul"):
        return f"{args[0]} {OPERATORS[op]} {args[1]}"
    return f"{'' if op in _BUILT_IN else 'float_'}{op}({', '.join(args)})"


def _on_words(op: str, dtype: DType, a: str, b: str) -> str:
    if op in COMPARISONS:
        return f"({a}) {COMPARISONS[op]} ({b})"
    match op:
        case "shl" | "shr":
            return _wrapped(dtype, f"{a} {OPERATORS[op]} (u32({b}) & 31u)")
        case "index_div":
            return f"{type_name(dtype)}(u32({a}) / u32({b}))"
        case "neg":
            return _wrapped(dtype, f"{literal(dtype, 0)} - {a}")
        case "abs":
            return _wrapped(dtype, f"abs({a})")
        case "min" | "max":
            return f"{op}({a}, {b})"
    return _wrapped(dtype, f"{a} {OPERATORS[op]} {b}")


def _on_longs(op: str, dtype: DType, a: str, b: str) -> str:
    own = "long" if dtype.kind == "i" else "ulong"
    match op:
        case "and" | "or" | "xor":
            return f"{a} {OPERATORS[op]} {b}"
        case "eq":
            return f"all({a} == {b})"
        case "ne":
            return f"any({a} != {b})"
        case "le":
            return f"!{own}_lt({b}, {a})"
        case "min":
            return f"select({a}, {b}, {own}_lt({b}, {a}))"
        case "max":
            return f"select({a}, {b}, {own}_lt({a}, {b}))"
        case "abs":
            return f"long_abs({a})" if dtype.kind == "i" else a
        case "neg":
            return f"ulong_sub(vec2(0u), {a})"
        case "shl" | "shr":
            return f"{own if op == 'shr' else 'ulong'}_{op}({a}, {b}.x & 63u)"
        case "lt" | "div":
            return f"{own}_{op}({a}, {b})"
    return f"ulong_{op.removeprefix('index_')}({a}, {b})"


def _converted(x: str, source: DType, target: DType) -> str:
    if target == BOOL:
        return spell("ne", BOOL, source, [x, literal(source, 0)])
    if source.kind == "f":
        if target.itemsize >= 4:
            return f"float_to_{target.name}({x})"
        limits = np.iinfo(target)
        return f"{type_name(target)}(clamp(float_to_int32({x}), {limits.min}, {limits.max}))"
    if target.kind == "f":
        return f"{source.name}_to_float({x})" if source.itemsize == 8 else f"f32({x})"
    if target.itemsize < 8:
        return from_word(target, as_word(source, x))
    if source.itemsize == 8:
        return x
    high = f"bitcast<u32>({x} >> 31u)" if source.kind == "i" else "0u"
    return f"vec2({as_word(source, x)}, {high})"
