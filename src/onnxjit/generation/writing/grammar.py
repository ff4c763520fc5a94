"""Writes the grammar of an answer in llguidance's Lark: its reasoning, then its text or calls."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from onnxjit.errors import InvalidArgument
from onnxjit.generation.text import calls
from onnxjit.generation.text.messages import Tool, as_json
from onnxjit.generation.text.replies import ReplyFormat
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.schemas import DEEPEST, prepared

_NO_FORCING = '%llguidance {"no_forcing": true}'
"""A mask then allows every token that fits, and not only the tokenizer's own choice."""

_ANY = "(?s:.*)"

_WORD = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\])*/?|[][(){}:]')
"""A string, a comment, a pattern, a bracket or a colon of Lark."""


class Grammar:
    """Each method that returns a string gives an expression, and adds the rules that it needs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Options | None,
        reply: ReplyFormat,
        tools: Sequence[Tool] = (),
        is_single: bool = False,
    ) -> None:
        """The answer is calls of these tools, or what the options describe. Options that describe
        nothing allow any text, also before the calls."""
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._inner: list[dict[str, Any]] = []
        self.is_json = not options or (options.grammar is None and options.regex is None)
        self.subject = "the tools' parameters"
        """What an error should blame."""
        is_free, choices, tag = bool(options and not options.constrains), [], ""
        if tools and (form := reply.calls):
            if is_free and form.opening and not reply.has_channels:
                opening, tag = self._until(form.opening), calls.first_tag(form.opening)
            else:
                opening = self._literal(form.opening)
            choices.append(f"{opening} {self._calls(form, tools, is_single)}")
        if options:
            text = self._no_call(tag, tools) if is_free else self._users(options)
            choices.append(f"{self._literal(reply.before_text)} {text}")
        self._start = f"start: {self._reasoning(reply)} ({' | '.join(choices)})"

    def parts(self) -> list[dict[str, Any]]:
        return [{"lark_grammar": "\n".join([_NO_FORCING, self._start, *self._rules])}, *self._inner]

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"rule{len(self._rules)}{attributes}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _nested(self, **source: Any) -> str:
        """Users' text goes into a grammar of its own, so an error shows only their lines."""
        self._inner.append({"name": f"part{len(self._inner)}", **source})
        return f"@{self._inner[-1]['name']}"

    def _users(self, options: Options) -> str:
        if options.grammar is not None:
            self.subject = "the grammar"
            if _depth_of_rules(text := as_json("grammar", options.grammar)) > DEEPEST:
                raise InvalidArgument(f"The grammar has over {DEEPEST:,} rules and brackets.")
            return self._nested(lark_grammar=text)
        if options.regex is not None:
            from llguidance import regex_to_lark

            self.subject = "the regex"
            pattern = regex_to_lark(as_json("regex", options.regex)) or "()"
            return self._nested(lark_grammar=f"start: /{pattern}/")
        self.subject = "the schema"
        return self._nested(json_schema=prepared(options.schema))

    def _literal(self, text: str) -> str:
        """Markup, whose added tokens must come whole."""
        added = self._tokenizer.added
        words, plain = [], ""
        for piece in calls.PIECE.findall(text):
            if piece in added:
                words += [_quoted(plain), f"<[{added[piece]}]>"]
            plain = "" if piece in added else plain + piece
        return " ".join(filter(None, [*words, _quoted(plain)]))

    def _until(self, markup: str) -> str:
        """Any text without the markup's first tag, and then the markup."""
        tag = calls.first_tag(markup)
        before, _, after = markup.partition(tag)
        if self._tokenizer.added.get(tag) not in self._tokenizer.special:
            text = self._rule(f"/{_ANY}/ {_quoted(tag)}", "[lazy]")
            return f"{text} {self._literal(after)}"
        return (
            f"{self._text_but(_ANY + _pattern(tag))} {self._literal(markup.removeprefix(before))}"
        )

    def _no_call(self, tag: str, tools: Sequence[Tool]) -> str:
        """Any text that neither holds the tag nor begins as a call without markup does."""
        names = "|".join(_pattern(tool.name) for tool in tools)
        unmarked = rf'[ \n]*(functools)?\[?[ \n]*\{{[ \n]*"name": ?"({names})"'
        return self._text_but(f"({unmarked}|{_ANY}{_pattern(tag)})" if tag else unmarked)

    def _text_but(self, start: str) -> str:
        """Any text that does not begin with this pattern."""
        self._rules.append(f"TEXT{len(self._rules)}: /{_ANY}/ & ~/{start}{_ANY}/")
        return f"TEXT{len(self._rules) - 1}"

    def _reasoning(self, reply: ReplyFormat) -> str:
        if not reply.reasoning:
            return ""
        opening, closing = reply.reasoning
        rest = self._until(closing) + ("" if reply.has_channels else r" /[ \n]{0,2}/")
        return rest if reply.is_reasoning else f"({self._literal(opening)} {rest})?"

    def _calls(self, form: calls.CallFormat, tools: Sequence[Tool], is_single: bool) -> str:
        """What follows the opening markup."""
        call = self._rule(" | ".join(self._call(form.syntax, tool) for tool in tools))
        is_single = is_single or form.between is None
        more = "" if is_single else f"({self._literal(form.between or '')} {call})*"
        return f"{call} {more} {self._literal(form.closing)}"

    def _call(self, syntax: calls.Syntax, tool: Tool) -> str:
        match syntax:
            case calls.Objects(key):
                head = f'{{"name": {_quoted(tool.name)}, {_quoted(key)}: '
                return f'{_quoted(head)} {self._arguments(tool)} "}}"'
            case calls.Named(middle):
                return f"{self._literal(tool.name + middle)} {self._arguments(tool)}"
            case calls.Python():
                items = {
                    key: f"{_quoted(key + '=')} {self._value(tool, schema)}"
                    for key, schema in tool.properties.items()
                }
                return f'{_quoted(tool.name + "(")} {self._in_order(tool, items, ", ")} ")"'
            case calls.Tagged():
                items = {key: self._tagged(syntax, tool, key) for key in tool.properties}
                head = self._literal(tool.name + syntax.after_name)
                return f"{head} {self._in_order(tool, items, '')}"

    def _arguments(self, tool: Tool) -> str:
        schema = {"type": "object"} | tool.parameters
        if not tool.properties and tool.is_flat:
            schema.setdefault("additionalProperties", False)
        return self._nested(json_schema=prepared(schema, tool.is_strict))

    def _value(self, tool: Tool, schema: Any) -> str:
        shared = {x: tool.parameters[x] for x in ("$defs", "definitions") if x in tool.parameters}
        whole = shared | schema if isinstance(schema, dict) else schema
        return self._nested(json_schema=prepared(whole, tool.is_strict))

    def _tagged(self, syntax: calls.Tagged, tool: Tool, key: str) -> str:
        """A string stands bare, unless only JSON's grammar can hold it to its schema."""
        head = self._literal(syntax.before_key + key + syntax.before_value)
        if not calls.is_bare(schema := tool.properties[key]):
            return f"{head} {self._value(tool, schema)} {self._literal(syntax.after_value)}"
        if "enum" not in schema:
            return f"{head} {self._until(syntax.after_value)}"
        choices = (self._literal(x + syntax.after_value) for x in schema["enum"])
        return f"{head} ({' | '.join(choices)})"

    def _in_order(self, tool: Tool, items: Mapping[str, str], separator: str) -> str:
        """The required arguments and any of the others, in the schema's order."""
        first = later = ""  # the arguments from some key on, without and with one before them
        for key in reversed(list(items)):
            here = self._rule(f"{items[key]} {later}")
            is_optional = key not in tool.required
            first = self._rule(f"{here} | {first}") if is_optional else here
            later = self._rule(f"{_quoted(separator)} {here}" + f" | {later}" * is_optional)
        return first


def _depth_of_rules(grammar: str) -> int:
    """A bound on the nesting along any chain of rules: each counts with its deepest brackets."""
    total = depth = deepest = 0
    for word in _WORD.findall(grammar):
        if word == ":":
            total, depth, deepest = total + deepest + 1, 0, 0
        depth += (word in "([{") - (word in ")]}")
        deepest = max(deepest, depth)
    return total + deepest


def _pattern(text: str) -> str:
    return re.escape(text).replace("/", r"\/")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
