"""All of ONNX's own node tests. Each must pass under `strict`, unless it is listed here."""

import collections
import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import support
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator
from support import load

import onnxjit

DIFFERENT = {
    r"averagepool_3d.*large_count_include_pad_is_1_ceil_mode_is_True": "counts the overhang",
    r"training_dropout(_default)?(_mask)?$|bernoulli": "random numbers",
}
NEAR = {
    r"small_log_probability_float(32|64).*expanded(_ver18)?$": "1 + 3e-8 rounds to 1",
    r"dft_inverse(_opset19)?$": "2e-7 in place of 0",
    r"loop16_seq_none": "the runner cannot compare a scalar in a sequence",
}
"""ONNX's runner rejects these, so they are held to `NEAR_ENOUGH` in place of their own `atol`."""
NEAR_ENOUGH = 2e-6
ON_HOST = {
    r"image_decoder": "image files",
    r"adagrad|adam|momentum|flexattention(?!.*expanded)": "preview domains",
    r"loop13_seq|loop16_seq_none": "a sequence whose elements differ in rank",
    r"mean_integer": "a mean of int64",
    r"dequantizepacked": "GGUF's formats",
}
ON_TENSOR_CORES = r"^test_attention.*fp16"
"""ONNX's answers for these are up to 1.4 units in the last place off, and tensor cores round
elsewhere. So on CUDA they are compared with the float64 result, at their own tolerance."""
SHARDS = 8


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases(None)}


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_matches(got, wanted, case):
    if not listed(case.name, NEAR):
        Runner.assert_similar_outputs(wanted, got, case.rtol, case.atol)
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_matches(*pair, case)
    else:
        np.testing.assert_allclose(got, wanted, case.rtol, NEAR_ENOUGH, strict=True)


def in_float64(case, feed):
    model = cases()[case.name.removesuffix("_expanded")].model
    wide = {name: x.astype(np.float64) if x.dtype == np.float16 else x for name, x in feed.items()}
    return [x.astype(np.float16) for x in ReferenceEvaluator(model).run(None, wide)]


def run_case(case):
    """Returns whether it ran wholly compiled, as `strict` demands."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = load(case.model, strict=False)
        for inputs, outputs in case.data_sets:
            feed = {x.name: plain(v) for x, v in zip(session.get_inputs(), inputs, strict=True)}
            if "CUDA" in str(support.PROVIDERS) and re.search(ON_TENSOR_CORES, case.name):
                outputs = in_float64(case, feed)
            assert_matches(session.run(None, feed), list(map(plain, outputs)), case)
    return not any("host tasks" in str(warning.message) for warning in caught)


def listed(name, table):
    return any(re.search(pattern, name) for pattern in table)


def expected_outcome(name):
    tables = {"differs": DIFFERENT, "on the host": ON_HOST}
    return next((outcome for outcome, table in tables.items() if listed(name, table)), "strict")


def outcome(case):
    try:
        return "strict" if run_case(case) else "on the host", ""
    except (AssertionError, onnxjit.Error) as error:
        return "differs" if isinstance(error, AssertionError) else "refused", str(error)[:300]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard):
    problems = {}
    for name in sorted(cases())[shard::SHARDS]:
        got, why = outcome(cases()[name])
        if got != expected_outcome(name) and not (got == "strict" and "bernoulli" in name):
            problems[name] = got, why
    assert not problems


def test_the_manual_has_the_totals():
    near = {name for name in cases() if listed(name, NEAR)}
    counts = collections.Counter(map(expected_outcome, cases().keys() - near))
    page = " ".join((Path(__file__).parents[3] / "docs/operators.md").read_text().split())
    assert (
        f"Of ONNX's {len(cases()):,} node tests, {counts['strict'] + counts['on the host']:,} pass "
        f"by its own runner's comparison, {counts['strict']:,} of them under `strict`. The other "
        f"{len(near) + counts['differs']} are"
    ) in page
