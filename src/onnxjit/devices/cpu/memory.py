"""Memory straight from the operating system, which gets it back as soon as it is dropped."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from typing import Any

import numpy as np

from onnxjit.devices import base
from onnxjit.errors import Fail
from onnxjit.plan.records import Array
from onnxjit.system import host
from onnxjit.system.base import Pages, start_of

_HUGE_PAGE = 2 << 20
_SMALL = _HUGE_PAGE // 8
"""A block below this is not worth a huge page."""


def address_of(array: Array) -> int:
    """It takes a microsecond, so runs bind their arrays natively."""
    return array.ctypes.data


def map_pages(size: int) -> mmap.mmap:
    try:
        return host.map_pages(size)
    except (OSError, OverflowError) as error:
        raise _out_of_memory(size) from error


def _out_of_memory(size: int) -> Fail:
    return Fail(f"Out of memory: cannot allocate {size:,} bytes.")


def allocate(size: int) -> Array:
    """Zeroed bytes. Large blocks ask for huge pages, which spare kernels most TLB misses."""
    if size < _HUGE_PAGE // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(map_pages(max(size, 1)), np.uint8)
    size += -size % _HUGE_PAGE
    pages = map_pages(size + _HUGE_PAGE)
    with contextlib.suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size, -start_of(pages) % _HUGE_PAGE)


class Memory(base.Memory):
    def __init__(self, content: Array) -> None:
        self.bytes, self.size = content, content.size

    @property
    def handle(self) -> int:
        return address_of(self.bytes)

    def read(self, target: Array) -> None:
        target[:] = self.bytes[: target.size]

    def write(self, source: Array) -> None:
        self.bytes[: source.size] = source


class GrowableBlock:
    """A block that is replaced when it is too small. Its contents do not carry over."""

    def __init__(self) -> None:
        self.bytes: Array = np.empty(0, np.uint8)
        self._address = self.limit = 0
        """The least size that does not fit."""
        self._reserved: Pages | None = None
        self._room = 0

    def reserve(self, size: int) -> int:
        """Returns the block's address."""
        if size > self.bytes.size:
            self.bytes, self.limit = np.empty(0, np.uint8), 0
            # Each move makes a run fault all pages in again, so there is room to grow.
            # Untouched pages take only address space, but each concurrent run has its own.
            room = 4 * size if size < _SMALL else max(2 * size, _HUGE_PAGE)
            try:
                self.bytes = self._grown(size, room)
            except (Fail, OSError):
                self._reserved, self._room = None, 0
                self.bytes = allocate(size)
            self._address, self.limit = address_of(self.bytes), self.bytes.size + 1
        return self._address

    def _grown(self, size: int, room: int) -> Array:
        """Where the system charges for untouched pages, the room is only reserved."""
        if size > self._room:
            self._reserved, self._room = None, room
            self._reserved = host.reserve(room)
        if not self._reserved:
            self._room = 0
            return allocate(room)
        host.commit(self._reserved.address, size)
        content: Any = (ctypes.c_uint8 * size).from_address(self._reserved.address)
        content.owner = self._reserved.owner
        return np.frombuffer(content, np.uint8)


class Cell:
    """The memory of a value that outlives a segment. Most are small, so they lie on the heap."""

    def __init__(self) -> None:
        self.bytes: Array = np.empty(0, np.uint8)
        self.limit = 0
        """The least size that does not fit."""

    def reserve(self, size: int, extends: bool) -> int:
        """Returns the cell's address. If the value `extends` the last one, the bytes stay."""
        if size > self.bytes.size:
            room = max(size, self.bytes.size * 3 // 2)
            try:
                larger = np.empty(room, np.uint8) if room < _SMALL else allocate(room)
            except ValueError as error:
                raise MemoryError from error
            if extends:
                larger[: self.bytes.size] = self.bytes
            self.bytes = larger
        self.limit = self.bytes.size + 1
        return address_of(self.bytes)
