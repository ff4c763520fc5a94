"""How these operators reject values at run time, and forms that have no lowering."""

from __future__ import annotations

from onnxjit.compiler.frontend.builder import Tensor
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.frontend.values.lookup import required


def require(x: Tensor, holds: Tensor, complaint: str) -> Tensor:
    """The integers `x`. A run that uses them fails with `complaint` where `holds` is false."""
    return x + required(holds, complaint, x.dtype)


def rows_of(table: Tensor, indices: Tensor, name: str) -> Tensor:
    """Looks up rows. Unlike in ONNX's Gather, no index counts from the end."""
    return table.take(require(indices, indices >= 0, f"{name} holds a negative index"), 0)


def refuse(**given: object) -> None:
    """Each argument is named after an input or attribute, and is true if the node uses that."""
    for name, used in given.items():
        if used:
            raise Unsupported(f"its {name} has no lowering")
