"""A GPU that is not here, such as `cuda:sm_90`. Plans can be compiled and saved for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from onnxjit.devices import base
from onnxjit.devices.cpu.backend import Cpu
from onnxjit.devices.cuda import gpus, nvrtc
from onnxjit.devices.gpu.launches import Launches
from onnxjit.errors import Unavailable
from onnxjit.plan.records import Array, KernelTask, ModuleCode

_USUAL_UNITS = {75: 40, 80: 108, 86: 72, 89: 58, 90: 132, 100: 148, 120: 170}
"""The compute units of the T4, A100, A10, L4, H100, B200 and RTX 5090, which steer tiles."""


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Unavailable(
        "A device such as cuda:sm_90 can only be compiled for. Save the plan, and load it where "
        "there is such a GPU."
    )


class AbsentGpu(base.Backend):
    traits: base.Traits
    present = False
    allocate = stream = workspace = build = _refuse

    def __init__(self, architecture: int) -> None:
        if architecture not in (known := nvrtc.architectures()):
            listed = ", ".join(f"sm_{number}" for number in known)
            raise Unavailable(f"Cannot compile for sm_{architecture}, only for {listed}.")
        self.name, self.description = f"cuda:sm_{architecture}", f"any sm_{architecture}"
        self.architectures = (architecture,)
        self.traits = gpus.traits(architecture, _USUAL_UNITS.get(architecture, 128), "")

    def pack(self, arrays: Sequence[Array]) -> list[base.Memory]:
        return Cpu().pack(arrays)

    def load(self, code: ModuleCode, tables: base.Tables) -> base.Program:
        return _Program(code)


class _Program(base.Program, base.Recording):
    bind = _refuse

    def __init__(self, code: ModuleCode) -> None:
        self._entries = {entry.name: entry for entry in code.functions}

    def record(self, tasks: Sequence[KernelTask], row: base.Row) -> base.Recording:
        Launches(tasks, self._entries, row)  # so that the tables of dims are those of a real GPU
        return self
