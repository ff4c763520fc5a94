"""Jinja as chat templates expect it, which is as transformers sets it up."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import ext, nodes, parser, sandbox, utils


class _Generation(ext.Extension):
    """The tag that marks the assistant's words for training. It leaves the text as it is."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it for instances)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(utils.Namespace):
    """Its attributes cannot pose as the hooks that Python and Jinja look for on any object."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class TemplateLanguage(sandbox.ImmutableSandboxedEnvironment):
    """A template comes with the model, and so runs in Jinja's sandbox."""

    def __init__(self) -> None:
        extensions = [_Generation, ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _to_json
        self.globals["namespace"] = _Namespace
        self.globals["raise_exception"] = _refuse
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Through the class `dict`, a template could call the methods that change a message."""
        if isinstance(obj, type):
            return obj is dict and attr == "fromkeys"
        return super().is_safe_attribute(obj, attr, value)
