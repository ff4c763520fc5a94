"""Runs an If, Loop or Scan that could not be compiled. Each body is a model of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, helper, numpy_helper

from onnxjit import stopping
from onnxjit.compiler.frontend.loading.nodes import captures, tensor_type
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.plan.records import Array, ControlFlowTask
from onnxjit.runtime.run import dense
from onnxjit.runtime.steps import HostFunction

OpenModel: TypeAlias = Callable[[bytes], Callable[[dict[str, Any]], Mapping[str, Any]]]
"""A function that compiles a model, and returns a function that runs it."""


class _Body:
    """A subgraph, compiled for the types and ranks that it is called with, and for any sizes."""

    def __init__(self, graph: GraphProto, outer: ModelProto, open: OpenModel) -> None:
        self.graph, self._outer, self._open = graph, outer, open
        self._wanted, self._weights = captures(graph), {x.name for x in outer.graph.initializer}
        self._plans: dict[object, Callable[[dict[str, Any]], Mapping[str, Any]]] = {}

    def __call__(self, inputs: Sequence[Any], scope: Mapping[str, Any]) -> list[Any]:
        stopping.check()  # a short body never pauses by itself
        feeds = {name: scope[name] for name in self._wanted if name not in self._weights}
        feeds.update(zip((info.name for info in self.graph.input), inputs, strict=True))
        feeds = {n: dense(np.asarray(x)) if _is_tensor(x) else x for n, x in feeds.items()}
        key = tuple(map(_kind, feeds.values()))
        if key not in self._plans:
            self._plans[key] = self._open(self._model(feeds))
        outputs = self._plans[key]({name: x for name, x in feeds.items() if x is not None})
        return [outputs[info.name] for info in self.graph.output]

    def _model(self, feeds: Mapping[str, Any]) -> bytes:
        model = helper.make_model(self.graph, opset_imports=self._outer.opset_import)
        declared = {x.name: x.type for x in (*self._outer.graph.input, *self.graph.input)}
        del model.graph.input[:]
        for name, value in feeds.items():
            type = declared[name]
            if _is_tensor(value):
                type = tensor_type(value.dtype, [None] * value.ndim)
            elif isinstance(value, list) and value and _is_tensor(value[0]):
                type = helper.make_sequence_type_proto(tensor_type(value[0].dtype, None))
            model.graph.input.add(name=name, type=type)
        model.graph.initializer.extend(
            x for x in self._outer.graph.initializer if x.name in self._wanted
        )
        return model.SerializeToString()


def _kind(value: Any) -> object:
    """What a body's plans depend on, of a value that it is given."""
    if isinstance(value, list):
        return list, value[0].dtype if value and _is_tensor(value[0]) else None
    return (value.dtype, value.ndim) if _is_tensor(value) else None


def _is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def control_flow_function(task: ControlFlowTask, open: OpenModel) -> HostFunction:
    model = ModelProto.FromString(task.model)
    (node,), names = model.graph.node, [info.name for info in model.graph.input]
    constants = {
        x.name: numpy_helper.to_array(x) for x in model.graph.initializer if x.name in node.input
    }
    attributes = {
        name: _Body(value, model, open) if isinstance(value, GraphProto) else value
        for name, value in attributes_of(node).items()
    }
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    step: Any = {"If": _if, "Loop": _loop, "Scan": _scan if opset > 8 else _batched_scan}[
        node.op_type
    ]

    def run(values: Sequence[Any]) -> list[Any]:
        scope = constants | dict(zip(names, values, strict=True))
        results = step(scope, *map(scope.get, node.input), **attributes)
        return [result for name, result in zip(node.output, results, strict=False) if name]

    return run


def _if(
    scope: Mapping[str, Any], condition: Array, then_branch: _Body, else_branch: _Body
) -> list[Any]:
    return (then_branch if condition.item() else else_branch)([], scope)


def _loop(
    scope: Mapping[str, Any],
    most: Array | None = None,
    condition: Array | None = None,
    *carried: Any,
    body: _Body,
) -> list[Any]:
    states, rounds = list(carried), []
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in body.graph.input[:2]]
    going = np.array(True) if condition is None else condition
    for index in itertools.count() if most is None else range(most.item()):
        # ONNX Runtime heeds the body's condition even where the node has none.
        if not going.item():
            break
        given = np.full(shapes[0], index, np.int64), np.full(shapes[1], True)
        going, *results = body([*given, *states], scope)
        states = results[: len(states)]
        rounds.append(results[len(states) :])
    return [*states, *_stacked(rounds, body.graph.output[1 + len(states) :])]


def _scan(
    scope: Mapping[str, Any],
    *inputs: Array,
    body: _Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    def each(*lists: Sequence[Any]) -> Any:
        return itertools.zip_longest(*lists, fillvalue=0)

    states, rounds = list(inputs[:-num_scan_inputs]), []
    sliced = each(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    for items in zip(
        *(np.moveaxis(x, a, 0)[:: -1 if back else 1] for x, a, back in sliced), strict=True
    ):
        results = body([*states, *items], scope)
        states = results[: len(states)]
        rounds.append(results[len(states) :])
    collected = each(
        _stacked(rounds, body.graph.output[len(states) :]), scan_output_axes, scan_output_directions
    )
    return [*states, *(np.moveaxis(y[:: -1 if back else 1], 0, a) for y, a, back in collected)]


def _batched_scan(
    scope: Mapping[str, Any],
    lengths: Array | None,
    *inputs: Array,
    body: _Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Any]:
    """Before opset 9, every input has a batch axis first."""
    count, steps, rows = len(inputs) - num_scan_inputs, inputs[-1].shape[1], []
    for row in range(len(inputs[-1])):
        length = steps if lengths is None else lengths[row]
        own = [x[row] if i < count else x[row, :length] for i, x in enumerate(inputs)]
        results = _scan(
            scope,
            *own,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        filled = (
            np.pad(y, [(0, steps - len(y))] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]
        )
        rows.append([*results[:count], *filled])
    return _stacked(rows, body.graph.output)


def _stacked(
    rounds: Sequence[Sequence[Array]], declared: Sequence[onnx.ValueInfoProto]
) -> list[Array]:
    if rounds:
        return list(map(np.stack, zip(*rounds, strict=True)))
    empties = []
    for tensor in (info.type.tensor_type for info in declared):
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
        empties.append(np.empty((0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim)), dtype))
    return empties
