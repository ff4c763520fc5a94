"""macOS on Apple's processors."""

from __future__ import annotations

from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Native, Operand, Words, Writer
from onnxjit.export.library.systems.posix import Posix


class MacOs(Posix):
    MAP_ANONYMOUS, OPEN_FLAGS, CLOCK_MONOTONIC = 0x1000, 0x1000004, 6

    def size_and_time(self, f: Writer, file: Value) -> tuple[Value, Value]:
        f.c("fstat", file, found := f.local(32))
        return found[12], found[6] * 10**6 + found[7] // 1000

    def new_semaphore(self, f: Writer, room: Words) -> Value:
        return f.c("dispatch_semaphore_create", 0)

    def free_semaphore(self, f: Writer, semaphore: Value) -> None:
        f.c("dispatch_release", semaphore)

    def semaphore_functions(self, f: Writer) -> tuple[Operand, Operand]:
        return _wait, f.imported("dispatch_semaphore_signal")

    def cores(self, f: Writer) -> Value:
        """The efficiency cores are left out."""
        fast = _setting(f, "hw.perflevel0.physicalcpu")
        return (fast > 0).select(fast, _setting(f, "hw.physicalcpu"))

    def has_arm_feature(self, f: Writer, name: str) -> Value:
        """Every such processor has the first two, which macOS 11 does not say."""
        if name in ("neon", "dotprod"):
            return f.const(1).ne(0)
        return _setting(f, f"hw.optional.arm.FEAT_{name.upper()}").ne(0)


@Native
def _wait(f: Writer, semaphore: Value) -> None:
    f.c("dispatch_semaphore_wait", semaphore, -1)


def _setting(f: Writer, name: str) -> Value:
    (words := f.local(2))[1] = 8
    f.c("sysctlbyname", name, words, words + 1, 0, 0)
    return words[0]
