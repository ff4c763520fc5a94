"""The devices of a session, each with the options that its provider was given."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from onnxjit import devices
from onnxjit.devices.base import Backend, Traits
from onnxjit.devices.device import backend_of
from onnxjit.frozen import frozen

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


CPU_PROVIDER = "CPUExecutionProvider"
USER_STREAM = "user_compute_stream"
"""The one provider option that means nothing in another process, and so is never stored."""


@frozen()
class DeviceConfig:
    """A provider that has started."""

    name: str
    device: devices.Device
    queues: int = 1
    excluded: frozenset[str] = frozenset()
    tf32: bool = False
    user_stream: int | None = None
    """The handle of the CUDA stream that the caller wants all work on."""

    @property
    def backend(self) -> Backend:
        return backend_of(self.device)

    @property
    def traits(self) -> Traits | None:
        """The device's traits, without the features that the user has not opted into."""
        if (traits := self.backend.traits) is None or self.tf32:
            return traits
        exact = tuple(name for name in traits.tensor_types if name != "tf32")
        return dataclasses.replace(traits, tensor_types=exact)

    def options(self) -> dict[str, str]:
        """The provider's options as ONNX Runtime reports them: as text, and none for a plain
        CPU."""
        own = {} if self.name == CPU_PROVIDER else {"device_id": self.device.name.partition(":")[2]}
        own |= {"queues": str(self.queues)} if own or self.queues > 1 else {}
        own |= {"use_tf32": "1"} if self.tf32 else {}
        own |= {} if self.user_stream is None else {USER_STREAM: str(self.user_stream)}
        return own | ({"exclude_ops": ",".join(sorted(self.excluded))} if self.excluded else {})


@frozen()
class Placement:
    """A session's devices in the order of a plan, and the user's order of preference."""

    used: list[DeviceConfig]
    """The devices of a plan. The first is the CPU."""
    preference: list[int]

    @staticmethod
    def of(configs: Sequence[DeviceConfig]) -> Placement:
        host = next((config for config in configs if config.name == CPU_PROVIDER), cpu_config())
        used = [host, *(config for config in configs if config is not host)]
        return Placement(used, list(map(used.index, configs)))


def cpu_config() -> DeviceConfig:
    return DeviceConfig(CPU_PROVIDER, devices.get("cpu"))
