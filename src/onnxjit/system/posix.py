"""What Linux, macOS and other POSIX systems share."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import stat
import sys
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from onnxjit.system.base import (
    Pages,
    Processor,
    System,
    function_address,
    known_by_design,
    start_of,
)


class Posix(System):
    @functools.cached_property
    def libc(self) -> ctypes.CDLL:
        return ctypes.CDLL(None, use_errno=True)

    def map_code(self, code: bytes) -> Pages:
        (pages := self.map_pages(len(code))).write(code)
        span = ctypes.c_void_p(start := start_of(pages)), ctypes.c_size_t(len(code))
        if self.libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise _last_error()
        self.flush_instructions(start, len(code))
        return Pages(start, pages)

    def flush_instructions(self, start: int, size: int) -> None:
        """Arm's instruction cache does not see what was written as data."""
        if platform.machine() in ("aarch64", "arm64"):
            clear = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]  # NumPy needs that library too
            clear(ctypes.c_void_p(start), ctypes.c_void_p(start + size))

    def map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def peak_memory(self) -> int:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit

    def cores(self) -> int:
        return os.cpu_count() or 1

    def processor(self) -> Processor:
        return known_by_design(platform.processor(), platform.processor())

    def yield_function(self) -> int:
        return function_address(self.libc.sched_yield)

    def open_to_read(self, path: Path) -> BinaryIO:
        def without_waiting(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NONBLOCK)

        return open(path, "rb", buffering=0, opener=without_waiting)

    def read_at(self, file: BinaryIO, offset: int, length: int) -> bytes:
        return os.pread(file.fileno(), min(length, 1 << 30), offset)

    def map_file(self, file: BinaryIO, size: int) -> memoryview:
        """It holds no descriptor, of which a process with many sessions runs out."""
        if sys.version_info >= (3, 13):
            pages = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)
            return memoryview(pages)
        return np.asarray(_Mapping(self.libc, file, size)).data

    def is_ours(self, file: BinaryIO | Path) -> bool:
        status = os.stat(file if isinstance(file, Path) else file.fileno())
        shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return status.st_uid in (0, os.geteuid()) and not shared


def _last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))


class _Mapping:
    """A mapping made through libc. Before Python 3.13, `mmap.mmap` always keeps a descriptor."""

    def __init__(self, libc: ctypes.CDLL, file: BinaryIO, size: int) -> None:
        length, offset = ctypes.c_size_t(size), ctypes.c_int64(0)
        libc.mmap.restype = ctypes.c_ssize_t
        address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
        if address == -1:
            raise _last_error()
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), length).atexit = False
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
