"""The way from a model to a plan."""

from __future__ import annotations

from onnxjit.compiler.frontend.lower import Witness, lower
from onnxjit.compiler.frontend.model import Model
from onnxjit.compiler.passes.chains import join_chains
from onnxjit.compiler.passes.fuse import fuse
from onnxjit.compiler.passes.layout import lay_out
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.compiler.schedule.tasks import schedule
from onnxjit.compiler.target import Target
from onnxjit.plan.records import Plan


def compile_model(model: Model, target: Target, witness: Witness | None = None) -> Plan:
    """A plan for the likely shapes, or for all shapes that behave like the witness's."""
    lowered = lower(model, witness)
    program = join_chains(fuse(lay_out(simplify(lowered.graph))))
    return schedule(program, lowered.guards, lowered.fixed, target)
