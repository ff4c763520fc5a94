"""A model as an HTTP service, by the Open Inference Protocol (KServe v2)."""

from onnxjit.serving.opening import application

__all__ = ["application"]
