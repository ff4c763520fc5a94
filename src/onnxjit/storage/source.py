"""Reads a model's bytes and its external data, at first and again for each later variant."""

from __future__ import annotations

import contextlib
import hashlib
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxjit.errors import (
    Error,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    also,
    printable,
)
from onnxjit.storage.archive import Section
from onnxjit.storage.locations import is_within_reach, stays_inside
from onnxjit.storage.pinned import PinnedFile
from onnxjit.storage.sniff import TRUNCATED, other_format

_PIECE = 1 << 24

_KEPT_BYTES = 1 << 20
"""A model's file up to this size is kept in memory, and needs no descriptor."""

_HELD_FILES = 16
"""Some exporters write a file for each tensor, and descriptors are scarce."""


class Source:
    """Where a model came from.

    Large weights are not kept beside their packed form, so a variant reads them again. Each file
    is pinned to the digest that it has on first use, which is also its part of the cache's key.

    External data is looked for in `folder`, or else beside the model's file.
    """

    def __init__(self, model: bytes | Path, *, folder: Path | None = None) -> None:
        self._content = model if isinstance(model, bytes) else None
        self._path = None if isinstance(model, bytes) else model.absolute()
        self._folder = folder.absolute() if folder else self._path and self._path.parent
        self._files: dict[Path, PinnedFile] = {}
        self._ahead: list[bytes] = []

    def __str__(self) -> str:
        return printable(str(self._path)) if self._path else "the model's bytes"

    def read_ahead(self) -> None:
        """Prepares the next call of `content`, which is the one to report any error."""
        if self._path:
            with contextlib.suppress(Error, MemoryError):
                self._ahead = [self.content()]

    def content(self) -> bytes:
        if self._ahead:
            return self._ahead.pop()
        for file in list(self._files.values()):
            file.recheck()
        if isinstance(model := self._model(), bytes):
            return model
        with self._explaining(self._path):
            return model.read(0, model.size)

    def edit(self, model: Any) -> None:
        """Changes the parsed model. Unlike a change of the content, it copies no weights."""

    def pin(self, locations: Iterable[str]) -> None:
        """Notes what these files hold now. One that only a later variant reads would otherwise give
        that variant the weights of another model."""
        for location in locations:
            with contextlib.suppress(Error):
                self._pinned(self._located(location))

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        """Reads part of a file of external data."""
        with self._explaining(path := self._located(location)):
            file = self._pinned(path)
            left = file.size - offset if length is None else length
            past_the_end = offset < 0 or left < 0 or offset + left > file.size
            # Weights can start with any bytes, but hardly with the line of a pointer.
            if past_the_end or file.size < 1024:
                cause = other_format(file.read(0, 1024), lfs_only=not past_the_end)
                if cause or past_the_end:
                    shown = printable(str(path))
                    raise InvalidGraph(
                        f"Cannot read the external data {shown}: {cause or TRUNCATED}"
                    )
            return file.read(offset, left)

    def pieces(self, location: str) -> Iterator[bytes]:
        size = self._pinned(self._located(location)).size
        for offset in range(0, size, _PIECE):
            yield self.external(location, offset, min(_PIECE, size - offset))

    def data_files(self, locations: Iterable[str]) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Each file of external data with its content. One that cannot be read is left out, since
        it may hold only tensors that nothing uses."""
        readable = (x for x in locations if stays_inside(x) and self.digest(x) is not None)
        return ((location, self.pieces(location)) for location in readable)

    def digest(self, location: str | None = None) -> bytes | None:
        """The digest of the model, or of a file of external data. An unreadable file has None."""
        if location is None:
            model = self._model()
            return hashlib.sha256(model).digest() if isinstance(model, bytes) else model.digest
        with contextlib.suppress(Error):
            return self._pinned(self._located(location)).digest
        return None

    def reads(self, path: Path) -> bool:
        """Whether that is the model's file, or one that it has read data from."""
        return path.resolve() in {own.resolve() for own in (self._path, *self._files) if own}

    def _model(self) -> bytes | PinnedFile:
        if self._content is not None:
            return self._content
        assert self._path
        with self._explaining(self._path):
            if self._path in self._files or self._size(self._path) > _KEPT_BYTES:
                return self._pinned(self._path)
            self._content = self._path.read_bytes()
            return self._content

    def _located(self, location: str) -> Path:
        if self._folder is None:
            raise also(InvalidArgument, Fail)(
                f"The model keeps weights in {location!r}. Load it by its path, not from bytes, "
                "or set session.model_external_initializers_file_folder_path."
            )
        path = self._folder / location
        if path not in self._files and not is_within_reach(location, self._folder, self._path):
            raise InvalidGraph(f"External data {location!r} is outside the folder of {self}.")
        return path

    def _pinned(self, path: Path) -> PinnedFile:
        if path not in self._files:
            with self._explaining(path):
                self._size(path)
                self._files.setdefault(path, PinnedFile(path, len(self._files) < _HELD_FILES))
        return self._files[path]

    def _size(self, path: Path) -> int:
        """Refuses what is no regular file, since opening a pipe would block."""
        if not stat.S_ISREG((status := path.stat()).st_mode):
            kind = also(InvalidArgument, InvalidProtobuf if path == self._path else Fail)
            raise kind(f"{printable(str(path))} is not a file.")
        return status.st_size

    @contextlib.contextmanager
    def _explaining(self, path: Path | None) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except FileNotFoundError:
            name = printable(str(path))
            if path in self._files:
                raise also(NoSuchFile, Fail)(
                    f"{name} was deleted, and the model must be read again. It was not held open, "
                    "to save file descriptors. Put it back."
                ) from None
            if path == self._path:
                raise NoSuchFile(f"{name} does not exist.") from None
            raise also(NoSuchFile, Fail)(
                f"{name} does not exist. It is the external data of {self}. Put it beside the "
                "model."
            ) from None
        except OSError as error:
            raise Fail(f"Cannot read {printable(str(path))}: {error.strerror}.") from error


class Embedded(Source):
    """A model inside a saved file or a pickle."""

    def __init__(self, name: str, model: Section, data: Mapping[str, Section]) -> None:
        super().__init__(b"")
        self._name, self._section, self._data = name, model, data

    def __str__(self) -> str:
        return self._name

    def content(self) -> bytes:
        return bytes(self._section.read())

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        if location not in self._data:
            raise NoSuchFile(f"{self} was saved without the external data {location!r}.")
        return bytes(self._data[location].read(max(offset, 0), length))

    def pieces(self, location: str) -> Iterator[bytes]:
        return map(bytes, _pieces_of(self._data[location]))

    def digest(self, location: str | None = None) -> bytes | None:
        if not (section := self._section if location is None else self._data.get(location)):
            return None
        total = hashlib.sha256()
        for piece in _pieces_of(section):
            total.update(piece)
        return total.digest()


def _pieces_of(section: Section) -> Iterator[memoryview]:
    return (section.read(offset, _PIECE) for offset in range(0, section.size, _PIECE))


class Altered(Source):
    """Another source with a change to its model, which is made only when the model is read.

    `about` must tell the change from every other, since it stands for it in the cache's key. So a
    warm start never spends the time to rewrite the model.
    """

    def __init__(
        self, original: Source, about: object, change: Callable[[bytes], bytes] = bytes
    ) -> None:
        super().__init__(b"")
        self._original, self._change, self._about = original, change, about

    def __str__(self) -> str:
        return str(self._original)

    def read_ahead(self) -> None:
        self._original.read_ahead()

    def content(self) -> bytes:
        return self._change(self._original.content())

    def pin(self, locations: Iterable[str]) -> None:
        self._original.pin(locations)

    def external(self, location: str, offset: int, length: int | None) -> bytes:
        return self._original.external(location, offset, length)

    def pieces(self, location: str) -> Iterator[bytes]:
        return self._original.pieces(location)

    def digest(self, location: str | None = None) -> bytes | None:
        if location is None:
            return hashlib.sha256(repr((self._original.digest(), self._about)).encode()).digest()
        return self._original.digest(location)

    def reads(self, path: Path) -> bool:
        return self._original.reads(path)
