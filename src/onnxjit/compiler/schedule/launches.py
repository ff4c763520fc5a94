"""Drafts the tasks of a problem or a call, with the engines of its device."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.faults import FallbackLevel, Fallbacks, blaming
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.engine import Chooser, EngineChoice
from onnxjit.compiler.kernels.formula import length
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.module import ModuleBuilder
from onnxjit.compiler.problems import (
    Access,
    Buffer,
    CallWork,
    Chain,
    Contraction,
    Part,
    Problem,
    RepeatedWork,
    StoredTensor,
    Work,
    buffers_read,
    buffers_written,
    device_of,
    nodes_of,
    parts,
)
from onnxjit.compiler.schedule.drafts import BufferUse, Draft
from onnxjit.compiler.schedule.shares import Shares
from onnxjit.compiler.schedule.strands import strands_of
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import HOST, CallTask, External, KernelTask, RepeatTask


@frozen()
class Codegen:
    """The devices that kernels are made for, their modules, and how engines are picked."""

    sites: Sequence[DeviceTarget]
    modules: Sequence[ModuleBuilder]
    choose: Chooser
    fallbacks: Fallbacks
    formats: frozenset[Format]
    shares: Shares


def drafts_of(work: Work, codegen: Codegen, in_loop: bool = False) -> list[Draft]:
    with blaming(nodes_of(work)):
        if isinstance(work, RepeatedWork):
            return [_repeat(work, codegen)]
        if isinstance(work, Contraction | Chain):
            work = work.under(codegen.formats)
        if isinstance(work, Problem):
            return list(_kernels(work, codegen, in_loop))
        assert isinstance(work, CallWork)
        return [_call(work)]


def _kernels(work: Problem, codegen: Codegen, in_loop: bool) -> Iterator[Draft]:
    menu = codegen.sites[device := device_of(work)].family.menu(work)
    plain = codegen.fallbacks.level(*nodes_of(work)) >= FallbackLevel.SINGLE_ENGINE
    engine, knobs = (
        menu.most_general().resolve(EngineChoice()) if plain else menu.resolve(codegen.choose(menu))
    )
    main = engine.launch(work, menu.target, knobs)
    for problem, launch in (*main.preparations, (work, main)):
        bodies = [part.body for part in parts(problem)]
        elementwise = sum(dims.product(body.shape) * (length(body.formula) or 1) for body in bodies)
        effort = launch.flops + launch.effort + 4 * elementwise
        style = codegen.shares.style(problem, launch, effort, in_loop)
        task = codegen.modules[device].task(replace(launch, style=style), nodes_of(problem))
        task = replace(
            task,
            device=device,
            detail=(*launch.detail, *(f"; {body.note}" for body in bodies if body.note)),
            effort=effort,
            problem=menu.key if knobs and not plain else "",
        )
        args = launch.arguments
        written = buffers_written(problem) | args.temporaries
        uses: list[BufferUse | None] = [
            BufferUse(x, device, at, x in written) for x, at in args.buffers
        ]
        yield Draft(task, uses, _overwrites(problem, launch))


def _overwrites(problem: Problem, launch: Launch) -> dict[Buffer, Buffer]:
    """Pairs results with operands that are read only where those are written."""
    if not (launch.last_stores and isinstance(problem, Part)):
        return {}
    body, reads, sources = problem.body, Counter(buffers_read(problem)), dict[Buffer, Buffer]()
    steps = (x for x in body.formula.steps if x.op == "load" and not x.args)
    loads = Counter(body.operands[x.operand or 0] for x in steps)
    stores = Counter(x.memory for x in body.written())
    for to in (body.operands[operand] for _, operand in launch.last_stores):
        for load, count in loads.items() if stores[to.memory] == 1 else ():
            if _layout(load) == _layout(to) and reads[load.memory] == count:
                sources[to.memory], reads[load.memory] = load.memory, 0
                break
    return sources


def _layout(access: Access) -> tuple[object, ...]:
    return access.memory.size, access.memory.dtype.itemsize, access.offset, access.strides


def _repeat(rounds: RepeatedWork, codegen: Codegen) -> Draft:
    steps = [drafts_of(step, codegen, in_loop=True) for step in rounds.work]
    drafts = [draft for step in steps for draft in step]
    kernels = [(d.task, len(d.uses)) for d in drafts if isinstance(d.task, KernelTask)]
    assert len(kernels) == len(drafts)
    strands = zip(steps, strands_of(rounds.work), strict=True)
    has_phases = any(kernel.phases != 1 for kernel, _ in kernels)
    task = RepeatTask(
        bindings=(),
        device=rounds.device,
        engine="repeat",
        nodes=tuple(dict.fromkeys((rounds.node, *(n for k, _ in kernels for n in k.nodes)))),
        detail=(rounds.count, " rounds of ", ", ".join(kernel.engine for kernel, _ in kernels)),
        kernels=tuple(kernels),
        count=rounds.count,
        flops=rounds.count * sum(kernel.flops for kernel, _ in kernels),
        function=""
        if has_phases
        else codegen.modules[rounds.device].strands_function([rounds.node]),
        strands=tuple(strand for step, strand in strands for _ in step),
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
        tensors=tuple(x and _external(x) for x in operands),
    )
    uses = [
        x and BufferUse(x.access.memory, HOST, x.access.offset, written=at >= len(call.inputs))
        for at, x in enumerate(operands)
    ]
    return Draft(task, uses)


def _external(x: StoredTensor) -> External:
    return External(None if x.access.memory.dtype.hasobject else x.access.memory.dtype, x.shape)
