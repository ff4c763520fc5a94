"""An OpenCL kernel of your own prepares a model's input, which never leaves the device."""

import numpy as np
from onnx import parser

import onnxjit

SOURCE = """
kernel void to_float(global const uchar *pixels, global float *out, float scale, uint count) {
    size_t i = get_global_id(0);
    if (i < count) out[i] = pixels[i] * scale;
}
"""
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
brightness (float[n] image) => (float mean) { mean = ReduceMean <keepdims = 0> (image) }
"""

device = onnxjit.devices.get("opencl:0")
module = onnxjit.devices.Module(SOURCE, language="opencl")
pixels = device.upload(np.arange(256, dtype=np.uint8))
image = device.zeros(pixels.shape, np.float32)
module["to_float"](pixels, image, 1 / 255, 256, grid=(4,), block=(64,), queue=device.queue())

# The run waits for the kernel, since it reads a buffer that the kernel writes.
session = onnxjit.InferenceSession(parser.parse_model(MODEL), providers=["OpenCLExecutionProvider"])
(mean,) = session.run(None, {"image": onnxjit.OrtValue(image)})
print(f"mean brightness on {device.name}: {mean:.3f}")
