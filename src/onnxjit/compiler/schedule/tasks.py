"""Turns a program into a plan: tasks in segments, with a place for every buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxjit.compiler.kernels import engines
from onnxjit.compiler.kernels.formula import length
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.kernels.problems import Buffer, HostCall, Problem, Program, parts
from onnxjit.compiler.schedule import memory
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import (
    Array,
    External,
    Guard,
    HostTask,
    KernelTask,
    Plan,
    Region,
    Segment,
    Space,
)


@dataclass
class _Stretch:
    """What becomes one segment."""

    launches: list[tuple[Problem, Launch]] = field(default_factory=list)
    host: HostCall | None = None

    def buffers(self) -> list[list[Buffer]]:
        return [[buffer for buffer, _ in launch.arguments.buffers] for _, launch in self.launches]


def schedule(
    program: Program, guards: Iterable[Guard], fixed: Mapping[str, Array], target: Target
) -> Plan:
    stretches = [_Stretch()]
    for work in program.work:
        if isinstance(work, HostCall):
            stretches[-1].host = work
            stretches.append(_Stretch())
        else:
            stretches[-1].launches.append((work, engines.launch(work, target)))
    return _Scheduler(stretches, target).plan(program, list(guards), fixed)


class _Scheduler:
    def __init__(self, stretches: Sequence[_Stretch], target: Target) -> None:
        self._stretches = stretches
        self._module = ModuleBuilder(target)
        self._numbers: dict[Space, dict[Buffer, int]] = {space: {} for space in Space}
        # The arena is laid out anew for each segment, so what outlives one is held outside it.
        self._carried: set[Buffer] = set()
        seen: set[Buffer] = set()
        for stretch in stretches:
            used = {buffer for task in stretch.buffers() for buffer in task if buffer.temporary}
            self._carried |= used & seen
            seen |= used

    def _number(self, space: Space, buffer: Buffer) -> int:
        return self._numbers[space].setdefault(buffer, len(self._numbers[space]))

    def _external(self, buffer: Buffer) -> int:
        return self._number(Space.EXTERNAL, buffer)

    def plan(self, program: Program, guards: list[Guard], fixed: Mapping[str, Array]) -> Plan:
        inputs = {name: self._external(buffer) for name, buffer in program.inputs.items()}
        arrived: Iterable[Buffer] = program.inputs.values()
        symbols: set[str] = set()
        segments = []
        for stretch in self._stretches:
            symbols.update(name for b in arrived if b.external for name in b.external.symbols)
            ready = [guard for guard in guards if dims.symbols(guard.dim) <= symbols]
            guards = [guard for guard in guards if guard not in ready]
            last = stretch.host.inputs if stretch.host else program.outputs.values()
            segments.append(self._segment(stretch, ready, last))
            arrived = stretch.host.outputs if stretch.host else ()
        assert not guards
        externals = self._numbers[Space.EXTERNAL]
        return Plan(
            inputs=inputs,
            outputs={name: self._external(buffer) for name, buffer in program.outputs.items()},
            externals=tuple(b.external or External(b.dtype, (b.size,)) for b in externals),
            constants={i: b.constant for b, i in externals.items() if b.constant is not None},
            fixed=fixed,
            weights=tuple(
                b.constant for b in self._numbers[Space.WEIGHT] if b.constant is not None
            ),
            module=self._module.finish(),
            segments=tuple(segments),
            checks=tuple(b.check for b in self._numbers[Space.FAULTS] if b.check),
        )

    def _segment(self, stretch: _Stretch, guards: list[Guard], last: Iterable[Buffer]) -> Segment:
        """`last` is what the host task or the caller reads after the kernels."""
        in_arena = [
            [buffer for buffer in task if buffer.temporary and buffer not in self._carried]
            for task in stretch.buffers()
        ]
        offsets, arena = memory.place(in_arena)
        externals = self._numbers[Space.EXTERNAL]
        known = len(externals)
        kernels = tuple(self._task(*launch, offsets) for launch in stretch.launches)
        for buffer in last:
            self._external(buffer)
        allocations = tuple(i for b, i in externals.items() if i >= known and b.constant is None)
        host = None
        if call := stretch.host:
            inputs, outputs = (tuple(map(self._external, b)) for b in (call.inputs, call.outputs))
            op = call.op
            host = HostTask(
                op.model, inputs, outputs, call.node, op.operator, op.reason, call.sources
            )
        return Segment(tuple(guards), allocations, arena, kernels, host)

    def _region(self, buffer: Buffer, elements: Dim, offsets: Mapping[Buffer, Dim]) -> Region:
        offset = elements * buffer.dtype.itemsize
        if buffer in offsets:
            return Region(Space.ARENA, 0, offsets[buffer] + offset)
        space = Space.FAULTS if buffer.check else Space.EXTERNAL
        if buffer.constant is not None:
            space = Space.WEIGHT
        return Region(space, self._number(space, buffer), offset)

    def _task(self, problem: Problem, launch: Launch, offsets: Mapping[Buffer, Dim]) -> KernelTask:
        args = launch.arguments
        bodies = [part.body for part in parts(problem)]
        elementwise = sum(dims.product(body.shape) * length(body.formula) for body in bodies)
        return KernelTask(
            function=self._module.function(launch),
            bindings=tuple(self._region(*binding, offsets) for binding in args.buffers),
            scalars=tuple(args.scalars),
            items=launch.items,
            scratch=args.scratch,
            flops=launch.flops,
            effort=launch.flops + 4 * elementwise,
            engine=launch.engine,
            nodes=tuple(dict.fromkeys(node for body in bodies for node in body.nodes)),
            detail=(*launch.detail, *(f"; {body.note}" for body in bodies if body.note)),
        )
