"""Loads the interpreter with its table of services, and starts the process's worker threads.

One pool serves all sessions. Its workers run generated code and never take the GIL. A forked child
starts its own.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit import stopping
from onnxjit.devices.cpu import abi
from onnxjit.devices.cpu.linker import link
from onnxjit.devices.cpu.memory import address_of, allocate
from onnxjit.system import host
from onnxjit.system.base import function_address

_WORD = ctypes.c_void_p

SECONDS_PER_YIELD = 250e-6
"""On a busy machine a yield gives away a whole time slice, so no ordinary wait should reach one."""

TRIAL_SPINS = 4000


def _python(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's C API, whose threads and locks are the same on every system."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


word = _WORD.from_param
"""Converts an argument of a native function once, where declaring its type would for each call."""


def pointer_to(value: object) -> int:
    """The object as the C API takes it. The caller keeps it alive."""
    return _WORD.from_buffer(ctypes.py_object(value)).value or 0


class Pool:
    def __init__(self, code: Sequence[bytes]) -> None:
        services = [f"onnxjit_python_{name}" for name in abi.Python.SERVICES]
        own = "onnxjit_worker", "onnxjit_spin", "onnxjit_interpret"
        self._image = link(code, [own, ["onnxjit_python_enter", *services]])
        functions = self._image.addresses[0] | self._image.addresses[1]
        self._worker = functions["onnxjit_worker"]
        self.enter = ctypes.PYFUNCTYPE(ctypes.c_int64)(functions["onnxjit_python_enter"])
        """Takes a job and the first instruction, which `word` has made, and gives an `abi.Exit`."""
        others = {"ndarray": np.ndarray, "empty": np.empty, "watched": stopping.watched.get}
        self._objects = [others.get(name, name) for name in abi.Python.OBJECTS]
        table = [functions[name] for name in (*services, "onnxjit_interpret")]
        table += (function_address(ctypes.pythonapi[name]) for name in abi.Python.FUNCTIONS)
        self.services = np.array([*table, *map(pointer_to, self._objects)], np.uintp)
        self._words = words = allocate(8 * abi.LINE * abi.MOST_THREADS).view(np.int64)
        self.address = address_of(words)
        words[abi.Pool.YIELD] = host.yield_function()
        words[abi.Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        words[abi.Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        # A pause takes from 3 to 140 cycles, depending on the processor.
        words[abi.Pool.SPINS_PER_YIELD] = TRIAL_SPINS
        spin = ctypes.CFUNCTYPE(None, _WORD)(functions["onnxjit_spin"])
        seconds = 1.0
        for _ in range(3):
            start = time.perf_counter()
            spin(self.address)
            seconds = min(seconds, time.perf_counter() - start)
        words[abi.Pool.SPINS_PER_YIELD] = TRIAL_SPINS * SECONDS_PER_YIELD / max(seconds, 1e-6)
        # Workers outlive the interpreter's shutdown, so their code and mailboxes must too.
        _python("Py_IncRef", None, ctypes.py_object)(self)

    def grow(self, threads: int) -> None:
        """Starts workers to help a caller on so many threads. If the system refuses one, runs use
        those that there are."""
        words = self._words
        with _lock:
            for number in range(words[abi.Pool.WORKERS] + 1, threads):
                mailbox = words[number * abi.LINE :]
                lock = _python("PyThread_allocate_lock", _WORD)()
                _python("PyThread_acquire_lock", ctypes.c_int, _WORD, ctypes.c_int)(lock, 1)
                mailbox[abi.Mailbox.LOCK], mailbox[abi.Mailbox.POOL] = lock, self.address
                start = _python("PyThread_start_new_thread", ctypes.c_long, _WORD, _WORD)
                if (thread := start(self._worker, address_of(mailbox))) == -1:
                    return
                words[abi.Pool.WORKERS] = number
                host.place_thread(thread, number)
            words[abi.Pool.WANTED] = words[abi.Pool.WORKERS] + 1

    def forget_workers(self) -> None:
        self._words[[abi.Pool.WORKERS, abi.Pool.WANTED]] = self._words[abi.LINE :] = 0


_pool: Pool | None = None
_lock = threading.Lock()


def pool_for(code: Sequence[bytes]) -> Pool:
    """The process's pool. The first code that is given serves all plans."""
    global _pool
    with _lock:
        _pool = _pool or Pool(code)
    return _pool


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _pool:
        _pool.forget_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
