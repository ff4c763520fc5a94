"""No fallback is silent. What is missing is taken away in a process of its own."""

import os
import subprocess
import sys

import pytest
from support import CPU, OPENCL, WEBGPU

import onnxjit
from onnxjit import devices

SCRIPT = """
import sys, warnings
{prelude}
sys.modules['wgpu'] = None
import onnx, onnxjit
from onnxjit.cli.main import devices
devices()
print(onnxjit.get_available_providers())
text = '<ir_version: 10, opset_import: ["":21]> g (float x) => (y) {{y = Neg(x)}}'
model, providers = onnx.parser.parse_model(text), ["OpenCLExecutionProvider"]
with warnings.catch_warnings(record=True) as caught:
    session = onnxjit.InferenceSession(model, providers=providers)
print("warned:", caught[0].message, session.get_providers(), session.run(None, {{"x": 1.0}})[0])
try:
    onnxjit.InferenceSession(model, onnxjit.SessionOptions(strict=True), providers)
except onnxjit.Error as error:
    print("refused:", error)
"""


@pytest.mark.opencl
def test_names():
    assert [x for x in devices.available() if "webgpu" not in x][:2] == ["cpu", "opencl:0"]
    assert devices.get("opencl") is devices.get("opencl:0")
    assert [x for x in onnxjit.get_available_providers() if x != WEBGPU][-2:] == [OPENCL, CPU]
    for name, words in (("gpu", "no device"), (0, "no device"), ("opencl:99", "only opencl:0")):
        with pytest.raises(onnxjit.Error, match=words):
            devices.get(name)


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("prelude", "environment", "cure"),
    [
        ("sys.modules['pyopencl'] = None", {}, "onnxjit[opencl]"),
        ("", {"POCL_DEVICES": "none"}, "pyopencl[pocl]"),
        ("", {"PATH": ""}, "Install binutils"),
    ],
)
def test_what_is_missing_is_named_with_its_cure(prelude, environment, cure):
    if environment and any(
        "Portable" not in devices.get(n).description for n in devices.available() if "opencl" in n
    ):
        pytest.skip("this machine has other drivers than PoCL")
    if "PATH" in environment and not devices.get("opencl:0").description.startswith("pthread"):
        pytest.skip("this PoCL brings its own linker")
    command, env = [sys.executable, "-c", SCRIPT.format(prelude=prelude)], os.environ | environment
    env["CUDA_VISIBLE_DEVICES"] = ""
    *listing, providers, warned, refused = subprocess.check_output(
        command, env=env, text=True
    ).splitlines()
    assert cure in listing[-3] and listing[3].split()[1] == "no" and listing[1].split()[1] == "yes"
    assert providers == "['CPUExecutionProvider']"
    assert cure in warned and warned.endswith("the CPU. ['CPUExecutionProvider'] -1.0")
    assert cure in refused and "strict" in refused


def test_a_forked_child_gets_an_error_from_opencl_and_may_use_the_cpu():
    buffer = devices.get("opencl:0").upload([1])
    buffer.numpy()
    if (child := os.fork()) == 0:
        try:
            buffer.numpy()
        except onnxjit.Error as error:
            os._exit(int("spawn" not in str(error) or devices.get("cpu").upload(2).numpy() != 2))
        finally:
            os._exit(3)
    assert os.waitpid(child, 0)[1] == 0
