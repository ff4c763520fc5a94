"""The layers of decoders that carry a state of fixed size in place of a KV cache."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypeAlias

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, add_up
from onnxjit.compiler.frontend.control.repeat import repeat
from onnxjit.compiler.frontend.ops import activation as activations
from onnxjit.compiler.frontend.ops.heads import merge_heads, split_heads
from onnxjit.compiler.frontend.registry import Refused, operator
from onnxjit.compiler.frontend.values.lookup import require
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

Activation: TypeAlias = Literal["none", "silu", "swish"]
Rule: TypeAlias = Literal["linear", "gated", "delta", "gated_delta"]
"""How a state is updated. A gated rule has a decay, and a delta rule corrects what it holds."""


def activated(x: Tensor, bias: Tensor | None, name: str) -> Tensor:
    """A causal convolution's bias and activation, with the channels last."""
    x = x + bias.conform(x.shape[-1:]) if bias else x
    return x if name == "none" else activations.swish(x.g, x)


def taps_of(weights: Tensor, channels: Dim, dilation: int) -> tuple[Tensor, int]:
    """The weights as `[tap, channel]`, and how far back the first one reaches."""
    count = weights.g.assume.fix(weights.shape[-1])
    if count < 1 or dilation < 1:
        raise TypeError("its kernel and its dilation must be positive")
    return weights.conform((channels, 1, count)).drop([1]).move(1, 0), (count - 1) * dilation


@operator("com.microsoft.CausalConvWithState")
def causal_conv_with_state(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    activation: Activation = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: Refused[int] = 0,
    input_channels: Refused[int] = 0,
    ndim: Refused[int] = 1,
    state_channels_last: Refused[int] = -1,
    state_length: Refused[int] = 0,
    state_update_capacity: Refused[int] = 0,
    state_window: Refused[int] = 0,
) -> list[Tensor]:
    x, state = (x, state) if channels_last else (x.transpose(0, 2, 1), state and state.move(1, -1))
    batch, length, *channels = x.shape
    taps, reach = taps_of(weights, dims.product(channels), dilation)
    shape = (batch, reach, *channels)
    joined = g.concat([state.conform(shape) if state else g.full(shape, 0, x.dtype), x], 1)
    rows = joined.reshape((batch, reach + length, dims.product(channels)))
    y = add_up(
        rows.slice(1, i, length) * taps.at(0, i // dilation) for i in range(0, reach + 1, dilation)
    )
    y = activated(y, bias, activation).reshape(x.shape)
    last = joined.slice(1, length, reach)
    return [y, last] if channels_last else [y.move(1, 2), last.move(1, 2)]


def _ragged(offsets: Tensor, total: Dim) -> tuple[Tensor, Tensor, Tensor]:
    """Where each packed sequence starts and ends, and which sequence each token belongs to."""
    g, batch = offsets.g, offsets.shape[0] - 1
    starts, ends = (offsets.cast(I64).slice(0, i, batch) for i in (0, 1))
    whole = starts.at(0, 0).map("eq", 0) & ends.at(0, batch - 1).map("eq", total)
    ends = require(ends, whole & (starts <= ends), "its offsets do not rise from 0 to its tokens")
    return starts, ends, (g.positions(total, 0, 2) >= ends).cast(I64).fold("add", 1)


@operator("com.microsoft.VarlenCausalConvWithState")
def packed_causal_conv_with_state(
    g: Builder,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    state: Tensor,
    capture_count: Refused[Tensor | None] = None,
    kernel_delta: Refused[Tensor | None] = None,
    previous_mask: Refused[Tensor | None] = None,
    activation: Activation = "none",
    delta_offset: Refused[int] = 0,
    dilation: int = 1,
    group_size: Refused[int] = 1,
    state_update_capacity: Refused[int] = 0,
) -> list[Tensor]:
    (total, channels), batch = x.shape, offsets.shape[0] - 1
    starts, ends, owners = _ragged(offsets, total)
    taps, reach = taps_of(weights, channels, dilation)
    earlier = state.conform((batch, channels, reach)).move(1, 2).reshape((batch * reach, channels))
    joined = g.concat([x, earlier], 0)

    def read(places: Tensor, sequence: Tensor) -> Tensor:
        """The places before a sequence's start lie in its state."""
        local = places - starts.take(sequence, 0)
        return joined.take(g.where(local < 0, (sequence + 1) * reach + local + total, places), 0)

    tokens = g.positions(total) - reach
    y = add_up(
        read(tokens + i, owners) * taps.at(0, i // dilation) for i in range(0, reach + 1, dilation)
    )
    last = read(ends.insert(1) - reach + g.positions(reach, 1, 2), g.positions(batch, 0, 2))
    return [activated(y, bias, activation), last.move(1, 2)]


Gates: TypeAlias = tuple[Tensor | None, Tensor | None]
"""The decay and the beta."""


def _repeated(x: Tensor, heads: Dim) -> Tensor:
    """Gives each head of `[batch, head, position, size]` as often as it takes to make `heads`."""
    batch, own, *rest = x.shape
    x.g.assume.require_equal(heads // own * own, heads, "whole groups and the heads")
    return x.insert(2).expand((batch, own, heads // own, *rest)).reshape((batch, heads, *rest))


def factors_of(gates: Gates, rule: Rule) -> list[Tensor]:
    """The gates that a rule uses. The decay comes as a logarithm, and becomes a factor."""
    (decay, beta), decays, corrects = gates, "gated" in rule, "delta" in rule
    if (decays and not decay) or (corrects and not beta):
        raise TypeError(f"its update_rule {rule!r} lacks its decay or its beta")
    return ([decay.map("exp")] if decay and decays else []) + ([beta] if beta and corrects else [])


def _recur(
    qkv: Iterable[Tensor], state: Tensor | None, gates: Gates, rule: Rule, scale: float
) -> list[Tensor]:
    """The output and the last state, which lies as `[batch, head, key size, value size]`. The rest
    lie as `[batch, head, position, size]`, and the decay is a logarithm."""
    (q, k, v), used = qkv, factors_of(gates, rule)
    g, (batch, heads, length, width), size = q.g, v.shape, q.shape[3]
    decays, corrects = "gated" in rule, "delta" in rule
    readers, shape = dims.maximum(q.shape[1], heads), (batch, heads, size, width)
    g.assume.require_equal(readers // heads * heads, readers, "whole groups and the heads")
    queries = _repeated(q.conform((batch, q.shape[1], length, size)), readers)
    queries = queries.reshape((batch, heads, readers // heads, length, size, 1)).move(3, 0)
    keys = _repeated(k.conform((batch, k.shape[1], length, size)), heads)
    factors = [x.expand((batch, heads, length, x.shape[3])) for x in used]
    sliced = [queries, v.move(2, 0).insert(3), *(x.move(2, 0).insert(4) for x in (keys, *factors))]

    def step(states: list[Tensor], items: list[Tensor]) -> list[Tensor]:
        query, value, key, *gates = items
        now = states[0] * gates[0] if decays else states[0]
        value = (value - (now * key).reduce("add", [2])) * gates[-1] if corrects else value
        now = now + key * value
        # Each query has a reduction of its own, which the state's kernel can then take on.
        each = range(g.assume.fix(readers // heads))
        return [now, g.concat([(now * query.at(2, i)).reduce("add", [2]) for i in each], 2)]

    last, y = repeat(g, [state.conform(shape) if state else g.full(shape, 0, F32)], sliced, step)
    y = y.reshape((length, batch, readers, width)).move(0, 2)
    return [y * (scale or g.assume.fix(size) ** -0.5), last]


def in_heads(
    qkv: Iterable[Tensor], gates: Gates, query_heads: int, heads: int
) -> tuple[list[Tensor], Gates]:
    """LinearAttention's operands in float32, as `[batch, head, position, size]`."""
    (q, k, v), (decay, beta) = qkv, gates
    queries = split_heads(q.widen(), query_heads)
    keys = split_heads(k.widen(), k.shape[2] // queries.shape[3])
    decay = decay and split_heads(decay.widen(), heads)
    beta = beta and split_heads(beta.widen(), beta.shape[2])
    return [queries, keys, split_heads(v.widen(), heads)], (decay, beta)


@operator("com.microsoft.LinearAttention", widens=False)
def linear_attention(
    g: Builder,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Refused[int] = 0,
    update_rule: Rule = "gated_delta",
) -> list[Tensor]:
    """`chunk_size` only tunes ONNX Runtime's kernels."""
    qkv, gates = in_heads((q, k, v), (decay, beta), q_num_heads, kv_num_heads)
    y, last = _recur(qkv, state and state.widen(), gates, update_rule, scale)
    return [merge_heads(y).cast(q.dtype), last.cast((state or q).dtype)]


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    g: Builder, a: Tensor, bias: Tensor, scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    decay = activations.softplus(g, a + bias.conform(a.shape[-1:])) * scale.conform(a.shape[-1:])
    return [decay, activations.sigmoid(g, b.conform(a.shape))] if b else [decay]


def _log_decay(
    x: Tensor, kind: str, a_log: Tensor | None, bias: Tensor | None, floor: float
) -> Tensor:
    """`x` ends in an axis for the heads, and one for the keys' elements that may have size 1."""
    if kind == "none":
        return x
    if kind not in ("softplus", "qwen", "sigmoid", "kda") or not a_log or not bias:
        raise TypeError(f"its gate_activation {kind!r} is unknown, or lacks a_log or dt_bias")
    g, heads = x.g, x.shape[-2]
    rate = a_log.conform((heads,)).map("exp").insert(1)
    x = x + bias.reshape((heads, dims.product(bias.shape) // heads))
    if kind in ("softplus", "qwen"):
        return -rate * activations.softplus(g, x)
    return activations.sigmoid(g, rate * x) * floor


@operator("com.microsoft.GatedDeltaNet", widens=False)
def gated_delta_net(
    g: Builder,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    offsets: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    capture_count: Refused[Tensor | None] = None,
    state_update_active: Refused[Tensor | None] = None,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: Refused[int] = 0,
    update_rule: Rule = "gated_delta",
) -> list[Tensor]:
    """LinearAttention on tokens that may be packed, with its gates' activations, and with a state
    whose last two axes are swapped. `chunk_size` only tunes ONNX Runtime's kernels."""
    dtype = q.dtype
    if k is None or v is None:
        if k or v or not state:
            raise TypeError("it needs both key and value, or else an initial_state")
        _, heads, width, size = state.shape
        shared = (q.shape[-1] - heads * width) // (2 * size)
        shapes = [(shared, size), (shared, size), (heads, width)]
        parts = q.split(-1, [count * each for count, each in shapes])
        q, k, v = (x.reshape((*x.shape[:-1], *s)) for x, s in zip(parts, shapes, strict=True))
    q, k, v, lead = q.widen(), k.widen(), v.widen(), q.shape[:-2]
    if qk_l2_norm:
        q, k = (x / ((x * x).reduce("add", [x.rank - 1]) + 1e-12).map("sqrt") for x in (q, k))
    if decay:
        decay = decay.widen() if decay.rank == v.rank else decay.widen().insert(-1)
        decay = _log_decay(decay, gate_activation, a_log, dt_bias, gate_lower_bound)
    if beta:
        beta = beta.widen().insert(-1)
        beta = activations.sigmoid(g, beta) if beta_activation == "sigmoid" else beta
    total = dims.product(lead)
    if offsets:
        starts, ends, owners = _ragged(offsets, total)
        places = starts.insert(1) + g.positions(total, 1, 2)
    elif len(lead) == 1 and not state:
        raise TypeError("it needs cu_seqlens or an initial_state, to tell its batch")

    def batched(x: Tensor) -> Tensor:
        """Packed sequences are padded with zeros, which leave a state as it is."""
        x = x.conform((*lead, *x.shape[-2:]))
        if offsets:
            own = places < ends.insert(1)
            x = g.where(own.along(0, 4), x.take(g.where(own, places, 0), 0), 0)
        elif len(lead) == 1 and state:
            x = x.unflatten(0, state.shape[0], total // state.shape[0])
        return x.move(1, 2)

    gates = decay and batched(decay), beta and batched(beta)
    y, last = _recur(map(batched, (q, k, v)), state and state.move(2, 3), gates, update_rule, scale)
    y = y.move(1, 2)
    if offsets:
        steps = g.positions(total) - starts.take(owners, 0)
        at = owners.along(0, 3), steps.along(0, 3)
        y = y.gather([None, None, 1, 2], (total, *y.shape[2:]), *at)
    return [y.reshape((*lead, *y.shape[-2:])).cast(dtype), last.move(2, 3)]
