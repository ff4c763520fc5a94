"""Describes the processor that code is generated for."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import llvmlite.binding as llvm

from onnxjit.compiler.dtypes import BF16, I8, I16, U8
from onnxjit.devices.cpu.levels import Level
from onnxjit.frozen import frozen
from onnxjit.plan.records import DType
from onnxjit.system import host

_PREREQUISITES = {
    "sse4.1": "ssse3",
    "sse4.2": "sse4.1",
    "avx": "sse4.2",
    "avx2": "avx",
    "fma": "avx",
    "f16c": "avx",
    "avxvnni": "avx2",
    "avx512f": "avx2 fma f16c",
    "avx512bw": "avx512f",
    "avx512vnni": "avx512f",
    "avx512bf16": "avx512bw",
    "dotprod": "neon",
    "i8mm": "neon",
    "bf16": "neon",
}
"""Those of the features that kernels ask about, each after its own. LLVM knows the others'."""

_SCALABLE = ("sve", "sve2", "sme")
"""Kernels have vectors of a fixed width. These would gain them little, and are often misreported:
a virtual machine on Apple's M4 lists SVE2, which that processor has only while streaming."""


@frozen()
class Target:
    """A processor that code is generated for."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    matrix_unit: str = ""
    """It is "amx" if kernels may use that, and "emulated" if plain vectors stand in for it."""
    flushes: bool = False
    """Whether the user has asked for kernels that treat subnormal numbers as 0."""
    only_tunes: bool = False
    """Whether `cpu` brings no instructions, so that code runs wherever `features` are."""

    def lanes(self, dtype: DType) -> int:
        """The elements in a vector register.

        Narrow types count as 32 bits, which they compute in.
        """
        return self.vector_bytes // max(dtype.itemsize, 4)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def elf_triple(self) -> str:
        """The triple that objects are made for. What the system's own conventions add to it is in
        `elf_features` and in each function's attributes."""
        return f"{'aarch64' if self.is_arm else self.triple.partition('-')[0]}-unknown-linux-gnu"

    @property
    def least_cpu(self) -> str:
        """The processor whose instructions LLVM may use, besides `features`."""
        return self.cpu if not self.only_tunes else "x86-64" if self.is_x86 else "generic"

    @property
    def elf_features(self) -> str:
        """Apple and Windows keep Arm's register x18 for themselves."""
        reserves = self.is_arm and (self.is_windows or "apple" in self.triple)
        return ",".join(filter(None, (self.features, "+reserve-x18" * reserves)))

    @property
    def quantized(self) -> DType:
        """The integer type that the processor multiplies by int8 weights fastest, with exact
        sums."""
        if self.has("avx512vnni") or self.has("avxvnni") or self.matrix_unit:
            return U8
        return I8 if self.has("dotprod") else I16

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether a vector instruction adds up products of bfloat16 numbers."""
        return self.has("avx512bf16" if self.is_x86 else "bf16")

    @property
    def gathers_slowly(self) -> bool:
        """Whether loading each lane beats the gather instruction, which AMD runs in microcode."""
        return self.cpu.startswith("znver")

    @property
    def fmas_per_cycle(self) -> int:
        """Zen 4 takes a vector of 512 bits through its two units in halves."""
        return 1 if self.cpu == "znver4" and self.vector_bytes == 64 else 2

    @property
    def adds_beside_fma(self) -> bool:
        """Whether additions have pipes of their own, as on AMD's cores from Zen 3 on."""
        return self.cpu.startswith("znver") and self.cpu not in ("znver1", "znver2")

    def multiplies_matrices(self, left: DType) -> bool:
        """Whether a vector instruction takes two rows of that type by two columns, as Arm's do."""
        return self.is_arm and (
            self.has("i8mm") if left == I8 else left == BF16 and self.has("bf16")
        )

    @property
    def builtins(self) -> frozenset[str]:
        """The instructions that other processors have to spell out."""
        halves = self.has("f16c") or self.is_arm
        offered = {"widen_half": halves, "round_half": halves, "scale": self.has("avx512f")}
        offered["permute"] = self.has("avx512f")
        offered["round_bfloat16"] = self.has("avx512bf16")
        return frozenset(name for name, is_there in offered.items() if is_there)

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target with the widest vectors that `features` allow."""
    plain = Target(triple, cpu, features, vector_bytes=16, registers=16)
    if plain.has("avx512f"):
        return replace(plain, vector_bytes=64, registers=32)
    if plain.has("avx"):
        return replace(plain, vector_bytes=32)
    return replace(plain, registers=32) if plain.is_arm else plain


def target_of(triple: str, level: Level) -> Target:
    features = ",".join(f"+{feature}" for feature in level.features)
    return replace(describe(triple, level.tuning, features), only_tunes=True)


def usable_features(reported: Mapping[str, bool], is_arm: bool) -> str:
    """LLVM's string of features, without any whose prerequisite a hypervisor has hidden.

    LLVM turns on all that a feature implies, and turns off all that implies one. So those that are
    absent come last, where they also overrule the processor's name.
    """
    present = dict(reported) | dict.fromkeys(_SCALABLE if is_arm else (), False)
    for feature, needs in _PREREQUISITES.items():
        if feature in present and not all(present.get(x, True) for x in needs.split()):
            present[feature] = False
    order = sorted(present, key=lambda feature: (not present[feature], feature))
    return ",".join(f"{'+' if present[feature] else '-'}{feature}" for feature in order)


@functools.cache
def host_target() -> Target:
    try:
        reported = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system
        reported = {}
    bare = describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), "")
    reported |= host.arm_features() if bare.is_arm else {}
    return describe(bare.triple, bare.cpu, usable_features(reported, bare.is_arm))
