"""Runs the compiler's stages in order, from a model to a plan."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnxjit.compiler.dtypes import I8, I16
from onnxjit.compiler.faults import CompilerBug, FallbackLevel, Fallbacks, blaming
from onnxjit.compiler.formats import FORMATS, Format
from onnxjit.compiler.frontend.builder import DeviceKinds
from onnxjit.compiler.frontend.calls import Extensions
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import Lowered, OnHosted, Witness, lower
from onnxjit.compiler.fusion.chains import join_chains
from onnxjit.compiler.fusion.fuse import fuse
from onnxjit.compiler.fusion.pairs import split_at_producers
from onnxjit.compiler.fusion.projections import Joining
from onnxjit.compiler.kernels.cpu import engines
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.kernels.cpu.chains import projections
from onnxjit.compiler.kernels.engine import Chooser, EngineChoice
from onnxjit.compiler.passes.fallbacks import apply_fallbacks
from onnxjit.compiler.passes.flow import enclose_flow
from onnxjit.compiler.passes.integer_gemm import integer_gemm_rules
from onnxjit.compiler.passes.layout import pad_shallow_inputs
from onnxjit.compiler.passes.loops import enclose_loops
from onnxjit.compiler.passes.one_query import ONE_QUERY_RULES
from onnxjit.compiler.passes.operand_formats import narrow_operands
from onnxjit.compiler.passes.placement import Refusal, place, target_of
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.compiler.passes.slice_pushdown import push_down_slices
from onnxjit.compiler.passes.tokens import encode_tokens_at_once
from onnxjit.compiler.passes.vanishing import avoid_subnormals
from onnxjit.compiler.problems import Contraction, FusedModel, Rows, Stencil
from onnxjit.compiler.render.objects import HeadStart, require_room
from onnxjit.compiler.schedule.bytecode import with_bytecode
from onnxjit.compiler.schedule.launches import Codegen
from onnxjit.compiler.schedule.module import ModuleBuilder, Show, head_start
from onnxjit.compiler.schedule.tasks import schedule
from onnxjit.compiler.target import DeviceTarget, Target
from onnxjit.plan.records import HOST, Plan


@dataclass(frozen=True)
class CompileOptions:
    """What a plan depends on besides its model."""

    sites: Sequence[DeviceTarget]
    """The devices of the plan. The first is the CPU."""
    preference: Sequence[int] = (HOST,)
    """The indices of the devices that the user listed, in that order."""
    extensions: Extensions = field(default_factory=Extensions)
    on_refusals: Callable[[list[Refusal]], None] = lambda _: None
    choose: Chooser = lambda _: EngineChoice()
    observe: Callable[[str, object], None] = lambda *_: None
    """A function that is called with the name and the result of each stage."""
    recovers: bool = True
    """Whether a bug of the compiler leads to a plainer plan. Otherwise it is an error."""
    on_fallbacks: Callable[[Fallbacks], None] = lambda _: None
    """A function that is called with the bugs that a plan has been compiled around."""
    on_hosted: OnHosted = lambda *_: None
    show: Show = lambda _: None
    formats: frozenset[Format] = FORMATS["float32"]
    """What the operands of float32 contractions may become."""

    @property
    def cpu(self) -> Target:
        target = self.sites[HOST].target
        assert isinstance(target, Target)
        return target


def compile_model(model: Model, setup: CompileOptions, witness: Witness | None = None) -> Plan:
    """A plan for the likely shapes, or for all shapes that behave like the witness's."""
    gpus = [site.target for site in setup.sites if not isinstance(site.target, Target)]
    first = itertools.takewhile(lambda device: device != HOST, setup.preference)
    excluded = tuple(frozenset(setup.sites[device].excluded) for device in first)
    kinds = DeviceKinds(excluded, any(gpu.tensor_types for gpu in gpus))
    fallbacks = Fallbacks(setup.recovers)
    require_room()  # ONNX's checker can abort too
    with head_start(setup.cpu, setup.show) as ahead:
        while True:
            setup.show("lowering")
            try:
                lowered = lower(model, witness, setup.extensions, kinds, fallbacks, setup.on_hosted)
                with blaming():
                    plan = _compile(lowered, setup, kinds.tensor_cores, fallbacks, ahead)
            except CompilerBug as bug:
                fallbacks.demote(bug)
            else:
                if fallbacks.cause:
                    setup.on_fallbacks(fallbacks)
                return plan


def _for_the_cpu(program: FusedModel, setup: CompileOptions, fallbacks: Fallbacks) -> FusedModel:
    """The steps of fusion that depend on what the CPU's engines take."""
    cpu = setup.cpu

    def allows(part: Rows | Contraction | Stencil) -> bool:
        return part.body.device == HOST and not fallbacks.level(*part.body.nodes)

    def family(problem: Contraction) -> projections.Family | None:
        return projections.family_of(problem.under(setup.formats), cpu)

    def wants_pairs(problem: Contraction) -> bool:
        problem = problem.under(setup.formats)
        if not amx.gains_from_pairs(problem, cpu):
            return False
        menu = engines.menu(problem, cpu)
        return menu.resolve(setup.choose(menu))[0] is amx.CONV

    joining = Joining(
        allows,
        family=lambda x: found.name if (found := family(x)) else "",
        panel=lambda x: found.blocking_of(x, cpu).corner[1] if (found := family(x)) else 1,
    )
    program = join_chains(program, fallbacks, joining)
    return split_at_producers(program, allows, wants_pairs) if cpu.matrix_unit else program


def _compile(
    lowered: Lowered,
    setup: CompileOptions,
    on_tensor_cores: bool,
    fallbacks: Fallbacks,
    ahead: HeadStart,
) -> Plan:
    setup.show("fusing")
    first = setup.sites[setup.preference[0]].target
    on_gpu = I8 if not isinstance(first, Target) and "int8" in first.tensor_types else I16
    integers = integer_gemm_rules(first.quantized if isinstance(first, Target) else on_gpu)
    graph = apply_fallbacks(encode_tokens_at_once(lowered.graph), fallbacks)
    graph = simplify(graph, [*integers, *ONE_QUERY_RULES])
    if fallbacks.floor < FallbackLevel.UNFUSED:
        graph = pad_shallow_inputs(push_down_slices(avoid_subnormals(graph)))
    graph = enclose_loops(graph)
    if on_tensor_cores or Format.BFLOAT16 in setup.formats:
        device_of = functools.partial(target_of, setup.sites, setup.preference)
        graph = narrow_operands(graph, setup.formats, device_of)
    graph = enclose_flow(graph)
    devices, refusals = place(graph, setup.sites, setup.preference)
    program = _for_the_cpu(fuse(graph, devices, lowered.shared), setup, fallbacks)
    setup.show("picking kernels")
    modules = [ModuleBuilder(site.target, ahead) for site in setup.sites]
    # A step of a decoder is one chain, which further queues would only cut into pieces.
    sites = [dataclasses.replace(x, queues=1) if lowered.shared else x for x in setup.sites]
    codegen = Codegen(sites, modules, setup.choose, fallbacks, setup.formats)
    plan = schedule(program, lowered.guards, lowered.fixed, codegen)
    plan = with_bytecode(dataclasses.replace(plan, rounds=lowered.rounds, shared=lowered.shared))
    setup.show("packing the weights")
    setup.on_refusals(refusals)
    stages = {"lowered": lowered.graph, "simplified": graph, "fused": program, "source": modules}
    for name, stage in stages.items():
        setup.observe(name, stage)
    return plan
