"""Reads the numbers of text files, without passing a whole number through a float."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array

_WORDS = {"true": "1", "false": "0"}
_INT64, _UINT64 = range(-(2**63), 2**63), range(2**64)


def is_float(port: Port) -> bool:
    return port.dtype is not None and "float" in port.dtype.name


def is_text(port: Port) -> bool:
    return port.dtype is not None and port.dtype.kind == "O"


def _read(text: str) -> tuple[float, str]:
    """The nearest float, and the numeral as Python spells it. Other text raises `ValueError`."""
    text = text.replace("_", "?")  # 2024_01 is a name, except in Python
    try:
        return float(text), text
    except ValueError:
        text = _WORDS.get(text.strip().lower()) or text.replace("\N{MINUS SIGN}", "-")
        return float(text), text


def is_number(text: str) -> bool:
    try:
        return bool(_read(text))
    except ValueError:
        return False


class Reader:
    """Reads numerals for one input, in the widest type of its kind."""

    def __init__(self, port: Port) -> None:
        self._port, self._range = port, _UINT64 if port.dtype == np.uint64 else _INT64
        self._is_whole = port.dtype is not None and not is_float(port) and port.dtype.kind != "c"

    def number(self, text: str) -> float:
        """A `ValueError` says what is wrong with the text."""
        try:
            rounded, text = _read(text)
        except ValueError:
            raise ValueError(
                "is no number. Write numbers like -1234.5, and a missing one as nan"
            ) from None
        if not self._is_whole:
            if not math.isinf(rounded) or "inf" in text.lower():
                return rounded
        else:
            with contextlib.suppress(InvalidOperation):  # NaN has no order
                exact = Decimal(text)
                if self._range.start <= exact < self._range.stop and exact == int(exact):
                    return int(exact)
        raise ValueError(f"input {self._port.name!r}, a {self._port.type}, cannot hold")

    def array(self, numbers: Sequence[float]) -> Array:
        if not self._is_whole:
            return np.array(numbers, np.float64)
        return np.array(numbers, np.int64 if self._range is _INT64 else np.uint64)


class Marks:
    """One way to write numbers: a decimal mark, and the marks that may part their thousands."""

    def __init__(self, decimal: str, thousands: str) -> None:
        whole = rf"\d*|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+"
        self.reads = re.compile(rf"[-+−]?({whole})([{decimal}]\d*)?([eE][-+]?\d+)?").fullmatch
        self._table = str.maketrans(decimal, ".", thousands)

    def plain(self, text: str) -> str:
        return text.translate(self._table) if self.reads(text) else text


_MARKS = Marks(".", ","), Marks(",", ".\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")


def marks_of(cells: Sequence[tuple[int, str]]) -> Marks | None:
    """The one way that reads all numbers of a table, given with their lines, if any has a comma."""
    commas = [x for x in cells if "," in x[1] and any(marks.reads(x[1]) for marks in _MARKS)]
    if not commas:
        return None
    shown: dict[Marks, tuple[int, str]] = {}  # a cell that only this way reads
    for line, text in cells:
        if len(ways := [marks for marks in _MARKS if marks.reads(text)]) == 1:
            shown.setdefault(ways[0], (line, text))
    if len(shown) == 1:
        return next(iter(shown))
    if shown:
        (other, point), (line, text) = map(shown.__getitem__, _MARKS)
        cause = f"has a decimal comma, unlike the {point[:40]!r} of line {other}"
    else:
        (line, text), cause = commas[0], "may have a decimal comma or a thousands separator"
    raise refusal(f"line {line}", text, f"{cause}. Write numbers like -1234.5")


def refusal(place: str, text: str, cause: object) -> InvalidArgument:
    return InvalidArgument(f"{place} has {text[:40]!r}, which {cause}.")
