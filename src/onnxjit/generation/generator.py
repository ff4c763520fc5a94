"""`Generator`: a decoder-only language model that streams tokens or text."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack, overload

from onnxjit.api.options import SessionOptions
from onnxjit.execution.device_configs import Provider
from onnxjit.generation.answer import Answer
from onnxjit.generation.language_model import LanguageModel
from onnxjit.generation.requests import Requests
from onnxjit.generation.writing.options import OptionNames, Options
from onnxjit.generation.writing.writer import Request


class Generator:
    """Generates with a folder as onnxruntime-genai's builder or Optimum writes it.

    `model` is the folder, its ONNX file, or either as an `hf://` address. Any number of threads may
    call `generate` and `chat` at once.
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
        self._requests = Requests(self._onnxjit)

    @overload
    def generate(self, prompt: str, **options: Unpack[OptionNames]) -> Answer[str]: ...

    @overload
    def generate(self, prompt: Iterable[int], **options: Unpack[OptionNames]) -> Answer[int]: ...

    def generate(
        self, prompt: str | Iterable[int], **options: Unpack[OptionNames]
    ) -> Answer[int] | Answer[str]:
        """Continues a prompt. It yields token ids for a list of ids, and text for a string.

        The options, with their defaults:

        - How it ends: `max_new_tokens=256`, `stop=None` (strings), `stop_tokens=None` (None takes
          the model's own, and `()` none).
        - Sampling: `temperature=None`, `top_k=0`, `top_p=1`, `min_p=0`, `seed=None`. Without any of
          the first four, it takes the likeliest token.
        - Penalties: `repetition_penalty=1`, `presence_penalty=0`, `frequency_penalty=0`,
          `logit_bias=None`.
        - What the text must fit: `schema=None` (JSON), `grammar=None` (Lark) or `regex=None`.
        - `logprobs=None`: records log-probabilities, with those of so many likeliest tokens.
        - `scope=None`: only calls with equal scopes share the prefixes that are kept.
        """
        request = self._requests.completion(prompt, Options(**options))
        return self._answer(request, is_text=isinstance(prompt, str))

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
        **options: Unpack[OptionNames],
    ) -> Answer[str]:
        """Yields the text of the assistant's next message, with the options of `generate`.

        Messages, tools and `tool_choice` have OpenAI's forms. The model's reasoning and its calls
        of tools are not yielded, and are attributes of the answer.
        """
        request = self._requests.chat(
            messages,
            Options(**options),
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=template_variables,
        )
        return self._answer(request, is_text=True)

    def _answer(self, request: Request, is_text: bool) -> Answer[Any]:
        writer = request.writer()
        stream = self._onnxjit.scheduler.submit(request.prompt, writer, request.options.scope)
        return Answer(stream, len(request.prompt), is_text, is_empty=not writer.remaining)


def model_of(generator: Generator) -> LanguageModel:
    """How the rest of the package reaches what a generator does not show to users."""
    return generator._onnxjit
