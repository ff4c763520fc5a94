"""Has the core models' WGSL kernels translated for the systems that cannot be run here.

naga, which is wgpu's translator, writes each as HLSL and in Metal's language. A command after `--`
is Windows' Python, in which wgpu then builds each for Direct3D 12 with Microsoft's compiler.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import adapters

import onnxjit
from bench.models import CACHE, model_path
from bench.workloads import CORE, WORKLOADS
from onnxjit.devices import discovery
from onnxjit.devices.webgpu.shader import Kernel

HERE = Path(__file__).parent


def shaders_of(form, names):
    found, complete = {}, Kernel.shader

    def noting(*arguments):
        found[shader := complete(*arguments)] = None
        return shader

    opened = mock.patch.dict(discovery._opened, {"webgpu:0": adapters.device(form)})
    with opened, mock.patch.object(Kernel, "shader", noting):
        for workload in map(WORKLOADS.get, names):
            providers = [("WebGpuExecutionProvider", {"device_id": 0})]
            options = onnxjit.SessionOptions(strict=True)
            session = onnxjit.InferenceSession(model_path(workload.model), options, providers)
            session.run(None, workload.feed(0))
    return list(found)


def main():
    parser = argparse.ArgumentParser(prog="python -m shaders", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(CORE))
    parser.add_argument("python", nargs="*")
    options = parser.parse_args()
    names, python = options.models, options.python
    warnings.filterwarnings("ignore", "onnxjit has not run on a GPU")
    if not (home := CACHE / "naga").exists():
        install = "npm", "install", "--ignore-scripts", "--no-package-lock", "naga-wasm@30"
        subprocess.run([*install, "--prefix", home], check=True)
    with tempfile.TemporaryDirectory() as folder:
        for form in ("webgpu-discrete", "webgpu-standard"):
            (path := Path(folder, "shaders.json")).write_text(json.dumps(shaders_of(form, names)))
            print(f"{form}:", flush=True)
            subprocess.run(["node", HERE / "translate.mjs", home, path], check=True)
        if python:  # Microsoft's FXC has no subgroups, so it takes the standard's form
            command = [*python, HERE / "direct3d.py", path]
            done = subprocess.run(command, input="", capture_output=True, text=True)  # for Wine
            print(done.stdout, done.stderr * bool(done.returncode))
            raise SystemExit(done.returncode)


main()
