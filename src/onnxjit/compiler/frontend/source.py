"""Reads a model's bytes and its external data, at first and again for each later variant."""

from __future__ import annotations

import os
import stat
import weakref
from pathlib import Path, PurePath
from typing import BinaryIO

from onnxjit.errors import Fail, InvalidArgument, InvalidGraph, NoSuchFile, printable

_HELD_FILES = 16
"""Some exporters write a file for each tensor, and descriptors are scarce."""


class Source:
    """Where a model came from.

    Large weights are not kept beside their packed form, so a variant reads them again. Files
    are held open for that, which outlasts their deletion, and a changed file is refused.
    """

    def __init__(self, model: bytes | Path) -> None:
        self._content = model if isinstance(model, bytes) else None
        self._path = None if isinstance(model, bytes) else model.absolute()
        self._held: dict[Path, BinaryIO] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        weakref.finalize(self, _close_all, self._held)

    def __str__(self) -> str:
        return printable(str(self._path)) if self._path else "the model's bytes"

    def content(self) -> bytes:
        if self._path is None:
            return self._content or b""
        return self._read(self._path, 0, None)

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        """Part of a file in the model's folder."""
        if self._path is None:
            raise InvalidArgument(
                f"The model keeps weights in {location!r}. Load it by its path, not from bytes."
            )
        path = self._path.parent / location
        if path not in self._held:
            # In Hugging Face's cache, a model and its data are links into one folder of blobs.
            homes = (self._path.parent.resolve(), self._path.resolve().parent)
            if not stays_inside(location) or not any(map(path.resolve().is_relative_to, homes)):
                raise InvalidGraph(f"External data {location!r} is outside the folder of {self}.")
        return self._read(path, offset, length)

    def _read(self, path: Path, offset: int, length: int | None) -> bytes:
        name = printable(str(path))
        try:
            if path not in self._held and not stat.S_ISREG(path.stat().st_mode):
                raise InvalidArgument(f"{name} is not a file.")
            file = self._held.get(path) or path.open("rb", buffering=0)
            if len(self._held) < _HELD_FILES:
                self._held[path] = file
            try:
                return self._read_open(file, path, offset, length)
            finally:
                if path not in self._held:
                    file.close()
        except FileNotFoundError:
            role = "" if path == self._path else f" It holds weights of {self}."
            raise NoSuchFile(f"{name} does not exist.{role}") from None
        except OSError as error:
            raise Fail(f"Cannot read {name}: {error.strerror}.") from error

    def _read_open(self, file: BinaryIO, path: Path, offset: int, length: int | None) -> bytes:
        name, status = printable(str(path)), os.fstat(file.fileno())
        stamp = (status.st_size, status.st_mtime_ns)
        if self._stamps.setdefault(path, stamp) != stamp:
            raise Fail(
                f"{name} has changed since it was loaded, and these inputs need the model "
                "compiled again. Create a new InferenceSession."
            )
        left = status.st_size - offset if length is None else length
        if offset < 0 or left < 0 or offset + left > status.st_size:
            raise InvalidGraph(f"{name} is truncated: the model needs bytes past its end.")
        parts = []
        while left and (part := _read_at(file, offset, left)):
            parts.append(part)
            offset, left = offset + len(part), left - len(part)
        return b"".join(parts)


def _read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    if hasattr(os, "pread"):  # forked processes share the file's position
        return os.pread(file.fileno(), min(length, 1 << 30), offset)
    file.seek(offset)
    return file.read(length)


def stays_inside(location: str) -> bool:
    path = PurePath(location)
    return not (path.anchor or ".." in path.parts or "\0" in location)


def _close_all(files: dict[Path, BinaryIO]) -> None:
    for file in files.values():
        file.close()
