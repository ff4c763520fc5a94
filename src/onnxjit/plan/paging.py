"""The layout of a paged KV cache and of its tables, which a plan and its caller agree on.

A layer's cache is `[page, head, line, PAGE]`. A head's part of a page starts with its keys as
`[size, PAGE]`, so that vectors lie along the positions. Its values follow as `[PAGE, padded size]`.

The tokens of a step lie in one row. A *tile* is up to `TILE` neighbours of one sequence, and has a
row of four numbers in a table: its first token's place in the step, its number of tokens, that
token's position in its sequence, and the sequence. The table of pages has a row for each sequence.

A state of a fixed size lies in a *slot* of a pool. The table of *parts* has three numbers for each
sequence: its first token's place in the step, its number of tokens, and the slot with the state
before them. The *saves* give each token the slot for the state after it, or 0 for none.
"""

from __future__ import annotations

PAGE = 64
"""The positions of a page."""

TILE = 24


def cache_lines(key_size: int, value_size: int) -> int:
    """Values are padded to whole vectors."""
    return key_size + -(-value_size // 16) * 16


STRIP = 32
"""The columns of a recurrence's state that lie together, since they are updated together."""


def recurrent_shape(heads: int, key_size: int, value_size: int) -> tuple[int, ...]:
    """How a slot holds a recurrence's state."""
    return heads, -(-value_size // STRIP), key_size, STRIP
