"""ONNX Runtime's list of providers with their devices, and its policies for choosing among them."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onnxjit import devices
from onnxjit.api.memory_info import (
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    memory_info_of,
)
from onnxjit.api.providers import PROVIDERS, is_gpu
from onnxjit.api.refusals import OWN_QUEUES, refusing
from onnxjit.devices.discovery import survey
from onnxjit.errors import InvalidCall, WrongType
from onnxjit.frozen import frozen


class OrtHardwareDeviceType(enum.IntEnum):
    CPU, GPU, NPU = range(3)


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    DEFAULT, PREFER_CPU, PREFER_NPU, PREFER_GPU = range(4)
    MAX_PERFORMANCE, MAX_EFFICIENCY, MIN_OVERALL_POWER = range(4, 7)


@frozen()
class OrtHardwareDevice:
    type: OrtHardwareDeviceType
    vendor: str
    """The maker that the device's description names, or an empty text."""
    vendor_id: int
    device_id: int
    """The device's index among those of its provider."""
    _description: str

    @property
    def metadata(self) -> dict[str, str]:
        return {"Description": self._description}


@frozen()
class OrtEpDevice:
    """A device, with the provider that runs models on it."""

    ep_name: str
    device: OrtHardwareDevice
    _name: str
    ep_vendor: str = "onnxjit"

    @property
    def ep_metadata(self) -> dict[str, str]:
        return {"version": sys.modules["onnxjit"].__version__}

    @property
    def ep_options(self) -> dict[str, str]:
        """The provider options that pick this device."""
        return {} if self._name == "cpu" else {"device_id": str(self.device.device_id)}

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo | None:
        """The device's own memory, or None where tensors stay in the host's."""
        is_own = self._name.startswith("cuda") and memory_type == OrtDeviceMemoryType.DEFAULT
        return memory_info_of(self._name) if is_own else None

    create_sync_stream = refusing("OrtEpDevice.create_sync_stream", OWN_QUEUES)


def ep_device_of(name: str, description: str) -> OrtEpDevice:
    """Opening a GPU takes memory on it, so only those of OpenCL are asked what they are."""
    kind, _, index = name.partition(":")
    words = description.upper().replace("(", " ").split()
    makers = (x for word in words for x in OrtDeviceVendorId if x and x.name == word)
    maker = OrtDeviceVendorId.NVIDIA if kind == "cuda" else next(makers, None)
    types = OrtHardwareDeviceType
    hardware = OrtHardwareDevice(
        types.GPU if kind in ("cuda", "webgpu") or is_gpu(devices.get(name)) else types.CPU,
        maker.name if maker else "",
        int(maker or 0),
        int(index) if index.isdigit() else 0,
        description,
    )
    return OrtEpDevice(PROVIDERS[kind], hardware, name)


def get_ep_devices() -> list[OrtEpDevice]:
    """The devices that work: the CPU, and then the others with the likely fastest first."""
    found = sorted(survey(*PROVIDERS), key=lambda x: x.name != "cpu")
    return [ep_device_of(x.name, x.description) for x in found if not (x.problem or x.is_software)]


def providers_for(chosen: object, options: object) -> list[tuple[str, Mapping[str, Any]]]:
    """A provider for each of the devices that the user has chosen."""
    if not isinstance(chosen, Sequence) or not all(isinstance(x, OrtEpDevice) for x in chosen):
        raise WrongType(f"Expected a list of the devices from get_ep_devices(), not {chosen!r}.")
    if not isinstance(options, Mapping):
        raise WrongType(f"The provider's options must be a dict, not {options!r}.")
    if len({x.ep_name for x in chosen}) != 1:
        raise InvalidCall("Expected one or more devices, which all have the same provider.")
    return [(x.ep_name, {**x.ep_options, **options}) for x in chosen]


def checked_policy(given: object) -> int:
    if given not in list(OrtExecutionProviderDevicePolicy):
        raise WrongType(f"Expected an OrtExecutionProviderDevicePolicy, not {given!r}.")
    return int(OrtExecutionProviderDevicePolicy(given))  # type: ignore[arg-type]


def providers_by(policy: int) -> list[tuple[str, Mapping[str, Any]]]:
    """The first GPU, if there is one and the policy wants it. An empty list means the CPU."""
    policies = OrtExecutionProviderDevicePolicy
    if policy not in (policies.PREFER_GPU, policies.MAX_PERFORMANCE):
        return []
    gpus = [x for x in get_ep_devices() if x.device.type == OrtHardwareDeviceType.GPU]
    return providers_for(gpus[:1], {}) if gpus else []
