"""Finds and runs the template with which a model writes a conversation as a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.messages import Message
from onnxjit.generation.text.special_tokens import SpecialTokens
from onnxjit.generation.text.tokenizer import EXTRA


class ChatTemplate:
    def __init__(self, folder: Folder, source: str) -> None:
        try:
            from onnxjit.generation.text.template_language import TemplateLanguage
        except ImportError:
            raise Fail(f"A chat {EXTRA}") from None
        self._folder, self.source = folder, source
        names = {**SpecialTokens(folder).named, "tools": None, "documents": None}
        try:
            self._template = TemplateLanguage().from_string(source, names)
        except Exception as error:
            raise self._failure(error) from error

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """By default the text asks for the assistant's next message."""
        try:
            return self._template.render(
                {"add_generation_prompt": True} | variables | {"messages": messages}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> InvalidArgument:
        cause = printable(f"{type(error).__name__}: {error}")[:300]
        return InvalidArgument(f"The chat template in {self._folder} fails with {cause}")


def template_sources(folder: Folder) -> dict[str, str]:
    """The templates by name: their own files, or else the entry for the tokenizer, or else the one
    for the processor."""
    files = {
        "default": folder.text("additional_chat_templates/default.jinja")
        or folder.text("chat_template.jinja"),
        "tool_use": folder.text("additional_chat_templates/tool_use.jinja"),
    }
    found = {name: text for name, text in files.items() if text is not None}
    if "default" in found:
        return found
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if not (entry := folder.read(name).get("chat_template")):
            continue
        if isinstance(entry, list):
            entry = {str(x.get("name")): x.get("template") for x in entry if isinstance(x, dict)}
        named = entry if isinstance(entry, dict) else {"default": entry}
        if not isinstance(named.get("default"), str):
            raise InvalidArgument(
                f"{name} in {folder} has no chat template with the name 'default'."
            )
        return {key: text for key, text in named.items() if isinstance(text, str)} | found
    return {}
