"""The CPU as a device. Its memory is the host's, so inputs and outputs are never copied."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.cpu import identity
from onnxjit.devices.cpu.cores import threads_to_copy
from onnxjit.devices.cpu.memory import Memory, address_of, allocate
from onnxjit.devices.cpu.program import Program, Workspace
from onnxjit.parallel import parallel_map
from onnxjit.plan.records import Array, ModuleCode, Packed

_ALIGNMENT = 64


class Cpu(base.Backend):
    name = "cpu"

    def __init__(self) -> None:
        self.description = identity.processor().name

    def allocate(self, size: int) -> Memory:
        return Memory(allocate(size)[:size])

    def pack(self, arrays: Sequence[Array]) -> list[base.Memory]:
        if all(isinstance(x, Packed) and address_of(x) % _ALIGNMENT == 0 for x in arrays):
            return [Memory(base.bytes_of(np.asarray(array))) for array in arrays]
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        block, offsets = allocate(sum(sizes)), list(itertools.accumulate(sizes, initial=0))

        def place(index: int) -> base.Memory:
            part = block[offsets[index] :][: (array := arrays[index]).nbytes]
            part.view(array.dtype).reshape(array.shape)[...] = array
            return Memory(part)

        return parallel_map(place, range(len(arrays)), threads_to_copy(offsets[-1]))

    def stream(self) -> None:
        return None

    def load(self, code: ModuleCode, tables: base.Tables) -> Program:
        return Program(code, tables)

    def workspace(self) -> Workspace:
        return Workspace()


def candidates() -> list[base.Candidate]:
    return [base.Candidate("cpu", identity.processor().name, Cpu)]
