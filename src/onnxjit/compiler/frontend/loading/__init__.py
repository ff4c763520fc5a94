"""Parses and checks an ONNX model, before any node is lowered.

It uses `onnx` alone, since importing `onnx-ir` would add half a second to each cold start.
"""
