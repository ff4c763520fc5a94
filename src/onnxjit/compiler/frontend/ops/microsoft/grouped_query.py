"""The attention operators of decoders, in which neighbouring heads share their keys and values."""

from __future__ import annotations

import math
from typing import Literal, cast

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.decoders import state
from onnxjit.compiler.frontend.ops.creation import extents
from onnxjit.compiler.frontend.ops.heads import attend, split_heads
from onnxjit.compiler.frontend.ops.microsoft.kv_cache import CacheFormat, SlidingWindow, append
from onnxjit.compiler.frontend.ops.normalization import rms_normalization
from onnxjit.compiler.frontend.ops.rotary import rotate
from onnxjit.compiler.frontend.registry import operator, refuse
from onnxjit.compiler.frontend.signals import Mismatch
from onnxjit.compiler.frontend.values.lookup import require, unsigned
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_CONTRADICTION = "the length of a row contradicts its tokens or the total length"


def heads_of(
    q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, shared: int, value_size: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    if (k is None) != (v is None):
        raise TypeError("it needs both key and value, or neither")
    if k is None or v is None:
        size = q.shape[2] // (heads + 2 * shared)
        q, k, v = q.split(-1, [size * count for count in (heads, shared, shared)])
    q = split_heads(q, heads)
    shape = (q.shape[0], k.shape[1] and q.shape[2], shared * q.shape[3])
    v = v.conform((*shape[:2], shared * value_size) if value_size else shape)
    return q, split_heads(k.conform(shape), shared), split_heads(v, shared)


def _per_row(values: Tensor, batch: Dim) -> Tensor:
    """Reshapes one integer for each row of the batch to `[batch, 1, 1, 1]`."""
    return values.flat().conform((batch,)).cast(I64).along(0, 4)


def _total(total_length: Tensor) -> Dim:
    (total,) = extents(total_length.g, total_length.g.sizes(total_length.scalar()))
    if total == 0:
        raise Mismatch("its total_sequence_length must be positive")
    return total


def _span(end: Tensor, length: Dim, total: Dim, counts: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row, the position of its first new token, and its length after the step.

    Rows are padded on the right. Without `counts` of their tokens, only a first prompt may be.
    """
    g, inside = end.g, (end > 0) & (end <= total)
    if counts:
        inside = inside & (counts >= 0) & (counts <= end.map("min", length))
    else:
        inside = inside & (end >= g.tensor(total - length, I64).map("min", 1) * length)
    end = require(end, inside, _CONTRADICTION)
    start = (end - (counts or length)).map("max", 0)
    return g.where(inside, start, dims.LARGEST), end  # so that a bad row writes into no cache


def _read_span(end: Tensor, length: Dim, total: Dim) -> tuple[Dim, Dim]:
    """The span of a single row, as sizes. The step then reads only filled positions."""
    assume, (size,) = end.g.assume, end.g.sizes(end)
    inside = assume.non_negative(size - 1) and assume.non_negative(total - size)
    if inside and assume.non_negative(size - length):
        return size - length, size
    if inside and assume.equal(total, length):
        return 0, size
    raise Mismatch(_CONTRADICTION)


def _capacity(g: Builder, had: Dim, added: Dim, total: Dim, grows: bool = True) -> Dim:
    """The capacity of the new cache, which either grows by the new tokens or already has room.
    `grows` tells which is likely."""
    if added != 0 and g.assume.equal(total, had + added, grows):
        return had + added
    if not g.assume.non_negative(had - total) or not g.assume.non_negative(total - added):
        total_, past, new = map(g.assume.show, (total, had, added))
        raise Mismatch(f"a total length of {total_} does not fit a past of {past} and {new} new")
    return had


def rotated(
    heads: tuple[Tensor, Tensor],
    positions: Tensor,
    cosines: Tensor | None,
    sines: Tensor | None,
    interleaved: int,
) -> list[Tensor]:
    if not cosines or not sines:
        raise TypeError("do_rotary needs both caches")
    positions = unsigned(positions, "position_ids")
    c, s = (x.conform(cosines.shape).take(positions, 0) for x in (cosines, sines))
    return [x if x.shape[2] == 0 else rotate(x, c, s, interleaved) for x in heads]


def _given_positions(position_ids: Tensor, batch: Dim, length: Dim, total: Dim | None) -> Tensor:
    """A first prompt, whose length is the `total`, counts on from the very first element."""
    g = position_ids.g
    ids = position_ids.conform((batch, position_ids.shape[-1]))
    if not g.assume.non_negative(ids.shape[1] - length):
        raise Mismatch("its position_ids are fewer than its tokens")
    steps = g.positions(length, 1, 2)
    flat = g.positions(batch, 0, 2) * length + steps
    first = g.tensor(1 if total is None else total - length, I64).map("eq", 0)
    picked = ids.flat().take(g.where(first, 0, flat), 0)
    return picked + g.where(first, steps, 0)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    g: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    token_counts: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> list[Tensor]:
    """Keys of length 0 mean that the past, which another layer has written, holds them all."""
    if (past_key is None) != (past_value is None) or (q_gain is None) != (k_gain is None):
        raise TypeError("its past and its norms' weights each come for both or for neither")
    if not causal and (local_window_size != -1 or token_counts):
        raise TypeError("local_window_size and query_seqlens need causal=1")
    q, k, v = heads_of(q, k, v, num_heads, kv_num_heads)
    (batch, _, length, _), total = q.shape, _total(total_length)
    counts = token_counts and _per_row(token_counts, batch)
    in_place = all(past and state.stored(past) for past in (past_key, past_value))
    in_place &= not (counts or k.shape[2] == 0)
    if in_place and sliding_window_cache and past_key and local_window_size > 0:
        # A cache with room for every position has dropped none, and so lies like any other.
        in_place = g.assume.non_negative(past_key.shape[2] - total)
        sliding_window_cache = not in_place
    first, seen = cast(Dim, 0), total  # the range of positions that the step may attend to
    span = None
    if in_place and not qk_output and g.assume.equal(batch, 1, likely=False):
        span = _read_span(_per_row(last_positions, 1) + 1, length, total)
        start, end = (g.tensor(x, I64).along(0, 4) for x in span)
        seen = span[0] + length
        first = dims.maximum(span[0] - local_window_size, 0) if local_window_size > 0 else 0
    else:
        start, end = _span(_per_row(last_positions, batch) + 1, length, total, counts)
    places = start + g.positions(length, 2, 4)
    if q_gain and k_gain:
        q, _ = rms_normalization(g, q, q_gain, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, _ = rms_normalization(g, k, k_gain, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = (places.map("min", end - 1) if counts else places).reshape((batch, length))
        if position_ids:
            positions = _given_positions(position_ids, batch, length, None if counts else total)
        q, k = rotated((q, k), positions, cosines, sines, rotary_interleaved)

    k_format = CacheFormat.of(k_quant_type, kv_cache_bit_width, k_scale, k, past_key)
    v_format = CacheFormat.of(v_quant_type, kv_cache_bit_width, v_scale, v, past_value)
    k, v, had = k_format.encode(k), v_format.encode(v), past_key.shape[2] if past_key else 0
    shape = (batch, kv_num_heads, had, k.shape[3])
    caches = [
        (past.conform(shape) if past else g.full(shape, 0, new.dtype), new)
        for past, new in ((past_key, k), (past_value, v))
    ]
    bias = bias and bias.conform((*bias.shape[:2], length, total))
    if sliding_window_cache:
        refuse(qk_output=qk_output)
        if local_window_size < 1 or not g.assume.non_negative(had - local_window_size):
            raise Mismatch("its sliding_window_cache cannot hold its local_window_size")
        window = SlidingWindow(had, local_window_size)
        added = (*shape[:2], length, shape[3])
        k, v = (g.concat([past, new.conform(added)], 2) for past, new in caches)
        present = [window.present(x, start, end) for x in (k, v)]
        keys = window.positions(start, length)
        k, v = (g.where(keys >= 0, x, 0) for x in (k, v))
        keys = keys.move(2, 3)
        if bias:
            bias = bias.expand((batch, *bias.shape[1:]))
            wide = (*bias.shape[:3], had + length)
            bias = bias.gather([0, 1, 2, None], wide, keys.clamp(0, total - 1))
    else:
        capacity = dims.maximum(had, total)
        if not counts:
            capacity = _capacity(g, had, k.shape[2], total, grows=not in_place)
        else:
            start = require(start, start <= had, "its past is shorter than seqlens_k says")
            own = g.positions(length, 2, 4) < counts
            caches = [(past, g.where(own, new, 0)) for past, new in caches]
        if in_place and past_key and past_value and capacity == had:
            at = span[0] if span else start
            present = [state.overwrite(*x, at) for x in ((past_key, k), (past_value, v))]
        else:
            present = [append(*x, end if k.shape[2] == 0 else start, capacity) for x in caches]
        count = g.assume.extent(seen - first)
        k, v = (x.slice(2, first, count).widen() for x in present)
        keys, bias = g.positions(count, 3, 4) + first, bias and bias.slice(3, first, count)
        if in_place and (qk_output or not g.assume.equal(batch, 1)):
            v = g.where(keys.move(3, 2) < end, v, 0)  # a shorter row's spare room may hold NaN

    newest = places.map("min", end - 1) if causal else end - 1
    visible = keys <= newest
    if local_window_size >= 0:
        visible = visible & (keys > (newest - local_window_size).map("max", -1))
    sink = head_sink and head_sink.conform((num_heads,)).along(1, 4)
    if not sink and (smooth_softmax == 1 or local_window_size == 0):  # an empty window gives zeros
        sink = g.constant(0, q.dtype)
    k, v = k_format.decode(k), v_format.decode(v)
    y = attend(q, k, v, scale, [bias], visible, softcap, sink)
    extra = {0: [], 1: [g.where(visible, y.scores, 0)], 2: [y.probabilities]}
    present = [k_format.narrowed(present[0]), v_format.narrowed(present[1])]
    return [y.output, *present, *extra[qk_output]]


def _block_mask(row_starts: Tensor, columns: Tensor) -> Tensor:
    """Which blocks each layout has, as `[layout, row, column]`, from compressed sparse rows."""
    g, layouts, blocks = row_starts.g, row_starts.shape[0], row_starts.shape[1] - 1
    columns = columns.conform((layouts, columns.shape[-1])).cast(I64)
    entries = g.positions(columns.shape[1], 1, 3)
    ends = row_starts.slice(1, 1, blocks).cast(I64).insert(1)
    rows = (entries >= ends).cast(I64).fold("add", 2)  # padding gets a spare row
    marks = g.full(columns.shape, 1, I64)
    table = g.full((layouts, blocks + 1, blocks), 0, I64)
    table = table.scatter([0, None, None], marks, rows, g.where(rows < blocks, columns, 0))
    return table.slice(1, 0, blocks) > 0


@operator("com.microsoft.SparseAttention")
def sparse_attention(
    g: Builder,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    row_starts: Tensor,
    columns: Tensor,
    total_length: Tensor,
    lengths: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Tensor]:
    """Causal attention within the blocks of a mask. Heads take the mask's layouts in turn."""
    q, k, v = heads_of(q, k, v, num_heads, kv_num_heads)
    (batch, _, length, size), total = q.shape, _total(total_length)
    start, end = _span(_per_row(lengths, batch), length, total, None)
    places, keys = start + g.positions(length, 2, 4), g.positions(total, 3, 4)
    if do_rotary:
        q, k = rotated((q, k), places.reshape((batch, length)), cosines, sines, rotary_interleaved)
    shape = (batch, kv_num_heads, past_key.shape[2], size)
    capacity, caches = _capacity(g, shape[2], length, total), ((past_key, k), (past_value, v))
    present = [append(past.conform(shape), new, start, capacity) for past, new in caches]
    layout = g.positions(num_heads, 1, 4).map("rem", row_starts.shape[0])
    blocks = layout, places / sparse_block_size, keys / sparse_block_size
    mask = _block_mask(row_starts, columns)
    inside = mask.gather([None] * 3, (batch, num_heads, length, total), *blocks)
    penalty = g.where(inside, g.constant(0, q.dtype), -math.inf)
    k, v = (x.slice(2, 0, total) for x in present)
    return [attend(q, k, v, scale, [penalty], keys <= places.map("min", end - 1)).output, *present]
