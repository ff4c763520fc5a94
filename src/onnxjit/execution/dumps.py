"""Writes the inputs and outputs of the nodes in `SessionOptions.dump_nodes` to .npy files."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.errors import Fail
from onnxjit.execution.settings import Settings
from onnxjit.files import replacing
from onnxjit.plan.records import Array
from onnxjit.runtime.steps import PythonCall


def writer(settings: Settings, node: str, side: str) -> PythonCall:
    """A function that dumps a node's tensors.

    The node's name is cleaned for use in a path, and its position in the option keeps the files of
    similar names apart.
    """
    cleaned = re.sub(r"[^A-Za-z0-9_]+", "_", node).strip("_")[-100:]
    stem = f"{settings.dump_nodes.index(node)}-{cleaned}-{side}"

    def write(tensors: Sequence[Any], _: object) -> None:
        for position, tensor in enumerate(tensors):
            for suffix, array in _arrays(tensor):
                _save(settings.dump_dir / f"{stem}{position}{suffix}.npy", array)

    return write


def _arrays(value: Any) -> Iterator[tuple[str, Array]]:
    """The arrays in a value, in types that NumPy reads back without pickle."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ((f"-{index}{suffix}", array) for suffix, array in _arrays(item))
    elif isinstance(value, dict):
        yield from _arrays([list(map(np.array, side)) for side in (value, value.values())])
    elif value is not None:
        array = np.asarray(value)
        if array.dtype.hasobject:
            array = array.astype(str)
        elif array.dtype.type.__module__ != "numpy":
            array = array.astype(np.float32)
        yield "", array


def _save(path: Path, array: Array) -> None:
    """Writes a file atomically, since concurrent runs write the same names."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            np.save(file, array, allow_pickle=False)
    except OSError as error:
        raise Fail(f"Cannot dump a tensor to {str(path)!r}: {error.strerror}.") from error
