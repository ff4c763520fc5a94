"""Writes files whole or not at all, and reads them from any thread or forked process."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"

PACKAGE = os.path.dirname(__file__)
"""The folder of the installed package."""


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes the path's place only on success. Concurrent writers each get their own."""
    partial = path.parent / f".{os.urandom(16).hex()}{PARTIAL}"
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        if partial.is_file():
            partial.unlink()


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    """Reads from an offset without moving the file's position. It may return fewer bytes."""
    if hasattr(os, "pread"):  # forked processes share the file's position
        return os.pread(file.fileno(), min(length, 1 << 30), offset)
    file.seek(offset)
    return file.read(length)
