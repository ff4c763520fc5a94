"""onnxjit's extras can be installed beside its clients. Nothing is installed: uv only resolves."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
OURS = f"onnxjit[cuda,demo,generate,hub,opencl,ray,serve] @ {ROOT.as_uri()}"
PINNED = [x for x in Path(__file__).with_name("requirements.txt").read_text().split() if "==" in x]
NEWEST = (
    "chromadb fastembed faster-whisper insightface kokoro-onnx magika optimum-onnx piper-tts "
    "rapidocr rembg sentence-transformers transformers ultralytics"
)


def resolved(*requirements):
    """The pins of a solution. If there is none, uv explains the conflict."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "-"]
    solution = subprocess.check_output(command, input="\n".join(requirements), text=True)
    return dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", solution))


@pytest.mark.parametrize("client", [*PINNED, "transformers==5.27.1"])
def test_a_known_release_of_a_client(client):
    assert "llvmlite" in resolved(OURS, client)


@pytest.mark.parametrize("name", NEWEST.split())
def test_the_release_that_a_client_gets_alone(name):
    """Without the pin, a resolver would quietly go back to an old release that fits."""
    assert "llvmlite" in resolved(OURS, f"{name}=={resolved(name)[name]}")
