"""Splits a formula over a row into passes, one for each layer of reductions."""

from __future__ import annotations

import functools

from onnxjit.compiler.kernels.formula import needed
from onnxjit.compiler.language.elements import COSTLY
from onnxjit.compiler.problems import Formula
from onnxjit.frozen import frozen

SUM_BLOCK = 256
"""The terms that one lane adds up before they join the total, which keeps long sums accurate."""


@frozen()
class Pass:
    """The steps of a formula that one loop over a row computes."""

    before: tuple[int, ...]
    """Steps that are the same all along the row, and so are computed ahead of the loop."""
    scans: tuple[int, ...]
    reductions: tuple[int, ...]
    stores: tuple[tuple[int, int], ...]
    kept: tuple[int, ...]
    """Costly steps that this pass leaves in scratch memory for a later one."""


@functools.lru_cache(256)
def passes_of(formula: Formula, moving: tuple[bool, ...], keep: bool = True) -> tuple[Pass, ...]:
    """The passes of a formula. `moving` says which operands change along the row.

    Without `keep`, a later pass recomputes what it needs.
    """
    steps = formula.steps
    varies: list[bool] = []
    layer: list[int] = []
    for step in steps:
        own = step.op in ("result", "scan") or (step.operand is not None and moving[step.operand])
        varies.append(step.op != "reduce" and (own or any(varies[arg] for arg in step.args)))
        layer.append(max((layer[arg] for arg in step.args), default=0) + (step.op == "reduce"))
    fixed = [index for index, step in enumerate(steps) if not varies[index]]
    work = []
    for depth in range(max(layer) + 1):
        folds = [i for i, step in enumerate(steps) if step.op == "reduce" and layer[i] == depth + 1]
        stores = [(s, to) for s, to in formula.stores if moving[to] and layer[s] == depth]
        work.append((folds, stores, [steps[i].args[0] for i in folds] + [s for s, _ in stores]))

    def costly(index: int, known: list[int]) -> bool:
        cone = [steps[i] for i in needed(formula, [index], known) if i not in known]
        return any(step.op in COSTLY or (step.op == "load" and step.args) for step in cone)

    passes, known = [], list(fixed)
    for depth, (folds, stores, roots) in enumerate(work):
        computed = set(needed(formula, roots, known)) - set(known)
        later = [root for _, _, others in work[depth + 1 :] for root in others]
        reused = computed.intersection(needed(formula, later, [*known, *computed]))
        kept = tuple(index for index in sorted(reused) if keep and costly(index, known))
        known += kept
        before = tuple(i for i in fixed if layer[i] == depth and steps[i].op != "reduce")
        scans = tuple(i for i in sorted(computed) if steps[i].op == "scan")
        passes.append(Pass(before, scans, tuple(folds), tuple(stores), kept))
    return tuple(passes)
