"""Stands in for NVIDIA's driver, below cuda-bindings, so that all of our own code runs unchanged.

NVRTC compiles each kernel as ever. When its cubin is loaded, the host's compiler builds the same
CUDA C. That checks indexing, barriers, alignment, fragment layouts and the use of the driver. It
checks neither NVIDIA's compiler and hardware, nor speed.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder

from emulator.translate import to_host
from onnxjit.devices.cuda import nvrtc

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "g++")
_INVALID_IMAGE, _NO_BINARY_FOR_GPU = 200, 209

_KERNEL_FLAGS = (
    *("-DEMULATED_KERNEL", "-include", HERE / "device.h", "-w", "-nostdlib"),
    *("-fno-strict-aliasing", "-ffp-contract=off", "-march=native"),
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),
    os.environ.get("EMULATOR_OPTIMIZE", "-O0"),
)

_REPORTING_ACCESSES = (
    "-fsanitize=kernel-address",
    *(f"--param=asan-{x}=0" for x in ("instrumentation-with-call-threshold", "stack", "globals")),
)

_driver = None
_counting = False


class Counts(NamedTuple):
    """What one kernel has done, scaled up from the blocks that ran."""

    requests: float
    """The requests to shared memory in main loops."""
    conflicts: float
    """The further rounds that they took."""
    used: float
    fetched: float
    """The bytes of the sectors that each block has read from, of which it has used some."""


@functools.cache
def _folder():
    """Builds are kept for as long as the emulator's own files stay the same."""
    own = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    name = hashlib.sha256(own + str(_KERNEL_FLAGS).encode()).hexdigest()[:16]
    (folder := HERE.parents[1] / ".pytest_cache/emulator" / name).mkdir(parents=True, exist_ok=True)
    return folder


def _replace(path, write):
    write(draft := path.with_suffix(f".{os.getpid()}.{threading.get_ident()}"))
    draft.replace(path)


def _built(path, *arguments):
    command = [COMPILER, "-std=c++20", "-shared", "-fPIC", *arguments, "-o"]
    if not path.exists():
        _replace(path, lambda draft: subprocess.run([*command, draft], check=True))
    return path


def name_of(address):
    """Of the cubin there. It is an ELF file, which ends with one of its two tables."""
    header = struct.unpack("32xQQ6xHHHH2x", ctypes.string_at(address, 64))
    size = max(header[0] + header[2] * header[3], header[1] + header[4] * header[5])
    return hashlib.sha256(ctypes.string_at(address, size)).hexdigest()


def _noting_sources(compile_cuda):
    def compile_and_note(source, architecture, options=(), names=()):
        compiled = compile_cuda(source, architecture, options, names)
        text = to_host(source, compiled.ptx, name := name_of(compiled.cubin))
        path = _folder() / f"{name}-{architecture}.cpp"
        _replace(path, lambda draft: draft.write_text(text, encoding="utf-8"))
        return compiled

    return compile_and_note


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
def _build_module(cubin, capability, result, room):
    try:
        (source,) = _folder().glob(f"{name_of(cubin)}-*.cpp")
        if int(source.stem.split("-")[1]) not in range(capability // 10 * 10, capability + 1):
            return _NO_BINARY_FOR_GPU
        name = hashlib.sha256(source.read_bytes()).hexdigest()
        flags = *_KERNEL_FLAGS, *_REPORTING_ACCESSES * _counting
        path = bytes(_built(_folder() / f"{name}-{_counting}.so", *flags, source)) + b"\0"
        ctypes.memmove(result, path, min(len(path), room))
    except BaseException as error:
        print(f"The emulator cannot load a cubin: {error!r}", file=sys.stderr)
        return _INVALID_IMAGE
    return 0


def install(gpus=(86, 75, 90), version=13000):
    """Before anything calls into CUDA. `gpus` has the compute capability of each."""
    global _driver
    headers = pathfinder.find_nvidia_header_directory("cudart")
    flags = "-O1", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-Wl,-soname,libcuda.so.1"
    path = _built(_folder() / "libcuda.so.1", *flags, f"-I{headers}", *HERE.glob("*.cpp"))
    _driver = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    _driver.emulated_findings.restype = ctypes.c_char_p
    _driver.emulated_counts.restype = ctypes.c_char_p
    capabilities = (ctypes.c_int * len(gpus))(*gpus)
    _driver.emulated_start(version, capabilities, len(gpus), _build_module)
    nvrtc.compile_cuda = _noting_sources(nvrtc.compile_cuda)


def is_installed():
    return _driver is not None


def findings():
    """The rules that were broken since this was last called."""
    return _driver.emulated_findings().decode() if _driver else ""


@contextlib.contextmanager
def counting(blocks=2):
    """Gives a dict that has the `Counts` of each cubin's name afterwards.

    The kernels must be loaded within it. Only some blocks of a launch run, so results are wrong.
    """
    global _counting
    _counting, found = True, {}
    _driver.emulated_count(blocks)
    try:
        yield found
        for name, *figures in map(str.split, _driver.emulated_counts().decode().splitlines()):
            found[name] = Counts(*map(float, figures))
    finally:
        _counting = False
        _driver.emulated_count(0)


def calls(function):
    return _driver.emulated_calls(function.encode())


def fail_once(function, status):
    """Its next call gives that status. Only one such failure is planned at a time."""
    _driver.emulated_fail_once(function.encode(), int(status))
