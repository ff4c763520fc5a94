"""`Generator`: a decoder-only language model that streams tokens or text."""

from __future__ import annotations

import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypedDict, Unpack, overload

from onnxjit.api.options import SessionOptions
from onnxjit.api.state import SessionState
from onnxjit.errors import InvalidArgument, WrongType
from onnxjit.execution.device_configs import Provider
from onnxjit.generation.chunking import Chunking
from onnxjit.generation.context import Context
from onnxjit.generation.folder import Folder
from onnxjit.generation.last_token import last_token_only
from onnxjit.generation.layout import Layout, decoder_of, encoder_decoder
from onnxjit.generation.sampling import Sampler, count_of
from onnxjit.generation.text import Tokenizer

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

    def tokens(
        self, prompt: list[int], most: int, sampler: Sampler, stops: frozenset[int]
    ) -> Iterator[int]:
        most = min(most, self.limit + 1 - len(prompt)) if self.limit else most
        if not most:
            return
        context = self.take(prompt)
        try:
            logits = context.start(prompt, min(most - 1, _SPARE_TOKENS))
            for remaining in reversed(range(most)):
                if (token := sampler.pick(logits)) in stops:
                    return
                yield token
                if remaining:
                    logits = context.read(token)
        finally:
            self._idle.append(context)  # without the lock, since the collector may run this

    def checked(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
            raise WrongType(f"{name} must be a list of token ids, not {type(tokens)}.")
        ids, size = [count_of(f"Each token of {name}", x) for x in tokens], self.layout.vocabulary
        if size and max(ids, default=0) >= size:
            raise InvalidArgument(f"{name} has the token {max(ids)}, but the model has {size}.")
        return ids


class _Options(TypedDict, total=False):
    max_new_tokens: int
    temperature: float | None
    top_k: int
    top_p: float
    seed: int | None
    stop_tokens: Iterable[int] | None


class Generator:
    """Generates with a folder as onnxruntime-genai's builder or Optimum writes it.

    `model` is the folder, its ONNX file, or either as an `hf://` address. Any number of threads may
    call `generate` at once.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
    ) -> None:
        self._onnxjit = LanguageModel(model, sess_options, providers)

    @overload
    def generate(self, prompt: str, **options: Unpack[_Options]) -> Iterator[str]: ...

    @overload
    def generate(self, prompt: Iterable[int], **options: Unpack[_Options]) -> Iterator[int]: ...

    def generate(
        self,
        prompt: str | Iterable[int],
        *,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
    ) -> Iterator[int] | Iterator[str]:
        """Yields token ids for a list of ids, and text for a string.

        Without a `temperature` it takes the likeliest token, unless `top_k` or `top_p` asks for
        sampling. It ends before a stop token, or when the model's context is full.
        For `stop_tokens`, None takes the model's own, and `()` none.
        """
        model, most = self._onnxjit, count_of("max_new_tokens", max_new_tokens)
        sampler, stops = Sampler(temperature, top_k, top_p, seed), model.stop_tokens
        if stop_tokens is not None:
            stops = frozenset(model.checked("stop_tokens", stop_tokens))
        is_text = isinstance(prompt, str)
        ids = model.checked("prompt", model.tokenizer.encode(str(prompt)) if is_text else prompt)
        if not ids:
            raise InvalidArgument("The prompt is empty. The model needs one token or more.")
        if model.limit and len(ids) > model.limit:
            raise InvalidArgument(
                f"The prompt has {len(ids)} tokens, but the model's context holds {model.limit}."
            )
        tokens = model.tokens(ids, most, sampler, stops)
        return model.tokenizer.decode(ids, tokens) if is_text else tokens


def model_of(generator: Generator) -> LanguageModel:
    """How the rest of the package reaches what a generator does not show to users."""
    return generator._onnxjit
