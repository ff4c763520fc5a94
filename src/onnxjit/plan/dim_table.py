"""Evaluates many dims at once, through one generated Python function."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxjit.frozen import frozen
from onnxjit.plan import floats
from onnxjit.plan.dims import Atom, Dim, atoms, terms

_SPELLING = {"div": "({}) // ({})", "min": "min({}, {})", "max": "max({}, {})"}


@frozen()
class DimTable:
    """A list of dims, with the compiled function that evaluates them."""

    dims: tuple[Dim, ...]
    symbols: tuple[str, ...]
    bytecode: bytes

    @staticmethod
    def of(dims: Iterable[Dim], symbols: Sequence[str], known: Sequence[DimTable]) -> DimTable:
        """The table for these dims.

        Compiling it is a third of a warm load, so stored plans hold theirs.
        """
        wanted = tuple(dims), tuple(symbols)
        for table in known:
            if (table.dims, table.symbols) == wanted:
                return table
        return DimTable(*wanted, marshal.dumps(compile(_source(*wanted), "<dims>", "exec")))

    def function(self) -> Callable[..., list[int]]:
        """A function from the values of the symbols, in order, to those of the dims."""
        scope: dict[str, Any] = {"float_op": floats.apply}
        exec(marshal.loads(self.bytecode), scope)
        table: Callable[..., list[int]] = scope["table"]
        return table


def _source(dims: Sequence[Dim], symbols: Sequence[str]) -> str:
    """The function's source.

    It holds only numbers and generated names, never a symbol's own name.
    """
    position = {name: index for index, name in enumerate(symbols)}
    names: dict[Atom, str] = {}

    def spell(dim: Dim) -> str:
        products = [
            "*".join([str(scale)] * (scale != 1 or not factors) + [names[a] for a in factors])
            for factors, scale in terms(dim)
        ]
        # Python's compiler recurses once for each `+`.
        return f"sum([{', '.join(products)}])" if len(products) > 64 else "+".join(products) or "0"

    lines = ["def table(*sizes):"]
    for atom in atoms(dims):
        if atom.kind == "symbol":
            value = f"sizes[{position[atom.name]}]"
        elif atom.kind == "float":
            value = f"float_op({atom.name!r}, {', '.join(map(spell, atom.args))})"
        else:
            value = _SPELLING[atom.kind].format(*map(spell, atom.args))
        names[atom] = f"a{len(names)}"
        lines.append(f"    {names[atom]} = {value}")
    lines.append(f"    return [{', '.join(map(spell, dims))}]")
    return "\n".join(lines)
