"""What Linux, macOS and other POSIX systems share."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import stat
import sys
from pathlib import Path
from typing import BinaryIO

from onnxjit.system.base import (
    Pages,
    Processor,
    System,
    Writers,
    function_address,
    known_by_design,
    start_of,
)
from onnxjit.system.mapping import FileMapping, last_error


class Posix(System):
    LET_READ, STOP_WRITING = "chmod -R a+rX", "chmod -R go-w"

    @functools.cached_property
    def libc(self) -> ctypes.CDLL:
        return ctypes.CDLL(None, use_errno=True)

    def map_code(self, code: bytes) -> Pages:
        (pages := self.map_pages(len(code))).write(code)
        span = ctypes.c_void_p(start := start_of(pages)), ctypes.c_size_t(len(code))
        if self.libc.mprotect(*span, mmap.PROT_READ | mmap.PROT_EXEC):
            raise last_error()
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

    def memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def cores(self) -> int:
        return os.cpu_count() or 1

    def processor(self) -> Processor:
        return known_by_design(platform.processor(), platform.processor())

    def yield_function(self) -> int:
        return function_address(self.libc.sched_yield)

    def c_library(self) -> ctypes.CDLL:
        return self.libc

    def open_to_read(self, path: Path) -> BinaryIO:
        def without_waiting(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NONBLOCK)

        return open(path, "rb", buffering=0, opener=without_waiting)

    def read_at(self, file: BinaryIO, offset: int, length: int) -> bytes:
        return os.pread(file.fileno(), min(length, 1 << 30), offset)

    def map_file(self, file: BinaryIO, size: int, trusts_root: bool = False) -> memoryview | None:
        if trusts_root and os.fstat(file.fileno()).st_uid == 0 != os.geteuid():
            return FileMapping(self.libc, file.fileno(), size).view()
        return None

    def try_lock(self, descriptor: int) -> bool:
        import fcntl  # which Windows lacks, where tests still import this module

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def writers_of(self, file: BinaryIO | Path) -> Writers:
        """The group's bits also bound what a POSIX access control list grants."""
        status = os.stat(file if isinstance(file, Path) else file.fileno())
        is_shared = bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
        return Writers(owner=status.st_uid not in (0, os.geteuid()), others=is_shared)

    def make_folder(self, path: Path, private: bool) -> None:
        path.mkdir(0o700 if private else 0o755)
