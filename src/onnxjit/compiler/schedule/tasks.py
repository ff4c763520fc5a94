"""Turns a program into a plan: tasks in segments, on queues, with a place for every buffer."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxjit.compiler.faults import BugSite, CompilerBug
from onnxjit.compiler.graph.primitives import Read, Reference
from onnxjit.compiler.problems import Buffer, FusedModel, HostCall
from onnxjit.compiler.schedule import memory
from onnxjit.compiler.schedule.drafts import BufferLocations, BufferUse, Draft
from onnxjit.compiler.schedule.launches import Codegen, drafts_of
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.schedule.queues import assign_queues
from onnxjit.compiler.target import DeviceTarget
from onnxjit.plan import dims
from onnxjit.plan.fences import with_waits
from onnxjit.plan.records import (
    HOST,
    Array,
    ControlFlowTask,
    CopyTask,
    DevicePlan,
    External,
    Guard,
    HostTask,
    Plan,
    ReferenceTask,
    Region,
    Segment,
    SizeRead,
    Space,
    Task,
)


@dataclass
class _SegmentDraft:
    """The work that becomes one segment."""

    arrived: Iterable[Buffer]
    drafts: list[Draft] = field(default_factory=list)
    wanted: Iterable[Buffer] = ()
    """What the host task or the caller reads after the tasks."""
    host: HostCall | None = None


def schedule(
    program: FusedModel, guards: Iterable[Guard], fixed: Mapping[str, Array], codegen: Codegen
) -> Plan:
    faults: list[BugSite] = []
    stretches, whereabouts = [stretch := _SegmentDraft(program.inputs.values())], BufferLocations()
    whereabouts.arrive(stretch.arrived)
    for work in program.work:
        if isinstance(work, HostCall):
            stretch.host, stretch.wanted = work, work.inputs
            stretch.drafts += whereabouts.to_host(stretch.wanted)
            stretches.append(stretch := _SegmentDraft(work.outputs))
            whereabouts.arrive(stretch.arrived)
            continue
        try:
            for draft in drafts_of(work, codegen):
                stretch.drafts += whereabouts.before(draft)
        except CompilerBug as bug:  # one more attempt then serves all layers that have this bug
            faults += bug.faults
    if faults:
        raise CompilerBug(*faults)
    stretch.wanted = program.outputs.values()
    stretch.drafts += whereabouts.to_host(stretch.wanted)
    return _Scheduler(stretches, codegen.sites).plan(program, list(guards), fixed, codegen.modules)


class _Scheduler:
    def __init__(self, stretches: Sequence[_SegmentDraft], sites: Sequence[DeviceTarget]) -> None:
        self._stretches, self._sites = stretches, sites
        self._numbers: dict[tuple[Space, int], dict[Buffer, int]] = defaultdict(dict)
        self._allocated: dict[tuple[int, int], None] = {}
        # The arena is laid out anew for each segment, so what outlives one is held outside it.
        self._carried: set[tuple[Buffer, int]] = set()
        seen: set[tuple[Buffer, int]] = set()
        for stretch in stretches:
            used = {use.home for draft in stretch.drafts for use in draft.present}
            self._carried |= used & seen
            seen |= used

    def _table(self, space: Space, device: int = HOST) -> dict[Buffer, int]:
        """The numbering of a memory class's buffers. Only weights are numbered for each device."""
        return self._numbers[space, device if space is Space.WEIGHT else HOST]

    def _number(self, space: Space, buffer: Buffer, device: int = HOST) -> int:
        table = self._table(space, device)
        return table.setdefault(buffer, len(table))

    def _external(self, buffer: Buffer) -> int:
        return self._number(Space.EXTERNAL, buffer)

    def plan(
        self,
        program: FusedModel,
        guards: list[Guard],
        fixed: Mapping[str, Array],
        modules: Sequence[ModuleBuilder],
    ) -> Plan:
        symbols: set[str] = set()
        segments, waiting = [], {guard: dims.symbols(guard.dim) for guard in guards}
        for stretch in self._stretches:
            for buffer in stretch.arrived:
                symbols.update(buffer.external.symbols if buffer.external else ())
                self._allocated[HOST, self._external(buffer)] = None
            ready = [guard for guard, needed in waiting.items() if needed <= symbols]
            for guard in ready:
                del waiting[guard]
            segments.append(segment := self._segment(stretch, ready))
            symbols.update(segment.host.symbols if isinstance(segment.host, SizeRead) else ())
        assert not waiting
        externals = self._table(Space.EXTERNAL)
        return Plan(
            inputs={name: self._external(buffer) for name, buffer in program.inputs.items()},
            outputs={name: self._external(buffer) for name, buffer in program.outputs.items()},
            externals=tuple(b.external or External(b.dtype, (b.size,)) for b in externals),
            constants={
                i: b.constant for b, i in externals.items() if isinstance(b.constant, np.ndarray)
            },
            fixed=fixed,
            devices=tuple(
                DevicePlan(module.finish(), [w for w in weights if w is not None])
                for device, module in enumerate(modules)
                for weights in [[b.constant for b in self._table(Space.WEIGHT, device)]]
            ),
            segments=tuple(segments),
            checks=tuple(b.check for b in self._table(Space.FAULTS) if b.check),
            functions=tuple(b.function for b in self._table(Space.FUNCTION)),
        )

    def _segment(self, stretch: _SegmentDraft, guards: list[Guard]) -> Segment:
        assign_queues(stretch.drafts, self._sites)
        arenas = [self._arena(stretch.drafts, device) for device in range(len(self._sites))]
        known = len(self._allocated)
        tasks: Sequence[Task] = [
            dataclasses.replace(
                draft.task, bindings=tuple(self._region(use, arenas) for use in draft.uses)
            )
            for draft in stretch.drafts
        ]
        if len({task.lane for task in tasks}) > 1:
            tasks = with_waits(tasks)
        for buffer in stretch.wanted:
            index = self._external(buffer)
            if buffer.constant is None:
                self._allocated[HOST, index] = None
        host = self._host(stretch.host) if stretch.host else None
        allocations, sizes = tuple(self._allocated)[known:], tuple(a.sizes for a in arenas)
        lives = tuple(arena.lifetimes for arena in arenas)
        return Segment(tuple(guards), allocations, sizes, tuple(tasks), host, lives)

    def _host(self, call: HostCall) -> HostTask | SizeRead:
        inputs, outputs = (tuple(map(self._external, b)) for b in (call.inputs, call.outputs))
        if isinstance(op := call.op, Read):
            return SizeRead(inputs[0], op.symbols, call.node)
        fields = op.model, inputs, outputs, call.node, op.operator, call.sources
        return (
            ReferenceTask(*fields, op.reason)
            if isinstance(op, Reference)
            else ControlFlowTask(*fields)
        )

    def _arena(self, drafts: Sequence[Draft], device: int) -> memory.Arena:
        def is_local(use: BufferUse) -> bool:
            return use.device == device and use.buffer.temporary and use.home not in self._carried

        uses = [
            (
                0 if isinstance(draft.task, CopyTask) else draft.task.queue,
                [use.buffer for use in draft.present if is_local(use)],
            )
            for draft in drafts
        ]
        return memory.place(uses, contiguous=device == HOST)

    def _region(self, use: BufferUse | None, arenas: Sequence[memory.Arena]) -> Region | None:
        if use is None:
            return None
        buffer, device = use.home
        offset = use.offset * buffer.dtype.itemsize
        if buffer in arenas[device].places:
            slot, start = arenas[device].places[buffer]
            return Region(Space.ARENA, device, slot, start + offset, use.written)
        space = Space.EXTERNAL
        if buffer.check or buffer.function:
            space = Space.FAULTS if buffer.check else Space.FUNCTION
        elif buffer.constant is not None and not buffer.external:
            space = Space.WEIGHT
        index = self._number(space, buffer, device)
        if space is Space.EXTERNAL and buffer.constant is None:
            self._allocated[device, index] = None
        return Region(space, device, index, offset, use.written)
