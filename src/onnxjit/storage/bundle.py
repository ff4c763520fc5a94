"""All that compiling a model has given, as sections of an archive.

Records are pickled. They are read only by the very code that wrote them, after the archive's digest
has been checked, and from a file that holds machine code anyway.
"""

from __future__ import annotations

import functools
import io
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from onnxjit.frozen import frozen
from onnxjit.plan.dims import Expr, atoms
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import Array, DType, Packed, Plan, Segment, State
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
    numbers: tuple[int, ...] = ()
    """For a stored plan, the number of each of its weights, device after device."""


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


class _StoredPlan(Plan):
    """The segments are most of a plan's records, and its bytecode runs without them."""

    pickled: memoryview

    @functools.cached_property
    def segments(self) -> tuple[Segment, ...]:
        segments: tuple[Segment, ...] = pickle.loads(self.pickled)[1]
        return segments


_LOADED_AT_ONCE = [*(x for x in Plan.__annotations__ if x != "segments"), "made"]


def write(
    writer: Writer,
    summary: ModelSummary,
    plans: Sequence[tuple[CompiledPlan, Sequence[Sequence[Weight]]]],
    stored: Mapping[Hashable, int] = {},
    first: int = 0,
    prefix: str = "",
) -> dict[Hashable, int]:
    """Writes the plans. Each comes with its uploaded weights, which are listed for each device.

    Weights are numbered. Earlier archives have those that are `stored`, and the result has the
    others, which are counted from `first`. Several bundles in one archive differ in `prefix`.
    """
    added: dict[Hashable, int] = {}
    numbers = dict(stored)
    for index, (built, devices) in enumerate(plans):
        for one in (one for weights in devices for one in weights):
            if one.memory not in numbers:
                numbers[one.memory] = added[one.memory] = number = first + len(added)
                writer.add(f"weight/{number}", [one.content().data])
        forms = [[(numbers[x.memory], x.dtype, x.shape) for x in weights] for weights in devices]
        plan = built.plan
        fields = {name: getattr(plan, name) for name in _LOADED_AT_ONCE}
        writer.add(f"{prefix}plan/{index}", [_pickled((fields, built.notices, forms))])
        writer.add(f"{prefix}segments/{index}", [_pickled(plan.segments)])
    writer.add(f"{prefix}outline", [pickle.dumps((summary, len(plans)))])
    return added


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


def read(*series: Archive, prefix: str = "") -> Bundle:
    """The plans of archives, of which each may use the weights of those before it."""
    sections: dict[str, Section] = {}
    plans: list[Callable[[], CompiledPlan]] = []
    for archive in series:
        sections |= (own := {name.removeprefix(prefix): x for name, x in archive.sections.items()})
        summary, count = pickle.loads(own["outline"].read())
        plans += (functools.partial(_plan, own, index, sections) for index in range(count))
    return Bundle(summary, plans)


def weight(sections: Mapping[str, Section], number: int) -> memoryview:
    return sections[f"weight/{number}"].read()


def _plan(own: Mapping[str, Section], index: int, sections: Mapping[str, Section]) -> CompiledPlan:
    _, (fields, notices, forms) = pickle.loads(own[f"plan/{index}"].read())
    plan = object.__new__(_StoredPlan)
    vars(plan).update(fields, pickled=own[f"segments/{index}"].read())
    numbers = tuple(number for weights in forms for number, _, _ in weights)
    contents = {number: weight(sections, number) for number in set(numbers)}
    for device, weights in zip(plan.devices, forms, strict=True):
        device.weights.extend(Packed(shape, dtype, contents[n]) for n, dtype, shape in weights)
    return CompiledPlan(plan, notices, numbers)
