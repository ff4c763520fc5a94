"""Lays out the arguments of a queue's kernels. Each takes an int64 for each buffer, which starts as
its offset, and then its scalars."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.gpu.slots import Key, key_of
from onnxjit.errors import Fail
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, KernelTask, Region, Signature, Space

_LARGEST_EXTENT = 2**31 - 2**20
"""The largest extent. Kernels count in 32 bits, and overshoot by up to a tile."""


class PackedKernel(NamedTuple):
    """A kernel that a task may launch. A task's alternatives share their words."""

    task: int
    entry: Signature
    keys: tuple[Key, ...]
    words: slice


class Dispatch(NamedTuple):
    """One launch of a bound task."""

    kernel: int
    """The kernel's position in `Launches.each`."""
    groups: int
    phase: int


class Launches:
    def __init__(
        self, tasks: Sequence[KernelTask], functions: Mapping[str, Signature], row: base.Row
    ) -> None:
        self.device, self.tasks, self.each = tasks[0].device, len(tasks), list[PackedKernel]()
        words: list[Dim] = []
        self._firsts: list[int] = []
        for number, task in enumerate(tasks):
            start, regions = len(words), task.regions
            words += [*map(_offset, regions), *task.scalars]
            self._firsts.append(len(self.each))
            for entry in map(functions.__getitem__, (task.function, *task.alternatives)):
                if (len(task.bindings), len(task.scalars)) != (entry.buffers, entry.scalars):
                    raise Fail(f"The plan passes the wrong arguments to its kernel {entry.name}.")
                keys = tuple(map(key_of, regions))
                self.each.append(PackedKernel(number, entry, keys, slice(start, len(words))))
        every = (key for one in self.each for key in one.keys)
        self.changing = tuple(dict.fromkeys(key for key in every if key[0] is not Space.WEIGHT))
        """The memory that may differ from one run to the next."""
        extents = {row(extent): task for task in tasks for extent in task.extents}
        self._owners = [task.nodes[-1] if task.nodes else "" for task in extents.values()]
        self._extents = np.array(list(extents), np.intp)
        self._words = np.array([row(word) for word in words], np.intp)
        self._grids = np.array([[*map(row, (x.choice, x.items, x.phases))] for x in tasks], np.intp)

    def bind(self, table: Array, device: str) -> tuple[Array, list[Dispatch]]:
        """All the arguments, and the launches that are not empty."""
        extents = np.abs(table[self._extents])
        if extents.max(initial=0) > _LARGEST_EXTENT:
            raise Fail(
                f"Node {self._owners[extents.argmax()]!r} would work on {extents.max():,} "
                f"elements, but kernels on {device} take {_LARGEST_EXTENT:,} at the most. "
                "Use a smaller batch, or the CPU."
            )
        grids = zip(self._firsts, table[self._grids].tolist(), strict=True)
        return table[self._words], [
            Dispatch(first + choice, items // phases, phase)
            for first, (choice, items, phases) in grids
            for phase in range(phases if items > 0 else 0)
        ]


def _offset(region: Region) -> Dim:
    return region.offset + 16 * region.index if region.space is Space.FAULTS else region.offset
