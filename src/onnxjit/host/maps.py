"""Converts between tensors and the maps that classical models take and give."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType

_MOST_IN_DISPLAY = 15
"""Python builds a longer display piece by piece."""


@frozen()
class Zip:
    """Gives a map from labels to scores for each row. As in ONNX Runtime, its keys are sorted."""

    labels: tuple[int | str, ...]
    """The labels in ascending order, which is that of the columns."""

    def __call__(self, scores: Array) -> tuple[list[dict[Any, float]]]:
        if len(labels := self.labels) <= _MOST_IN_DISPLAY:
            return (_displays(len(labels))(iter(scores.ravel().tolist()), *labels),)
        return (list(map(dict, map(zip, itertools.repeat(labels), scores.tolist()))),)


@functools.cache
def _displays(count: int) -> Callable[..., list[dict[Any, float]]]:
    """A function of numbers and of so many keys. A display takes a third of `dict`'s time."""
    keys, values = ("".join(f"{letter}{n}, " for n in range(count)) for letter in "kv")
    pairs = ", ".join(f"k{n}: v{n}" for n in range(count))
    function: Callable[..., list[dict[Any, float]]] = eval(
        f"lambda numbers, {keys}: [{{{pairs}}} for {values} in zip({'numbers, ' * count})]"
    )
    return function


def _one_map(given: Any) -> Mapping[Any, Any]:
    """ONNX Runtime also takes a list that holds one map."""
    found = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if not isinstance(found, Mapping):
        raise TypeError(f"it takes one dict, but got {type(given).__name__}")
    return found


def _require_keys(values: Mapping[Any, Any], kind: type) -> None:
    for key in values:
        if not isinstance(key, str if kind is str else int | np.integer):
            raise TypeError(f"its keys must be {kind.__name__}, but one is {key!r}")


@frozen()
class Vectorize:
    """Gives one row with a map's values for these keys, and 0 or no text for a missing key."""

    keys: tuple[int | str, ...]
    dtype: DType

    def __call__(self, given: Any) -> tuple[Array]:
        _require_keys(values := _one_map(given), type(self.keys[0]))
        missing = "" if self.dtype.hasobject else 0
        return (np.array([[values.get(key, missing) for key in self.keys]], self.dtype),)


@frozen()
class ValuesByKey:
    """Gives one row with a map's values in the order of their keys, or with a width, at them."""

    dtype: DType
    width: int | None
    missing: str
    """What stands for a missing key among strings."""

    def __call__(self, given: Any) -> tuple[Array]:
        _require_keys(values := _one_map(given), int)
        keys, missing = sorted(values), self.missing if self.dtype.hasobject else 0
        if self.width is not None and keys and keys[0] < 0:
            raise ValueError(f"its key {keys[0]} is negative")
        if self.dtype.hasobject:
            values = {key: x if isinstance(x, str) else f"{x:f}" for key, x in values.items()}
        places = keys if self.width is None else range(self.width)
        return (np.array([[values.get(key, missing) for key in places]], self.dtype),)
