"""Benchmarks against ONNX Runtime and OpenVINO: `python -m bench`."""
