"""Lists NVIDIA's GPUs and reads their properties, or says what keeps us from it."""

from __future__ import annotations

import re
from typing import NamedTuple

from cuda.bindings import driver as cu

from onnxjit.devices.base import CudaTraits
from onnxjit.devices.cuda import nvrtc
from onnxjit.devices.cuda.driver import call, first_process
from onnxjit.errors import Unavailable, printable

_FIRST_DRIVERS = {12: 525, 13: 580}
"""The release of the driver that each major version of CUDA needs. Cubins of a later minor version
load on it."""

_TEGRA = frozenset({87, 88, 101, 110})

_NO_TENSOR_CORES = re.compile(r"GTX 16|MX ?[45]50|\bT\d{3,4}\b|CMP 30HX")
"""The names of the Turing chips TU116 and TU117, which run `mma` far slower than FMAs. The driver
has no attribute for that. Tesla's T4, T10 and T40 have tensor cores."""

_NO_GPU = (
    "NVIDIA's driver finds no GPU. See what nvidia-smi lists, and whether CUDA_VISIBLE_DEVICES "
    "hides it. A container needs to be given the GPU."
)
_NO_DRIVER = (
    "no NVIDIA driver is installed. Install one of release {} or later. A container needs to be "
    "given the GPU, as with docker run --gpus all."
)


class Gpu(NamedTuple):
    device: cu.CUdevice
    name: str
    capability: int
    """The compute capability, such as 90 for 9.0."""
    units: int

    @property
    def description(self) -> str:
        return f"{self.name}, sm_{self.capability}"


def list_gpus() -> list[Gpu]:
    """The machine's GPUs. It raises `Unavailable` where there is none."""
    major, _ = nvrtc.version()
    release = _FIRST_DRIVERS.get(major, f"for CUDA {major}")
    try:
        status, supported = cu.cuDriverGetVersion()  # the one call that needs no cuInit
    except RuntimeError:
        raise Unavailable(_NO_DRIVER.format(release)) from None
    if not status and supported // 1000 < major:
        older = ' Or install onnxjit for that driver: pip install "onnxjit[cuda12]".'
        raise Unavailable(
            f"NVIDIA's driver is too old: it has CUDA {supported // 1000}.{supported % 1000 // 10},"
            f" and {major}.0 is needed. Update it to release {release} or later."
            f"{older * (supported // 1000 == 12)}"
        )
    first_process()
    if status := status or cu.cuInit(0)[0]:
        known = {
            "CUDA_ERROR_NO_DEVICE": _NO_GPU,
            "CUDA_ERROR_STUB_LIBRARY": _NO_DRIVER.format(release),
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "NVIDIA's driver and its kernel module differ, "
            "as they do after an update. Restart the machine.",
        }
        other = (
            f"NVIDIA's driver does not start ({status.name}). See whether nvidia-smi works. In a "
            "fork of a process that uses CUDA it cannot, so start processes with the spawn method."
        )
        raise Unavailable(known.get(status.name, other))
    if not (count := call("cuda", cu.cuDeviceGetCount)):
        raise Unavailable(_NO_GPU)
    return [_read(call("cuda", cu.cuDeviceGet, index)) for index in range(count)]


def attribute(device: cu.CUdevice, name: str) -> int:
    asked = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuda", cu.cuDeviceGetAttribute, asked, device))


def _read(device: cu.CUdevice) -> Gpu:
    name = call("cuda", cu.cuDeviceGetName, 256, device).partition(b"\0")[0]
    major, minor = (attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    units = attribute(device, "MULTIPROCESSOR_COUNT")
    return Gpu(device, printable(name.decode(errors="replace").strip()), 10 * major + minor, units)


def runnable(capability: int) -> list[int]:
    """The architectures whose cubins run on a GPU: its own, and earlier ones of its major version.
    That does not hold for Tegra chips, whose cubins neither serve nor come from other GPUs."""
    return [
        n
        for n in nvrtc.architectures()
        if n // 10 == capability // 10 and n <= capability
        if n == capability or _TEGRA.isdisjoint((n, capability))
    ]


def problem(gpu: Gpu) -> str:
    if gpu.capability < nvrtc.OLDEST:
        return (
            f"it is sm_{gpu.capability}, and sm_{nvrtc.OLDEST} (Turing) or later is needed. "
            "Use OpenCLExecutionProvider."
        )
    if not runnable(gpu.capability):
        return f"this NVRTC does not know sm_{gpu.capability}. Upgrade nvidia-cuda-nvrtc."
    return ""


def traits(architecture: int, units: int, model: str) -> CudaTraits:
    tensor_types = ("float16", "int8", *(("bfloat16", "tf32") if architecture >= 80 else ()))
    is_cut_down = architecture == 75 and _NO_TENSOR_CORES.search(model)
    return CudaTraits(
        language="cuda",
        units=units,
        group=1024,
        shared_bytes=(96 if architecture >= 80 else 64) << 10,
        fast_shared=True,
        vector_bytes=16,
        serial=False,
        float64=True,
        shares_memory=False,
        model=model,
        architecture=architecture,
        tensor_types=() if is_cut_down else tensor_types,
    )
