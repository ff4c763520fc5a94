"""Writes integers as text, since `snprintf` passes its arguments differently on each system."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I64, U64
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Native, Writer

LONGEST = 21


@Native
def write_number(f: Writer, target: Chars, x: Value) -> Chars:
    """Writes the digits and a zero, and gives the target."""
    target[0] = ord("-")
    size, end = (x < 0).select(-x, x).bits(U64), f.var((x < 0).to(I64))
    rest = f.var(size)
    with f.loop():
        rest.set(rest.get() // 10)
        end.set(end.get() + 1)
        f.break_if(rest.get().eq(0))
    target[end.get()] = 0
    rest.set(size)
    with f.loop():
        end.set(end.get() - 1)
        target[end.get()] = (rest.get() % 10).bits(I64) + ord("0")
        rest.set(rest.get() // 10)
        f.break_if(rest.get().eq(0))
    return target
