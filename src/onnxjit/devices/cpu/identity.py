"""What this processor is and can do, found without LLVM where the system says."""

from __future__ import annotations

import contextlib
import functools
import platform
import sys

_INSTRUCTIONS = (
    "3dnow abm adx aes amx apx avx bmi cx16 f16c fma gfni lahf movbe pclmul pni popcnt sha sse "
    "ssse tbm vaes vpclmul xop"
)
"""The prefixes of the x86 flags that a compiler may use.

Other flags differ between equal machines.
"""


@functools.cache
def _first_core() -> dict[str, str]:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            name, colon, text = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = text.strip()
    return fields


def name() -> str:
    return _first_core().get("model name") or platform.machine()


def design() -> str:
    """A description that tells apart processors which would get different code."""
    fields = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    return " ".join(filter(None, map(_first_core().get, fields)))


def system() -> str:
    """The operating system and the architecture."""
    return f"{sys.platform} {platform.machine()}"


@functools.cache
def abilities() -> frozenset[str]:
    """The processor's instruction sets. Code compiled here runs wherever all of them are."""
    core = _first_core()
    if "flags" in core:
        starts = tuple(_INSTRUCTIONS.split())
        found = [flag for flag in core["flags"].split() if flag.startswith(starts)]
    elif "Features" in core:
        found = core["Features"].split()
    else:
        import llvmlite.binding as llvm

        found = [llvm.get_host_cpu_name()]
        with contextlib.suppress(RuntimeError):
            found += [feature for feature, has in llvm.get_host_cpu_features().items() if has]
    return frozenset((system(), *found))
