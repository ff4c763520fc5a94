"""Tells which of the tensors that are bound to a run share their memory."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping

import numpy as np

from onnxjit.devices import Buffer
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.device import memory_of

Place = tuple[str, int]
"""An address space, and an address in it."""


def _extent(x: object) -> tuple[Place, Place] | None:
    """Where a tensor's bytes start and end."""
    if isinstance(x, Buffer):
        space, start, end = memory_of(x).extent()
        return (space, start), (space, end)
    if not isinstance(x, np.ndarray) or not x.size:
        return None
    if x.flags.c_contiguous:
        return ("", start := address_of(x)), ("", start + x.nbytes)
    start, end = np.lib.array_utils.byte_bounds(x)
    return ("", start), ("", end)


def is_same_tensor(a: object, b: object) -> bool:
    """Whether both are the same dense elements."""
    if not isinstance(a, np.ndarray | Buffer) or not isinstance(b, type(a)):
        return False
    is_dense = isinstance(b, Buffer) or b.flags.c_contiguous
    is_alike = a is b or ((a.shape, a.dtype, _extent(a)) == (b.shape, b.dtype, _extent(b)))
    return is_dense and is_alike and 0 not in a.shape


def overlaps(feeds: Iterable[object], targets: Mapping[str, object]) -> dict[str, int]:
    """For each target, how many of the feeds and of the other targets it overlaps."""
    extents = {name: _extent(x) for name, x in targets.items()}
    every = [x for x in (*map(_extent, feeds), *extents.values()) if x]
    starts, ends = (sorted(x[side] for x in every) for side in (0, 1))
    return {
        name: bisect.bisect_left(starts, x[1]) - bisect.bisect_right(ends, x[0]) - 1 if x else 0
        for name, x in extents.items()
    }
