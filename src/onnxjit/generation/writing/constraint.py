"""Lets a sampler pick only the tokens that a grammar allows, through llguidance."""

from __future__ import annotations

import json
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np

from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.grammar import Grammar
from onnxjit.generation.writing.sampling import Sampler, best_of
from onnxjit.plan.records import Array

_SPECIAL = b"\xff"
"""llguidance takes a token whose bytes begin so for one that no text matches."""


_MOST_DIGITS = 20
"""JSON sets no limit, and a small model may repeat a digit for ever. 64 bits need no more."""


class _Spellings(SimpleNamespace):
    """A tokenizer as llguidance wants it, which also calls it to encode."""

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = self.encode(text.decode(errors="replace"), add_special_tokens=False)
        return ids


class Vocabulary:
    """The tokens' bytes as a trie, which takes a while to build."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.size = size = tokenizer.size()
        tokens = [
            _SPECIAL + text if token in tokenizer.special or not text else text
            for token, text in enumerate(map(tokenizer.spelling, range(size)))
        ]
        self.digits = {token: len(text) for token, text in enumerate(tokens) if text.isdigit()}
        self.letter = [tokens.index(b"x")] if b"x" in tokens else []
        """Where this token fits, digits are a part of a string."""
        # Each request has its own stop tokens, so llguidance gets one that no model writes.
        spellings = _Spellings(tokens=[*tokens, _SPECIAL + b"<end>"], encode=tokenizer.encode)
        spellings.eos_token_id, spellings.bos_token_id = size, None
        self._trie = llguidance.LLTokenizer(llguidance.TokenizerWrapper(spellings))

    def constraint(self, grammar: Grammar, stop_tokens: frozenset[int]) -> Constraint:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        source = json.dumps({"grammars": grammar.parts()})
        matcher = llguidance.LLMatcher(self._trie, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # only this finds that no text fits
        if matcher.is_error():
            raise InvalidArgument(f"Cannot use {grammar.subject}: {_cause(matcher)}")
        return Constraint(matcher, self, stop_tokens, grammar.is_json)


class Constraint:
    """A place in a grammar. A stop token ends the text only where the grammar could end."""

    def __init__(
        self, matcher: Any, vocabulary: Vocabulary, stop_tokens: frozenset[int], is_json: bool
    ) -> None:
        self._matcher, self._vocabulary, self._stop_tokens = matcher, vocabulary, stop_tokens
        self._is_json, self._digits = is_json, 0

    def copy(self) -> Constraint:
        """Of a constraint that has not advanced."""
        matcher = self._matcher.deep_copy()
        return Constraint(matcher, self._vocabulary, self._stop_tokens, self._is_json)

    def is_complete(self) -> bool:
        """Whether nothing can follow."""
        return bool(self._matcher.is_stopped())

    def advance(self, sampler: Sampler, logits: Array) -> int | None:
        """Picks a token that fits and moves past it, or returns None for a stop token.

        A free pick, with a pick among the allowed tokens in place of one that does not fit, has
        the distribution of the latter alone. So most steps need no mask. That does not hold if
        the sampler cuts the distribution's tail.
        """
        if self.is_complete():  # the grammar holds only the empty text
            return None
        ends_number = self._digits >= _MOST_DIGITS and self._is_in_number()
        if sampler.truncates or ends_number or not self._allows(token := sampler.pick(logits)):
            token = _pick_among(self._allowed(logits.size, ends_number), sampler, logits)
        if self._stops_at(token):
            return None
        self._matcher.consume_token(token)
        self._check()
        more = self._vocabulary.digits.get(token)
        self._digits = self._digits + more if more else 0
        return token

    def _is_in_number(self) -> bool:
        return self._is_json and not self._matcher.validate_tokens(self._vocabulary.letter)

    def _stops_at(self, token: int) -> bool:
        return token in self._stop_tokens and self._matcher.is_accepting()

    def _allows(self, token: int) -> bool:
        if self._stops_at(token):
            return True
        return token < self._vocabulary.size and self._matcher.validate_tokens([token]) == 1

    def _allowed(self, size: int, ends_number: bool) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(bool)
        allowed[self._vocabulary.size :] = False
        if self._matcher.is_accepting():
            allowed[[x for x in self._stop_tokens if x < size]] = True
        if ends_number:
            others = allowed.copy()
            others[[x for x in self._vocabulary.digits if x < size]] = False
            return others if others.any() else allowed
        return allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Fail(f"The grammar cannot go on: {_cause(self._matcher)}")


def _pick_among(allowed: Array, sampler: Sampler, logits: Array) -> int:
    best_of(logits)  # the mask must not hide a NaN
    if np.count_nonzero(allowed) > logits.size // 2:
        scores, tokens = logits.copy(), None
        scores[(~allowed).nonzero()[0]] = -np.inf
    else:
        scores = logits.take(tokens := allowed.nonzero()[0])
    if scores.max(initial=-np.inf) == -np.inf:
        raise Fail("The model can write none of the tokens that the grammar allows next.")
    picked = sampler.pick(scores)
    return picked if tokens is None else int(tokens[picked])


def _cause(matcher: Any) -> str:
    if (error := matcher.get_error()).startswith("NoExtension"):
        return "no text fits it."
    return printable(" ".join(error.removesuffix("<non-verbose/>").split()))[:400]
