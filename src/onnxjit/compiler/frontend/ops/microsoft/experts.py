"""Mixtures of experts. Tokens are sorted by expert, so only the chosen experts' work is done."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxjit.compiler.dtypes import F32, I32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, same_type
from onnxjit.compiler.frontend.control.repeat import repeat
from onnxjit.compiler.frontend.ops import activation
from onnxjit.compiler.frontend.ops.linear import matmul
from onnxjit.compiler.frontend.ops.microsoft.block_quantized import for_gemm, reshaped, unpack
from onnxjit.compiler.frontend.ops.reduction import softmax
from onnxjit.compiler.frontend.ops.selection import order_of, top_k
from onnxjit.compiler.frontend.registry import Attributes, Refused, operator, refuse
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.graph.primitives import BlockScales, IndexedMatMul, Scan
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

Layer: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""A function of rows and their experts. One scalar names the expert of all rows."""

_ACTIVATIONS: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "identity": lambda g, x: x,
    "relu": activation.relu,
    "gelu": lambda g, x: activation.gelu(g, x, "tanh"),
    "silu": activation.swish,
}
_GATED = "swiglu", "geglu"


@dataclass(frozen=True)
class _Projection:
    """The `Layer` that multiplies by an expert's weights, and adds its bias."""

    matrices: Tensor | None
    """All weights as `[experts, depth, width]`, if an indexed matmul can take them."""
    matrix: Callable[[Tensor], Tensor]
    """Gives one expert's."""
    bias: Tensor | None

    def __call__(self, rows: Tensor, expert: Tensor) -> Tensor:
        if expert.rank and self.matrices:
            same_type(rows, self.matrices)
            y = rows.g.emit(IndexedMatMul(), rows, self.matrices, expert)
        else:
            y = matmul(rows.g, rows, self.matrix(expert))
        if not self.bias:
            return y
        return y + self.bias.take(expert, 0).conform((*expert.shape, y.shape[1]))


_Projections: TypeAlias = tuple[_Projection, _Projection, _Projection | None]


@dataclass(frozen=True, kw_only=True)
class Mixture(Attributes):
    """The attributes that both operators have.

    ONNX Runtime's CPU routes the same way with `use_sparse_mixer` as without.
    """

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: Refused[int] = 0
    use_sparse_mixer: int = 0

    @property
    def fused(self) -> int:
        """How many projections the first weights hold."""
        return 2 if self.activation_type in _GATED and self.swiglu_fusion else 1

    def activate(self, x: Tensor, linear: Tensor | None) -> Tensor:
        """`linear` is the third projection, if there is one."""
        g, limit = x.g, self.swiglu_limit
        refuse(
            use_sparse_mixer=self.use_sparse_mixer and linear,
            activation_type=self.activation_type not in (*_GATED, *_ACTIVATIONS),
        )
        if self.activation_type not in _GATED:
            x = _ACTIVATIONS[self.activation_type](g, x)
            return x * linear if linear else x
        if self.swiglu_fusion not in (0, 1, 2) or bool(self.swiglu_fusion) == bool(linear):
            raise TypeError(
                "its swiglu needs either a swiglu_fusion of 1 or 2, or a third projection"
            )
        if linear is None:
            half = x.shape[1] // 2
            second, step = (1, 2) if self.swiglu_fusion == 1 else (half, 1)
            x, linear = x.slice(1, 0, half, step), x.slice(1, second, half, step)
        if self.activation_type == "geglu":
            is_plain = (self.activation_alpha, self.activation_beta, limit) == (1, 0, math.inf)
            refuse(activation_type=not is_plain)
            return _ACTIVATIONS["gelu"](g, x) * linear
        gate = activation.swish(g, x.map("min", limit), self.activation_alpha)
        return gate * (linear.clamp(-limit, limit) + self.activation_beta)

    def normalized(self, shares: Tensor) -> Tensor:
        if not self.normalize_routing_weights:
            return shares
        total = shares.reduce("add", [1])
        return shares.g.where(total.map("eq", 0), 0, shares / total)

    def run(
        self, x: Tensor, chosen: Tensor, shares: Tensor, experts: Dim, projections: _Projections
    ) -> Tensor:
        """`chosen` has each token's experts, and `shares` what each of them counts."""
        up, down, gate = projections
        g, tokens = x.g, reshaped(x, (chosen.shape[0], x.shape[-1]), "an input")
        if chosen.shape[0] == 0:
            return x

        def layer(rows: Tensor, expert: Tensor) -> Tensor:
            linear = gate(rows, expert) if gate else None
            return down(self.activate(up(rows, expert), linear), expert)

        if g.is_on_cpu and all(one.matrices for one in projections if one):
            y = _in_groups(tokens, chosen, layer)
        else:
            y = _in_blocks(tokens, chosen, experts, layer)
        return (y * shares.insert(2)).reduce("add", [1]).reshape(x.shape)


def _in_groups(tokens: Tensor, chosen: Tensor, layer: Layer) -> Tensor:
    """The result for each choice of each token, from one indexed matmul for each projection."""
    picks, (count,) = chosen.flat(), chosen.flat().shape
    order = order_of(picks, count)
    y = layer(tokens.take(order / chosen.shape[1], 0), picks.take(order, 0))
    return y.take(order_of(order, count).reshape(chosen.shape), 0)


def _in_blocks(tokens: Tensor, chosen: Tensor, experts: Dim, layer: Layer) -> Tensor:
    """The same from a loop of plain matmuls, which every device has."""
    blocks = _Blocks.of(chosen, experts)
    sliced = [tokens.take(blocks.tokens, 0), blocks.experts]
    (y,) = repeat(tokens.g, [], sliced, lambda _, items: [layer(items[0], items[1].scalar())])
    places = blocks.block.insert(2), blocks.row.insert(2)
    return y.gather([None, None, 2], (*chosen.shape, tokens.shape[1]), *places)


@dataclass(frozen=True)
class _Blocks:
    """Tokens in blocks of equal size, each block for one expert.

    A block has as many rows as the mean expert has tokens. So there are at most twice as many
    blocks as experts, and a single token gets one block of one row for each of its experts.
    """

    tokens: Tensor
    """For each row of each block, its token. A spare row has token 0."""
    experts: Tensor
    block: Tensor
    """For each choice of each token, its block."""
    row: Tensor

    @staticmethod
    def of(chosen: Tensor, experts: Dim) -> _Blocks:
        g, (tokens, k) = chosen.g, chosen.shape
        size, count = dims.ceil_div(tokens * k, experts), dims.minimum(tokens * k, 2 * experts)
        picks = chosen.insert(2).map("eq", g.positions(experts, 2, 3)).cast(I64)
        arrived = g.emit(Scan(0), picks.fold("add", 1))
        needed = (arrived.at(0, tokens - 1) + (size - 1)) / size
        ends = g.emit(Scan(0), needed)
        place = arrived.gather([0, None], chosen.shape, chosen) - 1
        block, row = (ends - needed).take(chosen, 0) + place / size, place.map("rem", size)
        owners = (g.positions(count, 0, 2) >= ends).cast(I64).reduce("add", [1])
        numbers = g.positions(tokens, 0, 2).expand(chosen.shape)
        table = g.full((count, size), 0, I64).scatter([None, None], numbers, block, row)
        return _Blocks(table, owners.map("min", experts - 1), block, row)


def _of_known_width(x: Tensor) -> Tensor:
    """Converters spell the weights' shapes in several ways, so their sizes follow from this."""
    return x.conform((*x.shape[:-1], x.g.assume.fix(x.shape[-1])))


@operator("com.microsoft.MoE")
def mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    bias1: Tensor | None,
    w2: Tensor,
    bias2: Tensor | None = None,
    w3: Tensor | None = None,
    bias3: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    x, logits = _of_known_width(x), _of_known_width(logits)
    mixture, (_, experts), hidden = Mixture.of(attributes), logits.shape, x.shape[-1]
    inner = dims.product(w2.shape[1:]) // hidden

    def dense(w: Tensor, bias: Tensor | None, width: Dim, depth: Dim) -> _Projection:
        columns = reshaped(w, (experts, width, depth), "weights").move(1, 2)
        return _Projection(columns, lambda expert: columns.take(expert, 0), bias)

    shares, chosen = top_k(g, softmax(g, logits, 1), mixture.k)
    up, down = dense(w1, bias1, inner * mixture.fused, hidden), dense(w2, bias2, hidden, inner)
    gate = dense(w3, bias3, inner, hidden) if w3 else None
    return mixture.run(x, chosen, mixture.normalized(shares), experts, (up, down, gate))


def _quantized_weights(
    rows: Tensor,
    takes_int8: bool,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    width: Dim,
    depth: Dim,
) -> tuple[Tensor | None, Callable[[Tensor], Tensor]]:
    """The weights, as a `_Projection` has them. Scales of rank 3 have blocks of the depth."""
    g, experts, fields = packed.g, packed.shape[0], 8 // bits
    blocks = scales.shape[2] if scales.rank == 3 else 1
    shape = (experts, width, blocks, depth // blocks // fields, 1)
    g.assume.require_equal(blocks * shape[3] * fields, depth, "whole blocks and the depth")
    packed = reshaped(packed, shape, "weights")
    if zeros and scales.rank == 3:
        zeros = reshaped(zeros, (experts, width, dims.ceil_div(blocks, fields)), "zero points")
        zeros = unpack(zeros, bits).slice(2, 0, blocks)
    elif zeros:
        zeros = reshaped(zeros, (experts, dims.ceil_div(width, fields)), "zero points")
        zeros = unpack(zeros, bits).slice(1, 0, width)
    factors = reshaped(scales, (experts, width, blocks), "scales")
    offsets = zeros and zeros.reshape(factors.shape)

    def matrix(expert: Tensor) -> Tensor:
        def own(y: Tensor) -> Tensor:
            return y.along(0, 5).move(1, -1).take(expert, 0)

        shifts = g.constant(range(0, 8, bits), I32).along(2, 4)
        codes = own(packed).cast(I32).map("shr", shifts) & (1 << bits) - 1
        codes = codes - (own(offsets) if offsets else 1 << bits - 1)
        return (codes.cast(F32) * own(factors)).reshape((depth, width))

    if 0 in shape or any(y and g.known.sources(y.node) for y in (packed, factors, offsets)):
        return None, matrix
    block, given = dims.static(depth // blocks), g.array(offsets) if offsets else None
    how = BlockScales(bits, block, g.array(factors), given, takes_int8)
    columns = g.array(packed).reshape(*how.scales.shape[:2], -1)
    return for_gemm(rows, columns, how, dims.static(depth)), matrix


@operator("com.microsoft.QMoE")
def quantized_mixture_of_experts(
    g: Builder,
    x: Tensor,
    logits: Tensor,
    w1: Tensor,
    scales1: Tensor | None,
    bias1: Tensor | None,
    w2: Tensor,
    scales2: Tensor | None = None,
    bias2: Tensor | None = None,
    w3: Tensor | None = None,
    scales3: Tensor | None = None,
    bias3: Tensor | None = None,
    zeros1: Tensor | None = None,
    zeros2: Tensor | None = None,
    zeros3: Tensor | None = None,
    router_weights: Tensor | None = None,
    *float_scales: Tensor | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Tensor:
    """As on ONNX Runtime's CPU, the softmax runs over the chosen experts alone.

    An `accuracy_level` of 4 lets the rows be rounded to int8, as in MatMulNBits. So do blocks of
    8-bit weights, for which ONNX Runtime rounds them at every level.
    """
    own = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bits = [count or expert_weight_bits for count in own]
    refuse(
        quant_type=quant_type != "int" or float_scales,
        weights_prepacked=weights_prepacked == 1,
        expert_weight_bits=not set(bits) <= {2, 4, 8},
    )
    x, logits = _of_known_width(x), _of_known_width(logits)
    mixture, (_, experts), hidden = Mixture.of(attributes), logits.shape, x.shape[-1]
    inner = dims.product(w2.shape[1:]) * (8 // bits[1]) // hidden
    g.assume.require_equal(w1.shape[0], experts, "the experts of its weights and of its router")

    def quantized(
        w: Tensor, scales: Tensor | None, zeros: Tensor | None, bias: Tensor | None, *sizes: Any
    ) -> _Projection:
        if not scales:
            raise TypeError("its weights need scales")
        is_blocked = block_size > 0 and scales.rank == 3
        if is_blocked and not g.assume.equal(scales.shape[2] * block_size, sizes[2]):
            raise Mismatch(f"its scales do not fit blocks of {block_size}")
        takes_int8 = accuracy_level == 4 or (is_blocked and sizes[0] == 8)
        return _Projection(*_quantized_weights(x, takes_int8, w, scales, zeros, *sizes), bias)

    best, chosen = top_k(g, logits, mixture.k)
    shares = softmax(g, best, 1)
    if router_weights:
        given = router_weights.conform(logits.shape).gather([0, None], chosen.shape, chosen)
        shares = mixture.normalized(given)
    up = quantized(w1, scales1, zeros1, bias1, bits[0], inner * mixture.fused, hidden)
    down = quantized(w2, scales2, zeros2, bias2, bits[1], hidden, inner)
    gate = quantized(w3, scales3, zeros3, bias3, bits[2], inner, hidden) if w3 else None
    return mixture.run(x, chosen, shares, experts, (up, down, gate))


def _among_best(x: Tensor, count: int) -> Tensor:
    """Whether each element is one of the `count` greatest of its last axis."""
    g, chosen = x.g, top_k(x.g, x, count)[1].insert(-1)
    found = chosen.map("eq", g.positions(x.shape[-1], x.rank, x.rank + 1))
    return found.fold("max", x.rank - 1)


@operator("com.microsoft.MoEGroupRouter", widens=False)
def group_router(
    g: Builder,
    logits: Tensor,
    bias: Tensor,
    projection: Tensor | None = None,
    *,
    top_k: int,
    group_topk: int = 2,
    n_group: int = 1,
    router_sentinel: float = -10000.0,
    topk_group: int = 1,
) -> list[Tensor]:
    """Picks the best groups of experts by their best members, and then the best experts in those.
    Its later outputs are all scores, with and without the bias."""
    x = matmul(g, logits.widen(), projection.widen().move(0, 1)) if projection else logits.widen()
    tokens, experts = dims.product(x.shape[:-1]), g.assume.fix(x.shape[-1])
    scores = activation.sigmoid(g, x.reshape((tokens, experts)))
    biased, size = scores + bias.conform((experts,)), experts // n_group
    groups = reshaped(biased, (tokens, n_group, size), "logits")
    merit = g.where(_among_best(groups, min(group_topk, size)), groups, 0).reduce("add", [2])
    allowed = _among_best(merit.drop([2]), topk_group).insert(2)
    chosen = _among_best(g.where(allowed, groups, -math.inf).reshape(scores.shape), top_k)
    routed = g.where(chosen, scores.map("max", 1e-20).map("log"), router_sentinel)
    return [routed.cast(logits.dtype), biased, scores]
