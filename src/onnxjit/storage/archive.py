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
from typing import Any, BinaryIO

from onnxjit.errors import InvalidProtobuf
from onnxjit.frozen import frozen
from onnxjit.parallel import parallel_map
from onnxjit.storage import digests
from onnxjit.system import host

MAGIC = b"onnxjit\n"
VERSION = 1
ALIGNMENT = 64
DIGEST_BYTES = 32

_HEAD, _TAIL = struct.Struct("<8sI"), struct.Struct(f"<Q{DIGEST_BYTES}s")
_LEAST_MAPPED = 1 << 20
_LEAST_SHARED = 1 << 19
"""From this size on, one thread hashes a piece while another writes it."""


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hash, self._offset = file, hashlib.sha256(), 0
        self._sections: dict[str, tuple[int, int]] = {}
        self._write(_HEAD.pack(MAGIC, VERSION))

    def _write(self, content: bytes | memoryview) -> None:
        steps: list[Callable[[Any], object]] = [self._hash.update, self._file.write]
        parallel_map(lambda step: step(content), steps, 1 + (len(content) >= _LEAST_SHARED))
        self._offset += len(content)

    def add(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        self._write(bytes(-self._offset % ALIGNMENT))
        start = self._offset
        for piece in pieces:
            self._write(piece)
        self._sections[name] = start, self._offset - start

    def finish(self, about: Mapping[str, Any]) -> bytes:
        """Writes the index and the digest, and returns the digest."""
        self._write(index := json.dumps({"sections": self._sections, "about": about}).encode())
        self._write(struct.pack("<Q", len(index)))
        self._file.write(digest := self._hash.digest())
        return digest


@frozen()
class Archive:
    sections: Mapping[str, memoryview]
    """The sections by name.

    Those of a large file are mapped, and so shared with other processes.
    """
    about: Mapping[str, Any]
    digest: memoryview
    """The digest at the file's end. In a mapped file it changes if the file is overwritten."""


def read(file: BinaryIO, verify: bool = True) -> Archive:
    """Reads an archive. It raises `InvalidProtobuf` with the cause, or `OSError`."""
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
    is_small = size < _LEAST_MAPPED
    whole = memoryview(host.read_at(file, 0, size)) if is_small else host.map_file(file, size)
    try:
        length, digest = _TAIL.unpack(whole[-_TAIL.size :])
        if verify and digests.of_file(file, size - DIGEST_BYTES) != digest:
            raise damaged
        index = json.loads(bytes(whole[-_TAIL.size - min(length, size) : -_TAIL.size]))
        sections = {name: whole[at : at + n] for name, (at, n) in index["sections"].items()}
        return Archive(sections, dict(index["about"]), whole[-DIGEST_BYTES:])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error):
        raise damaged from None
