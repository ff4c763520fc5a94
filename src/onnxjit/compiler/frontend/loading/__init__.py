"""Parses and checks an ONNX model, before any node is lowered."""
