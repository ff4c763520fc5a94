"""Reads the files of `--input`, each in the format that its suffix names."""

from __future__ import annotations

import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeAlias

import numpy as np

from onnxjit.cli.feeds import numerals
from onnxjit.cli.feeds.tables import SEPARATORS, Table
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array

Tensors: TypeAlias = Mapping[str, Callable[["Port"], Array]]
"""A file's tensors by name, where a sole one may have the name "". Each is read for an input."""

_FORMATS = "Files may also be .json, .csv, .tsv, .txt or .pb."

_FENCED = re.compile(rb"(?s)(?:\xef\xbb\xbf)?(\s*)```\w* *([\r\n].*[\r\n]) *```\s*")


class _Numeral(str):
    """A JSON number as it is written. The input's type decides how it is read."""

    __slots__ = ()


@contextmanager
def opened(
    path: Path, ports: Sequence[Port], wanted: str | None, note: Callable[[str], None]
) -> Iterator[Tensors]:
    """Opens a file for a model's inputs, or for the one that is `wanted`.

    A bad file raises `InvalidArgument` with the cause, or `OSError`.
    """
    suffix = path.suffix.lower()
    if suffix in SEPARATORS:
        yield Table(_unwrapped(path), suffix, note).tensors(ports, wanted)
    elif suffix == ".json":
        yield _json(_unwrapped(path))
    elif suffix == ".pb":
        yield _tensor_proto(path)
    else:
        with path.open("rb") as file:
            loaded = _numpy(lambda: np.load(file, allow_pickle=False))
            if isinstance(loaded, np.ndarray):
                if file.read(1):
                    raise InvalidArgument(
                        "it goes on after its first array. Save several with numpy.savez."
                    )
                yield {"": lambda _: loaded}
            else:
                yield _unique([(key, partial(_member, loaded, key)) for key in loaded])


def _unwrapped(path: Path) -> bytes:
    """A text file without the Ctrl-Z that DOS ends it with, or a Markdown fence around it."""
    content = path.read_bytes().rstrip(b"\x1a")
    fenced = _FENCED.fullmatch(content)
    return fenced[1] + fenced[2] if fenced else content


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
        document = json.loads(
            content,
            object_pairs_hook=_unique,
            parse_int=_Numeral,
            parse_float=_Numeral,
            parse_constant=_Numeral,
        )
    except InvalidArgument:
        raise
    except json.JSONDecodeError as error:
        found = error.doc[error.pos :][:20].partition("\n")[0]
        place = f"line {error.lineno} has {found!r}" if found else "it ends too early"
        raise InvalidArgument(f"it is not JSON: {place}. {error.msg}.") from None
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
    cells, is_text, reader = np.array(values, object), numerals.is_text(port), numerals.Reader(port)

    def element(position: int, value: Any) -> Any:
        if isinstance(value, list):
            raise InvalidArgument(f"the lists for input {port.name!r} differ in length or depth.")
        if is_text and type(value) is str:
            return value
        if is_text or not isinstance(value, (str, bool)):
            shown = value if isinstance(value, _Numeral) else json.dumps(value)
            raise InvalidArgument(
                f"input {port.name!r} takes nested lists of "
                f"{'strings' if is_text else 'numbers'}, not {shown[:40]}."
            )
        try:
            return reader.number(str(value))
        except ValueError as error:
            place = list(map(int, np.unravel_index(position, cells.shape)))
            raise numerals.refusal(f"element {place}", str(value), error) from None

    given = cells.ravel().tolist()
    is_plain = numerals.is_float(port) and set(map(type, given)) == {_Numeral}
    if is_plain and np.isfinite(floats := np.array(list(map(float, given)))).all():
        return floats.reshape(cells.shape)  # the usual case, in a third of the time
    elements = list(itertools.starmap(element, enumerate(given)))
    flat = np.array(elements, object) if is_text else reader.array(elements)
    return flat.reshape(cells.shape)
