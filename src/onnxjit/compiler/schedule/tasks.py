"""Turns a program into a plan: tasks in segments, on queues, with a place for every buffer."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxjit.compiler.family import DeviceTarget
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.problems import Buffer, Cell, FusedModel, HostCall, ReadWork
from onnxjit.compiler.schedule import memory
from onnxjit.compiler.schedule.cells import shared_cells
from onnxjit.compiler.schedule.drafts import BufferUse, Draft
from onnxjit.compiler.schedule.launches import Codegen
from onnxjit.compiler.schedule.queues import assign_queues
from onnxjit.compiler.schedule.segments import JumpDraft, SegmentDraft, draft_segments
from onnxjit.plan.control import Jump, Junction, Reservation
from onnxjit.plan.fences import with_waits
from onnxjit.plan.records import (
    HOST,
    Array,
    ControlFlowTask,
    CopyTask,
    DevicePlan,
    EdgeTask,
    External,
    Guard,
    HostTask,
    ModuleCode,
    Plan,
    ReferenceTask,
    Region,
    Segment,
    SizeRead,
    Space,
    Task,
)

_CELL = External(None, (), is_cell=True)


def schedule(
    program: FusedModel, guards: Iterable[Guard], fixed: Mapping[str, Array], codegen: Codegen
) -> Plan:
    """The plan has no code yet, since other cores may still be compiling that."""
    drafts = draft_segments(program, guards, codegen)
    return _Scheduler(drafts, codegen.sites).plan(program, fixed)


class _Scheduler:
    def __init__(self, drafts: Sequence[SegmentDraft], sites: Sequence[DeviceTarget]) -> None:
        self._numbers = {draft: number for number, draft in enumerate(drafts)}
        self._sites = sites
        rows = (len(draft.drafts) + bool(draft.step) for draft in drafts)
        self._rows = list(itertools.accumulate(rows, initial=0))
        """For each segment, the position of its first task in `explain()`."""
        self._tables: dict[tuple[Space, int], dict[Buffer, int]] = defaultdict(dict)
        self._externals: dict[Buffer | Cell, int] = {}
        self._shared = shared_cells(drafts) if drafts[1:] else {}
        self._allocated: dict[tuple[int, int], None] = {}
        self._reserved: dict[tuple[Buffer, int], Reservation] = {}
        # The arena is laid out anew for each segment, so what outlives one is held in a cell.
        self._carried: set[tuple[Buffer, int]] = set()
        seen: set[tuple[Buffer, int]] = set()
        for segment in drafts:
            used = {use.home for draft in segment.drafts for use in draft.present}
            self._carried |= (used & seen) | {(buffer, HOST) for buffer in segment.wanted}
            seen |= used

    def _table(self, space: Space, device: int = HOST) -> dict[Buffer, int]:
        """The numbering of a memory class's buffers. Only weights are numbered for each device."""
        return self._tables[space, device if space is Space.WEIGHT else HOST]

    def _external(self, value: Buffer | Cell) -> int:
        owner = (value.cell or value) if isinstance(value, Buffer) else value
        return self._externals.setdefault(self._shared.get(owner, owner), len(self._externals))

    def plan(self, program: FusedModel, fixed: Mapping[str, Array]) -> Plan:
        segments = tuple(map(self._segment, self._numbers))
        arrays = {x: i for x, i in self._externals.items() if isinstance(x, Buffer) and x.external}
        externals = {index: buffer.external for buffer, index in arrays.items()}
        return Plan(
            inputs={name: self._external(buffer) for name, buffer in program.inputs.items()},
            outputs={name: self._external(buffer) for name, buffer in program.outputs.items()},
            externals=tuple(externals.get(i) or _CELL for i in range(len(self._externals))),
            constants={  # a copy, since a view would keep the whole model's bytes alive
                i: b.constant.copy()
                for b, i in arrays.items()
                if isinstance(b.constant, np.ndarray)
            },
            fixed=fixed,
            devices=tuple(
                DevicePlan(ModuleCode(()), [w for w in weights if w is not None])
                for device in range(len(self._sites))
                for weights in [[b.constant for b in self._table(Space.WEIGHT, device)]]
            ),
            segments=segments,
            checks=tuple(b.check for b in self._table(Space.FAULTS) if b.check),
            functions=tuple(b.function for b in self._table(Space.FUNCTION)),
        )

    def _segment(self, segment: SegmentDraft) -> Segment:
        for buffer in segment.arrived:
            self._allocated[HOST, self._external(buffer)] = None
        assign_queues(segment.drafts, self._sites)
        arenas = [self._arena(segment.drafts, device) for device in range(len(self._sites))]
        allocated, reserved = len(self._allocated), len(self._reserved)
        tasks: Sequence[Task] = [
            dataclasses.replace(
                draft.task, bindings=tuple(use and self._region(use, arenas) for use in draft.uses)
            )
            for draft in segment.drafts
        ]
        if len({task.lane for task in tasks}) > 1:
            tasks = with_waits(tasks)
        for buffer in segment.wanted:
            self._region(BufferUse(buffer, HOST, 0, written=False), arenas)
        return Segment(
            guards=tuple(segment.guards),
            allocations=tuple(itertools.islice(self._allocated, allocated, None)),
            arenas=tuple(arena.sizes for arena in arenas),
            tasks=tuple(tasks),
            host=self._step(segment, arenas),
            lifetimes=tuple(arena.lifetimes for arena in arenas),
            reservations=tuple(itertools.islice(self._reserved.values(), reserved, None)),
            symbols=segment.symbols,
            jumps=tuple(map(self._jump, segment.jumps)),
            loop=segment.loop,
            retry=self._numbers[segment.retry] if segment.retry else 0,
        )

    def _jump(self, jump: JumpDraft) -> Jump:
        swaps = ((a.device, self._external(a), self._external(b)) for a, b in jump.swaps)
        return Jump(self._numbers[jump.target], jump.condition, jump.sizes, tuple(swaps))

    def _step(
        self, segment: SegmentDraft, arenas: Sequence[memory.Arena]
    ) -> HostTask | SizeRead | Junction | None:
        match step := segment.step:
            case ReadWork():
                use = BufferUse(step.source.memory, HOST, step.source.offset, written=False)
                return SizeRead(self._region(use, arenas), step.op.symbols, step.node)
            case HostCall():
                return self._host(step)
            case Junction() if segment.end:
                first, end = (
                    self._rows[self._numbers[x] + (x is segment)] for x in (segment, segment.end)
                )
                tasks = f"tasks {first} to {end - 1}" if first < end else "no tasks"
                return step._replace(detail=f"{step.detail} {tasks}")
        return step

    def _host(self, call: HostCall) -> HostTask:
        inputs, outputs = (tuple(map(self._external, b)) for b in (call.inputs, call.outputs))
        fields = inputs, outputs, call.node, call.op.operator, call.sources
        if isinstance(op := call.op, p.Edge):
            return EdgeTask(*fields, op.function)
        assert isinstance(op, p.Fallback)
        kind = ControlFlowTask if isinstance(op, p.ControlFlow) else ReferenceTask
        return kind(*fields, op.model, op.reason)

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
        overwrites = [draft.overwrites for draft in drafts]
        return memory.place(uses, overwrites, contiguous=device == HOST)

    def _region(self, use: BufferUse, arenas: Sequence[memory.Arena]) -> Region:
        buffer, device = use.home
        offset = use.offset * buffer.dtype.itemsize
        if buffer in arenas[device].places:
            slot, start = arenas[device].places[buffer]
            return Region(Space.ARENA, device, slot, start + offset, use.written)
        if buffer.check or buffer.function or (buffer.constant is not None and not buffer.external):
            space = Space.FAULTS if buffer.check else Space.FUNCTION
            space = space if buffer.constant is None else Space.WEIGHT
            table = self._table(space, device)
            return Region(space, device, table.setdefault(buffer, len(table)), offset, use.written)
        index = self._external(buffer)
        if buffer.external and buffer.constant is None:
            self._allocated[device, index] = None
        elif not buffer.external and use.written:
            # Another device's copy of a cell may still be read at its earlier length.
            extends = buffer.extends or bool(buffer.cell and buffer.cell.device != device)
            size = buffer.size * buffer.dtype.itemsize
            self._reserved.setdefault(use.home, Reservation(device, index, size, extends))
        return Region(Space.EXTERNAL, device, index, offset, use.written)
