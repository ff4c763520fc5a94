"""Nodes and graphs of primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxjit.compiler.faults import FallbackLevel
from onnxjit.compiler.walk import postorder
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import DType

Size: TypeAlias = Callable[[Dim], int]
"""A function that gives a dim its value in one evaluation."""


class Primitive:
    """An operation with its attributes. Subclasses are frozen dataclasses."""

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        """The result's shape and type. Operands agree in shape exactly: nothing broadcasts.

        Unless a subclass has a rule of its own, they are its attributes `shape` and `dtype`, and
        where it lacks one, that of the first operand.
        """
        own = vars(self)
        shape = own["shape"] if "shape" in own else inputs[0].shape
        return shape, own["dtype"] if "dtype" in own else inputs[0].dtype

    def compute(self, size: Size, *inputs: Any) -> Any:
        """What the primitive means, in NumPy."""
        raise NotImplementedError


@frozen()
class Origin:
    """The ONNX node that a primitive is part of."""

    name: str = ""
    epoch: int = 0
    """How many host tasks and reads come before the primitive.

    It may rely on the sizes they give.
    """
    operator: str = ""
    half: DType | None = None
    """The 16-bit float type of the node's first input, if it has one."""
    level: FallbackLevel = FallbackLevel.OPTIMIZED


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """A primitive applied to operands, with the shape and type of its result."""

    op: Primitive
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    """The element type, which is `object` for a value that only host tasks handle."""
    origin: Origin

    @staticmethod
    def of(op: Primitive, inputs: Iterable[Node], origin: Origin) -> Node:
        inputs = tuple(inputs)
        return Node(op, inputs, *op.infer(*inputs), origin)

    @property
    def opaque(self) -> bool:
        return self.dtype.kind == "O"

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}:{self.dtype}{list(self.shape)}"


@frozen()
class PrimitiveGraph:
    """A model as primitives: its named inputs and outputs, and what they depend on."""

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    effects: tuple[Node, ...] = ()
    """The nodes that stay even if nothing reads them: dumps, and the nodes that define sizes."""

    def may_have_empty_input(self) -> bool:
        """It holds of a decoder, whose cache starts out empty."""
        return any(dims.bounds(n)[0] < 1 for x in self.inputs.values() for n in x.shape)

    def nodes(self) -> list[Node]:
        """Every node that is needed, each after its operands."""
        return list(self._nodes)

    @functools.cached_property
    def _nodes(self) -> list[Node]:
        effects = sorted(self.effects, key=lambda node: node.origin.epoch)
        return ancestry([*self.inputs.values(), *effects, *self.outputs.values()])

    def replaced(self, new: Mapping[Node, Node]) -> PrimitiveGraph:
        """The graph with the same interface, over the counterparts of its nodes."""
        ends = (*self.inputs.values(), *self.effects, *self.outputs.values())
        if all(new[node] is node for node in ends):
            return self
        return PrimitiveGraph(
            {name: new[node] for name, node in self.inputs.items()},
            {name: new[node] for name, node in self.outputs.items()},
            tuple(new[node] for node in self.effects),
        )


def ancestry(nodes: Iterable[Node]) -> list[Node]:
    return postorder(nodes, lambda node: node.inputs)
