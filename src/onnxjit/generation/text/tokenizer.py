"""Turns text into tokens, and a stream of tokens into whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.special_tokens import SpecialTokens

EXTRA = "needs further packages: pip install 'onnxjit[generate]'"

_REPLACEMENT = "\ufffd"
"""What a decoder writes for the bytes of a character that is not whole."""


class Tokenizer:
    """A folder's `tokenizer.json`, with the tokens that its configuration adds. It neither pads nor
    truncates."""

    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ImportError:
            raise Fail(f"Text {EXTRA}") from None
        if (text := folder.text("tokenizer.json")) is None:
            raise NoSuchFile(f"{folder} has no tokenizer.json, so the prompt must be token ids.")
        special = SpecialTokens(folder)
        try:
            self._tokenizer, known = _ready(draft := tokenizers.Tokenizer.from_str(text))
            if lacking := _lacking(known, special):
                draft.add_tokens([tokenizers.AddedToken(x, **how) for x, how in lacking.items()])
                self._tokenizer, _ = _ready(draft)
        except Exception as error:  # the library raises no narrower kind
            raise folder.unreadable("tokenizer.json", error) from error
        end = special.named.get("eos_token")
        self.end_tokens = frozenset([self._tokenizer.token_to_id(end)] if end else [])
        """The id of the configuration's `eos_token`, if it names one."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is no valid Unicode: {error}.") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields what the tokens add to the prompt's text."""
        stream = TextStream(self, prompt)
        yield from filter(None, map(stream.add, tokens))
        if rest := stream.end():
            yield rest

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


class TextStream:
    """The text that tokens add to a prompt, in whole characters.

    A token's text depends on those before it, so each piece is decoded after the last one,
    which starts at a whole character. The library's own stream takes no prompt in its older
    releases, and keeps back an end that is no whole character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._text, self._before = tokenizer.text, prompt
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        self._pending.append(token)
        if not (piece := self._added()) or piece.endswith(_REPLACEMENT):
            return ""
        self._before, self._pending = self._pending, []
        return piece

    def end(self) -> str:
        return self._added() if self._pending else ""

    def _added(self) -> str:
        known, text = self._text(self._before), self._text(self._before + self._pending)
        # Under byte fallback, one stray byte spoils a whole run of bytes, back into `before`.
        return text[len(known) :] if text.startswith(known) else self._text(self._pending)


def _ready(draft: Any) -> tuple[Any, Iterable[Any]]:
    """What encodes, and its added tokens. From release 1 of the library on, that is compiled."""
    if hasattr(draft, "compile"):
        draft.padding = draft.truncation = None
        return (compiled := draft.compile()), compiled.added_tokens.values()
    draft.no_padding()
    draft.no_truncation()
    return draft, draft.get_added_tokens_decoder().values()


def _lacking(known: Iterable[Any], special: SpecialTokens) -> dict[str, dict[str, Any]]:
    """The configuration's tokens that the tokenizer does not have, or has with other flags."""
    have = {token.content: token for token in known}
    changed = {
        text: flags
        for text, flags in special.added.items()
        if text not in have or any(getattr(have[text], x) != flags[x] for x in flags)
    }
    there = have.keys() | changed.keys()
    return changed | {text: flags for text, flags in special.required.items() if text not in there}
