"""Streams operands through local memory in stages, so that their loads overlap the arithmetic.

    fetch all stages but one
    for each slice of the depth
        wait for the oldest stage, and for the other threads
        start to fetch the stage that has just been used up
        multiply the oldest stage

From Ampere on, a fetch is an asynchronous copy. Otherwise there are two stages, and a thread holds
what it has loaded in registers until it has multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.dtypes import U8, U32
from onnxjit.compiler.language import intrinsics
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan.records import DType

CHUNK = 16
"""The bytes of the widest load, and of one copy."""

STEP = 4 * CHUNK
"""The bytes of depth that a product takes at a time. A slice has a whole number of steps."""

Later: TypeAlias = Callable[[], object]
"""Emits code that was held back, such as the store of a loaded vector to local memory."""

_CHUNK_WORDS = CHUNK // 4
_CHUNKS_IN_BANKS = 8


@frozen()
class SharedTile:
    """Lines of chunks in a work-group's local memory, once for each stage.

    Eight neighbouring lines have each chunk in different banks. A swizzle does that by permuting
    the chunks of a line, which takes whole steps. Otherwise lines get an odd length.
    """

    lines: int
    chunks: int
    stages: int = 1
    swizzled: bool = True
    start: int = 0
    """The tile's offset in the work-group's one array, in words."""

    @property
    def pitch(self) -> int:
        """The words from one line to the next."""
        return _CHUNK_WORDS * (self.chunks if self.swizzled else self.chunks | 1)

    @property
    def end(self) -> int:
        return self.start + self.stages * self.lines * self.pitch

    def at(self, memory: Value, stage: Index, line: Value, chunk: Index, below: int = 0) -> Value:
        """A pointer to a chunk of line `line + below`. The swizzle repeats every eight lines, so
        most of `below` becomes a constant of the instruction."""
        line, chunk = line + below % _CHUNKS_IN_BANKS, line.like(chunk)
        if self.swizzled:
            is_long = self.chunks % _CHUNKS_IN_BANKS == 0
            chunk = chunk.apply("xor", line & 7 if is_long else (line >> 1) & 3)
        fixed = self.start + (below - below % _CHUNKS_IN_BANKS) * self.pitch
        place = line * (4 * self.pitch) + chunk * CHUNK  # in bytes, which spares a shift
        first = memory.pointer(U8) + line.like(stage) * (4 * self.lines * self.pitch)
        return (first + place).pointer(U32) + fixed


class Cell(NamedTuple):
    """A chunk of a tile that a thread fetches."""

    first: Value
    below: int
    chunk: Value
    exists: Value | None
    """Whether the thread has one, if the tile has fewer chunks than the threads take."""

    @property
    def line(self) -> Value:
        return self.first + self.below


@frozen()
class Transfer:
    """How an operand gets from global memory into a tile."""

    stored: DType
    staged: DType
    """The type in local memory, which is wider for FMAs."""
    is_whole: bool
    """Whether each chunk's elements are one aligned vector, and exist all or not at all."""
    is_async: bool
    by_lines: bool = False
    """Whether neighbours in memory go to neighbouring lines, and not along one."""

    @property
    def lanes(self) -> int:
        return CHUNK // self.staged.itemsize

    def cells(self, k: Code, tile: SharedTile, group: int) -> list[Cell]:
        """Shares out a tile's chunks, so that neighbouring threads read neighbouring memory."""
        member, count, cells = k.member(), tile.lines * tile.chunks, []
        for first in range(0, count, group):
            number, exists = member + first, None
            if first + group > count:
                number, exists = number.min(count - 1), number < count
            if self.by_lines:
                cells.append(Cell(number % tile.lines, 0, number // tile.lines, exists))
            elif exists or group % tile.chunks:
                cells.append(Cell(number // tile.chunks, 0, number % tile.chunks, exists))
            else:
                below = first // tile.chunks
                cells.append(Cell(member // tile.chunks, below, member % tile.chunks, None))
        return cells

    def fetch(
        self,
        k: Code,
        cell: Cell,
        target: Value,
        source: Value,
        stride: Value,
        present: Value,
        count: Value | None = None,
    ) -> Later:
        """Starts to move one chunk, whose elements lie `stride` apart. It becomes zeros unless it
        is `present`, and so do its elements from `count` on."""
        lanes, present = self.lanes, present & cell.exists if cell.exists else present
        if self.is_whole and count:
            present &= count > 0
        if self.is_async:
            copy = target, source.pointer(U32), ~present
            _unless_spare(k, cell, lambda: intrinsics.call(k, "copy_async", *copy))
            return lambda: None
        if self.is_whole and self.stored == self.staged:  # words need no unpacking
            source, lanes = source.pointer(U32), _CHUNK_WORDS
        loaded = k.var(k.const(0, source.dtype, lanes))
        offsets = None if self.is_whole else k.lane_numbers(lanes) * stride
        if self.is_whole or not count:
            with k.when(present):
                loaded.set(source.load(Span(lanes, aligned=self.is_whole), offsets))
        else:
            loaded.set(source.load(Span(lanes, present.select(count, 0)), offsets))

        def put() -> None:
            vector = loaded.get()
            if self.stored != self.staged:
                vector = cast(vector, self.stored, self.staged)
            target.pointer(vector.dtype).store(vector, Span(lanes, aligned=True))

        return lambda: _unless_spare(k, cell, put)


def _unless_spare(k: Code, cell: Cell, write: Later) -> None:
    if cell.exists:
        with k.when(cell.exists):
            write()
    else:
        write()


def run(
    k: Code,
    stages: int,
    is_async: bool,
    slices: Value,
    fetch: Callable[[Index, Value], Sequence[Later]],
    multiply: Callable[[Value, Value, Later], None],
    has_warpgroups: bool,
) -> None:
    """The main loop. Afterwards, no thread uses the stages any more.

    `fetch` takes a stage and whether a slice is left, and moves on to the next slice. `multiply`
    takes a stage, the number of its slice, and what starts the next fetch, which it has to call.
    """

    def begin(stage: Index, present: Value) -> Sequence[Later]:
        puts = fetch(stage, present)
        if is_async:
            intrinsics.call(k, "commit_copies")
        return puts

    def wait(pending: int) -> None:
        if is_async:
            intrinsics.call(k, f"wait_for_copies_{pending}")
        if has_warpgroups:
            intrinsics.call(k, "show_to_products")
        k.barrier()

    for stage in k.range(0, stages - 1):
        for put in begin(stage, stage < slices):
            put()
    oldest, free, puts = k.var(0), k.var(stages - 1), list[Later]()
    for number in k.range(0, slices, is_main=True):
        wait(stages - 2)
        stage, is_left = oldest.get(), number + (stages - 1) < slices
        multiply(stage, number, lambda: puts.extend(begin(free.get(), is_left)))  # noqa: B023
        for put in puts:
            put()
        free.set(stage)
        oldest.set(stage.eq(stages - 1).select(0, stage + 1))
    wait(0)
