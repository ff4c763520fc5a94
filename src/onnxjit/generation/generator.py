"""`Generator`: a decoder-only language model that streams tokens or text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TypedDict, Unpack, overload

from onnxjit.api.options import SessionOptions
from onnxjit.errors import InvalidArgument
from onnxjit.execution.device_configs import Provider
from onnxjit.generation.language_model import LanguageModel
from onnxjit.generation.text.tokenizer import TextStream
from onnxjit.generation.writing.sampling import Sampler, count_of
from onnxjit.generation.writing.writer import Writer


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
        *,
        cache_bytes: int | None = None,
        speculate: bool = True,
    ) -> None:
        self._onnxjit = LanguageModel(model, sess_options, providers, cache_bytes, speculate)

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
        room = model.room(len(ids))
        text = TextStream(model.tokenizer, ids) if is_text else None
        pieces = model.scheduler.submit(ids, Writer(sampler, stops, most, room, text))
        if is_text:
            return (piece.text for piece in pieces if piece.text)
        return (piece.token for piece in pieces if piece.token is not None)


def model_of(generator: Generator) -> LanguageModel:
    """How the rest of the package reaches what a generator does not show to users."""
    return generator._onnxjit
