"""All that compiling a model has given, as sections of an archive.

Records are pickled. They are read only by the very code that wrote them, after the archive's digest
has been checked, and from a file that holds machine code anyway.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxjit.frozen import frozen
from onnxjit.plan.dims import Expr, atoms
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import Array, DType, Packed, Plan, State
from onnxjit.storage.archive import Archive, Section, Writer


class Notice(NamedTuple):
    """A fallback that the user is told of, or that `strict` forbids."""

    problem: str
    consequence: str
    operator: str
    node: str
    reason: str


@frozen()
class ModelSummary:
    """The facts about a model that hold for all its plans."""

    interface: Interface
    notices: tuple[Notice, ...]
    locations: tuple[str, ...]
    """The files of the model's external data."""
    has_general_plan: bool
    """Whether the first plan was compiled before any run."""
    portable: bool = True
    """Whether the plans depend on no shape rule of the user's, which could be another next time."""
    states: tuple[State, ...] = ()
    """The inputs that a plan could update in place."""


class CompiledPlan(NamedTuple):
    """A plan, with the notices that the user gets when it is loaded."""

    plan: Plan
    notices: tuple[Notice, ...]


class Weight(Protocol):
    """A weight that has been uploaded. Plans that share it have the same `memory`."""

    @property
    def memory(self) -> Hashable: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def content(self) -> Array: ...


@frozen()
class Bundle:
    """The stored plans of a model. Each is read when its function is called."""

    summary: ModelSummary
    plans: Sequence[Callable[[], CompiledPlan]]


def write(
    writer: Writer,
    summary: ModelSummary,
    plans: Sequence[tuple[CompiledPlan, Sequence[Sequence[Weight]]]],
) -> None:
    """Writes the plans. Each comes with its uploaded weights, which are listed for each device."""
    numbers: dict[Hashable, int] = {}
    for index, (built, devices) in enumerate(plans):
        for weight in (weight for weights in devices for weight in weights):
            if weight.memory not in numbers:
                number = numbers[weight.memory] = len(numbers)
                writer.add(f"weight/{number}", [weight.content().data])
        forms = [[(numbers[x.memory], x.dtype, x.shape) for x in weights] for weights in devices]
        writer.add(f"plan/{index}", [_pickled((built, forms))])
    writer.add("outline", [pickle.dumps((summary, len(plans)))])


def _pickled(records: object) -> bytes:
    """Pickles records after all their atoms, innermost first, so that deep dims need no
    recursion."""
    found: list[Expr] = []

    class Finder(pickle.Pickler):
        def reducer_override(self, x: object) -> Any:
            if not isinstance(x, Expr):
                return NotImplemented
            found.append(x)
            return int, ()

    Finder(io.BytesIO()).dump(records)
    return pickle.dumps((atoms(found), records))


def read(archive: Archive) -> Bundle:
    summary, count = pickle.loads(archive.sections["outline"].read())
    return Bundle(summary, [functools.partial(_plan, archive.sections, i) for i in range(count)])


def _plan(sections: Mapping[str, Section], index: int) -> CompiledPlan:
    _, ((plan, notices), forms) = pickle.loads(sections[f"plan/{index}"].read())

    def weight(number: int, dtype: DType, shape: tuple[int, ...]) -> Array:
        content = sections[f"weight/{number}"].read()
        return np.frombuffer(content, dtype).reshape(shape).view(Packed)

    devices = tuple(
        dataclasses.replace(device, weights=[weight(*form) for form in weights])
        for device, weights in zip(plan.devices, forms, strict=True)
    )
    return CompiledPlan(dataclasses.replace(plan, devices=devices), notices)
