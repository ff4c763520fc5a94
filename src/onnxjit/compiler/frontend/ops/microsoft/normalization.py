"""Normalizations that ONNX Runtime has joined with the sums, lookups and gates around them."""

from __future__ import annotations

from typing import Any, Literal

from onnxjit.compiler.dtypes import F32, I32
from onnxjit.compiler.frontend.builder import Builder, Tensor, add_up
from onnxjit.compiler.frontend.ops import activation as activations
from onnxjit.compiler.frontend.ops.normalization import (
    inverse_rms,
    layer_normalization,
    rms_normalization,
    standardize,
)
from onnxjit.compiler.frontend.ops.quantization import dequantize_linear
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.values.lookup import unsigned
from onnxjit.plan.dims import Dim


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    total = x.widen() + skip.widen().expand(x.shape)
    return total + bias.widen().conform(x.shape[-1:]) if bias else total


@operator("com.microsoft.SkipLayerNormalization", widens=False)
def skip_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """The mean and the inverse deviation are float32 whatever the input is."""
    total, shift = _skipped(x, skip, bias), shift and shift.conform(x.shape[-1:])
    y, *saved = layer_normalization(g, total, scale.conform(x.shape[-1:]), shift, epsilon=epsilon)
    return [y.cast(x.dtype), *saved, total.cast(x.dtype)]


@operator("com.microsoft.SkipSimplifiedLayerNormalization", widens=False)
def skip_simplified_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total, scale = _skipped(x, skip, bias), scale.conform(x.shape[-1:])
    y, inverse = rms_normalization(g, total, scale, epsilon=epsilon)
    return [y.cast(x.dtype), g.full(inverse.shape, 0, F32), inverse, total.cast(x.dtype)]


def _looked_up(
    ids: Tensor,
    segment_ids: Tensor | None,
    position_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Each token's rows of the two or three tables."""
    g, (_, length), width = ids.g, ids.shape, words.shape[1]
    if (segments is None) != (segment_ids is None):
        raise TypeError("it needs both segment_ids and their embedding, or neither")
    rows = [words.take(unsigned(ids, "input_ids"), 0)]
    if position_ids:
        position_ids = position_ids.conform((position_ids.shape[0], length))
        rows.append(positions.take(unsigned(position_ids, "position_ids"), 0))
    else:
        rows.append(positions.take(g.positions(length), 0))
    if segments and segment_ids:
        rows.append(segments.take(unsigned(segment_ids.conform(ids.shape), "segment_ids"), 0))
    return [x.conform((*x.shape[:-1], width)) for x in rows]


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return ids.g.full(ids.shape[:1], 0, I32)
    return mask.conform(ids.shape).map("eq", 1).cast(I32).fold("add", 1)


@operator("com.microsoft.EmbedLayerNormalization", widens=False)
def embed_layer_normalization(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """`mask_index_type` only informs ONNX Runtime's shape inference."""
    first, *rest = _looked_up(ids, segment_ids, position_ids, words, positions, segments)
    total = sum((x.widen().expand(first.shape) for x in rest), first.widen())
    y = layer_normalization(g, total, scale, shift, epsilon=epsilon)[0]
    return [y.cast(words.dtype), _lengths(ids, mask), total.cast(words.dtype)]


@operator("com.microsoft.QEmbedLayerNormalization", widens=False)
def quantized_embed_layer_normalization(
    g: Builder,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """`parameters` has a scale for each of the five quantized inputs, and then a zero point."""
    if len(parameters) != 10:
        raise TypeError("it needs five scales and five zero points")

    def real(x: Tensor, index: int) -> Tensor:
        step, zero = parameters[index], parameters[5 + index]
        if not step or not zero:
            raise TypeError("a quantized input lacks its scale or its zero point")
        return dequantize_linear(g, x, step.scalar(), zero.scalar())

    rows = _looked_up(ids, segment_ids, None, words, positions, segments)
    total = add_up(real(x, index) for index, x in enumerate(rows))
    y = layer_normalization(g, total, real(scale, 3), real(shift, 4), epsilon=epsilon)
    return [y[0], _lengths(ids, mask)]


def split_groups(x: Tensor, size: Dim) -> Tensor:
    """Splits the last axis into groups of `size`."""
    return x.unflatten(-1, x.shape[-1] // size, size)


@operator("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Tensor:
    (size,) = scale.shape
    rows, gate = split_groups(x, size), split_groups(gate.conform(x.shape), size)
    opening = (activations.sigmoid if activation == "sigmoid" else activations.swish)(g, gate)
    return (rows * inverse_rms(rows, [x.rank], epsilon) * scale * opening).reshape(x.shape)


@operator("com.microsoft.GroupNorm")
def group_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    """An `activation` of 1 is SiLU."""
    x = x if channels_last else x.move(1, -1)
    rows = split_groups(x, x.shape[-1] // groups)
    g.assume.require_equal(rows.shape[-2], groups, "whole groups of channels and its groups")
    y = standardize(rows, [*range(1, x.rank - 1), x.rank], epsilon)[0].reshape(x.shape)
    y = y * scale.conform(x.shape[-1:]) + shift.conform(x.shape[-1:])
    y = activations.swish(g, y) if activation else y
    return y if channels_last else y.move(-1, 1)


@operator("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    channels_last: int = 1,
    **attributes: Any,
) -> list[Tensor]:
    if not channels_last:
        x, skip = x.move(1, -1), skip.move(1, -1)
    total = _skipped(x, skip.insert(1).insert(1) if skip.rank == 2 else skip, bias)
    y = group_norm(g, total, scale, shift, **attributes)
    return [y, total] if channels_last else [y.move(-1, 1), total.move(-1, 1)]
