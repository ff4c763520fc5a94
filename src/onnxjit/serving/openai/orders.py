"""Turns a request into the sequences that the scheduler is to write, one for each choice."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnxjit.errors import InvalidArgument
from onnxjit.generation.language_model import LanguageModel
from onnxjit.generation.requests import PromptTooLong, Requests
from onnxjit.generation.text.chat_template import template_sources
from onnxjit.generation.text.messages import checked_tools
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.writer import Piece, Request, Writer
from onnxjit.serving.openai.choices import ChatChoice, Choice, TextChoice
from onnxjit.serving.openai.echo import Scorer, echo_of
from onnxjit.serving.openai.errors import TOO_LONG, Refusal
from onnxjit.serving.openai.requests import MOST_CHOICES, AllowedTools, Chat, Completion, Generation


class Order(NamedTuple):
    choice: Choice
    prompt: list[int]
    writer: Writer
    known: tuple[Piece, ...] = ()
    """The pieces that take no step of the model."""
    scorer: Scorer | None = None


class Orders:
    """Its work grows with a request's text and schema, so it is not for the event loop."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._requests = model, Requests(model)
        self._templates = "".join(template_sources(model.folder).values())

    def warm_up(self) -> None:
        """Reads the tokenizer and the template, and compiles the plans of a prompt and a token."""
        options = Options(max_new_tokens=2, stop_tokens=())
        request = self._requests.completion([0, 0][: self._model.limit], options, text=True)
        list(self._model.scheduler.submit(request.prompt, request.writer(), scope=object()))
        with contextlib.suppress(InvalidArgument):  # each chat will be told, and completions work
            self._requests.chat([{"role": "user", "content": "Hello"}], options)

    def of(self, asked: Generation) -> list[Order]:
        try:
            if isinstance(asked, Chat):
                return list(self._chat(asked))
            assert isinstance(asked, Completion)
            return list(self._completions(asked))
        except PromptTooLong as error:
            param = "messages" if isinstance(asked, Chat) else "prompt"
            raise Refusal(str(error), param, TOO_LONG) from None
        except RecursionError:
            raise Refusal("The request is nested too deeply.", None) from None

    def _options(self, asked: Generation, most: int | None, logprobs: int | None) -> Options:
        same = "temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
        return Options(
            max_new_tokens=most,
            top_k=max(asked.top_k, 0) if asked.top_p else 1,
            top_p=asked.top_p or 1,
            logit_bias={int(token): x for token, x in asked.logit_bias.items()},
            seed=None if asked.seed is None else asked.seed % (1 << 64),
            stop=[x for x in asked.stop if x],
            stop_tokens=() if asked.ignore_eos else None,
            logprobs=logprobs,
            schema=asked.response_format.wanted_schema() if asked.response_format else None,
            **{name: getattr(asked, name) for name in same},
        )

    def _chat(self, asked: Chat) -> Iterator[Order]:
        if asked.top_logprobs and not asked.logprobs:
            raise Refusal("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        if (count := len(asked.messages)) > self._model.limit:  # a template is slow for so many
            raise PromptTooLong(
                f"There are {count} messages, but the context holds {self._model.limit} tokens."
            )
        most = asked.max_completion_tokens or asked.max_tokens
        tools, choice = asked.tools, asked.tool_choice
        if isinstance(choice, AllowedTools):
            tools, choice = _allowed(tools, choice), choice.mode
        request = self._requests.chat(
            asked.messages,
            self._options(asked, most, asked.top_logprobs if asked.logprobs else None),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=asked.parallel_tool_calls,
            template_variables=self._variables(asked),
        )
        for index, writer in enumerate(self._writers(request, asked)):
            yield Order(ChatChoice(index, asked.logprobs), request.prompt, writer)

    def _variables(self, asked: Chat) -> dict[str, Any]:
        """A template reads the effort, or only whether to reason, or neither."""
        effort, given = asked.reasoning_effort, asked.chat_template_kwargs
        if effort is None:
            return given
        if "reasoning_effort" in self._templates:
            return {"reasoning_effort": effort} | given
        if effort == "none" or "enable_thinking" in self._templates:
            return {"enable_thinking": effort != "none"} | given
        cause = "'reasoning_effort' is not supported, since this model's template does not read it."
        raise Refusal(cause, "reasoning_effort", "unsupported_parameter")

    def _writers(self, request: Request, asked: Generation) -> list[Writer]:
        further = self._model.checked("stop_token_ids", asked.stop_token_ids)
        request = dataclasses.replace(request, stop_tokens=request.stop_tokens.union(further))
        return list(map(request.writer, range(asked.n)))

    def _completions(self, asked: Completion) -> Iterator[Order]:
        if asked.best_of not in (None, asked.n):
            cause = "'best_of' is supported only where it equals 'n'."
            raise Refusal(cause, "best_of", "unsupported_parameter")
        if len(asked.prompt) * asked.n > MOST_CHOICES:
            raise Refusal(f"A request may have at most {MOST_CHOICES} choices in all.", "prompt")
        options, top = self._options(asked, asked.max_tokens, asked.logprobs), asked.logprobs
        tokenizer = self._model.tokenizer
        for number, given in enumerate(asked.prompt):
            ids = (request := self._requests.completion(given, options, text=True)).prompt
            text = given if isinstance(given, str) else tokenizer.text(ids)
            known = (echo_of(text, ids[0], tokenizer),) if asked.echo else ()
            for index, writer in enumerate(self._writers(request, asked), number * asked.n):
                choice = TextChoice(index, top is not None, text, len(ids) * asked.echo)
                scorer = Scorer(ids, writer, top, tokenizer) if known and top is not None else None
                end = () if (scorer or writer).remaining else (Piece(None, finish="length"),)
                yield Order(choice, ids, writer, known + end, scorer)


def _allowed(tools: list[dict[str, Any]], choice: AllowedTools) -> list[dict[str, Any]]:
    """The model is shown only the tools that it may call."""
    every = {tool.name: tool.described() for tool in checked_tools(tools)}
    names = [tool.name for tool in checked_tools(choice.tools)]
    for name in set(names) - every.keys():
        raise Refusal(f"'tool_choice' allows {name!r}, which is none of the tools.", "tool_choice")
    return [tool for name, tool in every.items() if name in names]
