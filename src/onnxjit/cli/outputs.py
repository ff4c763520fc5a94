"""Saves outputs in the format that a file's suffix names, and never over what a command read."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import math
import os
import warnings
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onnxjit.cli import data
from onnxjit.cli.inputs import split_name
from onnxjit.cli.readers import TABLES
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.files import replacing
from onnxjit.plan.records import Array

_SINGLE = (".npy", ".pb", *TABLES)
"""The formats that hold one tensor."""


@dataclass(frozen=True)
class OutputFile:
    path: Path
    names: Sequence[str]
    """The outputs that go there."""


def check_writable(paths: Iterable[Path | None], read: Sequence[Path]) -> None:
    """Refuses to replace a file that the command read, under any of its names, or a device."""
    seen: set[str] = set()
    for path in filter(None, paths):
        shown = repr(str(path))
        for source in read:
            if _is_same(path, source):
                raise InvalidArgument(
                    f"Cannot save to {shown}: that would overwrite {str(source)!r}, which this "
                    "command reads. Choose another name."
                )
        if os.path.exists(path) and not os.path.isfile(path):
            raise InvalidArgument(f"Cannot save to {shown}: it is a folder or a device.")
        if (real := os.path.realpath(path)) in seen:
            raise InvalidArgument(f"Cannot save two things to {shown}.")
        seen.add(real)


def _is_same(one: Path, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return one.samefile(other)
    return False


def target_of(entry: str, outputs: Sequence[str]) -> OutputFile:
    """`FILE` takes all the outputs, and `NAME=FILE` one."""
    name, path = split_name(entry, outputs)
    names, suffix = list(dict.fromkeys(outputs)) if name is None else [name], path.suffix.lower()
    if suffix in _SINGLE and len(names) != 1:
        raise InvalidArgument(
            f"A {suffix} file holds one tensor, and the model has the outputs {names[:8]}. Save "
            f"them to an .npz or .json file, or choose one: -o NAME=FILE{suffix}"
        )
    if suffix not in (*_SINGLE, ".json", ".npz", ".zip"):
        warnings.warn(
            f"{str(path)!r} is written as an .npz file. The suffixes .npy, .json, .csv, .tsv, "
            ".txt and .pb choose other formats.",
            stacklevel=1,
        )
    return OutputFile(path, names)


def save(target: OutputFile, outputs: Mapping[str, Any]) -> None:
    """Writes outputs to a file. An existing file is replaced only on success."""
    chosen, suffix = {name: outputs[name] for name in target.names}, target.path.suffix.lower()
    try:
        with replacing(target.path) as file:
            if suffix == ".json":
                file.write(json.dumps(data.plain(chosen)).encode() + b"\n")
            elif suffix in _SINGLE:
                _write_one(file, suffix, *next(iter(chosen.items())))
            else:
                _write_npz(file, chosen)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Fail(f"Cannot save the outputs to {str(target.path)!r}: {cause}.") from error


def _write_npz(whole: BinaryIO, outputs: Mapping[str, Any]) -> None:
    """Like `numpy.savez`, which cannot take every name."""
    with zipfile.ZipFile(whole, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _native(name, value), allow_pickle=False)


def _write_one(file: BinaryIO, suffix: str, name: str, value: Any) -> None:
    array = _native(name, value)
    if suffix == ".npy":
        np.save(file, array, allow_pickle=False)
    elif suffix == ".pb":
        from onnx import numpy_helper

        file.write(numpy_helper.from_array(np.asarray(value), name).SerializeToString())
    else:
        columns = array.shape[-1] if array.ndim > 1 else 1
        rows = array.reshape(math.prod(array.shape[:-1]) if array.ndim > 1 else array.size, columns)
        text = io.StringIO()
        csv.writer(text, delimiter=TABLES[suffix], lineterminator="\n").writerows(rows.astype(str))
        file.write(text.getvalue().encode())


def _native(name: str, value: Any) -> Array:
    """The array in a type that NumPy reads back without extensions, with the same values."""
    array = np.asarray(value)
    if array.dtype.hasobject:
        if not all(isinstance(item, str) for item in array.flat):
            raise ValueError(f"{name!r} is no tensor, so it needs a .json file")
        return array.astype(str)
    if array.dtype.type.__module__ != "numpy":
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array
