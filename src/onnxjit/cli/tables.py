"""Reads a tensor from a CSV file, or from another text table."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.plan.records import Array

if TYPE_CHECKING:
    from onnxjit.plan.interface import Port

_Row: TypeAlias = tuple[int, list[str]]
"""A line's number, and its cells."""

_WORDS = {"true": 1, "false": 0}
_NO_TITLE = re.compile(r"(?i)\W*\d.*|[-+]?(nan|inf(inity)?)|true|false|#?n/?a|null|none|#\S+[!?]")
"""A cell that holds a value or stands for a missing one, even if it cannot be read."""


def number(text: str, is_float: bool) -> float:
    """Raises `ValueError` for text that is no number. A whole one keeps all of its digits."""
    if (text := text.strip().lower()) in _WORDS:
        return _WORDS[text]
    return int(text) if not is_float and re.fullmatch(r"[-+]?\d+", text) else float(text)


def is_float(port: Port) -> bool:
    return port.dtype is not None and "float" in port.dtype.name


def read_table(content: bytes, port: Port, note: Callable[[str], None]) -> Array:
    """Reads a table in the input's shape. Titles and the row numbers of pandas are left out."""
    if port.dtype is not None and port.dtype.kind == "O":
        return _shaped(np.array([cells for _, cells in _even(_rows(content, ","))], object), port)
    rows = _rows(content, None)
    start = next((i for i, (_, x) in enumerate(rows) if _has_values(x)), len(rows))
    start += _numbers_columns(rows[start:])
    titles, rows = rows[:start], _even(rows[start:])
    head = titles[-1:] if titles and len(titles[-1][1]) >= len(rows[0][1]) > 1 else []
    first = min(_leading_blanks(cells) for _, cells in _even([*head, *rows]))
    if titles:
        note(f"the titles are left out, and the values start on line {rows[0][0]}")
    if head and not head[0][1][first]:
        first += 1
        note("the first column has no title, and is left out as row labels")
    values = [[_cell(x, line, port) for x in cells[first:]] for line, cells in rows]
    return _shaped(np.array(values), port)


def _leading_blanks(cells: Sequence[str]) -> int:
    return next(index for index, cell in enumerate(cells) if cell)


def _rows(content: bytes, delimiter: str | None) -> list[_Row]:
    """The rows of a table, without blank lines and without empty cells at the end of a line."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgument("it is not text in UTF-8. Save it in that encoding.") from None
    if delimiter is None:
        text = re.sub(r"(?m)^#( [^\r\n]*)?(?=\r?$)", "", text)  # a spreadsheet's #N/A is no comment
        last = text.rstrip("\r\n ").rpartition("\n")[2]
        delimiter = next((x for x in ";\t,|" if x in last), " ")
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            rows += [(reader.line_num, cells)] * bool(cells)
    except csv.Error as error:
        raise InvalidArgument(f"line {reader.line_num} is not CSV: {error}.") from None
    return rows


def _has_values(cells: Sequence[str]) -> bool:
    """Whether a row is data and no title. A label or a typing error does not make it a title."""
    filled = [cell for cell in cells if cell]
    return 2 * sum(bool(_NO_TITLE.fullmatch(cell)) for cell in filled) >= len(filled)


def _numbers_columns(rows: Sequence[_Row]) -> bool:
    """Whether the first row is the `0,1,2` that pandas writes for columns without names."""
    if len(rows) < 2:
        return False
    (line, head), (_, below) = rows[:2]
    if not head[0] and head[1:] == [str(n) for n in range(len(head) - 1)]:
        return below[0] != ""
    if head == [str(n) for n in range(len(head))] and all("." in cell for cell in below):
        raise InvalidArgument(
            f"line {line} counts from 0, so it may be titles or values. Delete it, or write its "
            "values with a decimal point."
        )
    return False


def _even(rows: list[_Row]) -> list[_Row]:
    if not rows:
        raise InvalidArgument("it has no values.")
    first, width = rows[0][0], len(rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise InvalidArgument(f"line {line} has {len(cells)} cells, and line {first} {width}.")
    return rows


def _cell(text: str, line: int, port: Port) -> Any:
    try:
        return number(text, is_float(port))
    except ValueError:
        found = f"{text[:40]!r}, which is no number" if text else "an empty cell"
        raise InvalidArgument(
            f"line {line} has {found}. Write numbers like -1234.5, and a missing one as nan."
        ) from None


def _shaped(table: Array, port: Port) -> Array:
    """A row is an item of the batch, or a run along the last axis. A single row or column may
    also list all the values. Other tables stay as they are, since they may be transposed."""
    if port.shape is None:
        return table
    fixed = [size if isinstance(size, int) else -1 for size in port.shape]
    rows, columns = table.shape
    shapes = []
    if len(fixed) > 1:
        shapes += [[1] * (len(fixed) - 2) + [rows, columns], [rows, *fixed[1:]]]
        shapes += [[*fixed[:-1], columns]]
    if 1 in table.shape:
        shapes += [fixed, [1, *fixed[1:]]] if fixed else [[]]
    for shape in shapes:
        known = math.prod(size for size in shape if size >= 0)
        if shape.count(-1) == 1 and known:
            shape = [table.size // known if size < 0 else size for size in shape]
        agrees = all(want in (-1, size) for want, size in zip(fixed, shape, strict=True))
        if agrees and -1 not in shape and math.prod(shape) == table.size:
            return table.reshape(shape)
    raise InvalidArgument(
        f"its {rows} rows of {columns} values do not fit input {port.name!r}, of shape "
        f"{list(port.shape)}."
    )
