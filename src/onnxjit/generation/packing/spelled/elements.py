"""Works out one element of a tensor that depends only on sizes, for all sizes and indices at once.

The element is a linear formula in each of a few regions. A comparison cuts a region in two.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.interpreter import compute
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.generation.packing.draft import Refused
from onnxjit.generation.packing.spelled.linear import Linear, Region, holds, is_zero, split
from onnxjit.generation.packing.spelled.tables import Table
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

Index: TypeAlias = tuple[Linear, ...]
Piece: TypeAlias = tuple[Region, Linear]
Pieces: TypeAlias = Iterator[Piece]

_MOST_PIECES = 64
_ZERO = Linear()


class Unknown(Refused):
    def __init__(self, node: Node) -> None:
        origin = node.origin
        named = f"the input {node.op.name!r}" if isinstance(node.op, p.Input) else ""
        super().__init__(f"it cannot be shown what {named or repr(origin.name)} does to attention")


class _Nonlinear(Exception):
    """The node at hand has no formula."""


class Elements:
    def __init__(self, lengths: Mapping[str, Linear]) -> None:
        """`lengths` has the variable for each symbol of the shapes."""
        self._lengths = lengths
        self._known: dict[tuple[Node, Index, Region], list[Piece]] = {}
        self._tables: dict[tuple[Node, tuple[int | None, ...]], Table | None] = {}

    def of(self, node: Node, index: Index, region: Region) -> list[Piece]:
        """The element's formulas, whose regions make up the one given."""
        if (key := (node, index, region)) not in self._known:
            try:
                pieces = list(itertools.islice(self.pieces(node, index, region), _MOST_PIECES))
            except _Nonlinear:
                raise Unknown(node) from None
            if len(pieces) == _MOST_PIECES:
                raise Unknown(node)
            self._known[key] = pieces
        return self._known[key]

    def sizes(self, size: Dim, region: Region) -> list[Piece] | None:
        """The formulas of a size, if it has any."""
        try:
            return self._size(size, region)
        except _Nonlinear:
            return None

    def pieces(self, node: Node, index: Index, region: Region) -> Pieces:
        match node.op:
            case p.Constant() if type(node.op) is p.Constant and not node.opaque:
                yield from self._looked_up(node, node.op, index, region)
            case p.Ramp(_, start, steps):
                for part, (first, *factors) in self._sizes((start, *steps), region):
                    yield part, sum(map(_product, index, factors), first)
            case p.Map("select"):
                for part, condition in self.of(node.inputs[0], index, region):
                    yield from self.of(node.inputs[1 if condition.constant else 2], index, part)
            case p.Map() | p.Cast():
                for part, operands in self._all(node.inputs, index, region):
                    yield from self.applied(node, operands, part)
            case p.Stored() | p.Reshape() | p.Transpose() | p.Broadcast() | p.Slice():
                for part, moved in self._moved(node, index, region):
                    yield from self.of(node.inputs[0], moved, part)
            case p.Concat(axis):
                yield from self._joined(node.inputs, axis, index, region)
            case p.Gather(follows):
                yield from self._gathered(node, follows, index, region)
            case Scatter(follows, ""):
                yield from self._overwritten(node, follows, index, region)
            case p.Scan(axis, "add"):
                yield from self._counted(node.inputs[0], axis, index, region)
            case _:
                raise _Nonlinear

    def applied(self, node: Node, operands: Sequence[Linear], region: Region) -> Pieces:
        """The result of a map or a cast. Floats that vary are taken as exact, and not compared."""
        name = node.op.name if isinstance(node.op, p.Map) else "cast"
        a, b, is_whole = operands[0], operands[-1], node.inputs[0].dtype.kind in "iu"
        if not any(x.terms for x in operands):
            pairs = zip(operands, node.inputs, strict=True)
            numbers = [np.array(x.constant).astype(source.dtype) for x, source in pairs]
            yield region, Linear(compute(node, numbers).item() + 0)
        elif name == "cast" and _holds_exactly(node):
            yield region, a
        elif name in _ARITHMETIC and (name != "div" or not is_whole):
            yield region, _ARITHMETIC[name](*operands)
        elif not is_whole:
            raise _Nonlinear
        elif name in ("lt", "le"):
            yield from ((x, Linear(int(y))) for x, y in split(region, b - a - int(name == "lt")))
        elif name in ("min", "max"):
            yield from _extreme(name, a, b, region)
        elif name == "abs":
            yield from _extreme("max", a, a * -1, region)
        elif name == "eq" or node.dtype.kind == "b":
            gap = a - b if name == "eq" else a
            for part, is_above in split(region, gap):
                for smaller, is_same in split(part, gap * -1) if is_above else [(part, False)]:
                    yield smaller, Linear(int(is_same == (name == "eq")))
        else:
            raise _Nonlinear

    def _all(
        self, nodes: Sequence[Node], index: Index, region: Region
    ) -> list[tuple[Region, Index]]:
        found: list[tuple[Region, Index]] = [(region, ())]
        for node in nodes:
            found = [(x, (*some, y)) for at, some in found for x, y in self.of(node, index, at)]
        return found

    def _sizes(self, sizes: Sequence[Dim], region: Region) -> list[tuple[Region, Index]]:
        found: list[tuple[Region, Index]] = [(region, ())]
        for size in sizes:
            found = [(x, (*some, y)) for at, some in found for x, y in self._size(size, at)]
        return found

    def _size(self, size: Dim, region: Region) -> list[Piece]:
        found = [(region, _ZERO)]
        for factors, scale in dims.terms(size):
            found = [
                (part, total + term * scale)
                for before, total in found
                for part, term in self._monomial(factors, before)
            ]
        if len(found) > _MOST_PIECES:
            raise _Nonlinear
        return found

    def _monomial(self, factors: dims.Monomial, region: Region) -> Pieces:
        match factors:
            case ():
                yield region, Linear(1)
            case (atom,) if atom.kind == "symbol" and atom.name in self._lengths:
                yield region, self._lengths[atom.name]
            case (atom,) if atom.kind in ("min", "max"):
                for part, (a, b) in self._sizes(atom.args, region):
                    yield from _extreme(atom.kind, a, b, part)
            case _:
                raise _Nonlinear

    def _moved(self, node: Node, index: Index, region: Region) -> Iterator[tuple[Region, Index]]:
        """The index into a view's operand."""
        shape = node.inputs[0].shape
        match node.op:
            case p.Reshape():
                yield region, _reshaped(index, node.shape, shape)
            case p.Transpose(order):
                yield region, tuple(index[order.index(axis)] for axis in range(len(order)))
            case p.Slice(_, starts, steps):
                for part, firsts in self._sizes(starts, region):
                    moves = zip(firsts, index, steps, strict=True)
                    yield part, tuple(first + x * step for first, x, step in moves)
            case _:
                yield (
                    region,
                    tuple(_ZERO if n == 1 else x for x, n in zip(index, shape, strict=True)),
                )

    def _looked_up(self, node: Node, op: p.Constant, index: Index, region: Region) -> Pieces:
        index = tuple(_ZERO if n == 1 else x for x, n in zip(index, node.shape, strict=True))
        fixed = tuple(None if x.terms else int(x.constant) for x in index)
        if (key := (node, fixed)) not in self._tables:
            picks = (slice(None) if x is None else x for x in fixed)
            self._tables[key] = Table.of(op.value[(*picks, ...)])
        if (table := self._tables[key]) is None:
            raise _Nonlinear
        return table.at([x for x in index if x.terms], region)

    def _joined(self, parts: Sequence[Node], axis: int, index: Index, region: Region) -> Pieces:
        first, *others = parts
        for sized, size in self._size(first.shape[axis], region):
            beyond = index[axis] - size
            for part, is_later in split(sized, beyond) if others else [(sized, False)]:
                if is_later:
                    yield from self._joined(others, axis, _with(index, axis, beyond), part)
                else:
                    yield from self.of(first, index, part)

    def _gathered(
        self, node: Node, follows: Sequence[int | None], index: Index, region: Region
    ) -> Pieces:
        data, *indices = node.inputs
        for picked, picks in self._all(indices, index, region):
            places = iter(picks)
            wanted = tuple(next(places) if axis is None else index[axis] for axis in follows)
            for part, shape in self._sizes(data.shape, picked):
                pairs = zip(wanted, shape, strict=True)
                inside = tuple(x if holds(part, x) else x + n for x, n in pairs)
                pairs = zip(inside, shape, strict=True)
                if not all(holds(part, x) and holds(part, n - x - 1) for x, n in pairs):
                    raise _Nonlinear
                yield from self.of(data, inside, part)

    def _overwritten(
        self, node: Node, follows: Sequence[int | None], index: Index, region: Region
    ) -> Pieces:
        """An assignment to a corner of a tensor, which PyTorch exports as a scatter."""
        data, updates, *indices = node.inputs
        if len(updates.shape) != len(data.shape):
            raise _Nonlinear
        for part, anywhere in self._anywhere(updates.shape, region):
            for picked, picks in self._all(indices, anywhere, part):
                places = iter(picks)
                targets = (next(places) if axis is None else anywhere[axis] for axis in follows)
                if not all(is_zero(picked, a - b) for a, b in zip(targets, anywhere, strict=True)):
                    raise _Nonlinear
        for sized, shape in self._sizes(updates.shape, region):
            inside = [sized]
            for x, size in zip(index, shape, strict=True):
                cuts = [cut for part in inside for cut in split(part, x - size)]
                inside = [part for part, is_outside in cuts if not is_outside]
                for part in (part for part, is_outside in cuts if is_outside):
                    yield from self.of(data, index, part)
            for part in inside:
                yield from self.of(updates, index, part)

    def _counted(self, terms: Node, axis: int, index: Index, region: Region) -> Pieces:
        """The running sum of equal terms, as of a mask of ones."""
        found = {
            term
            for part, anywhere in self._anywhere(terms.shape, region)
            for _, term in self.of(terms, anywhere, part)
        }
        if len(found) != 1 or (term := found.pop()).terms:
            raise _Nonlinear
        yield region, (index[axis] + 1) * term.constant

    def _anywhere(self, shape: Shape, region: Region) -> Iterator[tuple[Region, Index]]:
        """An index of new variables, and the regions in which it lies within a shape."""
        index = tuple(
            _ZERO if n == 1 else Linear.variable((len(region), axis))
            for axis, n in enumerate(shape)
        )
        for part, sizes in self._sizes(shape, region):
            ends = (n - x - 1 for x, n in zip(index, sizes, strict=True))
            yield part.union(index, ends), index


def _with(index: Index, axis: int, x: Linear) -> Index:
    return (*index[:axis], x, *index[axis + 1 :])


def _product(a: Linear, b: Linear) -> Linear:
    if a.terms and b.terms:
        raise _Nonlinear
    return a * b.constant if a.terms else b * a.constant


def _quotient(a: Linear, b: Linear) -> Linear:
    if b.terms or not b.constant:
        raise _Nonlinear
    return a * (1 / b.constant)


_ARITHMETIC: dict[str, Callable[..., Linear]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _product,
    "div": _quotient,
    "neg": lambda x: x * -1,
}


def _extreme(name: str, a: Linear, b: Linear, region: Region) -> Pieces:
    return ((part, a if y == (name == "max") else b) for part, y in split(region, a - b))


def _holds_exactly(cast: Node) -> bool:
    """Whether a cast keeps a position or a score, but for the rounding of floats."""
    if cast.inputs[0].dtype.kind in "fV":
        return cast.dtype.kind in "fV"
    return cast.dtype.kind in "if" and cast.dtype.itemsize >= 4


def _reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """An axis whose index is a variable must stay whole."""
    given = [(x, n) for x, n in zip(index, shape, strict=True) if n != 1]
    wanted = [axis for axis, n in enumerate(source) if n != 1]
    result = [_ZERO] * len(source)
    while given and wanted:
        group, axes = [given.pop(0)], [wanted.pop(0)]
        while (have := dims.product(n for _, n in group)) != (
            need := dims.product(source[axis] for axis in axes)
        ):
            if not (isinstance(have, int) and isinstance(need, int)):
                raise _Nonlinear
            if have < need and given:
                group.append(given.pop(0))
            elif have > need and wanted:
                axes.append(wanted.pop(0))
            else:
                raise _Nonlinear
        flat = group[0][0]
        for x, size in group[1:]:
            flat = flat * dims.static(size) + x
        for axis in axes[:0:-1]:
            if flat.terms:
                raise _Nonlinear
            flat, result[axis] = map(Linear, divmod(flat.constant, dims.static(source[axis])))
        result[axes[0]] = flat
    if given or wanted:
        raise _Nonlinear
    return tuple(result)
