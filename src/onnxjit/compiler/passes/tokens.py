"""Makes a tokenizer give codes, where nothing reads its strings but the task that encodes them."""

from __future__ import annotations

import dataclasses
from collections import Counter

from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.host.patterns import Tokenize
from onnxjit.host.strings import Encode


def encode_tokens_at_once(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes = graph.nodes()
    readers = Counter([*(x for node in nodes for x in node.inputs), *graph.outputs.values()])
    fused: dict[Node, p.Edge] = {}
    encoders = set()
    for node in nodes:
        if isinstance(node.op, p.Edge) and isinstance(encode := node.op.function, Encode):
            (tokens,) = node.inputs
            for call in tokens.inputs if readers[tokens] == 1 else ():
                if isinstance(op := call.op, p.Edge) and isinstance(op.function, Tokenize):
                    function = dataclasses.replace(op.function, encode=encode)
                    fused[call] = dataclasses.replace(op, function=function)
                    encoders.add(node)
    if not fused:
        return graph
    new: dict[Node, Node] = {}
    for node in nodes:
        op, inputs = fused.get(node, node.op), [new[x] for x in node.inputs]
        if isinstance(op, p.HostResult) and node.inputs[0] in fused:
            op = dataclasses.replace(op, dtype=I32, is_text=False)
        elif isinstance(op, p.HostResult) and node.inputs[0] in encoders:
            op, inputs = p.Reshape(node.shape), list(inputs[0].inputs)
        new[node] = Node.of(op, inputs, node.origin)
    return graph.replaced(new)
