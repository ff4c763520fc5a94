"""Statuses, and the other texts that the library puts together."""

from __future__ import annotations

import enum
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.language.ir import Index, Value
from onnxjit.export.library.language import (
    Chars,
    Field,
    Native,
    Record,
    Words,
    Writer,
    number,
    writer_of,
)
from onnxjit.export.library.state import area
from onnxjit.export.library.systems import numerals
from onnxjit.export.library.systems.base import PATH_BYTES


class Error(enum.IntEnum):
    """ONNX Runtime's codes."""

    FAIL, INVALID_ARGUMENT, NO_SUCH_FILE = 1, 2, 3
    NOT_IMPLEMENTED = 9


class Message(Record):
    """An `OrtStatus`. What does not fit into its room is left out."""

    code = Field(number)
    text = Field(Chars)
    length = Field(number)
    room = Field(number)


class Quoted(NamedTuple):
    """A name or path that the caller gave."""

    text: Chars


class Sizes(NamedTuple):
    rank: Value
    sizes: Words


Part: TypeAlias = str | Chars | Quoted | Sizes | Value


def no_memory(f: Writer) -> Message:
    """The one status that needs no allocation."""
    return Message(area(f, "no_memory").at)


def set_up(f: Writer) -> None:
    no_memory(f).code, no_memory(f).text = Error.FAIL, "Out of memory."


def compose(f: Writer, code: Index, *parts: Part) -> Message:
    return say(Message(new_message(f, code, PATH_BYTES - 1)), *parts)


def say(message: Message, *parts: Part) -> Message:
    f = message.f
    for part in parts:
        if isinstance(part, Quoted):
            _add_quoted(f, message, part.text)
        elif isinstance(part, Sizes):
            _add_sizes(f, message, *part)
        else:
            (_add_number if isinstance(part, Value) else _add_text)(f, message, part)
    return message


def refuse(condition: Value, *parts: Part, code: Error = Error.INVALID_ARGUMENT) -> None:
    """Returns a status if the condition holds."""
    f = writer_of(condition)
    with f.when(condition):
        f.leave(compose(f, code, *parts).at)


def allocated(f: Writer, size: Index) -> Value:
    """Zeroed memory from the heap. Without it, the function returns a status."""
    f.give(no_memory(f), (start := f.c("calloc", 1, size)).eq(0))
    return start


@Native
def new_message(f: Writer, code: Value, room: Value) -> Message:
    message = Message(allocated(f, 8 * Message.WORDS + room + 1))
    message.code, message.text, message.room = code, message.end, room
    return message


@Native
def release_message(f: Writer, message: Message) -> None:
    with f.when(message.at.ne(no_memory(f).at)):
        f.c("free", message)


@Native
def _add_text(f: Writer, message: Message, text: Chars) -> None:
    count = f.c("strlen", text).min(message.room - message.length)
    f.c("memmove", message.text + message.length, text, count)
    with f.when(count > 0):
        message.length += count


@Native
def _add_quoted(f: Writer, message: Message, text: Chars) -> None:
    """Control characters could steer the terminal that shows the message."""
    start = message.length
    for at in f.range(start, say(message, "'", text, "'").length):
        with f.when(message.text[at] < ord(" ")):
            message.text[at] = ord("?")


@Native
def _add_number(f: Writer, message: Message, x: Value) -> None:
    _add_text(f, message, numerals.write_number(f, f.local(-(-numerals.LONGEST // 8)), x))


@Native
def _add_sizes(f: Writer, message: Message, rank: Value, sizes: Words) -> None:
    say(message, "[")
    for axis in f.range(0, rank):
        say(message, Chars(axis.eq(0).select(f.word(""), f.word(", "))), sizes[axis])
    say(message, "]")
