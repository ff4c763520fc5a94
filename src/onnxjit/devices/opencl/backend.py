"""An OpenCL device."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.opencl import platforms
from onnxjit.devices.opencl.driver import Driver, Memory, Stream
from onnxjit.devices.opencl.library import Library
from onnxjit.devices.opencl.program import Program
from onnxjit.devices.opencl.workspace import Workspace
from onnxjit.errors import Unavailable
from onnxjit.plan.records import ModuleCode


class OpenCL(base.Backend):
    traits: base.Traits

    def __init__(self, name: str, device: cl.Device) -> None:
        self.name, self._driver = name, Driver(name, device)
        with self._driver:
            self.description, self.traits = platforms.describe(device), platforms.traits(device)
            if not self.traits.serial and "NVIDIA" not in device.vendor:
                self.caveat = base.caveat_for(name, "of this maker, only on NVIDIA's")

    def allocate(self, size: int) -> Memory:
        return Memory(self._driver, size)

    def stream(self) -> Stream:
        return Stream(self, self._driver)

    def load(self, code: ModuleCode, tables: base.Tables) -> Program:
        return Program(self._driver, code, tables)

    def workspace(self) -> Workspace:
        return Workspace(self._driver, mapped=self.traits.shares_memory)

    def build(self, source: str, saved: base.Binary | None) -> Library:
        return Library(self._driver, source, saved)


def candidates() -> Iterator[base.Candidate]:
    if not (found := platforms.list_devices()):
        raise Unavailable(platforms.NO_DRIVER)
    for index, device in enumerate(found):
        opener = functools.partial(OpenCL, name := f"opencl:{index}", device)
        yield base.Candidate(name, platforms.describe(device), opener, platforms.problem(device))
