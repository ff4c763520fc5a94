"""Lists OpenCL devices, and reads their properties."""

from __future__ import annotations

import contextlib
import re
import shutil

import pyopencl as cl

from onnxjit.devices.base import Traits
from onnxjit.errors import printable

NO_DRIVER = (
    "no OpenCL driver with a device was found. Install your GPU vendor's driver, or for one that "
    'runs on the processor: pip install "pyopencl[pocl]".'
)


def list_devices() -> list[cl.Device]:
    """The OpenCL devices. GPUs come first, and among them those with memory of their own."""
    devices: list[cl.Device] = []
    with contextlib.suppress(cl.Error):  # finding nothing is an error to OpenCL
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += platform.get_devices()
    return sorted(devices, key=lambda d: (not d.type & cl.device_type.GPU, _shares_memory(d)))


def describe(device: cl.Device) -> str:
    names = (device.name, device.platform.name, device.driver_version)
    return printable("{}, {} {}".format(*(name.strip() for name in names)))


def problem(device: cl.Device) -> str:
    """Why the device cannot be used, if it cannot."""
    version = re.match(r"OpenCL (\d+)\.(\d+)", device.version)
    if not version or (int(version[1]), int(version[2])) < (1, 2):
        return f"it has {printable(device.version)}, and 1.2 is needed. Update its driver."
    if not device.available or not device.compiler_available:
        return "its driver reports it as unavailable, or has no compiler. Reinstall the driver."
    if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in device.extensions:
        return "it has no 64-bit integers. Use another device."
    if not device.endian_little:
        return "it is big-endian. Use another device."
    if device.name.startswith("llvmpipe"):
        return "its driver silently cuts loops short at 65,535 rounds. Install PoCL instead."
    is_pocl = device.platform.name == "Portable Computing Language"
    if is_pocl and device.name.startswith(("pthread", "basic")) and not shutil.which("ld"):
        return "this PoCL aborts without the linker `ld` on the PATH. Install binutils."
    if is_pocl and re.match(r"7\.[01](?!\d)", device.driver_version):
        return "PoCL 7.0 and 7.1 compile some kernels to wrong results. Install PoCL 6 instead."
    if is_pocl and re.match(r"[1-3]\.", device.driver_version) and _has_avx512(device):
        return "with AVX-512, this old PoCL crashes on some kernels. Install PoCL 6 instead."
    return ""


def _has_avx512(device: cl.Device) -> bool:
    return bool(device.type & cl.device_type.CPU and device.native_vector_width_float == 16)


def _shares_memory(device: cl.Device) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 deprecated the query
        return False


def traits(device: cl.Device) -> Traits:
    serial = not device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR)
    # GPUs compute on scalars or short vectors, but all of them load 16 bytes at a time best.
    lanes = device.native_vector_width_float if serial else 4
    return Traits(
        language="opencl",
        units=device.max_compute_units,
        group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        shared_bytes=device.local_mem_size,
        fast_shared=device.local_mem_type == cl.device_local_mem_type.LOCAL and not serial,
        vector_bytes=4 * (lanes if lanes in (4, 8, 16) else 4),
        serial=serial,
        float64="cl_khr_fp64" in device.extensions.split(),
        shares_memory=_shares_memory(device),
        model=printable(device.name.strip()),
    )
