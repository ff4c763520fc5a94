"""Decides which of a caller's device buffers a run can use where they are, without a copy."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from onnxjit.devices.base import Backend, Frame
from onnxjit.devices.device import Buffer, Device, backend_of, empty_buffer, memory_of, read_now
from onnxjit.plan.records import (
    HOST,
    CopyTask,
    DType,
    HostTask,
    Plan,
    SizeRead,
    Space,
    State,
)


def in_place(plan: Plan) -> list[State]:
    """The shared states that the plan updates where they lie. The others get a new output."""
    return [x for x in plan.shared if plan.inputs[x.input] == plan.outputs.get(x.output)]


def own_outputs(plan: Plan) -> set[str]:
    """The outputs that need no copy. The caller owns what it gets, so a value can be handed over
    only once, and only if this run has made it or updated it in place."""
    firsts: dict[int, str] = {}
    for name, index in plan.outputs.items():
        if index in plan.made:
            firsts.setdefault(index, name)
    return {*firsts.values(), *(state.output for state in in_place(plan))}


def _users(plan: Plan) -> dict[int, set[int]]:
    """For each external, the devices that need its contents. A copy through the host is no need."""
    users: dict[int, set[int]] = defaultdict(set)
    for segment in plan.segments:
        for task in segment.tasks:
            for region in task.regions:
                passing = isinstance(task, CopyTask) and region.device == HOST
                if region.space is Space.EXTERNAL and not passing:
                    users[region.index].add(region.device)
        if isinstance(host := segment.host, SizeRead):
            if host.source.space is Space.EXTERNAL:
                users[host.source.index].add(HOST)
        elif isinstance(host, HostTask):
            for index in (*host.inputs, *host.outputs):
                users[index].add(HOST)
    for name in plan.fixed:
        users[plan.inputs[name]].add(HOST)
    roles = Counter((*plan.inputs.values(), *plan.outputs.values(), *plan.constants))
    roles.subtract(plan.inputs[state.input] for state in in_place(plan))
    for index, count in roles.items():
        users[index].update([HOST] * (count > 1))
    return users


def buffer_for(target: Device | Buffer, shape: tuple[int, ...], dtype: DType) -> Buffer:
    """The caller's buffer if the output fits it, and otherwise a new one on that device."""
    if isinstance(target, Device):
        return empty_buffer(target, shape, dtype)
    fits = (target.shape, target.dtype) == (shape, dtype)
    return target if fits else empty_buffer(target.device, shape, dtype)


class Residency:
    """A tensor stays on a device if no other device and no Python code needs its contents."""

    def __init__(self, plan: Plan, backends: Sequence[Backend]) -> None:
        self._plan, self._backends = plan, backends

    @functools.cached_property
    def _users(self) -> dict[int, set[Backend]]:
        return {
            index: {self._backends[device] for device in devices}
            for index, devices in _users(self._plan).items()
        }

    def adopt(
        self, frame: Frame, targets: Mapping[str, Device | Buffer]
    ) -> dict[int, Device | Buffer]:
        """Puts the inputs that can stay into the frame, and returns the outputs that can stay."""

        def may_stay(index: int, place: Device | Buffer) -> bool:
            if isinstance(place, Buffer):
                return memory_of(place).aligned and may_stay(index, place.device)
            return backend_of(place).traits is not None and self._users[index] <= {
                backend_of(place)
            }

        for index in self._plan.inputs.values():
            if isinstance(buffer := frame.values[index], Buffer):
                if may_stay(index, buffer):
                    frame.resident[index] = memory_of(buffer)
                else:
                    frame.values[index] = read_now(buffer)
        return {
            index: target
            for name, target in targets.items()
            if frame.values[index := self._plan.outputs[name]] is None
            and self._users[index]
            and may_stay(index, target)
        }
