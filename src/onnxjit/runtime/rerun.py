"""Repeats a run with new arrays of the same shapes. On a small model, this skips most of a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.devices.cpu.abi import Register
from onnxjit.devices.cpu.interpreter import Interpreter
from onnxjit.devices.cpu.memory import address_of
from onnxjit.errors import Error
from onnxjit.frozen import frozen
from onnxjit.plan.control import ExitKind
from onnxjit.plan.records import Array, DType, EdgeTask, Plan

_DENSE = 0x101
"""NumPy's flags for C order and for alignment."""


def repeatable_segment(plan: Plan) -> int | None:
    """The one segment with tasks, if the plan has only edge tasks besides, and if the shapes of
    its inputs decide all others."""
    busy = [number for number, x in enumerate(plan.segments) if x.tasks or x.allocations]
    *others, last = (segment.host for segment in plan.segments)
    if len(busy) != 1 or last or not plan.segments[busy[0]].is_native:
        return None
    for step in others:
        if not isinstance(step, EdgeTask) or any(plan.externals[i].symbols for i in step.outputs):
            return None
    return busy[0] if plan.segments[busy[0]].allocations else None


@frozen()
class Rerun:
    """A shortcut for repeating one run. It is valid until its resources serve any other run."""

    inputs: Sequence[tuple[str, int, tuple[int, ...], DType]]
    before: Sequence[EdgeTask]
    arrays: Sequence[tuple[int, tuple[int, ...], DType]]
    """The externals that the kernels write."""
    after: Sequence[EdgeTask]
    outputs: Sequence[int]
    allocate: Callable[[tuple[int, ...], DType], Array]
    interpreter: Interpreter
    start: int
    """The instruction that runs the kernels."""

    def attempt(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """The outputs, or None if the feed differs in form or fails a check.

        A full run then says why.
        """
        if type(feed) is not dict or len(feed) != len(self.inputs):
            return None
        values: dict[int, Any] = {}
        registers, first = self.interpreter.registers, Register.EXTERNALS
        for name, index, shape, dtype in self.inputs:
            values[index] = x = feed.get(name)
            if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype:
                return None
            if x.flags.num & _DENSE != _DENSE:
                return None
            registers[first + index] = address_of(x)
        for task in self.before:
            if not _call(task, values):
                return None
            for index in task.outputs:
                if type(values[index]) is np.ndarray:
                    registers[first + index] = address_of(values[index])
        for index, shape, dtype in self.arrays:
            values[index] = x = self.allocate(shape, dtype)
            registers[first + index] = address_of(x)
        registers[Register.NEXT] = self.start
        if self.interpreter.resume().kind != (ExitKind.HOST if self.after else ExitKind.END):
            self.interpreter.take_faults()
            return None
        for task in self.after:
            if not _call(task, values):
                return None
        return list(map(values.__getitem__, self.outputs))


def _call(task: EdgeTask, values: dict[int, Any]) -> bool:
    try:
        values.update(zip(task.outputs, task.function(*map(values.get, task.inputs)), strict=True))
    except (Error, ValueError, TypeError, LookupError):
        return False
    return True
