"""Writes messages and tools as a prompt, in a form that the model's template takes."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Iterator
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.calls import PIECE, TAGGED_JSON, CallFormat
from onnxjit.generation.text.chat_template import ChatTemplate
from onnxjit.generation.text.escapes import Escapes
from onnxjit.generation.text.messages import Message, Tool
from onnxjit.generation.text.probes import Probes
from onnxjit.generation.text.replies import ReplyFormat
from onnxjit.generation.text.tokenizer import Tokenizer

_ABOUT_TOOLS = """\
You can call these tools, each of which is described in JSON:
{tools}

If no tool helps, or once you have its result, answer in plain words. To call a tool, write:
{call}"""


class Conversation:
    """One template of a model."""

    def __init__(self, folder: Folder, source: str, tokenizer: Tokenizer) -> None:
        self._probes = probes = Probes(ChatTemplate(folder, source), tokenizer.added)
        # Some tokenizers do not flag the markup of turns as special.
        markup = {x for x in PIECE.findall(probes.plain) if x in tokenizer.added}
        markup -= set(probes.reply.reasoning or ())
        self._escapes = Escapes(folder, tokenizer, {*tokenizer.special.values(), *markup})
        ends = [probes.end_of_turn, *["<|call|>"] * probes.reply.has_channels]
        self.end_tokens = tokenizer.end_tokens | {
            tokenizer.added[x] for x in ends if tokenizer.added.get(x) in tokenizer.special
        }
        """The tokens that end the assistant's turn, which the model's files may not list."""

    @property
    def knows_tools(self) -> bool:
        """Whether the model has a format of calls of its own."""
        return self._probes.own_calls is not None

    @property
    def _calls(self) -> CallFormat:
        return self._probes.own_calls or TAGGED_JSON

    def prompt(
        self,
        messages: list[Message],
        tools: list[Tool],
        variables: dict[str, Any],
        most: int | None,
    ) -> tuple[list[int], ReplyFormat]:
        """The prompt's tokens, and the format of what will follow them."""
        is_begun = ends_with_assistant(messages)
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and not is_begun:
            messages = messages if "tool_calls" in messages[-1] else messages[:-1]
        described = [tool.described() for tool in tools]
        try:
            messages, described, variables = self._escapes.escaped([messages, described, variables])
        except RecursionError:
            raise InvalidArgument("A message or a tool is nested too deeply.") from None
        messages = self._with_calls(messages)
        if tools and self._probes.own_calls and not self._probes.takes_tools_in_system:
            variables["tools"] = described
        elif tools:
            messages = self._with_tools(messages, [x["function"] for x in described])
        messages = self._with_roles(messages)

        reply = dataclasses.replace(self._probes.reply, calls=self._calls if tools else None)
        if is_begun:
            text = self._begun(messages, variables)
            reply = dataclasses.replace(reply, before_text="")
        else:
            text = self._probes.render(messages, **variables)
        if reply.reasoning:
            reply = _after(reply, *reply.reasoning, text, messages[-1]["content"] * is_begun)
        return self._escapes.encode(text, most), reply

    def _begun(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The prompt up to the end of the last message's content."""
        content, end = messages[-1]["content"], secrets.token_hex(16)
        marked = [*messages[:-1], messages[-1] | {"content": content + end}]
        text = self._probes.render(marked, **variables, add_generation_prompt=False)
        if end not in text:
            raise InvalidArgument("The chat template drops the last message, so it cannot go on.")
        return text.partition(end)[0]

    def _with_tools(self, messages: list[Message], functions: list[Any]) -> list[Message]:
        has_system = messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": ""}
        if self._probes.own_calls:
            system = system | {"tools": json.dumps(functions, ensure_ascii=False)}
        else:
            listed = "\n".join(json.dumps(x, ensure_ascii=False) for x in functions)
            example = TAGGED_JSON.write([("the tool's name", {"an argument": "its value"})])
            about = _ABOUT_TOOLS.format(tools=listed, call=example)
            system = system | {"content": _joined(system["content"], about)}
        return [system, *messages[has_system:]]

    def _with_calls(self, messages: list[Message]) -> list[Message]:
        """Calls and results become text where the template would lose them."""
        if not any("tool_calls" in x or x["role"] == "tool" for x in messages):
            return messages
        probes = self._probes
        if probes.writes_calls and self._calls.between is None:
            messages = list(_one_call_each(messages))
        fitted: list[Message] = []
        follows_result = False
        for message in map(dict, messages):
            if "tool_calls" in message and not probes.writes_calls:
                functions = [x["function"] for x in message.pop("tool_calls")]
                spelled = self._calls.write([(x["name"], x["arguments"]) for x in functions])
                message["content"] = _joined(message["content"], spelled)
            elif probes.writes_calls and not probes.takes_any_id:
                message = _with_short_ids(message)
            if is_result := message["role"] == "tool" and not probes.takes_results:
                before = fitted.pop()["content"] + "\n" if follows_result else ""
                text = (
                    f"{before}The tool {message['name'] or 'call'} returned: {message['content']}"
                )
                message = {"role": "user", "content": text}
            fitted.append(message)
            follows_result = is_result
        return fitted

    def _with_roles(self, messages: list[Message]) -> list[Message]:
        """The user says what the system may not, and turns alternate where they must."""
        probes, fitted = self._probes, list[Message]()
        for message in messages:
            last = fitted[-1]["role"] if fitted else None
            if (role := message["role"]) == "system" and not probes.takes_late_system:
                is_leading = last is None or (last == "system" and len(fitted) == 1)
                role = "system" if is_leading and probes.takes_system else "user"
            if role == "assistant" and last in (None, "system") and not probes.takes_greeting:
                fitted.append({"role": "user", "content": ""})
            may_repeat = probes.takes_late_system if role == "system" else probes.takes_repeats
            if role == last != "tool" and not may_repeat and "tool_calls" not in fitted[-1]:
                first = fitted.pop()
                message = (
                    first | message | {"content": _joined(first["content"], message["content"])}
                )
            fitted.append(message | {"role": role})
        return fitted


def ends_with_assistant(messages: list[Message]) -> bool:
    """Whether the answer goes on from the last message."""
    last = messages[-1]
    return last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last


def _after(reply: ReplyFormat, opening: str, closing: str, prompt: str, begun: str) -> ReplyFormat:
    """The prompt may have opened the reasoning, or left no place for it."""
    if begun:
        is_open = begun.lstrip().startswith(opening) and closing not in begun
    else:
        is_open = prompt.rstrip().endswith(opening)
    if is_open:
        return dataclasses.replace(reply, is_reasoning=True)
    is_closed = begun or (prompt.rstrip().endswith(closing) and not reply.has_channels)
    return dataclasses.replace(reply, reasoning=None) if is_closed else reply


def _joined(first: str, second: str) -> str:
    return "\n\n".join(filter(None, [first, second]))


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call gets a message of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if message["role"] != "tool":
            yield from waiting
            waiting = []
        elif waiting:
            ids, own = [x["tool_calls"][0]["id"] for x in waiting], message["tool_call_id"]
            yield waiting.pop(ids.index(own) if own in ids else 0)
        for place, call in enumerate(message.get("tool_calls", ())):
            base = {"role": "assistant", "content": ""} if place else message
            waiting.append(base | {"tool_calls": [call]})
        if "tool_calls" not in message:
            yield message
    yield from waiting


def _with_short_ids(message: Message) -> Message:
    def short(name: str) -> str:
        is_short = len(name) == 9 and name.isalnum()
        return name if is_short else hashlib.sha256(name.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [x | {"id": short(x["id"])} for x in message["tool_calls"]]}
    is_result = message["role"] == "tool"
    return message | {"tool_call_id": short(message["tool_call_id"])} if is_result else message
