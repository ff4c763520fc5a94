"""Fetches `hf://owner/repo/file` from the Hugging Face Hub. Nothing else uses the network."""

from __future__ import annotations

from pathlib import Path

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile, printable

SCHEME = "hf://"


def download(address: str) -> Path:
    """The model's place in the Hub's cache, with any external data that it names beside it."""
    parts = address.removeprefix(SCHEME).split("/")
    if len(parts) < 3 or {"", ".", ".."}.intersection(parts):
        raise InvalidArgument(f"{address!r} should look like hf://owner/repo/path/to/model.onnx.")
    repository, folder = "/".join(parts[:2]), parts[2:-1]
    path = _fetch(repository, "/".join(parts[2:]))

    from onnxjit.compiler.frontend.model import external_locations

    for location in external_locations(path):
        _fetch(repository, "/".join([*folder, location]))
    return path


def _fetch(repository: str, name: str) -> Path:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise Fail("hf:// paths need a further package: pip install huggingface_hub") from None
    address = printable(f"{SCHEME}{repository}/{name}")
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # network, disk and validation errors have no common base
        missing = isinstance(error, errors.EntryNotFoundError | errors.RepositoryNotFoundError)
        cause = printable(" ".join(str(error).split()))[:300]
        raise (NoSuchFile if missing else Fail)(f"Cannot download {address}: {cause}") from error
