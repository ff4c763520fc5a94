"""Single nodes of ONNX Runtime's own operators, each a form that its CPU runs."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from support import normal, one_node

U8, I8 = np.uint8, np.int8


@dataclass
class Case:
    operator: str
    inputs: tuple
    attributes: dict
    outputs: int
    constants: tuple
    tolerance: float
    domain: str

    def model(self, symbolic=True, **defaults):
        """The model, whose first input has no fixed size, and its feed."""
        how = {"outputs": self.outputs, "constants": self.constants, "symbolic": symbolic}
        model, feed = one_node(self.operator, *self.inputs, domain=self.domain, **how)
        for name, value in (defaults | self.attributes).items():
            model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value))
        if self.operator.endswith("MultiHeadAttention"):  # ONNX Runtime infers no type for qk
            for output in model.graph.output:
                output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        return model, feed


def case(operator, *inputs, outputs=1, constants=(), tolerance=1e-4, **attributes):
    domain = attributes.pop("domain", "com.microsoft")
    return Case(operator, inputs, attributes, outputs, tuple(constants), tolerance, domain)


def codes(*shape, dtype=U8, most=120):
    return np.random.default_rng(shape).integers(0, most, shape).astype(dtype)


def ints(values):
    return np.array(values, np.int32)


def heads(count, length, seed=0):
    return normal(2, count, length, 8, seed=seed)


X, GAIN, TOKEN, TOKENS = normal(2, 5, 16), normal(16), normal(2, 1, 16), normal(2, 5, 32)
SEEN = ints([[1, 1, 1, 0, 0], [1] * 5])
IMAGE = normal(1, 4, 7, 6)
WINDOW = {"pads": [1, 0, 1, 1], "strides": [2, 1], "dilations": [1, 2], "kernel_shape": [3, 2]}

FUSED = [
    case("Gelu", X),
    case("BiasGelu", X, GAIN),
    case("FastGelu", X, GAIN),
    case("QuickGelu", X, alpha=1.2),
    case("ScaledSiLU", X, alpha=0.5),
    case("ScaledSiLU", X, np.array(2, "f"), alpha=0.5),
    case("GatedAdd", X, X**2, normal(2, 5, 1)),
    case("FusedMatMul", X, normal(3, 5), transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", X, normal(16, 5, 3), transBatchA=1, transBatchB=1),
    case("TransposeMatMul", X, normal(3, 5), transA=1, transB=1, alpha=0.5),
    case("FusedGemm", X[0], normal(16, 3), normal(3), activation="LeakyRelu", activation_alpha=0.2),
    case(
        "FusedGemm",
        X[0],
        normal(3, 5),
        normal(3),
        activation="Selu",
        activation_alpha=1.1,
        activation_gamma=2.0,
        transA=1,
        transB=1,
        alpha=0.5,
        beta=2.0,
    ),
    case(
        "FusedGemm",
        X[0],
        normal(16, 3),
        normal(3),
        activation="HardSigmoid",
        activation_alpha=0.1,
        activation_beta=0.3,
    ),
    case(
        "FusedConv",
        IMAGE,
        normal(3, 4, 3, 3),
        normal(3),
        activation="Clip",
        activation_params=[0.0, 2.0],
        auto_pad="SAME_LOWER",
    ),
    case(
        "FusedConv",
        IMAGE,
        normal(6, 2, 3, 2),
        "",
        normal(1, 6, 4, 5),
        activation="HardSigmoid",
        activation_params=[0.1, 0.4],
        group=2,
        **WINDOW,
    ),
]

IDS, TABLES = codes(2, 5, dtype="i4"), [normal(120, 16), normal(9, 16), normal(2, 16)]
SCALES, ZEROS = [0.11, 0.07, 0.05, 0.02, 0.03], [*map(U8, (60, 50, 40, 7, 70))]
NORMALIZATIONS = [
    case("SimplifiedLayerNormalization", X, normal(5, 16), axis=1, epsilon=1e-3, domain=""),
    case("SimplifiedLayerNormalization", X, GAIN, outputs=2, domain=""),
    case("SkipLayerNormalization", X, X[:1] ** 2, GAIN, -GAIN, GAIN / 2, epsilon=0.1, outputs=4),
    case("SkipSimplifiedLayerNormalization", X, X[0] ** 2, GAIN, GAIN, epsilon=0.1, outputs=4),
    case(
        "SkipLayerNormalization",
        *(x.astype("e") for x in (X, X**2, GAIN)),
        outputs=4,
        tolerance=2e-3,
    ),
    case(
        "SkipSimplifiedLayerNormalization",
        *(x.astype("e") for x in (X, X**2, GAIN)),
        outputs=4,
        tolerance=2e-3,
    ),
    case("EmbedLayerNormalization", IDS, SEEN, *TABLES, GAIN, -GAIN, SEEN, epsilon=0.1, outputs=3),
    case(
        "EmbedLayerNormalization",
        IDS,
        "",
        *TABLES[:2],
        "",
        GAIN,
        -GAIN,
        "",
        IDS[:1] % 9,
        mask_index_type=0,
        outputs=2,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        SEEN,
        codes(120, 16),
        codes(9, 16),
        codes(2, 16),
        codes(16),
        codes(16)[::-1],
        SEEN,
        *SCALES,
        *ZEROS,
        epsilon=0.1,
        outputs=2,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        "",
        codes(120, 16),
        codes(9, 16),
        "",
        codes(16),
        codes(16),
        "",
        *SCALES[:2],
        "",
        *SCALES[3:],
        *ZEROS[:2],
        "",
        *ZEROS[3:],
        outputs=2,
    ),
    case("GatedRMSNorm", X, normal(8), -X, epsilon=0.1),
    case("GatedRMSNorm", X, GAIN, X**2, activation="sigmoid"),
    case("BranchwiseRMSNorm", X, GAIN, num_branches=2, epsilon=0.1),
    case("BranchwiseRMSNorm", X, GAIN),
    case("HyperConnectionPreMix", X, -X, num_branches=2, reduction_scale=0.5),
    case("HyperConnectionPreMix", X, normal(2, 5)),
    case(
        "HyperConnectionPostMix",
        X,
        normal(2, 5, 8),
        normal(2, 5, 2),
        normal(2, 5, 2, 2),
        num_branches=2,
    ),
    case(
        "EngramGate",
        heads(3, 2),
        heads(3, 2, 1),
        normal(2, 3, 8),
        *normal(3, 2, 8),
        epsilon=0.1,
        outputs=2,
    ),
]

QKV, PAST = [normal(16, 48) / 4, normal(48)], [heads(2, 3), heads(2, 3, 1)]
BUFFERS, BEAMS = [heads(2, 8), heads(2, 8, 1)], codes(1, 2, 8, dtype="i4", most=2)
CACHES = [normal(20, 4), normal(20, 4, seed=1)]
STREAMS = codes(3, 2, 5, dtype="i8", most=20)
ATTENTION = [
    case("Attention", X, *QKV, ints([3, 5]), num_heads=2, mask_filter_value=-1.0, scale=0.2),
    case("Attention", X, *QKV, ints([4, 5, 1, 0]), num_heads=4),
    case("Attention", X, *QKV, ints([4, 2, 0, 5, 10, 0, 4, 6]), num_heads=4),
    case("Attention", X, *QKV, ints([[0], [1]]), num_heads=4),
    case(
        "Attention",
        X,
        *QKV,
        codes(2, 5, 5, dtype="i4", most=2) | np.eye(5, dtype="i4"),
        num_heads=2,
        unidirectional=1,
    ),
    case(
        "Attention",
        X,
        normal(16, 40),
        "",
        SEEN,
        "",
        normal(1, 2, 5, 5),
        num_heads=2,
        qkv_hidden_sizes=[16, 16, 8],
    ),
    case("Attention", X, *QKV, "", np.stack(PAST), num_heads=2, unidirectional=1, outputs=2),
    case(
        "QAttention",
        codes(2, 5, 16),
        codes(16, 48, dtype=I8) - 60,
        normal(48),
        0.01,
        abs(normal(48)) / 99,
        SEEN,
        U8(60),
        np.zeros(48, I8),
        num_heads=2,
        scale=0.2,
        mask_filter_value=-1.0,
    ),
    case(
        "QAttention",
        codes(2, 5, 16),
        codes(16, 48),
        normal(48),
        0.01,
        0.01,
        "",
        U8(60),
        U8(55),
        np.stack(PAST),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case(
        "MultiHeadAttention",
        X,
        -X,
        X**2,
        normal(48),
        SEEN,
        num_heads=2,
        scale=0.1,
        mask_filter_value=-1.0,
        outputs=4,
    ),
    case("MultiHeadAttention", X, *BUFFERS, normal(48), ints([3, 8]), num_heads=2),
    case("MultiHeadAttention", X[:, :3], X, -X, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", X, X[:, :3], -X[:, :3], num_heads=2, unidirectional=1),
    case("MultiHeadAttention", TOKEN, X, -X, num_heads=2, unidirectional=1),
    case(
        "MultiHeadAttention",
        X[:, :2],
        X,
        -X,
        "",
        "",
        "",
        *PAST,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        "MultiHeadAttention",
        X,
        X,
        -X,
        "",
        "",
        normal(2, 1, 5, 8),
        *PAST,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        "MultiHeadAttention",
        X,
        X,
        -X,
        "",
        "",
        "",
        *BUFFERS,
        ints([2]),
        BEAMS,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        "MultiHeadAttention",
        TOKEN,
        TOKEN,
        -TOKEN,
        "",
        "",
        "",
        *BUFFERS,
        ints([6]),
        BEAMS,
        num_heads=2,
        outputs=4,
    ),
    case("DecoderMaskedMultiHeadAttention", TOKEN, *BUFFERS, num_heads=2, scale=0.1),
    case(
        "DecoderMaskedMultiHeadAttention",
        TOKEN,
        TOKEN,
        -TOKEN,
        SEEN,
        normal(1, 2, 1, 5),
        *BUFFERS,
        ints([4]),
        ints([2]),
        BEAMS,
        normal(48),
        num_heads=2,
        past_present_share_buffer=1,
        mask_filter_value=-1.0,
        output_qk=1,
        outputs=4,
    ),
    case("RotaryEmbedding", X, np.array([3]), *CACHES, scale=2.0, is_packed_batching=1),
    case("RotaryEmbedding", X, np.array([3]), *CACHES, num_heads=2, rotary_embedding_dim=4),
    case(
        "RotaryEmbedding",
        normal(2, 3, 5, 12),
        STREAMS[0],
        *CACHES,
        interleaved=1,
        rotary_embedding_dim=8,
        num_heads=3,
    ),
    case(
        "MRotaryEmbedding",
        X,
        STREAMS,
        *CACHES,
        mrope_section=[1, 2, 1],
        num_heads=2,
        scale=2.0,
        is_packed_batching=1,
    ),
    case(
        "MRotaryEmbedding",
        normal(2, 3, 5, 12),
        STREAMS,
        *CACHES,
        mrope_section=[2, 1, 1],
        mrope_layout=1,
        interleaved=1,
        rotary_embedding_dim=8,
        num_heads=3,
    ),
]


def grouped(length, had, ends, total=None, *, added=None, cache="f", optional=(), **attributes):
    """GroupQueryAttention on rows that hold `ends` tokens after the step. `optional` has its later
    inputs by position."""
    batch, added = len(ends), length if added is None else added
    new = [normal(batch, added, 32, seed=seed) for seed in (1, 2)]
    past = [normal(batch, 2, had, 16, seed=seed) for seed in (1, 2)]
    if cache != "f":
        past = [(x * 30).astype(I8).view(cache)[..., : 8 if cache is U8 else 16] for x in past]
    given = {7: normal(20, 8), 8: normal(20, 8, seed=1)} if attributes.get("do_rotary") else {}
    given |= dict(optional)
    return case(
        "GroupQueryAttention",
        normal(batch, length, 64),
        *new,
        *past,
        ints(ends) - 1,
        ints(total or max(ends)),
        *(given.get(position, "") for position in range(7, max(given, default=0) + 1)),
        **{"num_heads": 4, "kv_num_heads": 2, "outputs": 3} | attributes,
    )


def quantized_cache(kind, bits, *scale):
    scales = {12 + i: abs(normal(*scale, seed=i)) / 2**bits + 2 / 2**bits for i in (0, 1)}
    how = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}
    return {"optional": scales, "cache": I8 if bits == 8 else U8} | how


def windowed(length, ends, **more):
    return grouped(length, 5, ends, local_window_size=3, sliding_window_cache=1, **more)


GROUPED = [
    grouped(4, 0, [4, 2], do_rotary=1, scale=0.1),
    grouped(4, 0, [4, 4], do_rotary=1, optional={9: np.array([[2, 0, 1, 2], [5, 5, 6, 7]])}),
    grouped(3, 2, [5], do_rotary=1, optional={9: np.array([[2, 0, 7]])}, rotary_interleaved=1),
    grouped(1, 4, [5, 3], do_rotary=1, optional={9: np.array([[7], [1]])}),
    grouped(1, 9, [6, 3], optional={10: normal(2, 1, 1, 6), 11: normal(4)}, qk_output=2, outputs=4),
    grouped(3, 9, [5], local_window_size=2, softcap=0.5, qk_output=1, outputs=4),
    grouped(4, 9, [4, 2], local_window_size=2, smooth_softmax=1),
    grouped(4, 0, [4, 3], causal=0),
    grouped(3, 2, [5], local_window_size=0),
    grouped(3, 5, [5], added=0, do_rotary=1),
    grouped(3, 2, [5], **quantized_cache("PER_TENSOR", 8, 1)),
    grouped(3, 2, [5], **quantized_cache("PER_CHANNEL", 4, 1, 2, 1, 16)),
    grouped(3, 9, [5, 7], 9, do_rotary=1, optional={16: ints([3, 3])}),
    windowed(1, [5, 8], do_rotary=1),
    windowed(7, [14], optional={10: normal(1, 4, 7, 14)}),
    case(
        "GroupQueryAttention",
        normal(1, 3, 64),
        "",
        "",
        "",
        "",
        ints([2]),
        ints(3),
        num_heads=2,
        kv_num_heads=1,
        outputs=3,
    ),
]

BYTES, CHANNELS_LAST = codes(5, 16), codes(1, 7, 6, 4)
UNARY = [0.11, U8(70), 0.0713, U8(9)]
QUANTIZED = [
    case("QuantizeLinear", X * 99, abs(GAIN) / 99, np.zeros(16, "i2"), axis=2),
    case("QuantizeLinear", X * 99, 0.003, np.uint16(30000)),
    case(
        "DequantizeLinear",
        codes(2, 5, 16, dtype="u2", most=65536),
        GAIN,
        codes(16, dtype="u2"),
        axis=-1,
    ),
    case(
        "DequantizeLinear", (BYTES % 16).astype(ml_dtypes.uint4), np.array(0.1, "f"), constants=[0]
    ),
    case(
        "MatMulInteger16", codes(5, 16, dtype="i2", most=9999), -codes(16, 3, dtype="i2", most=9999)
    ),
    case(
        "MatMulIntegerToFloat",
        codes(2, 5, 16),
        codes(16, 7, dtype=I8),
        np.float32([0.1]),
        normal(7),
        U8([9]),
        codes(7, dtype=I8),
        normal(7),
    ),
    case("DynamicQuantizeMatMul", X, codes(16, 7), np.float32([0.1]), U8([60]), normal(7)),
    case(
        "QGemm",
        BYTES,
        0.1,
        U8(7),
        codes(3, 16, dtype=I8),
        0.2,
        I8(0),
        codes(3, dtype="i4"),
        transB=1,
    ),
    case(
        "QGemm",
        BYTES,
        0.1,
        U8(7),
        codes(5, 3),
        abs(normal(3)),
        U8([1, 2, 3]),
        codes(3, dtype="i4"),
        7.31,
        U8(9),
        transA=1,
        alpha=0.5,
    ),
    case("QLinearAdd", BYTES, 0.11, U8(7), codes(16), 0.23, U8(70), 0.317, U8(99)),
    case("QLinearMul", BYTES, 0.11, U8(7), codes(16), 0.23, U8(70), 0.7317, U8(99)),
    # Every sum is a tie, as where GELU adds 1. The product is a mask of float32's lowest value.
    case("QLinearAdd", BYTES, 2 / 255, U8(128), U8(255), 1 / 255, U8(0), 2 / 255, U8(1)),
    case("QLinearMul", BYTES, 1 / 255, U8(0), U8(0), 2.6793887e36, U8(127), 1.33444e36, U8(255)),
    case("QLinearSigmoid", BYTES, 0.11, U8(70), 1 / 256, U8(0)),
    case("QLinearLeakyRelu", BYTES, *UNARY, alpha=0.07),
    case("QLinearGlobalAveragePool", codes(2, 3, 3, 5), *UNARY, channels_last=1),
    case(
        "QLinearAveragePool",
        CHANNELS_LAST,
        *UNARY,
        channels_last=1,
        kernel_shape=[3, 2],
        strides=[2, 2],
        pads=[1, 0, 1, 0],
        count_include_pad=1,
    ),
    case(
        "QLinearAveragePool",
        CHANNELS_LAST,
        *UNARY,
        kernel_shape=[3, 3],
        strides=[2, 2],
        ceil_mode=1,
    ),
    case(
        "QLinearAveragePool",
        CHANNELS_LAST,
        *UNARY,
        kernel_shape=[3, 3],
        strides=[2, 2],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("QLinearAveragePool", CHANNELS_LAST, *UNARY, kernel_shape=[3, 2], auto_pad="SAME_UPPER"),
    case("QLinearConcat", 0.317, U8(9), codes(2, 3), 0.11, U8(7), codes(2, 4), 0.23, U8(1), axis=1),
    case("QLinearWhere", X[0] > 0, BYTES, *UNARY[:2], codes(16), 0.317, U8(9), *UNARY[2:]),
    case("QLinearSoftmax", codes(2, 5, 16), 0.03, U8(7), 0.00213, U8(3), opset=13, axis=1),
    case(
        "QLinearSoftmax", codes(2, 5, 4, dtype=I8), 0.03, I8(7), 1 / 256, I8(-128), opset=11, axis=1
    ),
    case("QLinearSoftmax", codes(2, 5, 4), 0.03, "", 1 / 256, U8(0), opset=11),
    case(
        "QLinearConv",
        CHANNELS_LAST,
        0.11,
        U8(7),
        codes(6, 2, 3, 2, dtype=I8) - 60,
        abs(normal(6)),
        np.zeros(6, I8),
        9.13,
        U8(99),
        codes(6, dtype="i4"),
        channels_last=1,
        group=2,
        **WINDOW,
    ),
    case(
        "QLinearConv",
        CHANNELS_LAST,
        0.11,
        U8(7),
        codes(3, 7, 2, 2),
        0.1,
        U8(60),
        9.13,
        U8(99),
        auto_pad="SAME_LOWER",
    ),
    case("NhwcMaxPool", CHANNELS_LAST, ceil_mode=1, **WINDOW),
    case("NhwcMaxPool", CHANNELS_LAST.view(I8) - 99, kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
    case(
        "DynamicQuantizeLSTM",
        X,
        codes(2, 16, 24, dtype=I8) - 60,
        codes(2, 6, 24, dtype=I8) - 60,
        normal(2, 48),
        *[""] * 4,
        *[np.float32([0.01, 0.02]), I8([0, 0])] * 2,
        hidden_size=6,
        direction="bidirectional",
        outputs=3,
    ),
    case(
        "DynamicQuantizeLSTM",
        X,
        codes(1, 16, 24),
        codes(1, 6, 24),
        "",
        ints([2] * 5),
        normal(1, 5, 6),
        normal(1, 5, 6),
        normal(1, 18),
        *[abs(normal(1, 24)) / 99, np.full((1, 24), 60, U8)] * 2,
        hidden_size=6,
        activations=["HardSigmoid", "Tanh", "Tanh"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
        clip=2.0,
        input_forget=1,
    ),
]


def n_bits(bits, zeros="", groups="", *, depth=90, block=16, **more):
    blocks = -(-depth // block)
    if zeros:
        packed = codes(7, -(-blocks * bits // 8), most=256)
        zeros = packed if zeros == "packed" else normal(7, blocks)
    weights = codes(7, blocks, block * bits // 8, most=256), normal(7, blocks)
    how = {"K": depth, "N": 7, "bits": bits, "block_size": block}
    return case(
        "MatMulNBits", normal(2, 5, depth), *weights, zeros, groups, normal(7), **how | more
    )


SHUFFLED = np.random.default_rng(0).permutation(np.arange(90, dtype="i4") // 16)
ROWS, NIBBLES = np.array([[1, -1, 9], [4, -6, 0]]), codes(5, 40, most=16)
BLOCK_QUANTIZED = [
    n_bits(2, "packed"),
    n_bits(4, "float", accuracy_level=1),
    n_bits(8),
    n_bits(4, "float", SHUFFLED),
    n_bits(4, "float", SHUFFLED, constants=range(1, 6)),
    n_bits(4, "", codes(96, dtype="i4", most=6), constants=range(1, 6)),
    case(
        "MatMulNBits", X, codes(3, 0, 8), normal(3, 0), "", "", normal(3), K=16, N=3, block_size=16
    ),
    case(
        "MatMulBnb4",
        normal(2, 5, 15),
        codes(53, most=256),
        normal(7),
        K=15,
        N=7,
        block_size=16,
        quant_type=0,
        constants=[1, 2],
        training_mode=1,
    ),
    case(
        "MatMulBnb4",
        TOKENS,
        codes(96, most=256),
        normal(6),
        K=32,
        N=6,
        block_size=32,
        quant_type=1,
        transB=1,
    ),
    case(
        "GatherBlockQuantized",
        codes(5, 24, most=256),
        ROWS,
        normal(5, 3),
        codes(5, 2, most=256),
        block_size=16,
        constants=[0, 2, 3],
    ),
    case("GatherBlockQuantized", codes(5, 8, most=256), ROWS, normal(5, 2), block_size=16, bits=2),
    case(
        "GatherBlockQuantized",
        codes(5, 40, most=256),
        ints(3),
        normal(5, 3, dtype="e"),
        block_size=16,
        bits=8,
        tolerance=1e-3,
    ),
    case(
        "GatherBlockQuantized",
        NIBBLES.astype(ml_dtypes.uint4),
        ROWS,
        normal(5, 3),
        NIBBLES[:, :3].astype(ml_dtypes.uint4),
        block_size=16,
        constants=[0, 3],
    ),
    case(
        "GatherBlockQuantized",
        NIBBLES.T.astype(ml_dtypes.int4),
        ROWS,
        normal(3, 5),
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
        constants=[0],
    ),
    case(
        "GatherBlockQuantized",
        NIBBLES.astype(ml_dtypes.int4),
        ROWS * 7,
        normal(5, 3),
        block_size=16,
        gather_axis=-1,
        constants=[0],
    ),
    case(
        "GatherBlockQuantized",
        X[0].astype(ml_dtypes.float8_e4m3fn),
        ROWS,
        normal(1, 1),
        block_size=0,
        constants=[0],
    ),
]

SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.7,
    "activation_beta": 1.0,
    "swiglu_limit": 2.0,
}
LOGITS = normal(10, 4)


def experts(width, **attributes):
    first, second = (normal(4, width, 32) / 4, normal(4, width)), (normal(4, 32, 24), normal(4, 32))
    return case("MoE", TOKENS, LOGITS, *first, *second, constants=range(2, 6), **attributes)


def quantized_experts(bits, block=0, zeros=False, router="", **attributes):
    def projection(width, depth):
        shape = (4, width, depth // block) if block else (4, width)
        packed = codes(*shape[:-1], -(-shape[-1] * bits // 8), most=256) if zeros else ""
        weights = codes(4, width, depth * bits // 8, most=256)
        return weights, normal(*shape) / 2**bits, normal(4, width), packed

    *first, zeros1 = projection(128 if "swiglu_fusion" in attributes else 64, 32)
    *second, zeros2 = projection(32, 64)
    inputs = *first, *second, "", "", "", zeros1, zeros2, "", router
    attributes |= {"block_size": block} if block else {}
    return case(
        "QMoE",
        TOKENS,
        LOGITS,
        *inputs,
        expert_weight_bits=bits,
        constants=range(2, 14),
        **attributes,
    )


EXPERTS = [
    case(
        "MoEGroupRouter",
        normal(2, 5, 12),
        normal(12) / 9,
        top_k=3,
        n_group=3,
        topk_group=2,
        group_topk=3,
        router_sentinel=-9.0,
    ),
    experts(24),
    experts(24, k=2, activation_type="gelu", use_sparse_mixer=1),
    experts(48, k=3, normalize_routing_weights=1, **SWIGLU),
    quantized_experts(4, k=2, activation_type="silu", use_sparse_mixer=1),
    quantized_experts(4, 16, True, k=2, weights_prepacked=0, accuracy_level=1, **SWIGLU),
    quantized_experts(8, 0, True, abs(LOGITS), k=3, normalize_routing_weights=1, **SWIGLU),
    quantized_experts(4, 0, True, **SWIGLU),
    quantized_experts(
        2,
        16,
        router=abs(LOGITS),
        k=2,
        fc1_expert_weight_bits=2,
        fc2_expert_weight_bits=2,
        fc3_expert_weight_bits=2,
        **SWIGLU,
    ),
]

KEYS, RATES, OFFSETS = X / 4, abs(normal(2, 5, 4)) / 3, ints([0, 3, 4, 10])
PACKED = [normal(10, 2, 8), normal(10, 2, 8, seed=1) / 4, normal(10, 4, 6)]
STATEFUL = [
    case(
        "CausalConvWithState",
        X,
        normal(5, 1, 4),
        normal(5),
        normal(2, 5, 3),
        activation="silu",
        outputs=2,
    ),
    case(
        "CausalConvWithState",
        normal(2, 3, 2, 4),
        normal(8, 1, 3),
        channels_last=1,
        dilation=2,
        outputs=2,
    ),
    case(
        "VarlenCausalConvWithState",
        normal(10, 6),
        normal(6, 1, 3),
        OFFSETS,
        normal(6),
        normal(3, 6, 4),
        dilation=2,
        activation="swish",
        outputs=2,
    ),
    case(
        "LinearAttention",
        X,
        KEYS,
        normal(2, 5, 24),
        normal(2, 4, 8, 6),
        -RATES,
        RATES,
        q_num_heads=2,
        kv_num_heads=4,
        scale=0.5,
        chunk_size=16,
        outputs=2,
    ),
    case(
        "LinearAttention",
        TOKENS,
        KEYS,
        X,
        "",
        -abs(X),
        q_num_heads=4,
        kv_num_heads=2,
        update_rule="gated",
        outputs=2,
    ),
    case(
        "LinearAttention",
        X,
        KEYS,
        X,
        "",
        "",
        RATES[..., :1],
        q_num_heads=2,
        kv_num_heads=2,
        update_rule="delta",
        outputs=2,
    ),
    case("LinearAttentionGate", X, GAIN, -abs(GAIN), X**2, outputs=2),
    case(
        "GatedDeltaNet",
        *PACKED,
        OFFSETS,
        normal(10, 4),
        normal(10, 4, seed=1),
        "",
        normal(4),
        normal(4, seed=1),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
        outputs=2,
    ),
    case(
        "GatedDeltaNet",
        normal(2, 5, 56) / 4,
        "",
        "",
        "",
        normal(2, 5, 4, 8),
        RATES,
        normal(2, 4, 6, 8),
        normal(4),
        normal(32),
        gate_activation="kda",
        gate_lower_bound=-2.0,
        scale=0.5,
        chunk_size=32,
        outputs=2,
    ),
    case("GatedDeltaNet", *PACKED, "", "", "", normal(2, 4, 6, 8), update_rule="linear", outputs=2),
]

BOXES = np.float32([[0, 0.1, 1, 0.7], [0.9, -0.2, 0.3, 1.1]])
GENERAL = [
    case("GatherND", X, np.array([[1, 4], [0, 2]])),
    case(
        "GridSample",
        IMAGE,
        normal(1, 3, 2, 2),
        align_corners=1,
        padding_mode="border",
        mode="nearest",
    ),
    case("GridSample", IMAGE, normal(1, 3, 2, 2)),
    case("Pad", X, np.array([0, 1, 2, 1, 0, 0]), np.float32([3]), mode="constant", constants=[1]),
    case("Trilu", X, np.array(2), upper=0),
    case("SampleOp", X),
    case("ExpandDims", X, ints(-2), constants=[1]),
    case("Range", ints(2), ints(9)),
    case("Range", np.array(2.0), np.array(-1.0), np.array(-0.7)),
    case("Unique", codes(12, dtype="f", most=5), outputs=3),
    case(
        "ConvTransposeWithDynamicPads",
        IMAGE,
        normal(4, 3, 3, 2),
        np.array([1, 0, 2, 1]),
        normal(6),
        constants=[1, 2],
        group=2,
        strides=[2, 2],
        dilations=[1, 2],
        output_padding=[1, 0],
        kernel_shape=[3, 2],
        auto_pad="NOTSET",
    ),
    case("UnfoldTensor", X, size=2, dim=1, step=2),
    case("CDist", X[0], X[1, :3], metric="euclidean"),
    case("Inverse", normal(2, 5, 5)),
    case(
        "CropAndResize",
        normal(2, 3, 7, 6),
        BOXES,
        ints([1, 0]),
        ints([3, 4]),
        extrapolation_value=2.0,
        constants=[3],
    ),
    case(
        "CropAndResize",
        normal(2, 3, 7, 6),
        BOXES,
        ints([1, 0]),
        ints([1, 5]),
        mode="nearest",
        constants=[3],
    ),
    case("MurmurHash3", GAIN, seed=7, positive=0),
    case("MurmurHash3", codes(9, dtype="i8") - 2**40),
    case("NGramRepeatBlock", codes(2, 19, dtype="i8", most=3), normal(2, 4), ngram_size=3),
    case("NGramRepeatBlock", codes(2, 2, dtype="i8", most=3), normal(2, 4), ngram_size=1),
]

CASES = [
    *GENERAL,
    *FUSED,
    *NORMALIZATIONS,
    *ATTENTION,
    *GROUPED,
    *QUANTIZED,
    *BLOCK_QUANTIZED,
    *EXPERTS,
    *STATEFUL,
]
