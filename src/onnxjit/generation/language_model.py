"""A language model's files and plans, which every call of a `Generator` shares."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxjit.api.options import SessionOptions
from onnxjit.api.state import SessionState
from onnxjit.errors import InvalidArgument, WrongType
from onnxjit.execution.device_configs import Provider
from onnxjit.generation.chunking import Chunking
from onnxjit.generation.context import Context
from onnxjit.generation.folder import Folder
from onnxjit.generation.last_token import last_token_only
from onnxjit.generation.layout import Layout, decoder_of, encoder_decoder
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.sampling import count_of
from onnxjit.generation.writing.writer import Piece, Writer

_SPARE_TOKENS = 256
"""A cache starts with room for at most so many new tokens, and grows when it must."""


class LanguageModel:
    """What a `Generator` holds: its files, its plans, and the contexts of finished calls."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: SessionOptions | None,
        providers: Sequence[Provider] | None,
    ) -> None:
        session = SessionState(options, providers, None)
        if session.recorder:
            raise InvalidArgument("Generator writes no profile, so it refuses enable_profiling.")
        self.folder = folder = Folder(model)
        if folder.has_encoder:
            raise encoder_decoder(folder)
        self.limit = folder.number("context_length", "max_position_embeddings", "n_positions")
        self.stop_tokens, decoder = folder.stop_tokens(), decoder_of(folder)
        session.settings = dataclasses.replace(session.settings, waits_for_a_run=True)
        last_only = functools.partial(last_token_only, logits=decoder.logits)
        session.open(folder.model(), session.start_providers(), last_only)
        self.variants, first = session.variants, session.configs[0]
        self.layout = Layout(folder, decoder, self.variants.summary)
        if not self.layout.thresholds:  # a traced export of LongRoPE has only the short factors
            self.limit = folder.short_context() or self.limit
        self._chunking = Chunking(self.layout, self.variants.source)
        self._device = first.device if first.traits else None
        self._idle: list[Context] = []
        self._lock = threading.Lock()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def take(self, prompt: Sequence[int]) -> Context:
        """The idle context that has read the most of this prompt, or a new one."""
        with self._lock:
            if not self._idle:
                return Context(self.variants, self.layout, self._chunking, self._device)
            self._idle.remove(best := max(self._idle[:], key=lambda x: x.shared_prefix(prompt)))
            return best

    def pieces(self, prompt: list[int], writer: Writer) -> Iterator[Piece]:
        if not writer.remaining:
            return
        context = self.take(prompt)
        try:
            logits = context.start(prompt, min(writer.remaining - 1, _SPARE_TOKENS))
            while True:
                yield (piece := writer.write(logits))
                if piece.finish or piece.token is None:
                    return
                logits = context.read(piece.token)
        finally:
            self._idle.append(context)  # without the lock, since the collector may run this

    def checked(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
            raise WrongType(f"{name} must be a list of token ids, not {type(tokens)}.")
        ids, size = [count_of(f"Each token of {name}", x) for x in tokens], self.layout.vocabulary
        if size and max(ids, default=0) >= size:
            raise InvalidArgument(f"{name} has the token {max(ids)}, but the model has {size}.")
        return ids
