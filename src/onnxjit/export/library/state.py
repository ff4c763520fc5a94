"""The library's writable memory, and the lock that guards a word of it or of a session."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxjit.devices.cpu.abi import LINE, MOST_THREADS
from onnxjit.export.library.language import STATE, Field, Record, Words, Writer, number
from onnxjit.export.library.systems import system_of
from onnxjit.export.library.systems.base import PATH_BYTES

TABLE_WORDS = 1024

_AREAS = {
    "fields": LINE,
    "pool": LINE * MOST_THREADS,
    "table": TABLE_WORDS,
    "folder": PATH_BYTES // 8,
    **dict.fromkeys(("base", "services", "allocator", "memory_info", "no_memory"), LINE),
}
"""The words of each part. All are 0 until `OrtGetApiBase` is first called."""

STATE_BYTES = 8 * sum(_AREAS.values())


class State(Record):
    lock = Field(number)
    is_ready = Field(number)
    level = Field(number)
    """The position of the level that this processor takes."""
    cores = Field(number)
    sessions = Field(number)
    process = Field(number)
    """The process that the pool's workers belong to."""
    spares = Field(number)
    spare_bytes = Field(number)
    """The first of the large blocks that wait for a tensor, and the bytes of all of them."""


def area(f: Writer, name: str) -> Words:
    before = list(_AREAS)[: list(_AREAS).index(name)]
    return Words(f.symbol(STATE, True)) + sum(map(_AREAS.__getitem__, before))


def state(f: Writer) -> State:
    return State(area(f, "fields").at)


@contextmanager
def locked(record: Record) -> Iterator[None]:
    """Holds a record's field `lock`. The body must not return."""
    f, word = record.f, record.place_of("lock").place()
    with f.loop():
        f.break_if(word.atomic("exchange", 1).eq(0))
        f.call(system_of(f).yield_function(f))
    yield
    word.atomic("exchange", 0)
