"""Published programs give the same answers under `onnxjit exec`, with no fallback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


def answer(*command):
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output([sys.executable, *command], env=quiet, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    "name",
    [
        *("magika", "rapidocr", "piper", "voice_detection", "fastembed"),
        *("optimum_causal", "optimum_t5", "optimum_whisper", "sentence_transformers"),
    ],
)
def test_client(name, tmp_path):
    agrees(name, tmp_path)


@pytest.mark.parametrize("name", ["fastembed", "sentence_transformers"])
def test_a_client_that_pools_under_its_mask_may_skip_padding(name, tmp_path):
    agrees(name, tmp_path, "--skip-padding")


def agrees(name, tmp_path, *options):
    program = Path(__file__).with_name("programs.py"), name, tmp_path
    theirs, ours = answer(*program), answer("-m", "onnxjit", "exec", "--strict", *options, *program)
    assert theirs["native"] and not ours["native"]
    assert ours["exact"] == theirs["exact"] and len(ours["exact"]) >= 2
    error = np.subtract(ours["numbers"], theirs["numbers"])
    assert np.linalg.norm(error) < 1e-3 * np.linalg.norm(theirs["numbers"])
