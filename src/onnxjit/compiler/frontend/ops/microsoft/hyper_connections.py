"""Operators on a residual stream of several branches, which lie as `[..., branch, size]`."""

from __future__ import annotations

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.ops.activation import sigmoid
from onnxjit.compiler.frontend.ops.microsoft.normalization import split_groups
from onnxjit.compiler.frontend.ops.normalization import inverse_rms
from onnxjit.compiler.frontend.registry import operator


def _branches(x: Tensor, count: int) -> Tensor:
    """With a `count`, the branches come joined in one axis."""
    return split_groups(x, x.shape[-1] // count) if count else x


def _gates(mix: Tensor, streams: Tensor) -> Tensor:
    """A gate serves a whole branch, or one element of it."""
    if mix.rank < streams.rank:
        mix = split_groups(mix, mix.shape[-1] // streams.shape[-2])
    return mix.expand(streams.shape)


@operator("com.microsoft.BranchwiseRMSNorm")
def branchwise_rms_norm(
    g: Builder, x: Tensor, scale: Tensor | None = None, epsilon: float = 1e-5, num_branches: int = 0
) -> Tensor:
    rows = _branches(x, num_branches)
    y = rows * inverse_rms(rows, [rows.rank - 1], epsilon)
    if scale:
        y *= split_groups(scale.flat(), y.shape[-1]).expand(y.shape)
    return y.reshape(x.shape)


@operator("com.microsoft.HyperConnectionPreMix")
def pre_mix(
    g: Builder, x: Tensor, mix: Tensor, num_branches: int = 0, reduction_scale: float = 1.0
) -> Tensor:
    streams = _branches(x, num_branches)
    return (streams * _gates(mix, streams)).fold("add", streams.rank - 2) * reduction_scale


@operator("com.microsoft.HyperConnectionPostMix")
def post_mix(
    g: Builder,
    x: Tensor,
    update: Tensor,
    mix: Tensor,
    stream_mix: Tensor | None = None,
    num_branches: int = 0,
) -> Tensor:
    streams = _branches(x, num_branches)
    *lead, count, size = streams.shape
    if stream_mix:
        terms = stream_mix.conform((*lead, count, count)).insert(-1) * streams.insert(-2)
        streams = terms.fold("add", len(lead))
    y = streams + _gates(mix, streams) * update.conform((*lead, size)).insert(-2)
    return y.reshape(x.shape)


@operator("com.microsoft.EngramGate")
def engram_gate(
    g: Builder,
    key: Tensor,
    query: Tensor,
    value: Tensor,
    key_scale: Tensor,
    query_scale: Tensor,
    output_scale: Tensor | None = None,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    batch, length, _, size = key.shape

    def normalized(x: Tensor, scale: Tensor) -> Tensor:
        return x * inverse_rms(x, [3], epsilon) * scale.conform(key.shape[2:])

    products = normalized(key, key_scale) * normalized(query.conform(key.shape), query_scale)
    dot = products.reduce("add", [3]) * g.assume.fix(size) ** -0.5
    root = dot.map("abs").map("max", 1e-6).map("sqrt")
    gate = sigmoid(g, g.where(dot.map("eq", 0), 0, g.where(dot < 0, -root, root)))
    y = gate * value.conform((batch, length, size)).insert(2)
    return [y, normalized(y, output_scale)] if output_scale else [y]
