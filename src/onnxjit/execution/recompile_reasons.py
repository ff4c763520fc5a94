"""Says in the user's terms why a plan does not serve a run."""

from __future__ import annotations

import operator

from onnxjit.plan import dims
from onnxjit.plan.records import ENTROPY, Guard, Plan, SizeRead
from onnxjit.runtime.run import Run

_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


def why_not(plan: Plan, run: Run) -> str:
    """A clause about the first assumption of the plan that the run breaks."""
    if differing := sorted(set(run.feeds) ^ (set(plan.inputs) - {ENTROPY})):
        return f"the plan differs in whether {differing[0]!r} is fed"
    if differing := sorted(state.output for state in set(run.shared) ^ set(plan.shared)):
        return f"the plan differs in whether {differing[0]!r} is bound to its input's memory"
    if run.rounds:
        return "a round of a loop has sizes that its body was not compiled for"
    sizes, labels = dict(run.sizes), {}
    for name, feed in run.feeds.items():
        external = plan.externals[plan.inputs[name]]
        if external.dtype is None:
            continue
        if len(external.symbols) != feed.ndim:
            return f"input {name!r} has rank {feed.ndim}, and the plan is for another"
        sizes.update(zip(external.symbols, feed.shape, strict=True))
        labels.update({x: f"{name!r}.shape[{axis}]" for axis, x in enumerate(external.symbols)})
    for segment in plan.segments:
        for guard in segment.guards:
            value = dims.substitute(guard.dim, sizes)
            if isinstance(value, int) and not _RELATIONS[guard.relation](value, 0):
                return _broken(guard, sizes, labels)
        if isinstance(read := segment.host, SizeRead):
            labels.update({x: f"size {i} of {read.node!r}" for i, x in enumerate(read.symbols)})
    if plan.fixed:
        return f"the plan has the values of {', '.join(map(repr, plan.fixed))} compiled in"
    return "an operator that runs in Python gave a result of another type or rank"


def _broken(guard: Guard, sizes: dict[str, int], labels: dict[str, str]) -> str:
    names = {x: labels.get(x, "a result's size") for x in sorted(dims.symbols(guard.dim))}
    left = sum((dims.Expr((term,)) for term in dims.terms(guard.dim) if term[0] and term[1] > 0), 0)
    sides = (dims.spell(side, names) for side in (left, left - guard.dim))
    facts = " and ".join(f"{label} is {sizes[name]}" for name, label in names.items())
    return f"the plan assumes that {f' {guard.relation} '.join(sides)}, but {facts}"
