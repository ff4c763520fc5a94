"""The CPU as a device. Its memory is the host's, so inputs and outputs are never copied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.cpu.commands import Module, Workspace
from onnxjit.devices.cpu.memory import allocate
from onnxjit.plan.records import Array, ModuleCode

_ALIGNMENT = 64


@dataclass(frozen=True, eq=False)
class Buffer(base.Buffer):
    array: Array

    def holds(self, array: Array) -> bool:
        bits = f"u{array.itemsize}"
        return array.dtype == self.array.dtype and np.array_equal(
            array.view(bits), self.array.view(bits)
        )


class Cpu(base.Device):
    name = "cpu"

    def upload(self, arrays: Sequence[Array]) -> list[base.Buffer]:
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        block, offset = allocate(sum(sizes)), 0
        buffers: list[base.Buffer] = []
        for array, size in zip(arrays, sizes, strict=True):
            packed = block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
            packed[...] = array
            buffers.append(Buffer(packed))
            offset += size
        return buffers

    def load(
        self, code: ModuleCode, weights: Sequence[base.Buffer], externals: int, checks: int
    ) -> Module:
        arrays = [weight.array for weight in weights if isinstance(weight, Buffer)]
        assert len(arrays) == len(weights)
        return Module(code, arrays, externals, checks)

    def workspace(self) -> Workspace:
        return Workspace()
