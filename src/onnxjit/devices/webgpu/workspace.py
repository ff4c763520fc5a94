"""The memory of one run, and its copies to and from the host."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.gpu.slots import Slots, key_of
from onnxjit.devices.webgpu import memory
from onnxjit.devices.webgpu.driver import Driver
from onnxjit.devices.webgpu.memory import Memory, Stream
from onnxjit.errors import Fail
from onnxjit.plan.records import Array


class Workspace(Slots[Memory]):
    def __init__(self, driver: Driver, allocate: Callable[[int], Memory]) -> None:
        super().__init__(allocate, memory.LARGEST)
        self._driver = driver
        self.bound: weakref.WeakKeyDictionary[base.Recording, Any] = weakref.WeakKeyDictionary()
        """The run's own bind groups and arguments."""
        self.may_be_cut = False
        """Whether a kernel has run since `cut_loops` was read."""
        self._flag = np.zeros(4, np.uint8)

    @functools.cached_property
    def cut_loops(self) -> Memory:
        """Where kernels report that the driver has cut their loops short."""
        return self.allocate(4)

    def upload(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        memory.write(self._driver, self._pairs(transfers))

    def download(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        assert isinstance(stream, Stream)
        stream.download(self._pairs(transfers) + self._unread_flag())

    def _pairs(self, transfers: Sequence[base.Transfer]) -> list[tuple[base.Memory, Array]]:
        return [(self.memories[key_of(x.region)], x.host) for x in transfers]

    def _unread_flag(self) -> list[tuple[base.Memory, Array]]:
        is_unread, self.may_be_cut = self.may_be_cut, False
        return [(self.cut_loops, self._flag)] if is_unread else []

    def check(self) -> None:
        if unread := self._unread_flag():
            memory.read(self._driver, unread)
        try:
            super().check()
        finally:
            if self._flag[0]:
                self._flag[0] = 0
                self.cut_loops.write(self._flag)
                raise Fail(
                    f"The driver of {self._driver.name} cut a kernel's loops short, as llvmpipe "
                    "does after 65,535 rounds. Use smaller inputs, a GPU or the CPU."
                )
