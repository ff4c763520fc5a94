"""Linux, which tells most of what is needed through files."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import re
import sys
from pathlib import Path
from typing import BinaryIO

from onnxjit.system.base import Processor
from onnxjit.system.cgroups import memory_limits, quotas, read_text
from onnxjit.system.posix import Posix

if sys.platform == "linux":  # tests read a made-up Linux's files on every system
    from onnxjit.system import leases

_INSTRUCTIONS = (
    "3dnow abm adx aes amx apx avx bmi cx16 f16c fma gfni lahf movbe pclmul pni popcnt sha sse "
    "ssse tbm vaes vpclmul xop"
)
"""The prefixes of the x86 flags that a compiler may use. Others differ between equal machines."""

_AT_HWCAP, _AT_HWCAP2 = 16, 26
ARM_FEATURES = {
    "neon": (_AT_HWCAP, 1),
    "lse": (_AT_HWCAP, 8),
    "fullfp16": (_AT_HWCAP, 10),
    "dotprod": (_AT_HWCAP, 20),
    "i8mm": (_AT_HWCAP2, 13),
    "bf16": (_AT_HWCAP2, 14),
}
"""The word and the bit in which the kernel tells a process of each."""

_SLOWEST_SHARE = 0.6
"""A core with less than this share of the greatest capacity is one for efficiency."""


class Linux(Posix):
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def trim_heap(self) -> None:
        """glibc keeps what lies below a live allocation."""
        if trim := getattr(self.libc, "malloc_trim", None):
            trim(0)
        leases.drop_brief_pages()

    def drop_code(self, library: str) -> None:
        for start, end in _clean_spans(library):
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            self.libc.madvise(*pages, mmap.MADV_DONTNEED)

    def peak_memory(self) -> int:
        """`ru_maxrss` would start at the size of the parent."""
        peak = read_text(self._root / "proc/self/status").partition("VmHWM:")[2].split()
        return int(peak[0]) * 1024 if peak else super().peak_memory()

    def memory(self) -> int:
        """It is also limited by the process's cgroup."""
        return min([super().memory(), *memory_limits(self._root)])

    def cores(self) -> int:
        """They are also limited by the quota of the process's cgroup."""
        folder, allowed = self._root / "sys/devices/system/cpu", os.sched_getaffinity(0)
        atoms = _listed(read_text(self._root / "sys/devices/cpu_atom/cpus"))  # as Intel has them
        allowed = allowed - atoms or allowed
        capacities = {n: int(read_text(folder / f"cpu{n}/cpu_capacity") or 0) for n in allowed}
        fast = (n for n, x in capacities.items() if x >= _SLOWEST_SHARE * max(capacities.values()))
        cores = {read_text(folder / f"cpu{n}/topology/thread_siblings_list") or n for n in fast}
        return min([len(cores), *map(math.ceil, quotas(self._root))])

    def processor(self) -> Processor:
        core: dict[str, str] = {}
        with contextlib.suppress(OSError), open(self._root / "proc/cpuinfo") as lines:
            for name, colon, text in (line.partition(":") for line in lines):
                if not colon:
                    break
                core[name.strip()] = text.strip()
        if "flags" in core:
            starts = tuple(_INSTRUCTIONS.split())
            found = [flag for flag in core["flags"].split() if flag.startswith(starts)]
        elif not (found := core.get("Features", "").split()):
            return super().processor()
        fields = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
        design = " ".join(filter(None, map(core.get, fields)))
        return Processor(core.get("model name") or platform.machine(), design, frozenset(found))

    def arm_features(self) -> dict[str, bool]:
        self.libc.getauxval.restype = ctypes.c_ulong
        words = {x: self.libc.getauxval(ctypes.c_ulong(x)) for x in (_AT_HWCAP, _AT_HWCAP2)}
        return {name: bool(words[x] >> bit & 1) for name, (x, bit) in ARM_FEATURES.items()}

    def map_file(self, file: BinaryIO, size: int, trusts_root: bool = False) -> memoryview | None:
        leased = leases.map_leased(self.libc, file.fileno(), size)
        return leased or super().map_file(file, size, trusts_root)

    def map_briefly(self, file: BinaryIO, size: int) -> memoryview | None:
        """The file is opened anew, since a lease lasts until all its descriptors are closed."""
        with (
            contextlib.suppress(OSError),
            self.open_to_read(Path(f"/proc/self/fd/{file.fileno()}")) as own,
        ):
            return leases.map_leased(self.libc, own.fileno(), size, is_brief=True)
        return None

    def boot(self) -> str:
        return read_text(self._root / "proc/sys/kernel/random/boot_id")


@functools.cache
def _clean_spans(library: str) -> list[tuple[int, int]]:
    """A library's read-only parts that are as its file has them, unlike a relocated table. They
    come back from the system's cache. It must be one that is never unloaded."""
    spans = []
    for part in read_text(Path("/proc/self/smaps")).split("VmFlags:"):
        found = f"/{library}.so\n" in part and re.search(r"(\w+)-(\w+) r-[x-]p ", part)
        if found and re.findall(r"\n(?:Anonymous|Swap): +(\d+)", part) == ["0", "0"]:
            spans.append((int(found[1], 16), int(found[2], 16)))
    return spans


def _listed(ranges: str) -> set[int]:
    """The numbers of a list such as `0-3,8`."""
    ends = (part.split("-") for part in ranges.split(",") if part)
    return {n for pair in ends for n in range(int(pair[0]), int(pair[-1]) + 1)}
