"""Lists the models, and has the missing ones written. To write them anew, remove `ROOT`."""

import functools
import os
import subprocess
from pathlib import Path

from architectures.optimum_names import OPTIMUM, OPTIMUM_1
from bench.models import CACHE, environment

ROOT = CACHE / "architectures"

_BUILDER = {
    "lfm2": "fp32 int4 fp16 fp32-pruned fp32-embeds fp16-cuda",
    "lfm2_moe": "fp32 int4",
    "qwen3_5": "fp32 int4 fp32-embeds fp32-window fp16-cuda fp16-cuda-gdn",
    "qwen3_5_moe": "fp32 int4",
    "gpt_oss": "fp32 int4",
    "gemma": "fp32 fp16",
    "gemma2": "fp32 int4",
    "gemma3": "fp32 int4 bf16-cuda fp16-rtx",
    "phi3_long": "fp32 int4 fp16 fp16-dml fp16-cuda fp16-rtx",
    "qwen3": "fp32 int4 fp16-webgpu",
    "llama": "fp32 int4 int8 fp16 bf16 fp32-pruned fp32-hidden fp32-embeds fp32-kv8 fp32-kv4 "
    "fp32-kvfp8 int4-qdq int4-asymmetric int4-fused int4-unfused fp16-cuda int4-cuda "
    "int4-dml int4-webgpu-graph fp16-rtx",
    "llama_tied": "int4-shared fp32-shared",
    "mistral": "fp32 fp16",
    **dict.fromkeys(("ernie", "gemma3_vl", "gemma4", "gemma4_moe", "granite"), "fp32"),
    **dict.fromkeys(("granite_hybrid", "hunyuan", "lfm2_vl", "mistral3", "nemotron"), "fp32"),
    **dict.fromkeys(("olmo", "phi", "phi3", "qwen2", "qwen2_5_vl", "qwen3_vl", "smollm3"), "fp32"),
}
"""For each architecture its variants: a precision, and then a provider or words for options."""

BUILDER = [f"builder-{name}-{x}" for name, variants in _BUILDER.items() for x in variants.split()]

_EXPORTERS = {
    "builder": ("language-env", BUILDER),
    "optimum": ("optimum-env", OPTIMUM),
    "optimum1": ("optimum1-env", OPTIMUM_1),
}
"""By the first word of a model's name: the environment of `write_WORD.py`, and what it writes."""

NAMES = [name for _, names in _EXPORTERS.values() for name in names]


def folder_of(name):
    if not (ROOT / name).exists():
        _write_missing(name.split("-")[0])
    assert (ROOT / name).exists(), f"Its exporter did not write {name}."
    return ROOT / name


@functools.cache
def _write_missing(exporter):
    packages, names = _EXPORTERS[exporter]
    ROOT.mkdir(parents=True, exist_ok=True)
    missing = [name for name in names if not (ROOT / name).exists()]
    command = [environment(packages), "-m", f"architectures.write_{exporter}", ROOT, *missing]
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=os.environ | paths, check=True)
