"""The names by which a packed model and the code that runs it know its inputs and its notes."""

from __future__ import annotations

from typing import NamedTuple

from onnxjit.generation.layout import Decoder
from onnxjit.storage.source import Source


class About(NamedTuple):
    """What packing knows of a model besides its graph."""

    source: Source
    decoder: Decoder
    head_size: int | None
    """The configuration's, for caches that leave it open."""
    limit: int | None
    """The length of the context."""


PREFIX = "packed: "

TOKENS, POSITIONS = f"{PREFIX}tokens", f"{PREFIX}positions"
"""The tokens, and each one's position in its sequence, as `[1, tokens]`."""

TILES, PAGES, PARTS, SAVES = (PREFIX + x for x in ("tiles", "pages", "parts", "saves"))
"""The tables of `plan/paging.py`."""

SCORED = f"{PREFIX}scored"
"""The tokens that get logits, as `[count, 1]`."""

FLOOR = f"{PREFIX}floor"
"""A vector that is as long as the shortest text that the model computes in the same way."""

CACHE, SLOTS = f"{PREFIX}cache of ", f"{PREFIX}slots of "
"""How the names of the states start whose first axis counts pages, and slots."""

LOGITS = f"{PREFIX}logits"

THRESHOLDS, REFUSAL = f"{PREFIX}thresholds", f"{PREFIX}refusal"
"""The keys in the model's metadata of the lengths past which it computes in another way, and of the
reason why it was not packed."""
