"""Standard operators that ONNX Runtime has joined. They are taken apart, and fuse again by rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxjit.compiler.dtypes import F32, I32
from onnxjit.compiler.frontend.builder import Builder, Tensor, normal_axis
from onnxjit.compiler.frontend.ops import activation
from onnxjit.compiler.frontend.ops.linear import gemm, matmul
from onnxjit.compiler.frontend.ops.normalization import layer_normalization
from onnxjit.compiler.frontend.ops.windows import conv
from onnxjit.compiler.frontend.registry import OPERATORS, operator
from onnxjit.compiler.frontend.signals import Unsupported


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(g, x + bias if bias else x)


@operator("com.microsoft.FastGelu")
def fast_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(g, x + bias if bias else x, "tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(g: Builder, x: Tensor, alpha: float = 1.702) -> Tensor:
    return activation.swish(g, x, alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    left, right = ((x + bias).slice(x.rank - 1, start, half) for start in (0, half))
    return left * activation.gelu(g, right)


@operator("SimplifiedLayerNormalization", widens=False)
def simplified_layer_normalization(
    g: Builder, x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    x = x.widen()
    inverse = 1 / ((x * x).mean(range(normal_axis(axis, x.rank), x.rank)) + epsilon).map("sqrt")
    return (x * inverse * scale.cast(x.dtype).expand(x.shape)).cast(scale.dtype), inverse.cast(F32)


def _skipped(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    x = x + skip.expand(x.shape)
    return x + bias.expand(x.shape) if bias else x


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    x = _skipped(x, skip, bias)
    return [*layer_normalization(g, x, scale, shift, epsilon=epsilon), x]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    g: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    x = _skipped(x, skip, bias)
    y, inverse = simplified_layer_normalization(g, x, scale, epsilon=epsilon)
    return [y, g.full(inverse.shape, 0, F32), inverse, x]


@operator("com.microsoft.EmbedLayerNormalization")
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
    x = words.take(ids, 0) + positions.take(position_ids or g.positions(ids.shape[1]), 0)
    x = x + segments.take(segment_ids, 0) if segments and segment_ids else x
    lengths = (
        mask.map("eq", 1).cast(I32).reduce("add", [1]).drop([1])
        if mask
        else g.full(ids.shape[:1], 0, I32)
    )
    return [layer_normalization(g, x, scale, shift, epsilon=epsilon)[0], lengths, x]


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    g: Builder,
    a: Tensor,
    b: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, matrix: int, batch: int) -> Tensor:
        x = x.move(0, -2) if batch else x
        return x.move(-1, -2) if matrix and x.rank > 1 else x

    return matmul(g, arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


def _activated(x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name not in OPERATORS:
        raise Unsupported(f"its activation {name!r} has no lowering")
    y = OPERATORS[name].function(x.g, x, *parameters)
    assert isinstance(y, Tensor)
    return y


@operator("com.microsoft.FusedConv")
def fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Tensor:
    y = conv(g, x, w, bias, **attributes)
    return _activated(y + z.conform(y.shape) if z else y, activation, activation_params)


@operator("com.microsoft.FusedGemm")
def fused_gemm(g: Builder, *inputs: Any, activation: str = "Identity", **attributes: Any) -> Tensor:
    names = [
        name
        for name in ("activation_alpha", "activation_beta", "activation_gamma")
        if name in attributes
    ]
    parameters = list(map(attributes.pop, names))
    return _activated(gemm(g, *inputs, **attributes), activation, parameters)
