"""Writes Llama-like language models with seeded weights, in the layouts that exporters use."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
BLOCK = 32


class Sizes(NamedTuple):
    layers: int
    width: int
    heads: int
    shared_heads: int
    inner: int
    vocabulary: int
    context: int

    @property
    def head(self) -> int:
        return self.width // self.heads


BILLION = Sizes(22, 2048, 32, 4, 5632, 32000, 4096)
"""The sizes of TinyLlama, with 1.1 billion parameters."""


class _Writer:
    """`style` is how attention is spelled:

    - `grouped`: GroupQueryAttention, as the builder of onnxruntime-genai writes it;
    - `concat`: plain operators and a growing cache, as Optimum writes it;
    - `multi_head`, `standard`: MultiHeadAttention, or ONNX's Attention, with a past and a present.
    """

    def __init__(self, sizes: Sizes, style: str, int4: bool, dtype: type) -> None:
        self.sizes, self.style, self.int4, self.dtype = sizes, style, int4, dtype
        self.graph, self.random = helper.make_graph([], "decoder", [], []), np.random.default_rng(0)

    def constant(self, value, name: str = "") -> str:
        array = np.asarray(value)
        name = name or f"constant.{len(self.graph.initializer)}"
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def node(self, operator: str, *inputs, outputs=(), **attributes) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [x or f"{operator}.{len(self.graph.node)}" for x in outputs or [""]]
        self.graph.node.append(helper.make_node(operator, names, outputs, outputs[0], **attributes))
        return outputs[0]

    def port(self, ports, name: str, dtype: type, *shape) -> str:
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        ports.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def codes(self, name: str, depth: int, width: int, size: float) -> tuple[str, str]:
        """Weights of 4 bits with a mean of 0, and their scales, which fit float16."""
        shape = width, depth // BLOCK
        low, high = self.random.integers(1, 16, (2, *shape, BLOCK // 2), np.uint8)
        scales = self.random.uniform(0.1 * size, 0.35 * size, shape).astype(np.float16)
        packed = self.constant(low | high << 4, f"{name}.MatMul.weight_Q4")
        return packed, self.constant(scales, f"{name}.MatMul.weight_scales")

    def linear(self, name: str, x: str, depth: int, width: int, output: str = "") -> str:
        if not self.int4:
            weights = self.random.standard_normal((depth, width)) * depth**-0.5
            return self.node("MatMul", x, weights, outputs=[output])
        form = {"K": depth, "N": width, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        codes = self.codes(name, depth, width, depth**-0.5)
        return self.node("MatMulNBits", x, *codes, outputs=[output], domain=MICROSOFT, **form)

    def norm(self, name: str, x: str, branch: str = "") -> tuple[str, str]:
        """The normalized sum of both, and that sum."""
        gain = self.constant(self.random.uniform(0.8, 1.2, self.sizes.width), f"{name}.weight")
        if not branch:
            return self.node("SimplifiedLayerNormalization", x, gain, epsilon=1e-5), x
        node = helper.make_node(
            "SkipSimplifiedLayerNormalization",
            [x, branch, gain],
            [name, "", "", f"{name}.sum"],
            name,
            domain=MICROSOFT,
            epsilon=1e-5,
        )
        self.graph.node.append(node)
        return name, f"{name}.sum"

    def embedding(self, ids: str) -> str:
        width, count = self.sizes.width, self.sizes.vocabulary
        if not self.int4:
            return self.node("Gather", self.random.standard_normal((count, width)), ids)
        codes, scales = self.codes("model.embed_tokens", width, count, 1)
        table, form = self.node("Reshape", codes, [count, width // 2]), {"block_size": BLOCK}
        return self.node("GatherBlockQuantized", table, ids, scales, domain=MICROSOFT, **form)

    def attention(self, qkv: str, pasts: list[str], presents: list[str]) -> str:
        node, (_, _, heads, shared, *_), size = self.node, self.sizes, self.sizes.head
        if self.style == "grouped":
            given = qkv, "", "", *pasts, "last", "total", "cos_cache", "sin_cache"
            form = {"num_heads": heads, "kv_num_heads": shared, "do_rotary": 1, "domain": MICROSOFT}
            return node("GroupQueryAttention", *given, outputs=["", *presents], **form)
        ends = np.cumsum([0, heads, shared, shared]) * size
        q, k, v = (node("Slice", qkv, ends[i : i + 1], ends[i + 1 : i + 2], [2]) for i in range(3))
        tables = "position_ids", "cos_cache", "sin_cache"
        q, k = (node("RotaryEmbedding", x, *tables, domain=MICROSOFT) for x in (q, k))
        if self.style == "multi_head":
            form = {"num_heads": heads, "unidirectional": 1, "domain": MICROSOFT}
            given = q, k, v, "", "", "", *pasts
            return node("MultiHeadAttention", *given, outputs=["", *presents], **form)
        if self.style == "standard":
            form = {"q_num_heads": heads, "kv_num_heads": shared}
            return node("Attention", q, k, v, "causal", *pasts, outputs=["", *presents], **form)
        q, *new = (
            node("Transpose", node("Reshape", x, [0, 0, -1, size]), perm=[0, 2, 1, 3])
            for x in (q, k, v)
        )

        def repeated(past: str, x: str, present: str) -> str:
            whole = node("Unsqueeze", node("Concat", past, x, axis=-2, outputs=[present]), [2])
            wide = node("Expand", whole, [1, 1, heads // shared, 1, 1])
            return node("Reshape", wide, [0, heads, -1, size])

        k, v = map(repeated, pasts, new, presents)
        k = node("Mul", node("Transpose", k, perm=[0, 1, 3, 2]), size**-0.5)
        scores = node("Where", "causal", node("MatMul", q, k), -np.inf)
        y = node("Transpose", node("MatMul", node("Softmax", scores), v), perm=[0, 2, 1, 3])
        return node("Reshape", y, [0, 0, -1])

    def positions(self, mask: str) -> None:
        node, sizes = self.node, self.sizes
        angles = np.outer(range(sizes.context), 1e4 ** -(np.arange(0, sizes.head, 2) / sizes.head))
        self.constant(np.cos(angles), "cos_cache"), self.constant(np.sin(angles), "sin_cache")
        total = node("Gather", node("Shape", mask), 1)
        if self.style == "grouped":
            last = node("Sub", node("ReduceSum", mask, [1], keepdims=0), 1)
            node("Cast", last, to=TensorProto.INT32, outputs=["last"])
            node("Cast", total, to=TensorProto.INT32, outputs=["total"])
            return
        self.port(self.graph.input, "position_ids", np.int64, "batch_size", "sequence_length")
        had = node("Gather", node("Shape", "past_key_values.0.key"), 2)
        queries = node("Unsqueeze", node("Range", had, total, 1), [1])
        node("LessOrEqual", node("Range", 0, total, 1), queries, outputs=["causal"])

    def model(self) -> onnx.ModelProto:
        sizes, node, inputs, outputs = self.sizes, self.node, self.graph.input, self.graph.output
        width, head, tokens = sizes.width, sizes.head, ("batch_size", "sequence_length")
        x, branch = self.embedding(self.port(inputs, "input_ids", np.int64, *tokens)), ""
        self.positions(self.port(inputs, "attention_mask", np.int64, "batch_size", "total"))
        self.port(outputs, "logits", self.dtype, *tokens, sizes.vocabulary)
        for i in range(sizes.layers):
            pasts, presents = (
                [
                    self.port(ports, name, self.dtype, "batch_size", sizes.shared_heads, n, head)
                    for name in (f"{stem}.{i}.key", f"{stem}.{i}.value")
                ]
                for ports, stem, n in (
                    (inputs, "past_key_values", "past"),
                    (outputs, "present", "n"),
                )
            )
            layer, packed = f"model.layers.{i}", (sizes.heads + 2 * sizes.shared_heads) * head
            y, x = self.norm(f"{layer}.input_layernorm", x, branch)
            y = self.attention(
                self.linear(f"{layer}.attn.qkv_proj", y, width, packed), pasts, presents
            )
            y = self.linear(f"{layer}.attn.o_proj", y, width, width)
            y, x = self.norm(f"{layer}.post_attention_layernorm", x, y)
            gate, up = (
                self.linear(f"{layer}.mlp.{name}_proj", y, width, sizes.inner)
                for name in ("gate", "up")
            )
            y = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
            branch = self.linear(f"{layer}.mlp.down_proj", y, sizes.inner, width)
        y, _ = self.norm(f"model.layers.{sizes.layers}.final_norm_layernorm", x, branch)
        self.linear("lm_head", y, width, sizes.vocabulary, "logits")
        opsets = [("", 23 if self.style == "standard" else 21), (MICROSOFT, 1)]
        imports = [helper.make_opsetid(*x) for x in opsets]
        return helper.make_model(self.graph, opset_imports=imports, ir_version=10)


def write(
    folder: Path, sizes: Sizes, style: str = "grouped", int4: bool = False, dtype: type = np.float32
) -> Path:
    """Writes the model and its configuration, whose stop token is 2."""
    folder.mkdir(parents=True, exist_ok=True)
    model = _Writer(sizes, style, int4, dtype).model()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    common = {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
        "vocab_size": sizes.vocabulary,
    }
    if style != "grouped":
        config = common | {"max_position_embeddings": sizes.context}
        (folder / "config.json").write_text(json.dumps(config))
        return folder
    decoder = {
        "filename": "model.onnx",
        "head_size": sizes.head,
        "hidden_size": sizes.width,
        "num_attention_heads": sizes.heads,
        "num_hidden_layers": sizes.layers,
        "num_key_value_heads": sizes.shared_heads,
    }
    config = {
        "model": common | {"type": "llama", "context_length": sizes.context, "decoder": decoder},
        "search": {"max_length": sizes.context, "past_present_share_buffer": True},
    }
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder
