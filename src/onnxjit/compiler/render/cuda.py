"""The CUDA C++ dialect. CUDA has no vector arithmetic, so each lane gets its own expression."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import BOOL, U8
from onnxjit.compiler.language.ir import Type
from onnxjit.compiler.render.c import COMPARISONS, OPERATORS
from onnxjit.devices.base import CudaTraits, Traits
from onnxjit.plan.records import DType, Signature

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FUNCTIONS = {"round": "rint", "abs": "fabs"}

_COMMON = r"""#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec { T x[N]; };

// A wide access takes a quarter of the instructions, and faults where it is not aligned.
template <class T, int N> __device__ inline Vec<T, N> load(const T *p) {
  if ((unsigned long long)p % alignof(Vec<T, N>) == 0) return *(const Vec<T, N> *)p;
  Vec<T, N> v;
#pragma unroll
  for (int i = 0; i < N; i++) v.x[i] = p[i];
  return v;
}

template <class T, int N> __device__ inline void store(T *p, Vec<T, N> v) {
  if ((unsigned long long)p % alignof(Vec<T, N>) == 0) { *(Vec<T, N> *)p = v; return; }
#pragma unroll
  for (int i = 0; i < N; i++) p[i] = v.x[i];
}
"""

_CONVERSIONS = {
    "widen_half": ("float", "f", "unsigned short", "h", "cvt.f32.f16"),
    "round_half": ("unsigned short", "h", "float", "f", "cvt.rn.f16.f32"),
    "round_tf32": ("unsigned", "r", "float", "f", "cvt.rna.tf32.f32"),
}
"""The type and register of the result and of the operand, and the instruction."""


def _conversion(name: str) -> str:
    result, to, operand, source, instruction = _CONVERSIONS[name]
    return (
        f"__device__ inline {result} {name}({operand} x) {{\n  {result} y;\n"
        f'  asm("{instruction} %0, %1;" : "={to}"(y) : "{source}"(x));\n  return y;\n}}\n'
    )


def _mma(kind: str, architecture: int) -> str:
    """The function for one `mma`. Turing multiplies half of the depth at a time."""
    element = {"float16": "f16", "bfloat16": "bf16", "tf32": "tf32"}[kind]
    parts = [((0, 1, 2, 3), (0, 1))] if architecture >= 80 else [((0, 1), (0,)), ((2, 3), (1,))]
    depth, lines = 8 if kind == "tf32" or len(parts) > 1 else 16, []
    for a, b in parts:
        groups = (range(4), range(4, 4 + len(a)), range(4 + len(a), 4 + len(a) + len(b)), range(4))
        operands = ", ".join(f"{{{', '.join(f'%{n}' for n in group)}}}" for group in groups)
        sums = ", ".join(f'"+f"(c.x[{i}])' for i in range(4))
        factors = ", ".join([*(f'"r"(a.x[{i}])' for i in a), *(f'"r"(b.x[{i}])' for i in b)])
        instruction = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{element}.{element}.f32"
        lines.append(f'  asm volatile("{instruction} {operands};"\n    : {sums} : {factors});\n')
    head = f"Vec<float, 4> mma_{kind}(Vec<float, 4> c, Vec<unsigned, 4> a, Vec<unsigned, 2> b)"
    return f"__device__ inline {head} {{\n{''.join(lines)}  return c;\n}}\n"


class Cuda:
    builtins = frozenset(("sin", "cos", "pow", "widen_half", "round_half"))
    group = "blockIdx.x"
    member = "threadIdx.x"

    def preamble(self, traits: Traits) -> str:
        conversions = [
            x for x in _CONVERSIONS if x != "round_tf32" or "tf32" in traits.tensor_types
        ]
        assert isinstance(traits, CudaTraits)
        products = (_mma(kind, traits.architecture) for kind in traits.tensor_types)
        return "\n".join([_COMMON, *map(_conversion, conversions), *products])

    def head(self, entry: Signature) -> str:
        """The kernel's declaration.

        Its one parameter may have 32 KB, so all arguments fit in it.
        """
        sizes = f" long long sizes[{entry.scalars}];" * bool(entry.scalars)
        return (
            f"struct Passed {{ char *buffers[{entry.buffers}];{sizes} }};\n"
            f'extern "C" __global__ void __launch_bounds__({entry.group}) '
            f"{entry.symbol}(Passed passed)"
        )

    def buffer(self, entry: Signature, index: int) -> str:
        return f"passed.buffers[{index}]"

    def scalar(self, entry: Signature, index: int) -> str:
        return f"passed.sizes[{index}]"

    def type(self, type: Type) -> str:
        if type.pointer:
            return f"{_element(U8 if type.dtype == BOOL else type.dtype)} *"
        name = _element(type.dtype)
        return name if type.lanes == 1 else f"Vec<{name}, {type.lanes}>"

    def shared(self, name: str, type: Type, count: int) -> str:
        return f"__shared__ __align__(16) {self.type(type)} {name}[{count}];"

    def barrier(self, everywhere: bool) -> str:
        return "__syncthreads();"

    def vector(self, type: Type, lanes: Sequence[str]) -> str:
        each = [f"({_element(type.dtype)})({lane})" for lane in lanes]
        return f"{self.type(type)}{{{{{', '.join(each * (type.lanes // len(each)))}}}}}"

    def lane(self, type: Type, vector: str, index: int) -> str:
        return vector if type.lanes == 1 else f"{vector}.x[{index}]"

    def load(self, type: Type, pointer: Type, place: str, aligned: bool) -> str:
        if aligned:
            return f"*({self.type(type)} *){place}"
        return f"load<{_element(type.dtype)}, {type.lanes}>({place})"

    def store(self, type: Type, pointer: Type, place: str, vector: str, aligned: bool) -> str:
        if aligned:
            return f"{self.load(type, pointer, place, aligned)} = {vector};"
        return f"store({place}, {vector});"

    def arithmetic(self, op: str, result: Type, types: Sequence[Type], args: Sequence[str]) -> str:
        if op.startswith("mma_"):
            return f"{op}({', '.join(args)})"
        lanes = [
            _scalar(op, result.dtype, types[0].dtype, list(map(self.lane, types, args, [i] * 3)))
            for i in range(result.lanes)
        ]
        return lanes[0] if result.lanes == 1 else self.vector(result, lanes)


def _element(dtype: DType) -> str:
    if dtype.kind in "bf":
        return {1: "bool", 4: "float", 8: "double"}[dtype.itemsize]
    sign = "unsigned " if dtype.kind == "u" else "signed " * (dtype.itemsize == 1)
    return sign + _INTEGERS[dtype.itemsize]


def _scalar(op: str, result: DType, first: DType, args: Sequence[str]) -> str:
    name, a, b = _element(result), args[0], args[-1]
    unsigned = f"unsigned {_INTEGERS[max(first.itemsize, 4)]}"
    match op:
        case "mul" if first.itemsize < 4:  # C would widen to int, which may overflow
            return f"(unsigned){a} * (unsigned){b}"
        case "shl" | "shr":
            return f"{a} {OPERATORS[op]} ({b} & {8 * max(first.itemsize, 4) - 1})"
        case "index_div":
            return f"({unsigned}){a} / ({unsigned}){b}"
        case "neg":
            return f"-{a}"
        case "abs" if first.kind != "f":
            return f"{a} < 0 ? 0 - ({unsigned}){a} : ({unsigned}){a}" if first.kind == "i" else a
        case "min" | "max":  # the built-ins drop NaN
            return f"{b} {'<' if op == 'min' else '>'} {a} ? {b} : {a}"
        case "select":
            return f"{a} ? {args[1]} : {b}"
        case "bitcast" if "f" in (first.kind, result.kind):
            real, whole = ("float", "int") if first.itemsize == 4 else ("double", "longlong")
            return f"__{real}_as_{whole}({a})" if first.kind == "f" else f"__{whole}_as_{real}({a})"
        case "convert" if first.kind == "f" and result.kind != "f":
            return _saturated(a, result)
        case "convert" | "bitcast":
            return f"({name}){a}"
    if symbol := (OPERATORS | COMPARISONS).get(op):
        return f"{a} {symbol} {b}"
    suffix = "f" * (first.itemsize == 4 and op not in _CONVERSIONS)
    return f"{_FUNCTIONS.get(op, op)}{suffix}({', '.join(args)})"


def _saturated(x: str, result: DType) -> str:
    """A saturating conversion.

    C leaves overflow undefined, and PTX maps NaN to 0 for only some types.
    """
    name, limits = _element(result), np.iinfo(result)
    low, high = (f"({name}){n % (1 << limits.bits):#x}u" for n in (limits.min, limits.max))
    floor, ceiling = (f"{float(n).hex()}f" for n in (limits.min, limits.max + 1))
    return (
        f"{x} != {x} ? ({name})0 : {x} <= {floor} ? {low} : {x} >= {ceiling} ? {high} : ({name}){x}"
    )
