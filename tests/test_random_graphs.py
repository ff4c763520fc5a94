"""Compiled random graphs agree with an unfused evaluation, and that agrees with ONNX Runtime."""

import collections
import os
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_forms import with_floats_as, with_functions
from random_graphs import Grower, LargeGrower, LargeQuantizedGrower, QuantizedGrower
from support import (
    CPU,
    GPUS,
    OPENCL,
    assert_close,
    engines,
    load,
    onnxruntime_result,
    run,
    unfused_result,
)

import onnxjit
from onnxjit.compiler.kernels.cpu.chains import costs

EXAMPLES = int(os.environ.get("ONNXJIT_TEST_GRAPHS", "80"))


def assert_agree(actual, expected):
    # Values are near 1, but a difference of two may be much smaller than its rounding error.
    assert_close(actual, expected, 1e-4, floor=1)


def resized(feed, session, random):
    """The feed with each named size changed, which the graph may or may not allow."""
    sizes, result = {}, {}
    for port in session.get_inputs():
        array = feed[port.name]
        for axis, dim in enumerate(port.shape):
            if isinstance(dim, str):
                size = array.shape[axis]
                new = sizes.setdefault(
                    dim, random.choice((size, size, size, 1, size + 1, 2 * size))
                )
                array = array.take(np.arange(new), axis, mode="wrap")
        result[port.name] = array
    return result


def check_graph(random, steps, split=False):
    grower = Grower(random)
    model = grower.model(steps)
    providers = None
    if split:
        operators = sorted({node.op_type for node in model.graph.node})
        excluded = random.sample(operators, random.randint(0, len(operators) // 2))
        options = {"exclude_ops": excluded, "queues": random.randint(1, 4)}
        providers = [(OPENCL, options), (CPU, {"queues": random.randint(1, 2)})]
    session, expected = load(model, providers=providers), unfused_result(model, grower.feed)
    assert_agree(run(session, **grower.feed), expected)
    assert_agree(expected, onnxruntime_result(model, grower.feed))

    other = resized(grower.feed, session, random)
    try:
        expected = unfused_result(model, other)
    except onnxjit.Error:
        with pytest.raises(onnxjit.Error):
            run(session, **other)
    except IndexError:
        pass  # a slice may drop the element, and its check with it
    else:
        assert_agree(run(session, **other), expected)


def test_random_graphs(any_target, monkeypatch, pytestconfig):
    monkeypatch.setattr(costs, "_cost_by_rows", lambda _: 0)  # so that every chain is taken
    on_device = any_target in GPUS
    fewer = 5 if pytestconfig.getoption("--on") else 10  # drivers compile slowly

    @settings(max_examples=EXAMPLES // (fewer if on_device else 1 if any_target == "cpu" else 2))
    @given(random=st.randoms(use_true_random=True), steps=st.integers(2, 14))
    def check(random, steps):
        check_graph(random, steps, split=on_device and random.random() < 0.5)

    check()


def in_float32(grower, steps):
    model = grower.model(steps)
    return model, grower.feed, onnxruntime_result(model, grower.feed), 1e-4


def in_functions(grower, steps):
    model, *rest = in_float32(grower, steps)
    return with_functions(model, grower.random), *rest


def in_float16(grower, steps):
    """The results are those of float32 on the same numbers, rounded once."""
    given = grower.model(steps), grower.feed
    results = onnxruntime_result(*with_floats_as(*given, np.float16, np.float32))
    return *with_floats_as(*given, np.float16), [x.astype(np.float16) for x in results], 1e-3


def in_8_bits(grower, steps):
    return *in_float32(grower, steps)[:3], 0


SMALL = {"map", "rows", "matmul", "conv", "depthwise", "pool", "attention"}
QUANTIZED = SMALL - {"rows", "attention"}
FORMS = {
    "functions": (Grower, in_functions, SMALL),
    "float16": (Grower, in_float16, SMALL),
    "quantized": (QuantizedGrower, in_8_bits, QUANTIZED),
    "large": (LargeGrower, in_float32, SMALL | {"band", "chain", "winograd"}),
    "large-float16": (LargeGrower, in_float16, SMALL | {"band", "chain", "winograd"}),
    "large-quantized": (LargeQuantizedGrower, in_8_bits, QUANTIZED | {"band", "chain"}),
}
"""Each form's graphs, and the engines that they must reach on the CPU."""


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(form, cpu_and_gpu, record_property, monkeypatch):
    grower, prepare, wanted = FORMS[form]
    device = cpu_and_gpu
    count = EXAMPLES // (2 if device == "cpu" else 20) // (2 if "large" in form else 1)
    reached = collections.Counter()
    for seed in range(count):
        monkeypatch.setattr(costs, "_LAYER", [1e12, -1e12][seed % 2])  # apart, or in chains
        random = Random(f"{form} {seed}")
        model, feed, expected, tolerance = prepare(grower(random), random.randint(2, 10))
        if "float16" in form and device.startswith("cuda"):
            tolerance = 2e-2  # tensor cores read rounded operands
        try:
            assert_close(run(session := load(model), **feed), expected, tolerance, floor=1)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
        reached.update(set(engines(session)))
    record_property("engines", (f"{form} on {device}", count, dict(reached)))
    assert device != "cpu" or wanted <= reached.keys()
