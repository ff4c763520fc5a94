"""Finds devices by name, and says why one cannot be used."""

from __future__ import annotations

import functools
import importlib.util
import re
import threading
from collections.abc import Callable

from onnxjit.devices.base import Backend
from onnxjit.devices.cpu import identity
from onnxjit.devices.cpu.backend import Cpu
from onnxjit.devices.device import Device
from onnxjit.errors import Error, InvalidArgument, Unavailable
from onnxjit.frozen import frozen

_opening = threading.Lock()
_opened: dict[str, Device] = {}


@frozen()
class Candidate:
    """A device, or a kind of device of which there is none."""

    name: str
    description: str
    open: Callable[[], Backend] | None = None
    problem: str = ""
    """Why the device cannot be opened, and what would cure that."""


def _cpu() -> list[Candidate]:
    return [Candidate("cpu", identity.processor().name, Cpu)]


@functools.cache
def _opencl() -> list[Candidate]:
    cure = 'Install the extra: pip install "onnxjit[opencl]".'
    if importlib.util.find_spec("pyopencl") is None:
        return [Candidate("opencl", "", problem=f"pyopencl is not installed. {cure}")]
    try:
        from onnxjit.devices.opencl import backend, platforms
    except (ImportError, OSError) as error:
        return [Candidate("opencl", "", problem=f"pyopencl does not load ({error}). {cure}")]
    found = platforms.list_devices()
    return [
        Candidate(
            name := f"opencl:{index}",
            platforms.describe(device),
            functools.partial(backend.OpenCL, name, device),
            platforms.problem(device),
        )
        for index, device in enumerate(found)
    ] or [Candidate("opencl", "", problem=platforms.NO_DRIVER)]


def _import_cuda() -> None:
    try:
        importlib.import_module("cuda.bindings.driver")
    except (ImportError, OSError) as error:
        missing = isinstance(error, ModuleNotFoundError)
        raise Unavailable(
            f"cuda-bindings {'is not installed' if missing else f'does not load ({error})'}. "
            'Install the extra: pip install "onnxjit[cuda]".'
        ) from None


@functools.cache
def _cuda() -> list[Candidate]:
    try:
        _import_cuda()
        from onnxjit.devices.cuda import backend, gpus

        found = gpus.list_gpus()
    except Error as error:
        return [Candidate("cuda", "", problem=str(error))]
    return [
        Candidate(
            name := f"cuda:{index}",
            gpu.description,
            functools.partial(backend.Cuda, name, gpu),
            gpus.problem(gpu),
        )
        for index, gpu in enumerate(found)
    ]


def _absent_gpu(architecture: int) -> Backend:
    _import_cuda()
    from onnxjit.devices.cuda.absent import AbsentGpu

    return AbsentGpu(architecture)


_KINDS: dict[str, Callable[[], list[Candidate]]] = {"cpu": _cpu, "opencl": _opencl, "cuda": _cuda}


def survey(*kinds: str) -> list[Candidate]:
    return [candidate for kind in kinds or _KINDS for candidate in _KINDS[kind]()]


def available() -> list[str]:
    """The names of the devices that work."""
    return [candidate.name for candidate in survey() if not candidate.problem]


def get(name: str) -> Device:
    """`"cpu"`, `"opencl:N"` or `"cuda:N"`, where N is 0 if left out. `"cuda:sm_90"` is a GPU to
    compile for. A name always gives the same object."""
    pattern = rf"({'|'.join(_KINDS)})(?::((?<=cuda:)sm_)?([0-9]{{1,9}}))?"
    if not (parts := re.fullmatch(pattern, name) if isinstance(name, str) else None):
        raise InvalidArgument(
            f"{name!r} is no device. Names look like 'cpu', 'opencl:0' and 'cuda:0'."
        )
    kind, absent, index = parts[1], parts[2] or "", int(parts[3] or 0)
    if device := _opened.get(key := f"{kind}:{absent}{index}"):
        return device
    with _opening:
        if key not in _opened:
            backend = _absent_gpu(index) if absent else _open(name, _KINDS[kind](), index)
            _opened[key] = Device(backend)
        return _opened[key]


def _open(name: str, candidates: list[Candidate], index: int) -> Backend:
    if index >= len(candidates) and candidates[0].open:
        listed = ", ".join(f"{other.name} ({other.description})" for other in candidates)
        raise Unavailable(f"There is no device {name}, only {listed}.")
    candidate = candidates[min(index, len(candidates) - 1)]
    if candidate.problem or not candidate.open:
        raise Unavailable(f"Cannot use {name}: {candidate.problem}")
    return candidate.open()
