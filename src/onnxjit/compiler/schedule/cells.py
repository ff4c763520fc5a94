"""Lets values that outlive a segment take the same cell in turn, as temporaries do a slot."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.problems import Buffer, Cell
from onnxjit.compiler.schedule.segments import SegmentDraft
from onnxjit.plan import dims
from onnxjit.plan.records import HOST


def shared_cells(segments: Sequence[SegmentDraft]) -> dict[Buffer | Cell, Buffer | Cell]:
    """For each value of the host that can have an earlier one's cell, the first value there."""
    spans = _outermost_spans(segments)
    lives: dict[Buffer | Cell, tuple[int, int]] = {}
    sizes: dict[Buffer | Cell, int] = {}
    apart: set[Buffer | Cell] = set()
    for segment, (first, last) in zip(segments, spans, strict=True):
        apart.update(cell for jump in segment.jumps for pair in jump.swaps for cell in pair)
        homes = [use.home for draft in segment.drafts for use in draft.present]
        for buffer, device in (*homes, *((x, HOST) for x in segment.wanted)):
            if buffer.temporary or buffer.cell:
                owner = buffer.cell or buffer
                lives[owner] = lives.get(owner, (first,))[0], last
                sizes[owner] = dims.hint(buffer.size) * buffer.dtype.itemsize
                apart.update([owner] * (device != HOST))
    firsts: dict[Buffer | Cell, Buffer | Cell] = {}
    ends: dict[Buffer | Cell, int] = {}
    for owner, (first, last) in lives.items():
        if owner not in apart and first < last:
            # A cell never shrinks, so values of like size should meet.
            free = (x for x, end in ends.items() if end < first and sizes[x] == sizes[owner])
            firsts[owner] = next(free, owner)
            ends[firsts[owner]] = last
    return firsts


def _outermost_spans(segments: Sequence[SegmentDraft]) -> list[tuple[int, int]]:
    """For each segment, the first and last of the outermost branch or loop around it, or itself."""
    numbers = {segment: number for number, segment in enumerate(segments)}
    spans: list[tuple[int, int]] = []
    for number, segment in enumerate(segments):
        own = number, numbers[segment.end] - 1 if segment.end else number
        spans.append(spans[-1] if spans and number <= spans[-1][1] else own)
    return spans
