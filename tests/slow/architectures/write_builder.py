"""Writes models with onnxruntime-genai's builder, and stores what genai and transformers compute.

The arguments are a folder, and the names of models from `exports.BUILDER`.
"""

import functools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
import onnxruntime_genai.models
import torch
import transformers as hf
from safetensors.torch import save_file

from architectures import seeding
from architectures.seeding import SIZES
from architectures.texts import SHORT_CONTEXT, TEXT, save_peer

sys.path.insert(0, str(Path(onnxruntime_genai.models.__file__).parent))
import builder  # it imports its own modules by their bare names

HEADS = SIZES | {"head_dim": 16}
WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = HEADS | WINDOWS | {"query_pre_attn_scalar": 16}
GEMMA4 = HEADS | WINDOWS | {"global_head_dim": 32, "num_global_key_value_heads": 1}
GEMMA4 |= {"attention_k_eq_v": True, "final_logit_softcapping": 30.0}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [1.0 + 2 * i for i in range(8)],
}
LFM2 = SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
WIDER = SIZES | {"vocab_size": 272}
"""The builder takes any layer that is as wide as the vocabulary for the head."""
QWEN35 = WIDER | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}
GRANITE = {"embedding_multiplier": 2.0, "logits_scaling": 3.0, "residual_multiplier": 0.5}


def streams(*sections, **more):
    """Rotary embeddings with positions in time, height and width."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def qwen35(kind, **more):
    text = QWEN35 | streams(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25) | more
    return kind(text_config=text, vision_config=QWEN_VISION | {"out_hidden_size": 64})


CONFIGS = {
    "ernie": lambda: hf.Ernie4_5Config(**HEADS),
    "gemma": lambda: hf.GemmaConfig(**HEADS),
    "gemma2": lambda: hf.Gemma2Config(**GEMMA),
    "gemma3": lambda: hf.Gemma3TextConfig(**GEMMA),
    "gemma3_vl": lambda: hf.Gemma3Config(
        text_config=GEMMA, vision_config=VISION | {"image_size": 32, "patch_size": 2}
    ),
    "gemma4": lambda: hf.Gemma4UnifiedConfig(text_config=GEMMA4),
    "gemma4_moe": lambda: hf.Gemma4Config(
        text_config=GEMMA4
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
        | {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0}
    ),
    "gpt_oss": lambda: hf.GptOssConfig(
        **HEADS, **WINDOWS, num_local_experts=8, num_experts_per_tok=2
    ),
    "granite": lambda: hf.GraniteConfig(**SIZES, **GRANITE, attention_multiplier=0.2),
    "granite_hybrid": lambda: hf.GraniteMoeHybridConfig(
        **SIZES,
        **GRANITE,
        attention_multiplier=0.2,
        num_local_experts=0,
        shared_intermediate_size=96,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
    ),
    "hunyuan": lambda: hf.HunYuanDenseV1Config(**HEADS),
    "lfm2": lambda: hf.Lfm2Config(**LFM2, block_auto_adjust_ff_dim=False),
    "lfm2_moe": lambda: hf.Lfm2MoeConfig(**LFM2, **EXPERTS, num_dense_layers=1),
    "lfm2_vl": lambda: hf.Lfm2VlConfig(
        text_config=LFM2 | {"block_auto_adjust_ff_dim": False},
        vision_config=VISION,
        projector_hidden_size=32,
    ),
    "llama": lambda: hf.LlamaConfig(**SIZES),
    "llama_tied": lambda: hf.LlamaConfig(
        **SIZES | {"num_key_value_heads": 4}, tie_word_embeddings=True
    ),
    "mistral": lambda: hf.MistralConfig(**SIZES, sliding_window=None),  # the builder ignores it
    "mistral3": lambda: hf.Mistral3Config(
        text_config=HEADS | {"sliding_window": None}, vision_config=VISION | {"head_dim": 16}
    ),
    "nemotron": lambda: hf.NemotronConfig(**SIZES | {"hidden_size": 128}),
    "olmo": lambda: hf.OlmoConfig(**SIZES),
    "phi": lambda: hf.PhiConfig(**SIZES | {"hidden_size": 128}),
    "phi3": lambda: hf.Phi3Config(**WIDER, original_max_position_embeddings=800),
    "phi3_long": lambda: hf.Phi3Config(
        **WIDER, original_max_position_embeddings=SHORT_CONTEXT, rope_scaling=LONG_ROPE
    ),
    "qwen2": lambda: hf.Qwen2Config(**SIZES),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
        text_config=SIZES | streams(4, 2, 2), vision_config=QWEN_VISION | {"out_hidden_size": 64}
    ),
    "qwen3": lambda: hf.Qwen3Config(**HEADS),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config=HEADS | streams(4, 2, 2, mrope_interleaved=True),
        vision_config=QWEN_VISION | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
    "qwen3_5": lambda: qwen35(hf.Qwen3_5Config),
    "qwen3_5_moe": lambda: qwen35(
        hf.Qwen3_5MoeConfig, **EXPERTS, shared_expert_intermediate_size=64
    ),
    "smollm3": lambda: hf.SmolLM3Config(**SIZES),  # the builder fails on a layer without RoPE
}

OPTIONS = {
    "asymmetric": ["is_symmetric=false", "algo_config=k_quant_mixed"],
    "embeds": ["exclude_embeds=true"],
    "fused": ["fuse_mlp_gate_up=true"],
    "gdn": ["linear_attn_op=gated_delta_net"],
    "graph": ["enable_webgpu_graph=true"],
    "hidden": ["include_hidden_states=true"],
    "kv4": ["kv_cache_quant_scheme=int4_per_channel"],
    "kv8": ["kv_cache_quant_scheme=int8_per_tensor"],
    "kvfp8": ["kv_cache_quant_scheme=fp8_per_tensor"],
    "pruned": ["prune_lm_head=true"],
    "qdq": ["use_qdq=true"],
    "shared": ["shared_embeddings=true"],
    "unfused": ["fuse_qkv=false"],
    "window": ["state_window=3"],
}
PROVIDERS = {"cuda": "cuda", "dml": "dml", "webgpu": "webgpu", "rtx": "NvTensorRtRtx"}


def mxfp4_experts(model):
    """The builder reads gpt-oss's experts in the format of its release. The model gets the same."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, depth, width = weights.shape
            codes = torch.randint(16, (experts, width, depth // 32, 32), dtype=torch.uint8)
            weights.copy_(torch.cat([sizes, -sizes])[codes.long()].flatten(2).mT / 16)
            tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            tensors[f"{name}_scales"] = torch.full(codes.shape[:3], 127 - 4, dtype=torch.uint8)
    return tensors


def older_gemma(config):
    """The builder reads Gemma 3 and 4 as earlier releases of transformers described them."""
    text = config.get_text_config().to_dict()
    ropes = text["rope_parameters"]
    if text.pop("per_layer_config", None):
        text |= GEMMA4
    else:
        text["rope_parameters"] = ropes["full_attention"]
        text["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"]
    older = hf.PreTrainedConfig()
    vars(older).update(text, architectures=config.architectures, _name_or_path=config.name_or_path)
    return older


def add_embedding(model, folder):
    """A pipeline for images has the table in a model of its own, which the builder leaves to us."""

    class Embedding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = model.get_input_embeddings()

        def forward(self, input_ids, image_features):
            rows = self.table(input_ids)
            return rows.masked_scatter(
                (input_ids == 255)[..., None].expand_as(rows), image_features
            )

    axes = {"input_ids": {0: "batch", 1: "tokens"}, "image_features": {0: "patches"}}
    example = torch.tensor([[3, 255]]), torch.zeros(1, SIZES["hidden_size"])
    names = {"input_names": list(axes), "output_names": ["inputs_embeds"], "dynamic_axes": axes}
    torch.onnx.export(Embedding(), example, folder / "embedding.onnx", **names, dynamo=False)
    config = json.loads((path := folder / "genai_config.json").read_text())
    config["model"]["embedding"] = {
        "filename": "embedding.onnx",
        "inputs": {name: name for name in axes},
        "outputs": {"inputs_embeds": "inputs_embeds"},
    }
    path.write_text(json.dumps(config))


@functools.lru_cache(1)
def checkpoint(architecture, folder):
    config = CONFIGS[architecture]()
    reads_images = hasattr(config, "vision_config")
    kind = hf.AutoModelForImageTextToText if reads_images else hf.AutoModelForCausalLM
    model = seeding.seeded(config, kind)
    shutil.rmtree(folder, ignore_errors=True)
    packed = mxfp4_experts(model) if architecture == "gpt_oss" else {}
    seeding.save(model, folder)
    if packed:
        save_file(model.state_dict() | packed, folder / "model.safetensors")
    seeding.save_logits(model, folder)
    return model


def cache_scales(path, per_channel):
    scale = np.linspace(0.04, 0.06, 32).tolist() if per_channel else 0.05
    path.write_text(
        json.dumps({"qmax": 128, "scales": {"k_scales": [scale] * 2, "v_scales": [scale] * 2}})
    )
    return f"kv_cache_scale_file={path}"


def write(name, folder):
    _, architecture, precision, *words = name.split("-")
    source = folder.with_name("builder.checkpoint")
    model = checkpoint(architecture, source)
    provider = next((PROVIDERS[word] for word in words if word in PROVIDERS), "cpu")
    options = ["hf_token=false", *(x for word in words for x in OPTIONS.get(word, ()))]
    if any(word.startswith("kv") for word in words):
        options.append(cache_scales(source / "scales.json", "kv4" in words))
    given = None, str(source), str(folder), precision, provider, str(source / "work")
    parsed = builder.parse_extra_options(*given, options)
    if architecture.startswith(("gemma3", "gemma4")):
        parsed["hf_details"]["hf_config"] = older_gemma(parsed["hf_details"]["hf_config"])
    builder.create_model(*given, **parsed)
    if "embeds" in words:
        add_embedding(model, folder)
    shutil.copy(source / "transformers.npz", folder)
    if "embeds" not in words:
        save_genai(folder)


def save_genai(folder):
    """Where genai cannot run what its builder wrote, its reason is kept in place of logits."""

    def logits_after(tokens):
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(TEXT) + 1)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(tokens, np.int32))
        return np.array(generator.get_logits(), np.float32).reshape(-1)

    try:
        config = genai.Config(str(folder))
        config.clear_providers()
        one_thread = {"session_options": {"intra_op_num_threads": 1}}
        config.overlay(json.dumps({"model": {"decoder": one_thread}}))
        model = genai.Model(config)
        save_peer(folder, "genai", logits_after)
    except RuntimeError as error:
        (folder / "genai.txt").write_text(str(error))


if __name__ == "__main__":
    seeding.write_all(write, Path(sys.argv[1]), sys.argv[2:])
