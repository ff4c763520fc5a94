"""Runs the compiler's stages in order, from a model to a plan."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import field

from onnxjit.compiler.advice import advice_on_half
from onnxjit.compiler.family import DeviceTarget, Family
from onnxjit.compiler.faults import CompilerBug, FallbackLevel, Fallbacks, blaming
from onnxjit.compiler.formats import FORMATS, Format
from onnxjit.compiler.frontend.builder import DeviceKinds
from onnxjit.compiler.frontend.calls import Extensions
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import Lowered, OnHosted, Witness, lower
from onnxjit.compiler.fusion.chains import join_chains
from onnxjit.compiler.fusion.fuse import fuse
from onnxjit.compiler.fusion.pairs import split_at_producers
from onnxjit.compiler.graph.node import PrimitiveGraph
from onnxjit.compiler.kernels.engine import Chooser, EngineChoice
from onnxjit.compiler.kernels.module import ModuleBuilder, Show
from onnxjit.compiler.passes.ahead import multiply_ahead
from onnxjit.compiler.passes.causal import skip_masked_keys
from onnxjit.compiler.passes.fallbacks import apply_fallbacks
from onnxjit.compiler.passes.flow import enclose_flow, enclose_loops
from onnxjit.compiler.passes.integer_gemm import integer_gemm_rules
from onnxjit.compiler.passes.known_zeros import KNOWN_ZERO_RULES
from onnxjit.compiler.passes.layout import lay_out_convolutions
from onnxjit.compiler.passes.narrow_products import narrow_product_rules
from onnxjit.compiler.passes.one_query import ONE_QUERY_RULES
from onnxjit.compiler.passes.operand_formats import narrow_operands
from onnxjit.compiler.passes.padding.skip import Skipped, skip_padding
from onnxjit.compiler.passes.placement import Refusal, family_of, place
from onnxjit.compiler.passes.row_tables import gather_moved_rows
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.compiler.passes.slice_pushdown import push_down_slices
from onnxjit.compiler.passes.tokens import encode_tokens_at_once
from onnxjit.compiler.passes.vanishing import avoid_subnormals
from onnxjit.compiler.problems import FusedModel, Part, Problem, device_of
from onnxjit.compiler.schedule.bytecode import with_bytecode
from onnxjit.compiler.schedule.launches import Codegen
from onnxjit.compiler.schedule.shares import Shares
from onnxjit.compiler.schedule.tasks import schedule
from onnxjit.frozen import frozen
from onnxjit.plan.records import HOST, Plan


@frozen()
class CompileOptions:
    """What a plan depends on besides its model."""

    sites: Sequence[DeviceTarget]
    """The devices of the plan. The first is the host."""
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
    skips_padding: bool = False
    """Whether the padded positions of outputs are zeros."""


def compile_model(model: Model, setup: CompileOptions, witness: Witness | None = None) -> Plan:
    """A plan for the likely shapes, or for all shapes that behave like the witness's."""
    first = itertools.takewhile(lambda device: device != HOST, setup.preference)
    excluded = tuple(setup.sites[device].excluded for device in first)
    kinds = DeviceKinds(excluded, any(site.family.has_tensor_cores for site in setup.sites))
    fallbacks = Fallbacks(setup.recovers)
    while True:
        with contextlib.ExitStack() as stack:
            modules = [stack.enter_context(site.family.module(setup.show)) for site in setup.sites]
            setup.show("lowering")
            try:
                lowered = lower(model, witness, setup.extensions, kinds, fallbacks, setup.on_hosted)
                with blaming():
                    plan = _compile(lowered, setup, fallbacks, modules, witness)
            except CompilerBug as bug:
                fallbacks.demote(bug)
            else:
                if fallbacks.cause:
                    setup.on_fallbacks(fallbacks)
                return plan


def _join(program: FusedModel, setup: CompileOptions, fallbacks: Fallbacks) -> FusedModel:
    """The steps of fusion that depend on what a device's engines take."""

    def family(problem: Problem) -> Family:
        return setup.sites[device_of(problem)].family

    def allows(part: Part) -> bool:
        return not fallbacks.level(*part.body.nodes)

    return split_at_producers(
        join_chains(program, allows, lambda x: family(x).gain(x.under(setup.formats))),
        allows,
        lambda x: family(x).wants_pairs(x.under(setup.formats), setup.choose),
    )


def _skipped(
    graph: PrimitiveGraph, setup: CompileOptions, fallbacks: Fallbacks, witness: Witness | None
) -> Skipped:
    if fallbacks.cause and not setup.skips_padding:
        return Skipped(graph)
    waiting = (x.name for x in setup.sites if not x.family.reads_sizes_at_once)
    objection = next((f"{name} would have to wait for each text's length" for name in waiting), "")
    objection = "the model was compiled in a plainer way" if fallbacks.cause else objection
    return skip_padding(graph, setup.skips_padding, objection, witness.sizes if witness else {})


def _compile(
    lowered: Lowered,
    setup: CompileOptions,
    fallbacks: Fallbacks,
    modules: Sequence[ModuleBuilder],
    witness: Witness | None,
) -> Plan:
    setup.show("fusing")
    if lowered.shared or lowered.graph.may_have_empty_input():
        # A decoder mostly runs on one token, for which paired products are slower.
        setup = dataclasses.replace(setup, formats=setup.formats - {Format.PAIRED})
    families = [site.family for site in setup.sites]
    taker = functools.partial(family_of, setup.sites, setup.preference)
    is_general = all(x.multiplies_any_bytes for x in families)
    integers = integer_gemm_rules(families[setup.preference[0]], is_general)
    graph = apply_fallbacks(encode_tokens_at_once(lowered.graph), fallbacks)
    rules = [*integers, *KNOWN_ZERO_RULES, *ONE_QUERY_RULES, *narrow_product_rules(taker)]
    graph = simplify(graph, rules)
    if fallbacks.floor < FallbackLevel.UNFUSED:
        graph = push_down_slices(avoid_subnormals(multiply_ahead(graph, bool(setup.formats))))
    graph, note, guards = _skipped(graph, setup, fallbacks, witness)
    if fallbacks.floor < FallbackLevel.UNFUSED:
        graph = lay_out_convolutions(gather_moved_rows(graph), setup.formats, taker)
    graph = enclose_loops(graph)
    if Format.BFLOAT16 in setup.formats or any(x.has_tensor_cores for x in families):
        graph = narrow_operands(graph, setup.formats, taker)
    graph = enclose_flow(skip_masked_keys(graph))
    devices, refusals = place(graph, setup.sites, setup.preference)
    program = _join(fuse(graph, devices, families, lowered.shared), setup, fallbacks)
    setup.show("picking kernels")
    # A step of a decoder is one chain, which further queues would only cut into pieces.
    sites = [dataclasses.replace(x, queues=1) if lowered.shared else x for x in setup.sites]
    codegen = Codegen(sites, modules, setup.choose, fallbacks, setup.formats, Shares(program))
    plan = schedule(program, (*lowered.guards, *guards), lowered.fixed, codegen)
    notes = filter(None, (note, advice_on_half(program, sites, setup.formats)))
    plan = dataclasses.replace(plan, notes=tuple(notes))
    plan = with_bytecode(dataclasses.replace(plan, rounds=lowered.rounds, shared=lowered.shared))
    pairs = zip(plan.devices, modules, strict=True)
    coded = tuple(dataclasses.replace(device, module=module.finish()) for device, module in pairs)
    plan = dataclasses.replace(plan, devices=coded)
    setup.show("packing the weights")
    setup.on_refusals(refusals)
    stages = {"lowered": lowered.graph, "simplified": graph, "fused": program, "source": modules}
    for name, stage in stages.items():
        setup.observe(name, stage)
    return plan
