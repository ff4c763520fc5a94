"""Registers the functions of ONNX Runtime's table. Each checks its pointers first."""

from __future__ import annotations

from collections.abc import Callable

from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import (
    Chars,
    Int,
    Native,
    Operand,
    Pointer,
    Record,
    Words,
    Writer,
)
from onnxjit.export.library.messages import (
    Error,
    Message,
    compose,
    new_message,
    release_message,
    say,
)
from onnxjit.export.library.names import gives_status

ENTRIES: dict[str, Native] = {}


class _Entry(Native):
    """A parameter that is annotated as a `Pointer` must not be null."""

    def __init__(self, body: Callable[..., Operand | None], name: str) -> None:
        super().__init__(body)
        self._name = name

    def write(self, f: Writer) -> None:
        for position, kind in enumerate(self.kinds):
            if isinstance(kind, type) and issubclass(kind, Pointer):
                with f.when(f.argument(position).eq(0)):
                    is_told = gives_status(self._name)
                    f.leave(_is_null(f, self._name, position + 1) if is_told else 0)
        super().write(f)


@Native
def _is_null(f: Writer, name: Chars, position: Value) -> Message:
    return compose(f, Error.INVALID_ARGUMENT, "Argument ", position, " of ", name, " is null.")


def entry(*names: str) -> Callable[[Callable[..., Operand | None]], Native]:
    def register(body: Callable[..., Operand | None]) -> Native:
        ENTRIES.update({name: _Entry(body, name) for name in names})
        return ENTRIES[names[0]]

    return register


def getter(name: str, record: type[Record], field: str, out: type[Words] = Words) -> None:
    """An entry that gives one field of its first argument through its second."""

    def get(f: Writer, handle: Pointer, target: Pointer) -> None:
        out(target.at)[0] = getattr(record(handle.at), field)

    entry(name)(get)


def constant(name: str, answer: int, out: type[Words] = Words) -> None:
    def get(f: Writer, handle: Pointer, target: Pointer) -> None:
        out(target.at)[0] = answer

    entry(name)(get)


@Native
def _missing(f: Writer, name: Chars) -> Message:
    cause = " is not implemented in a library from `onnxjit export`."
    return compose(f, Error.NOT_IMPLEMENTED, name, cause)


@Native
def does_nothing(f: Writer) -> None:
    pass


def not_implemented(name: str) -> Native:
    """A function that has no status to give returns null."""

    def write(f: Writer) -> Value:
        return _missing(f, name)

    return Native(write) if gives_status(name) else does_nothing


@entry("CreateStatus")
def _create_status(f: Writer, code: Int, given: Value) -> Message:
    text = Chars(given.eq(0).select(f.word(""), given))
    return say(Message(new_message(f, code, f.c("strlen", text))), text)


@entry("GetErrorCode")
def _get_error_code(f: Writer, status: Message) -> Value:
    return status.code


@entry("GetErrorMessage")
def _get_error_message(f: Writer, status: Message) -> Chars:
    return status.text


ENTRIES["ReleaseStatus"] = release_message
