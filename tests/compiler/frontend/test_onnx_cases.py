"""ONNX's own node tests, for every case whose operators all have a lowering."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from support import load

from onnxjit.compiler.frontend.lower import has_lowering

DIFFERENT = {
    r"averagepool_3d.*large_count_include_pad_is_1_ceil_mode_is_True": "counts the overhang",
    r"training_dropout(_default)?(_mask)?$": "random numbers",
    r"logsoftmax_small_log_probability_float16.*_expanded": "expects unrounded float16 steps",
}
ON_HOST = {
    r"cast.*(FLOAT8|FLOAT4|FLOAT6|INT4|INT2|E8M0|e8m0|STRING)": "types that kernels do not take",
    r"equal_string|identity_(sequence|opt)": "values that are not numeric tensors",
    r"training": "training modes",
    r"maxpool_with_argmax": "the second output",
    r"mod_.*float": "the remainder of floats",
    r"resize_.*(antialias|tf_crop|not_larger|not_smaller)": "rare modes",
}
SHARDS = 8


@functools.cache
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = collect_testcases(None)
    return {
        case.name: case
        for case in every
        if all(map(has_lowering, case.model.graph.node)) and case.model.opset_import[0].version >= 7
    }


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def run_case(case):
    """Returns whether it was wholly compiled."""
    session = load(case.model, strict=False, quiet=True)
    for inputs, outputs in case.data_sets:
        feed = {port.name: plain(x) for port, x in zip(session.get_inputs(), inputs, strict=True)}
        for got, wanted in zip(session.run(None, feed), map(plain, outputs), strict=True):
            if not isinstance(wanted, np.ndarray):
                np.testing.assert_equal(got, wanted)
                continue
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(wanted.dtype.name, 0))
            got, wanted = (x.astype(np.float64) for x in (got, wanted))
            np.testing.assert_allclose(got, wanted, rtol=rtol, atol=max(case.atol, 2e-6))
    return all(task.device != "host" for task in session.explain().tasks)


def listed(name, table):
    return any(re.search(pattern, name) for pattern in table)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard):
    assert len(cases()) > 1300
    problems = {}
    for name in sorted(cases())[shard::SHARDS]:
        try:
            if not listed(name, DIFFERENT) and not (
                run_case(cases()[name]) or listed(name, ON_HOST)
            ):
                problems[name] = "ran on the host"
        except Exception as error:
            problems[name] = repr(error)[:300]
    assert not problems
