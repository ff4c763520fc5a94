"""The way from a model to a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnxjit.compiler.dtypes import I16
from onnxjit.compiler.faults import CompilerBug, Fallbacks, Level, blaming
from onnxjit.compiler.frontend.builder import Devices
from onnxjit.compiler.frontend.calls import Extensions
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import Lowered, Witness, lower
from onnxjit.compiler.fusion.chains import join_chains
from onnxjit.compiler.fusion.fuse import fuse
from onnxjit.compiler.kernels.engine import Chooser, Pick
from onnxjit.compiler.passes.fallbacks import apply_fallbacks
from onnxjit.compiler.passes.half_operands import keep_halves
from onnxjit.compiler.passes.integer_gemm import narrowing
from onnxjit.compiler.passes.layout import lay_out
from onnxjit.compiler.passes.loops import enclose_loops
from onnxjit.compiler.passes.placement import Refusal, place, tensor_types
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.compiler.passes.slice_pushdown import trim
from onnxjit.compiler.schedule.launches import Codegen
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.schedule.tasks import schedule
from onnxjit.compiler.target import Site, Target
from onnxjit.plan.records import HOST, Plan


@dataclass(frozen=True)
class Setup:
    """What a plan depends on besides its model."""

    sites: Sequence[Site]
    """The first is the CPU."""
    preference: Sequence[int] = (HOST,)
    """The sites that the user listed, in that order."""
    extensions: Extensions = field(default_factory=Extensions)
    on_refusals: Callable[[list[Refusal]], None] = lambda _: None
    choose: Chooser = lambda _: Pick()
    observe: Callable[[str, object], None] = lambda *_: None
    """Is shown each stage by name."""
    recovers: bool = True
    """Whether a bug of the compiler leads to a plainer plan. Otherwise it is an error."""
    on_fallbacks: Callable[[Fallbacks], None] = lambda _: None
    """Is told of the bugs that a plan has been compiled around."""


def compile_model(model: Model, setup: Setup, witness: Witness | None = None) -> Plan:
    """A plan for the likely shapes, or for all shapes that behave like the witness's."""
    gpus = [site.target for site in setup.sites if not isinstance(site.target, Target)]
    kinds = Devices(not gpus, any(gpu.tensor_types for gpu in gpus))
    fallbacks = Fallbacks(setup.recovers)
    while True:
        try:
            lowered = lower(model, witness, setup.extensions, kinds, fallbacks)
            with blaming():
                plan = _compile(lowered, setup, kinds.tensor_cores, fallbacks)
        except CompilerBug as bug:
            fallbacks.demote(bug)
        else:
            if fallbacks.cause:
                setup.on_fallbacks(fallbacks)
            return plan


def _compile(lowered: Lowered, setup: Setup, on_tensor_cores: bool, fallbacks: Fallbacks) -> Plan:
    first = setup.sites[setup.preference[0]].target
    integers = narrowing(first.quantized if isinstance(first, Target) else I16)
    graph = simplify(apply_fallbacks(lowered.graph, fallbacks), integers)
    if fallbacks.floor < Level.UNFUSED:
        graph = lay_out(trim(graph))
    graph = enclose_loops(graph)
    if on_tensor_cores:
        graph = keep_halves(graph, functools.partial(tensor_types, setup.sites, setup.preference))
    devices, refusals = place(graph, setup.sites, setup.preference)
    program = join_chains(fuse(graph, devices), fallbacks)
    modules = [ModuleBuilder(site.target) for site in setup.sites]
    codegen = Codegen(setup.sites, modules, setup.choose, fallbacks)
    plan = schedule(program, lowered.guards, lowered.fixed, codegen)
    setup.on_refusals(refusals)
    stages = {"lowered": lowered.graph, "simplified": graph, "fused": program, "source": modules}
    for name, stage in stages.items():
        setup.observe(name, stage)
    return plan
