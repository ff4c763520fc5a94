"""Keeps the text of a control token in a message from becoming that token."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Collection
from typing import Any

import re2

from onnxjit.generation.folder import Folder
from onnxjit.generation.text.tokenizer import Tokenizer

_MARK = str(10**23 + secrets.randbelow(10**23))
"""Digits pass through whatever a template does to a string, and no user can guess these."""


class Escapes:
    """A mark goes into each such text, so that the tokenizer does not find it. A second tokenizer,
    loaded when the first mark occurs, then deletes the marks before it splits the words."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        self._folder, self._tokenizer = folder, tokenizer
        self._controls = {x for x in controls if x[1:] and not x.isdecimal()}
        # Python's own engine would try thousands of tokens in turn at each "<".
        self._pattern = re2.compile("|".join(map(re2.escape, sorted(self._controls))))

    def escaped(self, value: Any) -> Any:
        """Takes whatever JSON can hold."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        while self._controls and isinstance(value, str) and self._pattern.search(value):
            value = self._pattern.sub(lambda x: x[0][0] + _MARK + x[0][1:], value)
        return value

    def encode(self, text: str, most: int | None) -> list[int]:
        tokenizer = self._deleting if _MARK in text else self._tokenizer
        return tokenizer.encode(text, add_special_tokens=False, most=most)

    @functools.cached_property
    def _deleting(self) -> Tokenizer:
        return Tokenizer(self._folder, _MARK, self._controls)
