"""The workloads: a model, and inputs of one shape."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Workload:
    model: str
    shape: tuple[int, ...]

    def feed(self, seed: int) -> dict[str, np.ndarray]:
        random = np.random.default_rng(seed)
        if len(self.shape) == 4:
            return {"pixel_values": random.standard_normal(self.shape, np.float32)}
        mask = np.ones(self.shape, np.int64)
        mask[1::2, self.shape[1] * 3 // 4 :] = 0
        feed = {"input_ids": random.integers(1000, 30000, self.shape), "attention_mask": mask}
        if self.model == "minilm":
            feed["token_type_ids"] = np.zeros(self.shape, np.int64)
        return feed


WORKLOADS = {
    "resnet50": Workload("resnet50", (1, 3, 224, 224)),
    "mobilenetv2": Workload("mobilenetv2", (1, 3, 224, 224)),
    "vit": Workload("vit", (1, 3, 224, 224)),
    "distilbert": Workload("distilbert", (1, 128)),
    "minilm_query": Workload("minilm", (1, 16)),
    "minilm_batch": Workload("minilm", (16, 128)),
}

_IMAGES = [(1, 3, 224, 224), (1, 3, 160, 192), (1, 3, 256, 320), (2, 3, 97, 131), (4, 3, 224, 224)]

NEW_SHAPES = {
    "minilm": [(1, 16), (1, 5), (1, 23), (2, 9), (1, 77), (4, 50), (16, 128)],
    "mobilenetv2": [*_IMAGES, (1, 3, 64, 64), (1, 3, 640, 640)],
    "resnet50": _IMAGES,
    "vit": [(1, 3, 224, 224), (2, 3, 224, 224), (3, 3, 224, 224)],
}
"""After the first, each shape is new to the process that runs it."""
