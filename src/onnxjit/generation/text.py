"""Turns text into tokens, and a stream of tokens into whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile
from onnxjit.generation.folder import Folder
from onnxjit.generation.special_tokens import SpecialTokens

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
