"""An NVIDIA GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from onnxjit.devices import base
from onnxjit.devices.cuda import gpus, memory
from onnxjit.devices.cuda.driver import Driver
from onnxjit.devices.cuda.library import Library
from onnxjit.devices.cuda.program import Program
from onnxjit.devices.cuda.streams import Stream
from onnxjit.devices.cuda.workspace import Workspace
from onnxjit.plan.records import Array, ModuleCode


class Cuda(base.Backend):
    traits: base.CudaTraits

    def __init__(self, name: str, gpu: gpus.Gpu) -> None:
        self.name, self.description = name, gpu.description
        self._driver = Driver(name, gpu.device)
        self.architectures = gpus.runnable(gpu.capability)
        self.traits = gpus.traits(max(self.architectures), gpu.units, gpu.name)
        self.caveat = (gpu.capability != 90) * base.caveat_for(
            name, f"of sm_{gpu.capability}, only on sm_90"
        )

    def allocate(self, size: int) -> memory.Memory:
        return memory.allocate(self._driver, size)

    def borrow(self, address: int, size: int, owner: object) -> memory.Memory:
        return memory.borrow(self._driver, address, size, owner)

    def synchronize(self) -> None:
        self._driver.synchronize()

    def stream(self) -> Stream:
        return Stream(self, self._driver)

    def borrow_stream(self, handle: int) -> Stream:
        return Stream(self, self._driver, handle)

    def pack(self, arrays: Sequence[Array]) -> list[base.Memory]:
        return memory.pack(self._driver, arrays)

    def load(self, code: ModuleCode, tables: base.Tables) -> Program:
        return Program(self._driver, code, tables)

    def workspace(self) -> Workspace:
        return Workspace(self._driver)

    def build(self, source: str, saved: base.Binary | None) -> Library:
        return Library(self._driver, self.traits.architecture, source, saved)


def candidates() -> Iterator[base.Candidate]:
    for index, gpu in enumerate(gpus.list_gpus()):
        opener = functools.partial(Cuda, name := f"cuda:{index}", gpu)
        yield base.Candidate(name, gpu.description, opener, gpus.problem(gpu))
