"""Fetches `hf://owner/repo/file` from the Hugging Face Hub. Nothing else uses the network."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile, printable
from onnxjit.storage import digests
from onnxjit.storage.cache import Cache
from onnxjit.storage.source import Source

SCHEME = "hf://"

_ADDRESS = r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)"
"""As in the Hub's own file system, any other slash in a revision is written as %2F."""


def _parsed(address: str) -> tuple[str, str, PurePosixPath]:
    """The repository, the revision and the file."""
    parts = re.fullmatch(_ADDRESS, text := address.removeprefix(SCHEME))
    if not parts or {"", ".", ".."}.intersection(text.split("/")):
        raise InvalidArgument(
            f"{address!r} should look like hf://owner/repo/path/to/model.onnx, or with a branch, "
            "tag or commit, hf://owner/repo@revision/path/to/model.onnx."
        )
    return parts[1], unquote(parts[2] or ""), PurePosixPath(parts[3])


def find(address: str) -> Path | None:
    """Any file's place in the Hub's cache, or None if the Hub has no such file."""
    try:
        return _fetch(*_parsed(address))
    except NoSuchFile:
        return None


def download(address: str) -> Path:
    """The model's place in the Hub's cache, with any external data that it names beside it."""
    repository, revision, name = _parsed(address)
    path = _fetch(repository, revision, name)
    # A branch can move between two downloads, so the data comes from the model's own commit.
    snapshot = path.parents[len(name.parts) - 1]
    commit = snapshot.name if snapshot.parent.name == "snapshots" else revision
    for location in _locations(path):
        _fetch(repository, commit, name.parent / location)
    return path


def _locations(path: Path) -> list[str]:
    """The model's files of external data. The cache remembers them, since parsing takes `onnx`."""
    if cache := Cache.current():
        key = digests.of_text("hub", digests.of_code(), Source(path).digest())
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            locations, checksum = json.loads(cache.read_note(key) or "")
            if checksum == digests.of_text(key, locations):
                return list(locations)

    from onnxjit.compiler.frontend.loading.model import external_locations

    locations = external_locations(path)
    if cache:
        cache.write_note(key, json.dumps([locations, digests.of_text(key, locations)]).encode())
    return list(locations)


def _fetch(repository: str, revision: str, name: PurePosixPath) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise Fail("hf:// paths need a further package: pip install huggingface_hub") from None
    address = printable(f"{SCHEME}{repository}{'@' * bool(revision)}{revision}/{name}")
    try:
        if revision:
            return Path(hf_hub_download(repository, str(name), revision=revision))
        return Path(hf_hub_download(repository, str(name)))
    except Exception as error:  # network, disk and validation errors have no common base
        absent = errors.EntryNotFoundError, errors.RepositoryNotFoundError
        missing = isinstance(error, (*absent, errors.RevisionNotFoundError))
        cause = printable(" ".join(str(error).split()))[:300]
        raise (NoSuchFile if missing else Fail)(f"Cannot download {address}: {cause}") from error
