"""What an adapter can do, and the traits that follow from that."""

from __future__ import annotations

from collections.abc import Mapping

from onnxjit.devices.base import WebGpuTraits
from onnxjit.errors import printable
from onnxjit.frozen import frozen
from onnxjit.system import host

KINDS = ("discrete", "integrated", "unknown", "software")
INTERFACES = ("Vulkan", "Metal", "Direct3D 12")
"""Both are in the order of preference."""


@frozen()
class Adapter:
    """A GPU through one of the system's interfaces. A device is opened with just these limits and
    features, which may be fewer than the adapter has."""

    name: str
    driver: str
    interface: str
    kind: str
    position: int
    """Its place in wgpu's list."""
    limits: Mapping[str, int]
    """WebGPU's limits, by the standard's names."""
    features: frozenset[str]
    """Some of `float16`, `subgroups` and `timestamps`."""
    subgroup: int
    """The fewest threads that a subgroup may have."""

    @property
    def description(self) -> str:
        parts = self.name, self.interface, self.driver, "in software" * self.is_software
        return printable(", ".join(filter(None, parts)))

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    @property
    def has_loop_limit(self) -> bool:
        return self.name.startswith("llvmpipe")

    @property
    def page_bytes(self) -> int:
        """The largest power of two that one binding can hold."""
        most = min(self.limits["maxStorageBufferBindingSize"], self.limits["maxBufferSize"])
        return 1 << min(most, 1 << 31).bit_length() - 1

    @property
    def submission_effort(self) -> int:
        """The operations that a slow GPU of its kind does in about a quarter of a second. Windows
        resets a GPU whose submission takes two."""
        return 1 << (36 if self.kind == "discrete" else 33)

    def traits(self) -> WebGpuTraits:
        """WebGPU does not tell the compute units, so they are those of a usual GPU of its kind."""
        limits, units = self.limits, 32 if self.kind == "discrete" else 8
        threads = limits["maxComputeInvocationsPerWorkgroup"], limits["maxComputeWorkgroupSizeX"]
        return WebGpuTraits(
            language="wgsl",
            units=host.cores() if self.is_software else units,
            group=min(threads),
            shared_bytes=limits["maxComputeWorkgroupStorageSize"],
            fast_shared=not self.is_software,
            vector_bytes=16,
            serial=False,
            float64=False,
            shares_memory=False,
            model=printable(self.name),
            float16="float16" in self.features,
            subgroup=self.subgroup if "subgroups" in self.features else 1,
            software=self.is_software,
        )
