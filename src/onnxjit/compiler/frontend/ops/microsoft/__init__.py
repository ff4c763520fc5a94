"""The operators that ONNX Runtime adds to ONNX."""

from onnxjit.compiler.frontend.ops.microsoft import (  # noqa: F401
    attention,
    block_quantized,
    experts,
    fused,
    grouped_query,
    hyper_connections,
    linear_attention,
    nchwc,
    normalization,
    quantized,
    rotary,
    tensors,
)
