"""The engines `block_matmul`, `decoding_matmul` and `joined_matmul`, which cut a chain by columns.

They take products of one input, the norm before them and maps over their results. A thread
normalizes the rows once, and packs them once for all products that can share that. Each item then
takes the same share of every product's columns, so a gate reads its partner's result from the same
thread's cache. So does a rotary embedding, since the shares are whole heads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu.chains.stages import RowStage, in_scratch
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Block, Blocking
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels import catalog
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    merge_axes,
    show,
    values,
)
from onnxjit.compiler.kernels.weights import once_per_object
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Chain, Columns, Contraction, Rows, Stage, buffers_written
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

_NORMALIZED = "normalized"
_TILES_PER_BLOCK, _MOST_ROWS = 16, 128
_MOST_PANELS = 8
_FEWEST_PER_THREAD, _MOST_PER_THREAD = 2, 8
"""A thread has as many items as there are rows, within these bounds. Each item starts its streams
of weights anew, which costs one row more than uneven shares do."""
_MOST_PRODUCTS = 4
_HEAD_SIZES = range(16, 257)
_FEWEST_ITEMS = 24


@frozen()
class _Heads:
    """A map over those of a product's heads that lie in a block."""

    stage: RowStage
    first: Size
    count: Size
    size: int

    @staticmethod
    def plan(args: Arguments, target: Target, stage: Stage, heads: Columns) -> _Heads:
        first, count = map(args.size, (heads.first, stage.problem.body.shape[heads.axis]))
        return _Heads(RowStage.plan(args, target, stage, heads), first, count, heads.size)

    def write(self, k: Code, block: Block) -> None:
        first, count = values(k, (self.first, self.count))
        # The product's width may cut its last head short.
        low, high = ((column + (self.size - 1)) // self.size - first for column in block.columns)
        for row in k.range(*block.rows):
            where = k.unravel(row, values(k, self.stage.outer))
            for head in k.range(low.max(0), high.min(count)):
                self.stage.write(k, [*where, head])


@frozen()
class ProjectionsKernel:
    """Each item is a block of rows, with a block of each product's columns."""

    norm: RowStage | None
    normalized: Local | None
    products: tuple[Gemm, ...]
    maps: tuple[tuple[_Heads, ...], ...]
    """Those of each product."""
    units: tuple[Size, ...]
    """Each product is cut between its columns only at multiples of this."""
    grid: tuple[Size, ...]
    height: Size
    block_height: Size
    taken: Local
    """The number of the block of rows whose records the thread has."""

    def write(self, k: Code) -> None:
        height, tall = values(k, (self.height, self.block_height))
        taken = self.taken.pointer(k)
        with k.when(~k.resumed()):
            taken.store(-1)
        for item in k.range(*k.items()):
            down, across = k.unravel(item, values(k, self.grid))
            rows = down * tall, ((down + 1) * tall).min(height)
            with k.when(taken.load().ne(down)):
                self._take(k, *rows)
                taken.store(down)
            for product, maps, unit in zip(self.products, self.maps, self.units, strict=True):
                columns = self._share(k, product, unit, across)
                with k.when(columns[0] < columns[1]):
                    product.multiply(k, block := product.block(k, (), rows, columns))
                    for heads in maps:
                        heads.write(k, block)

    def _share(self, k: Code, product: Gemm, unit: Size, number: Value) -> tuple[Value, Value]:
        """The columns of a product that an item takes. Shares differ by at most one unit."""
        width, step, count = values(k, (product.width, unit, self.grid[1]))
        units = (width + (step - 1)) // step
        return number * units // count * step, ((number + 1) * units // count * step).min(width)

    def _take(self, k: Code, top: Value, bottom: Value) -> None:
        first = self.products[0]
        if not self.norm:
            first.table.fill(k, first.a.at(k), top, bottom, None)
        for row in k.range(0, bottom - top):
            if self.norm and self.normalized:
                k.locate(_NORMALIZED, source := self.normalized.pointer(k))
                self.norm.write(k, k.unravel(top + row, values(k, self.norm.outer)))
            else:
                source = first.table.rows(k, k.const(0), row, 1)[0].pointer(first.a.dtype)
            for product in {x.packer: x for x in reversed(self.products)}.values():
                product.pack_row(k, row, source)


def launch(
    engine: str,
    kind: type[MicroKernel],
    problem: Contraction | Chain,
    target: Target,
    knobs: Knobs,
) -> Launch:
    chain = problem if isinstance(problem, Chain) else Chain((Stage(problem, (), {}),))
    args, norm, normalized = Arguments(), None, None
    if isinstance(head := chain.stages[0].problem, Rows):
        (result,) = buffers_written(head)
        args.hold(result, _NORMALIZED)
        norm = RowStage.plan(args, target, in_scratch(chain, {result: 0})[0])
        normalized = args.local(head.body.shape[-1], result.dtype)
    first, *_ = blockings = [Blocking.of(x, target, kind) for x in chain.products]
    rows, height = first.corner[0], first.height
    down = ceil_div(height, min(rows * _TILES_PER_BLOCK, _MOST_ROWS))
    tall = round_up(ceil_div(height, down), rows)
    maps = [_maps_over(chain, x) for x in chain.products]
    # Products of one width may be partners, and so are cut at the same columns.
    unit_of = dict.fromkeys((x.width for x in blockings), 1)
    for x, own in zip(blockings, maps, strict=True):
        sizes = (heads.size for _, heads in own)
        unit_of[x.width] = math.lcm(unit_of[x.width], x.corner[1], *sizes)
    units = [unit_of[x.width] for x in blockings]
    panels = [ceil_div(x.width, unit) for x, unit in zip(blockings, units, strict=True)]
    widest = max(map(dims.static, panels))
    each = minimum(maximum(height, _FEWEST_PER_THREAD), _MOST_PER_THREAD)
    fewest = ceil_div(widest, _MOST_PANELS * THREADS) * THREADS
    across = minimum(maximum(ceil_div(each * THREADS, down), fewest), widest)
    widths = [ceil_div(count, across) * unit for count, unit in zip(panels, units, strict=True)]
    packers = [RowPacker.plan(args, first.kernel, first.depth, tall)]
    for x in blockings[1:]:  # rows that take factors from the weights serve no other product
        is_own = x.kernel.panel_format and x.kernel.panel_format.table
        packers.append(RowPacker.plan(args, x.kernel, x.depth, tall) if is_own else packers[0])
    grid = ceil_div(height, tall), across
    kernel = ProjectionsKernel(
        norm,
        normalized,
        tuple(
            Gemm.plan(args, target, x, merge_axes((), x.batch_strides(), ()), tall, wide, 0, packer)
            for x, wide, packer in zip(blockings, widths, packers, strict=True)
        ),
        tuple(tuple(_Heads.plan(args, target, *x) for x in own) for own in maps),
        tuple(map(args.size, units)),
        tuple(map(args.size, grid)),
        args.size(height),
        args.size(tall),
        args.local(1, I64),
    )
    all_widths = "+".join(str(x.width) for x in blockings)
    detail = (
        *show((height, first.depth)),
        f"×{all_widths}, {first}",
        *[", after a norm"] * bool(norm),
        *[f", and {sum(map(len, maps))} maps over heads"] * any(maps),
    )
    flops = sum(x.flops for x in blockings)
    return Launch(engine, kernel, args, dims.product(grid), flops, detail)


def _maps_over(chain: Chain, product: Contraction) -> list[tuple[Stage, Columns]]:
    """The maps that read nothing of the chain but the heads of one result of that product."""
    return [
        (stage, need)
        for stage in chain.stages
        if isinstance(stage.problem, Rows) and len(stage.needs) == 1
        for buffer, need in stage.needs.items()
        if isinstance(need, Columns) and buffer in buffers_written(product)
    ]


def takes(chain: Chain, target: Target) -> bool:
    """Whether the chain can be cut by columns. Its norm must also end up held."""
    products, head, kernels = chain.products, chain.stages[0].problem, []
    for product in products:
        if not (kernel := _micro_kernel(product, target)):
            return False
        kernels.append(kernel)
    maps = [_maps_over(chain, x) for x in products]
    return (
        len({(x.prefix, x.row_format) for x in kernels}) == 1
        and len(products) <= _MOST_PRODUCTS
        and isinstance(head, Rows) + len(products) + sum(map(len, maps)) == len(chain.stages)
        and (not isinstance(head, Rows) or _makes_rows(head, products[0]))
        and all(_needs_own_columns(x, products) for x in chain.stages)
        and all(
            _leaves_enough_items(heads.size, kernel.columns, dims.static(product.body.shape[-1]))
            for product, kernel, own in zip(products, kernels, maps, strict=True)
            for _, heads in own
        )
    )


@once_per_object
def _micro_kernel(product: Contraction, target: Target) -> MicroKernel | None:
    kind = catalog.best(Use.PROJECTIONS, product, target)
    return Blocking.of(product, target, kind).kernel if kind else None


def _makes_rows(norm: Rows, product: Contraction) -> bool:
    """Whether the rows of its only result are the product's input."""
    result, *others = norm.body.written()
    is_input = result.buffer is product.a.buffer and norm.body.shape[-1] == product.depth
    along_rows = all(access.strides[-1] in (0, 1) for access in norm.body.operands)
    return norm.reduced == (len(norm.body.shape) - 1,) and not others and is_input and along_rows


def _needs_own_columns(stage: Stage, products: Sequence[Contraction]) -> bool:
    """Whether a product has the others' input, and reads of their results only its own element."""
    if not isinstance(part := stage.problem, Contraction):
        return True
    shape, own = part.body.shape, Columns(len(part.body.shape) - 1, 0, 1)
    partners = {x for one in products if one.body.shape == shape for x in buffers_written(one)}
    read = {x.memory for x in part.body.read()} & stage.needs.keys()
    return part.has_rows_of(products[0]) and all(
        x in partners and stage.needs[x] == own for x in read
    )


def _leaves_enough_items(head: int, panel: int, width: int) -> bool:
    """Whether threads still get even shares, if each is whole heads and whole panels."""
    unit = math.lcm(head, panel)
    return head in _HEAD_SIZES and (unit in (head, panel) or width >= _FEWEST_ITEMS * unit)
