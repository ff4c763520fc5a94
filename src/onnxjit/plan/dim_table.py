"""Evaluates many dims at once, through one generated Python function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from onnxjit.plan.dims import Atom, Dim, atoms, terms

_SPELLING = {"div": "({}) // ({})", "min": "min({}, {})", "max": "max({}, {})"}


def compile_dims(dims: Iterable[Dim], symbols: Sequence[str]) -> Callable[..., list[int]]:
    """A function from the values of `symbols`, in order, to the values of `dims`.

    The source holds numbers and generated names only, never a symbol's own name.
    """
    dims = list(dims)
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
        else:
            value = _SPELLING[atom.kind].format(*map(spell, atom.args))
        names[atom] = f"a{len(names)}"
        lines.append(f"    {names[atom]} = {value}")
    lines.append(f"    return [{', '.join(map(spell, dims))}]")
    scope: dict[str, Callable[..., list[int]]] = {}
    exec("\n".join(lines), scope)
    return scope["table"]
