"""Finds the models of a folder in Triton's layout: `NAME/VERSION/model.onnx`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxjit.errors import Fail, InvalidArgument, printable

_FILES = ("model.onnx", "model.onnx/model.onnx", "model.plan")
"""The second is how Triton keeps a model with external data, and the third is a saved plan."""


def models_in(folder: Path) -> list[tuple[str, str, Path]]:
    """Each model's name, its highest version and that version's file."""
    try:
        return list(_models(folder))
    except OSError as error:
        raise Fail(f"Cannot read {printable(str(error.filename))}: {error.strerror}.") from error


def _models(folder: Path) -> Iterator[tuple[str, str, Path]]:
    for home in sorted(x for x in folder.iterdir() if x.is_dir() and x.name[0] not in "._"):
        versions = [x for x in home.iterdir() if x.name.isascii() and x.name.isdecimal()]
        if not (latest := max(versions, key=lambda x: int(x.name), default=None)):
            continue
        if not (file := next(filter(Path.is_file, map(latest.joinpath, _FILES)), None)):
            raise InvalidArgument(f"{printable(str(latest))} has no model.onnx or model.plan.")
        yield home.name, str(int(latest.name)), file
