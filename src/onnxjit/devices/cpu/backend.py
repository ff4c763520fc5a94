"""The CPU as a device. Its memory is the host's, so inputs and outputs are never copied."""

from __future__ import annotations

import contextlib
import platform
from collections.abc import Sequence

from onnxjit.devices import base
from onnxjit.devices.cpu.commands import Program, Workspace
from onnxjit.devices.cpu.memory import Memory, allocate
from onnxjit.plan.records import Array, ModuleCode

_ALIGNMENT = 64


def processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


class Cpu(base.Backend):
    name = "cpu"

    def __init__(self) -> None:
        self.description = processor_name()

    def allocate(self, size: int) -> Memory:
        return Memory(allocate(size)[:size])

    def pack(self, arrays: Sequence[Array]) -> list[base.Memory]:
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        block, offset = allocate(sum(sizes)), 0
        packed: list[base.Memory] = []
        for array, size in zip(arrays, sizes, strict=True):
            part = block[offset : offset + array.nbytes]
            part.view(array.dtype).reshape(array.shape)[...] = array
            packed.append(Memory(part))
            offset += size
        return packed

    def stream(self) -> None:
        return None

    def load(self, code: ModuleCode, tables: base.Tables) -> Program:
        return Program(code, tables)

    def workspace(self) -> Workspace:
        return Workspace()
