"""Writes a conversation as a prompt, with the model's own template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.special_tokens import SpecialTokens
from onnxjit.generation.text.tokenizer import EXTRA


class ChatTemplate:
    """A folder's template for a chat without tools."""

    def __init__(self, folder: Folder) -> None:
        try:
            from onnxjit.generation.text.template_language import TemplateLanguage
        except ImportError:
            raise Fail(f"A chat {EXTRA}") from None
        self._folder = folder
        source = _source(folder)
        names = {**SpecialTokens(folder).named, "tools": None, "documents": None}
        try:
            self._template = TemplateLanguage().from_string(source, names)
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


def _source(folder: Folder) -> str:
    """The template's own file, or else its entry for the tokenizer, or else for the processor."""
    for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
        if (text := folder.text(name)) is not None:
            return text
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if not (entry := folder.read(name).get("chat_template")):
            continue
        if isinstance(entry, list):
            entry = {str(x.get("name")): x.get("template") for x in entry if isinstance(x, dict)}
        if isinstance(source := entry.get("default") if isinstance(entry, dict) else entry, str):
            return source
        raise InvalidArgument(f"{name} in {folder} has no chat template with the name 'default'.")
    raise InvalidArgument(f"{folder} has no chat template. Give a prompt to continue.")
