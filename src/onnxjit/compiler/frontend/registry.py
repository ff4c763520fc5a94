"""The table of operators that have a lowering."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from onnxjit.compiler.dtypes import F32, HALVES
from onnxjit.compiler.frontend.builder import Builder, Composite, Tensor, Value
from onnxjit.compiler.frontend.signals import Unsupported

Function: TypeAlias = Callable[..., Tensor | Composite | Sequence[Value]]
F = TypeVar("F", bound=Function)


def refuse_attributes(unknown: set[str]) -> None:
    if unknown:
        raise Unsupported(f"its attribute {min(unknown)!r} has no lowering")


@dataclass(frozen=True)
class Operator:
    """A function of the builder, the node's inputs in order, and its attributes by name."""

    function: Function
    widens: bool
    composite: bool
    parameters: frozenset[str] | None
    """The names of the function's parameters, or None if it takes any attribute."""

    def lower(
        self, g: Builder, inputs: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value]:
        if self.parameters is not None:
            refuse_attributes(attributes.keys() - self.parameters)
        first = inputs[0] if inputs and isinstance(inputs[0], Tensor) else None
        g.given_type = first.dtype if first else None
        if first and first.dtype in HALVES:
            g.origin = dataclasses.replace(g.origin, half=first.dtype)
        if self.widens:
            inputs = [x.widen() if isinstance(x, Tensor) else x for x in inputs]
        result = self.function(g, *inputs, **attributes)
        outputs = [result] if isinstance(result, Tensor | Composite) else list(result)
        if len(outputs) < g.output_count:
            raise Unsupported("its optional outputs have no lowering")
        if self.widens and first and first.dtype in HALVES:
            outputs = [
                y.cast(first.dtype) if isinstance(y, Tensor) and y.dtype == F32 else y
                for y in outputs
            ]
        return outputs


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, widens: bool = True, composite: bool = False) -> Callable[[F], F]:
    """Registers a lowering. A name outside ONNX's own domain starts with its domain and a dot.

    It sees float16 and bfloat16 as float32, and its results get the first input's type again. An
    operator that only moves elements, or sees to types itself, turns that off with `widens=False`.
    Only a `composite` one gets inputs that are no tensors of numbers, such as sequences or strings.
    """

    def register(function: F) -> F:
        own = inspect.signature(function).parameters
        parameters = None if any(x.kind is x.VAR_KEYWORD for x in own.values()) else frozenset(own)
        OPERATORS.update(dict.fromkeys(names, Operator(function, widens, composite, parameters)))
        return function

    return register
