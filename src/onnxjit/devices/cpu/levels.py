"""The systems and levels of processor that code can be compiled for ahead of time."""

from __future__ import annotations

import platform
import re
import sys

from onnxjit.errors import InvalidArgument
from onnxjit.frozen import frozen

X86, ARM = "x86_64", "aarch64"

TRIPLES = {
    "linux-x86_64": "x86_64-unknown-linux-gnu",
    "linux-aarch64": "aarch64-unknown-linux-gnu",
    "windows-x86_64": "x86_64-pc-windows-msvc",
    "macos-aarch64": "arm64-apple-macosx11.0.0",
}

_OTHER_NAMES = {"amd64": X86, "x64": X86, "x86-64": X86, "arm64": ARM}
_OTHER_NAMES |= {"win32": "windows", "darwin": "macos"}

_LINUX_FLAGS = {"sse3": "pni", "sse4.1": "sse4_1", "sse4.2": "sse4_2", "lzcnt": "abm"}
_LINUX_FLAGS |= {"bmi": "bmi1", "avx512vnni": "avx512_vnni", "neon": "asimd", "dotprod": "asimddp"}


@frozen()
class Level:
    """Instruction sets by LLVM's names, and the processor whose habits the code is tuned to."""

    name: str
    machine: str
    features: tuple[str, ...]
    tuning: str

    @property
    def is_for_amd(self) -> bool:
        return self.tuning.startswith("znver")

    @property
    def abilities(self) -> set[str]:
        """What a processor must have under Linux, as `identity.abilities` names it."""
        return {f"linux {self.machine}", *(_LINUX_FLAGS.get(x, x) for x in self.features)}


_SSE4 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_AVX2 = (*_SSE4, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt")
_AVX512 = (*_AVX2, *(f"avx512{x}" for x in ("f", "cd", "bw", "dq", "vl", "vnni")))

LEVELS = {
    level.name: level
    for level in (
        Level("zen5", X86, _AVX512, "znver5"),
        Level("zen4", X86, _AVX512, "znver4"),
        Level("avx512", X86, _AVX512, "icelake-server"),
        Level("zen3", X86, _AVX2, "znver3"),
        Level("avx2", X86, _AVX2, "skylake"),
        Level("sse4", X86, _SSE4, "nehalem"),
        Level("i8mm", ARM, ("neon", "dotprod", "i8mm", "bf16"), "generic"),
        Level("dotprod", ARM, ("neon", "dotprod"), "generic"),
        Level("neon", ARM, ("neon",), "generic"),
    )
}
"""In the order in which a processor tries them."""


@frozen()
class Platform:
    system: str
    machine: str
    levels: tuple[Level, ...]

    def __str__(self) -> str:
        return f"{self.system}-{self.machine}:{','.join(level.name for level in self.levels)}"

    @property
    def triple(self) -> str:
        return TRIPLES[f"{self.system}-{self.machine}"]

    def is_only_for_amd(self, level: Level) -> bool:
        """Other makers' processors pass over a level for Zen if they can take its plain form."""
        plain = (x for x in self.levels if x.features == level.features and not x.is_for_amd)
        return level.is_for_amd and any(plain)


def _respelled(text: str) -> str:
    return re.sub("|".join(_OTHER_NAMES), lambda found: _OTHER_NAMES[found[0]], text.lower())


def platform_named(text: str, own_processor: str) -> Platform:
    """Reads `SYSTEM:LEVEL,LEVEL`, of which either half may be left out.

    The usual levels are tuned to `own_processor`, LLVM's name for this one, where one has its name.
    """
    words = [x for x in re.split(r"[\s:,]+", _respelled(text).replace("avx-512", "avx512")) if x]
    own = _respelled(f"{sys.platform}-{platform.machine()}")
    name = words.pop(0) if words and words[0] not in LEVELS else own
    if name not in TRIPLES:
        raise InvalidArgument(
            f"There is no target {name!r}. The systems are {', '.join(TRIPLES)}, and levels follow "
            "a colon, as in linux-x86_64:avx512,avx2."
        )
    system, machine = name.split("-")
    offered = {x.name: x for x in LEVELS.values() if x.machine == machine}
    if unknown := [word for word in words if word not in offered]:
        raise InvalidArgument(f"{name} has no level {unknown[0]!r}, only {', '.join(offered)}.")
    if not words and machine == X86:
        tuned = {x.features: x.name for x in offered.values() if x.tuning == own_processor}
        words = [tuned.get(_AVX512, "avx512"), tuned.get(_AVX2, "avx2")]
    words = words or (["dotprod"] if system == "macos" else ["dotprod", "neon"])
    return Platform(system, machine, tuple(x for x in offered.values() if x.name in words))
