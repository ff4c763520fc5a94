"""Compiles ONNX models into fused kernels. Use it like ONNX Runtime: `import onnxjit as ort`."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxjit import backend, devices
from onnxjit.api.alias import install
from onnxjit.api.binding import IOBinding
from onnxjit.api.custom import get_include, register_op
from onnxjit.api.environment import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from onnxjit.api.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from onnxjit.api.providers import get_all_providers, get_available_providers
from onnxjit.api.session import InferenceSession, NodeArg, load
from onnxjit.api.values import OrtValue, copy_tensors
from onnxjit.errors import Error
from onnxjit.plan.interface import Metadata as ModelMetadata

if TYPE_CHECKING:
    from onnxjit.api.memory_info import (
        OrtAllocatorType,
        OrtArenaCfg,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
    )
    from onnxjit.authoring.conv import fused_conv as fused_conv
    from onnxjit.authoring.graph import Graph as Graph
    from onnxjit.generation.generator import Generator as Generator

__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "devices",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_include",
    "get_version_string",
    "install",
    "load",
    "preload_dlls",
    "register_op",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
__version__ = "0.1.0"


_LATE = {"Graph": "onnxjit.authoring.graph", "fused_conv": "onnxjit.authoring.conv"}
"""The modules of these names import onnx-ir or the compiler, so they are imported on first use."""

_LATE["Generator"] = "onnxjit.generation.generator"

# Few programs use the descriptions of memory, and their enums are slow to define.
_LATE |= {name: "onnxjit.api.memory_info" for name in __all__ if name not in globals()}


def __getattr__(name: str) -> Any:
    if name in ("ray", "serving"):
        return importlib.import_module(f"onnxjit.{name}")
    if name not in _LATE:
        raise AttributeError(f"module 'onnxjit' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)
