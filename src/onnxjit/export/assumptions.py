"""Puts what plans assume into words: for the report, and for the statuses of the library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.frontend.shapes.assumptions import breaks
from onnxjit.devices.cpu.abi import Exit
from onnxjit.execution.recompile_reasons import labels_in, labels_of, spelled
from onnxjit.export.library.records import NONE
from onnxjit.plan import dims
from onnxjit.plan.control import Junction
from onnxjit.plan.dims import Dim
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import IndexCheck, Plan
from onnxjit.runtime.faults import on_inputs


def inputs_assumed(plan: Plan, interface: Interface) -> list[str]:
    """What a plan assumes of a feed, besides sizes."""
    found = [f"{name!r} is {np.array2string(x, separator=', ')}" for name, x in plan.fixed.items()]
    found += (f"{x.name!r} is fed" for x in interface.overridable if x.name in plan.inputs)
    for port in interface.inputs:
        if port.is_optional:
            found.append(f"{port.name!r} is {'fed' if port.name in plan.inputs else 'left out'}")
        elif not port.shape:
            rank = len(plan.externals[plan.inputs[port.name]].symbols)
            if rank or port.shape is None:
                found.append(f"{port.name!r} has rank {rank}")
    return found + ["caches are bound to be updated in place"] * bool(plan.shared)


def assumed(plan: Plan, interface: Interface) -> list[str]:
    """All that a plan assumes and the model does not declare."""
    labels, declared = labels_of(plan), dict[str, int]()
    for port in (*interface.inputs, *interface.overridable):
        names = plan.externals[plan.inputs[port.name]].symbols if port.name in plan.inputs else ()
        declared |= {
            x: n for x, n in zip(names, port.shape or (), strict=False) if isinstance(n, int)
        }
    guards = (
        guard
        for segment in plan.segments
        for guard in segment.guards
        if not segment.retry
        and (dims.symbols(guard.dim) - declared.keys() or breaks(declared, [guard]))
        and not (guard.relation == ">=" and dims.terms(guard.dim)[-1] == ((), dims.LARGEST))
    )
    texts = (spelled(guard, labels_in(guard.dim, labels)) for guard in guards)
    return list(dict.fromkeys((*inputs_assumed(plan, interface), *texts)))


class Failures:
    """The fields of a plan's `Failure` records."""

    def __init__(self, plan: Plan) -> None:
        assert plan.bytecode
        self._plan, self._code, self._labels = plan, plan.bytecode, labels_of(plan)

    def exits(self) -> Iterator[dict[str, Any]]:
        segments = self._plan.segments
        yield _failure(Exit.GUARD, ["An input has another rank than the plan is for."])
        for number, segment in enumerate(segments):
            for place, guard in enumerate(() if segment.retry else segment.guards, 1):
                claim = spelled(guard, labels_in(guard.dim, self._labels))
                parts = f"The plan assumes that {claim}", *self._facts(", but", guard.dim), "."
                yield _failure(Exit.result(Exit.GUARD, number, place, len(segments)), parts)
            if isinstance(segment.host, Junction) and (text := segment.host.rejection):
                words = "".join(x if isinstance(x, str) else self._spelled(x) for x in text)
                facts = self._facts(", where", *(x for x in text if not isinstance(x, str)))
                yield _failure(Exit.result(Exit.REJECT, number), [words.rstrip("."), *facts, "."])

    def faults(self) -> Iterator[dict[str, Any]]:
        for number, check in enumerate(self._plan.checks):
            assert isinstance(check, IndexCheck)
            flag = self._code.faults + 2 * number
            parts: list[str | int] = [f"Node {check.node!r} failed{on_inputs(check.sources)}: "]
            if check.complaint:
                parts.append(check.complaint.rstrip("."))
            else:
                axis = f" is out of range. The axis has {self._spelled(check.size)} elements"
                parts += "index ", flag + 1, axis, *self._facts(", where", check.size)
            yield _failure(flag, [*parts, "."])

    def _spelled(self, dim: Dim) -> str:
        return dims.spell(dim, labels_in(dim, self._labels))

    def _facts(self, joint: str, *sizes: Dim) -> Iterator[str | int]:
        """The label of each symbol, and the register that has its value."""
        labels = {x: label for size in sizes for x, label in labels_in(size, self._labels).items()}
        for name in (name for name in labels if name in self._code.symbols):
            yield from (f"{joint} {labels[name]} is ", self._code.symbols[name])
            joint = " and"


def _failure(cause: int, parts: Sequence[str | int]) -> dict[str, Any]:
    """Each number among the parts is a register."""
    pieces: list[dict[str, Any]] = [{"text": "", "register": NONE}]
    for part in parts:
        if isinstance(part, str):
            pieces[-1]["text"] += part
        else:
            pieces[-1]["register"] = part
            pieces.append({"text": "", "register": NONE})
    return {"cause": cause, "pieces": pieces}
