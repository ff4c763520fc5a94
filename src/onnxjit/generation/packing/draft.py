"""A model's graph while it is being packed. The model itself stays as it is until that succeeds."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnxjit.compiler.frontend.loading.model import port_of
from onnxjit.compiler.frontend.loading.nodes import reads
from onnxjit.generation.packing import ports
from onnxjit.plan.interface import Port
from onnxjit.plan.paging import PAGE, cache_lines
from onnxjit.plan.records import DType

DOMAIN = "onnxjit"


class Refused(Exception):
    """The model cannot be packed. The message ends the sentence "It is not packed, since"."""


class Draft:
    def __init__(self, model: ModelProto, about: ports.About) -> None:
        self.model, self.about = model, about
        self.initializers = {x.name: x for x in model.graph.initializer}
        given = (x for x in model.graph.input if x.name not in self.initializers)
        self.inputs: dict[str, ValueInfoProto] = {x.name: x for x in given}
        self.producers: dict[str, NodeProto] = {}
        """The node that makes each value. What the logits do not need is dropped in the end."""
        self.token_axes: dict[str, int] = {}
        """The tokens' axis in each value of floats, if a rule has shown that nothing mixes them."""
        for node in model.graph.node:
            self.put(node)

    def copy(self) -> Draft:
        other = copy.copy(self)
        other.inputs, other.producers = copy.deepcopy(self.inputs), dict(self.producers)
        return other

    def put(self, node: NodeProto) -> None:
        """Adds a node, which takes the place of any other as the maker of its outputs."""
        self.producers.update((name, node) for name in node.output if name)

    def add(self, operator: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Adds a node of one output, and returns that. `operator` may start with a domain."""
        domain, _, kind = operator.rpartition(".")
        output = output or self.new_name(kind)
        self.put(helper.make_node(kind, inputs, [output], output, domain=domain, **attributes))
        return output

    def new_name(self, kind: str) -> str:
        return f"{ports.PREFIX}{kind} {len(self.producers)}"

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def input(self, name: str, shape: Sequence[int | str], dtype: DType | None = None) -> str:
        """Declares an input, of int64 by default. Axes of one name must have one size."""
        kind = TensorProto.INT64 if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)
        self.inputs[name] = helper.make_tensor_value_info(name, kind, shape)
        return name

    def compute_input(self, name: str, value: str) -> None:
        """Makes a value take the place of one of the model's own inputs."""
        self.add("Cast", value, to=self.inputs.pop(name).type.tensor_type.elem_type, output=name)

    def port(self, name: str) -> Port:
        if name not in self.inputs:
            raise Refused(f"its state {name!r} is no input")
        return port_of(self.inputs[name])

    def size_of(self, past: str) -> int:
        """The last size of a cache."""
        *_, size = self.port(past).shape or (None,)
        if not (size := size if isinstance(size, int) else self.about.head_size):
            raise Refused(f"neither {past!r} nor a configuration gives the size of its heads")
        return size

    def positions(self) -> str:
        return self.input(ports.POSITIONS, (1, "tokens"))

    def paged(self, past: str, heads: int, sizes: tuple[int, int], dtype: DType) -> list[str]:
        """The cache in place of a past, and its two tables. `sizes` are a key's and a value's."""
        shape = "pages", heads, cache_lines(*sizes), PAGE
        return [
            self.input(ports.CACHE + past, shape, dtype),
            self.input(ports.TILES, ("tiles", 4)),
            self.input(ports.PAGES, ("sequences", "pages_of_a_sequence")),
        ]

    def needed(self, outputs: Iterable[str]) -> list[NodeProto]:
        """The nodes that these values need, each after those that it reads."""
        found, seen = list[NodeProto](), set[int]()
        pending: list[str | NodeProto] = list(outputs)
        while pending:
            if isinstance(item := pending.pop(), NodeProto):
                found.append(item)
            elif (node := self.producers.get(item)) and id(node) not in seen:
                seen.add(id(node))
                pending += (node, *reversed(list(reads(node))))
        return found
