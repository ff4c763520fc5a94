"""Renders a GPU kernel of the kernel language as C. A dialect spells what differs between devices.

Each instruction becomes one statement, so that a compiler fuses only the FMAs that were asked for.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from onnxjit.compiler.dtypes import BOOL, U8
from onnxjit.compiler.language.intrinsics import INTRINSICS
from onnxjit.compiler.language.ir import Branch, Function, Loop, Statement, Type, Value
from onnxjit.devices.base import Traits
from onnxjit.plan.records import ModuleCode, Signature

OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
OPERATORS |= {"shl": "<<", "shr": ">>"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


class Dialect(Protocol):
    """What differs between OpenCL C and CUDA C."""

    builtins: frozenset[str]
    group: str
    member: str
    main_loop: str
    """What opens a loop that must not be unrolled."""

    def symbol(self, name: str, engine: str) -> str: ...

    def module(
        self, traits: Traits, texts: Sequence[str], entries: tuple[Signature, ...]
    ) -> ModuleCode: ...

    def head(self, entry: Signature) -> str:
        """The kernel's declaration, up to its opening brace."""

    def buffer(self, entry: Signature, index: int) -> str:
        """Where that operand starts, as a pointer to bytes."""

    def scalar(self, entry: Signature, index: int) -> str: ...

    def type(self, type: Type) -> str: ...

    def shared(self, name: str, type: Type, count: int) -> str:
        """Declares an array that is aligned for vectors."""

    def dynamic_bytes(self, type: Type, count: int) -> int:
        """The size of such an array if the launch has to ask for it, and otherwise 0."""

    def barrier(self, everywhere: bool) -> str: ...

    def vector(self, type: Type, lanes: Sequence[str]) -> str:
        """A vector from one expression for each lane, or from one for all lanes."""

    def lane(self, type: Type, vector: str, index: int) -> str: ...

    def load(self, type: Type, pointer: Type, place: str, aligned: bool) -> str: ...

    def store(self, type: Type, pointer: Type, place: str, vector: str, aligned: bool) -> str: ...

    def arithmetic(self, op: str, result: Type, types: Sequence[Type], args: Sequence[str]) -> str:
        """The expression for an instruction that maps lanes to lanes."""


class C:
    """A dialect of C for one device."""

    def __init__(self, dialect: Dialect, traits: Traits) -> None:
        self._dialect, self._traits, self.builtins = dialect, traits, dialect.builtins

    def symbol(self, name: str, engine: str) -> str:
        return self._dialect.symbol(name, engine)

    def render(self, function: Function, entry: Signature) -> tuple[str, Signature]:
        arrays = (x for x in function.prologue if x.op == "shared")
        sizes = [self._dialect.dynamic_bytes(Type(x.dtype), x.detail[1]) for x in arrays]
        assert sum(map(bool, sizes)) <= 1
        phased = any(x.op == "phase" for x in function.prologue)
        entry = dataclasses.replace(entry, shared=sum(sizes), phased=phased)
        return _Renderer(entry, self._dialect).text(function), entry

    def module(self, texts: Sequence[str], entries: tuple[Signature, ...]) -> ModuleCode:
        return self._dialect.module(self._traits, texts, entries)


class _Renderer:
    def __init__(self, entry: Signature, dialect: Dialect) -> None:
        self._entry, self._dialect = entry, dialect
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._depth = 1

    def text(self, function: Function) -> str:
        self._block([*function.prologue, *function.body])
        return "\n".join([self._dialect.head(self._entry) + " {", *self._lines, "}"])

    def _say(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def _nested(self, opening: str, statements: Sequence[Statement]) -> None:
        self._say(opening + " {")
        self._depth += 1
        self._block(statements)
        self._depth -= 1
        self._say("}")

    def _let(self, type: Type, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._say(f"{self._dialect.type(type)} {name} = {expression};")
        return name

    def _block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                opening = self._dialect.main_loop if statement.is_main else "for (;;)"
                self._nested(opening, statement.body)
            elif isinstance(statement, Branch):
                self._nested(f"if ({self._use(statement.condition)})", statement.then)
                if statement.otherwise:
                    self._nested("else", statement.otherwise)
            else:
                handler = getattr(self, f"_op_{statement.op}", self._arithmetic)
                if expression := handler(statement, *statement.args):
                    self._names[statement] = self._let(statement.type, expression)

    def _use(self, value: Value) -> str:
        if value.op not in ("const", "vector"):
            return self._names[value]
        numbers = value.detail if value.op == "vector" else [value.detail]
        lanes = [self._literal(Type(value.dtype), number) for number in numbers]
        return lanes[0] if value.lanes == 1 else self._dialect.vector(value.type, lanes)

    def _literal(self, type: Type, number: float) -> str:
        dtype, name = type.dtype, self._dialect.type(type)
        if dtype == BOOL:
            return f"(({name}){int(bool(number))})"
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                number = float(dtype.type(number))
            if math.isfinite(number):
                return f"({number.hex()}{'f' * (dtype.itemsize == 4)})"
            return f"(({name}){'NAN' if number != number else '-' * (number < 0) + 'INFINITY'})"
        if 0 <= int(number) < 128 and name == "int":
            return str(int(number))
        bits = int(number) % (1 << 8 * dtype.itemsize)
        return f"(({name}){bits:#x}{'ul' if dtype.itemsize == 8 else 'u'})"

    def _arithmetic(self, value: Value, *args: Value) -> str:
        types, names = [arg.type for arg in args], [self._use(arg) for arg in args]
        if value.op in INTRINSICS and not INTRINSICS[value.op].result:
            self._say(f"{value.op}({', '.join(names)});")
            return ""
        return self._dialect.arithmetic(value.op, value.type, types, names)

    # Control, parameters and variables

    def _op_break(self, value: Value, condition: Value) -> None:
        self._say(f"if ({self._use(condition)}) break;")

    def _op_barrier(self, value: Value) -> None:
        self._say(self._dialect.barrier(value.detail))

    def _op_buffer(self, value: Value) -> str:
        start = self._dialect.buffer(self._entry, value.detail)
        return f"({self._dialect.type(value.type)})({start})"

    def _op_scalar(self, value: Value) -> str:
        return self._dialect.scalar(self._entry, value.detail)

    def _op_group(self, value: Value) -> str:
        return self._dialect.group

    def _op_member(self, value: Value) -> str:
        return self._dialect.member if self._entry.group > 1 else "0"

    def _op_phase(self, value: Value) -> str:
        return "phase"

    def _op_shared(self, value: Value) -> None:
        self._names[value] = name = f"v{len(self._lines)}"
        self._say(self._dialect.shared(name, _in_memory(Type(value.dtype)), value.detail[1]))

    def _op_variable(self, value: Value) -> None:
        self._names[value] = name = f"v{len(self._lines)}"
        self._say(f"{self._dialect.type(value.type)} {name};")

    def _op_get(self, value: Value, cell: Value) -> str:
        return self._use(cell)

    def _op_set(self, value: Value, cell: Value, new: Value) -> None:
        self._say(f"{self._use(cell)} = {self._use(new)};")

    # Vectors

    def _lane(self, value: Value, index: int) -> str:
        return self._dialect.lane(value.type, self._use(value), index)

    def _op_splat(self, value: Value, x: Value) -> str:
        return self._dialect.vector(value.type, [self._use(x)])

    def _op_join(self, value: Value, *lanes: Value) -> str:
        return self._dialect.vector(value.type, list(map(self._use, lanes)))

    def _op_select(self, value: Value, condition: Value, yes: Value, no: Value) -> str:
        if condition.op == "splat":  # one test serves all lanes
            return f"{self._use(condition.args[0])} ? {self._use(yes)} : {self._use(no)}"
        return self._arithmetic(value, condition, yes, no)

    def _op_shuffle(self, value: Value, a: Value, b: Value) -> str:
        lanes = [self._lane((a, b)[pick // a.lanes], pick % a.lanes) for pick in value.detail]
        return lanes[0] if value.lanes == 1 else self._dialect.vector(value.type, lanes)

    # Memory

    def _op_advance(self, value: Value, pointer: Value, index: Value) -> str:
        return f"{self._use(pointer)} + {self._use(index)}"

    def _op_pointer(self, value: Value, pointer: Value) -> str:
        return f"({self._dialect.type(value.type)}){self._use(pointer)}"

    def _elements(self, pointer: Value, lanes: int, offsets: Value | None) -> list[str]:
        places = (self._lane(offsets, i) if offsets else i for i in range(lanes))
        return [f"{self._use(pointer)}[{place}]" for place in places]

    def _read(
        self, value: Value, pointer: Value, offsets: Value | None, count: Value | None
    ) -> str:
        dialect, stored, lanes = self._dialect, _in_memory(value.type), value.lanes
        elements = self._elements(pointer, lanes, offsets)
        zero = self._literal(Type(stored.dtype), 0)
        if count:
            elements = [f"{self._use(count)} > {i} ? {x} : {zero}" for i, x in enumerate(elements)]
        loaded = elements[0]
        if lanes > 1:
            element = dialect.type(Type(stored.dtype))
            loaded = dialect.vector(stored, [f"({element})({x})" for x in elements])
        if lanes > 1 and not offsets:
            whole = dialect.load(stored, pointer.type, self._use(pointer), value.detail)
            loaded = f"{self._use(count)} >= {lanes} ? {whole} : {loaded}" if count else whole
        if value.dtype != BOOL:
            return loaded
        zeros = dialect.vector(stored, [zero]) if lanes > 1 else zero
        return dialect.arithmetic(
            "ne", value.type, [stored] * 2, [self._let(stored, loaded), zeros]
        )

    def _op_load(self, value: Value, pointer: Value, count: Value | None = None) -> str:
        return self._read(value, pointer, None, count)

    def _op_gather(
        self, value: Value, pointer: Value, at: Value, count: Value | None = None
    ) -> str:
        return self._read(value, pointer, at, count)

    def _write(
        self, pointer: Value, x: Value, offsets: Value | None, count: Value | None, aligned: bool
    ) -> None:
        dialect, stored, content = self._dialect, _in_memory(x.type), self._use(x)
        if x.dtype == BOOL:
            content = self._let(stored, dialect.arithmetic("convert", stored, [x.type], [content]))
        each = [f"if ({self._use(count)} > {i}) " if count else "" for i in range(x.lanes)]
        for i, element in enumerate(self._elements(pointer, x.lanes, offsets)):
            each[i] += f"{element} = {dialect.lane(stored, content, i)};"
        if offsets or x.lanes == 1:
            self._say(" ".join(each))
            return
        whole = dialect.store(stored, pointer.type, self._use(pointer), content, aligned)
        if count:
            whole = f"if ({self._use(count)} >= {x.lanes}) {whole} else {{ {' '.join(each[:-1])} }}"
        self._say(whole)

    def _op_store(self, value: Value, pointer: Value, x: Value, count: Value | None = None) -> None:
        self._write(pointer, x, None, count, value.detail)

    def _op_scatter(
        self, value: Value, pointer: Value, x: Value, at: Value, count: Value | None = None
    ) -> None:
        self._write(pointer, x, at, count, False)


def _in_memory(type: Type) -> Type:
    return Type(U8, type.lanes) if type.dtype == BOOL else type
