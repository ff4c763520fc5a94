"""The devices of a session, and the memory and queues that one run has on them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from onnxjit.devices.base import Backend, Stream
from onnxjit.devices.timeline import Timeline
from onnxjit.errors import Error
from onnxjit.frozen import frozen
from onnxjit.plan.records import HOST
from onnxjit.runtime.weights import WeightStore


@frozen()
class SessionDevice:
    """One device of a session. The first is the CPU."""

    backend: Backend
    queues: int
    store: WeightStore
    user_stream: int | None = None
    """The handle of the caller's stream, if runs are to take that."""

    @staticmethod
    def on(backend: Backend, queues: int = 1, user_stream: int | None = None) -> SessionDevice:
        return SessionDevice(backend, queues, WeightStore(backend), user_stream)

    def stream(self) -> Stream | None:
        if self.user_stream is None:
            return self.backend.stream()
        return self.backend.borrow_stream(self.user_stream)


class Resources:
    """The workspaces and queues that one run has to itself. The next run reuses them."""

    def __init__(self, devices: Sequence[SessionDevice]) -> None:
        self._devices = devices
        self.workspaces = [device.backend.workspace() for device in devices]
        self.user: object = None
        """Stands for the plan that ran here last, and so knows where the blocks of memory are."""
        self._streams: dict[int, Stream | None] = {}
        self._timelines: dict[tuple[int, int], Timeline] = {}

    def timeline(self, lane: tuple[int, int]) -> Timeline:
        """The CPU's first queue is the caller's own thread, which also feeds the drivers."""
        if lane not in self._timelines:
            device = self._devices[lane[0]]
            inline = lane[0] != HOST or lane[1] == 0
            self._timelines[lane] = Timeline(device.backend.name, device.stream(), inline)
        return self._timelines[lane]

    def spare_stream(self, device: int) -> Stream:
        """A stream for the copies that a device makes between segments."""
        stream = self._streams.get(device) or self._devices[device].stream()
        assert stream
        self._streams[device] = stream
        return stream

    def recover(self) -> None:
        """After a failure, waits until nothing uses the memory, and drops the failed queues."""
        for timeline in self._timelines.values():
            timeline.abandon()
        self._timelines.clear()
        for workspace in self.workspaces:
            with contextlib.suppress(Error):
                workspace.check()


class ResourcePool:
    """Keeps the resources of finished runs. It grows to the number of concurrent runs."""

    def __init__(self, devices: Sequence[SessionDevice]) -> None:
        self._devices = devices
        self.idle: list[Resources] = []

    def take(self) -> Resources:
        """Takes idle resources, or makes new ones.

        The caller appends them to `idle` after its run.
        """
        try:
            return self.idle.pop()
        except IndexError:
            return Resources(self._devices)
