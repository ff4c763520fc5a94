"""Lowers a model's nodes to a graph of primitives with symbolic sizes."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, numpy_helper

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.faults import FallbackLevel, Fallbacks, is_bug
from onnxjit.compiler.frontend import functions, legacy
from onnxjit.compiler.frontend.builder import Builder, DeviceKinds, Tensor, Value, numbers
from onnxjit.compiler.frontend.calls import Extensions, dump, lower_custom
from onnxjit.compiler.frontend.control.ranks import ranked, without_open_ranks
from onnxjit.compiler.frontend.decoders.kv_caches import past_inputs
from onnxjit.compiler.frontend.decoders.state import close_states, open_states
from onnxjit.compiler.frontend.host import HostLowering, operator_name, refuse_unknown
from onnxjit.compiler.frontend.inputs import Inputs
from onnxjit.compiler.frontend.inputs import Witness as Witness
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.loading.nodes import all_nodes, label, opset_of, reads, sorted_nodes
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.frontend.schema import ML, attributes_of, check_inputs, check_nodes
from onnxjit.compiler.frontend.shapes.assumptions import Assumptions
from onnxjit.compiler.frontend.signals import (
    Mismatch,
    NeedsFeed,
    NeedsRun,
    NeedsValues,
    Rejected,
    RunsBodies,
    Unify,
    Unsupported,
)
from onnxjit.compiler.frontend.values import low_precision
from onnxjit.compiler.frontend.values.empties import guard_empty_sizes, takes_empty_sizes
from onnxjit.compiler.frontend.values.sequences import Nothing, fed_sequence
from onnxjit.compiler.frontend.values.strings import MOVES_STRINGS, Strings, as_value, move_strings
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Origin, PrimitiveGraph
from onnxjit.devices import Buffer
from onnxjit.errors import (
    Error,
    InvalidArgument,
    InvalidGraph,
    RejectedInput,
    Unimplemented,
    printable,
    too_long,
)
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.interface import Port, key_of
from onnxjit.plan.records import ENTROPY, Array, Guard, Rounds, State

Scope: TypeAlias = "ChainMap[str, Value | None]"
"""The value of each name. An initializer has None until it is first used."""

OnHosted: TypeAlias = Callable[[str, str, str], None]
"""A function that is told the operator, the node and the reason of each host task, also of those
in a branch that the plan leaves out."""

_OWN_BODIES = ("If", "Loop", "SequenceMap")

_EARLY_RESTARTS = 4
"""A few sizes turn out equal in the first nodes of most models, where starting again costs little.
After these, an attempt goes to its end and gathers all the others."""


@frozen()
class Lowered:
    """A graph of primitives, with the guards and the fixed inputs under which it is right."""

    graph: PrimitiveGraph
    """The graph.

    One without outputs is partial, and runs only to find the sizes that the rest needs.
    """
    guards: tuple[Guard, ...]
    fixed: Mapping[str, Array]
    rounds: Rounds
    shared: tuple[State, ...]


def has_lowering(node: NodeProto, opset: int) -> bool:
    return operator_name(node) in OPERATORS or functions.has_body(node, opset_of(node, {"": opset}))


def lower(
    model: Model,
    witness: Witness | None = None,
    extensions: Extensions | None = None,
    devices: DeviceKinds | None = None,
    fallbacks: Fallbacks | None = None,
    on_hosted: OnHosted | None = None,
) -> Lowered:
    """Lowers a model. It raises `NeedsFeed` if there is no witness and the model needs one."""
    extensions, opset = extensions or Extensions(), model.opsets.get("", 0)
    custom = extensions.operators
    nodes = [x for x in all_nodes(model.nodes) if key_of(x.domain, x.op_type) not in custom]
    refuse_unknown([node for node in nodes if not has_lowering(node, opset)], model.opsets)
    check_nodes((node for node in nodes if has_lowering(node, opset)), model.opsets)
    if missing := sorted(extensions.dumps - {node.name for node in model.nodes}):
        raise InvalidArgument(
            f"dump_nodes names {missing}, but no output of the model needs such a node. "
            "explain() shows the names of nodes."
        )
    inputs, fallbacks = Inputs(model, witness), fallbacks or Fallbacks(allowed=False)
    usual, rounds = (witness.usual, witness.rounds) if witness else ({}, {})
    attempts = itertools.count()
    while True:
        restarts = next(attempts) < _EARLY_RESTARTS
        assume = Assumptions(inputs.sizes, inputs.hints, usual, restarts, rounds)
        builder = Builder(assume, opset, devices or DeviceKinds(), low_precision.CODEC)
        builder.fed = witness.value if witness else None
        builder.probes = bool(on_hosted and not witness)
        try:
            lowered = _Lowering(model, inputs, extensions, builder, fallbacks, on_hosted).run()
            if not assume.equations:
                return lowered
        except NeedsValues as needs:
            inputs.fix(needs.names)
        except (Unify, NeedsFeed, Error):
            if not assume.equations:
                raise
        if assume.equations:
            inputs.unify(assume.equations)


def _exported(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else value.export()


def _guarded(value: Value) -> Value:
    return guard_empty_sizes(value) if isinstance(value, Tensor) else value


class _Lowering:
    """One attempt at lowering the whole model."""

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        extensions: Extensions,
        g: Builder,
        fallbacks: Fallbacks,
        on_hosted: OnHosted | None,
    ) -> None:
        self._model, self._inputs, self._extensions = model, inputs, extensions
        self._g, self._fallbacks, self._on_hosted = g, fallbacks, on_hosted
        self._host = HostLowering(g, model, inputs.witness.types if inputs.witness else {})
        self._values: dict[str, Value | None] = dict.fromkeys(model.initializers)
        self._within: NodeProto | None = None
        """The node whose definition is being expanded. Its parts go by its name."""
        self._certain = 0
        """How many of the guards only restate what the inputs declare."""

    def run(self) -> Lowered:
        g, scope, outputs = self._g, ChainMap(self._values), {}
        for name in self._inputs.growing:  # another input may be expected to have its size
            g.assume.count(name, self._inputs.hints[name])
        inputs = {port.name: self._input(port).node for port in self._inputs.ports}
        self._values.update(dict.fromkeys(self._inputs.absent, Nothing(g)))
        self._certain = len(g.assume.guards)
        shared = self._inputs.witness.shared if self._inputs.witness else ()
        self._values.update(open_states(g, shared, self._values))
        g.inline = functools.partial(self._inline, scope)
        try:
            for port in self._inputs.ports:
                self._pack(port)
            self._nodes(self._model.nodes, scope)
            results = {x.name: self._value(x.name, scope) for x in self._model.interface.outputs}
            tensors = {name: _exported(value) for name, value in results.items()}
            outputs = {name: x.node for name, x in close_states(shared, inputs, tensors).items()}
        except NeedsRun:
            if not self._inputs.witness:
                raise NeedsFeed from None
        finally:
            del g.inline  # it refers back to this, and a cycle would keep the weights alive
        if g.entropy:
            inputs[ENTROPY] = g.entropy
        graph = PrimitiveGraph(inputs, outputs, tuple(g.effects))
        return Lowered(graph, tuple(g.assume.guards), self._inputs.fixed, g.assume.rounds, shared)

    def _input(self, port: Port) -> Tensor:
        g, inputs = self._g, self._inputs
        if port.dtype is None or port.name not in inputs.symbols:
            tensor = g.emit(p.Input((), p.OPAQUE, (), port.name, port.type))
            declared = next(x.type for x in self._model.graph.input if x.name == port.name)
            self._host.declare(tensor, declared)
        else:
            names = inputs.symbols[port.name]
            shape = [
                g.assume.arriving(n, inputs.hints[n], inputs.expected.get(n), n in inputs.growing)
                for n in names
            ]
            is_text = port.dtype.hasobject
            tensor = g.emit(p.Input(tuple(shape), port.dtype, names, port.name, is_text=is_text))
        fixed = inputs.fixed.get(port.name)
        self._values[port.name] = as_value(tensor if fixed is None else g.constant(fixed))
        return tensor

    def _pack(self, port: Port) -> None:
        """Turns a fed list of numeric arrays into a sequence that kernels can read."""
        element, witness, items = port.element, self._inputs.witness, self._values[port.name]
        if not element or element.dtype is None or element.dtype not in COMPILED:
            return
        if not witness and element.shape is None:
            raise NeedsFeed
        assert isinstance(items, Tensor)
        fed = witness.feeds[port.name] if witness else None
        self._values[port.name] = fed_sequence(items, element.dtype, element.shape, fed)

    def _value(self, name: str, scope: Scope) -> Value:
        return ranked(self._stored(name, scope))

    def _stored(self, name: str, scope: Scope) -> Value:
        if (value := scope[name]) is None:
            with self._g.at(Origin()):
                value = self._values[name] = as_value(self._g.constant(self._model.array(name)))
        return value

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> None:
        g = self._g
        outer = g.origin, g.path, g.inline, g.output_count, g.opset
        try:
            for index, node in enumerate(nodes):
                named = self._within or node
                g.origin = Origin(named.name, g.origin.epoch, named.op_type)
                g.path, g.inline = f"{outer[1]}/{index}", functools.partial(self._inline, scope)
                g.opset = outer[4] if node.domain else opset_of(node, {"": outer[4]})
                self._dump(node, "input", node.input, scope)
                own = key_of(node.domain, node.op_type) in self._extensions.operators
                given = {n: self._stored(n, scope) for n in reads(node)}
                operands, finish = without_open_ranks("" if own else operator_name(node), given)
                g.assume.indifferent = not own and takes_empty_sizes(
                    operator_name(node), node, operands
                )
                # The nodes within a definition or a branch see to empty operands themselves.
                inlined = node.op_type in _OWN_BODIES or operator_name(node) not in OPERATORS
                if own or not (g.assume.indifferent or inlined):
                    caches = () if own else past_inputs(node)
                    operands = {n: x if n in caches else _guarded(x) for n, x in operands.items()}
                try:
                    results = self._lower(node, operands)
                except Unsupported as unsupported:
                    results = self._hosted(node, operands, unsupported)
                scope.update(zip(node.output, map(as_value, map(finish, results)), strict=False))
                self._dump(node, "output", node.output, scope)
        finally:
            origin, g.path, g.inline, g.output_count, g.opset = outer
            g.assume.indifferent = False
            g.origin = Origin(origin.name, g.origin.epoch, origin.operator)

    def _hosted(
        self, node: NodeProto, operands: dict[str, Value], cause: Unsupported
    ) -> list[Value]:
        """Makes a host task of a node. Within a body, the whole branch or loop must become one."""
        g, name = self._g, operator_name(node)
        if self._within:
            raise cause
        if g.in_loop or g.assume.in_body:
            raise Unsupported(f"its body has {printable(name)} {node.name!r}: {cause}")
        if node.domain == ML or not onnx.defs.has(node.op_type, node.domain):
            raise Unimplemented(f"{label(node)} cannot run: {cause}.") from None
        if self._on_hosted:
            self._on_hosted(name, node.name, str(cause))
        g.assume.indifferent = False
        exported = {name: _exported(_guarded(x)) for name, x in operands.items()}
        for name, value in operands.items():
            self._host.describe(exported[name], value)
        return list(self._host.lower(node, exported, cause))

    def _inline(self, outer: Scope, graph: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        g, scope = self._g, outer.new_child()
        if len(inputs) != len(graph.input):
            raise TypeError(f"its body takes {len(graph.input)} inputs, not {len(inputs)}")
        for tensor in graph.initializer:
            scope[tensor.name] = as_value(g.constant(numpy_helper.to_array(tensor)))
        scope.update(zip((info.name for info in graph.input), inputs, strict=True))
        self._nodes(sorted_nodes(graph, scope, f"{g.origin.name}/"), scope)
        return [self._value(info.name, scope) for info in graph.output]

    def _expand(self, node: NodeProto, inputs: Sequence[Tensor | None]) -> list[Value]:
        g = self._g
        outer = self._within, g.opset
        body, g.opset = functions.body_of(node, inputs, g.opset)
        self._within = self._within or node
        try:
            results = iter(self._inline(ChainMap(), body, list(filter(None, inputs))))
        except RunsBodies:
            raise Unsupported("its definition branches or loops on data") from None
        finally:
            self._within, g.opset = outer
        return [next(results) if name else g.constant(0) for name in node.output]

    def _dump(self, node: NodeProto, side: str, names: Sequence[str], scope: Scope) -> None:
        if node.name in self._extensions.dumps and len(scope.maps) == 1 and not self._within:
            tensors = [_exported(self._value(name, scope)) if name else None for name in names]
            self._g.effects.append(dump(self._g, node, side, tensors).node)

    def _lower(self, node: NodeProto, operands: dict[str, Value]) -> Sequence[Value]:
        g, inputs = self._g, [operands.get(name) for name in node.input]
        custom = self._extensions.operators.get(key_of(node.domain, node.op_type))
        if custom and g.in_loop:
            raise Unsupported("it interrupts a loop")
        if not custom and not has_lowering(node, g.opset):
            raise Unsupported("it has no lowering")
        if not custom and self._fallbacks.level(g.origin.name) == FallbackLevel.HOST_TASK:
            raise Unsupported(self._fallbacks.describe().removesuffix("."))
        g.output_count = max((i + 1 for i, n in enumerate(node.output) if n), default=0)
        try:
            if custom:
                return lower_custom(g, node, [_exported(x) if x else None for x in inputs], custom)
            if operator_name(node) not in OPERATORS:
                check_inputs(node.op_type, inputs)
                return self._expand(node, [numbers(x)[0] if x else None for x in inputs])
            if operator_name(node) in MOVES_STRINGS and any(isinstance(x, Strings) for x in inputs):
                return move_strings(node.op_type, inputs, functools.partial(self._apply, node))
            return self._apply(node, inputs)
        except (InvalidArgument, InvalidGraph):
            raise
        except (Mismatch, IndexError, ValueError, ZeroDivisionError) as error:
            if self._within:
                raise
            if g.assume.in_body:
                raise Rejected(f"{label(node)} cannot take its operands: {error}.") from error
            raise self._rejection(node, operands, error) from error
        except (TypeError, KeyError, OverflowError) as error:
            raise InvalidGraph(f"{label(self._within or node)} is invalid: {error}.") from error
        except Exception as error:
            if custom or isinstance(error, Error) or not is_bug(error):
                raise
            self._fallbacks.send_to_host(g.origin.name, error)
            return self._lower(node, operands)

    def _apply(self, node: NodeProto, inputs: list[Value | None]) -> list[Value]:
        if not OPERATORS[operator_name(node)].composite:
            numbers(*filter(None, inputs))
        call = legacy.NodeCall(operator_name(node), inputs, attributes_of(node))
        name, inputs, attributes = legacy.upgraded(self._g, call)
        if not node.domain:
            check_inputs(name, inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        return OPERATORS[name].lower(self._g, inputs, attributes)

    def _rejection(self, node: NodeProto, operands: dict[str, Value], why: Exception) -> Exception:
        witness = self._inputs.witness
        shapes = [x.shape for x in operands.values() if isinstance(x, Tensor)]
        sizes = {size for shape in shapes for size in shape}
        if witness is None:
            symbolic = len(shapes) < len(operands) or not all(isinstance(n, int) for n in sizes)
            if self._inputs.guessed or len(self._g.assume.guards) > self._certain:
                return NeedsFeed()
            if symbolic:
                return NeedsFeed(str(why))
            return InvalidGraph(f"{label(node)} is invalid: {why}.")
        if self._g.assume.guessed:
            return NeedsRun()
        upstream, wanted = {*operands, *node.output}, []
        for earlier in reversed(self._model.nodes):
            if upstream.intersection(earlier.output):
                upstream.update(reads(earlier))
        for name, feed in witness.feeds.items():
            if name in upstream:
                shape = list(feed.shape) if isinstance(feed, np.ndarray | Buffer) else None
                wanted.append(f"input {name!r}" + ("" if shape is None else f" of shape {shape}"))
        return RejectedInput(
            f"{self._too_long(sizes, upstream)}"
            f"{label(node)} cannot take {' and '.join(wanted) or 'its operands'}: {why}."
        )

    def _too_long(self, fixed: set[dims.Dim], upstream: set[str]) -> str:
        """A slice by an input's size may have run off a table, and come out shorter than it."""
        inputs = self._inputs
        for name in filter(upstream.__contains__, inputs.symbols):
            for axis, symbol in enumerate(inputs.symbols[name]):
                size = inputs.expected.get(symbol, dims.symbol(symbol, inputs.hints[symbol]))
                for limit in (n for n in fixed if isinstance(n, int) and size in fixed):
                    if Guard(size - limit - 1, ">=") in self._g.assume.guards:
                        return too_long(name, axis, inputs.sizes[symbol], limit) + " "
        return ""
