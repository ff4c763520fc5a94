"""The CUDA C++ dialect. CUDA has no vector arithmetic, so each lane gets its own expression."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import BOOL, U8
from onnxjit.compiler.language.intrinsics import INTRINSICS
from onnxjit.compiler.language.ir import Type
from onnxjit.compiler.render import ptx
from onnxjit.compiler.render.c import COMPARISONS, OPERATORS
from onnxjit.devices.base import CudaTraits, Traits
from onnxjit.plan.records import DType, ModuleCode, Signature

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FUNCTIONS = {"round": "rint", "abs": "fabs"}
_LARGEST_STATIC = 32 << 10
"""A larger array is dynamic shared memory, since all static ones together have only 48 KB."""

_COMMON = r"""#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define shared_address(p) (unsigned)__cvta_generic_to_shared(p)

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


class Cuda:
    builtins = frozenset(("sin", "cos", "pow", "widen_half", "round_half"))
    group = "blockIdx.x"
    member = "threadIdx.x"
    main_loop = '_Pragma("unroll 1") for (;;)'

    def symbol(self, name: str, engine: str) -> str:
        return f"onnxjit_{engine}"  # a cubin has one kernel, and other plans share it

    def module(
        self, traits: Traits, texts: Sequence[str], entries: tuple[Signature, ...]
    ) -> ModuleCode:
        from onnxjit.compiler.render.cubins import compile_cubins  # it needs the extra

        assert isinstance(traits, CudaTraits)
        sources = [f"{self.preamble(traits, text)}\n{text}\n" for text in texts]
        cubins = compile_cubins(sources, traits.architecture)
        return ModuleCode(entries, tuple(cubin.code for cubin in cubins))

    def preamble(self, traits: CudaTraits, source: str) -> str:
        used = sorted(INTRINSICS.keys() & re.findall(r"\b(\w+)\(", source))
        assert all(INTRINSICS[name].oldest <= traits.architecture for name in used)
        return "\n".join([_COMMON, *(ptx.function(name, self.type) for name in used)])

    def head(self, entry: Signature) -> str:
        """The kernel's declaration.

        Its first parameter may have 32 KB, so all arguments fit in it.
        """
        sizes = f" long long sizes[{entry.scalars}];" * bool(entry.scalars)
        return (
            f"struct Passed {{ char *buffers[{entry.buffers}];{sizes} }};\n"
            f'extern "C" __global__ void __launch_bounds__({entry.group}) '
            f"{entry.symbol}(Passed passed{', int phase' * entry.phased})"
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
        # A tile's swizzle repeats every 1,024 bytes, and `wgmma` takes it from the address.
        array = f"__shared__ __align__({1024 if count >= 1024 else 16}) {self.type(type)} {name}"
        return f"extern {array}[];" if self.dynamic_bytes(type, count) else f"{array}[{count}];"

    def dynamic_bytes(self, type: Type, count: int) -> int:
        size = count * type.dtype.itemsize
        return size if size > _LARGEST_STATIC else 0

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
        if intrinsic := INTRINSICS.get(op):
            if result == intrinsic.result:
                return f"{op}({', '.join(args)})"
            each = (map(self.lane, types, args, [i] * 3) for i in range(result.lanes))
            return self.vector(result, [f"{op}({', '.join(one)})" for one in each])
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
    suffix = "f" * (first.itemsize == 4)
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
