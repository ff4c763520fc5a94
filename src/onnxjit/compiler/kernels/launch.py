"""Separates what shapes a kernel's code from what is merely passed to it.

An engine turns a problem into a `Template`, which is hashable and holds no size or address that
the code does not depend on, plus the arguments of one launch. Equal templates share one kernel,
so ResNet-50's 53 convolutions need a handful. A launch may have alternatives over the same
arguments, of which a dim picks one in each run.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.language.shuffles import MOST_SPACING
from onnxjit.compiler.problems import Access, Buffer, Problem
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import Array, DType, Text

CACHE_LINE = 64


class Template(Hashable, Protocol):
    def write(self, k: Code) -> None:
        """Writes the kernel's body."""


@frozen(eq=False)
class Passed:
    """A scalar argument. `passed` makes equal ones the same object, which is quick to hash."""

    index: int
    wide: bool = False
    """Whether it is data, and so an int64 on every device."""


@functools.cache
def passed(index: int, wide: bool, /) -> Passed:
    return Passed(index, wide)


@frozen()
class Loaded:
    """An int64 that an earlier kernel has written to the start of a buffer argument."""

    buffer: int


Size: TypeAlias = int | Passed | Loaded
"""A number that is baked into the code, passed to it, or computed earlier in the run."""


def value(k: Code, size: Size | Value) -> Value:
    if isinstance(size, Loaded):
        return k.buffer(size.buffer, I64).load().to(k.const(0).dtype)
    return k.scalar(size.index, size.wide) if isinstance(size, Passed) else k.const(size)


def values(k: Code, sizes: Iterable[Size]) -> list[Value]:
    return [value(k, size) for size in sizes]


@frozen()
class Local:
    """A part of the thread's scratch memory."""

    offset: Size
    dtype: DType

    def pointer(self, k: Code) -> Value:
        return (k.scratch() + value(k, self.offset)).pointer(self.dtype)


@frozen()
class Strided:
    """An access as a kernel sees it. Without a buffer, it stands for a position."""

    buffer: int | str | None
    dtype: DType
    start: Size
    strides: tuple[Size, ...]

    def at(self, k: Code, coordinates: Sequence[Value] = ()) -> Value:
        """The pointer or position at these coordinates along the leading axes."""
        start = value(k, self.start)
        start = start.to(I64) if self.buffer is None else k.buffer(self.buffer, self.dtype) + start
        return self.moved(k, start, coordinates)

    def moved(self, k: Code, start: Value, coordinates: Sequence[Value], axis: int = 0) -> Value:
        """A pointer or position, moved by coordinates along the axes from `axis` on."""
        strides = values(k, self.strides[axis : axis + len(coordinates)])
        if self.buffer is not None:
            return start + dot(coordinates, strides)
        pairs = [(c, s) for c, s in zip(coordinates, strides, strict=True) if s.known != 0]
        return sum((c.to(I64) * s.to(I64) for c, s in pairs), start)


class Arguments:
    """Collects one launch's arguments while its template is put together."""

    def __init__(self) -> None:
        self.buffers: list[tuple[Buffer, Dim]] = []
        """The kernel's buffers, each with an offset in elements."""
        self.scalars: list[Dim] = []
        self.scratch: Dim = 0
        self.temporaries: set[Buffer] = set()
        """Buffers that the kernel has for itself."""
        self._wide: set[int] = set()
        self.held: dict[Buffer, str] = {}

    def hold(self, buffer: Buffer, name: str) -> None:
        """Makes a buffer virtual: the kernel keeps the part in use in scratch memory, and says
        where with `Code.locate`."""
        self.held[buffer] = name

    def size(self, dim: Dim | Access) -> Size:
        if isinstance(dim, Access):
            self.buffers.append((dim.memory, dim.offset))
            return Loaded(len(self.buffers) - 1)
        self.scalars.append(dim)
        return passed(len(self.scalars) - 1, False)

    def dim(self, size: Size) -> Dim:
        """The dim that a size stands for."""
        assert not isinstance(size, Loaded)
        return self.scalars[size.index] if isinstance(size, Passed) else size

    def simple(self, dim: Dim) -> Size:
        """Bakes in 0 and 1, which simplify code, and passes anything else."""
        return dim if isinstance(dim, int) and dim in (0, 1) else self.size(dim)

    def spacing(self, stride: Dim) -> Size:
        """Bakes in a small stride between lanes, and passes any other."""
        return dims.static(stride) if is_spaced(stride) else self.size(stride)

    def _datum(self, dim: Dim) -> Size:
        if not isinstance(size := self.simple(dim), Passed):
            return size
        self._wide.add(size.index)
        return passed(size.index, True)

    def extents(self) -> list[Dim]:
        """Every number that the kernel holds in its own index type."""
        counts = [dim for index, dim in enumerate(self.scalars) if index not in self._wide]
        return counts + [buffer.size for buffer, _ in self.buffers]

    def strided(
        self, access: Access, strides: Iterable[Dim] | None = None, along: int | None = None
    ) -> Strided:
        """The access as an argument, with its own strides unless others are given.

        `along` is the axis that the CPU's vectors lie along, counted from the end.
        """
        strides = tuple(access.strides if strides is None else strides)
        if access.buffer is None:
            start, *steps = map(self._datum, (access.offset, *strides))
            return Strided(None, I64, start, tuple(steps))
        axes = enumerate(strides, -len(strides))
        sizes = tuple(self.spacing(x) if axis == along else self.simple(x) for axis, x in axes)
        if access.buffer in self.held:
            start = self.simple(access.offset)
            return Strided(self.held[access.buffer], storage(access.buffer.dtype), start, sizes)
        self.buffers.append((access.buffer, access.offset))
        return Strided(len(self.buffers) - 1, storage(access.buffer.dtype), 0, sizes)

    def whole(self, buffer: Buffer) -> Strided:
        return self.strided(Access(buffer, 0, ()))

    def table(self, array: Array) -> Strided:
        """A constant of the engine's own, which becomes a weight."""
        return self.whole(Buffer(array.dtype, array.size, array))

    def temporary(self, count: Dim, dtype: DType, strides: Iterable[Dim] = ()) -> Strided:
        """Memory in the arena that only this launch uses."""
        self.temporaries.add(buffer := Buffer(dtype, count))
        return self.strided(Access(buffer, 0, ()), strides)

    def local(self, count: Dim, dtype: DType) -> Local:
        place = Local(self.size(self.scratch), storage(dtype))
        self.scratch += dims.round_up(count * dtype.itemsize, CACHE_LINE)
        return place


class Style(enum.Enum):
    """How the CPU compiles a kernel. All give the same bits."""

    SHARED = enum.auto()
    IN_PLACE = enum.auto()
    """With its own copy of each routine, which saves the calls."""
    QUICK = enum.auto()
    """Without optimizing."""


@frozen()
class Launch:
    """A kernel's template, with the arguments and the number of items of one launch."""

    engine: str
    template: Template
    arguments: Arguments
    items: Dim
    flops: Dim
    detail: Text
    group: int = 1
    """On a GPU, the threads of a work-group, which takes one item."""
    preparations: tuple[tuple[Problem, Launch], ...] = ()
    """The kernels that must run first, to pack this one's operands."""
    phases: Dim = 1
    effort: Dim = 0
    """The cost, in flops, of what is neither in `flops` nor in a formula."""
    alternatives: tuple[tuple[Template, int], ...] = ()
    """Further kernels over the same arguments, each with the size of its work-groups."""
    choice: Dim = 0
    """The kernel that runs: 0 for `template`, and otherwise an alternative, counted from 1."""
    style: Style = Style.SHARED
    last_stores: tuple[tuple[int, int], ...] = ()
    """The stores of the formula that write each element once, after all loads for that element.
    Such a result may take the place of an operand."""


def is_positive(dim: Dim) -> Dim:
    """1 where the dim is positive, and otherwise 0."""
    return dims.minimum(dims.maximum(dim, 0), 1)


def with_alternative(
    launch: Launch, condition: Dim, template: Template, items: Dim, group: int = 1, phases: Dim = 1
) -> Launch:
    """The launch, with another template and its items for the runs in which `condition` is
    positive. If all runs are alike in that, the launch has only one of the two."""
    low, high = dims.bounds(condition)
    if high <= 0:
        return launch
    if low > 0:
        launch = replace(launch, alternatives=(), choice=0)
        return replace(launch, template=template, items=items, group=group, phases=phases)
    picked, alternatives = is_positive(condition), (*launch.alternatives, (template, group))
    return replace(
        launch,
        items=launch.items + picked * (items - launch.items),
        phases=launch.phases + picked * (phases - launch.phases),
        alternatives=alternatives,
        choice=launch.choice + picked * (len(alternatives) - launch.choice),
    )


class Axes(NamedTuple):
    """Some axes of a domain, with each operand's strides along them."""

    sizes: Shape
    strides: tuple[Shape, ...]


def merge_axes(
    shape: Shape, strides: Sequence[Shape], axes: Iterable[int], at_least_one: bool = False
) -> Axes:
    """Drops axes of size 1, and joins neighbours that every operand runs through evenly."""
    return _merged(tuple(shape), tuple(map(tuple, strides)), tuple(axes), at_least_one)


@functools.lru_cache(1024)  # equal layers ask for the same
def _merged(
    shape: Shape, strides: Sequence[Shape], axes: Iterable[int], at_least_one: bool
) -> Axes:
    merged: list[tuple[Dim, list[Dim]]] = []
    for axis in axes:
        size, steps = shape[axis], [operand[axis] for operand in strides]
        if size == 1:
            continue
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    if at_least_one and not merged:
        merged.append((1, [0] * len(strides)))
    by_operand = (tuple(steps[i] for _, steps in merged) for i in range(len(strides)))
    return Axes(tuple(size for size, _ in merged), tuple(by_operand))


def is_spaced(stride: Dim) -> bool:
    """Whether a stride between lanes is so small that shuffles can replace a gather."""
    return isinstance(stride, int) and abs(stride) <= MOST_SPACING


def divides(divisor: int, dim: Dim) -> bool:
    return dims.exact_quotient(dim, divisor) is not None


def show(shape: Iterable[Dim]) -> Text:
    return tuple(part for size in shape for part in ("×", size))[1:] or (1,)
