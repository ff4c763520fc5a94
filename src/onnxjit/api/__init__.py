"""ONNX Runtime's classes and functions, as users call them."""
