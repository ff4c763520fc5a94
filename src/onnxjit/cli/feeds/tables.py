"""Reads tensors from a CSV file, or from another text table."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from onnxjit.cli.feeds import numerals, titles
from onnxjit.cli.feeds.numerals import is_text
from onnxjit.cli.feeds.rows import Lines, Row, body_of, check_even
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array

SEPARATORS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
"""The suffixes of tables, each with the separator of its strings unless they show another."""

_TOP = 50
"""The rows among which titles that name inputs are looked for."""


class Table:
    def __init__(self, content: bytes, suffix: str, note: Callable[[str], None]) -> None:
        self._lines, self._suffix, self._note = Lines(content), suffix, note
        self._of_numbers = self._lines.separator or self._lines.separator_of_numbers()
        usual = [SEPARATORS[suffix], *"\t;," * (suffix != ".tsv")]
        self._of_strings = list(dict.fromkeys(self._lines.separator or usual))

    def tensors(
        self, ports: Sequence[Port], wanted: str | None
    ) -> Mapping[str, Callable[[Port], Array]]:
        """The columns by name, where titles name inputs, and otherwise all of it, named ""."""
        separator, position, named = self._find_names(ports)
        names = {column: port.name for column, port in named.items()}
        if not names or (wanted and wanted not in names.values()):
            return {"": self._whole}
        rows = list(self._lines.rows(separator, not any(map(is_text, named.values()))))
        header = rows[position]
        check_even(body := self._body(rows[position:])[1:], header.width, header.line)
        if not body:
            raise InvalidArgument("it has no values.")
        self._note(f"the columns go to the inputs that line {header.line} names")
        others = {x.strip(): n for n, x in enumerate(header.cells) if x.strip() and n not in names}
        return {
            name: partial(self._tensor, body, slice(n, n + 1))
            for name, n in (others | {name: n for n, name in names.items()}).items()
        }

    def _find_names(self, ports: Sequence[Port]) -> tuple[str, int, dict[int, Port]]:
        """The separator with which the most titles name inputs, their row, and those inputs."""
        tries = [(self._of_numbers, [x for x in ports if not is_text(x)], True)]
        if any(map(is_text, ports)):
            tries += [(separator, list(ports), False) for separator in self._of_strings]
        found = []
        for separator, candidates, has_comments in tries:
            top: list[Row] = []
            with contextlib.suppress(InvalidArgument):  # quotes may fit another separator
                top.extend(itertools.islice(self._lines.rows(separator, has_comments), _TOP))
            position, named = titles.named_columns(top, candidates)
            if has_comments or any(map(is_text, named.values())):
                found.append((separator, position, named))
        return max(found, key=lambda x: len(x[2]))

    def _whole(self, port: Port) -> Array:
        return self._strings(port) if is_text(port) else self._numbers(port)

    def _body(self, rows: Sequence[Row]) -> list[Row]:
        body, below = body_of(rows)
        if below:
            self._note(f"the empty rows at the end, from line {below[0].line}, are left out")
        return body

    def _strings(self, port: Port) -> Array:
        """Any text can be a value, so every row counts, and the input's shape picks a separator."""
        fitting = [x for x in self._of_strings if self._splits_to_fit(x, port)]
        usual = self._of_strings[0]
        if fitting and titles.columns_of(port) == 1 and usual not in fitting:
            fitting.append(usual)  # a single line may be one string, or list them all
        if len(fitting) > 1:
            raise InvalidArgument(
                f"its separator may be {fitting[0]!r} or {fitting[1]!r}. Put the strings in "
                f"quotes, or name the separator in a first line, such as sep={fitting[0]}"
            )
        body = self._body(list(self._lines.rows((*fitting, usual)[0], has_comments=False)))
        check_even(body, width := _width_of_strings(body, port), body[0].line)
        return self._tensor(body, slice(width), port)

    def _splits_to_fit(self, separator: str, port: Port) -> bool:
        try:
            body, _ = body_of(self._lines.rows(separator, has_comments=False))
            check_even(body, width := _width_of_strings(body, port), body[0].line)
        except InvalidArgument:
            return False
        return len(body[0].cells) > 1 and _shape_for(len(body), width, port) is not None

    def _numbers(self, port: Port) -> Array:
        rows = list(self._lines.rows(self._of_numbers, has_comments=True))
        header, below = titles.split_titles(rows)
        body = self._body([header, *below] if header else below)
        top = next(row for row in body if row.width)
        check_even(body, top.width, top.line)
        first = next(n for n in range(top.width) if any(x.cells[n].strip() for x in body))
        if not header and titles.columns_of(port) is None:
            first = 0  # with no titles and no width to go by, they may be missing values
        if header:
            body = body[1:]
            if not header.cells[first].strip():
                first += 1
                self._note("the first column has no title, and is left out as row labels")
        elif titles.counts_from_zero(top.cells[first : top.width]):
            count = sum(bool(row.cells) for row in below)
            body = body[count > 1 and _is_header(top, count, top.width - first, port) :]
        if not body:
            raise InvalidArgument("it has no values.")
        if any(row.width for row in rows if row.line < body[0].line):
            self._note(f"the titles are left out, and the values start on line {body[0].line}")
        if header and top.width - first > 1:
            shown = [cell.strip()[:20] for cell in header.cells[first : top.width][:8]]
            self._note(f"{port.name!r} takes the columns in the file's order, from {shown}")
        return self._tensor(body, slice(first, top.width), port)

    def _tensor(self, body: Sequence[Row], columns: slice, port: Port) -> Array:
        cells = [(row.line, cell) for row in body for cell in row.cells[columns]]
        if is_text(port):
            flat = np.array([cell for _, cell in cells], object)
        else:
            flat = _values([(line, cell.strip()) for line, cell in cells], port)
        size = f"{len(body)} rows of {(width := flat.size // len(body))} values"
        if (shape := _shape_for(len(body), width, port)) is None:
            raise InvalidArgument(
                f"its {size} do not fit input {port.name!r}, of shape {list(port.shape or ())}."
            )
        if len(shape) > 1 and shape != [len(body), width]:
            self._note(f"the {size} are taken as the shape {shape}")
        return flat.reshape(shape)


def _width_of_strings(body: Sequence[Row], port: Port) -> int:
    """Empty cells at the end of every row are strings, unless the input has no room for them."""
    filled, width = max(row.width for row in body), len(body[0].cells)
    return min(width, max(filled, titles.columns_of(port) or width))


def _is_header(row: Row, rows: int, columns: int, port: Port) -> bool:
    """Whether a first row of `0,1,2` is pandas' header. Only the input's shape can tell."""
    as_values, as_header = (_shape_for(n, columns, port) is not None for n in (rows, rows - 1))
    if as_values and as_header:
        raise InvalidArgument(
            f"line {row.line} counts from 0, as the titles that pandas makes up do, so it may be "
            "titles or values. If it is titles, delete it. If it is values, write its 0 as 0.0."
        )
    return as_header


def _values(cells: Sequence[tuple[int, str]], port: Port) -> Array:
    marks, reader, values = numerals.marks_of(cells), numerals.Reader(port), []
    for line, text in cells:
        if not text:
            raise InvalidArgument(
                f"line {line} has an empty cell. Write a missing number as nan, or delete the line."
            )
        try:
            values.append(reader.number(marks.plain(text) if marks else text))
        except ValueError as error:
            is_title = not values and not any(numerals.is_number(x) for n, x in cells if n == line)
            hint = ". If the line holds titles or units, start it with '# '" * is_title
            raise numerals.refusal(f"line {line}", text, f"{error}{hint}") from None
    return reader.array(values)


def _shape_for(rows: int, columns: int, port: Port) -> list[int] | None:
    """A row is an item of the batch, or a run along the last axis. A single row or column may
    also list all the values. Other tables stay as they are, since they may be transposed."""
    if port.shape is None:
        return [rows, columns]
    fixed = [size if isinstance(size, int) else -1 for size in port.shape]
    shapes = []
    if len(fixed) > 1:
        shapes += [[1] * (len(fixed) - 2) + [rows, columns], [rows, *fixed[1:]]]
        shapes += [[*fixed[:-1], columns]]
    if 1 in (rows, columns):
        shapes += [fixed, [1, *fixed[1:]]] if fixed else [[]]
    for shape in shapes:
        known = math.prod(size for size in shape if size >= 0)
        if shape.count(-1) == 1 and known:
            shape = [rows * columns // known if size < 0 else size for size in shape]
        agrees = all(want in (-1, size) for want, size in zip(fixed, shape, strict=True))
        if agrees and -1 not in shape and math.prod(shape) == rows * columns:
            return shape
    return None
