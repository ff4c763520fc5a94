"""The size of a work-group and of a thread's vectors, from the traits of a GPU."""

from __future__ import annotations

from onnxjit.compiler.language.intrinsics import WARP
from onnxjit.devices.base import CudaTraits, Traits, WebGpuTraits
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType


def power_of_two(at_most: int) -> int:
    return 1 << max(at_most, 1).bit_length() - 1


def group_size(traits: Traits) -> int:
    """The threads of a work-group.

    A processor gets 1, since a loop is faster than threads in turn.
    """
    return 1 if traits.serial else power_of_two(min(traits.group, 256))


def architecture_of(traits: Traits) -> int:
    """The CUDA architecture, such as 90, or 0 for another kind of device."""
    return traits.architecture if isinstance(traits, CudaTraits) else 0


def subgroup_of(traits: Traits) -> int:
    """The neighbouring threads that can exchange values by shuffles, or 1."""
    if isinstance(traits, WebGpuTraits):
        return traits.subgroup
    return WARP if isinstance(traits, CudaTraits) else 1


def lanes_of(traits: Traits, dtype: DType, width: Dim) -> int:
    """The elements in a vector, for an axis of that size. Narrow types count as 32 bits."""
    lanes = traits.vector_bytes // max(dtype.itemsize, 4)
    return min(lanes, power_of_two(2 * dims.bounds(width)[1] - 1))
