"""The ways in which models spell calls of tools, and how to read them."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnxjit.generation.text.messages import NAME, REMARKS, Tool

PIECE = re.compile(r"<[^<>]*>?|\[/?[A-Z_]+\]|.", re.DOTALL)
"""Markup consists of tags and single characters."""

SAMPLE_IDS = ("callid001", "callid002")
"""Markup that was learned from a template may hold one of these, in the place of any id."""

_JSON = json.JSONDecoder(strict=False)
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
"""One that is not closed runs to the end, so that no later quote scans the text again."""

_CONSTANTS = {"true": "True", "false": "False", "null": "None"}

Tools = Mapping[str, Tool]


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


def new_call(name: object, arguments: object) -> ToolCall:
    """Raises ValueError for what a client could not take."""
    if not (isinstance(name, str) and re.fullmatch(NAME, name) and isinstance(arguments, dict)):
        raise ValueError("no call")
    try:
        text = json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except TypeError as error:  # Python has sets and bytes
        raise ValueError(error) from None
    return ToolCall(f"call_{secrets.token_hex(12)}", name, json.loads(text))


def first_tag(markup: str) -> str:
    return str(PIECE.findall(markup.strip())[0])


class Cursor:
    """A place in a text. Its methods raise ValueError if what they need does not follow."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, pattern: str) -> str:
        if not (found := re.compile(pattern, re.DOTALL).match(self.text, self.at)):
            raise ValueError(pattern)
        self.at = found.end()
        return found[0].strip()

    def skips(self, markup: str) -> bool:
        """Moves past the markup if it follows, with any white space and any id in it."""
        pieces = (r"\s*+" + re.escape(x) for x in PIECE.findall(markup) if not x.isspace())
        pattern = "".join(pieces)
        for sample in SAMPLE_IDS:
            pattern = pattern.replace("".join(r"\s*+" + x for x in sample), r"\w*")
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return bool(found)

    def expect(self, markup: str) -> None:
        if not self.skips(markup):
            raise ValueError(markup)

    def name(self) -> str:
        return self.take(rf"\s*+{NAME}")

    def json(self) -> Any:
        self.take(r"\s*")
        try:
            value, self.at = _JSON.raw_decode(self.text, self.at)
        except RecursionError as error:
            raise ValueError(error) from None
        return value

    def balanced(self, string: str) -> list[str]:
        """The words up to a comma or a closing bracket that lies in no string or bracket."""
        words, depth = [], 0
        for found in re.compile(rf"{string}|[\w.+-]+|.", re.DOTALL).finditer(self.text, self.at):
            if not depth and (word := found[0]) in ",)]}":
                break
            words.append(word := found[0])
            depth += (word in "([{") - (word in ")]}")
            self.at = found.end()
            if not depth and word in ")]}":
                break
        return words


def _literal(cursor: Cursor) -> Any:
    """A value in Python's spelling, in JSON's, or in a mixture."""
    words = [_CONSTANTS.get(x, x) for x in cursor.balanced(_STRING)]
    source = "".join(x.replace("\n", "\\n") if x[1:] else x for x in words)
    try:
        return _JSON.decode(source)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(source.strip())
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(error) from None


@dataclasses.dataclass(frozen=True)
class Objects:
    """`{"name": "f", "arguments": {"x": 1}}`"""

    key: str = "arguments"

    def read(self, cursor: Cursor, tools: Tools) -> ToolCall:
        if not isinstance(found := cursor.json(), dict):
            raise ValueError("no object")
        keys = [x for x in (self.key, "arguments", "parameters") if x in found]
        if not keys and found.keys() - {"name", "type", "id"}:
            raise ValueError("arguments under an unknown key")
        arguments = found[keys[0]] if keys else {}
        arguments = Cursor(arguments).json() if isinstance(arguments, str) else arguments
        return new_call(found.get("name"), arguments)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({"name": name, self.key: arguments}, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class Named:
    """`f[ARGS]{"x": 1}`"""

    middle: str
    quote: str = ""
    """Gemma leaves keys bare, and puts a string between two of these with no escapes."""

    def read(self, cursor: Cursor, tools: Tools) -> ToolCall:
        name = cursor.name()
        cursor.expect(self.middle)
        if not self.quote:
            return new_call(name, cursor.json())
        quote = re.escape(self.quote)
        words = cursor.balanced(rf"{quote}.*?(?:{quote}|\Z)|{_STRING}")
        for place, word in enumerate(words):
            if word.startswith(self.quote):
                words[place] = json.dumps(word[len(self.quote) : -len(self.quote)])
            elif words[place + 1 : place + 2] == [":"] and not word.startswith('"'):
                words[place] = json.dumps(word)
        return new_call(name, Cursor("".join(words)).json())


@dataclasses.dataclass(frozen=True)
class Python:
    """`f(x=1)`"""

    def read(self, cursor: Cursor, tools: Tools) -> ToolCall:
        name, arguments = cursor.name(), {}
        cursor.expect("(")
        while not cursor.skips(")"):
            key = cursor.name()
            cursor.expect("=")
            arguments[key] = _json_or_literal(cursor, r"\s*+(?=[,)])")
            cursor.skips(",")
        return new_call(name, arguments)

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        spelled = {
            key: json.dumps(x, ensure_ascii=False) if isinstance(x, str) else repr(x)
            for key, x in arguments.items()
        }
        return f"{name}({', '.join(f'{key}={x}' for key, x in spelled.items())})"


def _json_or_literal(cursor: Cursor, end: str) -> Any:
    start = cursor.at
    try:
        value = cursor.json()
        cursor.take(end)
    except ValueError:
        cursor.at = start
        value = _literal(cursor)
        cursor.take(end)
    return value


@dataclasses.dataclass(frozen=True)
class Tagged:
    """`f><parameter=x>1</parameter>`, where only the schema tells a string from a number."""

    after_name: str
    before_key: str
    before_value: str
    after_value: str

    def read(self, cursor: Cursor, tools: Tools) -> ToolCall:
        name, arguments = cursor.name(), {}
        cursor.expect(self.after_name)
        schemas = tools[name].properties if name in tools else {}
        tag = first_tag(self.after_value)
        padding, _, after = self.after_value.partition(tag)
        leading = self.before_value[len(self.before_value.rstrip()) :]
        while cursor.skips(self.before_key):
            key = cursor.name()
            cursor.expect(self.before_value)
            text = cursor.text[cursor.at : (end := cursor.text.index(tag, cursor.at))]
            cursor.at = end + len(tag)
            cursor.expect(after)
            arguments[key] = _typed(
                text.removeprefix(leading).removesuffix(padding), schemas.get(key)
            )
        return new_call(name, arguments)


def is_bare(schema: object) -> bool:
    """Whether the schema takes any string, or one from a list."""
    if not isinstance(schema, dict) or schema.keys() - REMARKS - {"type", "enum"}:
        return False
    listed = schema.get("enum", [""])
    are_strings = isinstance(listed, list) and listed and all(isinstance(x, str) for x in listed)
    return schema.get("type") == "string" and bool(are_strings)


def _typed(text: str, schema: object) -> Any:
    if is_bare(schema):
        return text
    try:
        value = _json_or_literal(Cursor(text), r"\s*\Z")
    except ValueError:
        return text
    kinds = _types(schema)
    is_string = "string" in kinds and kinds <= {"string", "null"}
    is_null = value is None and "null" in kinds
    return text if is_string and not isinstance(value, str) and not is_null else value


def _types(schema: object) -> set[str]:
    """The types that a schema names, also in its alternatives."""
    if not isinstance(schema, dict):
        return {"any"}
    if isinstance(choices := schema.get("anyOf"), list):
        return set().union(*map(_types, choices))
    named = schema.get("type", "any")
    return set(map(str, named)) if isinstance(named, list) else {str(named)}


Syntax = Objects | Named | Python | Tagged


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """The markup around the calls of one message."""

    opening: str
    syntax: Syntax
    between: str | None
    """None where a message has only one call."""
    closing: str

    def read(self, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        """The calls that follow. It stops before one that is malformed or cut off."""
        calls: list[ToolCall] = []
        start = cursor.at
        while cursor.skips((self.between or ";") if calls else self.opening):
            try:
                calls.append(self.syntax.read(cursor, tools))
            except ValueError:
                break
            start = cursor.at
        cursor.at = start
        if calls and (self.between or self.closing).startswith(cursor.text[start:]):
            cursor.at = len(cursor.text)  # the answer was cut within the markup
        for piece in PIECE.findall(self.closing) if calls else ():
            cursor.skips(piece)  # a model may leave some out
        return calls

    def variants(self) -> list[CallFormat]:
        """Models also put several objects between one pair of tags, as a list."""
        if not isinstance(self.syntax, Objects) or self.opening.rstrip().endswith("["):
            return [self]
        return [self, CallFormat(self.opening + "[", self.syntax, ",", "]" + self.closing)]

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Only the formats of templates that write no calls themselves are written."""
        assert isinstance(self.syntax, Objects | Python) and self.between is not None
        spelled = (self.syntax.write(*call) for call in calls)
        return self.opening + self.between.join(spelled) + self.closing


TAGGED_JSON = CallFormat(
    "<tool_call>\n", Objects(), "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
)
"""Hermes's and Qwen's format, which a model without one of its own is also told to use."""
