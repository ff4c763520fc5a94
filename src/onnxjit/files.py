"""Writes files whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnxjit.errors import Fail
from onnxjit.system import host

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
        host.replace(partial, path, spare=partial.with_suffix(f".old{PARTIAL}"))
    finally:
        if partial.is_file():
            partial.unlink()


@contextmanager
def saving(what: str, path: Path) -> Iterator[BinaryIO]:
    """`replacing`, for a file that the user has named, with an error that says what is lost."""
    try:
        with replacing(path) as file:
            yield file
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Fail(f"Cannot save {what} to {str(path)!r}: {cause}.") from error
