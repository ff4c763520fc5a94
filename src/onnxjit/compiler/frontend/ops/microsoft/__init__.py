"""The operators that ONNX Runtime adds to ONNX, as far as published models hold them."""

from onnxjit.compiler.frontend.ops.microsoft import attention, fused, quantized  # noqa: F401
