"""Writes the pieces of an answer as one of the protocol's choices, whole or as a stream."""

from __future__ import annotations

import codecs
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from onnxjit.generation.text.calls import ToolCall
from onnxjit.generation.writing.logprobs import Logprob
from onnxjit.generation.writing.writer import Piece

Json: TypeAlias = dict[str, Any]

_LEAST_LOGPROB = -9999.0
"""What OpenAI gives for a token that cannot be. JSON has no infinity."""


class Choice:
    def __init__(self, index: int, has_logprobs: bool) -> None:
        self._index, self._has_logprobs = index, has_logprobs

    def opening(self) -> list[Json]:
        """What a stream has before the first piece."""
        raise NotImplementedError

    def deltas(self, piece: Piece) -> Iterator[Json]:
        raise NotImplementedError

    def whole(self, pieces: Sequence[Piece]) -> Json:
        raise NotImplementedError

    def _choice(self, content: Json, logprobs: Json | None, finish: str | None) -> Json:
        reason = "length" if finish == "context" else finish
        return {"index": self._index, **content, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    def opening(self) -> list[Json]:
        return [self._choice({"delta": {"role": "assistant", "content": ""}}, None, None)]

    def deltas(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.reasoning or piece.logprob:
            delta = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
            delta |= {"content": piece.text} if piece.text or not delta else {}
            yield self._choice({"delta": delta}, self._logprobs([piece]), None)
        for index, call in enumerate(map(_call, piece.calls)):
            name, arguments = call["function"].values()
            head = call | {"function": {"name": name, "arguments": ""}}
            for part in head, {"function": {"arguments": arguments}}:
                yield self._choice(
                    {"delta": {"tool_calls": [{"index": index, **part}]}}, None, None
                )
        if piece.finish:
            yield self._choice({"delta": {}}, None, piece.finish)

    def whole(self, pieces: Sequence[Piece]) -> Json:
        text, last = "".join(x.text for x in pieces), pieces[-1]
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning := "".join(x.reasoning for x in pieces):
            message["reasoning_content"] = reasoning
        if last.calls:
            message |= {"content": text or None, "tool_calls": list(map(_call, last.calls))}
        return self._choice({"message": message}, self._logprobs(pieces), last.finish)

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if not self._has_logprobs:
            return None
        each = (x.logprob for x in pieces if x.logprob and x.token is not None)
        content = [_entry(x) | {"top_logprobs": list(map(_entry, x.top))} for x in each]
        return {"content": content, "refusal": None}


class TextChoice(Choice):
    def __init__(self, index: int, has_logprobs: bool, prompt: str, echoed: int) -> None:
        """The first `echoed` tokens are those of the prompt."""
        super().__init__(index, has_logprobs)
        self._prompt, self._echoed = prompt, echoed
        self._offset = 0 if echoed else len(prompt)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> list[Json]:
        return []

    def deltas(self, piece: Piece) -> Iterator[Json]:
        if piece.text or piece.logprob or piece.finish:
            yield self.whole([piece])

    def whole(self, pieces: Sequence[Piece]) -> Json:
        text = "".join(x.text for x in pieces)
        return self._choice({"text": text}, self._logprobs(pieces), pieces[-1].finish)

    def _logprobs(self, pieces: Sequence[Piece]) -> Json | None:
        if not self._has_logprobs:
            return None
        each = [x.logprob for x in pieces if x.logprob and x.token is not None]
        return {
            "tokens": [x.text for x in each],
            "token_logprobs": [None if math.isnan(x.logprob) else _finite(x) for x in each],
            "top_logprobs": [None if math.isnan(x.logprob) else _likeliest(x) for x in each],
            "text_offset": list(map(self._advance, each)),
        }

    def _advance(self, token: Logprob) -> int:
        """Where a token starts in the prompt and its continuation, in characters."""
        start, text = self._offset, self._characters.decode(token.bytes)
        if self._echoed:  # the tokenizer may have added a token, or a space
            self._echoed -= 1
            there = (x for x in (text, text.lstrip(), "") if self._prompt.startswith(x, start))
            text = next(there) if self._echoed else self._prompt[start:]
        self._offset += len(text)
        return start


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _finite(token: Logprob) -> float:
    return max(token.logprob, _LEAST_LOGPROB)


def _entry(token: Logprob) -> Json:
    return {"token": token.text, "logprob": _finite(token), "bytes": list(token.bytes)}


def _likeliest(token: Logprob) -> dict[str, float]:
    """They include the token itself. Of tokens with one text, the likeliest stands for all."""
    found: dict[str, float] = {}
    for one in (*token.top, token):
        found.setdefault(one.text, _finite(one))
    return found
