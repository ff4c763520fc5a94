"""The operators that ONNX Runtime adds to ONNX."""
