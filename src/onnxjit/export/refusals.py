"""Says why a model cannot run without Python."""

from __future__ import annotations

from onnxjit.errors import Unimplemented, printable
from onnxjit.export.library.tensors import TYPES
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import CallTask, FallbackTask, HostTask, Plan

_CURES = {"ZipMap": " Convert the model with zipmap=False, which gives the scores as a tensor."}


def require_tensors(name: str, interface: Interface) -> None:
    sides = {"input": (*interface.inputs, *interface.overridable), "output": interface.outputs}
    for side, ports in sides.items():
        for port in ports:
            dtype = (port.given if side == "input" else port).dtype
            if dtype is None or dtype not in TYPES.values():
                raise Unimplemented(
                    f"Cannot export {name}: its {side} {port.name!r} is {printable(port.type)}. A "
                    "library takes and gives only tensors of numbers, of a byte or more."
                )


def require_native(name: str, plan: Plan, interface: Interface) -> None:
    steps = [x.host for x in plan.segments if isinstance(x.host, HostTask)]
    calls = [x for segment in plan.segments for x in segment.tasks if isinstance(x, CallTask)]
    for step in (step for step in steps if step.node):
        why = step.reason if isinstance(step, FallbackTask) else "it works on Python's own objects"
        raise Unimplemented(
            f"Cannot export {name}: node {step.node!r} ({printable(step.operator)}) is a step in "
            f"Python, since {why}.{_CURES.get(step.operator.rpartition('.')[2], '')}"
        )
    require_tensors(name, interface)
    if steps or calls or plan.functions:
        nodes = [node for call in calls for node in call.nodes] or list(plan.functions)
        raise Unimplemented(f"Cannot export {name}: it has a step in Python, for {nodes}.")
