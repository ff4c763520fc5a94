"""Operators that rearrange, repeat, join and cut tensors."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.frontend.builder import Builder, Ints, Tensor, normal_axes, normal_axis
from onnxjit.compiler.frontend.decoders import state
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


@operator("Reshape", widens=False)
def reshape(g: Builder, x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    assume, asked = g.assume, g.sizes(shape)

    def problem() -> Mismatch:
        return Mismatch(f"cannot reshape {assume.show(x.shape)} to {assume.show(asked)}")

    sizes: list[Dim] = []
    for axis, size in enumerate(asked):
        # A 0 that stands for the input's own size is right under either meaning.
        unambiguous = (allowzero or (size,) == x.shape[axis : axis + 1]) and -1 not in asked
        if assume.non_negative(size - (0 if unambiguous and assume.may_be_empty(size) else 1)):
            sizes.append(size)
        elif assume.equal(size, 0) and (allowzero or axis < x.rank):
            sizes.append(0 if allowzero else x.shape[axis])
        elif assume.equal(size, -1) and -1 not in sizes:
            sizes.append(-1)
        else:
            raise problem()
    count = dims.product(x.shape)
    if -1 in sizes:
        axis = sizes.index(-1)
        if 0 not in sizes:
            sizes[axis] = assume.extent(count // -dims.product(sizes))
        else:
            # An empty batch leaves the size open. Take what a batch of one would give.
            whole, part = ([n for n in s if n not in (0, -1)] for s in (x.shape, sizes))
            sizes[axis] = assume.extent(dims.product(whole) // dims.product(part))
    if not assume.equal(count, dims.product(sizes)):
        raise problem()
    return x.reshape(sizes)


@operator("Flatten", widens=False)
def flatten(g: Builder, x: Tensor, axis: int = 1) -> Tensor:
    if axis != x.rank:
        axis = normal_axis(axis, x.rank)
    return x.reshape((dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze", widens=False)
def squeeze(g: Builder, x: Tensor, axes: Ints = ()) -> Tensor:
    chosen = normal_axes(g.ints(axes), x.rank)
    for axis in chosen:
        if not g.assume.equal(x.shape[axis], 1):
            raise Mismatch(f"axis {axis} of shape {g.assume.show(x.shape)} is not 1")
    return x.drop(chosen or [a for a, n in enumerate(x.shape) if g.assume.equal(n, 1, False)])


@operator("Unsqueeze", widens=False)
def unsqueeze(g: Builder, x: Tensor, axes: Ints) -> Tensor:
    added = g.ints(axes)
    shape = list(x.shape)
    for axis in sorted(normal_axes(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@operator("Transpose", widens=False)
def transpose(g: Builder, x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    order = range(x.rank)[::-1] if perm is None else normal_axes(perm, x.rank)
    if len(order) != x.rank:
        raise Mismatch(f"perm {perm} does not fit rank {x.rank}")
    return x.transpose(*order)


@operator("Expand", widens=False)
def expand(g: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(g.common_shape(x.shape, extents(g, g.sizes(shape))))


@operator("Tile", widens=False)
def tile(g: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    counts = extents(g, g.sizes(repeats))
    if len(counts) != x.rank:
        raise Mismatch(f"it has {len(counts)} repeats for rank {x.rank}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = x.reshape(n for size in x.shape for n in (1, size))
    return spread.expand(tuple(n for pair in pairs for n in pair)).reshape(a * b for a, b in pairs)


@operator("Concat", widens=False)
def concat(g: Builder, *parts: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, parts[0].rank)
    if len(parts) == 2 and axis == state.POSITIONS and parts[0].rank == parts[1].rank == 4:
        return state.append(*parts)
    return g.concat(parts, axis)


@operator("Split", widens=False)
def split_up(
    g: Builder, x: Tensor, split: Ints = (), axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    axis = normal_axis(axis, x.rank)
    size, counts = x.shape[axis], g.sizes(split)
    if not counts:
        parts = num_outputs or g.output_count
        chunk = dims.ceil_div(size, parts) if num_outputs else size // parts
        counts = [chunk] * (parts - 1) + [size - chunk * (parts - 1) if num_outputs else chunk]
    g.assume.require_equal(sum(counts), size, "the parts' total and the axis")
    counts = list(extents(g, counts))
    return [x.slice(axis, sum(counts[:i]), count) for i, count in enumerate(counts)]


@operator("DepthToSpace", widens=False)
def depth_to_space(g: Builder, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    b, depth = blocksize, channels // blocksize**2
    g.assume.require_equal(depth * b * b, channels, "whole blocks and the channels")
    if mode == "DCR":
        blocks = x.reshape((batch, b, b, depth, height, width)).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape((batch, depth, b, b, height, width)).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape((batch, depth, height * b, width * b))


@operator("SpaceToDepth", widens=False)
def space_to_depth(g: Builder, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    b, rows, columns = blocksize, height // blocksize, width // blocksize
    blocks = x.conform((batch, channels, rows * b, columns * b))
    blocks = blocks.reshape((batch, channels, rows, b, columns, b))
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape((batch, channels * b * b, rows, columns))
