"""Measures how far apart two results are."""

from __future__ import annotations

from typing import Any

import numpy as np


def distance(got: Any, expected: Any) -> float:
    """Relative L2, for floats. Infinite where shapes, NaNs, infinities or other values differ."""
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
