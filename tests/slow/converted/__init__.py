"""Takes models through ONNX Runtime's converters, and holds onnxjit to its results on them."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
