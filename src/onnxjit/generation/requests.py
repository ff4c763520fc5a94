"""Turns a prompt or a conversation, with its options, into a request for the scheduler."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxjit.errors import Fail, InvalidArgument
from onnxjit.generation.language_model import LanguageModel
from onnxjit.generation.language_model import PromptTooLong as PromptTooLong
from onnxjit.generation.text import calls
from onnxjit.generation.text.chat_template import template_sources
from onnxjit.generation.text.conversation import Conversation, ends_with_assistant
from onnxjit.generation.text.messages import (
    Tool,
    as_json,
    checked_messages,
    checked_tools,
    chosen_tools,
)
from onnxjit.generation.text.replies import ReplyFormat
from onnxjit.generation.text.tokenizer import EXTRA
from onnxjit.generation.writing.grammar import Grammar
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.writer import Request

if TYPE_CHECKING:
    from onnxjit.generation.writing.constraint import Vocabulary

_OWN_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class Requests:
    """All that is wrong with a request is raised here, before the model runs."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._conversations: dict[str, Conversation] = {}

    @property
    def has_template(self) -> bool:
        return bool(self._sources)

    def require_template(self) -> None:
        if not self._sources:
            folder = self._model.folder
            raise InvalidArgument(f"{folder} has no chat template. Give a prompt to continue.")

    def completion(
        self, prompt: str | Iterable[int], options: Options, text: bool = False
    ) -> Request:
        """The pieces have text if the prompt is text, if the options need it, or with `text`."""
        model = self._model
        if isinstance(prompt, str):
            prompt, text = model.tokenizer.encode(prompt, most=model.limit), True
        request = self._request(prompt, options, model.stop_tokens)
        if text or options.stop or options.constrains:
            request = dataclasses.replace(request, tokenizer=model.tokenizer)
        return self._constrained(request, ReplyFormat()) if options.constrains else request

    def chat(
        self,
        messages: Iterable[Mapping[str, Any]],
        options: Options,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Request:
        model, history, offered = self._model, checked_messages(messages), checked_tools(tools)
        forced, variables = chosen_tools(offered, tool_choice), _variables(template_variables)
        offered = [] if tool_choice == "none" else offered
        conversation = self._conversation("tool_use" if offered else "default")
        prompt, reply = conversation.prompt(history, offered, variables, model.limit)
        request = self._request(prompt, options, model.stop_tokens | conversation.end_tokens)

        # A model that has not learned to call tools does not know when to stop calling them.
        may_repeat = not forced or (tool_choice == "required" and conversation.knows_tools)
        is_single = not (may_repeat and parallel_tool_calls)
        is_constrained = bool(forced) or options.constrains
        if is_constrained or any(tool.is_strict for tool in offered):
            may_reason = not is_constrained or variables.get("enable_thinking") is True
            reply = _enforceable(reply, forced or offered, may_reason)
            request = self._constrained(request, reply, forced or offered, is_single, bool(forced))
        by_name = {tool.name: tool for tool in offered}
        reader = functools.partial(reply.reader, by_name, is_single)
        return dataclasses.replace(
            request,
            tokenizer=model.tokenizer,
            reader=reader if reply != ReplyFormat() else None,
            continues=is_constrained or ends_with_assistant(history),
        )

    def _request(self, prompt: object, options: Options, stop_tokens: frozenset[int]) -> Request:
        model = self._model
        if not (ids := model.checked("prompt", prompt)):
            raise InvalidArgument("The prompt is empty. The model needs one token or more.")
        if options.stop_tokens is not None:
            stop_tokens = frozenset(model.checked("stop_tokens", options.stop_tokens))
        model.checked("logit_bias", list(options.logit_bias))
        return Request(ids, options, stop_tokens, model.room(len(ids)))

    def _constrained(
        self,
        request: Request,
        reply: ReplyFormat,
        tools: Sequence[Tool] = (),
        is_single: bool = False,
        must_call: bool = False,
    ) -> Request:
        vocabulary, options = self._vocabulary, None if must_call else request.options
        grammar = Grammar(self._model.tokenizer, options, reply, tools, is_single)
        constraint = vocabulary.constraint(grammar, request.stop_tokens)
        return dataclasses.replace(request, constraint=constraint)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        try:
            from onnxjit.generation.writing.constraint import Vocabulary
        except ImportError:
            raise Fail(f"A schema, a grammar or a required tool {EXTRA}") from None
        return Vocabulary(self._model.tokenizer)

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        return template_sources(self._model.folder)

    def _conversation(self, name: str) -> Conversation:
        model = self._model
        self.require_template()
        source = self._sources.get(name, self._sources["default"])
        if source not in self._conversations:
            self._conversations[source] = Conversation(model.folder, source, model.tokenizer)
        return self._conversations[source]


def _variables(given: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(variables := as_json("template_variables", given or {}), dict):
        raise InvalidArgument("template_variables must map names to values.")
    if taken := variables.keys() & _OWN_VARIABLES:
        raise InvalidArgument(f"template_variables cannot set {min(taken)!r}.")
    return variables


def _enforceable(reply: ReplyFormat, tools: list[Tool], may_reason: bool) -> ReplyFormat:
    """The format of an answer under a grammar, which starts at once if the model can do that."""
    if not (may_reason or reply.is_reasoning or reply.has_channels):
        reply = dataclasses.replace(reply, reasoning=None)
    # A syntax that lists arguments one by one cannot be held to every schema, and JSON can.
    is_listing = reply.calls and isinstance(reply.calls.syntax, calls.Python | calls.Tagged)
    if is_listing and not all(tool.is_flat for tool in tools):
        return dataclasses.replace(reply, calls=calls.TAGGED_JSON)
    return reply
