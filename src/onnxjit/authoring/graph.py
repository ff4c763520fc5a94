"""`Graph`: builds a model in Python, and checks each node as it is added."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from operator import index
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxjit.api.models.locating import ModelBuilder
from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue, dtype_of
from onnxjit.authoring.node_check import infer
from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.loading.model import OLDEST_OPSET
from onnxjit.errors import InvalidArgument
from onnxjit.execution.device_configs import Provider
from onnxjit.files import saving
from onnxjit.plan.records import DType

_OPSET = 23
_FIXED_TYPES = {"tensor(float)": F32, "tensor(int64)": I64}


def _operator(name: str, swap: bool = False) -> Callable[[GraphValue, Any], Any]:
    return lambda self, other: self._graph.op(name, *((other, self) if swap else (self, other)))


def _both(name: str) -> tuple[Any, Any]:
    return _operator(name), _operator(name, swap=True)


class GraphValue:
    """A tensor of a graph. Python's arithmetic, ordering and logic operators add nodes."""

    __array_ufunc__ = None

    def __init__(self, graph: Graph, value: ir.Value) -> None:
        self._graph, self._value = graph, value

    @property
    def name(self) -> str:
        return str(self._value.name)

    @property
    def dtype(self) -> DType | None:
        known = isinstance(self._value.type, ir.TensorType) and self._value.dtype
        return known.numpy() if known else None

    @property
    def shape(self) -> tuple[int | str | None, ...] | None:
        """The tensor's shape, or None if its rank is unknown. An open size is its name, or None."""
        shape = self._value.shape
        return None if shape is None else tuple(n if isinstance(n, int) else n.value for n in shape)

    __add__, __radd__ = _both("Add")
    __sub__, __rsub__ = _both("Sub")
    __mul__, __rmul__ = _both("Mul")
    __truediv__, __rtruediv__ = _both("Div")
    __pow__, __rpow__ = _both("Pow")
    __matmul__, __rmatmul__ = _both("MatMul")
    __and__, __rand__ = _both("And")
    __or__, __ror__ = _both("Or")
    __xor__, __rxor__ = _both("Xor")
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __le__, __ge__ = _operator("LessOrEqual"), _operator("GreaterOrEqual")

    def __neg__(self) -> Any:
        return self._graph.op("Neg", self)

    def __abs__(self) -> Any:
        return self._graph.op("Abs", self)

    def __invert__(self) -> Any:
        return self._graph.op("Not", self)

    def __bool__(self) -> bool:
        raise InvalidArgument("A graph's value is not known until it runs. Use Where, or If.")

    def __repr__(self) -> str:
        shape = "" if self.shape is None else list(self.shape)
        return f"<Value {self.name!r}: {self.dtype}{shape}>"


class Graph(ModelBuilder):
    """`graph.Conv(x, w, pads=[1, 1, 1, 1])` adds a node of any operator, and gives its result."""

    def __init__(self, name: str = "graph", opset: int = _OPSET) -> None:
        if opset not in range(OLDEST_OPSET, (newest := onnx.defs.onnx_opset_version()) + 1):
            raise InvalidArgument(
                f"The opset must be from {OLDEST_OPSET} to {newest}, not {opset!r}."
            )
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name)
        self._names: set[str] = set()
        self._session: InferenceSession | None = None

    def input(
        self, name: str, shape: Sequence[int | str | None], dtype: npt.DTypeLike = np.float32
    ) -> GraphValue:
        """Adds an input to the graph. A size that is a name or None is left open."""
        try:
            sizes = ir.Shape([_size(size) for size in shape])
            type = ir.TensorType(ir.DataType.from_numpy(dtype_of(dtype)))
        except (TypeError, ValueError) as error:
            raise InvalidArgument(
                f"Input {name!r} cannot be {dtype!r} of shape {shape!r}."
            ) from error
        self._graph.inputs.append(value := ir.Value(name=self._claim(name), shape=sizes, type=type))
        return GraphValue(self, value)

    def constant(
        self, value: npt.ArrayLike, dtype: npt.DTypeLike | None = None, name: str | None = None
    ) -> GraphValue:
        """Adds a copy of a value as a constant.

        Python's floats become float32, and its integers int64.
        """
        value = np.asarray(value) if isinstance(value, OrtValue) else value
        try:
            array = np.array(value, dtype)
            if dtype is None and array.dtype == np.float64 and not hasattr(value, "dtype"):
                array = array.astype(np.float32)
            tensor = ir.tensor(array.astype(object) if array.dtype.kind == "U" else array)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{value!r} is no tensor: {error}") from error
        name = self._claim(name) if name else self._fresh("constant")
        result = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(result)
        return GraphValue(self, result)

    def op(
        self,
        operator: str,
        /,
        *inputs: Any,
        domain: str = "",
        outputs: int | None = None,
        name: str | None = None,
        **attributes: Any,
    ) -> Any:
        """Adds a node, and gives its result, or a tuple of them. `outputs` is their number, and
        by default leaves the optional ones out.

        An input that is None is left out, and a plain value becomes a constant. Python
        numbers take the type that the operator asks for there.
        """
        opsets = {domain: 1} | self._graph.opset_imports
        known = onnx.defs.has(operator, opsets[domain], domain)
        schema = onnx.defs.get_schema(operator, opsets[domain], domain) if known else None
        inputs = tuple(np.asarray(x) if isinstance(x, OrtValue) else x for x in inputs)
        operands = [self._operand(inputs, position, schema) for position in range(len(inputs))]
        while operands and operands[-1] is None:
            operands.pop()
        count = outputs or attributes.get("num_outputs") or (schema and schema.min_output) or 1
        name = name or f"{operator}_{len(self._graph)}"
        results = [ir.Value(name=self._fresh(name)) for _ in range(count)]
        try:
            typed = [_attribute(key, x, schema) for key, x in attributes.items() if x is not None]
        except (TypeError, ValueError) as error:
            raise InvalidArgument(
                f"{operator} cannot take the attributes {attributes}: {error}"
            ) from error
        node = ir.Node(domain, operator, operands, typed, outputs=results, name=name)
        try:
            infer(node, schema, opsets)
        except BaseException:
            for position in range(len(operands)):
                node.replace_input_with(position, None)
            raise
        self._graph.opset_imports.update(opsets)
        self._graph.append(node)
        values = tuple(GraphValue(self, x) for x in results)
        return values[0] if count == 1 else values

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        if not operator[:1].isupper():
            raise AttributeError(f"A Graph has no {operator!r}. Operators start with a capital.")
        return functools.partial(self.op, operator)

    def output(self, value: GraphValue, name: str | None = None) -> GraphValue:
        """Makes a value the next output of the graph."""
        if not isinstance(value, GraphValue) or value._graph is not self:
            raise InvalidArgument(f"An output must be a value of this graph, not {value!r}.")
        name = self._claim(name) if name else self._fresh("output")
        result: GraphValue = self.op("Identity", value)
        result._value.name = name
        self._graph.outputs.append(result._value)
        return result

    def to_onnx(self) -> onnx.ModelProto:
        if not self._graph.outputs:
            raise InvalidArgument("The graph has no output. Call graph.output(value).")
        opset = onnx.helper.make_opsetid("", self._graph.opset_imports[""])
        version = max(onnx.helper.find_min_ir_version_for([opset]), 4)
        model: onnx.ModelProto = ir.to_proto(
            ir.Model(self._graph, ir_version=version, producer_name="onnxjit")
        )
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the graph as an ONNX file."""
        content = self.to_onnx().SerializeToString()
        with saving("the graph", Path(path)) as file:
            file.write(content)

    def session(
        self,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
    ) -> InferenceSession:
        return InferenceSession(self, sess_options, providers)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        """Runs the graph and returns all outputs. Its session is reused until the graph changes."""
        self._session = self._session or self.session()
        return self._session.run(None, feed)

    def _claim(self, name: str) -> str:
        if not isinstance(name, str) or not name or name in self._names:
            raise InvalidArgument(f"{name!r} is no name, or the graph has it already.")
        self._names.add(name)
        self._session = None
        return name

    def _fresh(self, stem: str) -> str:
        number = len(self._names)
        while f"{stem}:{number}" in self._names:
            number += 1
        return self._claim(f"{stem}:{number}")

    def _operand(
        self, inputs: Sequence[Any], position: int, schema: OpSchema | None
    ) -> ir.Value | None:
        if (given := inputs[position]) is None:
            return None
        if isinstance(given, GraphValue):
            if given._graph is not self:
                raise InvalidArgument(f"{given!r} belongs to another graph.")
            return given._value
        dtype = None if hasattr(given, "dtype") else _type_asked(inputs, position, schema)
        constant = self.constant(given, dtype)._value
        is_whole = dtype is not None and dtype.kind in "biu"
        if is_whole and not np.array_equal(np.array(given, dtype), given):
            raise InvalidArgument(f"{given!r} does not fit {dtype}, as the operator needs there.")
        return constant


def _type_asked(inputs: Sequence[Any], position: int, schema: OpSchema | None) -> DType | None:
    """The type of another input that must have the same, or else the one that the schema fixes."""
    if not schema or not schema.inputs:
        return None
    kinds = [schema.inputs[min(i, len(schema.inputs) - 1)].type_str for i in range(len(inputs))]
    alike = (x for x, kind in zip(inputs, kinds, strict=True) if kind == kinds[position])
    return next((x.dtype for x in alike if hasattr(x, "dtype")), _FIXED_TYPES.get(kinds[position]))


def _size(size: int | str | None) -> int | str | None:
    if size is None or isinstance(size, str):
        return size
    return None if index(size) < 0 else index(size)


def _attribute(name: str, value: Any, schema: OpSchema | None) -> ir.Attr:
    """The schema tells whether 1 means a float. A NumPy type stands for ONNX's number for it."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = int(ir.DataType.from_numpy(np.dtype(value)))
    declared: Any = schema.attributes.get(name) if schema else None
    wanted = ir.AttributeType(int(declared.type)) if declared else None
    value = value.to_onnx().graph if isinstance(value, Graph) else value
    if isinstance(value, onnx.GraphProto):
        return ir.AttrGraph(name, ir.serde.deserialize_graph(value))
    if isinstance(value, np.ndarray | np.generic):
        is_tensor = wanted in (None, ir.AttributeType.TENSOR)
        value = ir.tensor(np.array(value)) if is_tensor else value.tolist()
    if wanted is ir.AttributeType.FLOATS:
        value = list(map(float, value))
    elif wanted is ir.AttributeType.FLOAT:
        value = float(value)
    return ir.convenience.convert_attribute(name, value, wanted)
