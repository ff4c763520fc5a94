"""The engines `attention`, `band` and `chain`, which cut a chain by its rows.

They plan the same kernel (`row_kernel.py`), and differ only in their knobs. Attention has computed
right operands, and a band has a window over the result of an earlier stage.
"""

from __future__ import annotations

from dataclasses import replace

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu import stencil
from onnxjit.compiler.kernels.cpu.chains import layout
from onnxjit.compiler.kernels.cpu.chains.row_kernel import (
    AnyStage,
    ChainKernel,
    Held,
    Ring,
    RunCode,
)
from onnxjit.compiler.kernels.cpu.chains.stages import (
    BatchStage,
    LayerStage,
    RowStage,
    WindowStage,
    in_scratch,
    width_of,
)
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.geometry import geometry
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.engine import Knobs, Options, likely_best
from onnxjit.compiler.kernels.key_counts import KeyCounts
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    merge_axes,
    show,
    with_alternative,
)
from onnxjit.compiler.kernels.windows import KernelAxis, window_axes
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
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, minimum, round_up
from onnxjit.plan.records import Text

_TILES_PER_BLOCK = 10
"""Weights that each block widens again get three times as many."""

_MOST_KEPT_BYTES = 8 << 20
"""Up to this size, a thread packs a slab's right operands once, if it has four tiles or more."""


def name_of(chain: Chain) -> str:
    if layout.is_batched(chain) and chain.products[1:]:
        return "attention"
    return "band" if layout.runs_of(chain)[1:] else "chain"


def options(kind: type[MicroKernel] | None, chain: Chain, target: Target) -> Options:
    """`strip` is that of the first stencil."""
    stencils = [x for x in parts(chain) if isinstance(x, Stencil)]
    name, strips = name_of(chain), stencil.options(stencils[0], target) if stencils else {}
    if name == "band":
        return {"bands_per_thread": layout.BANDS_PER_THREAD, **strips}
    return {"scores_kb" if name == "attention" else "tile_kb": layout.TILE_KB, **strips}


def launch(
    engine: str, kind: type[MicroKernel] | None, chain: Chain, target: Target, knobs: Knobs
) -> Launch:
    """Without a kind of micro-kernel, each product takes its own likely best."""
    usual = _launch(engine, _Planner(Arguments(), kind, chain, target, knobs), chain)
    if not (kind and (fewest := kind.fewest_tokens(geometry(chain.products[0]), target))):
        return usual
    lacking = fewest - minimum(*chain.products[0].body.shape[-2:])
    if not dims.bounds(lacking)[0] <= 0 < dims.bounds(lacking)[1]:
        return usual
    short = _launch(engine, _Planner(usual.arguments, RegisterTile, chain, target, knobs), chain)
    return with_alternative(usual, lacking, short.template, short.items)


def _launch(engine: str, plan: _Planner, chain: Chain) -> Launch:
    runs = layout.runs_of(chain)
    args, bands, mix = plan.args, plan.bands, _skipping_mix(chain)
    kernel = ChainKernel(
        tuple(map(plan.run, runs, bands.spans)),
        args.size(bands.number),
        bands.unit,
        args.size(bands.spans[-1]),
        args.local(len(runs), I64) if runs[1:] else None,
        args.size(mix.horizon) if mix and mix.horizon else None,
        KeyCounts.plan(args, mix) if mix else None,
        bool(mix and mix.key_counts and isinstance(mix.depth, int)),
    )
    flops = sum(map(layout.flops_of, parts(chain)))
    return Launch(engine, kernel, args, runs[0].slabs * bands.number, flops, plan.detail())


class _Planner:
    def __init__(
        self,
        args: Arguments,
        kind: type[MicroKernel] | None,
        chain: Chain,
        target: Target,
        knobs: Knobs,
    ) -> None:
        self.args, self._kind, self._chain, self._target = args, kind, chain, target
        self._strip = {"strip": knobs["strip"]} if "strip" in knobs else {}
        self._ringed = {x for one in chain.stages for x in one.needs if one.needs[x] is Need.HALO}
        # Other pitches are never a power of two, which would crowd a few cache sets.
        self._pitches = {
            x: width_of(stage) if x in self._ringed else round_up(width_of(stage), 32) + 16
            for stage in chain.stages
            for access in stage.problem.body.written()
            if (x := access.memory) in chain.held
        }
        for number, buffer in enumerate(self._pitches):
            self.args.hold(buffer, f"held {number}")
        self._stages = in_scratch(chain, self._pitches)
        self._first = Blocking.of(chain.products[0], target, kind) if chain.products else None
        self.bands = layout.bands_of(chain, self._first.corner[0] if self._first else 1, knobs)

    def run(self, run: layout.Run, lines: Dim) -> RunCode:
        """The code of a run that has at most so many lines of a result in scratch memory."""
        args, held, ring = self.args, dict[Buffer, Held](), None
        for stage in (self._chain.stages[index] for index in run.stages):
            for result in (access.memory for access in stage.problem.body.written()):
                if result in self._ringed:
                    ring = self._ring(result, run, dims.static(lines))
                elif pitch := self._pitches.get(result):
                    old = _overwritten(self._chain, stage)
                    size = lines * run.length * pitch
                    memory = held[old].memory if old else args.local(size, result.dtype)
                    held[result] = Held(args.held[result], memory, args.size(pitch))
        code = tuple(self._code(self._stages[index], lines * run.length) for index in run.stages)
        sizes = args.size(run.lines), args.simple(run.length)
        return RunCode(code, *sizes, tuple(held.values()), ring)

    def _ring(self, result: Buffer, run: layout.Run, lines: int) -> Ring:
        """Plans the ring, and has the next run read it. Every image takes the same one in turn."""
        args, reader, pitch = self.args, self._stages[run.stages.stop], self._pitches[result]
        part = reader.problem
        assert not isinstance(part, Rows) and part.windows
        windows = replace(part.windows, ring=1 << (lines - 1).bit_length())
        image = part.x if isinstance(part, Stencil) else part.a
        image = replace(image, strides=(*[0] * (len(image.strides) - 3), *image.strides[-3:]))
        part = replace(part, x=image) if isinstance(part, Stencil) else replace(part, a=image)
        self._stages[run.stages.stop] = reader._replace(problem=replace(part, windows=windows))
        memory = args.local(windows.ring * run.length * pitch, result.dtype)
        down = KernelAxis.plan(args, window_axes(windows, (0, 0))[0])
        sizes = layout.reach_of(windows), windows.ring
        return Ring(args.held[result], memory, args.size(pitch), down, *sizes)

    def _code(self, stage: Stage, rows: Dim) -> AnyStage:
        args, target, part = self.args, self._target, stage.problem
        if isinstance(part, Rows):
            return RowStage.plan(args, target, stage)
        if isinstance(part, Contraction):
            return self._batch(stage, rows) if isinstance(part.b, Access) else self._layer(part)
        knobs = {**likely_best(stencil.options(part, target)), **self._strip, "strips_ahead": 0}
        self._strip = {}
        return WindowStage(stencil.plan(args, target, part, knobs))

    def _layer(self, part: Contraction) -> LayerStage:
        blocking = Blocking.of(part, self._target, self._kind)
        (rows, columns), batch = blocking.corner, merge_axes((), blocking.batch_strides(), ())
        tiles = _TILES_PER_BLOCK * (3 if blocking.kernel.expansion else 1)
        tall, wide = rows * tiles, round_up(blocking.width, columns)
        return LayerStage(Gemm.plan(self.args, self._target, blocking, batch, tall, wide), tall)

    def _batch(self, stage: Stage, rows: Dim) -> BatchStage:
        part = stage.problem
        assert isinstance(part, Contraction)
        args, shape, products = self.args, part.body.shape, self._chain.products
        blocking = Blocking.of(part.with_one_row_axis(), self._target, self._kind)
        if stage.needs:
            blocking = replace(blocking, kernel=blocking.kernel.for_weighted_sums())
        batch = merge_axes(shape, blocking.batch_strides(), range(len(shape) - 2))
        panels = sum(x.depth * x.body.shape[-1] * x.a.memory.dtype.itemsize for x in products)
        tiles = self.bands.number * dims.product(shape[part.batch_rank : -2])
        keeps = minimum(tiles // 4, minimum(_MOST_KEPT_BYTES // panels, 1))
        tall, wide = map(round_up, (rows, blocking.width), blocking.corner)
        gemm = Gemm.plan(args, self._target, blocking, batch, tall, wide, keeps)
        is_mix = bool(part.horizon or part.key_counts)
        return BatchStage(gemm, tuple(map(args.size, batch.sizes)), is_mix)

    def detail(self) -> Text:
        chain, first = self._chain, self._first
        shape = chain.stages[0].problem.body.shape
        if first and name_of(chain) == "attention":
            return (*show(shape), " scores, depth ", first.depth, f", {first}")
        text = [*show(shape[-4:])]
        for index, stage in enumerate(chain.stages):
            if windows := layout.windows_of(stage):
                text += [", window ", *show(windows.sliding.taps)]
            if index and isinstance(stage.problem, Contraction):
                text += [", then to ", width_of(stage)]
            text += [", then rows"] * bool(index and isinstance(stage.problem, Rows))
        return tuple(text)


def _skipping_mix(chain: Chain) -> Contraction | None:
    """The last product, if the two stages before it may leave out the same keys."""
    match parts(chain):
        case [Contraction() as scores, Rows(body) as softmax, Contraction() as mix]:
            results = buffers_written(scores) | buffers_written(softmax)
            in_order = all(x.strides[-1] == 1 for x in body.read() if x.buffer in results)
            is_hidden = results <= chain.held and not any(
                x.buffer in results for x in mix.body.read()
            )
            alike = (
                scores.body.shape[-1] == body.shape[-1] == width_of(chain.stages[1]) == mix.depth
            )
            return mix if in_order and is_hidden and alike else None
    return None


def _overwritten(chain: Chain, stage: Stage) -> Buffer | None:
    """The held result whose place a row's only result can take, as a softmax's does."""
    body = stage.problem.body
    result, *others = body.written()
    for old in stage.needs if isinstance(stage.problem, Rows) and not others else ():
        readers = sum(old in buffers_read(x) for x in parts(chain))
        in_place = all(x == replace(result, buffer=old) for x in body.read() if x.buffer is old)
        alike = (old.dtype, old.size) == (result.memory.dtype, result.memory.size)
        if old in chain.held and readers == 1 and in_place and alike:
            return old
    return None
