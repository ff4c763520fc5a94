"""Renders functions of the kernel language as LLVM IR text.

No fast-math flags are set: the templates spell out every reordering and FMA that they want.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap

from onnxjit.compiler.dtypes import BOOL, F32, I8, I16, I32, I64, U4, U8, U32
from onnxjit.compiler.language.ir import Function, Loop, Statement, Type, Value
from onnxjit.compiler.render.dots import (
    dot_instruction,
    float_dot_instruction,
    small_pairs_instruction,
)
from onnxjit.compiler.render.llvm_memory import MemoryWriter
from onnxjit.compiler.render.llvm_text import (
    literal,
    type_name,
    type_suffix,
    vector_literal,
)
from onnxjit.compiler.target import Target

_BINARY = {  # for floats, signed integers, and unsigned integers or bool
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "index_div": ("", "udiv", "udiv"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "copysign": "copysign", "popcount": "ctpop"}
_INTRINSICS |= {"floor": "floor", "ceil": "ceil", "round": "roundeven"}
_KERNEL_PARAMETERS = "ptr %arguments, ptr %bases, i64 %item0, i64 %item1, ptr %scratch, i64 %done0"

UNOPTIMIZED = "noinline optnone"
"""Marks a function that is quick, or that only calls routines. Optimizing the loops around those
would take most of a compile, and gain next to nothing."""

_LARGEST_FRAME = 1 << 17
"""Without optimizing, each vector may get a place of its own on the stack."""


def render(functions: Iterable[Function], target: Target, buffers: int = 0) -> str:
    """One module. A kernel's argument block holds two words for each of its `buffers`, a slot
    in the table of base addresses and a byte offset, and then its scalars."""
    declarations: dict[str, None] = {}
    bodies = [_Renderer(function, target, buffers, declarations).text() for function in functions]
    return _module(target, declarations, bodies)


def render_routine(function: Function, target: Target) -> tuple[str, list[Value]]:
    """A routine's module, and the parameters that it uses, in the order of their first use."""
    body = (renderer := _Renderer(function, target, 0, declarations := dict[str, None]())).text()
    return _module(target, declarations, [body]), renderer.taken


def _module(target: Target, declarations: Iterable[str], bodies: Iterable[str]) -> str:
    header = f'target triple = "{target.elf_triple}"'
    return "\n".join([header, *declarations, *bodies, "!0 = !{}"])


@functools.cache
def _opcode(op: str, type: Type) -> str:
    """A binary instruction, with the type of its operands."""
    family = {"f": 0, "i": 1}.get(type.dtype.kind, 2)
    return f"{_BINARY[op][family]} {type_name(type)}"


class _Renderer(MemoryWriter):
    def __init__(
        self, function: Function, target: Target, buffers: int, declarations: dict[str, None]
    ) -> None:
        super().__init__(function, target, declarations)
        self._buffers = buffers
        self._convention = "win64cc " * (target.is_windows and target.is_x86)
        self._exits: list[str] = []
        self._calls = self._vector_bytes = 0
        self._works = False
        """Whether it has a loop that calls no routine."""

    def text(self) -> str:
        function = self._function
        parameters, result, end = _KERNEL_PARAMETERS, "void", "ret void"
        if function.arity is not None:
            result, end = "i64", "ret i64 0"
            parameters = ", ".join(f"i64 %argument{i}" for i in range(function.arity))
        self._lines.append("%mode = alloca i32")
        self._block([x for x in function.prologue if x.op == "variable" or not function.is_routine])
        self._block(function.body)
        if function.is_routine:
            parameters = ", ".join(map(self._typed, self.taken))
        # Without the width, LLVM splits 512-bit vectors on processors where it prefers 256.
        attributes = f'nounwind "min-legal-vector-width"="{8 * self._target.vector_bytes}"'
        is_quick = function.is_quick and self._vector_bytes <= _LARGEST_FRAME
        only_calls = self._calls and not (self._vector_bytes or self._works)
        attributes += f" {UNOPTIMIZED}" * bool(is_quick or only_calls)
        if self._target.is_windows:  # its stacks grow a page at a time, and have no red zone
            attributes += ' noredzone "probe-stack"="inline-asm"'
        if self._target.is_arm and "linux" not in self._target.triple:
            attributes += ' "frame-pointer"="non-leaf"'
        attributes += f' "tune-cpu"="{self._target.cpu}"' * self._target.only_tunes
        visibility = "" if function.arity is None else "hidden "
        declared = f"{visibility}{self._convention}{result} @{function.name}({parameters})"
        head = f'define {declared} {attributes} "no-builtins" {{'
        return "\n".join([head, "entry:", *self._lines, end, "}"])

    # Statements

    def _block(self, statements: Sequence[Statement]) -> None:
        names = self._names
        for statement in statements:
            if isinstance(statement, Value):
                if statement.lanes > 1:
                    self._vector_bytes += statement.lanes * statement.dtype.itemsize
                names[statement] = _handler(statement.op)(self, statement, *statement.args)
            elif isinstance(statement, Loop):
                head, after, calls = self._fresh("loop"), self._fresh("end"), self._calls
                self._lines += [f"br label %{head}", f"{head}:"]
                self._exits.append(after)
                self._block(statement.body)
                self._lines += [f"br label %{head}", f"{self._exits.pop()}:"]
                self._works |= self._calls == calls
            else:
                arms = (statement.then, statement.otherwise)
                yes, no = (functools.partial(self._block, arm) for arm in arms)
                self._branch(self._use(statement.condition), yes, no if arms[1] else None)

    def _binary(self, value: Value, a: Value, b: Value) -> str:
        return self._let(f"{_opcode(value.op, a.type)} {self._use(a)}, {self._use(b)}")

    def _uniform(self, value: Value, *_: Value) -> str:
        return self._call_on(_INTRINSICS[value.op], value)

    def _op_break(self, value: Value, condition: Value) -> None:
        onward = self._fresh("on")
        branch = f"br {self._typed(condition)}, label %{self._exits[-1]}, label %{onward}"
        self._lines += [branch, f"{onward}:"]

    def _op_call(self, value: Value, *arguments: Value) -> str:
        callee = f"@{value.detail}"
        if value.detail is None:
            callee, arguments = (
                self._let(f"inttoptr {self._typed(arguments[0])} to ptr"),
                arguments[1:],
            )
        passed = ", ".join(map(self._typed, arguments))
        return self._let(f"call {self._convention}{type_name(value.type)} {callee}({passed})")

    def _op_invoke(self, value: Value, *arguments: Value) -> None:
        callee = f"{self._convention}void @{value.detail}"
        self._calls += 1
        types = ", ".join(type_name(x.type) for x in arguments)
        self._declarations[f"declare hidden {callee}({types}) nounwind"] = None
        self._lines.append(f"call {callee}({', '.join(map(self._typed, arguments))})")

    def _op_symbol(self, value: Value) -> str:
        name, is_outside = value.detail
        if is_outside:
            self._declarations[f"@{name} = external hidden global i8"] = None
        return self._let(f"ptrtoint ptr @{name} to i64")

    def _op_return(self, value: Value, result: Value) -> None:
        self._lines += [f"ret {self._typed(result)}", f"{self._fresh('unreached')}:"]

    # Parameters and variables

    def _word(self, table: str, index: object) -> str:
        place = self._let(f"getelementptr i64, ptr {table}, i64 {index}")
        return self._let(f"load i64, ptr {place}, !invariant.load !0")

    def _op_buffer(self, value: Value) -> str:
        base = self._word("%bases", self._word("%arguments", 2 * value.detail))
        total = self._let(f"add i64 {base}, {self._word('%arguments', 2 * value.detail + 1)}")
        return self._let(f"inttoptr i64 {total} to ptr")

    def _op_scalar(self, value: Value) -> str:
        return self._word("%arguments", 2 * self._buffers + value.detail)

    def _op_argument(self, value: Value) -> str:
        return f"%{value.op}{value.detail}"

    _op_item = _op_done = _op_argument

    def _op_table(self, value: Value) -> str:
        return f"%{value.detail}"

    def _op_scratch(self, value: Value) -> str:
        return "%scratch"

    def _op_variable(self, value: Value) -> str:
        return self._let(f"alloca {type_name(value.type)}")

    def _op_get(self, value: Value, cell: Value) -> str:
        return self._let(f"load {type_name(value.type)}, ptr {self._use(cell)}")

    def _op_set(self, value: Value, cell: Value, new: Value) -> None:
        self._lines.append(f"store {self._typed(new)}, ptr {self._use(cell)}")

    # Arithmetic

    def _op_neg(self, value: Value, x: Value) -> str:
        if x.dtype.kind == "f":
            return self._let(f"fneg {self._typed(x)}")
        return self._let(f"sub {type_name(x.type)} zeroinitializer, {self._use(x)}")

    def _op_abs(self, value: Value, x: Value) -> str:
        if x.dtype.kind == "u":
            return self._use(x)
        return (
            self._call_on("fabs", value)
            if x.dtype.kind == "f"
            else self._call_on("abs", value, ("i1", "0"))
        )

    def _op_trailing_zeros(self, value: Value, x: Value) -> str:
        return self._call_on("cttz", value, ("i1", "0"))

    def _op_min(self, value: Value, a: Value, b: Value) -> str:
        if a.dtype.kind != "f":
            return self._call_on(f"{'s' if a.dtype.kind == 'i' else 'u'}{value.op}", value)
        order = "olt" if value.op == "min" else "ogt"
        beats = self._let(f"fcmp {order} {self._typed(b)}, {self._use(a)}")
        mask = type_name(Type(BOOL, a.lanes))
        return self._let(f"select {mask} {beats}, {self._typed(b)}, {self._typed(a)}")

    _op_max = _op_min

    def _op_select(self, value: Value, *arguments: Value) -> str:
        return self._let(f"select {', '.join(map(self._typed, arguments))}")

    def _op_bitcast(self, value: Value, x: Value) -> str:
        return self._let(f"bitcast {self._typed(x)} to {type_name(value.type)}")

    def _op_convert(self, value: Value, x: Value) -> str:
        source, target = x.dtype, value.dtype
        grows = target.itemsize > source.itemsize or source == BOOL
        if source.kind == "f" and target in (I32, I64) and self._target.is_x86:
            return self._saturated(value, x)
        if source.kind == "f" and target.kind != "f":
            name = f"fpto{'s' if target.kind == 'i' else 'u'}i.sat"
            name += f".{type_suffix(value.type)}.{type_suffix(x.type)}"
            return self._intrinsic(type_name(value.type), name, (type_name(x.type), self._use(x)))
        if source.kind == "f":
            opcode = "fpext" if grows else "fptrunc"
        elif target.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        elif grows:
            opcode = "sext" if source.kind == "i" else "zext"
        else:
            opcode = "trunc" if target.itemsize < source.itemsize else "bitcast"
        return self._let(f"{opcode} {self._typed(x)} to {type_name(value.type)}")

    def _saturated(self, value: Value, x: Value) -> str:
        """A saturating conversion. On x86, LLVM's own works one lane at a time."""
        mask, result = type_name(Type(BOOL, x.lanes)), type_name(value.type)
        number = self._let(f"fptosi {self._typed(x)} to {result}")
        end = 1 << 8 * value.dtype.itemsize - 1
        edges = (("oge", end, end - 1), ("ole", -end, -end), ("uno", 0, 0))
        for relation, edge, then in edges:
            test = self._let(f"fcmp {relation} {self._typed(x)}, {literal(x.type, repr(edge))}")
            beyond = literal(value.type, repr(then))
            number = self._let(f"select {mask} {test}, {result} {beyond}, {result} {number}")
        return number

    def _op_widen_half(self, value: Value, x: Value) -> str:
        kind = f"<{x.lanes} x half>" if x.lanes > 1 else "half"
        halves = self._let(f"bitcast {self._typed(x)} to {kind}")
        return self._let(f"fpext {kind} {halves} to {type_name(value.type)}")

    def _op_round_half(self, value: Value, x: Value) -> str:
        kind = f"<{x.lanes} x half>" if x.lanes > 1 else "half"
        halves = self._let(f"fptrunc {self._typed(x)} to {kind}")
        return self._let(f"bitcast {kind} {halves} to {type_name(value.type)}")

    def _op_scale(self, value: Value, x: Value, exponent: Value) -> str:
        """AVX-512's product with a power of two, of one register."""
        kind, mask = type_name(x.type), f"i{x.lanes}"
        name = f"x86.avx512.mask.scalef.{'ps' if x.dtype == F32 else 'pd'}.512"
        operands = ((kind, self._use(x)), (kind, self._use(exponent)), (kind, "poison"))
        return self._intrinsic(kind, name, *operands, (mask, "-1"), ("i32", "4"))

    def _op_dot(self, value: Value, total: Value, words: Value, right: Value) -> str:
        dtype = (I8 if self._target.is_arm else U8) if value.detail == U4 else value.detail
        left, sums = Type(dtype, right.lanes), type_name(value.type)
        a = type_name(left), self._let(f"bitcast {self._typed(words)} to {type_name(left)}")
        b, old = (type_name(right.type), self._use(right)), self._use(total)
        if value.dtype == F32:
            return self._float_dot(value, old, a, b)
        name, adds = dot_instruction(self._target, left.dtype, value.lanes)
        if value.dtype == I16:
            name, adds = small_pairs_instruction(self._target, value.lanes // 2), False
        if adds:
            return self._intrinsic(sums, name, (sums, old), a, b)
        if name:
            return self._let(f"add {sums} {old}, {self._intrinsic(sums, name, a, b)}")
        wide, group = type_name(Type(value.dtype, right.lanes)), right.lanes // value.lanes
        x = self._let(f"{'zext' if left.dtype.kind == 'u' else 'sext'} {' '.join(a)} to {wide}")
        y = self._let(f"sext {' '.join(b)} to {wide}")
        products = self._let(f"mul {wide} {x}, {y}")
        for first in range(group):
            picks = (
                f"<{value.lanes} x i32> {vector_literal('i32', range(first, right.lanes, group))}"
            )
            part = self._let(f"shufflevector {wide} {products}, {wide} poison, {picks}")
            old = self._let(f"add {sums} {old}, {part}")
        return old

    def _as_bfloat16(self, type: str, bits: str) -> tuple[str, str]:
        kind = type.replace("i16", "bfloat")
        return kind, self._let(f"bitcast {type} {bits} to {kind}")

    def _float_dot(self, value: Value, total: str, *operands: tuple[str, str]) -> str:
        sums, words = type_name(value.type), Type(U32, value.lanes)
        if name := float_dot_instruction(self._target, value.lanes):
            return self._intrinsic(sums, name, (sums, total), *starmap(self._as_bfloat16, operands))
        pairs = [self._let(f"bitcast {' '.join(x)} to {type_name(words)}") for x in operands]
        for op, number in (("and", 0xFFFF_0000), ("shl", 16)):
            bits = (
                self._let(f"{op} {type_name(words)} {x}, {literal(words, str(number))}")
                for x in pairs
            )
            factors = [(sums, self._let(f"bitcast {type_name(words)} {x} to {sums}")) for x in bits]
            total = self._intrinsic(
                sums, f"fmuladd.{type_suffix(value.type)}", *factors, (sums, total)
            )
        return total

    def _op_matrix_product(self, value: Value, *operands: Value) -> str:
        total, *factors = ((type_name(x.type), self._use(x)) for x in operands)
        if value.dtype == F32:
            factors = list(starmap(self._as_bfloat16, factors))
        name = "bfmmla" if value.dtype == F32 else "smmla.v4i32.v16i8"
        return self._intrinsic(total[0], f"aarch64.neon.{name}", total, *factors)

    def _op_round_bfloat16(self, value: Value, x: Value) -> str:
        kind = f"<{x.lanes} x bfloat>"
        rounded = self._let(f"fptrunc {self._typed(x)} to {kind}")
        return self._let(f"bitcast {kind} {rounded} to {type_name(value.type)}")

    def _op_instruction(self, value: Value, *operands: Value) -> str:
        given = ((type_name(x.type), self._use(x)) for x in operands)
        return self._intrinsic(type_name(value.type), value.detail, *given)

    def _op_tile(self, value: Value, *operands: Value) -> None:
        name, tiles = value.detail
        given = [(type_name(x.type), self._use(x)) for x in operands]
        self._intrinsic("void", f"x86.{name}", *(("i8", str(tile)) for tile in tiles), *given)

    # Vectors

    def _op_splat(self, value: Value, x: Value) -> str:
        return self._repeat(value.type, self._use(x))

    def _op_shuffle(self, value: Value, a: Value, b: Value) -> str:
        if value.lanes == 1:
            return self._let(f"extractelement {self._typed(a)}, i32 {value.detail[0]}")
        picks = f"<{value.lanes} x i32> {vector_literal('i32', value.detail)}"
        return self._let(f"shufflevector {self._typed(a)}, {self._typed(b)}, {picks}")

    def _op_bit_mask(self, value: Value, x: Value) -> str:
        bits = self._let(f"bitcast {self._typed(x)} to i{x.lanes}")
        return bits if x.lanes == 64 else self._let(f"zext i{x.lanes} {bits} to i64")

    def _op_compress(self, value: Value, *operands: Value) -> str:
        kind, name = (
            type_name(value.type),
            f"experimental.vector.compress.{type_suffix(value.type)}",
        )
        given = ((type_name(x.type), self._use(x)) for x in operands)
        return self._intrinsic(kind, name, *given, (kind, "poison"))

    def _op_pinned(self, value: Value, *operands: Value) -> str:
        if value.lanes * value.dtype.itemsize > 32 and not self._target.has("avx512f"):
            return self._use(operands[0])  # no one register holds it, and LLVM would exit
        empty = f'asm sideeffect "", "=v,0{",v" * len(operands[1:])}"'
        return self._let(
            f"call {type_name(value.type)} {empty}({', '.join(map(self._typed, operands))})"
        )

    def _op_join(self, value: Value, *lanes: Value) -> str:
        vector, kind = "poison", type_name(value.type)
        for index, lane in enumerate(lanes):
            vector = self._let(f"insertelement {kind} {vector}, {self._typed(lane)}, i32 {index}")
        return vector

    def _op_permute(self, value: Value, table: Value, picks: Value) -> str:
        kind, whole, lanes = type_name(value.type), self._typed(table), value.lanes
        at = kind, self._use(picks)
        if table.lanes == lanes:
            return self._intrinsic(kind, "x86.avx2.permd", (kind, self._use(table)), at)
        halves = (vector_literal("i32", range(start, start + lanes)) for start in (0, lanes))
        low, high = (self._let(f"shufflevector {whole}, {whole}, {kind} {x}") for x in halves)
        return self._intrinsic(kind, "x86.avx512.vpermi2var.d.512", (kind, low), at, (kind, high))


@functools.cache
def _handler(op: str) -> Callable[..., str]:
    name = "_binary" if op in _BINARY else "_uniform" if op in _INTRINSICS else f"_op_{op}"
    handler: Callable[..., str] = getattr(_Renderer, name)
    return handler
