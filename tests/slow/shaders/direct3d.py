"""Builds each shader of a file for the first adapter of Direct3D 12."""

import json
import statistics
import sys
import time
from pathlib import Path

from onnxjit.devices.webgpu.shader import Shader
from onnxjit.devices.webgpu.worker import native
from onnxjit.devices.webgpu.worker.pipelines import Pipeline

device = native.open_device(next(x for x in native.list_adapters() if "3D" in x.interface))
seconds, failures = [], 0
for fields in json.loads(Path(sys.argv[1]).read_bytes()):
    start = time.perf_counter()
    try:
        Pipeline(device, Shader(*fields))
    except native.Refusal as refusal:
        failures += 1
        print(ascii(refusal.args[1][-400:]))
    seconds.append(time.perf_counter() - start)
print(f"Direct3D 12 built {len(seconds) - failures} of {len(seconds)} kernels.", end=" ")
print(f"The median took {statistics.median(seconds):.2f} s, and the slowest {max(seconds):.1f}.")
sys.exit(bool(failures))
