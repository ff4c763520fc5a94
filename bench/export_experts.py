"""Writes a seeded mixture of experts in int4, through the builder of onnxruntime-genai.

python export_experts.py NAME FOLDER
"""

import subprocess
import sys
import tempfile

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "vocab_size": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
"""The vocabulary is small, so that the experts are most of the work, as they are at full depth."""

CONFIGURATIONS = {
    "gpt-oss": lambda: transformers.GptOssConfig(
        **COMMON, head_dim=64, intermediate_size=1024, num_local_experts=16, num_experts_per_tok=4
    ),
    "lfm2-moe": lambda: transformers.Lfm2MoeConfig(
        **COMMON,
        layer_types=["conv", "full_attention"],
        num_dense_layers=0,
        moe_intermediate_size=1024,
        num_experts=16,
        num_experts_per_tok=4,
    ),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeConfig(
        text_config={
            **COMMON,
            "layer_types": ["linear_attention", "full_attention"],
            "head_dim": 256,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "linear_num_key_heads": 4,
            "linear_num_value_heads": 8,
            "moe_intermediate_size": 256,
            "shared_expert_intermediate_size": 256,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "mtp_num_hidden_layers": 0,
            "rope_parameters": {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        },
        vision_config={"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 1024},
    ),
}


def add_mxfp4_experts(path: str) -> None:
    """The builder reads gpt-oss's experts only in the format that they are published in."""
    tensors = load_file(path)
    for name in [x for x in tensors if x.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, depth, width = tensors[name].shape
        shape = experts, width, depth // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 121, shape, dtype=torch.uint8)
    save_file(tensors, path, {"format": "pt"})


def export(name: str, folder: str) -> None:
    torch.manual_seed(0)
    config, kind = CONFIGURATIONS[name](), transformers.AutoModelForCausalLM
    if hasattr(config, "vision_config"):  # the builder takes Qwen3.5 only with its image encoder
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(config)
    words = models.WordLevel({str(n): n for n in range(COMMON["vocab_size"])}, "0")
    with tempfile.TemporaryDirectory() as source:
        model.to(torch.bfloat16).save_pretrained(source)
        if name == "gpt-oss":
            add_mxfp4_experts(f"{source}/model.safetensors")
        special = {"pad_token": "0", "unk_token": "0", "bos_token": "1", "eos_token": "2"}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(words), **special
        )
        tokenizer.save_pretrained(source)
        form = ["-i", source, "-o", folder, "-p", "int4", "-e", "cpu", "-c", f"{source}/work"]
        options = ["--extra_options", "hf_token=false", "exclude_embeds=false"]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *form, *options], check=True, stdout=sys.stderr)


if __name__ == "__main__":
    export(*sys.argv[1:])
