"""Binds a segment to sizes: checks its guards, and evaluates each distinct dim once."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from onnxjit.devices.base import Commands
from onnxjit.errors import Fail
from onnxjit.frozen import frozen
from onnxjit.plan.dim_table import DimTable
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, THREADS, DType, Plan, Segment
from onnxjit.runtime.batches import Batch
from onnxjit.runtime.runners import RUNNERS, Loaded

_CACHED_SHAPES = 128
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


@frozen()
class Bound:
    """A segment's commands and memory needs for one set of sizes."""

    commands: tuple[Commands, ...]
    """The commands of each batch."""
    allocations: tuple[tuple[int, int, tuple[int, ...], DType | None], ...]
    """The device, index, shape and type of each external that the tasks are the first to write."""
    memory: tuple[tuple[list[int], dict[int, int]], ...]
    """For each device, the bytes of its arena's allocations, and of its new mirrors."""


class Binder:
    """Binds a segment. `bind` takes the values of `symbols`, and gives None if a guard fails."""

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        batches: Sequence[Batch],
        symbols: Sequence[str],
        loaded: Loaded,
        threads: int,
    ) -> None:
        rows: dict[Dim, int] = {}

        def row(dim: Dim) -> int:
            return rows.setdefault(dim, len(rows))

        recordings = [RUNNERS[type(b.tasks[0])](b.tasks, loaded, row) for b in batches]
        arenas = [[row(size) for size in arena] for arena in segment.arenas]
        allocations = [
            (device, index, [row(size) for size in external.shape], external.dtype)
            for device, index in segment.allocations
            for external in [plan.externals[index]]
        ]
        try:
            constants = np.array([dim if isinstance(dim, int) else 0 for dim in rows], np.int64)
        except OverflowError:
            raise Fail(
                "The model needs more work or memory than the limit of 64 bits can count."
            ) from None
        symbolic = {dim: index for dim, index in rows.items() if not isinstance(dim, int)}
        places = np.array(list(symbolic.values()), np.intp)
        self.tables = (
            DimTable.of(symbolic, [*symbols, str(THREADS)], segment.tables),
            DimTable.of((guard.dim for guard in segment.guards), symbols, segment.tables),
        )
        evaluate, guards = (table.function() for table in self.tables)
        relations = [_RELATIONS[guard.relation] for guard in segment.guards]

        @functools.lru_cache(_CACHED_SHAPES)
        def bind(sizes: tuple[int, ...]) -> Bound | None:
            try:
                if not all(holds(x, 0) for holds, x in zip(relations, guards(*sizes), strict=True)):
                    return None
            except ZeroDivisionError:  # by a size that another guard requires to be positive
                return None
            table = constants.copy()
            try:
                table[places] = evaluate(*sizes, threads)
            except OverflowError:
                raise Fail("These inputs need tensors that are too large to address.") from None
            memory: list[tuple[list[int], dict[int, int]]]
            memory, arrays = [(table[arena].tolist(), {}) for arena in arenas], []
            for device, index, axes, dtype in allocations:
                shape = tuple(table[axes].tolist())
                arrays.append((device, index, shape, dtype))
                if device != HOST:
                    memory[device][1][index] = math.prod(shape) * np.dtype(dtype).itemsize
            commands = tuple(recording.bind(table, threads) for recording in recordings)
            return Bound(commands, tuple(arrays), tuple(memory))

        self.bind = bind
