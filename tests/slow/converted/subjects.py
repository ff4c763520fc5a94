"""The real models that are converted: one of each family, from the benchmark's cache."""

import numpy as np

from bench.models import model_path
from bench.workloads import PROMPT, Workload
from converted.conversions import Feed, Subject

_SEEDS = range(4)

_SHAPES = {
    "resnet18": (1, 3, 224, 224),
    "mobilenetv2": (1, 3, 224, 224),
    "minilm": (2, 32),
    "segformer": (1, 3, 224, 224),
    "dinov2": (1, 3, 224, 224),
    "t5_encoder": (1, 128),
    "whisper_encoder": (1, 80, 3000),
    "ocr_rec": (1, 3, 48, 320),
    "silero": (64, 576),
    "magika": (4, 2048),
}

_TRANSFORMERS = {
    "minilm": ("bert", 12, 384),
    "dinov2": ("vit", 6, 384),
    "t5_encoder": ("t5", 8, 512),
    "whisper_encoder": ("bart", 6, 384),
    "smollm2": ("qwen3", 9, 576),  # the type for RMSNorm, rotary embeddings and grouped queries
}

MODELS = (*_SHAPES, "smollm2")


def _continued_prompt(seed: int) -> Feed:
    """Part of a prompt, after a KV cache of small random values."""
    random = np.random.default_rng(seed)
    cache = 0.1 * random.standard_normal((60, 1, 3, 4, 64), np.float32)
    return {"input_ids": np.array([PROMPT[seed:][:12]])} | {
        f"past.{layer}": x for layer, x in enumerate(cache)
    }


def subject(name: str) -> Subject:
    feed = _continued_prompt if name == "smollm2" else Workload(name, _SHAPES[name]).feed
    return Subject(model_path(name), list(map(feed, _SEEDS)), _TRANSFORMERS.get(name))
