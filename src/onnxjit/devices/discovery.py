"""Finds devices by name, and says why one cannot be used.

A kind of device has a folder here, whose `backend.py` lists its devices with `candidates()`. The
extra that installs its library has the kind's name too.
"""

from __future__ import annotations

import functools
import importlib
import re
import threading
from types import ModuleType
from typing import NamedTuple

from onnxjit.devices.base import Backend, Candidate
from onnxjit.devices.device import Device, backend_of
from onnxjit.errors import Error, InvalidArgument, Unavailable

_opening = threading.Lock()
_opened: dict[str, Device] = {}


class Kind(NamedTuple):
    provider: str
    """The name of its execution provider."""
    library: str = ""
    """The module that it needs, if any."""
    package: str = ""
    """The distribution that has that module."""


KINDS = {
    "cpu": Kind("CPUExecutionProvider"),
    "webgpu": Kind("WebGpuExecutionProvider", "wgpu", "wgpu"),
    "opencl": Kind("OpenCLExecutionProvider", "pyopencl", "pyopencl"),
    "cuda": Kind("CUDAExecutionProvider", "cuda.bindings.driver", "cuda-bindings"),
}
"""The kinds of device, with the likely fastest last."""


def _module(kind: str, name: str) -> ModuleType:
    _, library, package = KINDS[kind]
    try:
        if library:
            importlib.import_module(library)
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError)
        raise Unavailable(
            f"{package} {'is not installed' if missing else f'does not load ({error})'}. "
            f'Install the extra: pip install "onnxjit[{kind}]".'
        ) from None
    return importlib.import_module(f"onnxjit.devices.{kind}.{name}")


@functools.cache
def _candidates(kind: str) -> list[Candidate]:
    try:
        return list(_module(kind, "backend").candidates())
    except Error as error:
        return [Candidate(kind, "", problem=str(error))]


def survey(*kinds: str) -> list[Candidate]:
    return [candidate for kind in kinds or KINDS for candidate in _candidates(kind)]


def available() -> list[str]:
    """The names of the devices that work."""
    return [candidate.name for candidate in survey() if not candidate.problem]


def get(name: str) -> Device:
    """`"cpu"`, `"webgpu:N"`, `"opencl:N"` or `"cuda:N"`, where N is 0 if left out. `"cuda:sm_90"`
    is a GPU to compile for. A name gives the same object, until its device is lost."""
    if isinstance(name, str) and name in ("cpu", "cpu:0"):  # the pattern is slow to compile
        return _opened_once(name, "cpu", "", 0)
    pattern = rf"({'|'.join(KINDS)})(?::((?<=cuda:)sm_)?([0-9]{{1,9}}))?"
    if not (parts := re.fullmatch(pattern, name) if isinstance(name, str) else None):
        raise InvalidArgument(
            f"{name!r} is no device. Names look like 'cpu', 'webgpu:0', 'opencl:0' and 'cuda:0'."
        )
    if not parts[3] and (first := _candidates(parts[1])[0]).is_software:
        raise Unavailable(
            f"There is no GPU for {name}. An adapter in software is taken only by its number, "
            f"as {first.name!r} or with device_id=0."
        )
    return _opened_once(name, parts[1], parts[2] or "", int(parts[3] or 0))


def _opened_once(name: str, kind: str, absent: str, index: int) -> Device:
    if (device := _opened.get(key := f"{kind}:{absent}{index}")) and not backend_of(device).is_lost:
        return device
    with _opening:
        if key in _opened and backend_of(_opened[key]).is_lost:
            del _opened[key]
        if key not in _opened and absent:
            _opened[key] = Device(_module(kind, "absent").AbsentGpu(index))
        elif key not in _opened:
            _opened[key] = Device(_open(name, _candidates(kind), index))
        return _opened[key]


def _open(name: str, candidates: list[Candidate], index: int) -> Backend:
    if index >= len(candidates) and candidates[0].open:
        listed = ", ".join(f"{other.name} ({other.description})" for other in candidates)
        raise Unavailable(f"There is no device {name}, only {listed}.")
    candidate = candidates[min(index, len(candidates) - 1)]
    if candidate.problem or not candidate.open:
        raise Unavailable(f"Cannot use {name}: {candidate.problem}")
    return candidate.open()
