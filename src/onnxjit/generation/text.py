"""Turns text into tokens, and a stream of tokens into whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile, printable
from onnxjit.generation.folder import Folder

EXTRA = "needs further packages: pip install 'onnxjit[generate]'"

_REPLACEMENT = "\ufffd"
"""What a decoder writes for the bytes of a character that is not whole."""


class Tokenizer:
    """A folder's `tokenizer.json`, which neither pads nor truncates."""

    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ImportError:
            raise Fail(f"Text {EXTRA}") from None
        if not (path := folder.find("tokenizer.json")):
            raise NoSuchFile(f"{folder} has no tokenizer.json, so the prompt must be token ids.")
        try:
            self._tokenizer = _ready(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))
        except Exception as error:  # the library raises no narrower kind
            cause = printable(str(error))[:200]
            raise InvalidArgument(f"Cannot read tokenizer.json in {folder}: {cause}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is no valid Unicode: {error}.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields what the tokens add to the prompt's text.

        A token's text depends on those before it, so each piece is decoded after the last one,
        which starts at a whole character. The library's own stream takes no prompt in its older
        releases, and keeps back an end that is no whole character.
        """
        before, pending = prompt, []
        for token in tokens:
            pending.append(token)
            if (piece := self._added(before, pending)) and not piece.endswith(_REPLACEMENT):
                yield piece
                before, pending = pending, []
        if pending and (piece := self._added(before, pending)):
            yield piece

    def _added(self, before: list[int], tokens: list[int]) -> str:
        known, text = self._text(before), self._text(before + tokens)
        # Under byte fallback, one stray byte spoils a whole run of bytes, back into `before`.
        return text[len(known) :] if text.startswith(known) else self._text(tokens)

    def _text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _ready(tokenizer: Any) -> Any:
    """From release 1 of the library on, a tokenizer is compiled before it is used."""
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
