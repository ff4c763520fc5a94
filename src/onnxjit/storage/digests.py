"""Digests of files' contents. The cache remembers the costly ones, until a file is touched."""

from __future__ import annotations

import functools
import hashlib
import marshal
import operator
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO

from onnxjit.files import PACKAGE
from onnxjit.storage.cache import Cache
from onnxjit.system import host

_SMALL = 1 << 20
_PIECE = 1 << 20
_TEXT_DIGITS = 40

_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_100_000_000
"""A second change within one tick of the file system's clock leaves the times as they are."""

_PYTHON = f"{sys.implementation.name} {sys.version_info[:2]}"

_IMPORTED_NS = time.time_ns()


def of_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_TEXT_DIGITS]


_boot = functools.cache(host.boot)
"""Digests last for one boot. After a crash, a file may have its new times and its old contents."""


_identity = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")

_CHANGE_TIMES = ("st_ctime_ns", "st_mtime_ns") if os.name == "nt" else ("st_ctime_ns",)
"""On Windows, `st_ctime` is the time of creation."""


def _last_change(stats: Sequence[os.stat_result]) -> int:
    return max(max(map(operator.attrgetter(name), stats), default=0) for name in _CHANGE_TIMES)


def fingerprint_of(file: BinaryIO, length: int | None = None) -> str:
    """A digest of the file's identity, size and times."""
    return of_text(_boot(), length, *host.state_of(file))


def is_settled(file: BinaryIO) -> bool:
    """Whether any change from now on will show in the file's times. It waits a tick for that."""
    changed = host.state_of(file).changed_ns
    age = time.time_ns() - changed
    if changed % 10**9 == 0 or age < 0:
        return age > _COARSE_TICK_NS
    time.sleep(max(_TICK_NS - age, 0) / 1e9)
    return True


def remembered(state: Callable[[], str | None], compute: Callable[[], bytes]) -> bytes:
    """What `compute` gives, which the cache keeps for as long as `state` gives the same digest.

    Nothing is kept without a state, or if it has changed meanwhile.
    """
    if not (cache := Cache.current()) or not (before := state()):
        return compute()
    if (found := cache.read_note(before)) is None:
        found = compute()
        if state() == before:
            cache.write_note(before, found)
    return found


def recalled(state: str) -> bytes | None:
    return cache.read_note(state) if (cache := Cache.current()) else None


def of_pieces(pieces: Iterable[bytes | memoryview]) -> bytes:
    total = hashlib.sha256()
    for piece in pieces:
        total.update(piece)
    return total.digest()


def of_file(file: BinaryIO, length: int) -> bytes:
    """The SHA-256 of the first `length` bytes."""

    def state() -> str | None:
        return fingerprint_of(file, length) if length > _SMALL and is_settled(file) else None

    pieces = (host.read_at(file, at, min(_PIECE, length - at)) for at in range(0, length, _PIECE))
    return remembered(state, lambda: of_pieces(pieces))


def remember(cache: Cache, file: BinaryIO, length: int, digest: bytes) -> None:
    """Records the digest of a file that this process has just written, and that never changes."""
    if length > _SMALL and _boot() and is_settled(file):
        cache.write_note(fingerprint_of(file, length), digest)


def _code_files(folder: str) -> list[str]:
    """Every warm start lists them, and `os.walk` takes twice as long."""
    found = []
    for name in sorted(os.listdir(folder)):
        if name.endswith((".py", ".pyc", ".wgsl")):
            found.append(f"{folder}/{name}")
        elif "." not in name and name != "__pycache__" and os.path.isdir(f"{folder}/{name}"):
            found += _code_files(f"{folder}/{name}")
    return found


def _code_fingerprint() -> str | None:
    """A digest of the source files' identities, sizes and times, unless one has just changed."""
    stats = list(map(os.stat, _code_files(PACKAGE)))
    if time.time_ns() - _last_change(stats) < _COARSE_TICK_NS:
        return None
    identities = marshal.dumps(list(map(_identity, stats)), 2)
    return of_text(_boot(), _PYTHON, hashlib.sha256(identities).digest())


@functools.cache
def of_code() -> str:
    """A digest of this package's source and of Python's version, which decide what a plan means."""
    return remembered(_code_fingerprint, lambda: of_pieces(_code())).hex()


def _code() -> Iterator[bytes]:
    yield _PYTHON.encode()
    for path in _code_files(PACKAGE):
        with open(path, "rb", buffering=0) as file:
            yield file.read()


def code_has_changed() -> bool:
    """Whether the package was upgraded or edited under this process. Modules are imported on
    demand, so the code that runs may then be a mix that no digest describes."""
    try:
        return any(
            _IMPORTED_NS < _last_change([os.stat(x)]) <= time.time_ns()
            for x in _code_files(PACKAGE)
        )
    except OSError:
        return True
