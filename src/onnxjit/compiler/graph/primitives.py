"""The primitives that every operator is lowered to, each with its shape rule and its meaning."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from onnxjit.compiler.dtypes import BOOL, F32, I64, identity, sum_type, window_type
from onnxjit.compiler.graph.node import Node, Primitive, Size, ancestry
from onnxjit.compiler.graph.scalars import SCALAR_OPS, convert
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, Shape, bounds, running_sums
from onnxjit.plan.records import ENTROPY, Array, DType

OPAQUE: DType = np.dtype(object)


class Step(Primitive):
    """Work whose result is no tensor. Other nodes take it apart, or it only has an effect."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return (), OPAQUE


@frozen(eq=False)
class RuntimeValue(Primitive):
    """A value that arrives at run time, and gives the size of each axis to a symbol."""

    shape: Shape
    dtype: DType
    symbols: tuple[str, ...]
    is_text: bool = field(default=False, kw_only=True)
    """Whether it is a tensor of strings. Other values of the type `OPAQUE` have no shape."""


@frozen(eq=False)
class Input(RuntimeValue):
    name: str
    declared: str = ""
    """The type in ONNX's notation, if it is no tensor."""


@frozen(eq=False)
class Host(Step):
    """Work that runs in Python. `HostResult`s take its outputs apart."""

    operator: str


@frozen(eq=False)
class Edge(Host):
    """Work on Python's own objects, such as strings and maps, by a function of `onnxjit.host`."""

    function: Callable[..., Sequence[Any]]


@frozen(eq=False)
class Fallback(Host):
    """An ONNX node, as a model of its own, with the reason why it is not compiled."""

    model: bytes
    reason: str


@frozen(eq=False)
class ControlFlow(Fallback):
    """An If, Loop or Scan whose bodies are compiled as models of their own."""


@frozen(eq=False)
class Reference(Fallback):
    """A node for ONNX's reference evaluator."""


@frozen(eq=False)
class Read(Step):
    """Gives the elements of its int64 operand to symbols, which later nodes may use as sizes."""

    symbols: tuple[str, ...]


@frozen(eq=False)
class HostResult(RuntimeValue):
    """One output of a `Host` node."""

    index: int
    name: str

    def compute(self, size: Size, *inputs: Any) -> Any:
        return inputs[0][self.index]


@frozen(eq=False)
class Call(Step):
    """A call of an external function, whose results have known shapes. `Result` nodes read them."""

    engine: Literal["native", "python", "dump"]
    function: str
    operator: str
    node: bytes
    present: tuple[bool, ...]
    """Which of the node's inputs are there. The operands are just those."""
    results: tuple[tuple[Shape, DType] | None, ...]


@frozen(eq=False)
class Result(Primitive):
    """One of the results of a call, a branch or a loop."""

    shape: Shape
    dtype: DType
    index: int

    def compute(self, size: Size, *inputs: Any) -> Any:
        return inputs[0][self.index]


@frozen(eq=False)
class Constant(Primitive):
    value: Array
    opaque: bool = False
    frozen: bool = False
    """Whether constant folding leaves it alone, since anything made from it would be larger."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return ((), OPAQUE) if self.opaque else (self.value.shape, self.value.dtype)

    def compute(self, size: Size, *inputs: Array) -> Array:
        return self.value

    @staticmethod
    def folded(make: Callable[[], Array]) -> Constant:
        """A constant that can `release` its value. On the way from stored weights to packed ones,
        each step may be several times their size."""
        vars(op := Constant(make()))["make"] = make
        return op

    def release(self) -> None:
        """Drops a folded value that seems to be of no further use. If it is read after all, it is
        made again, and then stays."""
        if "make" in vars(self):
            vars(self).pop("value", None)

    def borrowed(self) -> Array:
        """The value, which is not kept if it has been released."""
        return self.value if "value" in vars(self) else vars(self)["make"]()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            if name != "value" or "make" not in vars(self):
                raise AttributeError(name)
            return vars(self).setdefault("value", vars(self).pop("make")())


@frozen(eq=False)
class BlockScales:
    """How codes of a few bits become floats."""

    bits: int
    block: int
    scales: Array
    """They are `[*matrices, columns, blocks]`."""
    zeros: Array | None
    """Likewise, or None if all are the middle code."""
    takes_int8: bool = False
    """Whether the model lets the other operand be rounded to blocks of int8."""
    levels: tuple[float, ...] = ()
    """What each code of 4 bits stands for, unless that is its distance from the zero point."""


@frozen(eq=False, kw_only=True)
class BlockQuantizedConstant(Constant):
    """A block-quantized float32 matrix. Only a matmul on the CPU takes it, as its right operand.

    Its value has the bytes of each column's blocks, as MatMulNBits packs them. For an indexed
    matmul, a further axis in front counts the matrices.
    """

    depth: int
    scaling: BlockScales
    frozen: bool = True

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        *matrices, columns, _ = self.value.shape
        return (*matrices, self.depth, columns), F32

    def compute(self, size: Size, *inputs: Array) -> Any:
        how = self.scaling
        codes = unpacked(self.value, how.bits).reshape(*how.scales.shape, -1)
        if how.levels:
            codes = np.array(how.levels, F32)[codes]
        else:
            zeros = 1 << how.bits - 1 if how.zeros is None else how.zeros[..., None]
            codes = codes.astype(F32) - zeros
        columns = (codes * how.scales[..., None]).reshape(*self.value.shape[:-1], -1)
        return columns[..., : self.depth].swapaxes(-1, -2)


def unpacked(packed: Array, bits: int) -> Array:
    """Each byte's fields along the last axis, the lowest first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return np.asarray(fields.reshape(*packed.shape[:-1], -1))


@frozen()
class Ramp(Primitive):
    """`start + sum(index * step)` as int64. With no axes, it turns a dim into a scalar."""

    shape: Shape
    start: Dim
    steps: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return self.shape, I64

    def compute(self, size: Size, *inputs: Array) -> Array:
        grids = np.indices([size(n) for n in self.shape], I64, sparse=True)
        total = sum(grid * size(step) for grid, step in zip(grids, self.steps, strict=True))
        return np.asarray(total + size(self.start), I64)


@frozen()
class Map(Primitive):
    """An elementwise operation from `SCALAR_OPS`."""

    name: str

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        assert all(node.shape == inputs[0].shape for node in inputs)
        return inputs[0].shape, BOOL if SCALAR_OPS[self.name].compares else inputs[-1].dtype

    def compute(self, size: Size, *inputs: Array) -> Any:
        return SCALAR_OPS[self.name].compute(*inputs)


@frozen()
class Cast(Primitive):
    dtype: DType
    deferred: bool = False
    """Whether it only gives a float32 result the 16-bit type that the model declares. Operators
    read the operand in its place, so it rounds only what leaves the compiled graph."""

    def compute(self, size: Size, *inputs: Array) -> Array:
        return convert(inputs[0], self.dtype)


@frozen()
class BitCast(Primitive):
    """The same bits, as another type of the same size."""

    dtype: DType

    def compute(self, size: Size, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype)


@frozen()
class Stored(Primitive):
    """The operand as it lies in memory. Its readers do not join the kernel that computes it."""

    in_rows: bool = False
    """Whether the elements of the last axis that is longer than 1 must lie side by side."""

    def compute(self, size: Size, *inputs: Array) -> Array:
        return inputs[0]


@frozen()
class Reshape(Primitive):
    shape: Shape

    def compute(self, size: Size, *inputs: Array) -> Array:
        return inputs[0].reshape([size(n) for n in self.shape])


@frozen()
class Transpose(Primitive):
    order: tuple[int, ...]

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return tuple(inputs[0].shape[axis] for axis in self.order), inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        return inputs[0].transpose(self.order)


@frozen()
class Broadcast(Primitive):
    """Repeats axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        assert all(n in (1, m) for n, m in zip(inputs[0].shape, self.shape, strict=True))
        return self.shape, inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], [size(n) for n in self.shape])


@frozen()
class Slice(Primitive):
    """Takes `shape` elements along each axis. All of them lie within the operand."""

    shape: Shape
    starts: Shape
    steps: tuple[int, ...]
    whole: bool = False
    """Whether guards make the slice take everything, so that it only renames the sizes."""

    def compute(self, size: Size, *inputs: Array) -> Array:
        onward = [slice(size(i), None, n) for i, n in zip(self.starts, self.steps, strict=True)]
        x: Any = inputs[0]
        return np.asarray(x[(*onward, ...)][(*(slice(size(n)) for n in self.shape), ...)])


VIEWS = (Reshape, Transpose, Broadcast, Slice)
"""The index maps that strides can usually express."""


@frozen()
class Concat(Primitive):
    axis: int

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        shape = list(inputs[0].shape)
        shape[self.axis] = running_sums(node.shape[self.axis] for node in inputs)[-1]
        return tuple(shape), inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@frozen()
class Pad(Primitive):
    """Surrounds the first operand with the second, a scalar. No amount is negative."""

    before: Shape
    after: Shape

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        sides = zip(self.before, inputs[0].shape, self.after, strict=True)
        return tuple(a + n + b for a, n, b in sides), inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Array:
        x, fill = inputs
        sides = list(zip(map(size, self.before), x.shape, map(size, self.after), strict=True))
        result = np.full([sum(side) for side in sides], fill, x.dtype)
        result[tuple(slice(a, a + n) for a, n, _ in sides)] = x
        return result


@frozen()
class Gather(Primitive):
    """Reads the first operand at int64 indices, which have the result's shape and are checked.

    `follows` has an entry for each axis of the data: the axis of the result that it runs along,
    or None where the next index operand picks the place. Negative indices count from the end.
    """

    follows: tuple[int | None, ...]
    complaint: str = ""
    """What to report in place of the index, when one is out of range."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return inputs[1].shape, inputs[0].dtype

    def compute(self, size: Size, *inputs: Array) -> Any:
        grids, indices = np.indices(inputs[1].shape, sparse=True), iter(inputs[1:])
        return inputs[0][tuple(next(indices) if a is None else grids[a] for a in self.follows)]


@frozen()
class Reduce(Primitive):
    """Reduces `axes` to size 1 with add, mul, max, min or max_unordered."""

    name: str
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        (x,) = inputs
        return tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)), x.dtype

    def compute(self, size: Size, *inputs: Array) -> Any:
        (x,) = inputs
        fold: Any = SCALAR_OPS[self.name].compute
        return fold.reduce(x, self.axes, x.dtype, None, True, identity(self.name, x.dtype))


@frozen()
class Scan(Primitive):
    """The running sum or product along an axis."""

    axis: int
    name: str = "add"

    def compute(self, size: Size, *inputs: Array) -> Array:
        accumulate = np.cumsum if self.name == "add" else np.cumprod
        return accumulate(inputs[0], self.axis, inputs[0].dtype)


@frozen()
class MatMul(Primitive):
    """`[*batch, *rows, k]` times `[*batch, k, n]` gives `[*batch, *rows, n]`.

    Here and in `Conv`, integers below 32 bits give int32. They take a constant of int8 on the
    right, and a `k` that fills whole words on the left. On the CPU the right may also be computed,
    and as wide as the left. Floats of 16 bits give float32.

    A third operand, an int64 scalar, is the *horizon*. It promises that leaving out the terms after
    `horizon + i` in row `i` changes nothing, and that they are the masked keys of a softmax. A
    vector in its place has *key counts*, one for each of so many equal parts of the batch. It
    promises the same of all terms in a part after its count.
    """

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        a, b = inputs[:2]
        return (*a.shape[:-1], b.shape[-1]), sum_type(a.dtype)

    def compute(self, size: Size, *inputs: Array) -> Any:
        a, b = (x.astype(sum_type(x.dtype), copy=False) for x in inputs[:2])
        # einsum's own loops, since folded constants must not come out of a BLAS.
        b = b.reshape(*b.shape[:-2], *[1] * (a.ndim - b.ndim + 1), *b.shape[-2:])
        return np.einsum("...k,...kn->...n", a, b)


@frozen()
class IndexedMatMul(Primitive):
    """Floats of `[rows, k]` and `[matrices, k, n]` give `[rows, n]`. Only the CPU takes it.

    The third operand, int64 of `[rows]`, picks each row's matrix, and is sure to be in range.
    Neighbouring rows with the same pick are multiplied together, so it pays to sort them.
    """

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        a, b, _ = inputs
        return (a.shape[0], b.shape[-1]), a.dtype

    def compute(self, size: Size, *inputs: Array) -> Any:
        a, b, picks = inputs
        y = np.empty((len(a), b.shape[-1]), a.dtype)
        for pick in np.unique(picks):
            y[picks == pick] = MatMul().compute(size, a[picks == pick], b[pick])
        return y


@frozen()
class Sliding:
    """How a window moves over the spatial axes of `[batch, *spatial, channels]`.

    Whatever it covers outside the tensor is padding.
    """

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    positions: Shape
    contained: bool = False
    """Whether the window is known to stay inside the last spatial axis."""

    def overhang(self, spatial: Shape) -> Shape:
        """How far the last window reaches past the end of each axis. It may be negative."""
        axes = zip(self.positions, self.strides, self.taps, self.dilations, strict=True)
        reach = ((count - 1) * stride + (taps - 1) * gap + 1 for count, stride, taps, gap in axes)
        return tuple(r - pad - n for r, pad, n in zip(reach, self.before, spatial, strict=True))

    def padded(self, spatial: Shape) -> tuple[bool, ...]:
        """For each axis, whether the window may cover padding."""
        sides = zip(self.before, self.overhang(spatial), strict=True)
        *others, last = (before != 0 or bounds(after)[1] > 0 for before, after in sides)
        return (*others, last and not self.contained)

    def patches(self, size: Size, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """For each tap, the elements under it at every position."""
        after = (0, *(max(size(n), 0) for n in self.overhang(x.shape[1:-1])), 0)
        x = Pad((0, *self.before, 0), after).compute(size, x, np.array(fill, x.dtype))
        shape = (x.shape[0], *self.positions, x.shape[-1])
        for tap in itertools.product(*map(range, self.taps)):
            starts = (0, *(t * gap for t, gap in zip(tap, self.dilations, strict=True)), 0)
            yield tap, Slice(shape, starts, (1, *self.strides, 1)).compute(size, x)


@frozen()
class Conv(Primitive):
    """`[batch, *spatial, groups*k]` and `[groups, *taps, k, n]` give `[batch, ..., groups, n]`."""

    sliding: Sliding
    fill: int = 0
    """What it takes the padding for. For bytes it is their zero point."""
    along_lines: bool = False
    """Whether its kernel's vectors lie along the image's lines, if its device can do that."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x, w = inputs
        return (x.shape[0], *self.sliding.positions, w.shape[0], w.shape[-1]), sum_type(x.dtype)

    def compute(self, size: Size, *inputs: Array) -> Any:
        x, w = (x.astype(sum_type(x.dtype), copy=False) for x in inputs)
        by_group, by_tap = (w.shape[0], w.shape[-2]), np.moveaxis(w, 0, -3)
        return sum(
            np.einsum("...gk,gkn->...gn", patch.reshape(*patch.shape[:-1], *by_group), by_tap[tap])
            for tap, patch in self.sliding.patches(size, x, self.fill)
        )


@frozen()
class Window(Primitive):
    """Folds each channel's window with add or max: pooling.

    With a second operand, `[*taps, channels]`, the sum is weighted: a depthwise convolution.
    """

    name: str
    sliding: Sliding
    fill: int = 0
    """What a sum takes the padding for. For bytes it is their zero point."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        x = inputs[0]
        return (x.shape[0], *self.sliding.positions, x.shape[-1]), window_type(self.name, x.dtype)

    def compute(self, size: Size, *inputs: Array) -> Any:
        x, *weights = (y.astype(window_type(self.name, y.dtype), copy=False) for y in inputs)
        result = np.array(identity(self.name, x.dtype), x.dtype)
        for tap, patch in self.sliding.patches(size, x, self.fill or result.item()):
            term = patch * weights[0][tap] if weights else patch
            result = SCALAR_OPS[self.name].compute(result, term)
        return result


ANCHORS = (MatMul, IndexedMatMul, Conv, Window)
"""The primitives that open a kernel, which maps can then join as its epilogue."""


def sources(*nodes: Node) -> tuple[str, ...]:
    """The names of the model's inputs that `nodes` are computed from."""
    names = (node.op.name for node in ancestry(nodes) if isinstance(node.op, Input))
    return tuple(name for name in names if name != ENTROPY)
