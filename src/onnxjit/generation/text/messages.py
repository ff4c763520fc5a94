"""Checks messages and tools as OpenAI's clients send them, and gives each one form."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from onnxjit.errors import InvalidArgument, WrongType

Message = dict[str, Any]
"""Its `content` is a string, and the `arguments` of its `tool_calls` are objects."""

NAME = r"[\w.-]+"
"""The names of tools, and the keys that every format of calls can spell."""

_MOST_LISTED = 200
"""A grammar that lists arguments has a chain of rules, which llguidance follows on its stack."""

_FLAT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
REMARKS = {"title", "description", "default", "examples", "$schema"}
"""The keywords of a schema that constrain nothing."""


@dataclasses.dataclass(frozen=True)
class Tool:
    function: dict[str, Any]
    """It has a name, a description and parameters."""

    @property
    def name(self) -> str:
        return str(self.function["name"])

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.function["parameters"])

    @property
    def properties(self) -> dict[str, Any]:
        properties: dict[str, Any] = self.function["parameters"].get("properties", {})
        return properties

    @property
    def required(self) -> list[str]:
        required: list[str] = self.function["parameters"].get("required", [])
        return required

    @property
    def is_strict(self) -> bool:
        return self.function.get("strict") is True

    @property
    def is_flat(self) -> bool:
        """Whether the schema does no more than list the arguments."""
        is_listed = all(isinstance(x, str) and x in self.properties for x in self.required)
        is_spelled = all(re.fullmatch(NAME, key) for key in self.properties)
        is_short = len(self.properties) <= _MOST_LISTED
        return is_listed and is_spelled and is_short and self.parameters.keys() <= _FLAT | REMARKS

    def described(self) -> dict[str, Any]:
        return {"type": "function", "function": self.function}


def as_json(name: str, value: object) -> Any:
    """A copy that holds only what JSON can, which is all that a template gets to see."""
    try:
        return json.loads(
            json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain).encode()
        )
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"{name} is no valid Unicode: {error}.") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise WrongType(f"{name} must hold only what JSON can: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump") and not isinstance(value, type):  # the openai package's objects
        return value.model_dump(exclude_none=True)
    raise TypeError(f"it has {type(value)}")


def _objects(name: str, given: object) -> list[dict[str, Any]]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise WrongType(f"{name} must be a list of objects, not {type(given)}.")
    items = [as_json(f"{name}[{place}]", x) for place, x in enumerate(given)]
    for place, item in enumerate(items):
        if not isinstance(item, dict):
            raise WrongType(f"{name}[{place}] must be an object, not {item!r:.80}.")
    return items


def _function(where: str, item: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form wraps a function, and transformers also takes it bare."""
    if item.get("type", "function") != "function":
        raise InvalidArgument(f"{where} has the type {item['type']!r:.80}, and not 'function'.")
    function = item.get("function", {x: item[x] for x in item if x not in ("type", "id")})
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise InvalidArgument(f"{where} needs a name of letters, digits, '_', '-' and '.'.")
    return {key: value for key, value in function.items() if value is not None}


def checked_tools(given: object) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for place, item in enumerate(_objects("tools", () if given is None else given)):
        function = _function(where := f"tools[{place}]", item)
        function.setdefault("description", "")
        parameters = function.setdefault("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise InvalidArgument(f"The parameters of {where} must be the schema of an object.")
        function["parameters"] = parameters or {"type": "object", "properties": {}}
        tool = Tool(function)
        if not isinstance(tool.properties, dict) or not isinstance(tool.required, list):
            raise InvalidArgument(f"{where} must have its properties by name, and a required list.")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidArgument(f"Two tools have the name {tool.name!r}.")
    return list(tools.values())


def chosen_tools(tools: list[Tool], choice: object) -> list[Tool]:
    """The tools of which the answer must call one. There are none if it is free."""
    if choice in (None, "auto", "none"):
        return []
    if not tools:
        raise InvalidArgument("tool_choice asks for a call, but there are no tools.")
    if choice == "required":
        return tools
    if isinstance(choice, Mapping):
        choice = _function("tool_choice", dict(choice))["name"]
    if named := [tool for tool in tools if tool.name == choice]:
        return named
    raise InvalidArgument(
        f"tool_choice must be 'auto', 'none', 'required' or one of the tools, not {choice!r:.80}."
    )


def checked_messages(given: object) -> list[Message]:
    messages, names = _objects("messages", given), dict[str, str]()
    if not messages:
        raise InvalidArgument("messages is empty. A chat needs one message or more.")
    for place, message in enumerate(messages):
        where, role = f"messages[{place}]", message.get("role")
        if not isinstance(role, str) or not re.fullmatch(r"\w+", role):
            raise InvalidArgument(f"{where} needs a role such as 'user', not {role!r:.80}.")
        message["role"] = {"developer": "system", "function": "tool"}.get(role, role)
        content = message.get("content")
        if message["role"] == "tool" and _is_data(content):
            content = json.dumps(content, ensure_ascii=False)
        message["content"] = _text(where, content)
        if older := message.pop("function_call", None):
            message["tool_calls"] = message.get("tool_calls") or [older]
        if calls := _objects(f"{where}.tool_calls", message.pop("tool_calls", None) or ()):
            message["tool_calls"] = [
                _call(f"{where}.tool_calls[{n}]", call) for n, call in enumerate(calls)
            ]
            names |= {x["id"]: x["function"]["name"] for x in message["tool_calls"]}
        if message["role"] == "tool":
            message["tool_call_id"] = call = str(message.get("tool_call_id") or "")
            message["name"] = message.get("name") or names.get(call, "")
        _spread_reasoning(message)
        for key in [key for key, value in message.items() if value is None]:
            del message[key]  # templates ask whether a key is there
    return messages


def _is_data(result: object) -> bool:
    """Whether a tool's result is a value, and neither text nor a list of parts."""
    if isinstance(result, list):
        return not (result and all(isinstance(x, dict) and "type" in x for x in result))
    return not isinstance(result, str | None)


def _text(where: str, content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise WrongType(f"The content of {where} must be a string or a list of parts.")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise InvalidArgument(f"{where} has a part of type {kind!r:.80}. Only text is read.")
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise WrongType(f"A part of {where} has no text.")
        texts.append(text)
    return "\n".join(texts)


def _call(where: str, call: dict[str, Any]) -> dict[str, Any]:
    function = _function(where, call)
    arguments = function.get("arguments", {})
    try:
        arguments = (
            json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
        )
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"The arguments of {where} are no valid JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise InvalidArgument(f"The arguments of {where} must be a JSON object.")
    function = {"name": function["name"], "arguments": as_json(where, arguments)}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _spread_reasoning(message: Message) -> None:
    """Clients and templates have three names for it. gpt-oss's template takes the content of a
    message with calls for its reasoning, and refuses both."""
    keys = ("reasoning_content", "reasoning", "thinking")
    found = [x for key in keys if isinstance(x := message.pop(key, None), str) and x]
    has_both = message["content"] and "tool_calls" in message
    message |= dict.fromkeys(keys[:2] if has_both else keys, found[0]) if found else {}
