"""Lowers a model's nodes to a graph of primitives with symbolic sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend import ops as ops
from onnxjit.compiler.frontend.assumptions import Assumptions
from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.calls import Extensions, dump, key_of, lower_custom
from onnxjit.compiler.frontend.host import HostLowering, refuse_unknown
from onnxjit.compiler.frontend.model import Model, Port, reads
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.frontend.schema import attributes_of, check_inputs, check_nodes, label
from onnxjit.compiler.frontend.signals import Mismatch, NeedsFeed, NeedsValues, Unify, Unsupported
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Graph, Node, Origin
from onnxjit.devices import Buffer
from onnxjit.errors import InvalidArgument, InvalidGraph
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, Guard


@dataclass(frozen=True)
class Witness:
    """A run that no plan so far could serve. The next lowering must hold for it."""

    feeds: Mapping[str, Any]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes of the host results that the run got to see."""

    def value(self, name: str) -> Array:
        if isinstance(fed := self.feeds[name], Buffer):
            return fed._read()
        return np.array(fed)


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    guards: tuple[Guard, ...]
    fixed: Mapping[str, Array]


def has_lowering(node: NodeProto) -> bool:
    return not node.domain and node.op_type in OPERATORS


def lower(
    model: Model, witness: Witness | None = None, extensions: Extensions | None = None
) -> Lowered:
    """Raises `NeedsFeed` if there is no witness and the model cannot do without one."""
    extensions = extensions or Extensions()
    nodes = [n for n in model.nodes if key_of(n.domain, n.op_type) not in extensions.operators]
    refuse_unknown([node for node in nodes if not has_lowering(node)], model.opsets)
    check_nodes(filter(has_lowering, nodes), model.opsets)
    if missing := sorted(extensions.dumps - {node.name for node in model.nodes}):
        raise InvalidArgument(
            f"dump_nodes names {missing}, but no output of the model needs such a node. "
            "explain() shows the names of nodes."
        )
    inputs = _Inputs(model, witness)
    while True:
        try:
            return _Lowering(model, inputs, extensions).run()
        except Unify as unify:
            inputs.unify(unify.symbol, unify.dim)
        except NeedsValues as needs:
            inputs.fix(needs.names)


class _Inputs:
    """The inputs' sizes in terms of each other, which each attempt at lowering refines."""

    def __init__(self, model: Model, witness: Witness | None) -> None:
        self.witness = witness
        self.fixed: dict[str, Array] = {}
        self.sizes = dict(witness.sizes) if witness else {}
        self.ports = list(model.interface.inputs)
        self.ports += [
            i for i in model.interface.overridable if witness and i.name in witness.feeds
        ]
        self.symbols: dict[str, tuple[str, ...]] = {}
        self.expected: dict[str, Dim] = {}
        self.hints: dict[str, int] = {}
        self.guessed = False
        """Whether a size was taken to be something that the file does not promise."""
        self._named: dict[tuple[str, int | None], Dim] = {}
        for port in self.ports:
            if port.dtype in COMPILED:
                self._declare(port)

    def _declare(self, port: Port) -> None:
        declared, actual = port.shape, None
        if self.witness:
            actual = self.witness.feeds[port.name].shape
            declared = (None,) * len(actual) if declared is None else declared
        if declared is None:
            raise NeedsFeed
        names = tuple(f"in{len(self.symbols)}.{axis}" for axis in range(len(declared)))
        self.symbols[port.name] = names
        for axis, (name, size) in enumerate(zip(names, declared, strict=True)):
            self.hints[name] = (
                2 if axis == 0 and len(names) > 1 else 256 if len(names) == 4 else 128
            )
            if actual:
                self.sizes[name] = actual[axis]
            if isinstance(size, int):
                self.expected[name] = size
            elif size and size.isidentifier() and self.sizes.get(name) != 0:
                # Axes with one name are likely equal, but only a guard makes it so.
                own = dims.symbol(name, self.hints[name])
                first = self._named.setdefault((size, self.sizes.get(name)), own)
                if first != own:
                    self.expected[name], self.guessed = first, True

    def unify(self, symbol: str, dim: Dim) -> None:
        for name, expected in self.expected.items():
            self.expected[name] = dims.substitute(expected, {symbol: dim})
        self.expected[symbol], self.guessed = dim, True

    def fix(self, names: set[str]) -> None:
        if not self.witness:
            raise NeedsFeed
        self.fixed.update({name: self.witness.value(name) for name in names})


class _Lowering:
    """One attempt."""

    def __init__(self, model: Model, inputs: _Inputs, extensions: Extensions) -> None:
        self._model, self._inputs, self._extensions = model, inputs, extensions
        self._dumps: list[Node] = []
        self._g = Builder(Assumptions(inputs.sizes, inputs.hints), model.opsets.get("", 0))
        self._host = HostLowering(self._g, model)
        self._values: dict[str, Tensor] = {}
        self._certain = 0
        """How many of the guards only restate what the inputs declare."""

    def run(self) -> Lowered:
        g = self._g
        inputs = {port.name: self._input(port).node for port in self._inputs.ports}
        self._certain = len(g.assume.guards)
        for index, node in enumerate(self._model.nodes):
            g.origin = Origin(epoch=self._host.count)
            operands = {name: self._value(name) for name in reads(node)}
            g.origin = Origin(node.name, self._host.count, node.op_type)
            self._dump(node, "input", node.input)
            try:
                results = self._lower(node, operands)
            except Unsupported as unsupported:
                results = self._host.lower(node, index, operands, str(unsupported))
            self._values.update(zip(node.output, results, strict=False))
            g.origin = Origin(node.name, self._host.count, node.op_type)
            self._dump(node, "output", node.output)
        outputs = {port.name: self._value(port.name).node for port in self._model.interface.outputs}
        graph = Graph(inputs, outputs, (*self._dumps, *self._host.results))
        return Lowered(graph, tuple(g.assume.guards), self._inputs.fixed)

    def _input(self, port: Port) -> Tensor:
        g, inputs = self._g, self._inputs
        if port.dtype is None or port.name not in inputs.symbols:
            tensor = g.emit(p.Input((), p.OPAQUE, (), port.name))
        else:
            names = inputs.symbols[port.name]
            shape = [g.assume.arriving(n, inputs.hints[n], inputs.expected.get(n)) for n in names]
            tensor = g.emit(p.Input(tuple(shape), port.dtype, names, port.name))
        fixed = inputs.fixed.get(port.name)
        self._values[port.name] = tensor if fixed is None else g.constant(fixed)
        return tensor

    def _value(self, name: str) -> Tensor:
        if name not in self._values:
            self._values[name] = self._g.constant(self._model.array(name))
        return self._values[name]

    def _dump(self, node: NodeProto, side: str, names: Sequence[str]) -> None:
        if node.name in self._extensions.dumps:
            tensors = [self._values[name] if name else None for name in names]
            self._dumps.append(dump(self._g, node, side, tensors).node)

    def _lower(self, node: NodeProto, operands: dict[str, Tensor]) -> list[Tensor]:
        if custom := self._extensions.operators.get(key_of(node.domain, node.op_type)):
            try:
                return lower_custom(self._g, node, list(map(operands.get, node.input)), custom)
            except Mismatch as error:
                raise self._rejection(node, operands, error) from error
        if not has_lowering(node):
            raise Unsupported("it has no lowering")
        if any(tensor.node.opaque for tensor in operands.values()):
            raise Unsupported("an input has a type or an unknown rank that kernels do not take")
        self._g.output_count = max((i + 1 for i, n in enumerate(node.output) if n), default=0)
        inputs = [operands.get(name) for name in node.input]
        try:
            check_inputs(node.op_type, inputs)
            while inputs and inputs[-1] is None:
                inputs.pop()
            return OPERATORS[node.op_type].lower(self._g, inputs, attributes_of(node))
        except (Mismatch, IndexError, ValueError, ZeroDivisionError) as error:
            raise self._rejection(node, operands, error) from error
        except (TypeError, KeyError, OverflowError) as error:
            raise InvalidGraph(f"{label(node)} is invalid: {error}.") from error

    def _rejection(self, node: NodeProto, operands: dict[str, Tensor], why: Exception) -> Exception:
        witness = self._inputs.witness
        if witness is None:
            sizes = (size for tensor in operands.values() for size in tensor.shape)
            symbolic = not all(isinstance(size, int) for size in sizes)
            if symbolic or self._inputs.guessed or len(self._g.assume.guards) > self._certain:
                return NeedsFeed()
            return InvalidGraph(f"{label(node)} is invalid: {why}.")
        upstream, wanted = set(operands), []
        for earlier in reversed(self._model.nodes):
            if upstream.intersection(earlier.output):
                upstream.update(reads(earlier))
        for name, feed in witness.feeds.items():
            if name in upstream:
                shape = (
                    f" of shape {list(feed.shape)}" if isinstance(feed, np.ndarray | Buffer) else ""
                )
                wanted.append(f"input {name!r}{shape}")
        return InvalidArgument(
            f"{label(node)} cannot take {' and '.join(wanted) or 'its operands'}: {why}."
        )
