"""Standard operators that ONNX Runtime has joined. They are taken apart, and fuse again by rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.ops import activation
from onnxjit.compiler.frontend.ops.linear import gemm, matmul
from onnxjit.compiler.frontend.ops.windows import conv, max_pool
from onnxjit.compiler.frontend.registry import OPERATORS, Refused, operator
from onnxjit.compiler.frontend.signals import Unsupported

_ACTIVATIONS = """Clip Elu HardSigmoid HardSwish Identity LeakyRelu ParametricSoftplus Relu
ScaledTanh Selu Sigmoid Softplus Softsign Tanh ThresholdedRelu"""


@operator("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def bias_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(g, x + bias.conform(x.shape[-1:]) if bias else x)


@operator("com.microsoft.FastGelu")
def fast_gelu(g: Builder, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(g, x + bias.conform(x.shape[-1:]) if bias else x, "tanh")


@operator("com.microsoft.QuickGelu")
def quick_gelu(g: Builder, x: Tensor, alpha: float = 1.702) -> Tensor:
    return activation.swish(g, x, alpha)


@operator("com.microsoft.ScaledSiLU")
def scaled_silu(g: Builder, x: Tensor, scale: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    return activation.swish(g, x * (scale.scalar() if scale else alpha))


@operator("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(g, matmul(g, x, w), bias)


@operator("com.microsoft.BiasAdd")
def bias_add(g: Builder, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias.conform(x.shape[-1:]) + skip.conform(x.shape)


@operator("com.microsoft.GatedAdd")
def gated_add(
    g: Builder, x: Tensor, y: Tensor, gate: Tensor, gate_weight: Refused[Tensor | None] = None
) -> Tensor:
    return x + y.conform(x.shape) * gate.conform((*x.shape[:-1], 1))


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(g: Builder, x: Tensor, bias: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    left, right = ((x + bias).slice(x.rank - 1, start, half) for start in (0, half))
    return left * activation.gelu(g, right)


@operator("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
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


def _activated(x: Tensor, name: str, *parameters: float, **named: float) -> Tensor:
    if name not in _ACTIVATIONS.split():
        raise Unsupported(f"its activation {name!r} has no lowering")
    y = OPERATORS[name].function(x.g, x, *parameters, **named)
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
    return _activated(y + z.conform(y.shape) if z else y, activation, *activation_params)


@operator("com.microsoft.NhwcFusedConv")
def nhwc_fused_conv(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    return fused_conv(g, x.move(-1, 1), w, bias, z and z.move(-1, 1), **attributes).move(1, -1)


@operator("com.microsoft.NhwcConv")
def nhwc_conv(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    """Unlike NhwcFusedConv's, its weights have their channels last as well."""
    return conv(g, x.move(-1, 1), w.move(-1, 1), bias, **attributes).move(1, -1)


@operator("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(g: Builder, x: Tensor, **attributes: Any) -> Tensor:
    return max_pool(g, x.move(-1, 1), **attributes)[0].move(1, -1)


@operator("com.microsoft.FusedGemm")
def fused_gemm(g: Builder, *inputs: Any, activation: str = "Identity", **attributes: Any) -> Tensor:
    """Each attribute of the activation has `activation_` before its name."""
    own = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(gemm(g, *inputs, **attributes), activation, **parameters)
