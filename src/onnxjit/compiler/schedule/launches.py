"""Drafts the tasks of a problem or a call, with the engines of its device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxjit.compiler.faults import FallbackLevel, Fallbacks, blaming
from onnxjit.compiler.formats import Format
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.serial import CountNonZero, NonZero
from onnxjit.compiler.kernels import forest, nonzero, serial
from onnxjit.compiler.kernels.cpu import engines, native
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.kernels.engine import Chooser, EngineChoice
from onnxjit.compiler.kernels.formula import length
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import (
    Attention,
    Buffer,
    CallWork,
    Contraction,
    FlowWork,
    HostCall,
    Problem,
    Projections,
    ReadWork,
    RepeatedWork,
    SerialWork,
    Work,
    buffers_written,
    nodes_of,
    parts,
)
from onnxjit.compiler.schedule.drafts import BufferUse, Draft
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.target import DeviceTarget, Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, CallTask, External, KernelTask, RepeatTask, Text


@dataclass(frozen=True)
class Codegen:
    """The devices that kernels are made for, their modules, and how engines are picked."""

    sites: Sequence[DeviceTarget]
    modules: Sequence[ModuleBuilder]
    choose: Chooser
    fallbacks: Fallbacks
    formats: frozenset[Format]


def drafts_of(work: Work, codegen: Codegen) -> list[Draft]:
    with blaming(nodes_of(work)):
        return list(_drafts(work, codegen))


def _drafts(work: Work, codegen: Codegen) -> Iterator[Draft]:
    assert not isinstance(work, HostCall | ReadWork | FlowWork)
    sites, modules = codegen.sites, codegen.modules
    if isinstance(work, RepeatedWork):
        yield _repeat(work, [draft for step in work.work for draft in drafts_of(step, codegen)])
        return
    if isinstance(work, SerialWork):
        target, written = sites[work.device].target, buffers_written(work)
        if isinstance(work.op, Forest):
            launch = forest.launch(work, work.op, target)
        elif isinstance(work.op, CountNonZero | NonZero):
            launch = nonzero.launch(work, target)
        elif isinstance(target, Target) or target.serial:
            launch = serial.launch(work, target)
        else:
            from onnxjit.compiler.kernels.gpu import engines as gpu_engines

            launch = gpu_engines.in_parallel(work, target)
        nodes = (work.node,)
        yield _kernel(launch, work.device, modules, written, nodes, launch.detail, launch.effort)
        return
    if isinstance(work, CallWork):
        if work.op.engine != "native":
            yield _call(work)
            return
        launch, written = native.launch(work), {x.access.memory for x in work.outputs if x}
        yield _kernel(launch, HOST, modules, written, (work.node,), launch.detail, 1)
        return
    work, device = _with_formats(work, codegen.formats), parts(work)[0].body.device
    target = sites[device].target
    if isinstance(target, Target):
        menu = engines.menu(work, target)
    else:
        from onnxjit.compiler.kernels.gpu import engines as gpu_engines  # slow to import

        menu = gpu_engines.menu(work, target)
    plain = codegen.fallbacks.level(*nodes_of(work)) >= FallbackLevel.SINGLE_ENGINE
    engine, knobs = (
        menu.most_general().resolve(EngineChoice()) if plain else menu.resolve(codegen.choose(menu))
    )
    assert engine is amx.CONV or not (isinstance(work, Contraction) and work.takes_pairs)
    main = engine.launch(work, target, knobs)
    for problem, launch in (*main.preparations, (work, main)):
        bodies = [part.body for part in parts(problem)]
        elementwise = sum(dims.product(body.shape) * length(body.formula) for body in bodies)
        yield _kernel(
            launch,
            device,
            modules,
            written=buffers_written(problem),
            nodes=nodes_of(problem),
            detail=(*launch.detail, *(f"; {body.note}" for body in bodies if body.note)),
            effort=launch.flops + 4 * elementwise,
            problem=menu.key if knobs and not plain else "",
        )


def _with_formats(problem: Problem, formats: frozenset[Format]) -> Problem:
    if isinstance(problem, Attention):
        scores, mix = (replace(x, formats=formats) for x in (problem.scores, problem.mix))
        return replace(problem, scores=scores, mix=mix)
    if isinstance(problem, Projections):
        return replace(
            problem, products=tuple(replace(x, formats=formats) for x in problem.products)
        )
    return problem.under(formats) if isinstance(problem, Contraction) else problem


def _kernel(
    launch: Launch,
    device: int,
    modules: Sequence[ModuleBuilder],
    written: set[Buffer],
    nodes: tuple[str, ...],
    detail: Text,
    effort: Dim,
    problem: str = "",
) -> Draft:
    args = launch.arguments
    others = [replace(launch, template=x, group=group) for x, group in launch.alternatives]
    threads = launch.items // launch.phases * max(x.group for x in (launch, *others))
    extents = (*args.extents(), threads) if device != HOST else ()
    task = KernelTask(
        bindings=(),
        device=device,
        engine=launch.engine,
        nodes=nodes,
        detail=detail,
        function=modules[device].function(launch, nodes),
        scalars=tuple(args.scalars),
        items=launch.items,
        phases=launch.phases,
        alternatives=tuple(modules[device].function(x, nodes) for x in others),
        choice=launch.choice,
        scratch=args.scratch,
        flops=launch.flops,
        effort=effort,
        problem=problem,
        extents=tuple(dict.fromkeys(extents)),
    )
    written = written | args.temporaries
    return Draft(
        task, [BufferUse(buffer, device, at, buffer in written) for buffer, at in args.buffers]
    )


def _repeat(rounds: RepeatedWork, drafts: Sequence[Draft]) -> Draft:
    kernels = [(d.task, len(d.uses)) for d in drafts if isinstance(d.task, KernelTask)]
    assert len(kernels) == len(drafts)
    task = RepeatTask(
        bindings=(),
        device=rounds.device,
        engine="repeat",
        nodes=tuple(dict.fromkeys((rounds.node, *(n for k, _ in kernels for n in k.nodes)))),
        detail=(rounds.count, " rounds of ", ", ".join(kernel.engine for kernel, _ in kernels)),
        kernels=tuple(kernels),
        count=rounds.count,
        flops=rounds.count * sum(kernel.flops for kernel, _ in kernels),
    )
    return Draft(task, [use for draft in drafts for use in draft.uses])


def _call(call: CallWork) -> Draft:
    operands = (*call.inputs, *call.outputs)
    task = CallTask(
        bindings=(),
        engine=call.op.engine,
        nodes=(call.node,),
        detail=(call.op.operator,),
        function=call.op.function,
        node=call.op.node,
        inputs=len(call.inputs),
        tensors=tuple(
            x
            and External(
                None if x.access.memory.dtype.hasobject else x.access.memory.dtype, x.shape
            )
            for x in operands
        ),
    )
    uses = [
        x
        and BufferUse(x.access.memory, HOST, x.access.offset, written=position >= len(call.inputs))
        for position, x in enumerate(operands)
    ]
    return Draft(task, uses)
