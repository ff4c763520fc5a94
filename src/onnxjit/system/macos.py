"""macOS, on Apple's processors and on Intel's."""

from __future__ import annotations

import ctypes
import mmap
import sys

from onnxjit.system.base import Pages, Processor, known_by_design, start_of
from onnxjit.system.posix import Posix

_MAP_JIT = 0x800

_ARM_FEATURES = {
    "neon": "hw.optional.neon",
    "lse": "hw.optional.arm.FEAT_LSE",
    "fullfp16": "hw.optional.arm.FEAT_FP16",
    "dotprod": "hw.optional.arm.FEAT_DotProd",
    "i8mm": "hw.optional.arm.FEAT_I8MM",
    "bf16": "hw.optional.arm.FEAT_BF16",
}


class MacOS(Posix):
    def map_code(self, code: bytes) -> Pages:
        """A hardened program may be allowed to run only memory that was mapped for a JIT."""
        try:
            return super().map_code(code)
        except PermissionError:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_JIT
            protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            pages = mmap.mmap(-1, len(code), flags, protection)
        # Each thread sees such memory as either writable or executable.
        self.libc.pthread_jit_write_protect_np(0)
        try:
            pages.write(code)
        finally:
            self.libc.pthread_jit_write_protect_np(1)
        self.flush_instructions(start := start_of(pages), len(code))
        return Pages(start, pages)

    def flush_instructions(self, start: int, size: int) -> None:
        self.libc.sys_icache_invalidate(ctypes.c_void_p(start), ctypes.c_size_t(size))

    def cores(self) -> int:
        """Level 0 has the fastest cores. A later level counts if it is named as a fast one, as on
        the M5 Pro. Macs before macOS 12 have no levels."""
        levels = [f"hw.perflevel{n}" for n in range(max(self._number("hw.nperflevels"), 1))]
        fast = levels[:1] + [x for x in levels[1:] if self._text(f"{x}.name") == "Performance"]
        count = sum(self._number(f"{level}.physicalcpu") for level in fast)
        return count or self._number("hw.physicalcpu") or super().cores()

    def processor(self) -> Processor:
        name = self._text("machdep.cpu.brand_string")
        return known_by_design(name, f"{name} {self._number('hw.cpufamily'):x}")

    def arm_features(self) -> dict[str, bool]:
        return {x: bool(self._number(n)) for x, n in _ARM_FEATURES.items() if self.sysctl(n)}

    def boot(self) -> str:
        return self._text("kern.bootsessionuuid")

    def sysctl(self, name: str) -> bytes:
        """The value of that name, which is empty if the system does not know it."""
        value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
        nothing = None, ctypes.c_size_t(0)
        failed = self.libc.sysctlbyname(name.encode(), value, ctypes.byref(size), *nothing)
        return b"" if failed else value.raw[: size.value]

    def _number(self, name: str) -> int:
        return int.from_bytes(self.sysctl(name), sys.byteorder)

    def _text(self, name: str) -> str:
        return self.sysctl(name).rstrip(b"\0").decode(errors="replace")
