"""The convolution and the recurrence that `Generator` puts into a model that it packs."""

from __future__ import annotations

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.decoders import state
from onnxjit.compiler.frontend.ops.heads import merge_heads
from onnxjit.compiler.frontend.ops.microsoft import linear_attention as plain
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.graph.slotted import CausalConv, Recurrence
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.paging import recurrent_shape


def _tables(pool: Tensor, slot: Shape, parts: Tensor, saves: Tensor, tokens: Dim) -> list[Tensor]:
    if not (whole := state.stored(pool)) or not pool.g.is_on_cpu:
        raise TypeError("only Generator can give it its slots, and only on the CPU")
    whole = whole.conform((whole.shape[0], *slot))
    return [whole, parts.conform((parts.shape[0], 3)), saves.flat().conform((tokens,))]


@operator("onnxjit.CausalConvWithState")
def slotted_causal_conv(
    g: Builder,
    pool: Tensor,
    parts: Tensor,
    saves: Tensor,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    activation: plain.Activation = "none",
    channels_last: int = 0,
    dilation: int = 1,
) -> Tensor:
    """After the tables come the operands of its namesake, in a batch of one row."""
    x = x if channels_last else x.transpose(0, 2, 1)
    tokens, channels = x.shape[1], g.assume.fix(dims.product(x.shape[2:]))
    taps, reach = plain.taps_of(weights, channels, dilation)
    tables = _tables(pool, (reach, channels), parts, saves, tokens)
    rows = x.conform((1, *x.shape[1:])).reshape((tokens, channels))
    y = g.emit(CausalConv(dilation), rows, *tables, taps) if reach else rows * taps
    y = plain.activated(y, bias, activation).reshape(x.shape)
    return y if channels_last else y.move(1, 2)


@operator("onnxjit.LinearAttention")
def slotted_linear_attention(
    g: Builder,
    pool: Tensor,
    parts: Tensor,
    saves: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: plain.Rule = "gated_delta",
) -> Tensor:
    """After the tables come the operands of its namesake, in a batch of one row."""
    (q, k, v), gates = plain.in_heads((q, k, v), (decay, beta), q_num_heads, kv_num_heads)
    tokens, size, width = v.shape[2], g.assume.fix(q.shape[3]), g.assume.fix(v.shape[3])
    factors = plain.factors_of(gates, update_rule)
    for x in (q, k, *factors):
        heads = sorted((g.assume.fix(x.shape[1]), kv_num_heads))
        if heads[1] % heads[0] or (x is not q and heads[1] > kv_num_heads):
            raise TypeError("its heads do not form whole groups")
    if decay and "gated" in update_rule and g.assume.fix(factors[0].shape[3]) not in (1, size):
        raise TypeError("its decay is neither one for each head nor one for each row of the state")

    def by_token(x: Tensor) -> Tensor:
        heads, last = map(g.assume.fix, (x.shape[1], x.shape[3]))
        return x.conform((1, heads, tokens, last)).drop([0]).move(0, 1)

    tables = _tables(pool, recurrent_shape(kv_num_heads, size, width), parts, saves, tokens)
    op = Recurrence("gated" in update_rule, "delta" in update_rule)
    y = g.emit(op, by_token(v), *tables, *map(by_token, (q, k, *factors)))
    return merge_heads(y.move(1, 0).insert(0)) * (scale or size**-0.5)
