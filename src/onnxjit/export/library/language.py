"""Adds to the kernel language what a library needs: records, text, imports and function calls.

All that functions pass and records hold are int64s. A `Pointer` only says what lies at one.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Self, TypeAlias, TypeVar

from onnxjit.compiler.dtypes import I32, I64, U8
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.plan.records import DType

if TYPE_CHECKING:
    from onnxjit.devices.cpu.levels import Platform

STATE, TEXTS, CATALOG, KERNELS = (f"onnxjit_{x}" for x in ("state", "texts", "catalog", "kernels"))
"""The symbols of the library's writable memory, of its constants, and of the models' code."""
IMPORT = "onnxjit_import_"
"""With a function's name, the symbol of the word in which the system's loader puts its address."""

Operand: TypeAlias = "Value | Pointer | Native | int | str"
Int: TypeAlias = Annotated[Value, I32]
"""A parameter that is C's `int` or an enumeration, whose upper half may hold anything."""


class Blob:
    """Constant bytes, of which equal ones are kept once."""

    def __init__(self) -> None:
        self.content, self._offsets = bytearray(), dict[bytes, int]()

    def add(self, item: bytes | str) -> int:
        item = item.encode(errors="replace") + b"\0" if isinstance(item, str) else item
        if item not in self._offsets:
            self._offsets[item] = len(self.content)
            self.content += item + bytes(-len(item) % 8)
        return self._offsets[item]


class Unit:
    """The functions of one library. Each is written when another first names it."""

    def __init__(self, platform: Platform, math: tuple[str, ...] = ()) -> None:
        self.platform, self.math = platform, math
        """The functions of C's math library that the plans' bytecode calls."""
        self.texts, self.imports = Blob(), set[str]()
        self.functions: dict[Native, Writer] = {}

    def need(self, native: Native) -> str:
        if native not in self.functions:
            f = self.functions[native] = Writer(f"library_{len(self.functions)}", native.arity)
            f.unit = self
            native.write(f)
        return self.functions[native].name


class Writer(Code):
    """A function under construction."""

    unit: Unit

    def word(self, x: Operand) -> Value:
        """Text and functions give their addresses."""
        if isinstance(x, str):
            return self.constant(x)
        if isinstance(x, Native):
            return self.symbol(self.unit.need(x))
        return x.at if isinstance(x, Pointer) else self.const(x).to(I64)

    def constant(self, content: bytes | str) -> Value:
        return self.symbol(TEXTS, True) + self.unit.texts.add(content)

    def imported(self, name: str) -> Value:
        self.unit.imports.add(name)
        return Words(self.symbol(IMPORT + name, True))[0]

    def c(self, name: str, *arguments: Operand, result: DType = I64) -> Value:
        """Calls a function of the system."""
        return self.call(self.imported(name), *map(self.word, arguments), result=result).to(I64)

    def local(self, words: int) -> Words:
        """Zeros on the stack."""
        return Words(self.var(self.const(0, I64, max(words, 2))).pointer().address())

    def give(self, result: Operand, condition: Value) -> None:
        """Returns a result if the condition holds."""
        with self.when(condition):
            self.leave(self.word(result))

    def check(self, status: Value) -> None:
        """Returns a status that tells of an error."""
        self.give(status, status.ne(0))

    def same_text(self, a: Operand, b: Operand) -> Value:
        return self.c("strcmp", a, b, result=I32).eq(0)


def writer_of(x: Value) -> Writer:
    assert isinstance(x.function, Writer)
    return x.function


class Native:
    """Decorates the Python function that writes a native one, and calls that.

    Its parameters follow the `Writer`, and arrive as their annotations say.
    """

    def __init__(self, body: Callable[..., Operand | None]) -> None:
        self._body = body
        _, *parameters = inspect.signature(body, eval_str=True).parameters.values()
        self.kinds = [parameter.annotation for parameter in parameters]
        self.arity = len(self.kinds)

    def __call__(self, f: Writer, *arguments: Operand) -> Value:
        assert len(arguments) == self.arity, self._body
        return f.call(f.unit.need(self), *map(f.word, arguments))

    def write(self, f: Writer) -> None:
        def typed(x: Value, kind: Any) -> Any:
            return x.to(I32).to(I64) if kind == Int else x if kind is Value else kind(x)

        arguments = [typed(f.argument(n), kind) for n, kind in enumerate(self.kinds)]
        if (result := self._body(f, *arguments)) is not None:
            f.leave(f.word(result))


class Pointer:
    def __init__(self, at: Value) -> None:
        self.at, self.f = at, writer_of(at)

    @property
    def is_null(self) -> Value:
        return self.at.eq(0)

    @property
    def exists(self) -> Value:
        return self.at.ne(0)


class Words(Pointer):
    """An array of integers."""

    DTYPE: ClassVar[DType] = I64

    def place(self, index: Index = 0) -> Value:
        return self.at.pointer(self.DTYPE) + index

    def __getitem__(self, index: Index) -> Value:
        return self.place(index).load().to(I64)

    def __setitem__(self, index: Index, x: Operand) -> None:
        self.place(index).store(self.f.word(x).to(self.DTYPE))

    def __add__(self, index: Index) -> Self:
        return type(self)(self.at + index * self.DTYPE.itemsize)


class Ints(Words):
    DTYPE = I32


class Chars(Words):
    DTYPE = U8


class Record(Pointer):
    """A word for each `Field` of the class, in order."""

    WORDS: ClassVar[int] = 0

    @property
    def end(self) -> Value:
        """The address of what is stored right behind it."""
        return self.at + 8 * self.WORDS

    def __getitem__(self, index: Index) -> Self:
        return type(self)(self.at + index * (8 * self.WORDS))

    def place_of(self, field: str) -> Words:
        return Words(self.at) + int(inspect.getattr_static(self, field).index)

    @classmethod
    def packed(cls, blob: Blob, **fields: Any) -> bytes:
        """The bytes of a constant record. What it points to goes into the blob."""
        own = {name: x for name, x in vars(cls).items() if isinstance(x, Field)}
        assert own.keys() == fields.keys(), cls
        return packed_words(*(x.packed(blob, fields[name]) for name, x in own.items()))


def packed_words(*numbers: int) -> bytes:
    return b"".join((int(x) % 2**64).to_bytes(8, "little") for x in numbers)


_T = TypeVar("_T")
_R = TypeVar("_R", bound=Record)


def number(x: Value) -> Value:
    return x


class Field(Generic[_T]):
    def __init__(self, kind: Callable[[Value], _T]) -> None:
        self._kind = kind

    def __set_name__(self, owner: type[Record], name: str) -> None:
        self.index = owner.WORDS
        owner.WORDS += 1

    def __get__(self, record: Record, owner: object = None) -> _T:
        return self._kind(Words(record.at)[self.index])

    def __set__(self, record: Record, x: Operand) -> None:
        Words(record.at)[self.index] = x

    def packed(self, blob: Blob, given: Any) -> int:
        return int(given)


class Link(Field[_T]):
    """A field of the catalog that points to text or bytes there. It holds their offset."""

    def __init__(self, kind: Callable[[Value], _T]) -> None:
        super().__init__(lambda x: kind(writer_of(x).symbol(CATALOG, True) + x))

    def packed(self, blob: Blob, given: Any) -> int:
        return blob.add(given)


class Items(Pointer, Generic[_T]):
    """A count, and then so many items."""

    def __init__(self, at: Value, first: Callable[[Value], Any]) -> None:
        super().__init__(at)
        self.count, self.items = Words(at)[0], first(at + 8)

    def __getitem__(self, index: Index) -> _T:
        item: _T = self.items[index]
        return item

    def numbered(self) -> Iterator[tuple[Value, _T]]:
        return ((index, self[index]) for index in self.f.range(0, self.count))

    def __iter__(self) -> Iterator[_T]:
        return (item for _, item in self.numbered())


class Numbers(Link[Items[Value]]):
    def __init__(self) -> None:
        super().__init__(lambda at: Items(at, Words))

    def packed(self, blob: Blob, given: Any) -> int:
        return blob.add(packed_words(len(given), *given))


class Many(Link[Items[_R]]):
    """A list of records, which is packed from a list of their fields."""

    def __init__(self, record: type[_R]) -> None:
        super().__init__(lambda at: Items(at, record))
        self._record = record

    def packed(self, blob: Blob, given: Any) -> int:
        rows = [self._record.packed(blob, **fields) for fields in given]
        return blob.add(packed_words(len(rows)) + b"".join(rows))
