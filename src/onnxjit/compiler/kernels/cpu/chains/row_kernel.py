"""The loop nest that takes a tile of rows through all stages of a chain.

    for each band of a slab                      an item
        for each tile of the band's lines
            for each run, the lines that the next run needs and has not had yet
                for each stage of the run

Between the stages of a run, a tile lies in scratch memory. Between runs, a ring there holds the few
lines that the next window covers. A thread that goes on with the next band finds those there, so
lines are computed twice only where two threads meet.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit.compiler.kernels.cpu.chains.stages import (
    BatchStage,
    LayerStage,
    RowStage,
    Tile,
    WindowStage,
    Writer,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import KEYS_PER_ROUND
from onnxjit.compiler.kernels.key_counts import KeyCounts
from onnxjit.compiler.kernels.launch import (
    Local,
    Size,
    value,
    values,
)
from onnxjit.compiler.kernels.windows import KernelAxis
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.frozen import frozen

Lines = tuple[Value, Value]
AnyStage = RowStage | WindowStage | LayerStage | BatchStage


@frozen()
class Held:
    """Where the rows of a held result lie."""

    name: str
    memory: Local
    pitch: Size


@frozen()
class Ring(Held):
    """The last result of a run, and the next run's window over its lines."""

    window: KernelAxis
    reach: int
    lines: int


@frozen()
class RunCode:
    stages: tuple[AnyStage, ...]
    lines: Size
    length: Size
    held: tuple[Held, ...]
    ring: Ring | None


@frozen()
class ChainKernel:
    """Each item is a band of a slab."""

    runs: tuple[RunCode, ...]
    bands: Size
    unit: int
    step: Size
    """The lines of a tile in the last run."""
    progress: Local | None
    """The thread's last item, and then the end of the lines in each ring."""
    horizon: Size | None
    """Under a causal mask, the last key that the first row sees."""
    key_counts: KeyCounts | None
    has_fixed_keys: bool
    """Code for a fixed number of keys may take whole rounds of the softmax for granted."""

    def write(self, k: Code) -> None:
        (first, end), bands, onward = k.items(), value(k, self.bands), k.var(0)
        lines, step = values(k, (self.runs[-1].lines, self.step))
        units = (lines + (self.unit - 1)) // self.unit
        writers = [[self._writer(k, x, onward.get) for x in run.stages] for run in self.runs]
        if self.progress:
            with k.when(~k.resumed()):
                self.progress.pointer(k).store(-1)
        for item in k.range(first, end):
            slab, band = k.unravel(item, [0, bands])
            onward.set((item + 1).min(end - 1) // bands)
            if self.horizon is not None:  # the last rows see the most keys, and pack for the others
                band = bands - 1 - band
            top, bottom = ((n * units // bands * self.unit).min(lines) for n in (band, band + 1))
            ready = self._ready(k, item, band)
            for line in k.range(top, bottom, step):
                spans = self._spans(k, (line, (line + step).min(bottom)), ready)
                for run, own, span in zip(self.runs, writers, spans, strict=True):
                    self._write_run(k, run, own, slab, span)

    def _ready(self, k: Code, item: Value, band: Value) -> list[Value]:
        """Where the end of each ring's lines is kept. They stay if the band follows the last."""
        if not self.progress:
            return []
        last, *ends = (self.progress.pointer(k) + index for index in range(len(self.runs)))
        with k.when(band.eq(0) | last.load().ne(item - 1)):
            for end in ends:
                end.store(0)
        last.store(item)
        return ends

    def _spans(self, k: Code, last: Lines, ready: Sequence[Value]) -> list[Lines]:
        """The lines that each run must compute."""
        spans = [last]
        for run, done in zip(self.runs[-2::-1], ready, strict=True):
            assert run.ring
            (top, bottom), window = spans[0], run.ring.window
            end = (window.coordinate(k, bottom - 1, 0) + run.ring.reach).min(value(k, run.lines))
            spans.insert(0, (window.coordinate(k, top, 0).max(done.load()), end))
            done.store(end.max(0))
        return spans

    def _writer(self, k: Code, stage: AnyStage, onward: Callable[[], Value]) -> Writer:
        if not isinstance(stage, RowStage):
            return stage.writer(k)
        products = [x for x in self.runs[0].stages if isinstance(x, BatchStage)]

        def write(tile: Tile) -> None:
            """Arithmetic on a row leaves the memory idle, so it prefetches for the next item."""
            stage.write_rows(k, tile, [x for one in products for x in one.upcoming(k, onward())])

        return write

    def _write_run(
        self, k: Code, run: RunCode, writers: Sequence[Writer], slab: Value, span: Lines
    ) -> None:
        lines, length = values(k, (run.lines, run.length))

        def compute(top: Value, bottom: Value) -> None:
            first, end = ((slab * lines + x) * length for x in (top, bottom))
            for held in run.held:
                k.locate(held.name, held.memory.pointer(k) + (0 - first * value(k, held.pitch)))
            if ring := run.ring:
                row = (top & (ring.lines - 1)) * length - first
                k.locate(ring.name, ring.memory.pointer(k) + row * value(k, ring.pitch))
            tile = Tile(slab, (top, bottom), (first, end), self._seen(k, slab, bottom))
            for write in writers:
                write(tile)

        if not run.ring:
            compute(*span)
            return
        size, (top, bottom) = run.ring.lines, span
        with k.when(top < bottom):
            for lap in k.range(top & -size, bottom, size):
                compute(top.max(lap), bottom.min(lap + size))
        k.locate(run.ring.name, run.ring.memory.pointer(k))

    def _seen(self, k: Code, slab: Value, bottom: Value) -> Value | None:
        """The keys that a tile needs. Whole rounds of the softmax keep the order of its sums."""
        if self.key_counts:
            unit = KEYS_PER_ROUND // (1 if self.has_fixed_keys else 4)
            keys = (self.key_counts.of(k, slab) + (unit - 1)) // unit * unit
        elif self.horizon is not None:
            last = (value(k, self.horizon) + bottom).max(1) - 1
            keys = (last // KEYS_PER_ROUND + 1) * KEYS_PER_ROUND
        else:
            return None
        scores = self.runs[0].stages[0]
        assert isinstance(scores, BatchStage)
        return keys.min(value(k, scores.product.width))
