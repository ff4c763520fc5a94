"""What a micro-kernel is: one way to multiply a tile, with the formats of its operands."""

from __future__ import annotations

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, NamedTuple, Self, TypeAlias

from onnxjit.compiler.dtypes import U8
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan.records import Array, DType

Sums: TypeAlias = Sequence[Sequence[Var]]
"""The vectors of each row of a tile."""


class Use(enum.Flag):
    """The kernels that multiply with a micro-kernel."""

    MATMUL = enum.auto()
    CONV = enum.auto()
    WINOGRAD = enum.auto()
    ATTENTION = enum.auto()
    CHAIN = enum.auto()
    """A stage of a chain whose engine leaves the choice to `catalog.best`."""
    PICKS = enum.auto()
    """A product in which each row picks its matrix, as in a mixture of experts."""
    PROJECTIONS = enum.auto()
    """Several products of one input, which share their packed rows."""
    PROJECTION = enum.auto()
    """One product by itself, in the kernel of the projections."""


class Packing(NamedTuple):
    """The format of a packed operand, which is a sequence of chunks of the depth."""

    dtype: DType
    step: int
    """The depth of a chunk. Where rows and panels are both packed, they have the same."""
    size: int
    """The elements of one chunk of a row, or of all a panel's columns, with their scales."""
    interleaved: int = 1
    """So many rows lie side by side in each chunk."""
    planes: int = 1
    """A chunk of a row has so many equal parts. Each lies with those of the rows beside it."""
    content: str = ""
    """What tells it from other formats of these sizes. Products share only rows of one format."""
    table: int = 0
    """The elements that `b` gives the packer of rows for each chunk. The tables of constant weights
    lie after the last panel."""


class Prefetch(NamedTuple):
    """Prefetches the weights that come next, by `step` bytes in each round of the inner loop."""

    cursor: Var
    step: Value
    reach: int = 0
    """The bytes that each round asks for, which are at least a step. Without any, a loop asks for
    the step itself. That costs a branch, and suits long rounds."""
    spacing: int = CACHE_LINE

    @staticmethod
    def shared(k: Code, start: Value, tiles: Value, size: int, reach: int) -> Prefetch:
        """Shares the `size` bytes of each round among so many tiles."""
        return Prefetch(k.var(start.pointer(U8)), ((tiles + (size - 1)) // tiles).min(reach), reach)

    def advance(self, k: Code) -> None:
        cursor = self.cursor.get()
        for offset in range(0, self.reach or 1, self.spacing):
            (cursor + offset).prefetch()
        for rest in () if self.reach else k.range(CACHE_LINE, self.step, CACHE_LINE):
            (cursor + rest).prefetch()
        self.cursor.set(cursor + self.step)


class Unpacked(NamedTuple):
    """The lines of a computed `b` that are packed next. They lie too far apart for the hardware to
    prefetch them, so each tile of the present panel asks for `each` of them."""

    start: Value
    stride: Value
    length: Value
    lines: Value
    each: Value

    def prefetch(self, k: Code, tile: Value) -> None:
        for line in k.range(tile * self.each, ((tile + 1) * self.each).min(self.lines)):
            for at in k.range(0, self.length, CACHE_LINE // self.start.dtype.itemsize):
                (self.start + (line * self.stride + at)).prefetch()


class Panel(NamedTuple):
    """A slice of the right operand, as wide as a tile."""

    start: Value
    depth: Value
    expanded: Value | None = None
    """Where `MicroKernel.expand` has written it."""
    ahead: Prefetch | None = None
    strides: Sequence[Value] = ()
    width: Index = 0
    """The columns that are left. Only an operand that is not packed has this, and strides."""
    upcoming: Unpacked | None = None


class Tile(NamedTuple):
    """The operands and the sums of a micro-kernel, and where they lie in their block."""

    panel: Panel
    rows: Sequence[Value]
    sums: Sums
    corner: Value | None = None
    """Where the sums are stored, with `pitch` elements from row to row."""
    pitch: Index = 0
    row: Index = 0
    """The first of its rows among the `height` rows of the block."""
    height: Index = 0
    earlier: Value | None = None
    resumes: Value | None = None
    """Whether other slices have left sums at `earlier`. It is for one that adds in memory."""

    def place(self, row: Index, column: Index) -> Value:
        assert self.corner
        return self.corner + (self.pitch * row + column)


class MicroKernel(ABC):
    """A hashable value that holds what shapes the code. The class says which products it takes, and
    the GEMM asks only for those conversions that its formats call for."""

    prefix: ClassVar[str] = ""
    """The start of the names of its engines."""
    uses: ClassVar[Use] = ~(Use.PROJECTIONS | Use.PROJECTION)
    slice_kb: ClassVar[tuple[int, ...]] = ()
    """The values of that knob. Without any, a tile adds up its whole depth at once."""
    packs_rows: ClassVar[bool] = False
    """Whether it has the rows packed. Otherwise it reads them where they lie."""
    fuses_epilogue: ClassVar[bool] = True
    """Whether a short epilogue is applied to the sums while they are in registers."""
    distrusts_lines: ClassVar[bool] = False
    """Whether a sum that it distrusts always lies in a whole row or column of such sums."""

    joins_taps: ClassVar[bool] = False
    """Whether it takes `Geometry.joined`, since each run would cost it a scale of its own."""
    bulk: ClassVar[float] = 1
    """The size of its weights, as a part of their own."""
    most_growth: ClassVar[float] = math.inf
    """By how much Winograd's transforms may enlarge its rounding errors."""

    rows: int
    vectors: int
    lanes: int
    """The columns of one vector."""
    dtype: DType
    """The type of the sums."""

    # Which products it takes

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        return ""

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        """Whether it is likely faster than `share` of the time of direct FMA, for all of these."""
        return True

    @classmethod
    def time(cls, shape: Geometry, target: Target) -> float:
        """The likely time of a product, as a part of that of the register tile."""
        return 1

    @staticmethod
    def fewest_tokens(scores: Geometry, target: Target) -> int:
        """A run of attention with fewer queries or keys than this takes the register tile."""
        return 0

    @staticmethod
    def from_producer(shape: Geometry, target: Target, share: float) -> Format | None:
        """The format in which it wants the producer of float32 rows to write them."""
        return None

    @classmethod
    def options(cls, shape: Geometry, target: Target) -> Options:
        return {}

    @classmethod
    @abstractmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> MicroKernel: ...

    def planned(self, args: Arguments) -> Self:
        """The micro-kernel with any scratch memory of its own."""
        return self

    def for_weighted_sums(self) -> MicroKernel:
        """The one for rows that weigh the lines of a computed `b`, and may leave some out."""
        return self

    # The formats of its operands

    @property
    def row_format(self) -> Packing:
        """The format of the rows, where they are packed."""
        raise NotImplementedError

    @property
    @abstractmethod
    def panel_format(self) -> Packing | None:
        """Without one, it reads a computed `b` where it lies."""

    @property
    def expansion(self) -> tuple[Packing, int] | None:
        """The format that it has constant panels converted to, in blocks of over so many rows."""
        return None

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        """Writes one chunk of a row. `table` is the chunk's, if the panels' format has one."""
        to.store(source.load(span))

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        """Lays out `[*batch, *taps, depth, columns]` as `[*batch, panels, chunks, size]`."""
        raise NotImplementedError

    def pack_columns(
        self, k: Code, to: Value, staged: Value, depth: Value, table: Value | None
    ) -> None:
        """Writes one chunk of a panel of a computed `b`, which is given as `[step, columns]`.
        Zeros follow its `depth` lines, up to a whole round."""
        raise NotImplementedError

    def pack_table(self, table: Value, line: Value, norms: Value) -> None:
        """Writes a part of a chunk's table, given the L1 norms of some lines of a computed `b`."""
        raise NotImplementedError

    def expand(self, k: Code, to: Value, stored: Value, depth: Value) -> None:
        """Converts a slice of a constant panel to the format of `expansion`."""
        raise NotImplementedError

    # The product

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def round(self) -> int:
        """The depth that one iteration of the inner loop covers."""
        return 1

    @property
    def step(self) -> int:
        """The depth that one multiplication covers."""
        return 1

    @property
    def thin(self) -> tuple[MicroKernel, int, int] | None:
        """A tile of one vector for a last panel of few columns, the most columns that it pays for,
        and a panel's elements from one column to the next."""
        return None

    def lower(self, finely: bool) -> Sequence[int]:
        """The heights of the tiles for the last few rows, rising. `finely` asks for more."""
        return ()

    def cover(
        self, k: Code, top: Value, bottom: Value, finely: bool = False
    ) -> Iterator[tuple[Value, int]]:
        """The first row and the height of each tile. The last may reach past the bottom."""
        lower = [n for n in self.lower(finely) if n < self.rows]
        rest = max(lower, default=0)
        end = top + (bottom - top + (self.rows - rest - 1)) // self.rows * self.rows
        for row in k.range(top, end, self.rows):
            yield row, self.rows
        for least, height in zip((0, *lower), lower, strict=False):
            with k.when((bottom - end > least) & (bottom - end <= height)):
                yield end, height

    def running(self, k: Code, height: Value) -> AbstractContextManager[None]:
        """Surrounds the tiles of a block of so many rows."""
        return nullcontext()

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch | None:
        """What so many tiles, which work on one panel, prefetch meanwhile."""
        return None

    def zeros(self, k: Code, height: int) -> Sums:
        """A tile's sums. They are empty if `accumulate` stores them itself."""
        zero = k.const(0, self.dtype, self.lanes)
        return [[k.var(zero) for _ in range(self.vectors)] for _ in range(height)]

    @abstractmethod
    def accumulate(self, k: Code, tile: Tile) -> None:
        """Adds each row times the panel to the sums. Packing fills a last chunk with zeros."""

    @property
    def deepest_in_registers(self) -> int:
        """Up to this depth, a tile of packed rows that is given no `corner` leaves its sums in
        registers, for the epilogue."""
        return 0

    def are_ordinary(self, records: Sequence[Value]) -> Value:
        """Whether these packed rows allow that."""
        raise NotImplementedError

    def total(self, sums: Value) -> Value:
        """A vector of sums with one lane for each column."""
        return sums

    def resumed(self, totals: Value) -> Value:
        """The reverse of `total`."""
        return totals

    def places(self, tile: Tile) -> Iterator[tuple[Var, Value]]:
        for row, line in enumerate(tile.sums):
            for vector, total in enumerate(line):
                yield total, tile.place(row, vector * self.lanes)

    def store(self, tile: Tile) -> None:
        for total, place in self.places(tile):
            place.store(self.total(total.get()))

    # Shortcuts that can go wrong

    @property
    def is_checked(self) -> bool:
        """Whether the GEMM computes again, the direct way, the stored sums that it distrusts.
        Winograd's kernel and the projections do not."""
        return False

    def trusts(self, sums: Value) -> Value:
        raise NotImplementedError

    def number(self, element: Value) -> Value:
        """What an element of a row stands for, as its producer has written it."""
        return element

    def weights_at(self, chunk: Value, step: Value, column: Value) -> Value:
        """A vector of constant weights, from the chunk of a panel that has this step."""
        raise NotImplementedError


def opaque(pointer: Value) -> Value:
    """Hides from LLVM how a pointer was computed. It would otherwise derive one address of the
    inner loop from another, or from an outer loop's, and spill what that takes."""
    return pointer.address().pointer(pointer.dtype)


def heights_up_to(most: float, heights: Sequence[int]) -> list[int]:
    """Those of the rising heights that a product of at most so many rows has a use for."""
    return [n for n, below in zip(heights, (0, *heights), strict=False) if below < most]
