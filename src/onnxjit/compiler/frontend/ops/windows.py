"""Convolution and pooling. Their primitives are channels-last, so transposes surround them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.frontend.builder import Builder, Tensor, same_type
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.graph.primitives import Conv, Sliding, Window
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape


def _channels_last(x: Tensor) -> Tensor:
    return x.transpose(0, *range(2, x.rank), 1)


def _channels_first(x: Tensor) -> Tensor:
    return x.transpose(0, x.rank - 1, *range(1, x.rank - 1))


def _sliding(
    x: Tensor,
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
    ceil_mode: int = 0,
) -> tuple[Sliding, Shape]:
    """How the window moves, and the padding that the node asks for after each axis."""
    rank, assume = len(taps), x.g.assume
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if not rank or not x.rank - 2 == rank == len(strides) == len(dilations) == len(pads) / 2:
        raise Mismatch(f"a window of {list(taps)} does not fit shape {assume.show(x.shape)}")
    if min(*taps, *strides, *dilations) < 1 or min(pads) < 0:
        raise TypeError("its window, strides and dilations must be positive, and no pad negative")
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise TypeError(f"auto_pad {auto_pad!r} is unknown")
    axes: list[tuple[Dim, Dim, Dim]] = []
    for axis, size in enumerate(x.shape[2:]):
        stride, span = strides[axis], (taps[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            count = dims.ceil_div(size, stride)
            total = dims.maximum((count - 1) * stride + span - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            axes.append((before, total - before, count))
            continue
        low, high = (0, 0) if auto_pad == "VALID" else (pads[axis], pads[rank + axis])
        slack = high - span
        if ceil_mode:  # rounds up, but no window may start in the padding at the end
            slack = min(slack + stride - 1, -1)
        axes.append((low, high, (size + low + slack) // stride + 1))
    befores, afters, counts = zip(*axes, strict=True)
    if 0 in x.shape[2:] or not all(assume.non_negative(count - 1) for count in counts):
        raise Mismatch(f"shape {assume.show(x.shape)} is too small for a window of {list(taps)}")
    contained = befores[-1] == afters[-1] == 0 and not ceil_mode
    sliding = Sliding(tuple(taps), tuple(strides), tuple(dilations), befores, counts, contained)
    return sliding, afters


@operator("Conv")
def conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    same_type(x, w)
    filters, depth, *taps = shape = [g.assume.fix(size) for size in w.shape]
    if group < 1 or filters % group or list(kernel_shape or taps) != taps:
        raise Mismatch(f"weights of shape {shape} do not fit its group and kernel_shape")
    sliding, _ = _sliding(x, taps, strides, dilations, pads, auto_pad)
    g.assume.require_equal(x.shape[1], group * depth, "the input's channels and the weights'")
    batch, _, *spatial = x.shape
    x = _channels_last(x.conform((batch, group * depth, *spatial)))
    w, each = w.conform(tuple(shape)), filters // group
    if depth == 1 and group > 1:
        repeated = x.reshape((*x.shape, 1)).expand((*x.shape, each))
        weights = w.reshape((filters, *taps)).transpose(*range(1, len(taps) + 1), 0)
        y = g.emit(Window("add", sliding), repeated.reshape((batch, *spatial, filters)), weights)
    else:
        weights = w.reshape((group, each, depth, *taps))
        y = g.emit(Conv(sliding), x, weights.transpose(0, *range(3, weights.rank), 2, 1))
        y = y.reshape((batch, *sliding.positions, filters))
    return _channels_first(y + bias.conform((filters,)) if bias else y)


@operator("MaxPool")
def max_pool(
    g: Builder,
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
) -> Tensor:
    sliding, _ = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _channels_first(g.emit(Window("max", sliding), _channels_last(x)))


@operator("AveragePool")
def average_pool(
    g: Builder,
    x: Tensor,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    sliding, after = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    total = _channels_first(g.emit(Window("add", sliding), _channels_last(x)))
    counted = g.constant(1, x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        # Count the taps that land in [low, high). What ceil_mode adds never counts.
        before, taps, gap = sliding.before[axis], sliding.taps[axis], sliding.dilations[axis]
        low, high = (-before, size + after[axis]) if count_include_pad else (0, size)
        if not ceil_mode and (count_include_pad or before == after[axis] == 0):
            counted = counted * taps
            continue
        start = g.positions(sliding.positions[axis], axis + 2, x.rank) * sliding.strides[axis]
        first, end = (((-start + (e + before + gap - 1)) / gap).clamp(0, taps) for e in (low, high))
        counted = counted * (end - first).cast(x.dtype)
    return total / counted


@operator("GlobalAveragePool")
def global_average_pool(g: Builder, x: Tensor) -> Tensor:
    return x.mean(range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(g: Builder, x: Tensor) -> Tensor:
    return x.reduce("max", range(2, x.rank))
