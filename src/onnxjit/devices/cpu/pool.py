"""Starts the process's worker threads. They run generated code and never take the GIL."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from typing import Any

import numpy as np

from onnxjit.devices.cpu import abi
from onnxjit.devices.cpu.linker import link
from onnxjit.devices.cpu.memory import address_of, allocate
from onnxjit.system import host
from onnxjit.system.base import function_address

_WORD = ctypes.c_void_p

_SECONDS_PER_YIELD = 250e-6
"""On a busy machine a yield gives away a whole time slice, so no ordinary wait should reach one."""


def _python(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's C API, whose threads and locks are the same on every system."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class Pool:
    def __init__(self, code: bytes) -> None:
        names = ("onnxjit_replay", "onnxjit_worker", "onnxjit_spin", "onnxjit_interpret")
        self._image = link([code], [names])
        (functions,) = self._image.addresses
        self._worker = functions["onnxjit_worker"]
        self.replay = ctypes.CFUNCTYPE(None, _WORD, _WORD)(functions["onnxjit_replay"])
        self.interpret = ctypes.CFUNCTYPE(None, _WORD)(functions["onnxjit_interpret"])
        self._words = words = allocate(8 * abi.LINE * abi.MOST_THREADS).view(np.int64)
        self.address = address_of(words)
        self.workers = 0
        words[abi.Pool.YIELD] = host.yield_function()
        words[abi.Pool.ACQUIRE] = function_address(ctypes.pythonapi.PyThread_acquire_lock)
        words[abi.Pool.RELEASE] = function_address(ctypes.pythonapi.PyThread_release_lock)
        # A pause takes from 3 to 140 cycles, depending on the processor.
        words[abi.Pool.SPINS_PER_YIELD] = trial = 4000
        spin = ctypes.CFUNCTYPE(None, _WORD)(functions["onnxjit_spin"])
        seconds = 1.0
        for _ in range(3):
            start = time.perf_counter()
            spin(self.address)
            seconds = min(seconds, time.perf_counter() - start)
        words[abi.Pool.SPINS_PER_YIELD] = trial * _SECONDS_PER_YIELD / max(seconds, 1e-6)
        # Workers outlive the interpreter's shutdown, so their code and mailboxes must too.
        _python("Py_IncRef", None, ctypes.py_object)(self)

    def grow(self, workers: int) -> None:
        """Starts more workers. If the system refuses a thread, runs use those that there are."""
        while self.workers < workers:
            mailbox = self._words[(self.workers + 1) * abi.LINE :]
            lock = _python("PyThread_allocate_lock", _WORD)()
            _python("PyThread_acquire_lock", ctypes.c_int, _WORD, ctypes.c_int)(lock, 1)
            mailbox[abi.Mailbox.LOCK], mailbox[abi.Mailbox.POOL] = lock, self.address
            start = _python("PyThread_start_new_thread", ctypes.c_long, _WORD, _WORD)
            if (thread := start(self._worker, address_of(mailbox))) == -1:
                return
            self.workers += 1
            host.place_thread(thread, self.workers)
            self._words[abi.Pool.WORKERS] = self.workers


_pool: Pool | None = None
_lock = threading.Lock()


def pool_for(code: bytes, threads: int) -> Pool:
    """The process's pool, with workers enough to help a caller on so many threads."""
    global _pool
    if _pool is None or _pool.workers < threads - 1:
        with _lock:
            _pool = _pool or Pool(code)
            _pool.grow(threads - 1)
    return _pool


def _forget_workers() -> None:
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
