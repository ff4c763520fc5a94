"""Binds a segment to sizes: checks its guards, and evaluates each distinct dim once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.devices.base import Commands, Module
from onnxjit.errors import Fail
from onnxjit.plan.dim_table import compile_dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import THREADS, DType, Plan, Segment

_CACHED_SHAPES = 128
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


@dataclass(frozen=True)
class Bound:
    commands: Commands
    allocations: tuple[tuple[int, tuple[int, ...], DType | None], ...]
    """The index, shape and type of each external that the kernels write."""


class Binder:
    """`bind` takes the values of `symbols`, and gives None if they fail a guard."""

    def __init__(
        self, plan: Plan, segment: Segment, symbols: Sequence[str], module: Module, threads: int
    ) -> None:
        rows: dict[Dim, int] = {}

        def row(dim: Dim) -> int:
            return rows.setdefault(dim, len(rows))

        recording = module.record(segment.kernels, segment.arena, row)
        externals = [(index, plan.externals[index]) for index in segment.allocations]
        allocations = [(i, [row(size) for size in e.shape], e.dtype) for i, e in externals]
        constants = np.array([dim if isinstance(dim, int) else 0 for dim in rows], np.int64)
        symbolic = {dim: index for dim, index in rows.items() if not isinstance(dim, int)}
        places = np.array(list(symbolic.values()), np.intp)
        evaluate = compile_dims(symbolic, [*symbols, str(THREADS)])
        guards = compile_dims((guard.dim for guard in segment.guards), symbols)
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
            shapes = ((i, tuple(table[shape].tolist()), dtype) for i, shape, dtype in allocations)
            return Bound(recording.bind(table, threads), tuple(shapes))

        self.bind = bind
