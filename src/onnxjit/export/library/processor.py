"""Picks the level that this processor can run."""

from __future__ import annotations

import functools
import operator

from onnxjit.compiler.language.ir import Value
from onnxjit.devices.cpu.levels import X86
from onnxjit.export.library.language import KERNELS, Ints, Native, Writer
from onnxjit.export.library.records import NONE
from onnxjit.export.library.systems import system_of

_CPUID = bytes.fromhex("53 418b00 31c9 0fa2 418900 41895804 41894808 4189500c 5b c3")
"""With r8 at four int32s, it asks `cpuid` for the leaf in the first, and stores eax to edx."""
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")
"""It gives the kinds of register that the system saves."""
_XGETBV_AT = 32

_EBX, _ECX = 1, 2
_BITS = {
    (1, _ECX): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "popcnt": 23}
    | {"osxsave": 27, "avx": 28, "f16c": 29},
    (7, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28}
    | {"avx512bw": 30, "avx512vl": 31},
    (7, _ECX): {"avx512vnni": 11},
    (0x80000001, _ECX): {"lzcnt": 5},
}
_SAVED = {"avx": 0x06, "avx512f": 0xE6}
_AMD = int.from_bytes(b"Auth", "little")


def probes(system: str) -> bytes:
    """The machine code that the kernels start with on x86. LLVM has no intrinsic for `cpuid`, and
    can read assembly only for the processor that it runs on."""
    to_r8 = bytes.fromhex("4989c8" if system == "windows" else "4989f8")
    return (to_r8 + _CPUID).ljust(_XGETBV_AT, b"\xcc") + _XGETBV


def _x86_features(f: Writer) -> dict[str, Value]:
    start, registers = f.symbol(KERNELS, True), Ints(f.local(2).at)

    def ask(leaf: int, register: int) -> Value:
        registers[0] = leaf
        f.call(start, registers.at)
        return registers[register]

    found, saved = {"amd": ask(0, _EBX).eq(_AMD)}, f.var(0)
    last_leaf = registers[0]
    for (leaf, register), bits in _BITS.items():
        word = ask(leaf, register)
        word = (last_leaf >= leaf).select(word, 0) if leaf == 7 else word
        found |= {name: (word >> bit & 1).ne(0) for name, bit in bits.items()}
    with f.when(found["osxsave"]):
        saved.set(f.call(start + _XGETBV_AT))
    return found | {name: found[name] & (saved.get() & x).eq(x) for name, x in _SAVED.items()}


@Native
def pick_level(f: Writer) -> int:
    platform = f.unit.platform
    if platform.machine == X86:
        found = _x86_features(f)
    else:
        names = dict.fromkeys(name for level in platform.levels for name in level.features)
        found = {name: system_of(f).has_arm_feature(f, name) for name in names}
    for position, level in enumerate(platform.levels):
        needs = (*level.features, *["amd"] * platform.is_only_for_amd(level))
        f.give(position, functools.reduce(operator.and_, map(found.__getitem__, needs)))
    return NONE
