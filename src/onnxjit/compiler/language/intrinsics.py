"""The instructions of GPUs that C has no operator for, each with its signature and its spellings.

The emulator in the tests gives each its meaning from the PTX that is spelled here.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxjit.compiler.dtypes import BOOL, F32, I32, U16, U32, U64
from onnxjit.compiler.language.ir import Function, Type, Value
from onnxjit.plan.records import DType

WARP = 32
MOST_PENDING = 4
"""The most groups of copies that a wait can leave in flight."""


class Intrinsic(NamedTuple):
    """One instruction. If it takes and gives scalars, it also maps over the lanes of vectors."""

    result: Type | None
    operands: tuple[Type, ...]
    ptx: str
    """The instruction, with `$r` for the result and `$a`, `$b` and `$c` for the operands."""
    oldest: int = 75
    """The first CUDA architecture that has it."""
    opencl: str = ""
    """The function of OpenCL C 1.2 that does the same, if there is one."""
    is_pure: bool = False
    """Whether it neither touches memory nor involves other threads."""


_REAL, _WORD, _HALF, _INT = Type(F32), Type(U32), Type(U16), Type(I32)
_SHARED, _GLOBAL = Type(U32, pointer=True, shared=True), Type(U32, pointer=True)
_COUNTER = Type(I32, pointer=True)


def _pure(result: Type, operands: tuple[Type, ...], opcode: str, oldest: int = 75) -> Intrinsic:
    names = ", ".join(("$r", "$a", "$b")[: 1 + len(operands)])
    return Intrinsic(result, operands, f"{opcode} {names}", oldest, is_pure=True)


def _mma(shape: str, element: str, sums: DType, words: int, oldest: int) -> Intrinsic:
    """It adds `a` times `b` to `c`. A warp's threads call it together, each with its fragments."""
    total, kind = Type(sums, 2 if shape.startswith("m8") else 4), "f32" if sums == F32 else "s32"
    opcode = f"mma.sync.aligned.{shape}.row.col.{kind}.{element}.{element}.{kind}"
    operands = Type(U32, words), Type(U32, max(words // 2, 1)), total
    return Intrinsic(total, operands, f"{opcode} {{$r}}, {{$a}}, {{$b}}, {{$r}}", oldest)


def _wgmma(element: str, depth: int, columns: int, flags: str) -> Intrinsic:
    """It starts to add `a` times the matrix in shared memory that `b` describes to `c`. Four warps
    call it together, each with the fragments of its own 16 rows."""
    sums, kind = (I32, "s32") if element == "s8" else (F32, "f32")
    opcode = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{kind}.{element}.{element}"
    operands = Type(U32, 4), Type(U64), Type(sums, columns // 2)
    return Intrinsic(operands[2], operands, f"{opcode} {{$r}}, {{$a}}, $b, {flags}", 90)


def _ldmatrix(modifier: str) -> Intrinsic:
    """Each eight threads name the lines of a matrix, and all get one word of each matrix."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16"
    return Intrinsic(Type(U32, 4), (_SHARED,), f"{opcode} {{$r}}, [$a]")


def _atomic(opcode: str, opencl: str) -> Intrinsic:
    return Intrinsic(_INT, (_COUNTER, _INT), f"atom.global.{opcode} $r, [$a], $b", opencl=opencl)


INTRINSICS = {
    "widen_half": _pure(_REAL, (_HALF,), "cvt.f32.f16"),
    "round_half": _pure(_HALF, (_REAL,), "cvt.rn.f16.f32"),
    "round_tf32": _pure(_WORD, (_REAL,), "cvt.rna.tf32.f32", 80),
    "round_tf32_to_even": _pure(_WORD, (_REAL,), "cvt.rn.tf32.f32", 90),
    # The first operand goes to the upper half of the word.
    "pack_float16": _pure(_WORD, (_REAL, _REAL), "cvt.rn.f16x2.f32", 80),
    "pack_bfloat16": _pure(_WORD, (_REAL, _REAL), "cvt.rn.bf16x2.f32", 80),
    "power_of_two": _pure(_REAL, (_REAL,), "ex2.approx.f32")._replace(opencl="exp2"),
    "shuffle_xor": Intrinsic(_WORD, (_WORD, _INT), "shfl.sync.bfly.b32 $r, $a, $b, 31, -1"),
    "swap_atomically": _atomic("exch.b32", "atomic_xchg"),
    "raise_atomically": _atomic("max.s32", "atomic_max"),
    # With its last operand true, it writes 16 zeros and reads nothing.
    "copy_async": Intrinsic(
        None, (_SHARED, _GLOBAL, Type(BOOL)), "cp.async.cg.shared.global [$a], [$b], 16, $c", 80
    ),
    "commit_copies": Intrinsic(None, (), "cp.async.commit_group", 80),
    **{
        f"wait_for_copies_{pending}": Intrinsic(None, (), f"cp.async.wait_group {pending}", 80)
        for pending in range(MOST_PENDING + 1)
    },
    "load_matrices": _ldmatrix(""),
    "load_transposed_matrices": _ldmatrix(".trans"),
    "mma_float16": _mma("m16n8k16", "f16", F32, 4, 80),
    "mma_bfloat16": _mma("m16n8k16", "bf16", F32, 4, 80),
    "mma_tf32": _mma("m16n8k8", "tf32", F32, 4, 80),
    "mma_int8": _mma("m16n8k32", "s8", I32, 4, 80),
    "turing_mma_float16": _mma("m16n8k8", "f16", F32, 2, 75),
    "turing_mma_int8": _mma("m8n8k16", "s8", I32, 1, 75),
    # The flags keep the sums and the signs, and the last of four says that `b` is transposed.
    **{
        f"wgmma_{name}_{columns}": _wgmma(element, depth, columns, flags)
        for name, element, depth, flags in (
            ("float16", "f16", 16, "1, 1, 1, 0"),
            ("float16_across", "f16", 16, "1, 1, 1, 1"),
            ("bfloat16", "bf16", 16, "1, 1, 1, 0"),
            ("bfloat16_across", "bf16", 16, "1, 1, 1, 1"),
            ("tf32", "tf32", 8, "1, 1, 1"),
            ("int8", "s8", 32, "1"),
        )
        for columns in (32, 64, 128)
    },
    "matrix_address": Intrinsic(_WORD, (_SHARED,), "bfe.u32 $r, $a, 4, 14", 90, is_pure=True),
    "show_to_products": Intrinsic(None, (), "fence.proxy.async.shared::cta", 90),
    "begin_products": Intrinsic(None, (), "wgmma.fence.sync.aligned", 90),
    "commit_products": Intrinsic(None, (), "wgmma.commit_group.sync.aligned", 90),
    "wait_for_products": Intrinsic(None, (), "wgmma.wait_group.sync.aligned 0", 90),
    # A copy that keeps its place among the instructions above, which name no registers.
    "in_order": Intrinsic(_WORD, (_WORD,), "mov.b32 $r, $a"),
}


def call(k: Function, name: str, *operands: Value) -> Value:
    """Records an intrinsic. Where it has no result, the value that is returned has no use."""
    intrinsic, lanes = INTRINSICS[name], 1
    if intrinsic.result and all(x.lanes == 1 for x in (intrinsic.result, *intrinsic.operands)):
        lanes = max(x.lanes for x in operands)
    for given, wanted in zip(operands, intrinsic.operands, strict=True):
        assert given.type in (wanted, wanted._replace(lanes=lanes)), (name, given.type)
    result = intrinsic.result or _INT
    return k.emit(name, result._replace(lanes=max(lanes, result.lanes)), *operands)
