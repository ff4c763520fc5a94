"""Writes models with Optimum, and stores what transformers computes.

The arguments are a folder, and the names of models from `optimum_names.py`.
"""

import sys
import tempfile
from pathlib import Path

import transformers as hf
from optimum.exporters import onnx as exporter
from optimum.exporters.tasks import TasksManager

from architectures import seeding
from architectures.optimum_names import OPTIMUM_ARCHITECTURES
from architectures.seeding import SIZES
from architectures.texts import SHORT_CONTEXT

TASK = "text-generation-with-past"

ALL_HEADS = {"num_key_value_heads": SIZES["num_attention_heads"]}
HEADS = {"head_dim": 16}
PARTLY_ROTATED = {"rotary_dim": 8}
WINDOWS = HEADS | {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOWS | {"query_pre_attn_scalar": 12}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DECODER = {"decoder_layers": 2, "encoder_layers": 2, "decoder_attention_heads": 4}
DECODER |= {"decoder_ffn_dim": 128, "init_std": 0.15, "decoder_start_token_id": 1}
LONG_ROPE = {"type": "longrope", "short_factor": [1 + i / 10 for i in range(8)]}
LONG_ROPE |= {"long_factor": [1.0 + 2 * i for i in range(8)]}

SETTINGS = {
    **dict.fromkeys(("bart", "bigbird_pegasus", "blenderbot", "blenderbot_small"), DECODER),
    **dict.fromkeys(("mbart", "pegasus"), DECODER),
    **dict.fromkeys(("gemma", "glm", "helium", "nemotron", "qwen3"), HEADS),
    **dict.fromkeys(("codegen", "gptj"), PARTLY_ROTATED),
    "deepseek_v3": ALL_HEADS
    | EXPERTS
    | {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 1},
    "gemma2": GEMMA | {"attn_logit_softcapping": None},
    "gemma3_text": GEMMA,
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 32},
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"attention_multiplier": 0.3},
    "marian": DECODER | {"decoder_vocab_size": SIZES["vocab_size"]},
    "mistral": {"sliding_window": 32},
    "mpt": {"max_seq_len": SIZES["max_position_embeddings"]},
    "olmo": {"clip_qkv": 2.0},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.15},
    "phi": ALL_HEADS,
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 8},
    "smollm3": {"no_rope_layer_interval": 2},
}
"""What an architecture needs besides `SIZES`."""

VARIANTS = {
    "alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "capped": {"attn_logit_softcapping": 2.0},
    "heads": {"multi_query": False},
    "long": {"original_max_position_embeddings": SHORT_CONTEXT, "rope_scaling": LONG_ROPE},
    "new": {"new_decoder_architecture": True, "num_kv_heads": 4},
}

_LEFT_OUT = {"gemma3", "internlm2"}
"""The first is written as its text model is, and transformers has no code for the second."""


def check_registry():
    """Optimum's registry should have no architecture that the matrix lacks."""
    registry = TasksManager._LIBRARY_TO_SUPPORTED_MODEL_TYPES["transformers"]
    known = {x.replace("-", "_") for x, kinds in registry.items() if TASK in kinds.get("onnx", ())}
    if missing := known - OPTIMUM_ARCHITECTURES - _LEFT_OUT:
        sys.exit(f"Optimum also writes {sorted(missing)}.")


def write(name, folder):
    _, architecture, precision, *words = name.split("-")
    settings = SIZES | SETTINGS.get(architecture, {})
    for word in words:
        settings |= VARIANTS.get(word, {})
    kind = architecture.replace("blenderbot_", "blenderbot-")
    model = seeding.seeded(hf.AutoConfig.for_model(kind, **settings))
    folder.mkdir()
    seeding.save_logits(model, folder)
    if "eager" in words:  # Optimum otherwise takes PyTorch's fused attention, which has no cap
        exporter.onnx_export_from_model(model, folder, task=TASK, do_validation=False)
    else:
        with tempfile.TemporaryDirectory() as source:
            model.save_pretrained(source)
            options = {"dtype": "fp16"} if precision == "fp16" else {}
            options |= {"legacy": True} if "merged" in words else {}
            exporter.main_export(source, folder, TASK, do_validation=False, **options)
    if precision == "int8":
        from onnxruntime.quantization import quantize_dynamic

        path = folder / ("decoder_model_merged.onnx" if "merged" in words else "model.onnx")
        options = {"op_types_to_quantize": ["MatMul"], "extra_options": {"EnableSubgraph": True}}
        quantize_dynamic(path, path, **options)


if __name__ == "__main__":
    check_registry()
    seeding.write_all(write, Path(sys.argv[1]), sys.argv[2:])
