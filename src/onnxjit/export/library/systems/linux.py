"""Linux, with glibc 2.28 or later."""

from __future__ import annotations

from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Ints, Native, Operand, Words, Writer
from onnxjit.export.library.systems.numerals import write_number
from onnxjit.export.library.systems.posix import Posix
from onnxjit.system.linux import ARM_FEATURES

_MADV_HUGEPAGE, _AT_EMPTY_PATH, _STATX_SIZE_AND_TIME = 14, 0x1000, 0x240
_MOST_PROCESSORS = 1024
_PROCESSOR = "/sys/devices/system/cpu/cpu", "/topology/thread_siblings_list"


class Linux(Posix):
    MAP_ANONYMOUS, OPEN_FLAGS, CLOCK_MONOTONIC = 0x20, 0x80800, 1

    def prefer_huge_pages(self, f: Writer, start: Value, size: Value) -> None:
        f.c("madvise", start, size, _MADV_HUGEPAGE)

    def size_and_time(self, f: Writer, file: Value) -> tuple[Value, Value]:
        """Unlike `stat`, `statx` has one layout everywhere."""
        f.c("statx", file, "", _AT_EMPTY_PATH, _STATX_SIZE_AND_TIME, found := f.local(32))
        return found[5], found[14] * 10**6 + Ints(found.at)[30] // 1000

    def new_semaphore(self, f: Writer, room: Words) -> Value:
        f.c("sem_init", room, 0, 0)
        return room.at

    def free_semaphore(self, f: Writer, semaphore: Value) -> None:
        f.c("sem_destroy", semaphore)

    def semaphore_functions(self, f: Writer) -> tuple[Operand, Operand]:
        return f.imported("sem_wait"), f.imported("sem_post")

    def cores(self, f: Writer) -> Value:
        """A core counts as the first of its threads. The quota is that of the topmost cgroup in
        sight, which in a container is its own."""
        allowed, firsts = (f.local(_MOST_PROCESSORS // 64) for _ in range(2))
        f.c("sched_getaffinity", 0, _MOST_PROCESSORS // 8, allowed)
        path, numbers, count = Chars(f.local(16).at), f.local(2), f.var(0)
        for processor in f.range(0, _MOST_PROCESSORS):
            with f.when((allowed[processor >> 6] >> (processor & 63) & 1).ne(0)):
                f.c("strcpy", path, _PROCESSOR[0])
                f.c("strcat", write_number(f, path + len(_PROCESSOR[0]), processor), _PROCESSOR[1])
                numbers[0] = processor
                _read_numbers(f, path, numbers)
                first = numbers[0] & _MOST_PROCESSORS - 1
                count.set(count.get() + (~firsts[first >> 6] >> (first & 63) & 1))
                firsts[first >> 6] |= f.const(1) << (first & 63)
        numbers[0] = 0
        _read_numbers(f, "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota := f.local(2))
        _read_numbers(f, "/sys/fs/cgroup/cpu/cpu.cfs_period_us", numbers)
        quota[1] = numbers[0]
        _read_numbers(f, "/sys/fs/cgroup/cpu.max", quota)
        limit = (quota[0] + quota[1] - 1) / quota[1].max(1)
        return ((quota[0] > 0) & (quota[1] > 0)).select(count.get().min(limit), count.get())

    def has_arm_feature(self, f: Writer, name: str) -> Value:
        word, bit = ARM_FEATURES[name]
        return (f.c("getauxval", word) >> bit & 1).ne(0)


@Native
def _read_numbers(f: Writer, path: Chars, numbers: Words) -> None:
    """Gives the first two numbers of a file, if it can be read. A word counts as 0."""
    system, text = Linux(), f.local(8)
    with f.when((file := system.open(f, path)) >= 0):
        system.read(f, file, text.at, f.const(63), f.const(0))
        system.close(f, file)
        numbers[0] = f.c("strtol", text, rest := f.local(1), 10)
        numbers[1] = f.c("strtol", rest[0], 0, 10)
