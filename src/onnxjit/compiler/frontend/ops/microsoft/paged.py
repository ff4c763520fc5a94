"""The attention that `Generator` puts into a model whose sequences it packs into one row."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.decoders import state
from onnxjit.compiler.frontend.ops.microsoft.grouped_query import heads_of, rotated
from onnxjit.compiler.frontend.ops.microsoft.kv_cache import CacheFormat
from onnxjit.compiler.frontend.ops.normalization import rms_normalization
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.graph.paged import PagedAttention
from onnxjit.plan.paging import PAGE, cache_lines


@operator("onnxjit.PagedAttention")
def paged_attention(
    g: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache: Tensor,
    tiles: Tensor,
    pages: Tensor,
    positions: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    after: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    value_size: int,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    slopes: Sequence[float] = (),
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> Tensor:
    """Operands and attributes are GroupQueryAttention's, in a batch of one row. A layer that comes
    `after` the result of the one that has written its cache has no keys or values. `slopes` are
    those of ALiBi."""
    if not (whole := state.stored(cache)) or not g.is_on_cpu:
        raise TypeError("only Generator can give it a cache, and only on the CPU")
    q, k, v = heads_of(q, k, v, num_heads, kv_num_heads, value_size)
    (_, _, tokens, size), group = q.shape, num_heads // kv_num_heads
    g.assume.require_equal(group * kv_num_heads, num_heads, "whole groups and the heads")
    if q_gain and k_gain:
        q, _ = rms_normalization(g, q, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, _ = rms_normalization(g, k, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = positions.flat().conform((tokens,)).insert(0)
        q, k = rotated((q, k), positions, cosines, sines, rotary_interleaved)

    # A quantized cache holds its codes. The queries and the result take their scales.
    k_format = CacheFormat.of(k_quant_type, kv_cache_bit_width, k_scale, k, whole)
    v_format = CacheFormat.of(v_quant_type, kv_cache_bit_width, v_scale, v, whole)

    def scaled(x: Tensor, format: CacheFormat) -> Tensor:
        if not format.scale:
            return x
        return (x.unflatten(1, kv_num_heads, group) * format.scale.insert(2)).reshape(x.shape)

    def by_token(x: Tensor) -> Tensor:
        return x.conform((1, x.shape[1], tokens, x.shape[3])).drop([0]).move(0, 1)

    pairs = (k_format, k), (v_format, v)
    new = [after] if after else [by_token(f.codes(x).cast(whole.dtype, True)) for f, x in pairs]
    depth, lowest = g.assume.fix(size), 0 if smooth_softmax == 1 else -math.inf
    sinks = head_sink.conform((num_heads,)) if head_sink else g.full([num_heads], lowest, q.dtype)
    whole = whole.conform((whole.shape[0], kv_num_heads, cache_lines(depth, value_size), PAGE))
    if slopes:
        sinks = g.concat([sinks, g.constant(slopes, q.dtype).conform((num_heads,))], 0)
    op = PagedAttention(scale or depth**-0.5, value_size, max(local_window_size, 0), softcap)
    tables = whole, tiles.conform((tiles.shape[0], 4)), pages, sinks
    y = g.emit(op, by_token(scaled(q, k_format)), *tables, *new)
    y = scaled(y.move(1, 0).insert(0), v_format)
    return y.move(1, 2).reshape((1, tokens, num_heads * value_size))
