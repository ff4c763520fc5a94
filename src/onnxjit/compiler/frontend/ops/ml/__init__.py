"""The operators of `ai.onnx.ml`. Where the specification leaves room, they follow ONNX Runtime."""
