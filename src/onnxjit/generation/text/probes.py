"""Learns what a chat template takes and how it spells things, by giving it sample conversations."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Collection
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.generation.text import calls
from onnxjit.generation.text.calls import PIECE, SAMPLE_IDS, CallFormat, Cursor
from onnxjit.generation.text.chat_template import ChatTemplate
from onnxjit.generation.text.messages import Message, Tool
from onnxjit.generation.text.replies import CHANNELS, ReplyFormat

_QUESTION, _ANSWER, _OTHER, _PURPOSE = (f"sample{x}" for x in ("asks", "says", "adds", "does"))
_FIRST, _SECOND, _WORD_KEY, _NUMBER_KEY = "sample_one", "sample_two", "key_one", "key_two"
_WORD, _NUMBER = "sampleword", 73519
_CALLS: list[tuple[str, dict[str, Any]]] = [
    (_FIRST, {_WORD_KEY: _WORD, _NUMBER_KEY: _NUMBER}),
    (_SECOND, {}),
]
_PROPERTIES = {
    key: {"type": kind, "description": "x"}
    for key, kind in ((_WORD_KEY, "string"), (_NUMBER_KEY, "integer"))
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
_TOOLS = {
    name: Tool({"name": name, "description": _PURPOSE, "parameters": _PARAMETERS})
    for name in (_FIRST, _SECOND)
}
_DESCRIBED = [tool.described() for tool in _TOOLS.values()]

_REASONING = [("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")]
"""The markup of reasoning, apart from tags such as `<think>`."""


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


_USER, _ASSISTANT = _said("user", _QUESTION), _said("assistant", _ANSWER)


def _calling(*places: int, ids: tuple[str, ...] = SAMPLE_IDS) -> Message:
    functions = [{"name": _CALLS[x][0], "arguments": _CALLS[x][1]} for x in places]
    listed = [{"id": ids[n], "type": "function", "function": x} for n, x in enumerate(functions)]
    return _said("assistant", "") | {"tool_calls": listed}


class Probes:
    """A template may refuse what it does not know, or drop it without a word."""

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template, self._added = template, added_tokens
        self._takes_parts = False
        if not self._shows([_USER], _QUESTION):
            self._takes_parts = True
            self._takes_parts = self._shows([_USER], _QUESTION)
        system = _said("system", _OTHER)
        self.takes_system = self._shows([system, _USER], _OTHER)
        twice = self._sample([system, _USER, _ASSISTANT, _said("system", _WORD), _USER])
        self.takes_late_system = _OTHER in twice and _WORD in twice
        self.takes_repeats = self._shows([_said("user", _OTHER), _USER], _OTHER)
        self.takes_greeting = self._shows([_ASSISTANT, _USER], _ANSWER)
        self.plain = self._sample([system] * self.takes_system + [_USER, _ASSISTANT, _USER])
        """A conversation with all the markup of turns."""
        ended = self._sample([_USER, _ASSISTANT], add_generation_prompt=False)
        after = ended.partition(_ANSWER)[2].strip()
        self.end_of_turn = calls.first_tag(after) if after else ""

    def render(self, messages: list[Message], /, **variables: Any) -> str:
        if self._takes_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        return self._template.render(messages, **variables)

    def _sample(self, messages: list[Message], **variables: Any) -> str:
        """A template for tools may fail without any."""
        for more in ({}, {"tools": _DESCRIBED}):
            try:
                return self.render(messages, **more | variables)
            except InvalidArgument:
                continue
        return ""

    def _shows(self, messages: list[Message], word: str) -> bool:
        return word in self._sample(messages)

    @functools.cached_property
    def reply(self) -> ReplyFormat:
        """The format of an answer without tools."""
        source = self._template.source
        if CHANNELS.before_text in self._sample([_USER, _ASSISTANT], add_generation_prompt=False):
            return dataclasses.replace(CHANNELS, calls=None)
        tags = re.findall(r"</([\w:]*think[\w:]*)>", source) + ["think"] * ("<think>" in source)
        pairs = [(f"<{x}>", f"</{x}>") for x in tags] + [x for x in _REASONING if x[1] in source]
        return ReplyFormat(pairs[0] if pairs else None)

    @functools.cached_property
    def takes_tools_in_system(self) -> bool:
        """Phi's template looks for them in the system message, as a string."""
        system = _said("system", "") | {"tools": json.dumps(_DESCRIBED)}
        return not self._shows_tools and self._shows([system, _USER], _PURPOSE)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return _PURPOSE in self._sample([_USER], tools=_DESCRIBED)

    @functools.cached_property
    def own_calls(self) -> CallFormat | None:
        """The format that the model has learned, if the template shows tools and it is known."""
        if not (self._shows_tools or self.takes_tools_in_system):
            return None
        if self.reply.has_channels:
            return CHANNELS.calls
        if not self._answer(0):
            return self._format_by_marks()
        try:
            return _learned(self._answer(0), self._answer(1), self._answer(0, 1))
        except ValueError:
            return None

    @functools.cached_property
    def writes_calls(self) -> bool:
        return bool(self.own_calls and self._answer(0))

    @functools.cached_property
    def takes_results(self) -> bool:
        return bool(self.own_calls) and self._shows_result(SAMPLE_IDS[0])

    @functools.cached_property
    def takes_any_id(self) -> bool:
        """Mistral's template wants nine letters or digits."""
        return self._shows_result("call_0")

    def _shows_result(self, call: str) -> bool:
        result = _said("tool", _OTHER) | {"tool_call_id": call, "name": _FIRST}
        asking = _calling(0, ids=(call,)) if self.writes_calls else _ASSISTANT
        return _OTHER in self._sample([_USER, asking, result], tools=_DESCRIBED)

    def _answer(self, *places: int) -> str:
        """What a model writes to make these sample calls, or nothing if the template drops one."""
        asking = self._sample([_USER], tools=_DESCRIBED)
        whole = self._sample(
            [_USER, _calling(*places)], tools=_DESCRIBED, add_generation_prompt=False
        )
        asking, whole = (x.rpartition(_QUESTION)[2] for x in (asking, whole))
        text = whole.removeprefix(_common_start(asking, whole))
        if self.reply.reasoning and not self.reply.has_channels:
            text = text.rpartition(self.reply.reasoning[1])[2]
        if not all(_CALLS[x][0] in text for x in places):
            return ""
        ends = self.end_of_turn and self.end_of_turn in text[text.rindex(_CALLS[places[-1]][0]) :]
        return (text.rpartition(self.end_of_turn)[0] if ends else text).strip()

    def _format_by_marks(self) -> CallFormat | None:
        """For a template that shows tools, and leaves their calls to the message's content."""
        prompt = self._sample([_USER], tools=_DESCRIBED)
        marks = {*PIECE.findall(prompt), *self._added}
        if "<tool_call>" in prompt:
            return calls.TAGGED_JSON
        if "<|tool_call_start|>" in marks:
            return CallFormat("<|tool_call_start|>[", calls.Python(), ", ", "]<|tool_call_end|>")
        if "<|tool_call|>" in marks:
            closing = "]" + "<|/tool_call|>" * ("<|/tool_call|>" in marks)
            return CallFormat("<|tool_call|>[", calls.Objects(), ", ", closing)
        return None


def _common_start(first: str, second: str) -> str:
    pairs = zip(PIECE.findall(first), PIECE.findall(second), strict=False)
    return "".join(x for x, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _learned(full: str, empty: str, both: str) -> CallFormat:
    """The format of the two sample calls, alone and together. Raises ValueError unless it reads
    them back."""
    start, syntax = _syntax(full, empty)
    syntax.read(cursor := Cursor(full, start), _TOOLS)
    if isinstance(syntax, calls.Tagged):  # reading stops short of the white space after a value
        cursor.at += len(syntax.after_value) - len(syntax.after_value.rstrip())
    between = None
    if both:
        between = both[cursor.at : both.index(_SECOND) - full.index(_FIRST) + start]
    form = CallFormat(full[:start], syntax, between, full[cursor.at :])
    if form.opening and len(calls.first_tag(form.opening)) == 1:
        raise ValueError("no tag begins a call")
    if not form.opening and not isinstance(syntax, calls.Objects):
        raise ValueError("nothing begins a call")
    for text, expected in ((full, _CALLS[:1]), (empty, _CALLS[1:]), (both, _CALLS)):
        cursor = Cursor(text)
        found = [call[1:] for call in form.read(cursor, _TOOLS)]
        if text and (found != expected or text[cursor.at :].strip()):
            raise ValueError("the format misreads its samples")
    return form


def _syntax(full: str, empty: str) -> tuple[int, calls.Syntax]:
    """Where the call starts, and how it is spelled."""
    if found := re.search(rf'\{{\s*"name":\s*"{_FIRST}",\s*"(\w+)"', full):
        return found.start(), calls.Objects(found[1])
    start = full.index(_FIRST)
    rest = full[start + len(_FIRST) :]
    if rest.startswith("("):
        return start, calls.Python()
    if found := re.match(rf'(.*?)\{{\s*"?{_WORD_KEY}"?:\s*(.+?){_WORD}', rest, re.DOTALL):
        return start, calls.Named(found[1], "" if found[2] == '"' else found[2])
    if not (found := re.match(f"(.+){_WORD_KEY}(.+){_WORD}(.+){_NUMBER_KEY}", rest, re.DOTALL)):
        raise ValueError("no known syntax")
    after_name = _common_start(found[1], empty.partition(_SECOND)[2])
    before_key = found[1].removeprefix(after_name)
    after_value = found[3].removesuffix(before_key)
    if not (before_key.strip() and after_value.strip()):
        raise ValueError("nothing delimits a value")
    return start, calls.Tagged(after_name, before_key, found[2], after_value)
