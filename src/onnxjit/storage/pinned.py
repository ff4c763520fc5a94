"""Files that are read more than once, and must give the same bytes each time."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from onnxjit.errors import Fail, printable
from onnxjit.storage import digests
from onnxjit.system import descriptors, host

_TRIES = 3


def changed(name: str) -> Fail:
    return Fail(
        f"{name} has changed since it was loaded, and the model must be read again. Create a new "
        "InferenceSession."
    )


class PinnedFile:
    """A file and the digest that it had when first opened. A read gives part of that content, or
    raises.

    The file's identity and times only say when to hash it again. They cannot decide, since `cp -p`
    keeps the modification time, and deleting or renaming a file moves its change time.
    """

    def __init__(self, path: Path, hold: bool, trailer: int = 0) -> None:
        """With `hold` it stays open if a descriptor can be spared, and so outlasts its deletion.

        The digest leaves out the last `trailer` bytes.
        """
        self.path, self._trailer = path, trailer
        self._file: BinaryIO | None = None
        if hold and descriptors.has_spare():
            self._file = host.open_to_read(path)
            weakref.finalize(self, self._file.close)
            descriptors.holders.add(self)
        with self._opened() as file:
            self._verified = digests.fingerprint_of(file)
            self.size = os.fstat(file.fileno()).st_size
            self.digest = self._hash(file)

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        return contextlib.nullcontext(self._file) if self._file else host.open_to_read(self.path)

    def _hash(self, file: BinaryIO) -> bytes:
        self._settled = digests.is_settled(file)
        return digests.of_file(file, self.size - self._trailer)

    def recheck(self) -> None:
        """Makes the next read hash the file, if its clock is too coarse to show every change."""
        if not self._settled:
            self._verified = ""

    def read(self, offset: int, length: int) -> bytes:
        with self._opened() as file:
            for _ in range(_TRIES):
                if (state := digests.fingerprint_of(file)) != self._verified:
                    if os.fstat(file.fileno()).st_size != self.size:
                        break
                    if self._hash(file) != self.digest:
                        break
                    self._verified = state
                content = read_fully(file, offset, length)
                if digests.fingerprint_of(file) == state:
                    return content
        raise changed(printable(str(self.path)))


def read_fully(file: BinaryIO, offset: int, length: int) -> bytes:
    """It gives fewer bytes only at the file's end."""
    return b"".join(_parts(file, offset, length))


def _parts(file: BinaryIO, offset: int, length: int) -> Iterator[bytes]:
    while length and (part := host.read_at(file, offset, length)):
        yield part
        offset, length = offset + len(part), length - len(part)
