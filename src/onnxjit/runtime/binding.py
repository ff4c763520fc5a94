"""Packs the arguments of the tasks of GPUs, from the dims that the bytecode evaluated."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxjit.devices.base import Commands, Program
from onnxjit.errors import Fail
from onnxjit.frozen import frozen
from onnxjit.plan.control import Step
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, Array, Plan
from onnxjit.runtime.batches import Batch
from onnxjit.runtime.host import TOO_LARGE
from onnxjit.runtime.runners import record

_CACHED_SHAPES = 128


@frozen()
class Bound:
    """A segment's commands and memory needs for one set of sizes."""

    commands: tuple[Commands, ...]
    """The commands of each batch."""
    memory: dict[int, tuple[list[int], dict[int, int], dict[int, int]]]
    """For each GPU, the bytes of its arena's allocations, of its new mirrors and cells, and of
    the cells that it extends."""
    shapes: dict[int, tuple[int, ...]]
    """The shape of each array that a GPU is the first to write."""


class Binder:
    """Binds a segment, and keeps the result for the sizes that came last."""

    def __init__(
        self, plan: Plan, step: Step, batches: Sequence[Batch], programs: Sequence[Program]
    ) -> None:
        segment, (registers, self._symbols, starts) = plan.segments[step.segment], step.operands
        rows: dict[Dim, int] = {}

        def row(dim: Dim) -> int:
            return rows.setdefault(dim, len(rows))

        self._recordings = [record(batch, programs, starts, row) for batch in batches]
        self._arenas = [[row(size) for size in arena] for arena in segment.arenas[HOST + 1 :]]
        arrays = [(d, i, plan.externals[i]) for d, i in segment.allocations if d != HOST]
        self._shapes = {i: [*map(row, x.shape)] for _, i, x in arrays}
        self._needs = [
            (device, index, [*self._shapes[index], row(np.dtype(x.dtype).itemsize)], False)
            for device, index, x in arrays
        ]
        cells = (x for x in segment.reservations if x.device != HOST)
        self._needs += [(device, cell, [row(n)], keeps) for device, cell, n, keeps in cells]
        self._constants = np.array([dim if isinstance(dim, int) else 0 for dim in rows], np.int64)
        symbolic = {dim: index for dim, index in rows.items() if not isinstance(dim, int)}
        self._places = np.array(list(symbolic.values()), np.intp)
        self._registers = np.array([registers[dim] for dim in symbolic], np.intp)
        self._bound = dict[tuple[int, ...], Bound]()

    def bind(self, registers: Array) -> Bound:
        sizes = tuple(map(registers.item, self._symbols))
        bound = self._bound.pop(sizes, None) or self._pack(registers)
        self._bound[sizes] = bound
        if len(self._bound) > _CACHED_SHAPES:
            for oldest in list(self._bound)[:1]:
                self._bound.pop(oldest, None)
        return bound

    def _pack(self, registers: Array) -> Bound:
        values = registers[self._registers]
        if values.max(initial=0) == np.iinfo(np.int64).max:  # the bytecode's products saturate
            raise Fail(TOO_LARGE)
        table = self._constants.copy()
        table[self._places] = values
        memory = {
            device: (table[rows].tolist(), dict[int, int](), dict[int, int]())
            for device, rows in enumerate(self._arenas, HOST + 1)
        }
        for device, index, factors, extends in self._needs:
            sizes = memory[device][2] if extends else memory[device][1]
            sizes[index] = max(sizes.get(index, 0), math.prod(table[factors].tolist()))
        shapes = {index: tuple(table[rows].tolist()) for index, rows in self._shapes.items()}
        return Bound(tuple(one.bind(table) for one in self._recordings), memory, shapes)
