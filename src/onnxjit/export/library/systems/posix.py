"""What Linux and macOS share."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Operand, Writer
from onnxjit.export.library.systems.base import PATH_BYTES, System

_READ, _READ_WRITE, _SHARED, _PRIVATE = 1, 3, 1, 2


class Posix(System):
    MAP_ANONYMOUS: int
    OPEN_FLAGS: int
    """`O_NONBLOCK` and `O_CLOEXEC`."""
    CLOCK_MONOTONIC: int

    def map_pages(self, f: Writer, size: Value) -> Value:
        return f.c("mmap", 0, size, _READ_WRITE, _PRIVATE | self.MAP_ANONYMOUS, -1, 0).max(0)

    def unmap_pages(self, f: Writer, start: Value, size: Value) -> None:
        f.c("munmap", start, size)

    def copy_path(self, f: Writer, given: Operand, target: Chars) -> None:
        f.c("strncpy", target, given, PATH_BYTES - 1)

    def own_path(self, f: Writer, inside: Value, target: Chars) -> None:
        with f.when(f.c("dladdr", inside, found := f.local(4), result=I32).ne(0)):
            f.c("realpath", found[0], target)

    def open(self, f: Writer, path: Chars) -> Value:
        return f.c("open", path, self.OPEN_FLAGS, result=I32)

    def read(self, f: Writer, file: Value, target: Value, size: Value, offset: Value) -> Value:
        return f.c("pread", file, target, size, offset)

    def close(self, f: Writer, file: Value) -> None:
        f.c("close", file)

    def map_file(self, f: Writer, file: Value, size: Value) -> Value:
        return f.c("mmap", 0, size, _READ, _SHARED, file, 0).max(0)

    def start_thread(self, f: Writer, function: Value, argument: Value) -> Value:
        error = f.c("pthread_create", thread := f.local(1), 0, function, argument, result=I32)
        return error.eq(0).select(thread[0], 0)

    def join_thread(self, f: Writer, thread: Value) -> None:
        f.c("pthread_join", thread, 0)

    def yield_function(self, f: Writer) -> Value:
        return f.imported("sched_yield")

    def process(self, f: Writer) -> Value:
        return f.c("getpid", result=I32)

    def nanoseconds(self, f: Writer) -> Value:
        f.c("clock_gettime", self.CLOCK_MONOTONIC, now := f.local(2))
        return now[0] * 10**9 + now[1]
