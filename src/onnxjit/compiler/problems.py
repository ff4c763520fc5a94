"""What fusion hands to the engines: a loop domain, strided operands and a formula."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from onnxjit.compiler.dtypes import sum_type, window_type
from onnxjit.compiler.formats import Format
from onnxjit.compiler.graph.flow import Flow
from onnxjit.compiler.graph.primitives import BlockScales, Call, Host, Read, Sliding
from onnxjit.compiler.graph.serial import Serial
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import HOST, Array, Deferred, DType, External, IndexCheck, StatusCheck

FEW_QUERIES = 16
"""Up to so many rows share one pass over a cache."""

PAIR = "bfloat16_pair"
"""The step that puts a high and a low bfloat16 in the upper and lower half of a float32."""

PARAMETER = "parameter"
"""The detail of a load that stands in for a literal, so that layers can share a kernel."""


def is_long_cache(positions: Dim) -> bool:
    """Whether threads had better share the positions that a few queries attend to."""
    return not isinstance(positions, int) or positions >= 256


@frozen(eq=False)
class Cell:
    """Growable memory that several buffers take in turn, such as the values of a loop's state."""

    device: int


@frozen(eq=False)
class Buffer:
    """Memory that has no place yet. With none of the optional fields, it is a temporary."""

    dtype: DType
    size: Dim
    constant: Array | Deferred | None = None
    external: External | None = None
    check: IndexCheck | StatusCheck | None = None
    function: str = ""
    """The name of a native operator, whose code this stands for."""
    cell: Cell | None = None
    extends: bool = False
    """Whether it starts with the bytes that its cell holds already."""

    @property
    def temporary(self) -> bool:
        special = self.external or self.check or self.function or self.cell
        return self.constant is None and not special


@frozen()
class Access:
    """The element `offset + sum(index * stride)` of a buffer, or with no buffer, that number.

    An axis of size 1 has stride 0.
    """

    buffer: Buffer | None
    offset: Dim
    strides: Shape

    @property
    def memory(self) -> Buffer:
        assert self.buffer
        return self.buffer


class Step(NamedTuple):
    """One value of a formula. `op` is a name from `SCALAR_OPS`, `PAIR`, or:

    - `literal`, whose bytes are `detail`;
    - `load` of an operand, moved by its argument's number of elements if it has one;
    - `position`, the number that an operand without a buffer stands for;
    - `check` of an index against a size, which reports to its operand, and has none if the
      index is proved to be in range;
    - `cast`, or `bits`, which reads the same bits as another type;
    - `reduce` over the problem's reduced axes, with the operation named by `detail`;
    - `scan`, the running fold along the one reduced axis;
    - `quantize` of a float, and `lookup` of a byte in its operand, which engines bring in;
    - `result`, the sum that the problem's contraction or window has produced.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    operand: int | None = None
    detail: bytes | str = b""


@frozen()
class Formula:
    """Elementwise work, free of sizes and addresses, so that many kernels can share its code."""

    steps: tuple[Step, ...]
    stores: tuple[tuple[int, int], ...]
    """Pairs of a step and the operand that it goes to."""


@frozen()
class Body:
    """A formula with its operands, over a domain."""

    shape: Shape
    formula: Formula
    operands: tuple[Access, ...]
    nodes: tuple[str, ...]
    note: str = ""
    device: int = HOST

    def written(self) -> list[Access]:
        return [self.operands[operand] for _, operand in self.formula.stores]

    def read(self) -> list[Access]:
        return [self.operands[s.operand or 0] for s in self.formula.steps if s.op == "load"]


@frozen()
class Rows:
    """Maps, and reductions that all run over the same axes."""

    body: Body
    reduced: tuple[int, ...]


@frozen()
class Windows:
    """Where the windows of a convolution or pooling lie in `[batch, *spatial, channels]`."""

    sliding: Sliding
    spatial: Shape
    ring: int = 0
    """If memory is a ring that holds only the latest lines, their number, a power of two."""
    fill: int = 0
    """What a convolution takes the padding for."""


@frozen()
class Contraction:
    """A product over `[*batch, *rows, columns]`, whose body is its epilogue.

    `a` has strides for the batch, the rows and the depth, along which it is contiguous. With
    windows, the rows are an image index and a position, and `a` has the image's strides for them.
    `b` is `[*batch, *taps, depth, columns]`: an array if constant, else an access without tap axes.
    """

    body: Body
    batch_rank: int
    depth: Dim
    a: Access
    b: Access | Array
    windows: Windows | None = None
    scaling: BlockScales | None = None
    """The scales and zero points, if `b` is block-quantized."""
    formats: frozenset[Format] = frozenset()
    """What float32 operands may become."""
    horizon: Access | None = None
    """Where an earlier kernel has left the primitive's horizon. `Arguments.size` takes it."""
    key_counts: StoredTensor | None = None
    takes_pairs: bool = False
    """Whether `a` holds the results of `PAIR`."""
    along_lines: bool = False
    """Whether a convolution's vectors lie along lines. Then `a` may have any stride for its depth,
    and a computed `b` lies in memory as `[*batch, columns, depth, *taps]`."""
    picks: Access | None = None
    """For each row of an indexed matmul, its matrix. Those are the first axis of `b`."""
    matrices: Dim = 1

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return sum_type(self.a.memory.dtype)

    @property
    def is_pointwise(self) -> bool:
        """Whether each row of the result is made from the same row of `a` alone."""
        if not self.windows:
            return True
        sliding, spatial = self.windows.sliding, self.windows.spatial
        is_plain = {*sliding.taps, *sliding.strides} == {1} and not any(sliding.padded(spatial))
        return is_plain and sliding.positions == spatial

    def has_rows_of(self, other: Contraction) -> bool:
        """Whether both multiply the same left operand."""
        ours, theirs = ((x.a, x.depth, x.windows, x.body.shape[:-1]) for x in (self, other))
        return ours == theirs

    def with_one_row_axis(self) -> Contraction:
        """Counts all row axes but the last as batch axes, along which a computed `b` repeats."""
        b, rank = self.b, len(self.body.shape) - 2
        assert isinstance(b, Access)
        strides = (*b.strides[:-2], *[0] * (rank - self.batch_rank), *b.strides[-2:])
        return replace(self, batch_rank=rank, b=replace(b, strides=strides))

    def under(self, formats: frozenset[Format]) -> Contraction:
        """The product by itself, with those of the formats that it may take. A computed `b` may
        be a selection or whole numbers, which pairs of bfloat16 would round."""
        refused = {Format.BFLOAT16_PAIR} if isinstance(self.b, Access) else set()
        return self.with_formats(formats - refused)

    def with_formats(self, formats: frozenset[Format]) -> Contraction:
        """It is the same object each time, so that engines can remember what they say of it."""
        if formats not in (copies := self._copies):
            copies[formats] = replace(self, formats=formats)
        return copies[formats]

    @functools.cached_property
    def _copies(self) -> dict[frozenset[Format], Contraction]:
        return {}


@frozen()
class Stencil:
    """Pooling or a depthwise convolution over `[batch, *positions, channels]`, and an epilogue."""

    body: Body
    fold: str
    x: Access
    weights: Access | None
    """The weights of a depthwise convolution, dense and as `[*taps, channels]`.

    For bytes they are int32, and fit 16 bits.
    """
    windows: Windows
    fill: int = 0
    """What a sum takes the padding for."""
    along_lines: bool = False
    """Whether `x` and the results are contiguous along the last spatial axis, not the channels."""

    @property
    def dtype(self) -> DType:
        return window_type(self.fold, self.x.memory.dtype)


class StoredTensor(NamedTuple):
    access: Access
    shape: Shape


@frozen()
class CallWork:
    """A call, with its tensors in memory."""

    op: Call
    node: str
    inputs: tuple[StoredTensor | None, ...]
    outputs: tuple[StoredTensor | None, ...]


@frozen()
class NativeCall(CallWork):
    """A call of a user's native operator, which a kernel makes."""

    status: Buffer
    """Where the operator's failure is reported."""
    earlier: Buffer | None
    """The status of the native operator before this one. After a failure, no other is called."""


@frozen()
class SerialWork:
    """A serial primitive, with its operands in memory. A scatter's result has its data already."""

    op: Serial
    node: str
    device: int
    inputs: tuple[StoredTensor, ...]
    output: StoredTensor
    faults: tuple[Buffer, ...]


Part = Rows | Contraction | Stencil


class Need(enum.Enum):
    """What a tile of a stage needs of an earlier stage's result."""

    ROWS = enum.auto()
    """The same rows, with all their columns."""
    HALO = enum.auto()
    """The lines of an image that its windows cover."""


class Columns(NamedTuple):
    """A need of only some columns of the same rows, such as its own element or one head. Step `i`
    along the stage's `axis` reads the `size` columns from `(first + i) * size` on."""

    axis: int
    first: int
    size: int


class Stage(NamedTuple):
    problem: Part
    row_axes: tuple[int, ...]
    needs: Mapping[Buffer, Need | Columns]

    @property
    def column_axes(self) -> list[int]:
        return [axis for axis in range(len(self.problem.body.shape)) if axis not in self.row_axes]


@frozen()
class Chain:
    """Problems that one kernel computes a tile at a time, such as attention or an MLP."""

    stages: tuple[Stage, ...]
    held: frozenset[Buffer] = frozenset()
    """The results that nothing else reads, so that a tile of each can stay in scratch memory."""

    @functools.cached_property
    def products(self) -> list[Contraction]:
        return [x.problem for x in self.stages if isinstance(x.problem, Contraction)]

    def under(self, formats: frozenset[Format]) -> Chain:
        """The chain, with the formats that its products may take."""
        stages = (
            x._replace(problem=x.problem.with_formats(formats))
            if isinstance(x.problem, Contraction)
            else x
            for x in self.stages
        )
        return replace(self, stages=tuple(stages))


Problem = Part | Chain | SerialWork | NativeCall


def parts(problem: Problem) -> list[Part]:
    """The parts that have a formula."""
    if isinstance(problem, Chain):
        return [x.problem for x in problem.stages]
    return [problem] if isinstance(problem, Part) else []


@frozen()
class HostCall:
    """A host task, with its operands in externals."""

    op: Host
    node: str
    sources: tuple[str, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]


@frozen()
class ReadWork:
    """A read of sizes, from a dense tensor."""

    op: Read
    node: str
    source: Access


@frozen()
class RepeatedWork:
    """Work that is done `count` times, on accesses whose offsets depend on `ROUND`."""

    count: Dim
    work: tuple[Work, ...]
    node: str
    device: int


@frozen()
class BodyWork:
    """The work of one branch, or of one version of a loop's body."""

    work: tuple[Work, ...]
    states: tuple[Buffer, ...]
    swaps: tuple[tuple[Cell, Cell], ...]
    """The cell of each state that the round replaces, and the cell that has its next value."""


@frozen()
class FlowWork:
    """A branch or a loop, with the work of each of its bodies."""

    op: Flow
    node: str
    bodies: tuple[BodyWork, ...]
    results: tuple[Buffer, ...]


Work = Problem | HostCall | ReadWork | CallWork | RepeatedWork | FlowWork


@frozen()
class FusedModel:
    """A model as problems and calls, in the order that they run."""

    work: tuple[Work, ...]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]


def nodes_of(work: Work) -> tuple[str, ...]:
    """The names of the ONNX nodes that a piece of work computes."""
    if not isinstance(work, Part | Chain):
        return (work.node,)
    return tuple(dict.fromkeys(node for part in parts(work) for node in part.body.nodes))


def device_of(problem: Problem) -> int:
    if isinstance(problem, NativeCall):
        return HOST
    return problem.device if isinstance(problem, SerialWork) else parts(problem)[0].body.device


def buffers_written(work: Problem) -> set[Buffer]:
    if isinstance(work, NativeCall):
        return {x.access.memory for x in work.outputs if x}
    if isinstance(work, SerialWork):
        changed = (x for i, x in enumerate(work.inputs) if i == work.op.changed_operand())
        return {x.access.memory for x in (work.output, *changed)}
    return {access.memory for part in parts(work) for access in part.body.written()}


def buffers_read(work: Work) -> Iterator[Buffer]:
    match work:
        case RepeatedWork():
            yield from (buffer for step in work.work for buffer in buffers_read(step))
        case FlowWork():
            yield from (x for body in work.bodies for step in body.work for x in buffers_read(step))
        case Chain():
            yield from (buffer for part in parts(work) for buffer in buffers_read(part))
        case ReadWork():
            yield work.source.memory
        case CallWork() | SerialWork():
            yield from (x.access.memory for x in work.inputs if x)
        case HostCall():
            yield from work.inputs
        case Contraction():
            counts = work.key_counts and work.key_counts.access
            operands = work.a, work.b, work.horizon, counts, work.picks
            yield from (x.memory for x in operands if isinstance(x, Access))
        case Stencil():
            yield from (x.memory for x in (work.x, work.weights) if x)
    if isinstance(work, Part):
        yield from (access.memory for access in work.body.read())
