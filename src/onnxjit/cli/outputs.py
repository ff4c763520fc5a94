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
from onnxjit.cli.feeds.inputs import split_name
from onnxjit.cli.feeds.tables import SEPARATORS
from onnxjit.errors import InvalidArgument
from onnxjit.files import saving
from onnxjit.plan.records import Array

_SINGLE = (".npy", ".pb", *SEPARATORS)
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
    with saving("the outputs", target.path) as file:
        if suffix == ".json":
            file.write(json.dumps(data.plain(chosen)).encode() + b"\n")
        elif suffix in _SINGLE:
            _write_one(file, suffix, *next(iter(chosen.items())))
        else:
            _write_npz(file, chosen)


def _write_npz(whole: BinaryIO, outputs: Mapping[str, Any]) -> None:
    """Like `numpy.savez`, which cannot take every name."""
    with zipfile.ZipFile(whole, "w") as archive:
        for name, value in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _native(name, value), allow_pickle=False)


def _write_one(file: BinaryIO, suffix: str, name: str, value: Any) -> None:
    if suffix == ".npy":
        np.save(file, _native(name, value), allow_pickle=False)
    elif suffix == ".pb":
        from onnx import numpy_helper

        file.write(numpy_helper.from_array(_tensor(name, value), name).SerializeToString())
    else:
        file.write(_table(suffix, name, value).encode())


def _table(suffix: str, name: str, value: Any) -> str:
    """Strings are all quoted, so that no reader takes a part of one for a separator or a gap."""
    is_text = (array := _tensor(name, value)).dtype.hasobject
    cells = array if is_text else _native(name, array).astype(str)
    columns = array.shape[-1] if array.ndim > 1 else 1
    rows = cells.reshape(math.prod(array.shape[:-1]) if array.ndim > 1 else array.size, columns)
    csv.writer(
        text := io.StringIO(),
        delimiter=" " if suffix == ".txt" and not is_text else SEPARATORS[suffix],
        quoting=csv.QUOTE_ALL if is_text else csv.QUOTE_MINIMAL,
        lineterminator="\n",
    ).writerows(rows)
    return text.getvalue()


def _tensor(name: str, value: Any) -> Array:
    """A sequence counts as a tensor if its elements have one shape."""
    if not (isinstance(value, list) and len(set(map(np.shape, value))) > 1):
        array = np.asarray(value)
        if not array.dtype.hasobject or all(isinstance(item, str) for item in array.flat):
            return array
    raise ValueError(f"{name!r} is no tensor, so it needs a .json file")


def _native(name: str, value: Any) -> Array:
    """The array in a type that NumPy reads back without extensions, with the same values."""
    if (array := _tensor(name, value)).dtype.hasobject:
        if any(item.endswith("\0") for item in array.flat):
            raise ValueError(f"NumPy drops the NUL that ends a string of {name!r}. Use .json")
        return array.astype(str)
    if array.dtype.type.__module__ != "numpy":
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array
