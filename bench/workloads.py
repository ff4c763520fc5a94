"""The workloads: a model, and inputs of one shape."""

import pickle
from dataclasses import dataclass

import numpy as np

from bench.published import MODELS

PADDED_TO = 256
"""Some clients pad every text to this length. At it, a workload's texts are short."""


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]

    def source(self) -> "Workload":
        """The float32 model that this one was converted from, or else itself."""
        return Workload(self.model.partition("-")[0].removesuffix("_int8"), self.shape)

    def feed(self, seed: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng(seed)
        if self.model in CONVERTED:
            return self.source().feed(seed)
        if self.model in MODELS:
            return MODELS[self.model].feed(random, self.shape)
        if self.model in TRAINED:
            from bench.models import CACHE

            columns = pickle.loads((CACHE / f"{self.model}.pickle").read_bytes())
            return {n: x[seed * self.shape[0] :][: self.shape[0]] for n, x in columns.items()}
        if self.model.startswith("keras"):
            tokens = random.integers(1, 5000, self.shape, np.int32)
            tokens[::2, self.shape[1] * 3 // 4 :] = 0
            return {"x": tokens}
        if self.model in ("distilgpt2", "t5_encoder", "roberta", "flan_encoder"):
            return {"x": random.integers(1000, 30000, self.shape)}
        if self.model in (*OTHERS, *LOOPS, "one_node"):
            return {"x": random.standard_normal(self.shape, np.float32)}
        if self.model == "piper":
            phonemes, scales = random.integers(3, 60, self.shape), np.float32([0, 1, 0])  # no noise
            return {"input": phonemes, "input_lengths": np.array(self.shape[1:]), "scales": scales}
        if self.model == "kokoro_int8":
            style, speed = 0.1 * random.standard_normal((1, 256), np.float32), np.float32([1])
            return {
                "input_ids": random.integers(1, 170, self.shape),
                "style": style,
                "speed": speed,
            }
        if self.model == "silero":
            sound = 0.1 * random.standard_normal(self.shape, np.float32)
            return {"input": sound, **{state: np.zeros((1, 1, 128), np.float32) for state in "hc"}}
        if self.model == "magika":
            return {"bytes": random.integers(32, 127, self.shape, np.int32)}
        if len(self.shape) == 4:
            name = "x" if self.model.startswith("ocr") else "pixel_values"
            return {name: random.standard_normal(self.shape, np.float32)}
        mask = np.ones(self.shape, np.int64)
        mask[1::2, self.shape[1] * 3 // 4 :] = 0
        if self.shape[1] == PADDED_TO:
            lengths = random.permutation(np.linspace(16, 80, self.shape[0]).round())
            mask = np.int64(np.arange(PADDED_TO) < lengths[:, None])
        feed = {"input_ids": random.integers(1000, 30000, self.shape), "attention_mask": mask}
        if self.model.startswith("minilm"):
            feed["token_type_ids"] = np.zeros(self.shape, np.int64)
        return feed


CORE = {
    "resnet50": Workload("resnet50", (1, 3, 224, 224)),
    "mobilenetv2": Workload("mobilenetv2", (1, 3, 224, 224)),
    "vit": Workload("vit", (1, 3, 224, 224)),
    "distilbert": Workload("distilbert", (1, 128)),
    "minilm_query": Workload("minilm", (1, 16)),
    "minilm_batch": Workload("minilm", (16, 128)),
}

WORKLOADS = CORE | {
    "minilm_int8": Workload("minilm_int8", (1, 128)),
    "ocr_det": Workload("ocr_det", (1, 3, 640, 640)),
    "ocr_rec": Workload("ocr_rec", (6, 3, 48, 320)),
    "piper": Workload("piper", (1, 63)),
    "silero": Workload("silero", (195, 576)),
    "magika": Workload("magika", (1, 2048)),
}

OTHERS = {
    name: Workload(name, shape)
    for name, shape in {
        "resnet18": (1, 3, 224, 224),
        "efficientnet": (1, 3, 224, 224),
        "convnext": (1, 3, 224, 224),
        "segformer": (1, 3, 224, 224),
        "unet": (1, 3, 256, 256),
        "detector": (1, 3, 640, 640),
        "dinov2": (1, 3, 224, 224),
        "distilgpt2": (1, 128),
        "t5_encoder": (1, 128),
        "whisper_encoder": (1, 80, 3000),
        "wav2vec2": (1, 32000),
        **dict.fromkeys(("resnext", "shufflenet", "densenet", "regnet", "swin"), (1, 3, 224, 224)),
        "mobilevit": (1, 3, 256, 256),
        **dict.fromkeys(("mobilenetv1", "poolformer", "pvt", "focalnet"), (1, 3, 224, 224)),
        **dict.fromkeys(("bit", "clip"), (1, 3, 224, 224)),
        **dict.fromkeys(("roberta", "flan_encoder"), (1, 128)),
    }.items()
}
"""Other families, which show whether the suite's gains carry over."""

BATCHED = {
    f"{name}_batch8": Workload(WORKLOADS[name].model, (8, *WORKLOADS[name].shape[1:]))
    for name in ("resnet50", "mobilenetv2", "distilbert", "minilm_query", "minilm_int8", "magika")
}

_CONVERSIONS = {
    "int8": ("resnet50", "mobilenetv2", "resnet18", "detector"),
    "float16": ("resnet50", "mobilenetv2", "distilbert"),
}
CONVERTED = {
    f"{name}-{form}": Workload(f"{name}-{form}", (WORKLOADS | OTHERS)[name].shape)
    for form, names in _CONVERSIONS.items()
    for name in names
}
"""Models that ONNX Runtime's tools have quantized statically, or converted to float16."""

PUBLISHED = {name: Workload(name, model.shape) for name, model in MODELS.items()}

ONLY_STARTED = {"kokoro_int8": Workload("kokoro_int8", (1, 50))}
"""Models whose cold start is measured beside the suite's, and counts in none of its means."""

EVERY = WORKLOADS | ONLY_STARTED | OTHERS | BATCHED | CONVERTED | PUBLISHED

SCRIPTS = [f"script_{x}" for x in ("rnn", "greedy", "newton", "branches", "in_place", "nested")]

LOOPS = {
    **{name: Workload(name, (500, 16)) for name in ("loop_matmul", "loop_slice")},
    **{name: Workload(name, (100, 16)) for name in SCRIPTS},
    "keras_lstm": Workload("keras_lstm", (1, 100)),
    "keras_lstm_batch": Workload("keras_lstm", (32, 100)),
    "keras_gru": Workload("keras_gru", (1, 100)),
}

_NUMERIC = "forest forest_regressor xgboost xgboost_classes lightgbm lightgbm_regressor catboost"
TRAINED = {
    **{name: (name, 100) for name in _NUMERIC.split()},
    **{name: (name, 100) for name in ("logistic", "logistic_no_map", "logistic_names", "ridge")},
    **{name: (name, 100) for name in ("table_logistic", "table_forest", "tfidf", "bigrams")},
    "forest_1000": ("forest", 1000),
    "xgboost_1000": ("xgboost", 1000),
    "lightgbm_1000": ("lightgbm", 1000),
}
"""The classical models, each with its recipe in `pipelines.py` and its count of trees."""

_IMAGES = [(1, 3, 224, 224), (1, 3, 160, 192), (1, 3, 256, 320), (2, 3, 97, 131), (4, 3, 224, 224)]

NEW_SHAPES = {
    "minilm": [(1, 16), (1, 5), (1, 23), (2, 9), (1, 77), (4, 50), (16, 128)],
    "mobilenetv2": [*_IMAGES, (1, 3, 64, 64), (1, 3, 640, 640)],
    "ocr_det": [(1, 3, 640, 640), (1, 3, 320, 480), (1, 3, 736, 960)],
    "ocr_rec": [(6, 3, 48, 320), (1, 3, 48, 123), (3, 3, 48, 700)],
    "piper": [(1, 63), (1, 17), (1, 140)],
    "resnet50": _IMAGES,
    "vit": [(1, 3, 224, 224), (2, 3, 224, 224), (3, 3, 224, 224)],
}
"""After the first, each shape is new to the process that runs it."""

PROMPT = [
    1,
    4093,
    198,
    31530,
    549,
    253,
    1977,
    563,
    253,
    33059,
    40061,
    30,
    2,
    198,
    1,
    520,
    9531,
    198,
]
"""In the chat format of SmolLM2: Tell me a story about a lighthouse keeper."""
