"""Keeps mapped files as they were, with Linux's leases.

Whoever opens a leased file for writing, or truncates it, is held up while the kernel signals a
thread here. That thread gives the mapping a private copy of its pages, and then lets go of the
file. Until then the pages are shared with other processes, and cost nothing to load.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import signal
import struct
import threading
import weakref

from onnxjit.system import descriptors
from onnxjit.system.mapping import FileMapping

_SIGNAL = signal.SIGURG
"""It is ignored by default, so it ends no process if the watching thread is gone."""

_F_SETOWN_EX, _F_OWNER_TID = 15, 0

_lock = threading.Lock()
_leased: weakref.WeakValueDictionary[tuple[int, ...], _Leased] = weakref.WeakValueDictionary()
_watcher = 0
"""The kernel's number for the thread that is signalled."""


class _Leased(FileMapping):
    """A mapping with a descriptor that has a lease. The lease lasts until both are gone."""

    def __init__(self, libc: ctypes.CDLL, descriptor: int, size: int, is_brief: bool) -> None:
        self._descriptor = os.dup(descriptor)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False
        descriptors.holders.add(self)
        _lease(self._descriptor)
        super().__init__(libc, self._descriptor, size, is_brief)

    def is_wanted_by_a_writer(self) -> bool:
        return fcntl.fcntl(self._descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK

    def detach(self) -> None:
        super().detach()
        self._close()
        descriptors.holders.discard(self)

    def lease_again(self) -> None:
        """A forked child needs its own lease, since the one it inherits signals the parent."""
        own = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_NONBLOCK)
        try:
            _lease(own)
            self.move_to(own)
            os.dup2(own, self._descriptor, inheritable=False)
        finally:
            os.close(own)


def map_leased(
    libc: ctypes.CDLL, descriptor: int, size: int, is_brief: bool = False
) -> memoryview | None:
    """The file's first bytes, or None without a lease. Only the file's owner and root get one,
    only while nobody has the file open for writing, and not on every file system."""
    status = os.fstat(descriptor)
    with _lock:
        mapping = _leased.get(key := (status.st_dev, status.st_ino, size))
        if mapping is None and descriptors.has_spare():
            try:
                mapping = _leased[key] = _Leased(libc, descriptor, size, is_brief)
            except OSError:
                return None
        return mapping.view() if mapping else None


def drop_brief_pages() -> None:
    """A finalizer may call this in a thread that has the lock, so it does not wait."""
    if _lock.acquire(blocking=False):
        try:
            for mapping in list(_leased.values()):
                if mapping.is_brief:
                    mapping.drop_pages()
        finally:
            _lock.release()


def _lease(descriptor: int) -> None:
    global _watcher
    _watcher = _watcher or _start_watcher()
    fcntl.fcntl(descriptor, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher))
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def _start_watcher() -> int:
    caller, answered, found = threading.get_native_id(), threading.Event(), list[int]()

    def watch() -> None:
        # Under gevent this is a coroutine of the caller's thread, which it would block for good.
        if (own := threading.get_native_id()) != caller:
            signal.pthread_sigmask(signal.SIG_BLOCK, [_SIGNAL])
            found.append(own)
        answered.set()
        while found and signal.sigwait([_SIGNAL]):
            _let_writers_in()

    try:
        threading.Thread(target=watch, name="onnxjit leases", daemon=True).start()
    except RuntimeError as error:
        raise OSError("no thread can be started") from error
    answered.wait()
    if not found:
        raise OSError("threads are coroutines here")
    return found[0]


def _let_writers_in() -> None:
    with _lock:
        for key, mapping in list(_leased.items()):
            if mapping.is_wanted_by_a_writer():
                with contextlib.suppress(OSError):  # the other files must still be watched
                    _leased.pop(key).detach()


def _after_fork() -> None:
    global _watcher
    _watcher = 0
    try:
        for key, mapping in list(_leased.items()):
            try:
                mapping.lease_again()
            except OSError:
                _leased.pop(key).detach()
    finally:
        _lock.release()


# This is registered before the locks under which files are mapped, and so is taken after them.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork)
