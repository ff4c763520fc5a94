"""Builds native_operator.c with `cc`, and runs a model that uses it.

python examples/native_operator.py [PROVIDER]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import parser

import onnxjit

MODEL = """
<ir_version: 10, opset_import: ["" : 21, "my.domain" : 1]>
example (float[n] x) => (float[n] y) {
    positive = Relu(x)
    scaled = my.domain.Scale <factor = 2.5> (positive)
    y = Add(scaled, x)
}
"""

with tempfile.TemporaryDirectory() as folder:
    source, library = Path(__file__).with_suffix(".c"), Path(folder) / "libops.so"
    flags = ["-O2", "-shared", "-fPIC", "-I", onnxjit.get_include()]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    onnxjit.register_op("my.domain", "Scale", library=library, symbol="scale")

session = onnxjit.InferenceSession(parser.parse_model(MODEL), providers=sys.argv[1:])
print(session.explain())
print(*session.run(None, {"x": np.array([-1, 0, 2], np.float32)}))
