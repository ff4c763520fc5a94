"""Activation functions."""

from __future__ import annotations

import math

from onnxjit.compiler.frontend.builder import Builder, Operand, Tensor
from onnxjit.compiler.frontend.registry import operator


@operator("Relu")
def relu(g: Builder, x: Tensor) -> Tensor:
    return x.map("max", 0)


@operator("LeakyRelu", "PRelu")
def leaky_relu(g: Builder, x: Tensor, alpha: Operand = 0.01) -> Tensor:
    return g.where(x < 0, x * alpha, x)


@operator("ThresholdedRelu")
def thresholded_relu(g: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return g.where(x > alpha, x, 0)


@operator("Sigmoid")
def sigmoid(g: Builder, x: Tensor) -> Tensor:
    return 1 / ((-x).map("exp") + 1)


@operator("HardSigmoid")
def hard_sigmoid(g: Builder, x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@operator("HardSwish")
def hard_swish(g: Builder, x: Tensor) -> Tensor:
    return x * hard_sigmoid(g, x, 1 / 6, 0.5)


@operator("Swish")
def swish(g: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(g, x * alpha)


@operator("Elu")
def elu(g: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return g.where(x < 0, x.map("expm1") * alpha, x)


@operator("Selu")
def selu(
    g: Builder, x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(g, x, alpha) * gamma


@operator("Celu")
def celu(g: Builder, x: Tensor, alpha: float = 1.0) -> Tensor:
    return x.map("max", 0) + ((x / alpha).map("expm1") * alpha).map("min", 0)


@operator("Softplus")
def softplus(g: Builder, x: Tensor) -> Tensor:
    # log(1 + exp(x)) in a form that cannot overflow.
    return x.map("max", 0) + (-x.map("abs")).map("exp").map("log1p")


@operator("Softsign")
def softsign(g: Builder, x: Tensor) -> Tensor:
    return x / (x.map("abs") + 1)


@operator("Mish")
def mish(g: Builder, x: Tensor) -> Tensor:
    return x * softplus(g, x).map("tanh")


@operator("Gelu")
def gelu(g: Builder, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        gate = (x * (x * x * (0.044715 * scale) + scale)).map("tanh")
    else:
        gate = (x * math.sqrt(0.5)).map("erf")
    return x * (gate * 0.5 + 0.5)
