"""The instructions that multiply narrow numbers and add neighbouring products."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I8, I16, U8
from onnxjit.compiler.target import Target
from onnxjit.plan.records import DType

_PAIRS = {  # by lanes: the feature, and the intrinsic
    4: ("sse2", "x86.sse2.pmadd.wd"),
    8: ("avx2", "x86.avx2.pmadd.wd"),
    16: ("avx512bw", "x86.avx512.pmaddw.d.512"),
}


_SMALL_PAIRS = {
    4: ("ssse3", "x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "x86.avx512.pmaddubs.w.512"),
}


def small_pairs_instruction(target: Target, lanes: int) -> str:
    """The intrinsic that adds pairs of products of bytes in int16, which only small ones fit."""
    feature, name = _SMALL_PAIRS.get(lanes, ("", ""))
    return name if target.has(feature) else ""


def float_dot_instruction(target: Target, lanes: int) -> str:
    """The LLVM intrinsic for pairs of bfloat16, if there is one."""
    if not target.multiplies_bfloat16:
        return ""
    if target.is_x86:
        return f"x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return "aarch64.neon.bfdot.v4f32.v8bf16" if lanes == 4 else ""


def dot_instruction(target: Target, left: DType, lanes: int) -> tuple[str, bool]:
    """The LLVM intrinsic, if there is one, and whether it also takes the sums that it adds to."""
    has_vnni = target.has("avx512vnni") or (target.has("avxvnni") and lanes < 16)
    if left == U8 and has_vnni:
        return f"x86.avx512.vpdpbusd.{32 * lanes}", True
    if left == I8 and lanes == 4 and target.has("dotprod"):
        return "aarch64.neon.sdot.v4i32.v16i8", True
    if left == I16 and has_vnni:
        return f"x86.avx512.vpdpwssd.{32 * lanes}", True
    if left == I16 and lanes in _PAIRS and target.has(_PAIRS[lanes][0]):
        return _PAIRS[lanes][1], False
    return "", False
