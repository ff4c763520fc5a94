"""Says in the user's terms why a plan does not serve a run."""

from __future__ import annotations

import operator
from collections.abc import Mapping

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
    sizes = dict(run.sizes)
    for name, feed in run.feeds.items():
        external = plan.externals[plan.inputs[name]]
        if external.dtype is None:
            continue
        if len(external.symbols) != feed.ndim:
            return f"input {name!r} has rank {feed.ndim}, and the plan is for another"
        sizes.update(zip(external.symbols, feed.shape, strict=True))
    for segment in plan.segments:
        for guard in segment.guards:
            value = dims.substitute(guard.dim, sizes)
            if isinstance(value, int) and not _RELATIONS[guard.relation](value, 0):
                names = labels_in(guard.dim, labels_of(plan))
                facts = " and ".join(f"{label} is {sizes[x]}" for x, label in names.items())
                return f"the plan assumes that {spelled(guard, names)}, but {facts}"
    if plan.fixed:
        return f"the plan has the values of {', '.join(map(repr, plan.fixed))} compiled in"
    return "an operator that runs in Python gave a result of another type or rank"


def labels_of(plan: Plan) -> dict[str, str]:
    """What users know the symbols as."""
    fed = ((name, plan.externals[index].symbols) for name, index in plan.inputs.items())
    labels = {x: f"{name!r}.shape[{axis}]" for name, own in fed for axis, x in enumerate(own)}
    reads = (x.host for x in plan.segments if isinstance(x.host, SizeRead))
    return labels | {x: f"size {i} of {y.node!r}" for y in reads for i, x in enumerate(y.symbols)}


def labels_in(dim: dims.Dim, labels: Mapping[str, str]) -> dict[str, str]:
    return {x: labels.get(x, "a result's size") for x in sorted(dims.symbols(dim))}


def spelled(guard: Guard, names: Mapping[str, str]) -> str:
    left = sum((dims.Expr((term,)) for term in dims.terms(guard.dim) if term[1] > 0), 0)
    sides = (dims.spell(side, names) for side in (left, left - guard.dim))
    return f" {guard.relation} ".join(sides)
