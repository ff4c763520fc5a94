"""The engine `flash_attention`: a work-group takes a block of queries through all blocks of keys.

Scores and sums stay in registers. Each row keeps its greatest score so far, and when that grows,
what it has added up shrinks to match. Keys and values come through the stages of a pipeline.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from onnxjit.compiler.dtypes import F32, U32, identity
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.formula import Evaluation, Place
from onnxjit.compiler.kernels.gpu.gemm import pipeline
from onnxjit.compiler.kernels.gpu.gemm.epilogue import Epilogue, TileWriter
from onnxjit.compiler.kernels.gpu.gemm.operands import transfer
from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK, STEP, Later, SharedTile, Transfer
from onnxjit.compiler.kernels.gpu.gemm.products import Product, Row, Staged, ThreadProduct
from onnxjit.compiler.kernels.gpu.gemm.tensor_cores import WarpProduct
from onnxjit.compiler.kernels.gpu.gemm.tile_rules import is_staged
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling, WarpTiling
from onnxjit.compiler.kernels.gpu.online_softmax import Softmax, recognize
from onnxjit.compiler.kernels.gpu.scores import SCORES, Attention, with_scores_held
from onnxjit.compiler.kernels.gpu.teams import Team
from onnxjit.compiler.kernels.gpu.workgroups import architecture_of, group_size, subgroup_of
from onnxjit.compiler.kernels.key_counts import KeyCounts
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    Strided,
    divides,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.intrinsics import call
from onnxjit.compiler.language.ir import SCALAR, Index, Span, Value
from onnxjit.compiler.problems import Access, Formula
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_STAGES = 2
_MOST_SUMS = 128
"""The registers that a thread can give to the sums of its result."""


@frozen()
class Blocks:
    """The tilings of the two products, and where their operands lie in local memory."""

    scores: AnyTiling
    mix: AnyTiling
    queries: SharedTile
    keys: SharedTile
    values: SharedTile
    weights: SharedTile
    """Where FMAs exchange the weights. Tensor cores take them from registers."""

    @staticmethod
    def plan(form: Form, itemsize: int, rows: int, depth: int, width: int) -> Blocks:
        scores: AnyTiling
        mix: AnyTiling
        step, lanes = STEP // itemsize, CHUNK // itemsize
        depth, width = -(-depth // step) * step, -(-width // 32) * 32
        keys = 64 if itemsize == 2 and max(depth, width) <= 128 else 32
        if form is Form.FMA:
            scores, mix = (Tiling(16, 8, rows // 16, n // 32, 4) for n in (keys, width))
        else:
            warps = min(rows // 16, 4)
            scores, mix = (WarpTiling(warps, 1, rows // 16 // warps, n // 8) for n in (keys, width))
        first = SharedTile(rows, depth // lanes)
        if form is Form.FMA:
            second = SharedTile(depth, keys // lanes, _STAGES, False, first.end)
        else:
            second = SharedTile(keys, depth // lanes, _STAGES, True, first.end)
        third = SharedTile(keys, width // lanes, _STAGES, itemsize == 2, second.end)
        last = SharedTile(rows * (form is Form.FMA), keys // lanes, start=third.end)
        return Blocks(scores, mix, first, second, third, last)


@frozen()
class Matrix:
    """An operand, whose last strides are from line to line of its tile and along a line."""

    data: Strided
    transfer: Transfer

    def fetch(
        self,
        k: Code,
        to: Staged,
        group: int,
        batch: Sequence[Value],
        lines: tuple[Index, Value],
        lanes: tuple[Index, Value],
        present: Value,
    ) -> Iterator[Later]:
        """`lines` and `lanes` each have the first, and the end from which on all are zeros."""
        start, (down, along) = self.data.at(k, batch), values(k, self.data.strides[-2:])
        for cell in self.transfer.cells(k, to.tile, group):
            line, lane = cell.line + lines[0], cell.chunk * self.transfer.lanes + lanes[0]
            source = start + (line * down + lane * along)
            target = to.at(cell.first, cell.chunk, cell.below)
            inside = present & (line < lines[1])
            yield self.transfer.fetch(k, cell, target, source, along, inside, lanes[1] - lane)


@frozen()
class Elementwise:
    """A formula over the scores' domain, some of whose operands are the scores themselves."""

    formula: Formula
    operands: tuple[Strided, ...]

    def at(
        self, k: Code, where: Sequence[Value], known: dict[int, Value], result: Value | None = None
    ) -> Evaluation:
        def place(index: int) -> Place:
            return self.operands[index].at(k, where), k.const(0)

        return Evaluation(k, self.formula, SCALAR, place, known, result)

    def with_scores(self, score: Value) -> dict[int, Value]:
        """The value of each step that loads the scores."""
        loads = ((i, x.operand) for i, x in enumerate(self.formula.steps) if x.op == "load")
        return {i: score for i, x in loads if str(self.operands[x or 0].buffer).endswith(SCORES)}


@frozen()
class FlashKernel:
    form: Form
    architecture: int
    subgroup: int
    blocks: Blocks
    queries: Matrix
    keys: Matrix
    values: Matrix
    scores: Elementwise
    weights: Elementwise
    softmax: Softmax
    epilogue: Epilogue
    batch: tuple[Size, ...]
    length: Size
    """The number of keys."""
    is_ragged: bool
    depth: int
    horizon: Size | None
    """Under a causal mask, the last key that the first row sees."""
    key_counts: KeyCounts | None

    def write(self, k: Code) -> None:
        _Attending(k, self).write()


class _Attending:
    def __init__(self, k: Code, kernel: FlashKernel) -> None:
        self._k, self._kernel, blocks = k, kernel, kernel.blocks
        self._height, self._length = values(k, (kernel.epilogue.height, kernel.length))
        down = (self._height + (blocks.mix.height - 1)) // blocks.mix.height
        *self._batch, block = k.unravel(k.group(), [*values(k, kernel.batch), down])
        self._matrix = k.group() // down
        self._top = (down - 1 - block) * blocks.mix.height  # the longest causal rows start first
        self._words = max(blocks.weights.end, kernel.epilogue.words(blocks.mix))
        self._memory = k.shared("tiles", self._words, U32)
        self._mix = self._product(blocks.mix)
        self._team = Team(self._mix.sharing, blocks.mix.group, kernel.subgroup)
        self._rows = [(self._top + x.number).min(self._height - 1) for x in self._mix.rows()]
        softmax, steps = kernel.softmax, kernel.weights.formula.steps
        self._totals: dict[int, list[Var]] = {}
        """Each reduction so far, for each of the thread's rows. Only the greatest is the team's."""
        for step in (softmax.greatest, softmax.mass, *softmax.others):
            first = k.const(identity(str(steps[step].detail), steps[step].dtype), steps[step].dtype)
            self._totals[step] = [k.var(first) for _ in self._rows]
        self._fetched = k.var(0)
        self._norms = [
            k.var(k.const(1, F32)) for _ in self._rows if kernel.form is not Form.FLOAT16
        ]
        """For each row, the power of two that its weights and sums so far are divided by."""

    def write(self) -> None:
        k, kernel, blocks = self._k, self._kernel, self._kernel.blocks
        queries, group = Staged(blocks.queries, self._memory), blocks.mix.group
        ends = (self._top, self._height), (0, k.const(kernel.depth))
        for put in list(
            kernel.queries.fetch(k, queries, group, self._batch, *ends, self._top >= 0)
        ):
            put()
        seen = self._length
        if kernel.horizon is not None:
            seen = (value(k, kernel.horizon) + self._top + blocks.mix.height).max(0).min(seen)
        if kernel.key_counts:
            seen = kernel.key_counts.of(k, self._matrix)
        count = (seen + (blocks.scores.width - 1)) // blocks.scores.width
        is_async = any(x.transfer.is_async for x in (kernel.queries, kernel.keys, kernel.values))
        pipeline.run(
            k, _STAGES, is_async, count, self._fetch, self._attend, self._mix.has_warpgroups
        )
        factors = iter(self._factors())

        def normalized(row: Row) -> Row:
            """A factor of 0 also cancels NaN, since the formula has replaced those weights."""
            factor = next(factors)
            return row._replace(sums=[factor.eq(0).select(0, x * factor) for x in row.sums])

        strips = [list(map(normalized, strip)) for strip in self._mix.strips()]
        writer = TileWriter(k, kernel.epilogue, blocks.mix, self._batch, self._top, k.const(0))
        writer.write(strips, self._memory, self._words)

    def _product(self, tiling: AnyTiling) -> Product:
        if isinstance(tiling, Tiling):
            return ThreadProduct(self._k, tiling, F32)
        return WarpProduct(self._k, tiling, self._kernel.form, self._kernel.architecture)

    def _fetch(self, stage: Index, present: Value) -> list[Later]:
        k, kernel, blocks = self._k, self._kernel, self._kernel.blocks
        keys, terms = (self._fetched.get(), self._length), (0, k.const(kernel.depth))
        self._fetched.set(keys[0] + blocks.scores.width)
        columns, puts = (0, value(k, kernel.epilogue.width)), list[Later]()
        for matrix, tile, ends in (
            (kernel.keys, blocks.keys, (terms, keys) if kernel.form is Form.FMA else (keys, terms)),
            (kernel.values, blocks.values, (keys, columns)),
        ):
            to = Staged(tile, self._memory, stage)
            puts += matrix.fetch(k, to, blocks.mix.group, self._batch, ends[0], ends[1], present)
        return puts

    def _attend(self, stage: Value, number: Value, prefetch: Later) -> None:
        k, kernel, blocks, memory = self._k, self._kernel, self._kernel.blocks, self._memory
        product, first = self._product(blocks.scores), number * blocks.scores.width
        keys, values = Staged(blocks.keys, memory, stage), Staged(blocks.values, memory, stage)
        product.add(Staged(blocks.queries, memory), keys, kernel.form is Form.FMA, prefetch)
        rows = product.rows()
        scores = [
            [
                self._scores(i, first + x, sums)
                for x, sums in zip(row.columns, row.sums, strict=True)
            ]
            for i, row in enumerate(rows)
        ]
        weights = self._weights(scores)
        if isinstance(self._mix, WarpProduct):
            self._mix.add_weights(weights, values, True)
            return
        exchanged = Staged(blocks.weights, memory)
        for row, vectors in zip(rows, weights, strict=True):
            for column, vector in zip(row.columns, vectors, strict=True):
                place = exchanged.at(row.number, column // vector.lanes).pointer(F32)
                place.store(vector, Span(vector.lanes, aligned=True))
        k.barrier()
        self._mix.add(exchanged, values, True, lambda: None)

    def _scores(self, row: int, first: Value, sums: Value) -> Value:
        """Applies scales, biases and masks to a vector of sums. Keys past the end weigh nothing."""
        k, kernel, softmax, scores = self._k, self._kernel, self._kernel.softmax, []
        for lane in range(sums.lanes):
            key = first + lane
            exists = key < self._length if kernel.is_ragged else None
            where = [*self._batch, self._rows[row], key.min(self._length - 1) if exists else key]
            ((stored, _),) = kernel.scores.formula.stores
            raw = kernel.scores.at(k, where, {}, sums.lane(lane)).value(stored)
            here = kernel.weights.at(k, where, kernel.weights.with_scores(raw))
            score = here.value(softmax.score)
            scores.append(exists.select(score, -math.inf) if exists else score)
            for step in softmax.others:
                total, term = self._totals[step][row], kernel.weights.formula.steps[step].args[0]
                updated = self._fold(step)(total.get(), here.value(term))
                total.set(exists.select(updated, total.get()) if exists else updated)
        return k.join(scores)

    def _fold(self, step: int) -> Callable[..., Value]:
        return OPERATIONS[str(self._kernel.weights.formula.steps[step].detail)]

    def _weights(self, scores: Sequence[Sequence[Value]]) -> list[list[Value]]:
        """The powers of a block's scores. The totals so far move to the new greatest scores."""
        k, softmax = self._k, self._kernel.softmax
        peaks, masses = self._totals[softmax.greatest], self._totals[softmax.mass]
        own = []
        for peak, vectors in zip(peaks, scores, strict=True):
            own.append(peak.get())
            for vector in vectors:
                for lane in range(vector.lanes):
                    own[-1] = own[-1].max(vector.lane(lane))
        greatest = self._team.reduce(k, k.join(own), Value.max)
        weights, shrinking = [], []
        for row, (peak, mass) in enumerate(zip(peaks, masses, strict=True)):
            new = greatest.lane(row)
            origin = new.eq(-math.inf).select(0, new)  # a row may have only masked keys so far
            shrinking.append(_exp(k, peak.get() - origin))
            weights.append([_exp(k, vector - origin) for vector in scores[row]])
            total = sum(weights[-1][1:], weights[-1][0]).fold(Value.__add__)
            mass.set(mass.get().fma(shrinking[-1], total))
            peak.set(new)
        if self._norms:
            self._normalize(weights, shrinking)
        self._mix.scale(shrinking)
        return weights

    def _normalize(self, weights: list[list[Value]], shrinking: list[Value]) -> None:
        """Keeps the sum of each row's weights under 1, or huge values would overflow before the
        end divides them. Float16 values are too small for that."""
        k, masses = self._k, self._totals[self._kernel.softmax.mass]
        totals = self._team.reduce(k, k.join([x.get() for x in masses]), Value.__add__)
        for row, norm in enumerate(self._norms):
            exponent = k.const(2, F32).max(totals.lane(row) * 2).bits(U32) & 0x7F80_0000
            inverse = (0x7F00_0000 - exponent).bits(F32)
            weights[row] = [vector * inverse for vector in weights[row]]
            shrinking[row] *= norm.get() * inverse
            norm.set(exponent.bits(F32))

    def _factors(self) -> list[Value]:
        """For each row, the weight that the formula gives to its greatest score."""
        k, kernel, softmax = self._k, self._kernel, self._kernel.softmax
        totals = {step: k.join([x.get() for x in each]) for step, each in self._totals.items()}
        for step in (softmax.mass, *softmax.others):
            totals[step] = self._team.reduce(k, totals[step], self._fold(step))
        factors = []
        for row, number in enumerate(self._rows):
            known = {step: total.lane(row) for step, total in totals.items()}
            known[softmax.score], mass = known[softmax.greatest], known.pop(softmax.mass)
            here = kernel.weights.at(k, [*self._batch, number, k.const(0)], known)
            here.values[softmax.mass] = mass * here.value(softmax.power)
            factor = here.value(softmax.weight)
            factors.append(factor * self._norms[row].get() if self._norms else factor)
        return factors


def _exp(k: Code, x: Value) -> Value:
    return call(k, "power_of_two", x * math.log2(math.e))


def _softmax(problem: Attention) -> Softmax | None:
    body = problem.softmax.body
    return recognize(body.formula, [x.strides[-1] != 0 for x in body.operands])


def _blocks(problem: Attention, traits: Traits, form: Form) -> dict[int, Blocks]:
    """The blocks that fit the device, by their rows. The likely best is first."""
    itemsize = 4 if form is Form.FMA else problem.scores.a.memory.dtype.itemsize
    depth, width = (dims.bounds(x)[1] for x in (problem.scores.depth, problem.mix.body.shape[-1]))
    found = {}
    for rows in (64, 32, 128) if dims.bounds(problem.mix.body.shape[-2])[1] > 32 else (32, 64):
        blocks = Blocks.plan(form, itemsize, rows, depth, width)
        sums = (2 if form is Form.PAIRS else 1) * rows * blocks.mix.width // blocks.mix.group
        exchange = 0 if architecture_of(traits) else 2 * blocks.mix.group * blocks.mix.rows
        fits = 4 * (blocks.weights.end + exchange) <= traits.shared_bytes
        if fits and sums <= (_MOST_SUMS if rows < 128 else _MOST_SUMS // 2):
            found[rows] = blocks
    return found


def objection(problem: Attention, traits: Traits, form: Form) -> str:
    if not is_staged(traits) or group_size(traits) < 128:
        return "this device has no fast local memory, or its work-groups are too small"
    if problem.mix.dtype != F32 or not _softmax(problem):
        return "it cannot prove that the weights are a softmax in float32"
    if problem.scores.a.memory.dtype != problem.mix.a.memory.dtype and form is not Form.FMA:
        return "the two products take different types"
    sizes = problem.scores.depth, problem.mix.body.shape[-1]
    if not all(isinstance(size, int) for size in sizes) or not _blocks(problem, traits, form):
        return "the size of a head is open, or too large for this device's local memory"
    return ""


def options(problem: Attention, traits: Traits, form: Form) -> Options:
    return {"queries": tuple(_blocks(problem, traits, form))}


def launch(problem: Attention, traits: Traits, form: Form, knobs: Knobs) -> Launch:
    args, shape, softmax = Arguments(), problem.scores.body.shape, _softmax(problem)
    *leading, height, length = shape
    scores, weights, mix = with_scores_held(args, problem, 0)
    assert isinstance(scores.b, Access) and isinstance(mix.b, Access) and softmax
    accesses = (
        scores.a,
        scores.b,
        mix.b,
        *scores.body.operands,
        *weights.operands,
        *mix.body.operands,
    )
    batch = merge_axes(shape, [x.strides for x in accesses], range(len(leading)))
    strides = iter(
        (*outer, *x.strides[-2:]) for outer, x in zip(batch.strides, accesses, strict=True)
    )
    architecture, width = architecture_of(traits), mix.body.shape[-1]

    def matrix(access: Access, lanes: Dim, transposed: bool = False) -> Matrix:
        *outer, down, along = next(strides)
        down, along = (along, down) if transposed else (down, along)
        stored, moves = access.memory.dtype, (access.offset, *outer, down, lanes)
        how = transfer(
            stored, F32 if form is Form.FMA else stored, architecture, along, down, moves
        )
        return Matrix(args.strided(access, (*outer, down, along)), how)

    def elementwise(formula: Formula, operands: Sequence[Access]) -> Elementwise:
        return Elementwise(formula, tuple(args.strided(x, next(strides)) for x in operands))

    blocks, horizon = _blocks(problem, traits, form)[knobs["queries"]], problem.mix.horizon
    rows: Shape = (height,)
    kernel = FlashKernel(
        form=form,
        architecture=architecture,
        subgroup=subgroup_of(traits),
        blocks=blocks,
        queries=matrix(scores.a, scores.depth),
        keys=matrix(scores.b, length) if form is Form.FMA else matrix(scores.b, scores.depth, True),
        values=matrix(mix.b, width),
        scores=elementwise(scores.body.formula, scores.body.operands),
        weights=elementwise(weights.formula, weights.operands),
        softmax=softmax,
        epilogue=Epilogue.plan(args, mix, rows, list(strides)),
        batch=tuple(map(args.size, batch.sizes)),
        length=args.size(length),
        is_ragged=not divides(blocks.scores.width, length),
        depth=dims.static(scores.depth),
        horizon=None if horizon is None or softmax.others else args.size(horizon),
        key_counts=None if softmax.others else KeyCounts.plan(args, problem.mix),
    )
    items = dims.product(batch.sizes) * dims.ceil_div(height, blocks.mix.height)
    block = f", blocks of {blocks.scores.height}x{blocks.scores.width}"
    detail = (*show(shape), " scores, depth ", scores.depth, block)
    detail += (f", {form.value}",) * (form is not Form.FMA)
    flops = 2 * dims.product(shape) * (scores.depth + width)
    return Launch("", kernel, args, items, flops, detail, blocks.mix.group)
