"""The operators of `ai.onnx.ml`. Where the specification leaves room, they follow ONNX Runtime."""

from onnxjit.compiler.frontend.ops.ml import (  # noqa: F401
    encoders,
    features,
    linear,
    maps,
    svm,
    trees,
)
