"""Normalizations. Each takes its variance about the mean, which keeps large offsets exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axes, normal_axis
from onnxjit.compiler.frontend.loading.model import element_type
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.graph.primitives import Sliding, Window
from onnxjit.plan.dims import product


def standardize(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardized tensor, its mean and its inverse deviation."""
    mean = x.mean(axes)
    centred = x - mean
    inverse = 1 / ((centred * centred).mean(axes) + epsilon).map("sqrt")
    return centred * inverse, mean, inverse


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return 1 / ((x * x).mean(axes) + epsilon).map("sqrt")


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.cast(x.dtype).conform(x.shape[1:2]).along(1, x.rank)


@operator("BatchNormalization")
def batch_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Tensor]:
    if not spatial:
        raise Unsupported("it is not spatial")
    rows, running = x.reshape((*x.shape, 1)) if x.rank == 1 else x, []
    scale, bias, mean, variance = (_per_channel(v, rows) for v in (scale, bias, mean, variance))
    if training_mode:
        axes, before = [0, *range(2, rows.rank)], (mean, variance)
        mean = rows.mean(axes)
        variance = ((rows - mean) * (rows - mean)).mean(axes)
        pairs = zip(before, (mean, variance), strict=True)
        running = [(old * momentum + new * (1 - momentum)).drop(axes) for old, new in pairs]
    y = (rows - mean) * (scale / (variance + epsilon).map("sqrt")) + bias
    return [y.reshape(x.shape), *running]


@operator("LayerNormalization", widens=False)
def layer_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, inverse = standardize(x.widen(), range(normal_axis(axis, x.rank), x.rank), epsilon)
    y = y * scale.widen().expand(x.shape)
    if bias:
        y = y + bias.widen().expand(x.shape)
    stash = element_type(stash_type)
    return y.cast(x.dtype), mean.cast(stash), inverse.cast(stash)


@operator("RMSNormalization", "SimplifiedLayerNormalization", widens=False)
def rms_normalization(
    g: Builder, x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """Only ONNX Runtime's operator has the second output."""
    x = x.widen()
    inverse = inverse_rms(x, range(normal_axis(axis, x.rank), x.rank), epsilon)
    y = x * inverse * scale.cast(x.dtype).expand(x.shape)
    return y.cast(scale.dtype), inverse.cast(element_type(stash_type))


@operator("InstanceNormalization")
def instance_normalization(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5
) -> Tensor:
    y = standardize(x, range(2, x.rank), epsilon)[0]
    return y * _per_channel(scale, x) + _per_channel(bias, x)


@operator("GroupNormalization")
def group_normalization(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    batch, channels, *spatial = x.shape
    members = channels // num_groups
    g.assume.require_equal(members * num_groups, channels, "whole groups and the channels")
    grouped = x.reshape((batch, num_groups, members, *spatial))
    y = standardize(grouped, range(2, grouped.rank), epsilon)[0]
    if g.opset < 21:  # one scale and bias for each group
        return (y * _per_channel(scale, y) + _per_channel(bias, y)).reshape(x.shape)
    return y.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    g: Builder, x: Tensor, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    chosen = normal_axes(axes or range(x.rank), x.rank)
    centred = x - x.mean(chosen)
    return centred / ((centred * centred).mean(chosen).map("sqrt") + epsilon)


@operator("LRN")
def local_response_normalization(
    g: Builder, x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise TypeError("its size must be positive")
    batch, channels, *spatial = x.shape
    squares = (x * x).reshape((batch, channels, product(spatial)))
    across_channels = Sliding((size,), (1,), (1,), ((size - 1) // 2,), (channels,))
    total = g.emit(Window("add", across_channels), squares).reshape(x.shape)
    return x / (total * (alpha / size) + bias).map("pow", beta)


@operator("LpNormalization")
def lp_normalization(g: Builder, x: Tensor, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    total = (x.map("abs") if p == 1 else x * x).reduce("add", [normal_axis(axis, x.rank)])
    return g.where(total.map("eq", 0), 0, x / (total if p == 1 else total.map("sqrt")))
