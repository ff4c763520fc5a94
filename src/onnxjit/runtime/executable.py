"""Runs one plan: binds each segment, replays its tasks and calls its host task."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from onnxjit import stopping
from onnxjit.devices.base import Fault, Frame, Tables
from onnxjit.devices.cpu import arrays
from onnxjit.devices.device import Buffer, Device
from onnxjit.errors import Error, Fail, InvalidArgument, RejectedInput, printable, too_long
from onnxjit.plan import dims
from onnxjit.plan.bundle import Weight
from onnxjit.plan.records import (
    ENTROPY,
    HOST,
    Array,
    CallTask,
    CopyTask,
    DType,
    HostTask,
    Plan,
    SizeRead,
    Space,
    StatusCheck,
)
from onnxjit.runtime.binding import Bound
from onnxjit.runtime.queues import Resources, Station
from onnxjit.runtime.rerun import Rerun
from onnxjit.runtime.runners import Call, Loaded
from onnxjit.runtime.stage import Stage

HostFunction: TypeAlias = Callable[[Sequence[Any]], list[Any]]


class Callbacks(Protocol):
    """The code that a plan names, but does not hold."""

    def host(self, task: HostTask) -> HostFunction: ...

    def call(self, task: CallTask) -> Call: ...

    def address(self, function: str) -> int: ...

    def entropy(self) -> Array:
        """For the next run that has random operators: see `ENTROPY`."""


@dataclass(eq=False, repr=False)
class Run:
    """One call, which may try several plans before one's guards hold to the end."""

    feeds: Mapping[str, Any]
    """Tensors among them are of the right type: dense and aligned arrays, or buffers that
    the run has its turn on."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The symbols that reads and host results have defined."""
    types: dict[str, tuple[DType | None, int]] = field(default_factory=dict)
    """The type and rank of each host result, by its name. What is no tensor has no type."""
    entropy: Array | None = None
    host_results: dict[tuple[str, ...], list[Any]] = field(default_factory=dict)
    """Kept from one try to the next, so that a random operator cannot fail every plan in turn."""
    witnessed: list[object] = field(default_factory=list)
    """What was known of the run each time that a plan was compiled for it."""
    times: list[float] | None = None
    """If a list, it gets the seconds of each task."""
    targets: Mapping[str, Device | Buffer] | None = None
    """Where the caller would like outputs, if not on the host. An output that cannot be computed
    in place comes as an array all the same. Only with targets may feeds be buffers."""
    places: Mapping[str, Array] | None = None
    """Dense arrays of the right shape and type, apart from all feeds, that outputs may go into."""


def allocate(shape: tuple[int, ...], dtype: DType | None) -> Array:
    try:
        return arrays.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise Fail(f"Out of memory: cannot allocate a tensor of shape {list(shape)}.") from error


def dense(array: Array) -> Array:
    """The array as kernels need it: a copy, if it is a view or is unaligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _users(plan: Plan) -> dict[int, set[int]]:
    """For each external, the devices that need its contents. Copying it is no need."""
    users: dict[int, set[int]] = defaultdict(set)
    for segment in plan.segments:
        for task in segment.tasks:
            for region in task.regions:
                passing = isinstance(task, CopyTask) and region.device == HOST
                if region.space is Space.EXTERNAL and not passing:
                    users[region.index].add(region.device)
        if isinstance(host := segment.host, SizeRead):
            users[host.source].add(HOST)
        elif host:
            for index in (*host.inputs, *host.outputs):
                users[index].add(HOST)
    for name in plan.fixed:
        users[plan.inputs[name]].add(HOST)
    roles = Counter((*plan.inputs.values(), *plan.outputs.values(), *plan.constants))
    for index, count in roles.items():
        users[index].update([HOST] * (count > 1))
    return users


class Executable:
    def __init__(
        self, plan: Plan, stations: Sequence[Station], callbacks: Callbacks, threads: int
    ) -> None:
        parts = list(zip(stations, plan.devices, strict=True))
        self._weights = [station.store.upload(part.weights) for station, part in parts]
        memories = [[weight.memory for weight in weights] for weights in self._weights]
        counts = len(plan.externals), len(plan.checks)
        functions = list(map(callbacks.address, plan.functions))
        programs = [
            station.backend.load(part.module, Tables(weights, *counts, functions))
            for (station, part), weights in zip(parts, memories, strict=True)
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
        self._stages: list[tuple[Stage, HostTask | SizeRead | None, HostFunction | None]] = []
        # The caller owns its outputs, so only an array that this run made can be handed over.
        unclaimed = {index for segment in plan.segments for _, index in segment.allocations}
        unclaimed -= {*plan.inputs.values(), *plan.constants}
        for segment in plan.segments:
            stage, function = Stage(plan, segment, self._symbols, stations, loaded, threads), None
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
        self._users = {
            index: {stations[device].backend for device in devices}
            for index, devices in _users(plan).items()
        }
        self._repeatable = (
            (len(plan.segments), len(stations)) == (1, 1)
            and not (plan.fixed or plan.functions or ENTROPY in plan.inputs)
            and all(rank is not None for _, _, rank in self._inputs)
            and all(own for _, _, own in self._outputs)
            and len(plan.segments[0].allocations) == len(self._outputs) > 0
            and not plan.constants
        )

    def weights(self) -> list[list[Weight]]:
        """For each device."""
        return [[Weight(*x, x.content) for x in weights] for weights in self._weights]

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
        wishes = None if run.targets is None else self._adopt(frame, run.targets)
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
                    values[index] = buffer = _buffer_for(wishes[index], shape, np.dtype(dtype))
                    frame.resident[index] = buffer._memory
            try:
                stage.replay(bound, frame, resources, run.times)
            except Fault as fault:
                raise self._explain(fault, sizes, feeds) from None
            if isinstance(host, SizeRead):
                numbers = values[host.source].ravel().tolist()
                run.sizes.update(zip(host.symbols, numbers, strict=True))
                sizes += tuple(numbers)
                if run.times is not None:
                    run.times.append(0.0)
            elif host and function:
                if (more := self._call_host(host, function, run, values)) is None:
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

    def _adopt(
        self, frame: Frame, targets: Mapping[str, Device | Buffer]
    ) -> dict[int, Device | Buffer]:
        """Uses the caller's buffers where they are, if it can. Gives the outputs that stay, too."""

        def may_stay(index: int, place: Device | Buffer) -> bool:
            if isinstance(place, Buffer):
                return place._memory.aligned and may_stay(index, place.device)
            return place._backend.traits is not None and self._users[index] <= {place._backend}

        for index in self.plan.inputs.values():
            if isinstance(buffer := frame.values[index], Buffer):
                if may_stay(index, buffer):
                    frame.resident[index] = buffer._memory
                else:
                    frame.values[index] = buffer._read()
        return {
            index: target
            for name, target in targets.items()
            if self._users[index := self.plan.outputs[name]] and may_stay(index, target)
        }

    def sizes(self, run: Run) -> dict[str, int]:
        """The value of each symbol in a run that this plan served."""
        shapes = (run.feeds[name].shape for name, _, rank in self._inputs if rank)
        fed = zip(self._symbols, (size for shape in shapes for size in shape), strict=False)
        return dict(fed) | run.sizes

    def _call_host(
        self, host: HostTask, function: HostFunction, run: Run, values: dict[int, Any]
    ) -> tuple[int, ...] | None:
        """Returns the sizes that the results bring, or None if one has another rank or type."""
        externals = [self.plan.externals[index] for index in host.outputs]
        start, key = time.perf_counter(), tuple(external.name for external in externals)
        label = f"Node {host.node!r} ({printable(host.operator)})"
        if key not in run.host_results:
            try:
                run.host_results[key] = function([_read_only(values[i]) for i in host.inputs])
            except (Error, MemoryError):
                raise
            except Exception as error:
                cause = printable(str(error.__cause__ or error))[:300]
                raise InvalidArgument(f"{label} failed{_on(host.sources)}: {cause}") from error
        sizes: tuple[int, ...] = ()
        fits = True
        for index, external, result in zip(
            host.outputs, externals, run.host_results[key], strict=True
        ):
            if isinstance(result, np.ndarray | np.generic):
                # The evaluator is careless with types, and with the ranks of single elements.
                rank = len(external.symbols)
                result = np.asarray(result, external.dtype if host.reason else None)
                if host.reason and external.dtype is not None and result.size == 1:
                    result = result.reshape((1,) * rank)
                result = dense(result)
                run.types[external.name] = result.dtype, result.ndim
                run.sizes.update((f"{external.name}.{a}", n) for a, n in enumerate(result.shape))
            else:
                run.types[external.name] = None, 0
            if external.dtype is not None:
                fits &= run.types[external.name] == (external.dtype, len(external.symbols))
                sizes += result.shape if fits else ()
            values[index] = result
        if run.times is not None:
            run.times.append(time.perf_counter() - start)
        return sizes if fits else None

    def _explain(self, fault: Fault, sizes: Sequence[int], feeds: Mapping[str, Any]) -> Error:
        number, index = fault.args
        check = self.plan.checks[number]
        if isinstance(check, StatusCheck):
            return Fail(
                f"Node {check.node!r} ({printable(check.operator)}) failed: its native function "
                f"returned {index}."
            )
        if check.complaint:
            return RejectedInput(
                f"Node {check.node!r} failed{_on(check.sources)}: {check.complaint.rstrip('.')}."
            )
        size = dims.evaluate(check.size, dict(zip(self._symbols, sizes, strict=False)))
        beyond = (
            too_long(name, axis, length, size) + " "
            for name, _, rank in self._inputs
            for axis, length in enumerate(feeds[name].shape if rank else ())
            if check.by_position and size <= index < length
        )
        return InvalidArgument(
            f"{next(beyond, '')}Node {check.node!r} failed{_on(check.sources)}: index {index} is "
            f"out of range. The axis has {size} elements, so indices go from {-size} to {size - 1}."
        )


def _buffer_for(target: Device | Buffer, shape: tuple[int, ...], dtype: DType) -> Buffer:
    if isinstance(target, Device):
        return target._empty(shape, dtype)
    fits = (target.shape, target.dtype) == (shape, dtype)
    return target if fits else target.device._empty(shape, dtype)


def _on(sources: Sequence[str]) -> str:
    return f" on input {' and '.join(map(repr, sources))}" if sources else ""


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
