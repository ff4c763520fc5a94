"""A model as an HTTP service, by the Open Inference Protocol (KServe v2), or by OpenAI's.

Starlette routes the requests. Each model has a queue, and a thread that takes batches from it.
Large messages are decoded and encoded on other threads. A run stays on the event loop only if the
last run had its shapes, shapes alone decide its time, and all held requests together are quick.
"""

from onnxjit.serving.opening import application

__all__ = ["application"]
