"""Packs the arguments of a segment that Python runs, from the dims that the bytecode evaluated."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnxjit.devices.base import Commands
from onnxjit.errors import Fail
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, Array, Plan, Segment
from onnxjit.runtime.batches import Batch
from onnxjit.runtime.runners import RUNNERS, Loaded

_CACHED_SHAPES = 128


@frozen()
class Bound:
    """A segment's commands and memory needs for one set of sizes."""

    commands: tuple[Commands, ...]
    """The commands of each batch."""
    memory: tuple[tuple[list[int], dict[int, int], dict[int, int]], ...]
    """For each device, the bytes of its arena's allocations, of its new mirrors and cells, and of
    the cells that it extends."""


class Binder:
    """Binds a segment, and keeps the result for the sizes that came last."""

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        batches: Sequence[Batch],
        registers: Mapping[Dim, int],
        loaded: Loaded,
        threads: int,
    ) -> None:
        rows: dict[Dim, int] = {}

        def row(dim: Dim) -> int:
            return rows.setdefault(dim, len(rows))

        self._recordings = [RUNNERS[type(b.tasks[0])](b.tasks, loaded, row) for b in batches]
        self._arenas = [[row(size) for size in arena] for arena in segment.arenas]
        self._needs = [
            (device, index, [*map(row, x.shape), row(np.dtype(x.dtype).itemsize)], False)
            for device, index in segment.allocations
            for x in [plan.externals[index]]
        ]
        self._needs += [(d, cell, [row(n)], keeps) for d, cell, n, keeps in segment.reservations]
        self._constants = np.array([dim if isinstance(dim, int) else 0 for dim in rows], np.int64)
        symbolic = {dim: index for dim, index in rows.items() if not isinstance(dim, int)}
        self._places = np.array(list(symbolic.values()), np.intp)
        self._registers = np.array([registers[dim] for dim in symbolic], np.intp)
        self._threads, self._bound = threads, dict[tuple[int, ...], Bound]()

    def bind(self, sizes: tuple[int, ...], registers: Array) -> Bound:
        """`sizes` are the values of the symbols that the segment's dims depend on."""
        bound = self._bound.pop(sizes, None) or self.pack(registers)
        self._bound[sizes] = bound
        if len(self._bound) > _CACHED_SHAPES:
            for oldest in list(self._bound)[:1]:
                self._bound.pop(oldest, None)
        return bound

    def pack(self, registers: Array) -> Bound:
        values = registers[self._registers]
        if values.max(initial=0) == np.iinfo(np.int64).max:  # the bytecode's products saturate
            raise Fail("These inputs need tensors that are too large to address.")
        table = self._constants.copy()
        table[self._places] = values
        memory = tuple(
            (table[x].tolist(), dict[int, int](), dict[int, int]()) for x in self._arenas
        )
        for device, index, factors, extends in self._needs:
            if device != HOST:
                sizes = memory[device][2] if extends else memory[device][1]
                sizes[index] = max(sizes.get(index, 0), math.prod(table[factors].tolist()))
        return Bound(tuple(one.bind(table, self._threads) for one in self._recordings), memory)
