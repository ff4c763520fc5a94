"""What lowering knows of the model's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any

import numpy as np

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend.decoders.kv_caches import growing_axes
from onnxjit.compiler.frontend.host import ResultType
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.shapes.assumptions import solve
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.devices import Buffer
from onnxjit.devices.device import read_now
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array, Rounds, State


@frozen()
class Witness:
    """A run that no plan so far could serve. The next lowering must hold for it."""

    feeds: Mapping[str, Any]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes that the run got to see, of reads and of host results."""
    types: Mapping[str, ResultType] = field(default_factory=dict)
    usual: Mapping[str, int] = field(default_factory=dict)
    """The sizes of an earlier run that got to its end."""
    rounds: Rounds = field(default_factory=dict)
    shared: tuple[State, ...] = ()

    def value(self, name: str) -> Array:
        if isinstance(fed := self.feeds[name], Buffer):
            return read_now(fed)
        return np.array(fed)


class Inputs:
    """The inputs' sizes in terms of each other, which each attempt at lowering refines."""

    def __init__(self, model: Model, witness: Witness | None) -> None:
        self.witness = witness
        self.fixed: dict[str, Array] = {}
        self.sizes = dict(witness.sizes) if witness else {}
        required, overridable = model.interface.inputs, model.interface.overridable
        self.absent = [x.name for x in required if witness and x.name not in witness.feeds]
        """The optional inputs that the plan does without."""
        present = (x for x in required if x.name not in self.absent)
        self.ports = [x.given for x in present]
        self.ports += [x for x in overridable if witness and x.name in witness.feeds]
        self.symbols: dict[str, tuple[str, ...]] = {}
        self.expected: dict[str, Dim] = {}
        self.hints: dict[str, int] = {}
        self.guessed = False
        """Whether a size was taken to be something that the file does not promise."""
        self.growing: set[str] = set()
        """The symbols that may be 0."""
        self._growing_axes = growing_axes(model.nodes, self.ports)
        self._named: dict[tuple[str, int | None], Dim] = {}
        for port in self.ports:
            if port.dtype is not None and (port.dtype in COMPILED or port.dtype.hasobject):
                self._declare(port)

    def _declare(self, port: Port) -> None:
        declared, actual = port.shape, None
        if self.witness:
            actual = self.witness.feeds[port.name].shape
            # As in ONNX Runtime, an input that is declared as a scalar takes any shape.
            declared = declared or (None,) * len(actual)
        if declared is None:
            raise NeedsFeed
        names = tuple(f"in{len(self.symbols)}.{axis}" for axis in range(len(declared)))
        self.symbols[port.name] = names
        likely = 256 if len(names) == 4 else 128
        for axis, (name, size) in enumerate(zip(names, declared, strict=True)):
            self.hints[name] = 2 if axis == 0 and len(names) > 1 else likely
            if actual:
                self.sizes[name] = actual[axis]
            if grows := (port.name, axis) in self._growing_axes:
                self.growing.add(name)
            if isinstance(size, int):
                self.expected[name] = size
            elif size and size.isidentifier() and (grows or self.sizes.get(name) != 0):
                # Axes with one name are likely equal, but only a guard makes it so.
                own = dims.symbol(name, self.hints[name], low=int(not grows))
                first = self._named.setdefault((size, self.sizes.get(name)), own)
                if first != own:
                    self.expected[name], self.guessed = first, True

    def unify(self, equations: Iterable[Dim]) -> None:
        """Removes a symbol for each dim that is 0, so that equal sizes get equal forms."""
        solutions: dict[str, Dim] = {}

        def resolved(dim: Dim) -> Dim:
            while any(name in solutions for name in dims.symbols(dim)):
                dim = dims.substitute(dim, solutions)
            return dim

        for zero in equations:
            if solution := solve(resolved(zero)):
                solutions.update([solution])
        self.expected = {name: resolved(dim) for name, dim in (self.expected | solutions).items()}
        self.guessed = True

    def fix(self, names: set[str]) -> None:
        if not self.witness:
            raise NeedsFeed
        self.fixed.update({name: self.witness.value(name) for name in names})
