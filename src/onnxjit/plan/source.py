"""Reads a model's bytes and its external data, at first and again for each later variant."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import BinaryIO

from onnxjit.errors import Error, Fail, InvalidArgument, InvalidGraph, NoSuchFile, printable
from onnxjit.files import read_at
from onnxjit.plan import digests
from onnxjit.plan.sniff import TRUNCATED, mistaken

_PIECE = 1 << 24

_HELD_FILES = 16
"""Some exporters write a file for each tensor, and descriptors are scarce."""


class Source:
    """Where a model came from.

    Large weights are not kept beside their packed form, so a variant reads them again. Files
    are held open for that, which outlasts their deletion, and a changed file is refused.

    A model given as bytes finds its external data in `folder`, and a file finds it beside itself.
    """

    def __init__(self, model: bytes | Path, *, folder: Path | None = None) -> None:
        self._content = model if isinstance(model, bytes) else None
        self._path = None if isinstance(model, bytes) else model.absolute()
        self._folder = self._path.parent if self._path else folder and folder.absolute()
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
        return self._read(self._located(location), offset, length)

    def pieces(self, location: str) -> Iterator[bytes]:
        with self._opened(path := self._located(location)) as (_, size):
            for offset in range(0, size, _PIECE):
                yield self._read(path, offset, min(_PIECE, size - offset))

    def digest(self, location: str | None = None) -> bytes | None:
        """Of the model, or of a file of external data, which has none if it cannot be read."""
        if location is None and self._path is None:
            return hashlib.sha256(self.content()).digest()
        with contextlib.suppress(*[Error] * (location is not None)):
            path = self._located(location) if location is not None else self._path
            assert path
            with self._opened(path) as (file, size):
                return digests.of_file(file, size)
        return None

    def reads(self, path: Path) -> bool:
        """Whether that is the model's file, or one that it has read data from."""
        return path.resolve() in {own.resolve() for own in self._stamps}

    def _located(self, location: str) -> Path:
        if self._folder is None:
            raise InvalidArgument(
                f"The model keeps weights in {location!r}. Load it by its path, not from bytes, "
                "or set session.model_external_initializers_file_folder_path."
            )
        path = self._folder / location
        if path not in self._held:
            # In Hugging Face's cache, a model and its data are links into one folder of blobs.
            homes = [_real(self._folder), *([_real(self._path).parent] if self._path else [])]
            if not stays_inside(location) or not any(map(_real(path).is_relative_to, homes)):
                raise InvalidGraph(f"External data {location!r} is outside the folder of {self}.")
        return path

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[tuple[BinaryIO, int]]:
        """The file as it was when first read, and its size."""
        name = printable(str(path))
        try:
            if path not in self._held and not stat.S_ISREG(path.stat().st_mode):
                raise InvalidArgument(f"{name} is not a file.")
            file = self._held.get(path) or path.open("rb", buffering=0)
            if len(self._held) < _HELD_FILES:
                self._held[path] = file
            with contextlib.nullcontext() if path in self._held else file:
                status = os.fstat(file.fileno())
                stamp = (status.st_size, status.st_mtime_ns)
                if self._stamps.setdefault(path, stamp) != stamp:
                    raise Fail(
                        f"{name} has changed since it was loaded, and the model must be read "
                        "again. Create a new InferenceSession."
                    )
                yield file, status.st_size
        except FileNotFoundError:
            role = f" It is the external data of {self}. Put it beside the model."
            raise NoSuchFile(f"{name} does not exist.{role * (path != self._path)}") from None
        except OSError as error:
            raise Fail(f"Cannot read {name}: {error.strerror}.") from error

    def _read(self, path: Path, offset: int, length: int | None) -> bytes:
        with self._opened(path) as (file, size):
            left = size - offset if length is None else length
            past_the_end = offset < 0 or left < 0 or offset + left > size
            # Weights can start with any bytes, but hardly with the line of a pointer.
            if path != self._path and (past_the_end or size < 1024):
                cause = mistaken(read_at(file, 0, 1024), lfs_only=not past_the_end)
                if cause or past_the_end:
                    shown = printable(str(path))
                    raise InvalidGraph(
                        f"Cannot read the external data {shown}: {cause or TRUNCATED}"
                    )
            parts = []
            while left and (part := read_at(file, offset, left)):
                parts.append(part)
                offset, left = offset + len(part), left - len(part)
            return b"".join(parts)


class Embedded(Source):
    """A model inside a saved file."""

    def __init__(self, name: str, model: memoryview, data: Mapping[str, memoryview]) -> None:
        super().__init__(b"")
        self._name, self._model, self._data = name, model, data

    def __str__(self) -> str:
        return self._name

    def content(self) -> bytes:
        return bytes(self._model)

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        if location not in self._data:
            raise NoSuchFile(f"{self} was saved without the external data {location!r}.")
        return bytes(self._data[location][max(offset, 0) :][:length])

    def pieces(self, location: str) -> Iterator[bytes]:
        for offset in range(0, len(self._data[location]), _PIECE):
            yield self.external(location, offset, _PIECE)

    def digest(self, location: str | None = None) -> bytes | None:
        content = self._model if location is None else self._data.get(location)
        return None if content is None else hashlib.sha256(content).digest()


class Altered(Source):
    """Another model that has the same external data."""

    def __init__(self, original: Source, content: bytes) -> None:
        super().__init__(content)
        self._original = original

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        return self._original.external(location, offset, length)


def _real(path: Path) -> Path:
    """Unlike `resolve`, it does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def stays_inside(location: str) -> bool:
    path = PurePath(location)
    return not (path.anchor or ".." in path.parts or "\0" in location)


def _close_all(files: dict[Path, BinaryIO]) -> None:
    for file in files.values():
        file.close()
