"""Measures how far apart two results are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


def distance(got: Any, expected: Any) -> float:
    """The relative L2 distance of floats.

    It is infinite where shapes, NaNs or other values differ.
    """
    if isinstance(got, dict) and isinstance(expected, dict) and got.keys() == expected.keys():
        got, expected = [got[key] for key in expected], list(expected.values())
    if isinstance(got, list) and isinstance(expected, list) and len(got) == len(expected):
        return max(map(distance, got, expected), default=0.0)
    if isinstance(got, list | dict) or isinstance(expected, list | dict):
        return np.inf
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape or expected.dtype.kind not in "fV":
        return 0.0 if np.array_equal(got, expected) else np.inf
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(got)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return np.inf
    got, expected = got[finite], expected[finite]
    scale = max(np.abs(got).max(initial=0), np.abs(expected).max(initial=0))
    if not scale:
        return 0.0
    apart, size = (np.square(x).sum() for x in (got / scale - expected / scale, expected / scale))
    return float(np.sqrt(apart / size)) if size else np.inf


def is_half(value: Any) -> bool:
    """Whether it is a tensor of floats with 16 bits or fewer."""
    return isinstance(value, np.ndarray) and "float" in value.dtype.name and value.itemsize <= 2


def usual_tolerance(values: Iterable[Any]) -> float:
    """The distance within which two right engines stay, on a model that has these values."""
    return 1e-2 if any(map(is_half, values)) else 1e-3


def describe_difference(got: Any, expected: Any, apart: float) -> str:
    """Describes how two results differ. `apart` is their distance."""
    if np.isfinite(apart):
        return f"a relative L2 distance of {apart:.1e}"
    if not isinstance(got, np.ndarray) or not isinstance(expected, np.ndarray):
        return "other contents"
    if got.shape != expected.shape:
        return f"shape {list(got.shape)} against {list(expected.shape)}"
    differs = (got != expected) & ((got == got) | (expected == expected))
    if got.dtype.kind in "fV":
        odd = differs & ~(np.isfinite(got) & np.isfinite(expected))
        differs = odd if odd.any() else differs
    place, count = tuple(np.argwhere(differs)[0].tolist()), int(differs.sum())
    others = f", and {count - 1} more of {got.size} differ" * (count > 1)
    return f"{got[place]} against {expected[place]} at {list(place)}{others}"
