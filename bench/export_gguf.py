"""Writes the int4 model in a folder as Q4_0 for llama.cpp, with the same codes and scales.

python export_gguf.py FOLDER
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import onnx
from onnx import numpy_helper


def convert(folder: Path) -> None:
    config = json.loads((folder / "genai_config.json").read_text())["model"]
    sizes, graph = config["decoder"], onnx.load(folder / "model.onnx").graph
    arrays = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    heads, shared, head = (
        sizes[x] for x in ("num_attention_heads", "num_key_value_heads", "head_size")
    )
    writer = gguf.GGUFWriter(partial := folder / "model.part", "llama")

    def blocks(name: str) -> np.ndarray:
        """A block of Q4_0 has its scale, and then in each byte the codes `i` and `i + 16`."""
        packed, scales = (arrays[f"{name}.MatMul.weight_{x}"] for x in ("Q4", "scales"))
        codes = np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1, 32)
        halves = scales.astype(np.float16).reshape(len(packed), -1, 1).view(np.uint8)
        joined = np.concatenate([halves, codes[..., :16] | codes[..., 16:] << 4], -1)
        return joined.reshape(len(packed), -1)

    def add(name: str, rows: np.ndarray) -> None:
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    def add_norm(name: str, source: str) -> None:
        writer.add_tensor(f"{name}.weight", arrays[f"{source}_layernorm.weight"])

    def interleaved(rows: np.ndarray) -> np.ndarray:
        """llama.cpp rotates neighbours, and not the two halves of a head."""
        return rows.reshape(-1, 2, head // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    for i in range(layers := sizes["num_hidden_layers"]):
        layer, block = f"model.layers.{i}", f"blk.{i}"
        q, k, v = np.split(
            blocks(f"{layer}.attn.qkv_proj"), [heads * head, (heads + shared) * head]
        )
        parts = interleaved(q), interleaved(k), v, blocks(f"{layer}.attn.o_proj")
        for name, rows in zip(("q", "k", "v", "output"), parts, strict=True):
            add(f"{block}.attn_{name}", rows)
        for name in ("gate", "up", "down"):
            add(f"{block}.ffn_{name}", blocks(f"{layer}.mlp.{name}_proj"))
        add_norm(f"{block}.attn_norm", f"{layer}.input")
        add_norm(f"{block}.ffn_norm", f"{layer}.post_attention")
    add_norm("output_norm", f"model.layers.{layers}.final_norm")
    is_tied = "model.embed_tokens.MatMul.weight_Q4" not in arrays
    add("token_embd", blocks("lm_head" if is_tied else "model.embed_tokens"))
    if not is_tied:
        add("output", blocks("lm_head"))

    writer.add_block_count(layers)
    writer.add_context_length(config["context_length"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_feed_forward_length(len(arrays["model.layers.0.mlp.up_proj.MatMul.weight_Q4"]))
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(float(np.arcsin(arrays["sin_cache"][1, 1]) ** -(head / 2)))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(folder / "model.gguf")


if __name__ == "__main__":
    convert(Path(sys.argv[1]))
