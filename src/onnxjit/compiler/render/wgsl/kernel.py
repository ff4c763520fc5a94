"""Translates a kernel's statements."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, I32, I64
from onnxjit.compiler.language.ir import Branch, Function, Loop, Statement, Value
from onnxjit.compiler.render.wgsl import memory
from onnxjit.compiler.render.wgsl.memory import Pointer
from onnxjit.compiler.render.wgsl.numbers import as_word, literal, spell, type_name
from onnxjit.plan.records import Signature

_ROUNDING = ("add", "sub", "mul", "div", "fma")
_DIVISIONS = ("div", "index_div")


class Kernel:
    """The function `run`, and the bytes of each array that it has in the work-group's memory."""

    def __init__(self, function: Function, entry: Signature) -> None:
        self._entry, self._depth = entry, 1
        self._lines: list[str] = []
        self._lanes: dict[Value, list[str]] = {}
        self._arrays: dict[Value, str] = {}
        """The array of each pointer, whose one lane is its offset in bytes."""
        self.shared: dict[str, int] = {}
        self._block([*function.prologue, *function.body])
        self.text = "\n".join(["fn run(group: i32, member: i32, phase: i32) {", *self._lines, "}"])

    def _say(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def _let(self, expression: str) -> str:
        if expression.isidentifier() and not expression.startswith("cell"):
            return expression
        name = f"v{len(self._lines)}"
        self._say(f"let {name} = {expression};")
        return name

    def _nested(self, opening: str, statements: Sequence[Statement]) -> None:
        self._say(opening + " {")
        self._depth += 1
        self._block(statements)
        self._depth -= 1
        self._say("}")

    def _block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Loop):
                self._nested("loop", statement.body)
            elif isinstance(statement, Branch):
                self._nested(f"if {self._one(statement.condition)}", statement.then)
                if statement.otherwise:
                    self._nested("else", statement.otherwise)
            else:
                handler = getattr(self, f"_op_{statement.op}", self._arithmetic)
                if lanes := handler(statement, *statement.args):
                    named = {x: self._let(x) for x in dict.fromkeys(lanes)}
                    self._lanes[statement] = [named[x] for x in lanes]

    def _use(self, value: Value) -> list[str]:
        if value.op == "const":
            return [literal(value.dtype, value.detail)] * value.lanes
        if value.op == "vector":
            return [literal(value.dtype, number) for number in value.detail]
        return self._lanes[value]

    def _one(self, value: Value) -> str:
        return self._use(value)[0]

    def _arithmetic(self, value: Value, *args: Value) -> list[str]:
        op, operands = value.op, [self._use(arg) * (value.lanes // arg.lanes) for arg in args]
        is_rounded = op in _ROUNDING and value.dtype == F32
        is_constant = all(arg.op in ("const", "vector") for arg in args)
        for position, arg in enumerate(args):
            is_zero = arg.op == "const" and arg.detail == 0
            if is_rounded and is_zero:  # a product with 0 may be NaN
                operands[position] = [self._let(f"opaque({self._one(arg)})")] * value.lanes
            elif is_constant or (is_zero and op in _DIVISIONS):
                # WGSL refuses a constant expression that overflows or divides by 0.
                operands[position] = [self._let(f"({x})") for x in operands[position]]
        lanes = [spell(op, value.dtype, args[0].dtype, x) for x in zip(*operands, strict=True)]
        adds_to_a_sum = op == "fma" and args[2].op == "get"
        return [f"opaque({x})" for x in lanes] if is_rounded and not adds_to_a_sum else lanes

    # Control, parameters and variables

    def _op_break(self, value: Value, condition: Value) -> None:
        self._say(f"if {self._one(condition)} {{ break; }}")

    def _op_barrier(self, value: Value) -> None:
        self._say("storageBarrier(); " * value.detail + "workgroupBarrier();")

    def _op_buffer(self, value: Value) -> list[str]:
        self._arrays[value] = str(value.detail)
        return [f"{_word(value.detail)}.x"]

    def _op_scalar(self, value: Value) -> list[str]:
        word = _word(self._entry.buffers + value.detail)
        return [word if value.dtype == I64 else spell("convert", value.dtype, I64, [word])]

    def _op_group(self, value: Value) -> list[str]:
        return [value.op]

    _op_member = _op_phase = _op_group

    def _op_shared(self, value: Value) -> list[str]:
        self._arrays[value] = name = f"local{len(self.shared)}"
        self.shared[name] = value.detail[1] * value.dtype.itemsize
        return ["0u"]

    def _op_variable(self, value: Value) -> None:
        self._lanes[value] = [f"cell{len(self._lines)}_{lane}" for lane in range(value.lanes)]
        kind = "u32" if value.type.pointer else type_name(value.dtype)
        self._say(" ".join(f"var {name}: {kind};" for name in self._lanes[value]))

    def _op_get(self, value: Value, cell: Value) -> list[str]:
        self._inherit(value, cell)
        return self._use(cell)

    def _op_set(self, value: Value, cell: Value, new: Value) -> None:
        self._inherit(cell, new)
        pairs = zip(self._use(cell), self._use(new), strict=True)
        self._say(" ".join(f"{name} = {x};" for name, x in pairs))

    # Vectors

    def _op_splat(self, value: Value, x: Value) -> list[str]:
        return self._use(x) * value.lanes

    def _op_join(self, value: Value, *lanes: Value) -> list[str]:
        return list(map(self._one, lanes))

    def _op_shuffle(self, value: Value, a: Value, b: Value) -> list[str]:
        lanes = self._use(a) + self._use(b)
        return [lanes[pick] for pick in value.detail]

    def _op_select(self, value: Value, condition: Value, yes: Value, no: Value) -> list[str]:
        self._inherit(value, yes)
        self._inherit(value, no)
        return self._arithmetic(value, condition, yes, no)

    # Memory

    def _inherit(self, value: Value, origin: Value) -> None:
        if origin.type.pointer:
            array = self._arrays.setdefault(value, self._arrays[origin])
            assert array == self._arrays[origin], "In WGSL, a pointer stays within one array."

    def _at(self, pointer: Value) -> Pointer:
        return Pointer(self._arrays[pointer], self._one(pointer))

    def _moved(self, pointer: Value, index: str) -> Pointer:
        """The place so many elements on, where `index` is a `u32`."""
        array, offset = self._at(pointer)
        return Pointer(array, self._let(f"{offset} + {index} * {pointer.dtype.itemsize}u"))

    def _places(self, pointer: Value, offsets: Value) -> list[Pointer]:
        indices = (as_word(offsets.dtype, self._let(x)) for x in self._use(offsets))
        return [self._moved(pointer, index) for index in indices]

    def _op_advance(self, value: Value, pointer: Value, index: Value) -> list[str]:
        self._inherit(value, pointer)
        return [self._places(pointer, index)[0].offset]

    def _op_pointer(self, value: Value, pointer: Value) -> list[str]:
        self._inherit(value, pointer)
        return self._use(pointer)

    def _masked(self, value: Value, lanes: list[str], count: Value | None) -> list[str]:
        if not count:
            return lanes
        zero, active = literal(value.dtype, 0), self._count(count)
        return [f"select({zero}, {x}, {active} > {i})" for i, x in enumerate(lanes)]

    def _count(self, count: Value) -> str:
        assert count.dtype == I32
        return self._one(count)

    def _op_load(self, value: Value, pointer: Value, count: Value | None = None) -> list[str]:
        lanes = memory.load(self._at(pointer), value.dtype, value.lanes, value.detail, self._let)
        return self._masked(value, lanes, count)

    def _op_gather(
        self, value: Value, pointer: Value, at: Value, count: Value | None = None
    ) -> list[str]:
        places = self._places(pointer, at)
        lanes = [memory.load(x, value.dtype, 1, False, self._let)[0] for x in places]
        return self._masked(value, lanes, count)

    def _singly(self, places: Sequence[Pointer], x: Value, count: Value | None) -> str:
        pairs = zip(places, self._use(x), strict=False)
        each = [memory.store(place, x.dtype, [self._let(lane)], False) for place, lane in pairs]
        if count:
            each = [f"if {self._count(count)} > {i} {{ {one} }}" for i, one in enumerate(each)]
        return " ".join(each)

    def _op_store(self, value: Value, pointer: Value, x: Value, count: Value | None = None) -> None:
        whole = memory.store(
            self._at(pointer), x.dtype, [*map(self._let, self._use(x))], value.detail
        )
        if count:
            places = [self._moved(pointer, f"{lane}u") for lane in range(x.lanes - 1)]
            some = self._singly(places, x, count)
            whole = f"if {self._count(count)} >= {x.lanes} {{ {whole} }} else {{ {some} }}"
        self._say(whole)

    def _op_scatter(
        self, value: Value, pointer: Value, x: Value, at: Value, count: Value | None = None
    ) -> None:
        self._say(self._singly(self._places(pointer, at), x, count))

    def _op_swap_atomically(self, value: Value, pointer: Value, x: Value) -> list[str]:
        return [self._at(pointer).call(value.op.partition("_")[0], 0, self._one(x))]

    _op_raise_atomically = _op_swap_atomically


def _word(index: int) -> str:
    """An int64 among the arguments. The first vector of their block belongs to the device."""
    return f"arguments[{1 + index // 2}].{('xy', 'zw')[index % 2]}"
