"""Compiles ONNX models into fused kernels. Use it like ONNX Runtime: `import onnxjit as ort`."""

from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.errors import Error

__all__ = ["Error", "InferenceSession", "SessionOptions"]
__version__ = "0.1.0"
