"""Replaces the call of a function by its body, for a model's own functions and for ONNX's.

ONNX's own inliner drops default attributes, and skips a function of another opset.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from onnxjit.compiler.frontend.loading import limits
from onnxjit.compiler.frontend.loading.nodes import (
    all_nodes,
    callee,
    domain_of,
    graphs_of,
    label,
    pin_opset,
    subgraphs,
    violation,
)
from onnxjit.errors import InvalidGraph


def instantiate(
    function: FunctionProto, call: NodeProto, local: Callable[[str], str]
) -> list[NodeProto]:
    """A copy of the function's nodes that has the call's inputs, outputs and attributes.

    `local` gives the name for each of the function's other values.
    """
    passed = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    copies = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in passed:  # it is an input, or an earlier output
            copies.append(helper.make_node("Identity", [passed[formal]], [actual]))
        elif actual:
            passed[formal] = actual
    given = {one.name: one for one in call.attribute}
    defaults = {one.name: one for one in function.attribute_proto}

    def bind(graph: GraphProto, outer: Mapping[str, str], depth: int) -> None:
        limits.check_depth(depth)
        own = set(_defined(graph)) if depth else ()
        names = {formal: actual for formal, actual in outer.items() if formal not in own}

        def renamed(name: str) -> str:
            return names[name] if name in names else name and local(name)

        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = renamed(value.name)
        for tensor in (*graph.initializer, *(x.values for x in graph.sparse_initializer)):
            tensor.name = renamed(tensor.name)
        for node in graph.node:
            node.input[:] = map(renamed, node.input[:])
            node.output[:] = map(renamed, node.output[:])
            for index in reversed(range(len(node.attribute))):
                attribute = node.attribute[index]
                name, reference = attribute.name, attribute.ref_attr_name
                if reference in given or reference in defaults:
                    attribute.CopyFrom(given.get(reference) or defaults[reference])
                    attribute.name = name
                elif reference:  # the operator's own default applies
                    del node.attribute[index]
                    continue
                # A graph that the caller passes has the caller's names.
                for inner in () if reference in given else graphs_of(attribute):
                    bind(inner, names, depth + 1)

    bind(body := GraphProto(node=function.node), passed, 0)
    return [*body.node, *copies]


def inline_functions(model: ModelProto, opsets: dict[str, int]) -> None:
    """Expands every call in the model. `opsets` gains the domains that only functions import."""
    inliner = _Inliner(model, opsets)
    limits.check_graph(model.graph, inliner.functions)
    for function in inliner.functions.values():
        _pin_opsets(function, opsets)
    inliner.graph(model.graph, 0)


class _Inliner:
    def __init__(self, model: ModelProto, opsets: Mapping[str, int]) -> None:
        self.functions = {
            (domain_of(function.domain), function.name, function.overload): function
            for function in model.functions
            # As in ONNX Runtime, a function does not replace one of ONNX's operators.
            if domain_of(function.domain) or not onnx.defs.has(function.name, opsets[""])
        }
        inner = (graph for node in all_nodes(model.graph.node) for graph in subgraphs(node))
        self._taken = {name for graph in (model.graph, *inner) for name in _defined(graph)}
        self._calls = self._count = 0

    def graph(self, graph: GraphProto, depth: int) -> None:
        nodes = list(self._expanded(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[NodeProto], depth: int) -> Iterator[NodeProto]:
        # The census cannot see how often a function uses a graph that is passed to it.
        limits.check_depth(depth)
        for node in nodes:
            self._count += 1
            limits.check_count(self._count)
            if (function := self.functions.get(callee(node))) is None:
                for graph in subgraphs(node):
                    self.graph(graph, depth + 1)
                yield node
            else:
                yield from self._expanded(self._body(function, node), depth + 1)

    def _body(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        if any(call.input[len(function.input) :]) or any(call.output[len(function.output) :]):
            raise InvalidGraph(
                f"{label(call)} is invalid: its function has only {len(function.input)} inputs "
                f"and {len(function.output)} outputs."
            )
        self._calls += 1
        suffix = f"__{self._calls}"

        @functools.cache
        def local(name: str) -> str:
            name += suffix
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            return name

        nodes = instantiate(function, call, local)
        for node in all_nodes(nodes):
            node.name = node.name and node.name + suffix
        return nodes


def _defined(graph: GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def _pin_opsets(function: FunctionProto, opsets: dict[str, int]) -> None:
    """Keeps the meaning that each node has in the function's opsets.

    ONNX Runtime reads every node in the model's, so one that is valid only there is left to them.
    """
    own = {domain_of(entry.domain): entry.version for entry in function.opset_import}
    other = {d: version for d, version in own.items() if opsets.setdefault(d, version) != version}
    for node in all_nodes(function.node) if other else ():
        domain = node.domain = domain_of(node.domain)
        if (
            0 < (version := other.get(domain, 0)) <= onnx.defs.onnx_opset_version()
            and onnx.defs.has(node.op_type, version, domain)
            and not any(x.type == x.GRAPH for x in node.attribute)
            and not violation(node, {domain: version})
        ):
            pin_opset(node, version)
