"""ONNX Runtime's own operators, against ONNX Runtime."""

import dataclasses
import platform

import microsoft_cases as cases
import numpy as np
import onnx
import onnxruntime
import pytest
from microsoft_cases import CASES, X, case, codes, grouped, ints
from support import (
    CPU,
    Net,
    assert_close,
    check,
    engines,
    error,
    load,
    normal,
    onnxruntime_result,
    run,
)

import onnxjit
from onnxjit.api.state import state_of


def ours(one):
    model, feed = one.model(symbolic=False)
    return run(load(model), **feed)


def theirs(one):
    return onnxruntime_result(*one.model())


def with_inputs(one, changes):
    inputs = [*one.inputs, *[""] * (max(changes) + 1 - len(one.inputs))]
    return dataclasses.replace(one, inputs=[changes.get(i, x) for i, x in enumerate(inputs)])


@pytest.mark.parametrize("one", CASES, ids=lambda one: one.operator)
def test_operator(one):
    check(*one.model(), one.tolerance)


@pytest.mark.parametrize(
    ("one", "complaint"),
    [
        (grouped(1, 3, [7]), "total length of 7 does not fit a past of 3 and 1 new"),
        (grouped(3, 9, [2]), "total length of 2 does not fit"),
        (grouped(1, 3, [5], 4), "contradicts"),
        (grouped(3, 2, [2], 5), "contradicts"),
        (grouped(3, 0, [0], 3), "contradicts"),
        (grouped(1, 3, [4], do_rotary=1, optional={9: np.array([[-1]])}), "negative index"),
        (grouped(1, 3, [4], optional={10: normal(1, 1, 1, 1)}), "should be"),
        (case("RotaryEmbedding", X, np.array([17]), *cases.CACHES), "out of range"),
        (case("Attention", X, *cases.QKV, ints([3, -1]), num_heads=2), "negative length"),
        (case("MultiHeadAttention", X, X, X[:, :4], num_heads=2), "should be"),
        (
            case("MultiHeadAttention", X, X, X, "", "", "", *cases.BUFFERS, ints([8]), num_heads=2),
            "does not fit a cache of 8",
        ),
        (
            case(
                "EmbedLayerNormalization",
                -cases.IDS,
                "",
                *cases.TABLES[:2],
                "",
                *X[0, :2],
                outputs=2,
            ),
            "negative index",
        ),
    ],
    ids=lambda x: getattr(x, "operator", x),
)
def test_values_that_contradict_each_other_are_an_error(one, complaint):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        theirs(one)
    with pytest.raises(onnxjit.Error, match=complaint):
        ours(one)


def test_what_a_cache_holds_past_its_length_does_not_count():
    one = grouped(1, 9, [4, 2], 4)
    spoiled = [np.where(np.arange(9)[:, None] < 3, x, np.nan) for x in one.inputs[3:5]]
    assert_close(ours(with_inputs(one, dict(enumerate(spoiled, 3)))), theirs(one), 1e-4)


@pytest.mark.parametrize("swapped", [False, True])
def test_group_query_attention_normalizes_heads_before_it_rotates_them(swapped):
    gains, plain = normal(2, 16), grouped(3, 2, [5], do_rotary=1)
    own = (
        {"q_norm_epsilon": 0.5, "qk_norm_epsilon": 2.0}
        if swapped
        else {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}
    )
    fused = grouped(3, 2, [5], do_rotary=1, optional={14: gains[0], 15: gains[1]}, **own)
    normalized = {}
    for i, epsilon in enumerate(own.values()):
        x = plain.inputs[i].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gains[i]
        normalized[i] = x.reshape(1, 3, -1)
    assert_close(ours(fused), theirs(with_inputs(plain, normalized)), 1e-4)


@pytest.mark.parametrize(("length", "total"), [(60, 60), (1, 50)])
def test_sparse_attention(length, total):
    rows = ints([[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]])
    columns = ints([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]])
    model, feed = case(
        "SparseAttention",
        *(normal(1, length, width, seed=i) for i, width in enumerate((64, 32, 32))),
        *normal(2, 1, 2, 64, 16),
        rows,
        columns,
        ints(total),
        ints([total]),
        *normal(2, 64, 8),
        num_heads=4,
        kv_num_heads=2,
        sparse_block_size=16,
        do_rotary=1,
        rotary_interleaved=1,
        scale=0.2,
        outputs=3,
    ).model()
    y, *present = run(load(model), **feed)

    # ONNX Runtime insists on one buffer for the past and the present.
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding, names = session.io_binding(), [x.name for x in model.graph.output]
    values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for k, x in feed.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(names[0])
    binding.bind_ortvalue_output(names[1], values["x3"])
    binding.bind_ortvalue_output(names[2], values["x4"])
    session.run_with_iobinding(binding)
    wanted, *caches = binding.copy_outputs_to_cpu()
    assert_close([y], [wanted], 1e-4)
    assert_close(*([x[:, :, :total] for x in side] for side in (present, caches)), 1e-4)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0},
        {"local_window_size": 2},
        {"smooth_softmax": 1},
    ],
    ids=str,
)
def test_group_query_attention_compiles_nothing_as_its_cache_grows(attributes, compiles):
    net = Net()
    inputs = [net.input(name, [1, "s", width]) for name, width in (("q", 64), ("k", 32), ("v", 32))]
    inputs += [net.input(name, [1, 2, "past", 16]) for name in ("past_k", "past_v")]
    inputs += [net.input("last", [1], np.int32), net.input("total", [], np.int32)]
    inputs += [normal(20, 8), normal(20, 8, seed=1)] * ("do_rotary" in attributes)
    net.GroupQueryAttention(
        *inputs, domain="com.microsoft", num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )
    session, cache, total = net.session(), [normal(1, 2, 0, 16)] * 2, 0
    for step, count in enumerate((5, 1, 1, 3, 1)):
        total += count
        feed = {
            name: normal(1, count, width, seed=total + i)
            for i, (name, width) in enumerate((("q", 64), ("k", 32), ("v", 32)))
        }
        feed |= {
            "past_k": cache[0],
            "past_v": cache[1],
            "last": np.int32([total - 1]),
            "total": np.array(total, np.int32),
        }
        compiles.clear()
        y, *cache = run(session, **feed)
        assert_close([y, *cache], onnxruntime_result(net.model(), feed), 1e-4)
        assert step < 2 or not compiles
    assert {"attention", "flash_attention"} & {x.removeprefix("tensor_") for x in engines(session)}


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
@pytest.mark.parametrize(
    ("depth", "bits", "block"),
    [(256, 4, 32), (90, 4, 16), (96, 8, 32), (160, 2, 32), (1100, 4, 128)],
)
def test_weights_of_a_few_bits_stay_packed(depth, bits, block, zeros, any_device):
    if zeros == "float" and bits != 4:
        pytest.skip("ONNX Runtime has no answer for this")
    net, blocks = Net(), -(-depth // block)
    offsets = {
        None: "",
        "packed": codes(50, -(-blocks * bits // 8), most=256),
        "float": normal(50, blocks),
    }
    weights = (
        codes(50, blocks, block * bits // 8, most=256),
        normal(50, blocks),
        offsets[zeros],
        "",
        normal(50),
    )
    net.MatMulNBits(
        net.input("x", [1, "t", depth]),
        *weights,
        domain="com.microsoft",
        K=depth,
        N=50,
        bits=bits,
        block_size=block,
    )
    for rows in (1, 9):
        session = check(net.model(), {"x": normal(1, rows, depth)}, 1e-4)
        assert (
            sum(x.memory.size for x in state_of(session).variants.latest.weights[-1])
            < 50 * depth * 1.7
        )


@pytest.mark.parametrize(("bits", "constants"), [(2, ()), (4, range(1, 6)), (8, ())])
def test_groups_of_weights_heed_their_packed_zero_points(bits, constants):
    """ONNX Runtime 1.32 does not, so NumPy gives the answer."""
    one = cases.n_bits(bits, "packed", cases.SHUFFLED, constants=constants)
    x, weights, scales, zeros, groups, bias = one.inputs

    def fields(packed):
        return (packed[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1).reshape(7, -1)

    weights = (fields(weights)[:, :90] - fields(zeros)[:, groups]) * scales[:, groups]
    assert_close(ours(one), [(x @ weights.T + bias).astype(np.float32)], 1e-4)


def test_bnb4_looks_its_codes_up_in_the_product(any_processor):
    """Blocks of 16 run on from one row of 40 into the next."""
    weights, how = (codes(700, most=256), normal(88)), {"K": 40, "N": 35, "block_size": 16}
    model, _ = case("MatMulBnb4", normal(1, 40), *weights, constants=[1, 2], **how).model(
        quant_type=1
    )
    session = load(model)
    for feed in {"x0": normal(2, 40)}, {"x0": normal(9, 40)}:
        assert_close(run(session, **feed), onnxruntime_result(model, feed), 1e-4)
    assert engines(session) in (["matmul"], ["decoding_matmul"]) or session.get_providers() != [CPU]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs blocked layouts")
@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}),
        ("GlobalAveragePool", {}),
        ("Upsample", {"scales": [1, 1, 2, 3], "mode": "linear"}),
    ],
)
def test_a_blocked_input_is_not_reordered(name, attributes):
    one = case(name, normal(2, 32, 5, 6), domain="com.microsoft.nchwc", **attributes)
    model, feed = one.model(symbolic=False)
    session = load(model)
    assert_close(run(session, **feed), theirs(one))
    assert "a copy" not in str(session.explain())


def test_bnb4_without_its_transpose():
    weights, how = (codes(96, most=256), normal(6)), {"K": 32, "N": 6, "block_size": 32}
    (matrix,) = theirs(case("MatMulBnb4", np.eye(32, dtype="f"), *weights, quant_type=1, **how))
    one = case("MatMulBnb4", normal(5, 6), *weights, quant_type=1, transB=0, **how)
    assert_close(ours(one), [normal(5, 6) @ matrix.T], 1e-4)


@pytest.mark.parametrize("quantized", [False, True])
def test_experts_with_a_separate_gate_equal_those_with_an_interleaved_one(quantized):
    fused = cases.experts(48, k=2, **cases.SWIGLU)
    moves = {2: 6, 3: 7}
    if quantized:
        fused = cases.quantized_experts(4, 16, True, k=2, **cases.SWIGLU)
        moves = {2: 8, 3: 9, 4: 10, 11: 13}
    parts = {
        place: fused.inputs[source][:, i::2]
        for source, target in moves.items()
        for i, place in enumerate((source, target))
    }
    apart = with_inputs(fused, parts)
    apart.attributes = fused.attributes | {"swiglu_fusion": 0}
    assert_close(ours(apart), theirs(fused), 1e-4)


def test_experts_compile_once_however_their_tokens_are_routed(any_device, compiles):
    model, _ = cases.quantized_experts(4, 16, k=2, **cases.SWIGLU).model()
    for port, shape in zip(model.graph.input, ([1, "t", 32], ["t", 4]), strict=True):
        port.CopyFrom(onnx.helper.make_tensor_value_info(port.name, onnx.TensorProto.FLOAT, shape))
    session = load(model)
    for tokens, skew in ((1, 0), (7, 0), (23, 9)):
        feed = {"x0": normal(1, tokens, 32), "x1": normal(tokens, 4) + np.float32([0, skew, 0, 0])}
        assert_close(run(session, **feed), onnxruntime_result(model, feed), 1e-4)
    assert len(compiles) == 1


@pytest.mark.parametrize("form", ["constant", "fed", "codes", "int8", "8 bits"])
def test_experts_take_groups_of_any_size(form):
    """Expert 1 gets more tokens than a block has rows, 2 gets a few, and 3 gets none."""
    one = cases.experts(24, k=2)
    if form == "fed":
        one.constants = ()
    elif form != "constant":
        one = cases.quantized_experts(8 if form == "8 bits" else 4, 32, True, k=2, **cases.SWIGLU)
    logits = normal(450, 4) + np.float32([0, 9, -3, -99])
    one = with_inputs(one, {0: normal(1, 450, 32), 1: logits})
    model, feed = one.model(symbolic=False, **{"accuracy_level": 4} if form == "int8" else {})
    session = load(model)
    assert str(session.explain()).count("by one of 4") == 2 * (session.get_providers() == [CPU])
    assert error(run(session, **feed)[0], theirs(one)[0]) < (0.05 if "8" in form else 1e-5)


def test_a_router_gives_all_its_scores():
    inputs = normal(3, 256) / 9, normal(8), normal(8, 256)
    model, feed = case("MoEGroupRouter", *inputs, top_k=2, outputs=3).model()
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    check(model, feed, 1e-4)


def silu(x):
    return x / (1 + np.exp(-x))


def group_normalized(x):
    groups = x.reshape(2, -1, 4, 4)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(
        groups.var((1, 3), keepdims=True) + 0.1
    )
    return y.reshape(x.shape) * X[0, 0] + X[0, 1]


PIXELS, FILTERS = normal(2, 3, 5, 16), normal(4, 16, 1, 1)
NORM = {"groups": 4, "epsilon": 0.1}
SUM = PIXELS + X[:, 2, None, None] + X[0, 3]


@pytest.mark.parametrize(
    ("one", "wanted"),
    [
        (case("BiasAdd", X, X[0, 0], X**2), [X + X[0, 0] + X**2]),
        (
            case("GroupNorm", PIXELS, *X[0, :2], activation=1, **NORM),
            [silu(group_normalized(PIXELS))],
        ),
        (
            case(
                "GroupNorm",
                np.moveaxis(PIXELS, 3, 1),
                *X[0, :2],
                activation=0,
                channels_last=0,
                **NORM,
            ),
            [np.moveaxis(group_normalized(PIXELS), 3, 1)],
        ),
        (
            case(
                "SkipGroupNorm",
                PIXELS,
                *X[0, :2],
                X[:, 2],
                X[0, 3],
                activation=0,
                outputs=2,
                **NORM,
            ),
            [group_normalized(SUM), SUM],
        ),
        (case("NhwcConv", PIXELS, np.moveaxis(FILTERS, 1, 3)), [PIXELS @ FILTERS[..., 0, 0].T]),
        (
            case("NhwcFusedConv", PIXELS, FILTERS, "", PIXELS[..., :4], activation="Relu"),
            [np.maximum(PIXELS @ FILTERS[..., 0, 0].T + PIXELS[..., :4], 0)],
        ),
        (
            case(
                "QLinearReduceMean",
                codes(3, 7),
                0.5,
                np.uint8(0),
                0.25,
                np.uint8(1),
                axes=[1],
                keepdims=0,
            ),
            [np.rint(codes(3, 7).mean(1) * 2 + 1).astype(np.uint8)],
        ),
    ],
    ids=lambda x: getattr(x, "operator", ""),
)
def test_an_operator_that_onnxruntime_has_only_for_other_processors(one, wanted):
    assert_close(ours(one), wanted, 1e-4)


def test_gemm_fast_gelu():
    wanted = theirs(case("FastGelu", X @ X[0].T, X[0, :, 0]))
    assert_close(ours(case("GemmFastGelu", X, X[0].T, X[0, :, 0])), wanted, 1e-4)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="no blocked layout")
def test_a_model_saved_with_blocked_channels(tmp_path):
    net, same = Net(), {"pads": [1] * 4}
    x = net.Relu(
        net.Conv(net.input("x", [1, 3, "h", "w"]), normal(32, 3, 3, 3), normal(32), **same)
    )
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    y = net.HardSigmoid(net.Conv(x, normal(32, 1, 3, 3) / 9, group=32, **same))
    x = net.Relu(net.Add(net.Conv(y, normal(32, 32, 1, 1)), x))
    gate = net.Sigmoid(net.Conv(net.GlobalAveragePool(x), normal(32, 32, 1, 1) / 99))
    x = net.Concat(net.Mul(x, gate), net.AveragePool(y, kernel_shape=[3, 3], **same), axis=1)
    x = net.Resize(
        net.Conv(x, normal(32, 32, 3, 3), group=2), "", [1.0, 1.0, 2.0, 2.0], mode="linear"
    )
    x = net.Resize(
        x,
        "",
        [1.0, 1.0, 2.0, 3.0],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    last = net.Transpose(net.Conv(x, normal(20, 32, 1, 1)), perm=[0, 2, 3, 1])
    other = net.Conv(net.input("z", [1, 20, "h", "w"]), normal(7, 20, 3, 3))
    model = net.model(last, other, net.GlobalMaxPool(y))
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "saved.onnx"), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    saved = onnx.load(options.optimized_model_filepath)
    blocked = {node.op_type for node in saved.graph.node if node.domain == "com.microsoft.nchwc"}
    assert len(blocked) == 8
    feed = {"x": normal(1, 3, 10, 12), "z": normal(1, 20, 10, 12)}
    assert_close(run(session := load(saved), **feed), onnxruntime_result(model, feed), 1e-4)
    assert "cannot express the reshape" not in str(session.explain())


def test_an_unknown_value_of_an_attribute_is_invalid():
    model, _ = case("GatedRMSNorm", X, X[0, 0], X, activation="tanh").model(symbolic=False)
    with pytest.raises(onnxjit.errors.InvalidGraph, match=r"activation 'tanh' is unknown.*'silu'"):
        load(model)


def test_a_form_that_has_no_lowering_is_refused():
    model, _ = case("Attention", X, *cases.QKV, num_heads=2, do_rotary=1).model(symbolic=False)
    with pytest.raises(onnxjit.Error, match=r"'attention0'.*cannot run.*rotary"):
        load(model, strict=False)
