"""A language model's files and plans, which every call of a `Generator` shares."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence

from onnxjit.api.options import SessionOptions
from onnxjit.api.state import SessionState
from onnxjit.errors import InvalidArgument, WrongType
from onnxjit.execution.device_configs import DeviceConfig, Provider
from onnxjit.generation.adapting.changes import for_text
from onnxjit.generation.adapting.last_token import last_token_only
from onnxjit.generation.chunking import Chunking
from onnxjit.generation.context import Context
from onnxjit.generation.folder import Folder
from onnxjit.generation.layout import Decoder, Layout, decoder_of, encoder_decoder
from onnxjit.generation.packing.model import PackedModel, packed_or, refusal_of
from onnxjit.generation.packing.ports import About
from onnxjit.generation.scheduling.caches import Budget, Caches, budget_of
from onnxjit.generation.scheduling.packed import Packed
from onnxjit.generation.scheduling.scheduler import Scheduler
from onnxjit.generation.scheduling.turns import Turns
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.options import count_of
from onnxjit.storage.source import Source

_CPU_CHUNK, _GPU_CHUNK = 64, 256
"""The tokens in a run of a prompt, if the model is not packed. A follow-up reads up to so many
again, so it is the fewest that keep the device busy."""

_CONTEXT_KEYS = "context_length", "max_position_embeddings", "n_positions", "max_seq_len"


class PromptTooLong(InvalidArgument):
    """A prompt that does not fit the model's context, or its caches."""


class LanguageModel:
    """What a `Generator` holds: its files, its plans, and the scheduler of its calls."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: SessionOptions | None,
        providers: Sequence[Provider] | None,
        cache_bytes: int | None = None,
        speculate: bool = True,
        most_sequences: int = 64,
    ) -> None:
        budget = budget_of(None if cache_bytes is None else count_of("cache_bytes", cache_bytes))
        session = SessionState(options, providers, None)
        if session.recorder:
            raise InvalidArgument("Generator writes no profile, so it refuses enable_profiling.")
        self.folder = folder = Folder(model)
        if folder.has_encoder:
            raise encoder_decoder(folder)
        self.stop_tokens, decoder = folder.stop_tokens(), decoder_of(folder)
        session.settings = dataclasses.replace(session.settings, waits_for_a_run=True)
        change, configs = last_token_only(decoder.logits), session.start_providers()
        self._context = folder.number(*_CONTEXT_KEYS)
        first = for_text(folder, path := folder.model(), decoder.tokens)

        def changed(source: Source) -> Source:
            source = source.changed(first)
            if any(config.traits for config in configs):
                return source.changed(change)
            about = About(source, decoder, folder.number("head_size", "head_dim"), self._context)
            return source.changed(packed_or(change, about))

        session.open(path, configs, changed)
        self.variants = session.variants
        self.vocabulary: int | None = None
        self.refusal = refusal_of(self.variants)
        """Why the model is not packed, or nothing if it is."""
        if self.refusal:
            session.settings.inform(f"Requests take turns and do not speculate: {self.refusal}.")
            caches, thresholds = self._turns(decoder, session.configs[0], budget)
        else:
            caches, thresholds = self._packed(decoder, budget, speculate)
        if not thresholds:  # a traced export of LongRoPE has only the short factors
            self._context = folder.short_context() or self._context
        if not caches.longest:
            raise InvalidArgument(f"cache_bytes={budget.limit:,} is too little for one sequence.")
        self.cache_bytes, self.scheduler = budget.limit, Scheduler(caches, most_sequences)
        self.limit = min(self._context or caches.longest, caches.longest)
        """The most tokens of a prompt, by the model's context and by `cache_bytes`."""

    def _packed(self, decoder: Decoder, budget: Budget, speculate: bool) -> tuple[Caches, set[int]]:
        model = PackedModel(self.variants)
        self.vocabulary = model.vocabulary or self.folder.number("vocab_size")
        return Packed(model, model.thresholds, budget, speculate), model.thresholds

    def _turns(
        self, decoder: Decoder, config: DeviceConfig, budget: Budget
    ) -> tuple[Caches, set[int]]:
        layout = Layout(self.folder, decoder, self.variants.summary)
        self.vocabulary, device = layout.vocabulary, config.device if config.traits else None
        new_context = functools.partial(Context, self.variants, layout, device)
        chunking = Chunking(layout, self.variants.source)
        chunk = _GPU_CHUNK if device else _CPU_CHUNK
        return Turns(new_context, chunking, chunk, budget), layout.thresholds

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def room(self, length: int) -> int:
        """The most tokens that can follow a prompt of this length. The last one is never read."""
        if length <= self.limit:
            return self.limit + 1 - length
        if self._context and length > self._context:
            why = f"the model's context holds {self._context}"
        else:
            why = f"cache_bytes={self.cache_bytes:,} has room for {self.limit}"
        # The tokenizer gives up on a text that is far too long.
        count = length if length <= 2 * self.limit + 64 else f"at least {length}"
        raise PromptTooLong(f"The prompt has {count} tokens, but {why}.")

    def checked(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
            raise WrongType(f"{name} must be a list of token ids, not {type(tokens)}.")
        each, size = f"Each token of {name}", self.vocabulary
        ids = [x if type(x) is int and x >= 0 else count_of(each, x) for x in tokens]
        if size and max(ids, default=0) >= size:
            raise InvalidArgument(f"{name} has the token {max(ids)}, but the model has {size}.")
        return ids
