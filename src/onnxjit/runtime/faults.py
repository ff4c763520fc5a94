"""Turns a failed check inside a kernel into an error that names the node and the inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxjit.devices.base import KernelFault
from onnxjit.errors import Error, Fail, InvalidArgument, RejectedInput, printable, too_long
from onnxjit.plan import dims
from onnxjit.plan.records import (
    Plan,
    StatusCheck,
    Text,
)


def on_inputs(sources: Sequence[str]) -> str:
    """A phrase for an error message, which names the model's inputs that a node depends on."""
    return f" on input {' and '.join(map(repr, sources))}" if sources else ""


def rejection(text: Text, sizes: Mapping[str, int]) -> Error:
    """The error of a body that cannot take these sizes."""
    parts = (x if isinstance(x, str) else str(dims.substitute(x, sizes)) for x in text)
    return RejectedInput("".join(parts))


def error_for(
    fault: KernelFault, plan: Plan, sizes: Mapping[str, int], shapes: Mapping[str, Sequence[int]]
) -> Error:
    """`sizes` has the run's values of the symbols, and `shapes` the shapes of its inputs."""
    number, index = fault.args
    check = plan.checks[number]
    if isinstance(check, StatusCheck):
        return Fail(
            f"Node {check.node!r} ({printable(check.operator)}) failed: its native function "
            f"returned {index}."
        )
    if check.complaint:
        return RejectedInput(
            f"Node {check.node!r} failed{on_inputs(check.sources)}: {check.complaint.rstrip('.')}."
        )
    size = dims.evaluate(check.size, sizes)
    beyond = (
        too_long(name, axis, length, size) + " "
        for name, shape in shapes.items()
        for axis, length in enumerate(shape)
        if check.by_position and size <= index < length
    )
    return InvalidArgument(
        f"{next(beyond, '')}Node {check.node!r} failed{on_inputs(check.sources)}: index {index} is "
        f"out of range. The axis has {size} elements, so indices go from {-size} to {size - 1}."
    )
