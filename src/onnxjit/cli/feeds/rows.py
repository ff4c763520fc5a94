"""Cuts a text table into rows of cells with Python's `csv`, and finds its separator."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from onnxjit.cli.feeds.numerals import is_number
from onnxjit.errors import InvalidArgument

_SAMPLE = 50
"""The lines from which the separator of numbers is found."""


class Row(NamedTuple):
    line: int
    cells: list[str]
    """It is empty for a blank line."""
    is_bare: bool
    """Whether the line has nothing but separators and spaces."""

    @property
    def width(self) -> int:
        """The count of cells, up to the last that is filled."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1].strip()), 0)


class Lines:
    """The lines of a table. A first line such as `sep=;`, as Excel reads it, names a separator."""

    def __init__(self, content: bytes) -> None:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidArgument("it is not text in UTF-8. Save it in that encoding.") from None
        if not text.strip():
            raise InvalidArgument("it is empty.")
        text = text.replace("\r\r\n", "\r\n")  # as Python's `csv` writes to a text file on Windows
        named = re.match(r'\s*sep=([^\w"\r\n])(?=[\r\n])', text)
        self.separator = named[1] if named else None
        if named:
            text = text.replace(f"sep={named[1]}", "", 1)
        self._lines = list(enumerate(io.StringIO(text, newline=""), 1))

    def _without_comments(self) -> Iterator[tuple[int, str]]:
        """A spreadsheet's `#N/A` is no comment, since it has no space."""
        return (x for x in self._lines if not (x[1].startswith("# ") or x[1].rstrip() == "#"))

    def separator_of_numbers(self) -> str:
        """The separator that gives the most numbers. Titles are far from the lines that decide."""
        lines = [text for _, text in self._without_comments() if any(map(str.isdigit, text))]
        lines = lines or [text for _, text in self._without_comments()]
        sample = lines[len(lines) // 2 :][-_SAMPLE:]

        def numbers(separator: str) -> int:
            cells = (x for text in sample for x in text.split(separator, _SAMPLE)[:_SAMPLE])
            bare = (re.sub(r'^"(.*)"$', r"\1", x.strip()) for x in cells)
            return sum(is_number(re.sub("[,.\xa0\u202f]", "", x)) for x in bare)

        for separator in (max("\t;,|", key=numbers), " "):  # titles and labels have spaces too
            if numbers(separator) > numbers("\n"):
                return separator
        return next((x for x in "\t;," if any(x in text for text in sample)), "\t")

    def rows(self, separator: str, has_comments: bool) -> Iterator[Row]:
        number, text = 0, ""

        def texts() -> Iterator[str]:
            nonlocal number, text
            for number, text in self._without_comments() if has_comments else self._lines:  # noqa: B007
                yield text

        try:
            for cells in csv.reader(
                texts(), delimiter=separator, skipinitialspace=True, strict=True
            ):
                is_bare = not text.replace(separator, "").strip()
                yield Row(number, [] if is_bare and len(cells) < 2 else cells, is_bare)
        except csv.Error as error:
            raise InvalidArgument(f"line {number} is not CSV: {error}.") from None


def body_of(rows: Iterable[Row]) -> tuple[list[Row], list[Row]]:
    """The rows that hold values, and those of bare separators that a spreadsheet left below."""
    rows = list(rows)
    end = next((n for n in range(len(rows), 0, -1) if not rows[n - 1].is_bare), 0)
    body = [row for row in rows[:end] if row.cells]
    if not body:
        raise InvalidArgument("it has no values.")
    if all(len(row.cells) == 1 for row in body):
        for row in (x for x in rows[:end] if not x.cells and x.line > body[0].line):
            raise InvalidArgument(
                f"line {row.line} is blank, which in a single column may be a gap or a missing "
                'value. Delete it, or write the value: nan for a number, or "" for a string.'
            )
    return body, [row for row in rows[end:] if row.cells]


def check_even(rows: Sequence[Row], width: int, line: int) -> None:
    """Every row must have as many cells as that of `line`. Empty ones after those do not count."""
    for row in rows:
        if not row.width <= width <= len(row.cells):
            count = row.width if row.width > width else len(row.cells)
            raise InvalidArgument(f"line {row.line} has {count} cells, and line {line} {width}.")
