"""Reads the files of `--input`, each in the format that its suffix names."""

from __future__ import annotations

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from onnxjit.cli.tables import is_float, number, read_table
from onnxjit.errors import InvalidArgument
from onnxjit.plan.records import Array

if TYPE_CHECKING:
    from onnxjit.plan.interface import Port

Tensors: TypeAlias = Mapping[str, Callable[["Port"], Array]]
"""A file's tensors by name, where a sole one may have the name "". Each is read for an input."""

TABLES = {".csv": ",", ".tsv": "\t", ".txt": " "}
"""The suffixes of text tables, each with the delimiter that is written. Any delimiter is read."""

_FORMATS = "Files may also be .json, .csv, .tsv, .txt or .pb."


@contextmanager
def opened(path: Path, note: Callable[[str], None]) -> Iterator[Tensors]:
    """Opens a file of inputs. A bad file raises `InvalidArgument` with the cause, or `OSError`."""
    suffix = path.suffix.lower()
    if suffix in TABLES:
        yield {"": partial(read_table, path.read_bytes(), note=note)}
    elif suffix == ".json":
        yield _json(path.read_bytes())
    elif suffix == ".pb":
        yield _tensor_proto(path)
    else:
        with path.open("rb") as file:
            loaded = _numpy(lambda: np.load(file, allow_pickle=False))
            if isinstance(loaded, np.ndarray):
                yield {"": lambda _: loaded}
            else:
                yield {key: partial(_member, loaded, key) for key in loaded}


def position_of(path: Path, key: str) -> int | None:
    """Which input a tensor is for, if `numpy.savez` or ONNX's test data has numbered it."""
    found = re.fullmatch(r"arr_(\d{1,9})", key) or re.fullmatch(r"input_(\d{1,9})", path.stem)
    return int(found[1]) if found else None


def _numpy(load: Callable[[], Any]) -> Any:
    try:
        return load()
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidArgument(f"it is not a .npy or .npz file of numbers. {_FORMATS}") from error


def _member(archive: Mapping[str, Any], key: str, _: Port) -> Array:
    return np.asarray(_numpy(lambda: archive[key]))


def _tensor_proto(path: Path) -> Tensors:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        array = onnx.numpy_helper.to_array(tensor, str(path.parent))
    except (DecodeError, KeyError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise InvalidArgument("it is not an ONNX TensorProto, or it is damaged.") from error
    return {str(tensor.name): lambda _: array}


def _json(content: bytes) -> Tensors:
    try:
        document = json.loads(content, object_pairs_hook=_unique)
    except InvalidArgument:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"it is not JSON: {error}.") from None
    named = document if isinstance(document, dict) else {"": document}
    return {name: partial(_nested, values) for name, values in named.items()}


def _unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidArgument(f"it has the key {key!r} twice.")
        found[key] = value
    return found


def _nested(values: Any, port: Port) -> Array:
    """Nested lists. Numbers may be strings, since JSON has no other way to write NaN."""
    is_text = port.dtype is not None and port.dtype.kind == "O"

    def element(value: Any) -> Any:
        if isinstance(value, list):
            raise InvalidArgument(f"the lists for input {port.name!r} differ in length.")
        if isinstance(value, str) if is_text else isinstance(value, float | bool):
            return value
        try:
            if is_text or not isinstance(value, str | int):
                raise ValueError
            return number(str(value), is_float(port))
        except ValueError:
            wanted = "strings" if is_text else "numbers"
            raise InvalidArgument(
                f"input {port.name!r} takes nested lists of {wanted}, not {json.dumps(value)[:40]}."
            ) from None

    cells = np.array(values, object)
    elements = [element(value) for value in cells.ravel()]
    return np.array(elements, object if is_text else None).reshape(cells.shape)
