"""Tells a table's titles from its values, and finds the columns that are named after inputs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from onnxjit.cli.feeds.numerals import is_number, is_text
from onnxjit.cli.feeds.rows import Row
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port

_LIKE_A_VALUE = re.compile(r"(?is)\W*\d.*|\W{1,2}|[#<]?n/?a>?|null|none|missing|unknown|#\S+[!?]")
"""A cell that holds a value or stands for a missing one, although it cannot be read."""


def _has_values(row: Row) -> bool:
    """Whether half of a row's cells look like values. So a label or a typing error is no title."""
    filled = [cell.strip() for cell in row.cells if cell.strip()]
    values = sum(is_number(cell) or bool(_LIKE_A_VALUE.fullmatch(cell)) for cell in filled)
    return bool(filled) and 2 * values >= len(filled)


def counts_from_zero(cells: Sequence[str]) -> bool:
    """Whether the cells are the `0,1,2` that pandas writes for columns without names."""
    return [cell.strip() for cell in cells] == [str(n) for n in range(len(cells))]


def split_titles(rows: Sequence[Row]) -> tuple[Row | None, Sequence[Row]]:
    """The header of a table of numbers, if it has one, and the rows below all its titles."""
    start = next((n for n, row in enumerate(rows) if _has_values(row)), None)
    if start is None:
        raise InvalidArgument("it has no values.")
    first, below = rows[start], [row for row in rows[start + 1 :] if row.width]
    is_indexed = below and not first.cells[0] and below[0].cells[0]
    if is_indexed and counts_from_zero(first.cells[1 : first.width]):
        return first, rows[start + 1 :]
    width = max(row.width for row in (first, *below))
    titles = [n for n in range(start) if rows[n].width]
    if not titles:
        return None, rows
    if not (wide := [n for n in titles if rows[n].width >= width]):
        _check_is_caption(rows[titles[-1]], [first, *below], width)
        return None, rows[start:]
    header = rows[wide[-1]]
    for cell in filter(is_number, header.cells):
        raise InvalidArgument(
            f"line {header.line} has both text and the number {cell.strip()[:40]}, so it may be "
            "titles or values. If it is titles, start it with '# '."
        )
    return header, rows[wide[-1] + 1 :]


def _check_is_caption(title: Row, values: Sequence[Row], width: int) -> None:
    """Too few titles are what a decimal comma, a thousands separator or a row label leaves."""
    if len(title.cells) >= len(values[0].cells):  # a spreadsheet has padded it
        return
    groups = (cell for row in values for cell in row.cells[1 : row.width])
    if 2 * title.width >= width or all(re.fullmatch(r"\d{3}(\.\d*)?", x) for x in groups):
        row = next(x for x in values if x.width == width)
        raise InvalidArgument(
            f"line {row.line} has {width} cells, and line {title.line} has titles for "
            f"{title.width}. If a separator stands inside a number, write it like -1234.5. "
            f"Otherwise give each column a title, or start line {title.line} with '# '."
        )


def named_columns(rows: Sequence[Row], ports: Sequence[Port]) -> tuple[int, dict[int, Port]]:
    """The position of the row whose titles name inputs, and the input of each such column."""
    for position, row in enumerate(rows):
        if _has_values(row) and not any(map(is_text, ports)):
            break
        if not (named := _named(row, ports)):
            continue
        has_text = any(map(is_text, named.values()))
        above = rows[:position]
        if all(x.width < row.width if has_text else not _has_values(x) for x in above):
            return position, named
    return 0, {}


def _named(row: Row, ports: Sequence[Port]) -> dict[int, Port]:
    """The `x` of `x,y,z` is not the whole of an input `x` that has room for several columns."""
    exact = {port.name: port for port in ports}
    loose = {_folded(port.name): port for port in ports}
    named = {}
    for column, title in enumerate(cell.strip() for cell in row.cells):
        port = exact.get(title) or (loose.get(_folded(title)) if len(loose) == len(ports) else None)
        if title and port and columns_of(port) in (1, None):
            named[column] = port
    is_clear = len(set(named.values())) > 1 or row.width == 1
    if not is_clear and any(map(_may_take_a_row, named.values())):
        return {}
    _check_unique(row, named.values())
    return named


def _may_take_a_row(port: Port) -> bool:
    """Whether a row of several values would fit an input that a column fits too."""
    last = port.shape[-1] if port.shape else 1
    return columns_of(port) is None or (isinstance(last, int) and last > 1)


def _check_unique(row: Row, ports: Iterable[Port]) -> None:
    seen = set()
    for port in ports:
        if port in seen:
            raise InvalidArgument(f"line {row.line} has two columns for input {port.name!r}.")
        seen.add(port)


def _folded(name: str) -> str:
    """Converters replace what a name may not hold, such as spaces, with underscores."""
    return re.sub(r"\W", "_", name.casefold())


def columns_of(port: Port) -> int | None:
    """The values that an input has in each row, or None if it leaves that open."""
    if port.shape is not None and len(port.shape) < 2:
        return 1
    return port.shape[-1] if port.shape and isinstance(port.shape[-1], int) else None
