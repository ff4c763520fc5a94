"""Drafts the tasks of a problem or a call, with the engines of its device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxjit.compiler.kernels import engines, native
from onnxjit.compiler.kernels.formula import length
from onnxjit.compiler.kernels.gpu import engines as gpu_engines
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.problems import Buffer, Invocation, Problem, parts
from onnxjit.compiler.schedule.drafts import Draft, Use
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.target import Site, Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, CallTask, External, KernelTask, Text


def drafts_of(
    work: Problem | Invocation, sites: Sequence[Site], modules: Sequence[ModuleBuilder]
) -> Iterator[Draft]:
    if isinstance(work, Invocation):
        if work.op.engine != "native":
            yield _call(work)
            return
        launch, written = native.launch(work), {x.access.memory for x in work.outputs if x}
        yield _kernel(launch, HOST, modules, written, (work.node,), launch.detail, 1)
        return
    device = parts(work)[0].body.device
    target = sites[device].target
    if isinstance(target, Target):
        launches = [(work, engines.launch(work, target))]
    else:
        launches = gpu_engines.launches(work, target)
    for problem, launch in launches:
        bodies = [part.body for part in parts(problem)]
        elementwise = sum(dims.product(body.shape) * length(body.formula) for body in bodies)
        yield _kernel(
            launch,
            device,
            modules,
            written={access.memory for body in bodies for access in body.written()},
            nodes=tuple(dict.fromkeys(node for body in bodies for node in body.nodes)),
            detail=(*launch.detail, *(f"; {body.note}" for body in bodies if body.note)),
            effort=launch.flops + 4 * elementwise,
        )


def _kernel(
    launch: Launch,
    device: int,
    modules: Sequence[ModuleBuilder],
    written: set[Buffer],
    nodes: tuple[str, ...],
    detail: Text,
    effort: Dim,
) -> Draft:
    args = launch.arguments
    extents = (*args.extents(), launch.items * launch.group) if device != HOST else ()
    task = KernelTask(
        bindings=(),
        device=device,
        engine=launch.engine,
        nodes=nodes,
        detail=detail,
        function=modules[device].function(launch),
        scalars=tuple(args.scalars),
        items=launch.items,
        scratch=args.scratch,
        flops=launch.flops,
        effort=effort,
        extents=tuple(dict.fromkeys(extents)),
    )
    written = written | args.temporaries
    return Draft(task, [Use(buffer, device, at, buffer in written) for buffer, at in args.buffers])


def _call(call: Invocation) -> Draft:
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
        x and Use(x.access.memory, HOST, x.access.offset, written=position >= len(call.inputs))
        for position, x in enumerate(operands)
    ]
    return Draft(task, uses)
