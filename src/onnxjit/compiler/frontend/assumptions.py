"""Answers questions about symbolic sizes, and records as guards what it could not prove."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxjit.compiler.frontend.signals import Mismatch, NeedsFeed, NeedsRun, Unify
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Expr, Shape
from onnxjit.plan.records import Guard


class Assumptions:
    """The facts about sizes that one lowering relies on.

    Before any feed is seen, each question gets its likely answer. When a feed fails the guards, its
    sizes are the `witness` of a new lowering, and they decide the answers.

    A symbolic extent is at least 1. Where one is 0, a variant has a plain 0 in its place. A count
    of selected elements or the length of a cache may be 0 without a variant, as long as only the
    operators in `empties` read it.
    """

    def __init__(
        self,
        witness: Mapping[str, int],
        input_symbols: Iterable[str],
        usual: Mapping[str, int],
        restarts: bool,
    ) -> None:
        """`usual` has the sizes of an earlier run, for guessing what the witness has not seen.

        With `restarts`, the first of `equations` ends the lowering.
        """
        self._restarts = restarts
        self.equations: list[Dim] = []
        """Dims that are guarded to be 0, each of which could remove a symbol of the inputs."""
        self._usual = usual
        self.guards: dict[Guard, None] = {}
        self.guessed = False
        """Whether the witness has left a question open."""
        self.indifferent = False
        """Whether the operator being lowered takes sizes that may be 0."""
        self._counts: set[str] = set()
        self._witness = witness
        self._input_symbols = set(input_symbols)

    def non_negative(self, dim: Dim, likely: bool = True) -> bool:
        low, high = dims.bounds(dim)
        if low >= 0 or high < 0:
            return low >= 0
        return self._decide(Guard(dim, ">="), Guard(-dim - 1, ">="), likely)

    def equal(self, a: Dim, b: Dim, likely: bool = True) -> bool:
        difference = a - b
        low, high = dims.bounds(difference)
        if low > 0 or high < 0 or low == high:
            return difference == 0
        if dims.terms(difference)[0][1] < 0:
            difference = -difference
        same = self._decide(Guard(difference, "=="), Guard(difference, "!="), likely)
        if same and dims.symbols(difference) <= self._input_symbols and solve(difference):
            self.equations.append(difference)
            if self._restarts:
                raise Unify
        return same

    def require_equal(self, a: Dim, b: Dim, what: str) -> None:
        if not self.equal(a, b):
            raise Mismatch(f"{what} must match, but are {self.show(a)} and {self.show(b)}")

    def extent(self, dim: Dim) -> Dim:
        """`dim` as the size of an axis, where anything below 1 counts as 0."""
        least = 0 if self.indifferent and self.may_be_empty(dim) else 1
        return dim if self.non_negative(dim - least) else 0

    def count(self, name: str, hint: int) -> Dim:
        """A size that may be 0 without a variant."""
        self._counts.add(name)
        return dims.symbol(name, hint, low=0)

    def may_be_empty(self, dim: Dim) -> bool:
        doubtful = bool(self._counts) and dims.bounds(dim)[0] < 1
        return doubtful and not self._counts.isdisjoint(dims.symbols(dim))

    def holds_elements(self, shape: Shape, if_any_in: Shape) -> bool:
        """Whether a gather is valid: either its axis has elements, or it has no indices."""
        have, need = (
            dims.product(dims.minimum(n, 1) for n in sizes if n == 0 or self.may_be_empty(n))
            for sizes in (shape, if_any_in)
        )
        return self.non_negative(have - need)

    def fix(self, dim: Dim) -> int:
        """The value of a dim that no kernel can take as an argument."""
        value = dims.substitute(dim, self._witness)
        if isinstance(value, Expr):
            if dims.symbols(value) <= self._input_symbols:
                raise NeedsFeed
            raise NeedsRun
        self.equal(dim, value)
        return value

    def arriving(
        self, name: str, hint: int, expected: Dim | None = None, grows: bool = False
    ) -> Dim:
        """The size of an axis of a run-time value, which is given to the symbol `name`."""
        actual = dims.symbol(name, hint, low=0)
        if expected is not None:
            difference = actual - expected
            if self._decide(Guard(difference, "=="), Guard(difference, "!="), likely=True):
                return expected
        if grows:
            return self.count(name, hint)
        return dims.symbol(name, hint) if self.non_negative(actual - 1) else 0

    def read(self, name: str, hint: int) -> Dim:
        """An integer that a run reads back. Only what can be a size stays symbolic."""
        actual = dims.symbol(name, hint, -(1 << 63), 1 << 63)
        if self.non_negative(actual - 1) and self.non_negative(dims.LARGEST - actual):
            return dims.symbol(name, hint)
        return 0 if self.equal(actual, 0) else self.fix(actual)

    def show(self, value: Dim | Iterable[Dim]) -> str:
        """A size or shape for an error message, in the feed's numbers."""
        if isinstance(value, int | Expr):
            return str(dims.substitute(value, self._witness))
        return f"[{', '.join(map(self.show, value))}]"

    def _decide(self, yes: Guard, no: Guard, likely: bool) -> bool:
        if yes in self.guards or no in self.guards:
            return yes in self.guards
        value = dims.substitute(yes.dim, self._witness)
        answer = likely
        if not isinstance(value, int):
            self.guessed, value = True, dims.substitute(value, self._usual)
        if isinstance(value, int):
            answer = value >= 0 if yes.relation == ">=" else value == 0
        self.guards[yes if answer else no] = None
        return answer


def solve(zero: Dim) -> tuple[str, Dim] | None:
    """Solves `zero == 0` for a symbol, in terms that keep its lower bound."""
    for factors, scale in dims.terms(zero):
        if len(factors) == 1 and (symbol := factors[0]).kind == "symbol":
            solution = dims.exact_quotient(Expr(((factors, scale),)) - zero, scale)
            if solution is None or symbol.name in dims.symbols(solution):
                continue
            if dims.bounds(solution)[0] >= symbol.low:
                return symbol.name, solution
    return None
