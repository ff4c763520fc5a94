"""Spells the types, constants, calls and branches of LLVM IR."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Iterable

import numpy as np

from onnxjit.compiler.dtypes import BOOL
from onnxjit.compiler.language.ir import Function, Type, Value
from onnxjit.compiler.target import Target


@functools.cache
def type_name(type: Type) -> str:
    if type.pointer:
        return "ptr"
    dtype = type.dtype
    element = f"i{1 if dtype == BOOL else 8 * dtype.itemsize}"
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


def type_suffix(type: Type) -> str:
    element = f"{'f' if type.dtype.kind == 'f' else 'i'}{8 * type.dtype.itemsize}"
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


@functools.cache
def _uniform_call(
    name: str, type: Type, count: int, extra: tuple[tuple[str, str], ...]
) -> tuple[str, str]:
    """The call of an intrinsic, with a field for each operand, and its declaration."""
    callee, arguments = (
        f"{type_name(type)} @llvm.{name}.{type_suffix(type)}",
        [(type_name(type), "{}")] * count,
    )
    passed, types = map(" ".join, (*arguments, *extra)), (x for x, _ in (*arguments, *extra))
    return f"call {callee}({', '.join(passed)})", f"declare {callee}({', '.join(types)})"


@functools.lru_cache(4096)
def literal(type: Type, number: str) -> str:
    dtype = type.dtype
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", float(dtype.type(float(number)))).hex()
    else:
        bits = 1 if dtype == BOOL else 8 * dtype.itemsize
        text = str(int(number) % (1 << bits))
    return text if type.lanes == 1 else f"splat ({type_name(Type(dtype))} {text})"


def vector_literal(element: str, numbers: Iterable[int]) -> str:
    return f"<{', '.join(f'{element} {number}' for number in numbers)}>"


class LineWriter:
    """The lines of one function, and the names of its values."""

    def __init__(self, function: Function, target: Target, declarations: dict[str, None]) -> None:
        self._function, self._target = function, target
        self._declarations = declarations
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self.taken: list[Value] = []

    def _fresh(self, prefix: str) -> str:
        """A label, named by the line that is written next."""
        return f"{prefix}{len(self._lines)}"

    def _let(self, instruction: str) -> str:
        name = f"%{len(self._lines)}"  # LLVM keeps no table of numbered values
        self._lines.append(f"{name} = {instruction}")
        return name

    def _use(self, value: Value) -> str:
        if name := self._names.get(value):
            return name
        if value.known is not None and 0 <= value.known < 1 << 31:
            return str(value.known)
        if value.op == "const":
            number = float(value.detail) if value.dtype.kind == "f" else int(value.detail)
            return literal(value.type, repr(number))
        if value.op == "vector":
            return vector_literal("i64", value.detail)
        assert self._function.is_routine and value in self._function.prologue, value.op
        self._names[value] = f"%argument{len(self.taken)}"
        self.taken.append(value)
        return self._names[value]

    def _typed(self, value: Value) -> str:
        return f"{type_name(value.type)} {self._names.get(value) or self._use(value)}"

    def _intrinsic(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        types = ", ".join(type for type, _ in arguments)
        self._declarations[f"declare {result} @llvm.{name}({types})"] = None
        call = f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self._let(call)
        self._lines.append(call)
        return ""

    def _call_on(self, name: str, value: Value, *extra: tuple[str, str]) -> str:
        """Calls an intrinsic whose operands have the type of its result."""
        head, declaration = _uniform_call(name, value.type, len(value.args), extra)
        self._declarations[declaration] = None
        return self._let(head.format(*map(self._use, value.args)))

    def _branch(
        self, condition: str, yes: Callable[[], object], no: Callable[[], object] | None
    ) -> None:
        then, after = self._fresh("then"), self._fresh("after")
        otherwise = self._fresh("else") if no else after
        self._lines += [f"br i1 {condition}, label %{then}, label %{otherwise}", f"{then}:"]
        yes()
        if no:
            self._lines += [f"br label %{after}", f"{otherwise}:"]
            no()
        self._lines += [f"br label %{after}", f"{after}:"]

    def _either(self, condition: str, kind: str, *arms: Callable[[], str]) -> str:
        """The result of the first arm if the condition holds, or else of the second."""
        *labels, after = map(self._fresh, ("then", "else", "after"))
        results = []
        self._lines.append(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, arm in zip(labels, arms, strict=True):
            self._lines.append(f"{label}:")
            results.append(f"[{arm()}, %{label}]")
            self._lines.append(f"br label %{after}")
        self._lines.append(f"{after}:")
        return self._let(f"phi {kind} {', '.join(results)}")

    def _repeat(self, type: Type, scalar: str) -> str:
        vector = type_name(type)
        first = self._let(
            f"insertelement {vector} poison, {type_name(Type(type.dtype))} {scalar}, i32 0"
        )
        picks = f"<{type.lanes} x i32> zeroinitializer"
        return self._let(f"shufflevector {vector} {first}, {vector} poison, {picks}")
