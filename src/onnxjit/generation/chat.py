"""Writes a conversation as a prompt, with the model's own template."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.generation.folder import Folder
from onnxjit.generation.text import EXTRA


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class ChatTemplate:
    """A template comes with the model, and so runs in Jinja's sandbox."""

    def __init__(self, folder: Folder) -> None:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise Fail(f"A chat {EXTRA}") from None
        self._folder, config = folder, folder.read("tokenizer_config.json")
        path, source = folder.find("chat_template.jinja"), config.get("chat_template")
        if not path and not source:
            raise InvalidArgument(f"{folder} has no chat template. Give a prompt to continue.")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
        names: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": time.strftime}
        for name, token in config.items():
            if name.endswith("_token"):
                names[name] = token.get("content") if isinstance(token, dict) else token
        try:
            if path:
                source = path.read_text("utf-8-sig")
            elif isinstance(source, list):
                source = {x["name"]: x["template"] for x in source}["default"]
            self._template = jinja.from_string(str(source), names)
        except Exception as error:
            raise self._failure(error) from error

    def prompt(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The text that asks for the assistant's next message."""
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception as error:  # a template is a program, and may raise anything
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> InvalidArgument:
        cause = printable(f"{type(error).__name__}: {error}")[:300]
        return InvalidArgument(f"The chat template in {self._folder} fails with {cause}")
