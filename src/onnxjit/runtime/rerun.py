"""Repeats a run with new arrays of the same shapes. On a small model, this skips most of a call.

For each plan it writes a Python function that does only what that plan needs. The source holds
nothing of the model but numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxjit.devices.cpu import arrays, memory
from onnxjit.devices.cpu.abi import Register
from onnxjit.devices.cpu.interpreter import Interpreter
from onnxjit.plan.control import Exit, ExitKind
from onnxjit.plan.records import EdgeTask, FallbackTask, Plan, Segment
from onnxjit.runtime.run import allocate

_DENSE = 0x101
"""NumPy's flags for C order and for alignment."""


def _is_idle(segment: Segment) -> bool:
    """Whether the bytecode does nothing for the segment but check guards and call an edge task."""
    busy = segment.tasks or segment.allocations or segment.reservations or segment.jumps
    return not busy and isinstance(segment.host, EdgeTask | None)


class Shortcut:
    """The function that repeats the runs of a plan on the CPU whose outputs are all its own.

    It gives the outputs, or None if the feed differs in form or fails a check. A full run then
    says why.
    """

    def __init__(self, plan: Plan) -> None:
        assert plan.bytecode
        self._plan, self._code, self._names = plan, plan.bytecode, dict[str, Any]()
        self._exits = [x for x in self._code.exits if x.kind in (ExitKind.ALLOCATE, ExitKind.HOST)]
        self.skipped = len(list(self._leading_exits()))
        """How many of a run's first exits the function serves without asking the bytecode."""

    @staticmethod
    def suits(plan: Plan) -> bool:
        return not any(isinstance(segment.host, FallbackTask) for segment in plan.segments)

    def _leading_exits(self) -> Iterator[Exit]:
        """The exits before any kernel, up to the first that may change a size."""
        segments = self._plan.segments
        for exit in self._exits:
            if not all(map(_is_idle, segments[: exit.segment])):
                return
            if exit.kind == ExitKind.ALLOCATE:
                # This skips the segment's reservations too, so nothing may have changed the memory.
                if all(map(_is_idle, segments[exit.segment + 1 :])):
                    yield exit
                return
            if not _is_idle(segments[exit.segment]):
                return
            yield exit
            if any(self._plan.externals[i].symbols for i in self._task(exit).outputs):
                return

    def _task(self, exit: Exit) -> EdgeTask:
        task = self._plan.segments[exit.segment].host
        assert isinstance(task, EdgeTask)
        return task

    def _name(self, value: object) -> str:
        self._names[name := f"c{len(self._names)}"] = value
        return name

    @functools.cached_property
    def function(self) -> Callable[..., list[Any] | None]:
        lines = "".join(f"\n    {line}" for line in self._body())
        scope = {"ndarray": np.ndarray, "empty": np.empty, "word_at": memory.word_at}
        scope |= {"allocate": allocate, **self._names}
        exec(f"def rerun(feed, r, resume, start, shapes):{lines}", scope)
        return scope["rerun"]  # type: ignore[return-value]

    def _body(self) -> Iterator[str]:
        plan = self._plan
        yield f"if type(feed) is not dict or len(feed) != {len(plan.inputs)}: return"
        for position, (name, index) in enumerate(plan.inputs.items()):
            x, dtype = f"x{index}", self._name(plan.externals[index].dtype)
            yield f"{x} = feed.get({self._name(name)})"
            yield f"if type({x}) is not ndarray or {x}.shape != shapes[{position}]: return"
            yield f"if {x}.dtype != {dtype} or {x}.flags.num & {_DENSE} != {_DENSE}: return"
            yield from self._bind(index)
        for exit in self._exits[: self.skipped]:
            yield from self._serve(exit)
        yield f"r[{Register.NEXT}] = start"
        yield "while True:"
        yield "    exit = resume()"
        outputs = f"return [{', '.join(f'x{index}' for index in plan.outputs.values())}]"
        rest = self._exits[self.skipped :]
        for position, exit in enumerate(rest):
            later = plan.segments[exit.segment + 1 :]
            ends = exit.kind == ExitKind.HOST and all(_is_idle(x) and not x.guards for x in later)
            ends &= not plan.segments[exit.segment].jumps
            yield f"    if exit is {self._name(exit)}:"
            for one in rest[position:] if ends else [exit]:
                yield from (f"        {line}" for line in self._serve(one, binds=not ends))
            yield f"        {outputs if ends else 'continue'}"
        yield f"    if exit.kind != {ExitKind.END}: return"
        yield f"    {outputs}"

    def _serve(self, exit: Exit, binds: bool = True) -> Iterator[str]:
        if exit.kind == ExitKind.HOST:
            yield from self._call(self._task(exit), binds)
            return
        for _, index, axes in exit.operands:
            dtype, sizes = np.dtype(self._plan.externals[index].dtype), [f"r[{a}]" for a in axes]
            small = f"{' * '.join([*sizes, str(dtype.itemsize)])} < {arrays.LEAST_RECYCLED}"
            shape = "".join(f"{size}, " for size in sizes)
            yield f"x{index} = (empty if {small} else allocate)(({shape}), {self._name(dtype)})"
            yield from self._bind(index)

    def _call(self, task: EdgeTask, binds: bool) -> Iterator[str]:
        given, results = ("".join(f"x{i}, " for i in x) for x in (task.inputs, task.outputs))
        yield f"try: {results}= {self._name(task.function)}({given})"
        yield "except Exception: return"
        for index in task.outputs if binds else ():
            yield from self._bind(index)
            for axis, name in enumerate(self._plan.externals[index].symbols):
                yield f"r[{self._code.symbols[name]}] = x{index}.shape[{axis}]"

    def _bind(self, index: int) -> Iterator[str]:
        if (dtype := self._plan.externals[index].dtype) is not None and not dtype.hasobject:
            address = f"word_at(id(x{index}) + {memory.DATA_FIELD}).value"
            yield f"r[{Register.EXTERNALS + index}] = {address}"


class Rerun(NamedTuple):
    """What a shortcut needs of the last run. It is valid until its resources serve another."""

    shortcut: Shortcut
    interpreter: Interpreter
    start: int
    """The instruction that follows the skipped exits."""
    shapes: Sequence[tuple[int, ...]]
