"""Turns text into tokens, and a stream of tokens into whole characters."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.special_tokens import SpecialTokens

EXTRA = "needs further packages: pip install 'onnxjit[generate]'"

_REPLACEMENT = "\ufffd"
"""What a decoder writes for the bytes of a character that is not whole."""

_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(x): x for x in _PRINTING} | {
    chr(256 + place): x for place, x in enumerate(x for x in range(256) if x not in _PRINTING)
}
"""The byte that each character of a byte-level vocabulary stands for."""


class Tokenizer:
    """A folder's `tokenizer.json`, with the tokens that its configuration adds. It neither pads nor
    truncates."""

    def __init__(self, folder: Folder, ignored: str = "", exact: Collection[str] = ()) -> None:
        """It deletes `ignored` from a text once it has found the added tokens in `exact`."""
        try:
            import tokenizers
        except ImportError:
            raise Fail(f"Text {EXTRA}") from None
        if (text := folder.text("tokenizer.json")) is None:
            raise NoSuchFile(f"{folder} has no tokenizer.json, so the prompt must be token ids.")
        special = SpecialTokens(folder)
        try:
            text = _ignoring(text, ignored, exact) if ignored else text
            self._tokenizer, known = _ready(draft := tokenizers.Tokenizer.from_str(text))
            if lacking := _lacking(known.values(), special):
                lacking |= {x: lacking[x] | {"normalized": False} for x in exact if x in lacking}
                draft.add_tokens([tokenizers.AddedToken(x, **how) for x, how in lacking.items()])
                self._tokenizer, known = _ready(draft)
        except Exception as error:  # the library raises no narrower kind
            raise folder.unreadable("tokenizer.json", error) from error
        self.added: dict[str, int] = {token.content: n for n, token in known.items()}
        self.special: dict[int, str] = {n: x.content for n, x in known.items() if x.special}
        """The added tokens that are no text."""
        end = special.named.get("eos_token")
        self.end_tokens = frozenset([self._tokenizer.token_to_id(end)] if end else [])
        """The id of the configuration's `eos_token`, if it names one."""

    def encode(
        self, text: str, add_special_tokens: bool = True, most: int | None = None
    ) -> list[int]:
        """A text of more than twice `most` tokens may be given up, with that many or more."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is no valid Unicode: {error}.") from None
        length = len(text) if most is None else 16 * most + 1024
        while True:
            ids = self._tokenizer.encode(text[:length], add_special_tokens=add_special_tokens).ids
            if most is None or length >= len(text) or len(ids) > 2 * most + 64:
                return list(ids)
            length *= 2

    def text(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def size(self) -> int:
        return max(self._tokenizer.get_vocab().values(), default=-1) + 1

    def spelling(self, token: int) -> bytes:
        """A token's bytes in the middle of a text. An id that has no token has none."""
        if token in self.special:
            return self.special[token].encode()
        anchor, known = self._anchor
        if _REPLACEMENT not in (text := self.text([*anchor, token]).removeprefix(known)):
            return text.encode()
        name = self._tokenizer.id_to_token(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTES.__getitem__, name)) if set(name) <= _BYTES.keys() else text.encode()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        """Decoders drop the space that begins a text, so a token is spelled after these."""
        return (tokens := self.encode("a", add_special_tokens=False)), self.text(tokens)


class TextStream:
    """The text that tokens add to a prompt, in whole characters.

    A token's text depends on those before it, so each piece is decoded after the last one,
    which starts at a whole character. The library's own stream takes no prompt in its older
    releases, and keeps back an end that is no whole character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], markup: str = "") -> None:
        """Special tokens add no text, except for those in `markup`."""
        self._text, self._special, self._markup = tokenizer.text, tokenizer.special, markup
        self._pending: list[int] = []
        count = 8
        while count < len(prompt) and not self._text(prompt[-count:]).strip(_REPLACEMENT):
            count *= 2
        self._before = prompt[-count:]

    def add(self, token: int) -> str:
        if (special := self._special.get(token)) is not None:
            return self.end() + special if special in self._markup else ""
        self._pending.append(token)
        if not (piece := self._added()) or piece.endswith(_REPLACEMENT):
            return ""
        self._before, self._pending = self._pending, []
        return piece

    def end(self) -> str:
        """The text of the bytes that wait for the rest of their character."""
        piece, self._pending = self._added() if self._pending else "", []
        return piece

    def _added(self) -> str:
        known, text = self._text(self._before), self._text(self._before + self._pending)
        # Under byte fallback, one stray byte spoils a whole run of bytes, back into `before`.
        return text[len(known) :] if text.startswith(known) else self._text(self._pending)


def _ignoring(text: str, ignored: str, exact: Collection[str]) -> str:
    description = json.loads(text)
    for token in description.get("added_tokens", ()):
        token["normalized"] &= token["content"] not in exact
    steps = [{"type": "Replace", "pattern": {"String": ignored}, "content": ""}]
    steps += filter(None, [description.get("normalizer")])
    return json.dumps(description | {"normalizer": {"type": "Sequence", "normalizers": steps}})


def _ready(draft: Any) -> tuple[Any, dict[int, Any]]:
    """What encodes, and its added tokens. From release 1 of the library on, that is compiled."""
    if hasattr(draft, "compile"):
        draft.padding = draft.truncation = None
        return (compiled := draft.compile()), compiled.added_tokens
    draft.no_padding()
    draft.no_truncation()
    return draft, draft.get_added_tokens_decoder()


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
