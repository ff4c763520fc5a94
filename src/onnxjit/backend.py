"""ONNX's backend interface: `onnxjit.backend.prepare(model).run(inputs)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.api.options import SessionOptions
from onnxjit.api.providers import PROVIDERS
from onnxjit.api.session import InferenceSession
from onnxjit.devices import available
from onnxjit.errors import InvalidCall
from onnxjit.execution.device_configs import CPU_PROVIDER, Provider

if TYPE_CHECKING:
    from onnx import NodeProto

__all__ = ["is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]


class Prepared:
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **_: Any) -> list[Any]:
        """Runs the model.

        The inputs are given by name, as a list in order, or as the only array.
        """
        names = [port.name for port in self.session.get_inputs()]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise InvalidCall(f"The model takes {names}, but got {len(given)} inputs.")
            inputs = dict(zip(names, given, strict=True))
        return self.session.run(None, inputs)


def _kind_and_index(device: str) -> tuple[str, str]:
    """`"GPU"` is CUDA, as `get_device` calls it."""
    kind, _, index = device.lower().partition(":")
    return "cuda" if kind == "gpu" else kind, index


def supports_device(device: str) -> bool:
    """Whether a device such as `"CPU"` or `"OPENCL:0"` works here."""
    kind, index = _kind_and_index(device)
    return kind == "cpu" or (kind in PROVIDERS and f"{kind}:{index or 0}" in available())


def is_compatible(model: Any, device: str | None = "CPU", **_: Any) -> bool:
    return supports_device(device or "CPU")


def prepare(model: Any, device: str | None = "CPU", **options: Any) -> Prepared:
    """Keywords that name attributes of `SessionOptions` set them. A session is taken as it is."""
    if isinstance(model, Prepared | InferenceSession):
        return model if isinstance(model, Prepared) else Prepared(model)
    device = device or "CPU"
    if not supports_device(device):
        raise InvalidCall(f"There is no device {device!r}. These work: {available()}.")
    kind, index = _kind_and_index(device)
    providers: list[Provider] = [(PROVIDERS[kind], {"device_id": index or 0}), CPU_PROVIDER]
    settings = SessionOptions()
    vars(settings).update({name: options[name] for name in options.keys() & vars(settings)})
    return Prepared(InferenceSession(model, settings, providers))


def run_model(model: Any, inputs: Any, device: str | None = "CPU", **options: Any) -> list[Any]:
    return prepare(model, device, **options).run(inputs)


run = run_model


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    **options: Any,
) -> list[Any]:
    """Runs one node, at the newest opset or at `opset_version`."""
    from onnx import defs

    from onnxjit.compiler.frontend.loading.nodes import model_of_node

    feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=False))
    versions = {node.domain: 1, "": options.get("opset_version", defs.onnx_opset_version())}
    return run_model(model_of_node(node, feed, versions), feed, device, **options)
