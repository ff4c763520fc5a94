"""Windows 10 and later. Its own functions have capitals, and all others are its C library's."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I32, I64, U32
from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Ints, Native, Operand, Words, Writer
from onnxjit.export.library.systems.base import PATH_BYTES, System

_UTF8, _FOREVER = 65001, -1
_RESERVE_AND_COMMIT, _RELEASE, _READ_ONLY, _READ_WRITE, _MAP_READ = 0x3000, 0x8000, 2, 4, 4
_GENERIC_READ, _SHARE_READ_AND_DELETE, _OPEN_EXISTING = 1 << 31, 5, 3
_BY_ADDRESS_UNCOUNTED = 6
_MICROSECONDS_BEFORE_1970 = 11_644_473_600 * 10**6
_CORE_RECORDS = 1024


class Windows(System):
    SEPARATORS = "/\\"

    def map_pages(self, f: Writer, size: Value) -> Value:
        return f.c("VirtualAlloc", 0, size, _RESERVE_AND_COMMIT, _READ_WRITE)

    def unmap_pages(self, f: Writer, start: Value, size: Value) -> None:
        f.c("VirtualFree", start, 0, _RELEASE)

    def copy_path(self, f: Writer, given: Operand, target: Chars) -> None:
        f.c("WideCharToMultiByte", _UTF8, 0, given, -1, target, PATH_BYTES - 1, 0, 0)

    def own_path(self, f: Writer, inside: Value, target: Chars) -> None:
        f.c("GetModuleHandleExW", _BY_ADDRESS_UNCOUNTED, inside, module := f.local(1))
        with f.when((wide := f.c("calloc", PATH_BYTES, 2)).ne(0)):
            f.c("GetModuleFileNameW", module[0], wide, PATH_BYTES - 1)
            self.copy_path(f, wide, target)
            f.c("free", wide)

    def open(self, f: Writer, path: Chars) -> Value:
        return _open(f, path)

    def size_and_time(self, f: Writer, file: Value) -> tuple[Value, Value]:
        f.c("GetFileSizeEx", file, found := f.local(2))
        f.c("GetFileTime", file, 0, 0, found + 1)
        return found[0], found[1] // 10 - _MICROSECONDS_BEFORE_1970

    def read(self, f: Writer, file: Value, target: Value, size: Value, offset: Value) -> Value:
        (overlapped := f.local(4))[2] = offset
        f.c("ReadFile", file, target, size, count := f.local(1), overlapped)
        return count[0]

    def close(self, f: Writer, file: Value) -> None:
        f.c("CloseHandle", file)

    def map_file(self, f: Writer, file: Value, size: Value) -> Value:
        start = f.var(0)
        with f.when((mapping := f.c("CreateFileMappingW", file, 0, _READ_ONLY, 0, 0, 0)).ne(0)):
            start.set(f.c("MapViewOfFile", mapping, _MAP_READ, 0, 0, size))
            self.close(f, mapping)
        return start.get()

    def unmap_file(self, f: Writer, start: Value, size: Value) -> None:
        f.c("UnmapViewOfFile", start)

    def start_thread(self, f: Writer, function: Value, argument: Value) -> Value:
        return f.c("CreateThread", 0, 0, function, argument, 0, 0)

    def join_thread(self, f: Writer, thread: Value) -> None:
        _wait(f, thread)
        self.close(f, thread)

    def new_semaphore(self, f: Writer, room: Words) -> Value:
        return f.c("CreateSemaphoreW", 0, 0, 1, 0)

    def free_semaphore(self, f: Writer, semaphore: Value) -> None:
        self.close(f, semaphore)

    def semaphore_functions(self, f: Writer) -> tuple[Operand, Operand]:
        return _wait, _signal

    def yield_function(self, f: Writer) -> Value:
        return f.imported("SwitchToThread")

    def process(self, f: Writer) -> Value:
        return f.c("GetCurrentProcessId", result=U32)

    def nanoseconds(self, f: Writer) -> Value:
        f.c("QueryPerformanceCounter", now := f.local(2))
        f.c("QueryPerformanceFrequency", now + 1)
        return now[0] // now[1] * 10**9 + now[0] % now[1] * 10**9 // now[1]

    def cores(self, f: Writer) -> Value:
        """Those of the process's own processor group and affinity. A record has four words."""
        records, words, count = Words(f.c("calloc", _CORE_RECORDS, 32)), f.local(4), f.var(0)
        words[0] = 32 * _CORE_RECORDS * records.exists.to(I64)
        f.c("GetProcessAffinityMask", f.c("GetCurrentProcess"), words + 1, words + 2)
        allowed = words[1].eq(0).select(-1, words[1])
        with f.when(f.c("GetLogicalProcessorInformation", records, words, result=I32).ne(0)):
            for at in f.range(0, words[0] // 8, 4):
                is_core = Ints((records + at + 1).at)[0].eq(0)
                count.set(count.get() + (is_core & (records[at] & allowed).ne(0)).to(I64))
        f.c("free", records)
        return count.get()


@Native
def _open(f: Writer, path: Chars) -> Value:
    f.give(-1, (wide := f.c("calloc", PATH_BYTES, 2)).eq(0))
    f.c("MultiByteToWideChar", _UTF8, 0, path, -1, wide, PATH_BYTES - 1)
    file = f.c("CreateFileW", wide, _GENERIC_READ, _SHARE_READ_AND_DELETE, 0, _OPEN_EXISTING, 0, 0)
    f.c("free", wide)
    return file


@Native
def _wait(f: Writer, handle: Value) -> None:
    f.c("WaitForSingleObject", handle, _FOREVER)


@Native
def _signal(f: Writer, semaphore: Value) -> None:
    f.c("ReleaseSemaphore", semaphore, 1, 0)
