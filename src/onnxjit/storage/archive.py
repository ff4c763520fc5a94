"""The file that holds plans, in the cache and for deployment. Numbers are little-endian.

8 bytes    `MAGIC`
u32        the format version
sections   each at a multiple of 64 bytes
JSON       {"sections": {name: [offset, length]}, "about": {...}}
u64        the length of that JSON
32 bytes   the SHA-256 of everything before them
"""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from onnxjit.errors import InvalidProtobuf
from onnxjit.frozen import frozen
from onnxjit.parallel import parallel_map
from onnxjit.storage import digests
from onnxjit.storage.pinned import PinnedFile, read_fully
from onnxjit.system import descriptors, host

MAGIC = b"onnxjit\n"
VERSION = 1
ALIGNMENT = 64
DIGEST_BYTES = 32

_HEAD, _TAIL = struct.Struct("<8sI"), struct.Struct(f"<Q{DIGEST_BYTES}s")
_LEAST_MAPPED = _PIECE = 1 << 20
_HUGE_PAGE = 2 << 20
"""Linux caches a file in pages as large as its writes, and can map them so. Huge ones spare a
start most of its page faults, and kernels most of their TLB misses."""


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash, self._offset = file, hashlib.sha256(), 0
        self._sections: dict[str, tuple[int, int]] = {}
        self._waiting = bytearray()
        self._write(_HEAD.pack(MAGIC, VERSION))

    def _write(self, content: bytes | memoryview) -> None:
        view = memoryview(content).cast("B") if len(content) else memoryview(b"")
        self._offset += len(view)
        self._waiting += view[: (room := _HUGE_PAGE - len(self._waiting))]
        if len(view) >= room:
            end = len(view) - (len(view) - room) % _HUGE_PAGE
            self._flush(view[room:end])
            self._waiting += view[end:]

    def _flush(self, more: memoryview | bytes = b"") -> None:
        """One thread hashes while another writes."""
        steps: list[Callable[[Any], object]] = [self._hash.update, self._file.write]
        pieces, self._waiting = (self._waiting, more), bytearray()
        threads = 1 + (len(pieces[0]) == _HUGE_PAGE)
        parallel_map(lambda step: list(map(step, pieces)), steps, threads)

    def add(self, name: str, pieces: Iterable[bytes | memoryview]) -> int:
        """Returns the section's offset."""
        self._write(bytes(-self._offset % ALIGNMENT))
        start = self._offset
        for piece in pieces:
            self._write(piece)
        self._sections[name] = start, self._offset - start
        return start

    def finish(self, about: Mapping[str, Any]) -> bytes:
        """Writes the index and the digest, and returns the digest."""
        self._write(index := json.dumps({"sections": self._sections, "about": about}).encode())
        self._write(struct.pack("<Q", len(index)))
        self._flush()
        self._file.write(digest := self._hash.digest())
        return digest

    def mapped(self, file: BinaryIO) -> Mapping[str, Section] | None:
        """The sections in the finished file, opened anew, if it is large and safe to map."""
        if self._offset < _LEAST_MAPPED:
            return None
        if not (whole := host.map_file(file, self._offset + DIGEST_BYTES)):
            return None
        return {name: Section(_slicing(whole), *span) for name, span in self._sections.items()}


_Read: TypeAlias = Callable[[int, int], memoryview]
"""Gives so many bytes of a file from an offset. Those of a section are aligned in memory."""


@frozen()
class Section:
    """A part of an archive. It gives the bytes that it had on opening, or raises `Error`."""

    file: _Read
    start: int
    size: int

    @staticmethod
    def of(content: memoryview) -> Section:
        return Section(_slicing(content.toreadonly()), 0, len(content))

    def read(self, offset: int = 0, length: int | None = None) -> memoryview:
        left = self.size - offset
        return self.file(self.start + offset, left if length is None else min(length, left))

    @property
    def digest(self) -> bytes:
        return digests.of_pieces(self.read(at, _PIECE) for at in range(0, self.size, _PIECE))


@frozen()
class Archive:
    sections: Mapping[str, Section]
    about: Mapping[str, Any]


def read(file: BinaryIO, verify: bool = True, path: Path | None = None) -> Archive:
    """Reads an archive. It raises `InvalidProtobuf` with the cause, or `OSError`.

    A file outside the cache comes with its `path`. Without `verify`, only `about` is of use.
    """
    size = os.fstat(file.fileno()).st_size
    head = host.read_at(file, 0, _HEAD.size)
    if not head:
        raise InvalidProtobuf("it is empty. Save it again")
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise InvalidProtobuf("it is not a saved plan. An ONNX model opens with InferenceSession")
    if len(head) == _HEAD.size and (version := _HEAD.unpack(head)[1]) > VERSION:
        raise InvalidProtobuf(f"it has format {version}, which needs a later onnxjit")
    damaged = InvalidProtobuf("it is truncated or damaged. Copy or save it again")
    if size < _HEAD.size + _TAIL.size:
        raise damaged
    part, actual = _held(file, size, path) if verify else (_copying(partial(read_fully, file)), b"")
    try:
        length, digest = _TAIL.unpack(part(end := size - _TAIL.size, _TAIL.size))
        if (verify and actual != digest) or length > end:
            raise damaged
        index = json.loads(bytes(part(end - length, length)))
        sections = {name: Section(part, at, n) for name, (at, n) in index["sections"].items()}
        return Archive(sections, dict(index["about"]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error):
        raise damaged from None


def _held(file: BinaryIO, size: int, path: Path | None) -> tuple[_Read, bytes]:
    """The file's content, safe from later writes, and the digest of all of it but the end.

    A large file is mapped where that is safe, and so shared with other processes. Elsewhere a saved
    file is copied a section at a time, since most sessions never read the model in it.
    """
    is_large = size >= _LEAST_MAPPED
    if is_large and (whole := host.map_file(file, size, trusts_root=not path)):
        return _slicing(whole), digests.of_file(file, size - DIGEST_BYTES)
    if is_large and path and descriptors.has_spare():
        pinned = PinnedFile(path, hold=True, trailer=DIGEST_BYTES)
        return _copying(pinned.read), pinned.digest
    state = host.state_of(file)
    whole = _copying(partial(read_fully, file))(0, size)
    known = digests.of_file(file, size - DIGEST_BYTES) if is_large else b""
    if not known or host.state_of(file) != state:
        known = hashlib.sha256(whole[:-DIGEST_BYTES]).digest()
    return _slicing(whole), known


def _slicing(whole: memoryview) -> _Read:
    return lambda offset, length: whole[offset : offset + length]


def _copying(source: Callable[[int, int], bytes]) -> _Read:
    def copy(offset: int, length: int) -> memoryview:
        pages = host.map_pages(length + 1)
        for done in range(0, length, _PIECE):
            pages.write(source(offset + done, min(_PIECE, length - done)))
        return memoryview(pages)[:length].toreadonly()

    return copy
