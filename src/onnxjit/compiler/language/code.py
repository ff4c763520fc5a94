"""Control flow, variables and parameters of the kernel language."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from onnxjit.compiler.dtypes import I64, U8
from onnxjit.compiler.language.ir import (
    Branch,
    Function,
    Index,
    Loop,
    Operand,
    Statement,
    Type,
    Value,
)
from onnxjit.plan.records import DType

Parameters: TypeAlias = tuple[tuple[str, Type, Any], ...]
"""The `op`, the type and the `detail` of each value that a routine takes."""

Routines: TypeAlias = Callable[[Hashable, Callable[["Code"], None]], tuple[str, Parameters]]
"""Gives the symbol and the parameters of the routine with a key. It has a new one written."""


class Var:
    """A mutable value that lives in registers."""

    def __init__(self, code: Code, initial: Value) -> None:
        self._cell = Value(code, "variable", initial.type, (), None)
        code.prologue.append(self._cell)
        self.type = initial.type
        self.set(initial)

    def pointer(self) -> Value:
        """The place in memory through which a routine shares it."""
        return self._cell.function.emit("pointer", Type(U8, pointer=True), self._cell)

    def get(self) -> Value:
        return self._cell.function.emit("get", self._cell.type, self._cell)

    def set(self, value: Operand) -> None:
        cell = self._cell
        cell.function.emit("set", cell.type, cell, cell.like(value).splat(cell.lanes))


class Code(Function):
    """Builds a function. `for i in code.range(...)` and `with code.when(...)` run their Python
    body once, and record it as the body of a loop or branch."""

    routines: Routines | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._parameters: dict[tuple[str, Hashable, Type], Value] = {}
        self._named: dict[str, Value] = {}

    def parameter(self, kind: str, detail: Hashable, type: Type) -> Value:
        if (key := (kind, detail, type)) not in self._parameters:
            self._parameters[key] = Value(self, kind, type, (), detail)
            self.prologue.append(self._parameters[key])
        return self._parameters[key]

    def discard(self) -> None:
        """Frees the values at once. They point at the function, so the collector would have to."""
        vars(self).clear()

    def argument(self, index: int) -> Value:
        return self.parameter("argument", index, Type(I64))

    def buffer(self, which: int | str, dtype: DType) -> Value:
        """A buffer parameter by its number, or what `locate` last gave that name."""
        if isinstance(which, str) and not self.is_routine:
            return self._named[which]
        return self.parameter("buffer", which, Type(dtype, pointer=True))

    def locate(self, name: str, pointer: Value) -> None:
        """Says where a buffer that is no parameter lies, for the code written from here on."""
        assert not self.is_routine, "A routine knows its buffers by other names."
        self._named[name] = pointer

    def scalar(self, index: int, wide: bool = False) -> Value:
        """A scalar parameter. A wide one is an int64, whatever the function's index type is."""
        return self.parameter("scalar", index, Type(I64 if wide else self.index))

    def items(self) -> tuple[Value, Value]:
        """The range of the parallel index that this call works on."""
        return self.parameter("item", 0, Type(I64)), self.parameter("item", 1, Type(I64))

    def scratch(self) -> Value:
        """The thread's own scratch memory. It starts out undefined, unless `resumed`."""
        return self.parameter("scratch", 0, Type(U8, pointer=True))

    def tables(self) -> tuple[Value, Value]:
        """On the CPU, the kernel's words of arguments and the run's base addresses."""
        words = Type(I64, pointer=True)
        return self.parameter("table", "arguments", words), self.parameter("table", "bases", words)

    def resumed(self) -> Value:
        """Whether the thread's last call was for this launch too. It has that call's scratch."""
        return self.parameter("done", 0, Type(I64)).ne(0)

    def group(self) -> Value:
        """On a GPU, the item that this thread's work-group has."""
        return self.parameter("group", 0, Type(self.index))

    def member(self) -> Value:
        """The thread's number within its work-group."""
        return self.parameter("member", 0, Type(self.index))

    def phase(self) -> Value:
        """On a GPU, which of its task's launches this is."""
        return self.parameter("phase", 0, Type(self.index))

    def shared(self, name: str, count: int, dtype: DType) -> Value:
        """An array in the work-group's local memory. Equal arguments give the same array."""
        return self.parameter("shared", (name, count), Type(dtype, 1, True, True))

    def barrier(self, everywhere: bool = False) -> None:
        """Waits for the work-group, and for its writes to local memory, or to all memory."""
        self.emit("barrier", Type(I64), detail=everywhere)

    def var(self, initial: Operand) -> Var:
        return Var(self, self.const(initial))

    def unknown(self, number: Value) -> Value:
        """A constant as a value like any other. A routine is written anew for each constant."""
        return self.var(number).get() if number.op == "const" else number

    def vector(self, numbers: Sequence[int]) -> Value:
        return Value(self, "vector", Type(self.index, len(numbers)), (), tuple(numbers))

    def join(self, lanes: Sequence[Value]) -> Value:
        """The vector of these scalars."""
        first = lanes[0]
        return self.emit("join", Type(first.dtype, len(lanes)), *lanes) if lanes[1:] else first

    def lane_numbers(self, lanes: int) -> Value:
        return self.vector(range(lanes)) if lanes > 1 else self.const(0)

    @contextmanager
    def _inside(self, block: list[Statement]) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def loop(self, is_main: bool = False) -> AbstractContextManager[None]:
        self.block.append(loop := Loop(is_main=is_main))
        return self._inside(loop.body)

    def break_if(self, condition: Value) -> None:
        self.emit("break", condition.type, condition)

    def range(
        self, start: Index, stop: Index, step: Index = 1, is_main: bool = False
    ) -> Iterator[Value]:
        first, end, stride = map(self.const, (start, stop, step))
        if None not in (first.known, end.known, stride.known):
            rounds = range(first.detail, end.detail, stride.detail)
            if len(rounds) <= 1:
                yield from map(self.const, rounds)
                return
        counter = self.var(first)
        with self.loop(is_main):
            index = counter.get()
            self.break_if(index >= end)
            yield index
            counter.set(index + stride)

    def grid(self, sizes: Sequence[Index]) -> Iterator[tuple[Value, ...]]:
        """Nested loops from 0 to each size."""
        if not sizes:
            yield ()
            return
        for index in self.range(0, sizes[0]):
            for rest in self.grid(sizes[1:]):
                yield index, *rest

    def when(self, condition: Value) -> AbstractContextManager[None]:
        self.block.append(branch := Branch(condition))
        return self._inside(branch.then)

    def otherwise(self) -> AbstractContextManager[None]:
        branch = self.block[-1]
        assert isinstance(branch, Branch)
        return self._inside(branch.otherwise)

    def call(self, function: Value | str, *arguments: Index, result: DType = I64) -> Value:
        """Calls an address, or a function of the same object by name, by the C convention."""
        values = map(self.const, arguments)
        if isinstance(function, str):
            return self.emit("call", Type(result), *values, detail=function)
        return self.emit("call", Type(result), function, *values)

    def symbol(self, name: str, is_outside: bool = False) -> Value:
        """The address of a function of the same object, or of data that the linker places."""
        return self.emit("symbol", Type(I64), detail=(name, is_outside))

    def invoke(self, symbol: str, arguments: Sequence[Value]) -> None:
        """Calls a routine, which lies in another object."""
        self.emit("invoke", Type(I64), *arguments, detail=symbol)

    def leave(self, result: Index) -> None:
        """Returns from a function that is no kernel. One that gets to its end returns 0."""
        self.emit("return", Type(I64), self.const(result))

    def machine(self, op: str, *arguments: Value) -> Value:
        """A machine instruction: `pause` for a spin loop, `get_float_mode` or `set_float_mode`."""
        return self.emit(op, Type(I64), *arguments)

    def unravel(self, flat: Value, sizes: Sequence[Index]) -> list[Value]:
        """The coordinates of a row-major position."""
        coordinates = []
        for size in reversed(sizes[1:]):
            rest = flat // size
            coordinates.append(flat - rest * size)
            flat = rest
        return [flat, *reversed(coordinates)] if sizes else []

    def lines(
        self, begin: Value, end: Value, sizes: Sequence[Index]
    ) -> Iterator[tuple[list[Value], Value, Value]]:
        """Cuts a range of row-major positions into stretches of the last axis.

        Gives the other axes' coordinates and the stretch, at one division per line.
        """
        *outer, width = sizes
        if not outer:
            yield [], begin, end
            return
        for line in self.range(begin // width, (end - 1) // width + 1):
            start = line * width
            yield self.unravel(line, outer), (begin - start).max(0), (end - start).min(width)


def dot(coordinates: Sequence[Value], strides: Sequence[Value]) -> Index:
    return sum((a * b for a, b in zip(coordinates, strides, strict=True)), 0)
