"""Decides which files a model may name as its external data."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath

_MOST_LINKS = 40


def stays_inside(location: str) -> bool:
    path = PurePath(location)
    return not (path.anchor or ".." in path.parts or "\0" in location)


def is_within_reach(location: str, folder: Path, model: Path | None) -> bool:
    """Whether the file, after all links, lies in the folder, beside the file that the model links
    to, or among the blobs of the model's own repository in the Hugging Face cache."""
    if not stays_inside(location):
        return False
    data, homes = folder / location, [_real(folder), *([_real(model).parent] if model else [])]
    if any(map(_real(data).is_relative_to, homes)):
        return True
    places = [homes[0], *(_links(model) if model else ())]
    return any(_is_blob_of(repository, data) for x in places for repository in _repositories(x))


def _repositories(path: Path) -> Iterator[Path]:
    """The repositories that hold the paths. The cache names their folders `models--owner--name`."""
    for parent in path.parents:
        is_named = re.match(r"(model|dataset|space)s--", parent.parent.name)
        if is_named and parent.name in ("snapshots", "blobs"):
            yield parent.parent


def _is_blob_of(repository: Path, data: Path) -> bool:
    """A snapshot's files link to the repository's `blobs`. Those stored with Xet link on from
    there to `blobs/<two digits>/<hash>`, a store that all repositories share."""
    own, real = repository / "blobs", _real(data)
    is_shared = real.parent == repository.with_name("blobs") / real.name[:2]
    if is_shared and re.fullmatch(r"[0-9a-f]{64}", real.name):
        return any(link.parent == own for link in _links(data))
    return real.parent == own


def _links(path: Path) -> Iterator[Path]:
    """The path, and each that it leads to. Only their folders are resolved."""
    for _ in range(_MOST_LINKS):
        yield (path := _real(path.parent) / path.name)
        if not os.path.islink(path):
            return
        path = path.parent / path.readlink()


def _real(path: Path) -> Path:
    """The path with its links resolved.

    Unlike `Path.resolve`, it does not raise on a loop of links.
    """
    return Path(os.path.realpath(path))
