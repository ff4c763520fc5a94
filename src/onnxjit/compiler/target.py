"""Describes the processor, and the other devices, that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from onnxjit.compiler.dtypes import I8, I16, U8
from onnxjit.devices.base import Traits
from onnxjit.plan.records import DType


@dataclass(frozen=True)
class Target:
    """A processor that code is generated for."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    """How many vector registers there are."""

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
    def quantized(self) -> DType:
        """The integer type that the processor multiplies by int8 weights fastest, with exact
        sums."""
        if self.has("avx512vnni") or self.has("avxvnni"):
            return U8
        return I8 if self.has("dotprod") else I16

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


@dataclass(frozen=True)
class DeviceTarget:
    """One device of a plan."""

    name: str
    target: Target | Traits
    queues: int = 1
    excluded: frozenset[str] = frozenset()
    """The ONNX operators that the user keeps off the device."""


def describe(triple: str, cpu: str, features: str) -> Target:
    """The target with the widest vectors that `features` allow."""
    plain = Target(triple, cpu, features, vector_bytes=16, registers=16)
    if plain.has("avx512f"):
        return Target(triple, cpu, features, vector_bytes=64, registers=32)
    if plain.has("avx"):
        return Target(triple, cpu, features, vector_bytes=32, registers=16)
    if plain.is_arm:
        return Target(triple, cpu, features, vector_bytes=16, registers=32)
    return plain


@functools.cache
def host_target() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return describe(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
