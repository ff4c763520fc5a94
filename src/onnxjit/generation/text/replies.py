"""Splits the text of an assistant's message, as it comes, into reasoning, content and calls."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from onnxjit.generation.text.calls import (
    CallFormat,
    Cursor,
    Named,
    Objects,
    ToolCall,
    Tools,
    first_tag,
    new_call,
)
from onnxjit.generation.text.marks import Watch
from onnxjit.generation.text.messages import NAME

_UNMARKED = [CallFormat(x, Objects(), ",", "]") for x in ("[", "functools[")]
_UNMARKED.append(CallFormat("", Objects(), ";", ""))
"""Llama marks no call, and other models forget to. A whole message can be one of these."""

_UNMARKED_STARTS = ('{"name"', '[{"name"', '{"type":"function"', "functools[")
_UNDECIDED = 64
"""A start of this many characters is plain text, if it has been nothing else by then."""

_MOST_MALFORMED = 8
"""After so many malformed calls the rest is text, since each may scan all of it."""


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    reasoning: tuple[str, str] | None = None
    """The markup before and after a reasoning part."""
    is_reasoning: bool = False
    """Whether the prompt has opened that part."""
    calls: CallFormat | None = None
    has_channels: bool = False
    before_text: str = ""

    def reader(self, tools: Tools, is_single: bool) -> Reader:
        kind = _ChannelReader if self.has_channels else _TagReader
        return kind(self, tools, is_single)


CHANNELS = ReplyFormat(
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    calls=CallFormat(
        "<|channel|>commentary to=functions.", Named(" <|constrain|>json<|message|>"), None, ""
    ),
    has_channels=True,
    before_text="<|channel|>final<|message|>",
)
"""gpt-oss writes several messages, each with a header that says what it is."""


class Parts(NamedTuple):
    reasoning: str
    text: str
    calls: tuple[ToolCall, ...]


class Reader:
    """A state is a method that takes text, and returns what is left for the next state. What is
    no well-formed call stays text."""

    _state: Callable[[str], str]

    def __init__(self, form: ReplyFormat, tools: Tools, is_single: bool) -> None:
        self._form, self._tools, self._is_single = form, tools, is_single
        calls = dataclasses.astuple(form.calls) if form.calls else ()
        words = [*(form.reasoning or ()), *calls, *(calls[1] if calls else ()), form.before_text]
        self.markup = " ".join(x for x in words if isinstance(x, str))
        """The special tokens in this must reach the reader as text."""
        self._reasoning = self._text = ""
        self._calls: list[ToolCall] = []
        self._held: list[str] = []

    def read(self, text: str, is_last: bool) -> Parts:
        while text:
            text = self._state(text)
        if is_last:
            self._end()
        calls = tuple(self._calls[: 1 if self._is_single else None]) if is_last else ()
        parts = Parts(self._reasoning, self._text, calls)
        self._reasoning = self._text = ""
        return parts

    def _end(self) -> None:
        raise NotImplementedError

    def _release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class _TagReader(Reader):
    def __init__(self, form: ReplyFormat, tools: Tools, is_single: bool) -> None:
        super().__init__(form, tools, is_single)
        self._opening, self._closing = form.reasoning or ("", "")
        self._trigger = first_tag(form.calls.opening) if form.calls and form.calls.opening else ""
        self._watch, self._space = Watch(()), ""
        self._state = self._start
        self._after_space = self._start
        if form.is_reasoning:
            self._begin_reasoning()

    def _start(self, text: str) -> str:
        """Waits until it is clear how the message begins."""
        words = (text := self._release() + text).lstrip()
        if self._opening and words.startswith(self._opening):
            rest = words.removeprefix(self._opening)
            self._begin_reasoning()
            return rest
        squeezed, starts = "".join(words.split()), _UNMARKED_STARTS if self._form.calls else ()
        if squeezed.startswith(starts):
            self._state = self._in_calls
            return text
        may_reason = self._opening and self._opening.startswith(words)
        if (may_reason or any(x.startswith(squeezed) for x in starts)) and len(text) < _UNDECIDED:
            self._held.append(text)
            return ""
        self._watch = Watch([self._trigger], trims=True) if self._trigger else Watch(())
        self._state = self._in_text
        return text

    def _begin_reasoning(self) -> None:
        self._watch, self._opening = Watch([self._closing], trims=True), ""
        self._state, self._after_space = self._in_space, self._in_reasoning

    def _in_space(self, text: str) -> str:
        if text := text.lstrip():
            self._state = self._after_space
        return text

    def _in_reasoning(self, text: str) -> str:
        sure, rest = self._watch.add(text)
        self._reasoning += sure
        if rest is None:
            return ""
        self._watch.end()
        self._state, self._after_space = self._in_space, self._start
        return rest.removeprefix(self._closing)

    def _in_text(self, text: str) -> str:
        sure, rest = self._watch.add(text)
        self._text += sure
        if rest is None:
            return ""
        self._state = self._in_calls
        return self._watch.end() + rest

    def _in_calls(self, text: str) -> str:
        self._held.append(text)
        return ""

    def _end(self) -> None:
        if self._state == self._in_reasoning:
            self._reasoning += self._watch.end().rstrip()
        elif self._state == self._in_calls:
            self._parse(self._release())
        else:
            self._text += self._release() + self._watch.end()

    def _parse(self, text: str) -> None:
        for form in _UNMARKED:
            calls = form.read(cursor := Cursor(text), self._tools)
            is_whole = calls and not text[cursor.at :].strip()
            if is_whole and all(call.name in self._tools for call in calls):
                self._calls += calls
                return
        assert self._form.calls
        cursor, done, between = Cursor(text), 0, []
        chances = _MOST_MALFORMED if self._trigger else 0
        while chances and (start := text.find(self._trigger, cursor.at)) >= 0:
            cursor.at = start
            readings = (form.read(cursor, self._tools) for form in self._form.calls.variants())
            if not (calls := next((x for x in readings if x), [])):
                cursor.at, chances = start + 1, chances - 1
                continue
            self._calls += calls
            between.append(text[done:start].rstrip())
            done = cursor.at
        self._text += "".join(between) + (text[done:].rstrip() if self._calls else text)


class _ChannelReader(Reader):
    _BODY, _END = "<|message|>", "<|end|>"

    def __init__(self, form: ReplyFormat, tools: Tools, is_single: bool) -> None:
        super().__init__(form, tools, is_single)
        self._recipient, self._is_analysis = "", False
        self._watch = Watch([self._BODY if form.before_text else self._END])
        self._state = self._in_header if form.before_text else self._in_body

    def _in_header(self, text: str) -> str:
        sure, rest = self._watch.add(text)
        self._held.append(sure)
        if rest is None:
            return ""
        found = re.search(rf"\bto=(?:functions\.)?({NAME})", header := self._release())
        self._recipient = found[1] if found and self._form.calls else ""
        self._is_analysis = "<|channel|>analysis" in header
        self._watch, self._state = Watch([self._END]), self._in_body
        return rest.removeprefix(self._BODY)

    def _in_body(self, text: str) -> str:
        sure, rest = self._watch.add(text)
        self._add(sure)
        if rest is None:
            return ""
        self._end()
        self._watch, self._state = Watch([self._BODY]), self._in_header
        return rest.removeprefix(self._END)

    def _add(self, text: str) -> None:
        if self._recipient:
            self._held.append(text)
        elif self._is_analysis:
            self._reasoning += text
        else:
            self._text += text

    def _end(self) -> None:
        if self._state == self._in_header:
            header = self._release() + self._watch.end()
            self._text += "" if re.search(r"<\|(channel|start)\|>", header) else header
            return
        self._add(self._watch.end())
        if self._recipient:
            try:
                self._calls.append(
                    new_call(self._recipient, Cursor(text := self._release()).json())
                )
            except ValueError:
                self._text += text
