"""A WebGPU device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

from onnxjit.devices import base
from onnxjit.devices.webgpu.adapters import INTERFACES, KINDS, Adapter
from onnxjit.devices.webgpu.driver import Driver
from onnxjit.devices.webgpu.memory import Memory, Stream
from onnxjit.devices.webgpu.program import Program, pipeline_cache
from onnxjit.devices.webgpu.workspace import Workspace
from onnxjit.errors import Fail, Unavailable
from onnxjit.plan.records import ModuleCode

PATIENCE = 120.0
"""The seconds after which a submission is taken to hang, on a system that has no watchdog."""

_NO_ADAPTER = (
    "no adapter for Direct3D 12, Vulkan or Metal was found. Install your GPU vendor's driver."
)


class WebGpu(base.Backend):
    traits: base.WebGpuTraits

    def __init__(self, name: str, adapter: Adapter) -> None:
        self.name, self.description, self.adapter = name, adapter.description, adapter
        self.traits = adapter.traits()
        self.caveat = base.caveat_for(name, "through WebGPU, only on an adapter in software")
        self.driver = Driver(name)
        try:
            self.driver.call("open", adapter, PATIENCE)
        except Fail as error:
            self.driver.close()
            raise Unavailable(f"Cannot open {name}. {error}") from error
        self._pipelines = pipeline_cache(self.driver)

    @property
    def is_lost(self) -> bool:
        return self.driver.is_lost

    def allocate(self, size: int) -> Memory:
        return Memory(self.driver, self.adapter.page_bytes, size)

    def stream(self) -> Stream:
        return Stream(self, self.driver)

    def load(self, code: ModuleCode, tables: base.Tables) -> Program:
        return Program(self.driver, self.adapter, self._pipelines, code, tables)

    def workspace(self) -> Workspace:
        return Workspace(self.driver, self.allocate)


def in_order(found: Iterable[Adapter]) -> list[Adapter]:
    """GPUs come first, and among them those with memory of their own. A system may offer a GPU
    through two interfaces, and the second comes after all other GPUs."""
    best: dict[str, str] = {}
    ranked = sorted(found, key=lambda x: (KINDS.index(x.kind), INTERFACES.index(x.interface)))
    for adapter in ranked:
        best.setdefault(adapter.name, adapter.interface)
    return sorted(ranked, key=lambda x: (x.is_software, x.interface != best[x.name]))


def candidates() -> Iterator[base.Candidate]:
    with contextlib.closing(Driver("webgpu")) as driver:
        found = in_order(driver.call("adapters"))
    if not found:
        raise Unavailable(_NO_ADAPTER)
    for index, adapter in enumerate(found):
        opener = functools.partial(WebGpu, name := f"webgpu:{index}", adapter)
        yield base.Candidate(name, adapter.description, opener, is_software=adapter.is_software)
