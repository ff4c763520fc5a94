"""The OpenCL C 1.2 dialect. A vector of bools is a vector of ints that are 0 or -1."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import BOOL, I32, U8
from onnxjit.compiler.language.intrinsics import INTRINSICS
from onnxjit.compiler.language.ir import Type
from onnxjit.compiler.render.c import COMPARISONS, OPERATORS
from onnxjit.devices.base import Traits
from onnxjit.plan.records import ModuleCode, Signature

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_RENAMED = {"round": "rint"}


class OpenCL:
    builtins = frozenset(("sin", "cos", "pow"))
    group = "get_group_id(0)"
    member = "get_local_id(0)"
    main_loop = "for (;;)"

    def symbol(self, name: str, engine: str) -> str:
        return name

    def module(
        self, traits: Traits, texts: Sequence[str], entries: tuple[Signature, ...]
    ) -> ModuleCode:
        preamble = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" if traits.float64 else ""
        return ModuleCode(entries, source="\n\n".join([preamble, *texts]))

    def head(self, entry: Signature) -> str:
        words, name = entry.buffers + entry.scalars, entry.symbol
        sizes = f"{name}_sizes sizes" if entry.by_value else "constant long *sizes"
        buffers = (f"global uchar *b{i}" for i in range(entry.buffers))
        parameters = ", ".join([*buffers, sizes, *["int phase"] * entry.phased])
        return (
            f"typedef struct {{ long words[{words}]; }} {name}_sizes;\n"
            f"kernel __attribute__((reqd_work_group_size({entry.group}, 1, 1)))\n"
            f"void {name}({parameters})"
        )

    def buffer(self, entry: Signature, index: int) -> str:
        return f"b{index} + {_word(entry, index)}"

    def scalar(self, entry: Signature, index: int) -> str:
        return _word(entry, entry.buffers + index)

    def type(self, type: Type) -> str:
        dtype = type.dtype
        if type.pointer:
            element = self.type(Type(U8 if dtype == BOOL else dtype))
            return f"{_space(type)} {element} *"
        if dtype == BOOL:
            name = "bool" if type.lanes == 1 else "int"
        elif dtype.kind == "f":
            name = "float" if dtype.itemsize == 4 else "double"
        else:
            name = "u" * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]
        return name if type.lanes == 1 else f"{name}{type.lanes}"

    def shared(self, name: str, type: Type, count: int) -> str:
        return f"local {self.type(type)} {name}[{count}] __attribute__((aligned(64)));"

    def dynamic_bytes(self, type: Type, count: int) -> int:
        return 0

    def barrier(self, everywhere: bool) -> str:
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * everywhere});"

    def vector(self, type: Type, lanes: Sequence[str]) -> str:
        if type.dtype == BOOL:
            lanes = [f"-(int)({lane})" for lane in lanes]
        return f"(({self.type(type)})({', '.join(lanes)}))"

    def lane(self, type: Type, vector: str, index: int) -> str:
        if type.lanes == 1:
            return vector
        return f"({vector}.s{index:x} != 0)" if type.dtype == BOOL else f"{vector}.s{index:x}"

    def load(self, type: Type, pointer: Type, place: str, aligned: bool) -> str:
        if aligned:
            return f"*({_space(pointer)} {self.type(type)} *){place}"
        return f"vload{type.lanes}(0, {place})"

    def store(self, type: Type, pointer: Type, place: str, vector: str, aligned: bool) -> str:
        if aligned:
            return f"{self.load(type, pointer, place, aligned)} = {vector};"
        return f"vstore{type.lanes}({vector}, 0, {place});"

    def arithmetic(self, op: str, result: Type, types: Sequence[Type], args: Sequence[str]) -> str:
        if op in INTRINSICS:
            assert INTRINSICS[op].opencl, op
            return f"{INTRINSICS[op].opencl}({', '.join(args)})"
        name, first, a, b = self.type(result), types[0], args[0], args[-1]
        is_float, is_vector = first.dtype.kind == "f", result.lanes > 1
        if op == "mul" and not is_vector and first.dtype.itemsize < 4:
            return f"(uint){a} * (uint){b}"  # C would widen to int, which may overflow
        if op in OPERATORS:
            return f"{a} {OPERATORS[op]} {b}"
        if op in COMPARISONS:
            test = f"{a} {COMPARISONS[op]} {b}"
            return f"convert_{name}({test})" if is_vector and _mask(first) != I32 else test
        match op:
            case "index_div":
                return f"as_{name}(as_u{name}({a}) / as_u{name}({b}))"
            case "neg":
                return f"-{a}"
            case "fma":
                return f"{a} * {args[1]} + {b}"
            case "abs":
                return f"fabs({a})" if is_float else f"as_{name}(abs({a}))"
            case "min" | "max":  # the built-ins drop NaN, and have crashed Intel's compiler
                return f"{b} {'<' if op == 'min' else '>'} {a} ? {b} : {a}"
            case "select":
                if is_vector and _mask(result) != I32:
                    a = f"convert_{self.type(Type(_mask(result), result.lanes))}({a})"
                return f"{a} ? {args[1]} : {b}"
            case "bitcast":
                return f"as_{name}({a})"
            case "convert" if first.dtype == BOOL:
                return f"convert_{name}(-{a})" if is_vector else f"({name}){a}"
            case "convert" if is_float and result.dtype.kind != "f":
                # PoCL does not turn NaN into 0 by itself.
                return f"convert_{name}_sat({a} == {a} ? {a} : ({self.type(first)})0)"
            case "convert":
                return f"convert_{name}({a})"
            case _ if op in self.builtins and is_vector:
                # In PoCL's vector forms, one huge lane spoils the others.
                lanes = ([self.lane(first, x, i) for x in args] for i in range(result.lanes))
                return self.vector(result, [f"{op}({', '.join(each)})" for each in lanes])
        return f"{_RENAMED.get(op, op)}({', '.join(args)})"


def _word(entry: Signature, index: int) -> str:
    return f"sizes.words[{index}]" if entry.by_value else f"sizes[{index}]"


def _space(pointer: Type) -> str:
    return "local" if pointer.shared else "global"


def _mask(type: Type) -> np.dtype[np.generic]:
    """The integer type that comparing such vectors gives, and that `select` takes."""
    return I32 if type.dtype == BOOL else np.dtype(f"i{type.dtype.itemsize}")
