"""Runs a small model on a kind of GPU that onnxjit has not been tried on, before any of a user's.

Kernels pass through the driver's compiler, which may get them wrong. The verdict on each device and
driver is kept in the cache.
"""

from __future__ import annotations

import threading
import weakref

from onnxjit.devices.base import Backend
from onnxjit.devices.device import Device, backend_of
from onnxjit.devices.timeline import hold_across_fork
from onnxjit.errors import Error, Unavailable
from onnxjit.storage import digests
from onnxjit.storage.cache import Cache

_lock = threading.Lock()
_verdicts: weakref.WeakKeyDictionary[Backend, str] = weakref.WeakKeyDictionary()
"""The results that each device got wrong."""

hold_across_fork(_lock)


def require_right_answers(device: Device) -> None:
    if not (backend := backend_of(device)).caveat:
        return
    try:
        with _lock:
            if backend not in _verdicts:
                _verdicts[backend] = _verdict(device)
    except Error as error:
        raise Unavailable(f"{backend.name} cannot run its self-check. {error}") from error
    if wrong := _verdicts[backend]:
        raise Unavailable(
            f"{backend.name} ({backend.description}) fails its self-check, with wrong results for "
            f"{wrong}. Update its driver, and please report what `onnxjit devices --check` prints."
        )


def _verdict(device: Device) -> str:
    backend, cache = backend_of(device), Cache.current()
    name = f"checked-{digests.of_text(digests.of_code(), backend.description, backend.traits)}"
    if cache and (known := cache.read_note(name)) is not None:
        return known.decode()
    from onnxjit.execution.trial_model import wrong_results  # it needs the compiler

    verdict = ", ".join(wrong_results(device))
    if cache:
        cache.write_note(name, verdict.encode())
    return verdict
