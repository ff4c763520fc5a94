"""Where lowering has got to: its epoch, the bodies around it, and how to undo an attempt."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator

from onnxjit.compiler.faults import Signal
from onnxjit.compiler.frontend.shapes.assumptions import Assumptions
from onnxjit.compiler.frontend.shapes.constants import KnownValues
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.graph.node import Node, Origin
from onnxjit.errors import Error
from onnxjit.plan.dims import Dim

_MOST_BODIES = 256
"""How often one body may be lowered. Nested loops multiply their attempts."""


class Recording:
    def __init__(self, assume: Assumptions, known: KnownValues) -> None:
        self.assume, self.known = assume, known
        self.effects: list[Node] = []
        self.path = ""
        """Identifies the node in every lowering of the model, for naming symbols."""
        self.in_loop = False
        """Whether the node lies in the body of a `repeat`, which nothing may interrupt."""
        self.counters: tuple[Dim, ...] = ()
        """The counters of the other loops around the node."""
        self.probes = False
        """Whether to lower the branches that a variant leaves out, to find their host tasks."""
        self.places: dict[Node, Node] = {}
        """For each mask that has been searched, where it is true."""
        self._names: Counter[str] = Counter()
        self._bodies: Counter[str] = Counter()
        self.origin = Origin()
        self.output_count = 1
        """How many outputs the node has, up to the last one that it names."""

    def next_epoch(self) -> None:
        """Starts a new epoch, whose nodes may use the sizes that have just been defined."""
        if self.in_loop:
            raise Unsupported("it interrupts a loop")
        self.origin = dataclasses.replace(self.origin, epoch=self.origin.epoch + 1)

    def name(self, kind: str) -> str:
        """A new name for symbols, which is the same in every lowering of the model."""
        self._names[key := f"{kind}{self.path}"] += 1
        return f"{key}.{self._names[key]}"

    @contextlib.contextmanager
    def below(self, step: str) -> Iterator[None]:
        """Gives one of a node's subgraphs a path of its own."""
        outer, self.path = self.path, f"{self.path}/{step}"
        try:
            yield
        finally:
            self.path = outer

    @contextlib.contextmanager
    def at(self, origin: Origin) -> Iterator[None]:
        """Adds nodes to an earlier epoch."""
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    def _checkpoint(self) -> Callable[[], None]:
        """A function that forgets what has been read and computed since this call."""
        forget, places, names = self.known.checkpoint(), dict(self.places), Counter(self._names)

        def restore() -> None:
            forget()
            self.places, self._names = dict(places), Counter(names)

        return restore

    @contextlib.contextmanager
    def attempt(self) -> Iterator[Callable[[], None]]:
        """Undoes a piece of lowering if it raises, or calls the function that this yields."""
        forget = self._checkpoint()
        drop_guards = self.assume.checkpoint()
        effects = len(self.effects)
        outputs, indifferent = self.output_count, self.assume.indifferent

        def undo() -> None:
            forget()
            drop_guards()
            del self.effects[effects:]
            self.output_count, self.assume.indifferent = outputs, indifferent

        try:
            yield undo
        except BaseException:
            undo()
            raise

    def probe(self, *branches: Callable[[], object]) -> None:
        """Lowers branches only so that their host tasks are noted, if the model is being loaded."""
        for lower in branches if self.probes and not (self.assume.in_body or self.in_loop) else ():
            with contextlib.suppress(Signal, Error), self.assume.aside(), self.attempt() as undo:
                lower()
                undo()

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        """Lowers a branch or a round in epochs and with effects of its own."""
        self._bodies[self.path] += 1
        if self._bodies[self.path] > _MOST_BODIES:
            raise Unsupported("its loops and branches nest too deeply")
        self.next_epoch()
        forget, outer, self.effects = self._checkpoint(), (self.effects, self.counters), []
        try:
            with self.assume.body():
                yield
        finally:
            forget()
            self.effects, self.counters = outer
            self.next_epoch()
