"""The one rule that says whether a chain pays on the CPU.

It counts bytes that come from beyond a core's second-level cache. A chain saves those of the
results that pass between its stages, and a wait of all threads for each stage. It costs the right
operands that more tiles or threads must read, and the lines that two bands both compute. Open sizes
and the number of threads count with their hints.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxjit.compiler.kernels.cpu.chains import by_columns, layout
from onnxjit.compiler.kernels.cpu.chains.layout import Bands, Run
from onnxjit.compiler.kernels.formula import axes_of_steps
from onnxjit.compiler.kernels.launch import merge_axes
from onnxjit.compiler.problems import (
    Access,
    Chain,
    Contraction,
    Part,
    Rows,
    Stage,
    buffers_written,
    parts,
)
from onnxjit.compiler.target import Target
from onnxjit.plan.dims import likely, product
from onnxjit.plan.records import THREADS

_CACHE, _LAST_CACHE = 1 << 19, 1 << 24
"""The bytes that the second and the last level of cache are likely to keep."""

_WAIT = 1 << 15
"""The threads' wait between two kernels takes about as long as reading this many bytes."""

_LAYER = 1 << 17
"""What a chain must save for each layer with weights. By itself, such a layer would share its code
with others, which compiles sooner, and would have a kernel for few rows and knobs of its own."""

_FLOPS_PER_BYTE = 4
_BLOCK_ROWS = 256
"""By itself, a product reads its right operand once for so many rows."""


def gain(chain: Chain, target: Target, is_direct: Callable[[Contraction], bool]) -> float | None:
    """The bytes that the chain saves. It is None if neither it nor a longer one can be cut.

    `is_direct` says whether a product has no better engine than the GEMM that rows go through.
    """
    if by_columns.takes(chain, target):
        head = chain.stages[0].problem  # every thread computes a norm, so none may store it
        is_stored = isinstance(head, Rows) and not buffers_written(head) <= chain.held
        return -math.inf if is_stored else _saved(chain)
    if layout.objection(chain) or not all(map(is_direct, chain.products)):
        return None
    return _saved(chain) - _cost_by_rows(chain)


def _saved(chain: Chain) -> float:
    passed = {buffer for stage in chain.stages for buffer in stage.needs}
    sizes = ((likely(x.size) * x.dtype.itemsize, x in chain.held) for x in passed)
    traffic = sum(size * (_passes(size) if is_held else 0.5) for size, is_held in sizes)
    return traffic + _WAIT * (len(chain.stages) - 1)


def _passes(size: int) -> int:
    """What it costs to write a whole tensor and to read it, in multiples of its size. Main memory
    is slower than a cache, and the scores of long attention would also take much of it."""
    return 1 if size <= _CACHE else 2 if size <= _LAST_CACHE else 8


def _cost_by_rows(chain: Chain) -> float:
    if not chain.products or not all(map(_runs_along_rows, chain.stages)):
        return math.inf
    runs, bands = layout.runs_of(chain), layout.bands_of(chain, 1, {})
    layers = sum(not isinstance(x.b, Access) for x in chain.products)
    return (
        _LAYER * layers + _read_again(chain, runs[-1], bands) + _computed_twice(chain, runs, bands)
    )


def _read_again(chain: Chain, last: Run, bands: Bands) -> float:
    """How many more bytes of the right operands are read than by the products themselves.

    Each thread reads them, and each tile reads the share that the cache has lost. Measured, such a
    byte costs half as much as one of a result, but weights that the cache has lost cost as much.
    """
    slabs, threads = likely(last.slabs), likely(THREADS)
    sizes = list(map(_right_bytes, chain.products))
    tiles = slabs * math.ceil(likely(last.lines) / likely(bands.spans[-1]))
    cost, lost = 0.0, max(1 - _CACHE / sum(sizes), 0)
    for part, size in zip(chain.products, sizes, strict=True):
        rows, width = likely(product(part.body.shape[:-1])), likely(part.body.shape[-1])
        copies = slabs if isinstance(part.b, Access) else 1
        # Threads share a wide product by its columns, and so each reads a part of the weights.
        alone = max(copies, min(threads, rows // max(width, 24)))
        each_thread = max(copies, threads) - alone
        each_tile = max(tiles - max(copies, threads, rows / _BLOCK_ROWS), 0)
        cost += size * (each_thread + lost * each_tile * (1 if isinstance(part.b, Access) else 2))
    return cost / 2


def _computed_twice(chain: Chain, runs: Sequence[Run], bands: Bands) -> float:
    """The work on the lines that two bands have in common, and the time of threads without one."""
    cost, shared, number = 0.0, 0, likely(bands.number)
    for above, below in zip(runs[-2::-1], runs[:0:-1], strict=True):
        shared = max(layout.lines_under(chain, below, shared), 0)
        work = sum(_work(chain.stages[index].problem) for index in above.stages)
        cost += work * shared * (min(number, likely(THREADS)) - 1) / likely(above.lines)
    idle = max(likely(THREADS) / (likely(runs[0].slabs) * number) - 1, 0) if runs[1:] else 0
    return cost + idle * sum(map(_work, parts(chain)))


def _work(part: Part) -> float:
    """The time of a stage's arithmetic, in bytes. Narrower operands are multiplied faster."""
    size = part.a.memory.dtype.itemsize if isinstance(part, Contraction) else 4
    return likely(layout.flops_of(part)) * size / 4 / _FLOPS_PER_BYTE


def _runs_along_rows(stage: Stage) -> bool:
    """A map that transposes, gathers by lanes or has short rows has better loops by itself."""
    body = stage.problem.body
    if not isinstance(stage.problem, Rows) or stage.problem.reduced == (len(body.shape) - 1,):
        return True
    moves = axes_of_steps(body.formula, [x.strides for x in body.operands])
    offsets = (x.args[0] for x in body.formula.steps if x.op == "load" and x.args)
    if any(not moves[offset].isdisjoint(stage.column_axes) for offset in offsets):
        return False
    inner = merge_axes(body.shape, [x.strides for x in body.operands], stage.column_axes, True)
    return likely(inner.sizes[-1]) >= 16 and all(x[-1] in (0, 1) for x in inner.strides)


def _right_bytes(part: Contraction) -> int:
    return likely(layout.depth_of(part) * part.body.shape[-1]) * part.a.memory.dtype.itemsize
