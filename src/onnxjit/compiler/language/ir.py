"""The kernel language: typed values, and structured statements that renderers translate.

Python's operators on values record instructions in the function being built. A scalar that meets
a vector is repeated, and a Python number takes the other operand's type.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from onnxjit.compiler.dtypes import BOOL, F32, I64, U16
from onnxjit.plan.records import DType

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


class Type(NamedTuple):
    """A scalar, a vector or a pointer of the kernel language."""

    dtype: DType
    lanes: int = 1
    pointer: bool = False
    shared: bool = False
    """Whether a pointer is into a work-group's local memory."""


class Span(NamedTuple):
    """The lanes of a memory access. If `active` is given, only so many touch memory."""

    lanes: int
    active: Value | None = None
    aligned: bool = False
    """Whether the address is a multiple of the vector's size, which a GPU's wide loads need."""


SCALAR = Span(1)


@dataclass(eq=False)
class Loop:
    """Repeats its body until a `break` instruction's condition holds."""

    body: list[Statement] = field(default_factory=list)
    is_main: bool = False
    """Whether it is the main loop of a GPU's kernel, which is not to be unrolled."""


@dataclass(eq=False)
class Branch:
    condition: Value
    then: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


Statement: TypeAlias = "Value | Loop | Branch"


@dataclass(eq=False, repr=False)
class Function:
    """A list of statements under construction.

    A kernel is called by the pool, with buffers, scalars, a range of items and scratch memory.
    A routine takes the parameters that it uses. Any other function takes and returns int64s, by
    the C convention.

    `index` is the type that the function counts in. Signed arithmetic must not overflow.
    `builtins` are the math functions that the device brings, and that need not be spelled out.
    """

    name: str
    arity: int | None = None
    index: DType = I64
    builtins: frozenset[str] = frozenset()
    is_routine: bool = False
    is_quick: bool = False
    """Whether the time to compile it matters more than the time that it runs."""

    def __post_init__(self) -> None:
        self.index_type = Type(self.index)
        self.body: list[Statement] = []
        self.block = self.body
        self.prologue: list[Value] = []
        """Parameters and variables, which are in scope everywhere."""

    def emit(self, op: str, type: Type, *args: Value, detail: Any = None) -> Value:
        value = Value(self, op, type, args, detail)
        self.block.append(value)
        return value

    def const(self, number: Operand, dtype: DType | None = None, lanes: int = 1) -> Value:
        if isinstance(number, Value):
            return number.splat(lanes) if lanes > 1 else number
        is_index = lanes == 1 and (dtype is None or dtype is self.index)
        type = self.index_type if is_index else Type(self.index if dtype is None else dtype, lanes)
        return Value(self, "const", type, (), number)


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_COMPARISONS = ("eq", "ne", "lt", "le")


def _binary(op: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.apply(op, b)


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.like(b).apply(op, a)


class Value:
    """The result of one instruction. `detail` holds whatever is not a value."""

    __slots__ = ("args", "detail", "dtype", "function", "known", "lanes", "op", "type")

    def __init__(
        self, function: Function, op: str, type: Type, args: tuple[Value, ...], detail: Any
    ) -> None:
        self.function, self.op, self.type = function, op, type
        self.args, self.detail = args, detail
        self.dtype, self.lanes = type.dtype, type.lanes
        self.known = int(detail) if op == "const" and type == function.index_type else None
        """The value of a constant index."""

    # Arithmetic

    def like(self, number: Operand) -> Value:
        return self.function.const(number, self.dtype)

    def apply(self, op: str, *others: Operand) -> Value:
        """An instruction whose operands share a type. `min` and `max` keep `self` if unordered."""
        function, type, args, is_mixed = self.function, self.type, [self], False
        for other in others:
            args.append(x := other if isinstance(other, Value) else self.like(other))
            if x.type != type:
                assert x.dtype == self.dtype and not x.type.pointer, op
                is_mixed = True
        assert not type.pointer, op
        if len(args) == 2 and (simpler := _simplified(op, *args)):
            return simpler
        if is_mixed:
            type = max(x.type for x in args)  # which is that with the most lanes
            args = [x.splat(type.lanes) for x in args]
        return function.emit(op, Type(BOOL, type.lanes) if op in _COMPARISONS else type, *args)

    def __add__(self, other: Operand) -> Value:
        if not self.type.pointer:
            return self.apply("add", other)
        index = self.function.const(other)
        return self if index.known == 0 else self.function.emit("advance", self.type, self, index)

    __radd__ = __add__
    __sub__ = _binary("sub")
    __rsub__ = _reflected("sub")
    __mul__ = __rmul__ = _binary("mul")
    __truediv__ = _binary("div")
    """Divides. Integers round toward zero, and the divisor must not trap."""
    __rtruediv__ = _reflected("div")
    __floordiv__ = _binary("index_div")
    """Divides indices, which are never negative."""
    __and__ = _binary("and")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _reflected("lt")
    __ge__ = _reflected("le")
    eq = _binary("eq")
    ne = _binary("ne")
    min = _binary("min")
    max = _binary("max")

    def __mod__(self, other: Index) -> Value:
        return self - self // other * other

    def __or__(self, other: Operand) -> Value:
        return self.apply("or", other)

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __invert__(self) -> Value:
        return self.apply("xor", -1)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        if self.dtype.kind != "f":
            return self * factor + addend
        return self.apply("fma", factor, addend)

    def dot(self, words: Value, right: Value, left: DType) -> Value:
        """Adds to each lane the products of the narrow numbers in that lane of `words`, which are
        of type `left`, with as many neighbours in `right`. Float sums take the bits of bfloat16
        numbers. `uint4` stands for bytes below 16, whose sums may be int16. For the CPU."""
        return self.function.emit("dot", self.type, self, words, right, detail=left)

    def matrix_product(self, rows: Value, columns: Value) -> Value:
        """Adds the products of two rows by two columns, of 8 bytes each, to four sums. For Arm."""
        return self.function.emit("matrix_product", self.type, self, rows, columns)

    def round_bfloat16(self) -> Value:
        """The bits of the nearest bfloat16 that is not subnormal, by the device's instruction."""
        return self.function.emit("round_bfloat16", Type(U16, self.lanes), self)

    def widen_half(self) -> Value:
        """The float32 for the bits of a float16, on a device that has the instruction."""
        return self.function.emit("widen_half", Type(F32, self.lanes), self)

    def select(self, yes: Operand, no: Operand) -> Value:
        typed = next((x for x in (yes, no) if isinstance(x, Value)), self.function.const(0))
        args = [self, typed.like(yes), typed.like(no)]
        lanes = max(arg.lanes for arg in args)
        result = typed.type._replace(lanes=lanes)
        return self.function.emit("select", result, *(arg.splat(lanes) for arg in args))

    def to(self, dtype: DType) -> Value:
        """Converts the number. A float saturates on its way to an integer, and NaN gives 0."""
        if dtype == self.dtype:
            return self
        return self.function.emit("convert", Type(dtype, self.lanes), self)

    def bits(self, dtype: DType) -> Value:
        """Reads the same bits as another type. On the CPU, that may have another size."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return (
            self if dtype == self.dtype else self.function.emit("bitcast", Type(dtype, lanes), self)
        )

    # Vectors

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1
        if self.op == "const":
            return self.function.const(self.detail, self.dtype, lanes)
        return self.function.emit("splat", Type(self.dtype, lanes), self)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes at `picks`, counting on into `other`."""
        result = Type(self.dtype, len(picks))
        return self.function.emit("shuffle", result, self, other or self, detail=tuple(picks))

    def permute(self, picks: Value) -> Value:
        """The words at `picks`, which count modulo the lanes. For a register of AVX2, or for two
        of AVX-512."""
        return self.function.emit("permute", Type(self.dtype, picks.lanes), self, picks)

    def lane(self, index: int) -> Value:
        return self.shuffle([index]) if self.lanes > 1 else self

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combines halves until `lanes` are left."""
        value = self
        while (half := value.lanes // 2) >= lanes:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value

    def compress(self, mask: Value) -> Value:
        """The integers where the mask is true, in order, and then anything. For the CPU."""
        return self.function.emit("compress", self.type, self, mask)

    def pinned(self, *kept: Value) -> Value:
        """The same vector, which the back end computes before all that is written later, and not in
        the registers of `kept`. For x86."""
        return self.function.emit("pinned", self.type, self, *kept)

    def bit_mask(self) -> Value:
        """An int64 with a bit for each lane that is true, the first lowest. For the CPU."""
        return self.function.emit("bit_mask", Type(I64), self)

    # Memory

    def pointer(self, dtype: DType) -> Value:
        """This pointer or address, as a pointer to `dtype`."""
        return self.function.emit("pointer", Type(dtype, 1, True, self.type.shared), self)

    def address(self) -> Value:
        return self.function.emit("address", Type(I64), self)

    def load(self, span: Span = SCALAR, offsets: Value | None = None) -> Value:
        """Consecutive elements, or those at a vector of offsets. Unused lanes read as 0."""
        args = [arg for arg in (offsets and offsets.splat(span.lanes), span.active) if arg]
        op = "gather" if offsets else "load"
        return self.function.emit(
            op, Type(self.dtype, span.lanes), self, *args, detail=span.aligned
        )

    def store(self, value: Operand, span: Span | None = None, offsets: Value | None = None) -> None:
        stored = self.function.const(value, self.dtype)
        assert stored.dtype == self.dtype
        lanes, count, aligned = span or Span(stored.lanes)
        args = [arg for arg in (offsets, count) if arg]
        op = "scatter" if offsets else "store"
        self.function.emit(op, self.type, self, stored.splat(lanes), *args, detail=aligned)

    def prefetch(self, to_write: bool = False) -> None:
        """Asks for the cache line. The address need not be valid. `to_write` also takes the line
        from other cores, which a store would otherwise wait for."""
        self.function.emit("prefetch", self.type, self, detail=to_write)

    def atomic(self, op: str, *operands: Index) -> Value:
        """A sequentially consistent `load`, `add`, `exchange` or `compare`. Gives the old value."""
        return self.function.emit(f"atomic_{op}", Type(I64), self, *map(self.like, operands))


def _simplified(op: str, a: Value, b: Value) -> Value | None:
    """Drops zeros and ones from index arithmetic, which is cheaper here than in the back end."""
    if a.known is None and b.known is None:
        return None
    if a.known is not None and b.known is not None and op in _FOLDS:
        folded = _FOLDS[op](a.known, b.known)
        return a.like(folded) if abs(folded) < 1 << (8 * a.dtype.itemsize - 1) else None
    if op in ("add", "mul") and a.known is not None:
        a, b = b, a
    if b.known == (0 if op in ("add", "sub") else 1) and op in ("add", "sub", "mul", "index_div"):
        return a
    return b if op == "mul" and b.known == 0 else None
