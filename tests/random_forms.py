"""Rewrites a random graph into the forms that converters and exporters give a model."""

import itertools

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def with_floats_as(model, feed, *dtypes):
    """The model and its feed, with each float converted to those types in turn."""

    def converted(array):
        for dtype in dtypes if array.dtype.kind == "f" else ():
            array = array.astype(dtype)
        return array

    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in model.graph.initializer:
        array = converted(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for info in model.graph.input:
        if info.type.tensor_type.elem_type == TensorProto.FLOAT:
            info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtypes[-1]))
    return model, {name: converted(array) for name, array in feed.items()}


def with_functions(model, random):
    """The model with runs of its nodes moved into local functions, which may call each other."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    model.opset_import.append(helper.make_opsetid("local", 1))
    for _ in range(random.randint(1, 5)):
        nodes = list(model.graph.node)
        start = random.randrange(len(nodes))
        end = min(start + random.randint(1, 6), len(nodes))
        call = _extract(model, nodes[start:end], random)
        nodes = [*nodes[:start], call, *nodes[end:]]
        del model.graph.node[:]
        model.graph.node.extend(nodes)
    return model


def _extract(model, body, random):
    """Adds a function for the nodes, and gives its call.

    Every function has the same local names. An attribute stays, is passed, or becomes a default.
    """
    outputs = [name for node in body for name in node.output]
    read = (name for node in body for name in node.input if name and name not in outputs)
    inputs = list(dict.fromkeys(read))
    call = helper.make_node(f"f{len(model.functions)}", inputs, outputs, domain="local")
    local = {name: f"x{index}" for index, name in enumerate(inputs + outputs)} | {"": ""}
    function = helper.make_function(
        "local",
        call.op_type,
        *(map(local.get, x) for x in (inputs, outputs)),
        body,
        model.opset_import,
    )
    names = (f"a{index}" for index in itertools.count())
    for node in function.node:
        node.input[:], node.output[:] = ([local[x] for x in xs] for xs in (node.input, node.output))
        for attribute in node.attribute:
            way = random.choice(("stays", "passed", "default"))
            if way == "stays":
                continue
            moved = (call.attribute if way == "passed" else function.attribute_proto).add()
            moved.CopyFrom(attribute)
            moved.name = next(names)
            function.attribute.extend([moved.name] * (way == "passed"))
            attribute.CopyFrom(
                onnx.AttributeProto(name=attribute.name, type=moved.type, ref_attr_name=moved.name)
            )
    model.functions.append(function)
    return call
