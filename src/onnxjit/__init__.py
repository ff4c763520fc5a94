"""Compiles ONNX models into fused kernels. Use it like ONNX Runtime: `import onnxjit as ort`."""

from onnxjit import devices
from onnxjit.api.binding import IOBinding
from onnxjit.api.custom import get_include, register_op
from onnxjit.api.options import SessionOptions
from onnxjit.api.providers import get_available_providers
from onnxjit.api.session import InferenceSession
from onnxjit.api.values import OrtValue
from onnxjit.errors import Error

__all__ = [
    "Error",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "SessionOptions",
    "devices",
    "get_available_providers",
    "get_include",
    "register_op",
]
__version__ = "0.1.0"
