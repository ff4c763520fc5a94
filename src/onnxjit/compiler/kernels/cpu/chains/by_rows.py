"""The engines `attention`, `band` and `chain`, which take a tile of rows through all stages.

    for each band of a slab                      an item
        for each tile of the band's lines
            for each run, the lines that the next run needs and has not had yet
                for each stage of the run

Between the stages of a run, a tile lies in scratch memory. Between runs, a ring there holds the few
lines that the next window covers. The three names differ only in their knobs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxjit.compiler.kernels.cpu import stencil
from onnxjit.compiler.kernels.cpu.chains import layout
from onnxjit.compiler.kernels.cpu.chains.stages import (
    BatchStage,
    LayerStage,
    RowStage,
    Tile,
    WindowStage,
    Writer,
    in_scratch,
    width_of,
)
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.engine import Knobs, Options, likely_best
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.windows import KernelAxis, stencil_flops, window_axes
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import (
    Access,
    Buffer,
    Chain,
    Contraction,
    Need,
    Rows,
    Stage,
    Stencil,
    buffers_read,
    buffers_written,
    parts,
)
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, minimum, round_up
from onnxjit.plan.records import Text

_TILES_PER_BLOCK = 10
_KEYS_PER_ROUND = 64

_MOST_KEPT_BYTES = 8 << 20
"""Up to this size, a thread packs a slab's right operands once, if it has four tiles or more."""

AnyStage = RowStage | WindowStage | LayerStage | BatchStage


@frozen()
class _Held:
    name: str
    memory: Local
    pitch: Size


@frozen()
class _Ring(_Held):
    """The last result of a run, and the next run's window over its lines."""

    window: KernelAxis
    reach: int


@frozen()
class _Run:
    stages: tuple[AnyStage, ...]
    lines: Size
    length: Size
    held: tuple[_Held, ...]
    ring: _Ring | None


@frozen()
class ChainKernel:
    """Each item is a band of a slab."""

    runs: tuple[_Run, ...]
    bands: Size
    unit: int
    step: Size
    """The lines of a tile in the last run."""
    horizon: Size | None
    """Under a causal mask, the last key that the first row sees."""

    def write(self, k: Code) -> None:
        (first, end), bands, onward = k.items(), value(k, self.bands), k.var(0)
        lines, step = values(k, (self.runs[-1].lines, self.step))
        units = (lines + (self.unit - 1)) // self.unit
        writers = [[self._writer(k, x, onward.get) for x in run.stages] for run in self.runs]
        for item in k.range(first, end):
            slab, band = k.unravel(item, [0, bands])
            onward.set((item + 1).min(end - 1) // bands)
            if self.horizon is not None:  # the last rows see the most keys, and pack for the others
                band = bands - 1 - band
            top, bottom = ((n * units // bands * self.unit).min(lines) for n in (band, band + 1))
            ready = [k.var(0) for _ in self.runs[1:]]
            for line in k.range(top, bottom, step):
                spans = [(line, (line + step).min(bottom))]
                for run, done in zip(self.runs[-2::-1], ready, strict=True):
                    assert run.ring
                    low, high = (
                        run.ring.window.coordinate(k, x - n, 0) for n, x in enumerate(spans[0])
                    )
                    high = (high + run.ring.reach).min(value(k, run.lines))
                    spans.insert(0, (low.max(done.get()), high))
                    done.set(high.max(0))
                for run, own, span in zip(self.runs, writers, spans, strict=True):
                    self._write_run(k, run, own, slab, span)

    def _writer(self, k: Code, stage: AnyStage, onward: Callable[[], Value]) -> Writer:
        if not isinstance(stage, RowStage):
            return stage.writer(k)
        products = [x for x in self.runs[0].stages if isinstance(x, BatchStage)]

        def write(tile: Tile) -> None:
            """Arithmetic on a row leaves the memory idle, so it prefetches for the next item."""
            stage.write_rows(k, tile, [x.prefetcher(k, onward()) for x in products])

        return write

    def _write_run(
        self, k: Code, run: _Run, writers: Sequence[Writer], slab: Value, span: tuple[Value, Value]
    ) -> None:
        lines, length = values(k, (run.lines, run.length))

        def compute(top: Value, bottom: Value) -> None:
            first, end = ((slab * lines + x) * length for x in (top, bottom))
            for held in run.held:
                k.locate(held.name, held.memory.pointer(k) + (0 - first * value(k, held.pitch)))
            if ring := run.ring:
                row = (top & (ring.window.ring - 1)) * length - first
                k.locate(ring.name, ring.memory.pointer(k) + row * value(k, ring.pitch))
            tile = Tile(slab, (top, bottom), (first, end), self._seen(k, bottom))
            for write in writers:
                write(tile)

        if not run.ring:
            compute(*span)
            return
        size, (top, bottom) = run.ring.window.ring, span
        with k.when(top < bottom):
            for lap in k.range(top & -size, bottom, size):
                compute(top.max(lap), bottom.min(lap + size))
        k.locate(run.ring.name, run.ring.memory.pointer(k))

    def _seen(self, k: Code, bottom: Value) -> Value | None:
        """The keys that a tile needs. Whole rounds of the softmax keep the order of its sums."""
        if self.horizon is None:
            return None
        scores = self.runs[0].stages[0]
        assert isinstance(scores, BatchStage)
        rounds = ((value(k, self.horizon) + bottom).max(1) - 1) // _KEYS_PER_ROUND + 1
        return (rounds * _KEYS_PER_ROUND).min(value(k, scores.product.width))


def options(kind: type[MicroKernel] | None, chain: Chain, target: Target) -> Options:
    windows = [x for x in parts(chain) if isinstance(x, Stencil)]
    strips = stencil.options(windows[0], target) if windows else {}
    if layout.runs_of(chain)[1:]:
        return {"bands_per_thread": layout.BANDS_PER_THREAD, **strips}
    return {"scores_kb" if name_of(chain) == "attention" else "tile_kb": layout.TILE_KB, **strips}


def _horizon(chain: Chain) -> Access | None:
    """A horizon speaks of the weights that rows of scores have become, which nothing else reads."""
    kinds = [type(x) for x in parts(chain)]
    results = {x for part in parts(chain)[:-1] for x in buffers_written(part)}
    applies = kinds == [Contraction, Rows, Contraction] and results <= chain.held
    return chain.products[-1].horizon if applies else None


def _overwritten(chain: Chain, stage: Stage) -> Buffer | None:
    """The held result whose place a row's only result can take, as a softmax's does."""
    part = stage.problem
    result, *others = part.body.written()
    for buffer in stage.needs if isinstance(part, Rows) and not others else ():
        readers = [x for x in parts(chain) if buffer in buffers_read(x)]
        places = {
            (x.offset, x.strides)
            for x in (result, *part.body.operands)
            if x.buffer in (buffer, result.buffer)
        }
        alike = (buffer.dtype, buffer.size) == (result.memory.dtype, result.memory.size)
        if buffer in chain.held and not readers[1:] and alike and len(places) == 1:
            return buffer
    return None


def launch(
    engine: str,
    kind: type[MicroKernel] | None,
    chain: Chain,
    target: Target,
    knobs: Knobs,
) -> Launch:
    """Without a kind of micro-kernel, each product takes its own likely best."""
    args, runs = Arguments(), layout.runs_of(chain)
    ringed = {x for one in chain.stages for x, need in one.needs.items() if need is Need.HALO}
    # Other pitches are never a power of two, which would crowd a few cache sets.
    pitches = {
        x: width_of(stage) if x in ringed else round_up(width_of(stage), 32) + 16
        for stage in chain.stages
        for access in stage.problem.body.written()
        if (x := access.memory) in chain.held
    }
    for number, buffer in enumerate(pitches):
        args.hold(buffer, f"held {number}")
    first = Blocking.of(chain.products[0], target, kind) if chain.products else None
    tile_kb = knobs.get("scores_kb", knobs.get("tile_kb", 0))
    per_thread = knobs.get("bands_per_thread", 0)
    bands = layout.bands_of(chain, first.corner[0] if first else 1, tile_kb, per_thread)
    stages, flops, planned, ring = in_scratch(chain, pitches), list[Dim](), list[_Run](), 0
    horizon = _horizon(chain)

    def product(part: Contraction, rows: Dim) -> LayerStage | BatchStage:
        blocking = Blocking.of(
            part.with_one_row_axis() if layout.is_batched(chain) else part, target, kind
        )
        flops.append(blocking.flops)
        axes = range(blocking.problem.batch_rank)
        batch = merge_axes(part.body.shape, blocking.batch_strides(), axes)
        tall, wide = (
            blocking.corner[0] * _TILES_PER_BLOCK,
            round_up(blocking.width, blocking.corner[1]),
        )
        if not layout.is_batched(chain):
            return LayerStage(Gemm.plan(args, target, blocking, batch, tall, wide), tall)
        panels = sum(x.depth * x.body.shape[-1] * x.a.memory.dtype.itemsize for x in chain.products)
        tiles = bands.number * dims.product(part.body.shape[part.batch_rank : -2])
        keeps = minimum(tiles // 4, minimum(_MOST_KEPT_BYTES // panels, 1))
        gemm = Gemm.plan(
            args, target, blocking, batch, round_up(rows, blocking.corner[0]), wide, keeps
        )
        return BatchStage(gemm, tuple(map(args.size, batch.sizes)), part.horizon is not None)

    def code_of(stage: Stage, rows: Dim, ring: int) -> AnyStage:
        part = _over_ring(stage.problem, ring) if ring else stage.problem
        if isinstance(part, Contraction):
            return product(part, rows)
        if isinstance(part, Rows):
            return RowStage.plan(args, target, stage)
        flops.append(stencil_flops(part))
        own = {**likely_best(stencil.options(part, target)), "strips_ahead": 0}
        return WindowStage(stencil.plan(args, target, part, {**own, **knobs}))

    for run, span in zip(runs, bands.spans, strict=True):
        rows, own = span * run.length, stages[run.stages.start : run.stages.stop]
        code = tuple(code_of(x, rows, 0 if n else ring) for n, x in enumerate(own))
        held, last = dict[Buffer, _Held](), None
        for index in run.stages:
            before = _overwritten(chain, chain.stages[index])
            for x in (x.memory for x in chain.stages[index].problem.body.written()):
                if x in ringed:
                    windows = layout.windows_of(stages[run.stages.stop])
                    assert windows
                    ring = 1 << (dims.static(span) - 1).bit_length()
                    down, _ = window_axes(replace(windows, ring=ring), (0, 0))
                    memory = args.local(ring * run.length * pitches[x], x.dtype)
                    over = KernelAxis.plan(args, down), layout.reach_of(windows)
                    last = _Ring(args.held[x], memory, args.size(pitches[x]), *over)
                elif x in pitches:
                    memory = (
                        held[before].memory if before else args.local(rows * pitches[x], x.dtype)
                    )
                    held[x] = _Held(args.held[x], memory, args.size(pitches[x]))
        sizes = args.size(run.lines), args.simple(run.length)
        planned.append(_Run(code, *sizes, tuple(held.values()), last))
    kernel = ChainKernel(
        tuple(planned),
        args.size(bands.number),
        bands.unit,
        args.size(bands.spans[-1]),
        None if horizon is None else args.size(horizon),
    )
    items = runs[0].slabs * bands.number
    return Launch(engine, kernel, args, items, sum(flops), _detail(chain, first))


def _over_ring(part: Rows | Contraction | Stencil, ring: int) -> Contraction | Stencil:
    """The problem with its image in a ring, which every image of the batch takes in turn."""
    assert not isinstance(part, Rows) and part.windows
    image, windows = (
        part.x if isinstance(part, Stencil) else part.a,
        replace(part.windows, ring=ring),
    )
    image = replace(image, strides=(*[0] * (len(image.strides) - 3), *image.strides[-3:]))
    if isinstance(part, Stencil):
        return replace(part, x=image, windows=windows)
    return replace(part, a=image, windows=windows)


def _detail(chain: Chain, first: Blocking | None) -> Text:
    shape = chain.stages[0].problem.body.shape
    if first and name_of(chain) == "attention":
        return (*show(shape), " scores, depth ", first.depth, f", {first}")
    text = [*show(shape[-4:])]
    for index, stage in enumerate(chain.stages):
        if windows := layout.windows_of(stage):
            text += [", window ", *show(windows.sliding.taps)]
        if index and not isinstance(stage.problem, Stencil):
            is_product = isinstance(stage.problem, Contraction)
            text += [", then to ", width_of(stage)] if is_product else [", then rows"]
    return tuple(text)


def name_of(chain: Chain) -> str:
    if layout.is_batched(chain) and chain.products[1:]:
        return "attention"
    return "band" if layout.runs_of(chain)[1:] else "chain"
