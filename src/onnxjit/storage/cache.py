"""The folder of compiled plans. It is bounded, and whatever goes wrong in it costs only time."""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxjit.errors import InvalidArgument
from onnxjit.files import PARTIAL, replacing
from onnxjit.system import host

PLAN = ".plan"

_USUAL_LIMIT_MB = 4096
_MOST_FILES = 4096
_ABANDONED_SECONDS = 3600
"""After this many seconds, a partial file is taken to belong to a process that was killed."""
_LONGEST_WAIT = 60
"""The seconds to wait for another process to compile a model. It may have been suspended."""


def home() -> Path | None:
    """The cache's folder, or None if `ONNXJIT_CACHE` is `off`."""
    given = os.environ.get("ONNXJIT_CACHE") or _usual_home()
    return None if given.strip().lower() == "off" else Path(os.path.expanduser(given)).absolute()


def _usual_home() -> str:
    if sys.platform == "linux" and "XDG_CACHE_HOME" not in os.environ:
        return "~/.cache/onnxjit"  # platformdirs takes as long to import as all of onnxjit
    import platformdirs

    return platformdirs.user_cache_dir("onnxjit", appauthor=False)


def limit() -> int:
    """The most bytes that plans may take."""
    given = os.environ.get("ONNXJIT_CACHE_MB", "").strip() or str(_USUAL_LIMIT_MB)
    if not given.isdecimal() or len(given) > 15:
        raise InvalidArgument(f"ONNXJIT_CACHE_MB must be a whole number of MB, not {given!r}.")
    return int(given) << 20


class Entry(NamedTuple):
    path: Path
    size: int
    used: float


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class Cache:
    """The folder of plans and of small notes.

    A plan's note records when the plan was last used, since touching the plan itself would make it
    look changed.
    """

    def __init__(self, root: Path) -> None:
        self.folder = root / "plans"

    @staticmethod
    def current() -> Cache | None:
        return Cache(root) if (root := home()) else None

    def open(self, name: str) -> BinaryIO:
        """Opens a file of the cache. It raises `OSError` for one that is missing, or that another
        user can have written, since a plan is machine code."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(host.open_to_read(self.folder / name))
            is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
            if not (is_regular and host.is_ours(file) and self._is_private()):
                raise PermissionError(name)
            stack.pop_all()
        return file

    def _is_private(self) -> bool:
        return host.is_ours(self.folder)

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._is_private():
            raise PermissionError(self.folder)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        self._make_folder()
        with replacing(self.folder / name, mode=0o644) as file:
            yield file

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Lets one process in at a time, as far as locks work here and the holder finishes."""
        import filelock  # only a cold start pays for the import

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # a timeout is an OSError
                self._make_folder()
                path = self.folder / f"{name}.note"
                stack.enter_context(filelock.FileLock(path, _LONGEST_WAIT, mode=0o600))
                stack.callback(_remove, path)
            yield

    def read_note(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError), self.open(f"{name}.note") as file:
            content = file.read(1 << 22)
            with contextlib.suppress(OSError):
                os.utime(self.folder / f"{name}.note")
            return content
        return None

    def write_note(self, name: str, content: bytes) -> None:
        with contextlib.suppress(OSError), self.create(f"{name}.note") as file:
            file.write(content)

    def _files(self) -> list[Entry]:
        """The cache's files, with the least recently used first."""
        found: dict[str, os.stat_result] = {}
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for item in listing:
                with contextlib.suppress(OSError):
                    if item.name.endswith((PLAN, ".note", PARTIAL)):
                        found[item.name] = item.stat(follow_symlinks=False)
        entries = (
            Entry(self.folder / name, x.st_size, found.get(f"{name}.note", x).st_mtime)
            for name, x in found.items()
        )
        return sorted(entries, key=lambda entry: (entry.used, entry.path.suffix != PLAN))

    def plans(self) -> list[Entry]:
        return [entry for entry in self._files() if entry.path.suffix == PLAN]

    def make_room(self, size: int) -> bool:
        """Evicts files to make room, and returns whether a file of that size fits the limit at
        all."""
        if size > (most := limit()):
            return False
        files = self._files()
        total, count = size + sum(entry.size for entry in files), len(files)
        for path, size, used in files:
            drop = total > most or count > _MOST_FILES
            if path.suffix == PARTIAL:
                drop = time.time() - used > _ABANDONED_SECONDS or (drop and time.time() - used > 60)
            if drop:
                _remove(path)
                total, count = total - size, count - 1
        return True

    def clear(self) -> None:
        """Deletes all plans, or raises `OSError`. Processes that have a plan mapped keep it."""
        for entry in self._files():
            entry.path.unlink(missing_ok=True)
