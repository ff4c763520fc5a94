"""The options of one request, checked as far as they can be without a model."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypedDict

from onnxjit.errors import InvalidArgument, WrongType

Schema = Mapping[str, Any] | str | bool


class OptionNames(TypedDict, total=False):
    """The arguments of `Options`, for the functions that pass them on."""

    max_new_tokens: int | None
    temperature: float | None
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[Any, float] | None
    stop: str | Iterable[str] | None
    stop_tokens: Iterable[int] | None
    logprobs: int | None
    schema: Schema | None
    grammar: str | None
    regex: str | None
    scope: Hashable


class Options:
    def __init__(
        self,
        *,
        max_new_tokens: int | None = 256,
        temperature: float | None = None,
        top_k: int = 0,
        top_p: float = 1,
        min_p: float = 0,
        seed: int | None = None,
        repetition_penalty: float = 1,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        logit_bias: Mapping[Any, float] | None = None,
        stop: str | Iterable[str] | None = None,
        stop_tokens: Iterable[int] | None = None,
        logprobs: int | None = None,
        schema: Schema | None = None,
        grammar: str | None = None,
        regex: str | None = None,
        scope: Hashable = None,
    ) -> None:
        self.max_new_tokens = _optional_count("max_new_tokens", max_new_tokens)
        self.top_k, self.top_p = count_of("top_k", top_k), _number(top_p)
        _require(0 < self.top_p <= 1, "top_p", "above 0 and at most 1", top_p)
        self.min_p = _number(min_p)
        _require(0 <= self.min_p <= 1, "min_p", "from 0 to 1", min_p)
        self.truncates = bool(self.top_k or self.top_p < 1 or self.min_p)
        self.temperature = _number(int(self.truncates) if temperature is None else temperature)
        _require(0 <= self.temperature < math.inf, "temperature", "a number from 0 on", temperature)
        self.seed = _optional_count("seed", seed)

        self.repetition_penalty = penalty = _number(repetition_penalty)
        _require(
            1e-9 < penalty < 1e9, "repetition_penalty", "between 1e-9 and 1e9", repetition_penalty
        )
        self.presence_penalty = _offset("presence_penalty", presence_penalty)
        self.frequency_penalty = _offset("frequency_penalty", frequency_penalty)
        self.logit_bias = _biases({} if logit_bias is None else logit_bias)

        self.stop, self.stop_tokens = _stop_strings(() if stop is None else stop), stop_tokens
        if isinstance(logprobs, bool):  # as OpenAI's chat has it
            logprobs = 0 if logprobs else None
        self.logprobs = _optional_count("logprobs", logprobs)
        self.schema, self.grammar, self.regex = schema, grammar, regex
        given = [x for x in ("schema", "grammar", "regex") if getattr(self, x) is not None]
        if given[1:]:
            raise InvalidArgument(f"Give only one of {' and '.join(given)}.")
        self.constrains = bool(given)
        for name, text in (("grammar", grammar), ("regex", regex)):
            _require(isinstance(text, str | None), name, "a string", text)
        try:
            hash(scope)
        except TypeError:
            raise WrongType(f"scope must be hashable, not {type(scope)}.") from None
        self.scope = scope


def count_of(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < 0:
        raise InvalidArgument(f"{name} must be a whole number from 0 on, not {given!r:.80}.")
    return int(given)


def _optional_count(name: str, given: object) -> int | None:
    return None if given is None else count_of(name, given)


def _require(holds: bool, name: str, what: str, given: object) -> None:
    if not holds:
        raise InvalidArgument(f"{name} must be {what}, not {given!r:.80}.")


def _number(given: object) -> float:
    try:
        return float(given) if isinstance(given, numbers.Real) else math.nan
    except OverflowError:
        return math.nan


def _offset(name: str, given: object) -> float:
    _require(abs(_number(given)) < 1e30, name, "a finite number", given)
    return _number(given)


def _biases(given: object) -> dict[int, float]:
    """JSON can only have the ids as strings."""
    if not isinstance(given, Mapping):
        raise WrongType(f"logit_bias must map token ids to numbers, not be {type(given)}.")
    biases = {}
    for key, bias in given.items():
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = count_of("Each key of logit_bias", int(key) if is_spelled else key)
        is_ban = _number(bias) == -math.inf
        biases[token] = -math.inf if is_ban else _offset("Each value of logit_bias", bias)
    return biases


def _stop_strings(given: object) -> tuple[str, ...]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    strings: tuple[Any, ...] = tuple(given) if is_several else (given,)  # type: ignore[arg-type]
    for x in strings:
        _require(isinstance(x, str) and x != "", "Each stop", "a string that is not empty", x)
    return strings
