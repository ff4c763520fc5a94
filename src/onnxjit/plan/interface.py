"""What a model declares about itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from onnxjit.frozen import frozen
from onnxjit.plan.records import DType


@frozen()
class Port:
    """An input or output, as the file declares it."""

    name: str
    type: str
    """The type in ONNX's notation, such as `tensor(float)`."""
    dtype: DType | None
    """The element type, or None for a sequence, map or optional."""
    shape: tuple[int | str | None, ...] | None
    """The declared shape, or None where even the rank is left open."""
    element: Port | None = None
    """For a sequence or an optional, what it holds."""

    @property
    def is_optional(self) -> bool:
        return self.type.startswith("optional")

    @property
    def given(self) -> Port:
        """What is fed to it, which for an optional input is its element."""
        return self.element if self.is_optional and self.element else self


@frozen()
class Metadata:
    custom_metadata_map: dict[str, str]
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str
    version: int


@frozen()
class Interface:
    """A model's inputs, outputs and metadata."""

    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    """Inputs that have an initializer, and so may be left out."""
    outputs: tuple[Port, ...]
    weights: frozenset[str]
    """The names of the initializers."""
    metadata: Metadata
    implied: tuple[tuple[str, int], ...] = ()
    """Named sizes of the inputs to which the nodes give one value, such as a cache's head size."""

    def implying(self, shapes: Mapping[str, Sequence[object]]) -> Interface:
        """The interface with the named sizes that are plain numbers in the lowered inputs'
        shapes."""
        axes = (zip(x.shape or (), shapes.get(x.name, ()), strict=False) for x in self.inputs)
        found = {a: n for pairs in axes for a, n in pairs if isinstance(a, str) and type(n) is int}
        return dataclasses.replace(self, implied=tuple(found.items()))


def key_of(domain: str, operator: str) -> str:
    return f"{domain}\0{operator}"
