"""Runs one plan: loads it, and then binds and replays each of its segments."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from onnxjit import stopping
from onnxjit.devices.base import Frame, KernelFault, Tables
from onnxjit.devices.device import memory_of
from onnxjit.plan.records import (
    ENTROPY,
    HOST,
    Array,
    CallTask,
    HostTask,
    Plan,
    SizeRead,
)
from onnxjit.runtime.binding import Bound
from onnxjit.runtime.faults import error_for
from onnxjit.runtime.host_calls import HostFunction, call_host
from onnxjit.runtime.rerun import Rerun
from onnxjit.runtime.residency import Residency, buffer_for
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
        loaded = Loaded(programs, memories[HOST], callbacks.call)
        self._inputs = [
            (name, index, len(external.symbols) if external.dtype is not None else None)
            for name, index in plan.inputs.items()
            if name != ENTROPY
            for external in [plan.externals[index]]
        ]
        self._symbols = [s for index in plan.inputs.values() for s in plan.externals[index].symbols]
        self._stages: list[
            tuple[LoadedSegment, HostTask | SizeRead | None, HostFunction | None]
        ] = []
        # The caller owns its outputs, so only an array that this run made can be handed over.
        unclaimed = {index for segment in plan.segments for _, index in segment.allocations}
        unclaimed -= {*plan.inputs.values(), *plan.constants}
        for segment in plan.segments:
            stage, function = (
                LoadedSegment(plan, segment, self._symbols, devices, loaded, threads),
                None,
            )
            if isinstance(host := segment.host, SizeRead):
                self._symbols += host.symbols
            elif host:
                function = callbacks.host(host)
                self._symbols += [
                    s for index in host.outputs for s in plan.externals[index].symbols
                ]
                unclaimed -= set(host.outputs)
            self._stages.append((stage, host, function))
        segments = tuple(stage.segment for stage, _, _ in self._stages)
        self.plan = dataclasses.replace(plan, segments=segments)
        self._outputs = []
        for name, index in plan.outputs.items():
            self._outputs.append((name, index, index in unclaimed))
            unclaimed.discard(index)
        self._residency = Residency(self.plan, [device.backend for device in devices])
        self._repeatable = (
            (len(plan.segments), len(devices)) == (1, 1)
            and not (plan.fixed or plan.functions or ENTROPY in plan.inputs)
            and all(rank is not None for _, _, rank in self._inputs)
            and all(own for _, _, own in self._outputs)
            and len(plan.segments[0].allocations) == len(self._outputs) > 0
            and not plan.constants
        )

    def run(self, run: Run, resources: Resources) -> dict[str, Any] | None:
        """The outputs, or None if a guard fails."""
        plan, feeds, resources.rerun = self.plan, run.feeds, None
        if len(feeds) != len(self._inputs):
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
        frame = Frame(resources.workspaces, values)
        wishes = None if run.targets is None else self._residency.adopt(frame, run.targets)
        for name, fixed in plan.fixed.items():
            fed = values[plan.inputs[name]]
            if fed.shape != fixed.shape or fed.tobytes() != fixed.tobytes():
                return None
        places = {plan.outputs[name]: x for name, x in run.places.items()} if run.places else {}
        if run.times:
            run.times.clear()
        for stage, host, function in self._stages:
            stopping.check()
            if (bound := stage.bind(sizes)) is None:
                return None
            for device, index, shape, dtype in bound.allocations:
                if not wishes or index not in wishes:
                    if device == HOST:
                        values[index] = places[index] if index in places else allocate(shape, dtype)
                elif device != HOST:
                    values[index] = buffer = buffer_for(wishes[index], shape, np.dtype(dtype))
                    frame.resident[index] = memory_of(buffer)
            try:
                stage.replay(bound, frame, resources, run.times)
            except KernelFault as fault:
                known = dict(zip(self._symbols, sizes, strict=False))
                shapes = {name: feeds[name].shape for name, _, rank in self._inputs if rank}
                raise error_for(fault, plan, known, shapes) from None
            if isinstance(host, SizeRead):
                numbers = values[host.source].ravel().tolist()
                run.sizes.update(zip(host.symbols, numbers, strict=True))
                sizes += tuple(numbers)
                if run.times is not None:
                    run.times.append(0.0)
            elif host and function:
                if (more := call_host(plan, host, function, run, values)) is None:
                    return None
                sizes += more
        if self._repeatable and bound and run.targets is None:
            resources.rerun = self._rerun(bound, frame)
        return {name: values[i] if own else _copy(values[i]) for name, i, own in self._outputs}

    def _rerun(self, bound: Bound, frame: Frame) -> Rerun | None:
        externals, values = [i for _, i, _ in (*self._inputs, *self._outputs)], frame.values
        if len(bound.commands) != 1:
            return None
        replay = bound.commands[0].again(frame.workspaces[HOST], externals)
        inputs = [(name, values[i].shape, values[i].dtype) for name, i, _ in self._inputs]
        outputs = [(values[i].shape, values[i].dtype) for _, i, _ in self._outputs]
        return Rerun(inputs, outputs, allocate, replay) if replay else None

    def sizes(self, run: Run) -> dict[str, int]:
        """The value of each symbol in a run that this plan served."""
        shapes = (run.feeds[name].shape for name, _, rank in self._inputs if rank)
        fed = zip(self._symbols, (size for shape in shapes for size in shape), strict=False)
        return dict(fed) | run.sizes


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
