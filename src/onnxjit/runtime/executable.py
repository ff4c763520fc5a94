"""Runs one plan: loads it, starts its bytecode, and does what that returns to Python for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from onnxjit import stopping
from onnxjit.devices.base import Frame, KernelFault, Tables
from onnxjit.devices.cpu import commands
from onnxjit.devices.cpu.abi import Register
from onnxjit.devices.cpu.interpreter import Interpreter
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.device import Buffer, Device, memory_of
from onnxjit.errors import Error, Fail
from onnxjit.plan.control import Exit, ExitKind, Junction
from onnxjit.plan.records import ENTROPY, HOST, Array, CallTask, EdgeTask, HostTask, Plan
from onnxjit.runtime.faults import error_for, rejection
from onnxjit.runtime.host_calls import HostFunction, call_host
from onnxjit.runtime.rerun import Rerun, Shortcut
from onnxjit.runtime.residency import Residency, buffer_for, in_place
from onnxjit.runtime.resources import Resources, SessionDevice
from onnxjit.runtime.run import Run, allocate
from onnxjit.runtime.runners import Loaded, PythonCall
from onnxjit.runtime.segment import LoadedSegment


class Callbacks(Protocol):
    """The code that a plan names, but does not hold."""

    def host(self, task: HostTask) -> HostFunction: ...

    def call(self, task: CallTask) -> PythonCall: ...

    def address(self, function: str) -> int: ...

    def entropy(self) -> Array:
        """The entropy for the next run that has random operators: see `ENTROPY`."""


class Executable:
    """A plan whose kernels and weights are on their devices. Any number of threads may run it."""

    def __init__(
        self, plan: Plan, devices: Sequence[SessionDevice], callbacks: Callbacks, threads: int
    ) -> None:
        assert plan.bytecode
        self.plan, self._code, self._devices, self._threads = plan, plan.bytecode, devices, threads
        parts = list(zip(devices, plan.devices, strict=True))
        self.weights = [device.store.upload(part.weights) for device, part in parts]
        """The uploaded weights of each device."""
        memories = [[weight.memory for weight in weights] for weights in self.weights]
        counts = len(plan.externals), len(plan.checks)
        functions = list(map(callbacks.address, plan.functions))
        programs = [
            device.backend.load(part.module, Tables(weights, *counts, functions))
            for (device, part), weights in zip(parts, memories, strict=True)
        ]
        self._entropy = callbacks.entropy
        self._loaded = Loaded(programs, memories[HOST], callbacks.call)
        self._inputs = [
            (name, index, len(external.symbols) if external.dtype is not None else None)
            for name, index in plan.inputs.items()
            if name != ENTROPY
            for external in [plan.externals[index]]
        ]
        self._fed = [s for index in plan.inputs.values() for s in plan.externals[index].symbols]
        self._segments: dict[int, LoadedSegment] = {}
        self._hosts: dict[int, HostFunction] = {}
        rows = (len(segment.tasks) + bool(segment.host) for segment in plan.segments)
        self._positions = list(itertools.accumulate(rows, initial=0))
        """For each segment, how many tasks and steps come before it."""
        # The caller owns its outputs, so only a value that this run made can be handed over.
        unclaimed = {index for segment in plan.segments for _, index in segment.allocations}
        unclaimed -= {*plan.inputs.values(), *plan.constants}
        for number, segment in enumerate(plan.segments):
            if not segment.is_native:
                self._segment(number)
            if isinstance(host := segment.host, HostTask):
                self._hosts[number] = callbacks.host(host)
                unclaimed -= set(host.outputs)
                unclaimed.update(host.outputs if isinstance(host, EdgeTask) else ())
        self._outputs, updated = [], {state.output for state in in_place(plan)}
        for name, index in plan.outputs.items():
            self._outputs.append((name, index, index in unclaimed or name in updated))
            unclaimed.discard(index)
        self._residency = Residency(plan, [device.backend for device in devices])
        plain = (
            len(devices) == 1
            and not (plan.fixed or plan.functions or plan.constants or plan.shared)
            and ENTROPY not in plan.inputs
            and all(rank is not None for _, _, rank in self._inputs)
            and all(own for _, _, own in self._outputs)
        )
        self._shortcut = Shortcut(plan) if plain and Shortcut.suits(plan) else None

    def _segment(self, number: int) -> LoadedSegment:
        """A segment as Python runs it. Most never need that."""
        if number not in self._segments:
            parts = self.plan, number, self._devices, self._loaded, self._threads
            self._segments[number] = LoadedSegment(*parts)
        return self._segments[number]

    def _interpreter(self, resources: Resources) -> Interpreter:
        if (interpreter := resources.interpreters.get(self)) is None:
            program, workspace = self._loaded.programs[HOST], resources.workspaces[HOST]
            assert isinstance(program, commands.Program)
            assert isinstance(workspace, commands.Workspace)
            interpreter = Interpreter(self._code, program, workspace, self._threads)
            resources.interpreters[self] = interpreter
        return interpreter

    def run(self, run: Run, resources: Resources) -> dict[str, Any] | None:
        """The outputs, or None if a guard fails."""
        plan, feeds, resources.rerun = self.plan, run.feeds, None
        if len(feeds) != len(self._inputs) or run.shared != plan.shared:
            return None
        values = dict(plan.constants)
        sizes: tuple[int, ...] = ()
        for name, index, rank in self._inputs:
            if name not in feeds or (rank is not None and feeds[name].ndim != rank):
                return None
            values[index] = feeds[name]
            if rank:
                sizes += feeds[name].shape
        if ENTROPY in plan.inputs:
            if run.entropy is None:
                run.entropy = self._entropy()
            values[plan.inputs[ENTROPY]] = run.entropy
        frame = Frame(resources.workspaces, values, grows=bool(plan.shared))
        wishes = {} if run.targets is None else self._residency.adopt(frame, run.targets)
        for name, fixed in plan.fixed.items():
            fed = values[plan.inputs[name]]
            if fed.shape != fixed.shape or fed.tobytes() != fixed.tobytes():
                return None
        if run.times is not None:
            run.times[:] = [0.0] * self._positions[-1]
        interpreter = self._interpreter(resources)
        interpreter.start(sizes, run.times is not None)
        for index, value in values.items():
            if isinstance(value, np.ndarray):
                interpreter.registers[Register.EXTERNALS + index] = address_of(value)
        try:
            complete = self._serve(run, resources, interpreter, frame, wishes)
        except KernelFault as fault:
            shapes = {name: feeds[name].shape for name, _, rank in self._inputs if rank}
            raise error_for(fault, plan, interpreter.sizes(), shapes) from None
        except BaseException:
            interpreter.take_faults()
            raise
        if len(self._code.symbols) > len(sizes):
            run.sizes.update(interpreter.sizes(len(sizes)))
        if not complete:
            return None
        return {name: values[i] if own else _copy(values[i]) for name, i, own in self._outputs}

    def _serve(
        self,
        run: Run,
        resources: Resources,
        interpreter: Interpreter,
        frame: Frame,
        wishes: dict[int, Device | Buffer],
    ) -> bool:
        """Serves the exits of the bytecode. Returns whether it got to its end."""
        shortcut, served, start = self._shortcut, 0, self._code.bound
        while (exit := interpreter.resume()).kind != ExitKind.END:
            if shortcut and (served := served + 1) == shortcut.skipped:
                start = interpreter.registers[Register.NEXT]
            match exit.kind:
                case ExitKind.ALLOCATE:
                    try:
                        self._allocate(exit, run, interpreter, frame, wishes)
                    except Fail:  # a device's own limit may be the cause, which says more
                        self._segment(exit.segment).binder.pack(interpreter.table)
                        raise
                case ExitKind.TASKS:
                    self._replay(exit, run, resources, interpreter, frame)
                    shortcut = None
                case ExitKind.HOST:
                    if not self._call(exit.segment, run, interpreter, frame.values):
                        return False
                case ExitKind.SWAP:
                    for device, *cells in exit.operands:
                        frame.workspaces[device].swap(*cells)
                case ExitKind.GUARD:
                    if loop := self.plan.segments[exit.segment].loop:
                        run.note_rounds(self.plan.rounds or {})
                        run.note_rounds({loop: [interpreter.sizes()]})
                    return False
                case _:
                    raise self._error(exit, interpreter)
        if shortcut and run.targets is None:
            shapes = [run.feeds[name].shape for name, _, _ in self._inputs]
            resources.rerun = Rerun(shortcut, interpreter, start, shapes)
        return True

    def _error(self, exit: Exit, interpreter: Interpreter) -> Error:
        if exit.kind == ExitKind.FAULT:
            return KernelFault.of(interpreter.take_faults())
        junction = self.plan.segments[exit.segment].host
        assert isinstance(junction, Junction)
        return rejection(junction.rejection, interpreter.sizes())

    def _allocate(
        self,
        exit: Exit,
        run: Run,
        interpreter: Interpreter,
        frame: Frame,
        wishes: dict[int, Device | Buffer],
    ) -> None:
        plan, registers, values = self.plan, interpreter.registers, frame.values
        places = {plan.outputs[name]: x for name, x in run.places.items()} if run.places else {}
        for device, index, axes in exit.operands:
            shape, dtype = tuple(map(registers.__getitem__, axes)), plan.externals[index].dtype
            if index not in wishes:
                if device == HOST:
                    values[index] = places[index] if index in places else allocate(shape, dtype)
                    registers[Register.EXTERNALS + index] = address_of(values[index])
            elif device != HOST:
                values[index] = buffer = buffer_for(wishes[index], shape, np.dtype(dtype))
                frame.resident[index] = memory_of(buffer)

    def _replay(
        self, exit: Exit, run: Run, resources: Resources, interpreter: Interpreter, frame: Frame
    ) -> None:
        stopping.check()
        segment, registers = self._segment(exit.segment), interpreter.registers
        bound = segment.binder.bind(
            tuple(map(registers.__getitem__, exit.operands)), interpreter.table
        )
        for index in segment.cells:
            frame.values[index] = interpreter.cell(index)
        registers[Register.SCRATCH_LIMIT] = 0  # the tasks may move it
        times: list[float] | None = None if run.times is None else []
        segment.replay(bound, frame, resources, times)
        if run.times and times:
            for position, seconds in enumerate(times, self._positions[exit.segment]):
                run.times[position] += seconds

    def _call(
        self, number: int, run: Run, interpreter: Interpreter, values: dict[int, Any]
    ) -> bool:
        """Runs a segment's host task, and returns whether its results fit the plan."""
        host, registers = self.plan.segments[number].host, interpreter.registers
        assert isinstance(host, HostTask)
        position = self._positions[number + 1] - 1
        if not call_host(self.plan, host, self._hosts[number], run, values, position):
            return False
        for index in host.outputs:
            if (external := self.plan.externals[index]).dtype is not None:
                registers[Register.EXTERNALS + index] = address_of(values[index])
                for name, size in zip(external.symbols, values[index].shape, strict=False):
                    registers[self._code.symbols[name]] = size
        return True

    def sizes(self, run: Run) -> dict[str, int]:
        """The value of each symbol in a run that this plan served. A loop's are its last."""
        shapes = (run.feeds[name].shape for name, _, rank in self._inputs if rank)
        fed = zip(self._fed, (size for shape in shapes for size in shape), strict=False)
        return dict(fed) | run.sizes


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
