"""Gives a decoder that takes `inputs_embeds` the model that looks its tokens up.

A family that also reads images or sound has that model beside the decoder, where it puts their
features in the place of marker tokens. A text has no features, so each token keeps its own row.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxjit.compiler.frontend.loading.nodes import reads
from onnxjit.errors import InvalidArgument, InvalidProtobuf
from onnxjit.storage.source import Source

_NAME, _IDS = "embedding", (TensorProto.INT32, TensorProto.INT64)

_MERGES = {"ScatterElements": (0,), "ScatterND": (0,), "Where": (1, 2)}
"""The operators that put features among the tokens' rows, and which operands may be those rows."""


def join(source: Source, folder: str, tokens: str, model: ModelProto) -> None:
    """The embedding becomes a function, which keeps its own names and its own opset.

    `folder` is where it lies, as seen from the decoder.
    """
    try:
        own = ModelProto.FromString(source.content())
    except DecodeError as error:
        raise InvalidProtobuf(f"Cannot load {source}: it is no ONNX model.") from error
    graph, taken = model.graph, {x.name for x in model.graph.input}
    if not (outputs := [x.name for x in own.graph.output if x.name in taken]):
        return
    weights = {tensor.name: f"{_NAME}: {tensor.name}" for tensor in own.graph.initializer}
    inputs = [x for x in own.graph.input if x.name not in weights]
    features = [x for x in inputs if x.type.tensor_type.elem_type not in _IDS]
    ids = [x for x in inputs if x not in features]
    if len(ids) != 1:
        names = [x.name for x in ids]
        raise InvalidArgument(f"{source} must take one input of token ids, but it takes {names}.")
    _skip_merges(own.graph.node, {x.name for x in features})
    nodes = _needed([*map(_empty, features), *own.graph.node], outputs)

    for tensor in own.graph.initializer:
        (moved := graph.initializer.add()).CopyFrom(tensor)
        moved.name = weights[tensor.name]
        for entry in (x for x in moved.external_data if x.key == "location"):
            entry.value = posixpath.normpath(posixpath.join(folder, entry.value))
    signature = [ids[0].name, *weights], outputs, nodes, own.opset_import
    model.functions.extend([helper.make_function(_NAME, _NAME, *signature), *own.functions])
    model.opset_import.add(domain=_NAME, version=1)
    call = helper.make_node(_NAME, [tokens, *weights.values()], outputs, _NAME, domain=_NAME)
    graph.node.insert(0, call)
    for port in [x for x in graph.input if x.name in outputs]:
        graph.input.remove(port)
    if tokens not in taken:
        kind = ids[0].type.tensor_type.elem_type
        graph.input.insert(0, helper.make_tensor_value_info(tokens, kind, [None, None]))


def _empty(port: ValueInfoProto) -> NodeProto:
    kind = port.type.tensor_type
    shape = [0, *(x.dim_value for x in kind.shape.dim[1:])]
    value = TensorProto(data_type=kind.elem_type, dims=shape)
    return helper.make_node("Constant", [], [port.name], value=value)


def _skip_merges(nodes: Iterable[NodeProto], features: set[str]) -> None:
    """A merge would fail on a marker token that has no features, which a model may well pick."""
    for node in (x for x in nodes if not features.isdisjoint(reads(x))):
        operands = (x for i, x in enumerate(node.input) if i in _MERGES.get(node.op_type, ()))
        if len(rows := [x for x in operands if x not in features]) == 1:
            node.op_type, node.input[:] = "Identity", rows
            del node.attribute[:]
        else:
            features.update(node.output)


def _needed(nodes: list[NodeProto], outputs: list[str]) -> list[NodeProto]:
    wanted, kept = set(outputs), []
    for node in (x for x in reversed(nodes) if not wanted.isdisjoint(x.output)):
        wanted.update(reads(node))
        kept.append(node)
    return kept[::-1]
