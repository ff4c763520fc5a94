"""Export small text encoders with seeded weights, in each way that their masks get spelled.

Runs in the environment of `export.py`. A name is `encoder_FAMILY-EXPORTER-ATTENTION-HEAD`.
"""

import sys
from pathlib import Path

import torch
import transformers
from torch.export import Dim

SIZES = {
    "vocab_size": 200,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "initializer_range": 0.1,
}
RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
BUCKETS = {"position_buckets": 32, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SIZES),
    "distilbert": lambda: transformers.DistilBertConfig(hidden_dim=96, **SIZES),
    "roberta": lambda: transformers.RobertaConfig(**SIZES),
    "mpnet": lambda: transformers.MPNetConfig(**SIZES),
    "deberta": lambda: transformers.DebertaConfig(pooler_hidden_size=64, **RELATIVE, **SIZES),
    "deberta2": lambda: transformers.DebertaV2Config(
        pooler_hidden_size=64, position_biased_input=False, **RELATIVE, **BUCKETS, **SIZES
    ),
    "t5": lambda: transformers.T5Config(
        vocab_size=200, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4
    ),
}


class Encoder(torch.nn.Module):
    """An encoder that is bare, or has a classifier or one of the usual ways of pooling."""

    def __init__(self, family: str, attention: str, head: str) -> None:
        super().__init__()
        kind = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
        kind = transformers.AutoModelForSequenceClassification if head == "classes" else kind
        self.model = kind.from_config(CONFIGS[family](), attn_implementation=attention)
        self.head = head

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        y = self.model(input_ids=ids, attention_mask=mask)[0]
        weights = mask.unsqueeze(-1).expand(y.size()).to(y.dtype) if y.dim() == 3 else mask
        if self.head == "mean":
            mean = (y * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
            return torch.nn.functional.normalize(mean, dim=1)
        if self.head == "max":
            return y.masked_fill(weights == 0, -1e9).max(1)[0]
        return y[:, 0] if self.head == "first" else y


def export(name: str, path: Path) -> None:
    family, exporter, attention, head = name.removeprefix("encoder_").split("-")
    torch.manual_seed(0)
    ids, mask = torch.randint(2, 200, (2, 12)), torch.ones(2, 12, dtype=torch.int64)
    mask[1, 7:] = 0
    names = ["input_ids", "attention_mask"]
    if exporter == "dynamo":
        sizes = {"dynamic_shapes": [{0: Dim("batch"), 1: Dim("sequence", max=500)}] * 2}
    else:
        sizes = {"dynamic_axes": {x: {0: "batch", 1: "sequence"} for x in names}}
    torch.onnx.export(
        Encoder(family, attention, head).eval(),
        (ids, mask),
        partial := path.with_suffix(".part"),
        input_names=names,
        output_names=["y"],
        dynamo=exporter == "dynamo",
        external_data=False,
        opset_version=None if exporter == "dynamo" else 14,
        verbose=False,
        **sizes,
    )
    partial.replace(path)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
