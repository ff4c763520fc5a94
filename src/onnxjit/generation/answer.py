"""What `Generator.generate` and `Generator.chat` return."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, TypeVar

from onnxjit.generation.scheduling.scheduler import Stream
from onnxjit.generation.text.calls import ToolCall
from onnxjit.generation.writing.logprobs import Logprob
from onnxjit.generation.writing.writer import FinishReason

_Item = TypeVar("_Item", int, str)


class Answer(Iterator[_Item]):
    """Yields text or token ids as the model writes them. Its attributes describe what has been
    read from it so far."""

    def __init__(self, stream: Stream, prompt_tokens: int, is_text: bool, is_empty: bool) -> None:
        self._stream, self._is_text = stream, is_text
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.finish_reason: FinishReason | None = "length" if is_empty else None
        self.prompt_tokens, self.completion_tokens = prompt_tokens, 0
        self.logprobs: list[Logprob] = []
        self.tool_calls: list[ToolCall] = []

    def __next__(self) -> _Item:
        for piece in self._stream:
            self.finish_reason = piece.finish
            self.completion_tokens += piece.token is not None
            self.tool_calls += piece.calls
            if piece.logprob:
                self.logprobs.append(piece.logprob)
            if piece.reasoning:
                self._thoughts.append(piece.reasoning)
            if piece.text:
                self._texts.append(piece.text)
            item: Any = (piece.text or None) if self._is_text else piece.token
            if item is not None:
                return item  # type: ignore[no-any-return]
        raise StopIteration

    def close(self) -> None:
        """Ends the answer, and frees its place."""
        self._stream.close()

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not read again."""
        return self._stream.cached_tokens

    @property
    def reasoning(self) -> str:
        return "".join(self._thoughts)

    def message(self) -> dict[str, Any]:
        """Reads the answer to its end, and returns it as an assistant's message of OpenAI's."""
        for _ in self:
            pass
        message: dict[str, Any] = {"role": "assistant", "content": "".join(self._texts)}
        if self._thoughts:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message
