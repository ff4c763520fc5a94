"""In a plan whose number of rows is open, a row has the same bits beside any other rows."""

import numpy as np
import pytest
from support import Net, engines, error, normal, onnxruntime_result, run

WIDTH, INNER, EXPERTS = 96, 160, 6
STEPS = [(0, 1), (7, 2), (1, 3), (9, 4), (2, 5), (30, 7), (4, 9), (11, 13), (3, 17), (50, 70)]
"""The first row and the number of rows of some runs."""


def random_for(net):
    return np.random.default_rng(len(net.graph.node))


def blocks(bits, block, level):
    def linear(net, x, depth, width):
        random, count = random_for(net), -(-depth // block)
        codes = random.integers(0, 256, (width, count, block * bits // 8), np.uint8)
        scales = random.uniform(0.2, 0.4, (width, count)).astype(np.float32) / 2**bits
        form = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": level}
        return net.MatMulNBits(x, codes, scales, domain="com.microsoft", **form)

    return linear


def floats(dtype):
    def linear(net, x, depth, width):
        weights = random_for(net).standard_normal((depth, width)) / 10
        return net.MatMul(x, weights.astype(dtype).astype(np.float32))

    return linear


def gated(net, x, linear):
    gate, up = (linear(net, x, WIDTH, INNER) for _ in range(2))
    return linear(net, net.Mul(net.Mul(gate, net.Sigmoid(gate)), up), INNER, WIDTH)


def experts(net, x, level):
    def layer(width, depth):
        codes = random.integers(0, 256, (EXPERTS, width, depth // 2), np.uint8)
        return codes, normal(EXPERTS, width, depth // 32) / 50, normal(EXPERTS, width)

    random = random_for(net)
    logits = net.Reshape(floats(np.float32)(net, x, WIDTH, EXPERTS), [-1, EXPERTS])
    form = {"activation_type": "swiglu", "swiglu_fusion": 1, "block_size": 32, "k": 3}
    given = x, logits, *layer(2 * INNER, WIDTH), *layer(WIDTH, INNER)
    return net.QMoE(*given, accuracy_level=level, domain="com.microsoft", **form)


@pytest.mark.parametrize(
    ("build", "form", "engine", "bar"),
    [
        (gated, blocks(4, 32, 0), "matmul", 1e-5),
        (gated, blocks(4, 32, 0), "decoding_matmul", 1e-5),
        (gated, blocks(2, 128, 0), "decoding_matmul", 1e-5),
        (gated, blocks(4, 16, 4), "block_matmul", 0.02),
        (gated, floats(np.float32), "matmul", 1e-5),
        (gated, floats(np.float16), None, 1e-5),
        (experts, 0, "matmul", 1e-5),
        (experts, 0, "decoding_matmul", 1e-5),
        (experts, 4, "block_matmul", 0.02),
    ],
)
def test_a_row_does_not_depend_on_the_others(build, form, engine, bar, prefer_engines, compiles):
    net, x = Net(), normal(1, 300, WIDTH)
    rows = net.LayerNormalization(net.input("x", [1, "rows", WIDTH]), normal(WIDTH))
    prefer_engines(engine)
    session = net.session(build(net, rows, form))
    assert not engine or engine in engines(session)
    (whole,) = run(session, x=x)
    assert error(whole, onnxruntime_result(net.model(), {"x": x})[0]) < bar
    for first, count in STEPS:
        some = np.s_[:, first : first + count]
        np.testing.assert_array_equal(run(session, x=x[some])[0], whole[some])
    assert len(compiles) == 1
