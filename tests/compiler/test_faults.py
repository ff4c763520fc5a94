"""A bug of the compiler makes the nodes that it hits slower, with one warning, and still right."""

import dataclasses

import microsoft_cases
import numpy as np
import pytest
from support import Net, assert_close, engines, load, normal, onnxruntime_result, run

from onnxjit.compiler import driver
from onnxjit.compiler.families import cpu_library
from onnxjit.compiler.frontend.registry import OPERATORS
from onnxjit.compiler.fusion import fuse
from onnxjit.compiler.kernels import module
from onnxjit.compiler.kernels.cpu import stencil
from onnxjit.compiler.kernels.cpu.chains import by_rows, costs
from onnxjit.compiler.kernels.cpu.gemm import block as gemm
from onnxjit.compiler.kernels.gpu import stencil as gpu_stencil
from onnxjit.compiler.kernels.gpu.gemm import epilogue as gpu_epilogue
from onnxjit.compiler.passes import simplify
from onnxjit.errors import Fail

FEED = {"x": normal(2, 4, 9, 8)}


def network():
    net = Net()
    y = net.Conv(net.input("x", ["n", 4, "h", 8]), normal(12, 4, 1, 1), normal(12), name="widen")
    y = net.Conv(net.Relu(y), normal(12, 1, 3, 3), group=12, pads=[1] * 4, name="depthwise")
    y = net.Conv(y, normal(8, 6, 2, 3) / 40, group=2, dilations=[2, 1], pads=[1, 0, 2, 1])
    y = net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 1], pads=[1, 0, 0, 1], name="pool")
    rows = net.Transpose(net.Reshape(y, [0, 8, -1]), perm=[0, 2, 1])
    scores = net.MatMul(rows, net.Transpose(rows, perm=[0, 2, 1]), name="scores")
    mixed = net.MatMul(net.Softmax(scores, name="softmax"), rows, name="mix")
    net.Tanh(
        net.MatMul(normal(20, 8) / 4, net.Transpose(mixed, perm=[0, 2, 1]), name="last"),
        name="tanh",
    )
    return net.model()


def broken(*_, **__):
    raise AssertionError("a planted bug")


def recovered(model=None, feed=FEED):
    """The engines of a session that warned once and is right, and the warning."""
    model = model or network()
    with pytest.warns(RuntimeWarning, match="The compiler failed") as caught:
        session = load(model, strict=False)
        results = run(session, **feed)
    assert_close(results, onnxruntime_result(model, feed), 1e-4)
    (warning,) = (str(one.message) for one in caught if "not run on" not in str(one.message))
    assert "a planted bug" in warning
    return engines(session), warning


@pytest.fixture(autouse=True)
def compiler_bugs_are_errors(monkeypatch):
    """Replaces the fixture that turns recovery off in all other tests."""
    monkeypatch.setattr(costs, "_LAYER", -1e9)  # so that small images make bands too
    cpu_library._place_of.cache_clear()


def test_a_failing_engine_leaves_the_other_nodes_fused(monkeypatch):
    monkeypatch.setattr(by_rows, "WindowStage", broken)
    used, warning = recovered()
    assert "band" not in used and {"depthwise", "attention"} <= set(used)
    assert "'widen'" in warning and "'depthwise'" in warning and "'scores'" not in warning


def test_a_kernel_that_cannot_be_written_is_traced_to_its_nodes(monkeypatch):
    monkeypatch.setattr(by_rows.BatchStage, "writer", broken)
    used, warning = recovered()
    assert "attention" not in used and {"band", "matmul"} <= set(used)
    assert "'softmax'" in warning and "'widen'" not in warning


def test_contractions_and_windows_run_without_their_engines(monkeypatch, any_device):
    monkeypatch.setattr(gemm.Gemm, "plan", broken)
    monkeypatch.setattr(gpu_epilogue.Epilogue, "plan", broken)
    monkeypatch.setattr(stencil, "plan", broken)
    monkeypatch.setattr(gpu_stencil, "launch", broken)
    assert set(recovered()[0]) == {"map", "rows"}


def test_quantized_contractions_run_without_their_engine(monkeypatch):
    monkeypatch.setattr(gemm.Gemm, "plan", broken)
    net, random = Net(), np.random.default_rng(0)
    codes = random.integers(0, 256, (6, 2, 8), np.uint8)
    sizes = {"K": 32, "N": 6, "bits": 4, "block_size": 16, "domain": "com.microsoft"}
    wide = net.MatMulNBits(net.input("x", ["n", 32]), codes, normal(12), **sizes)
    exact = net.MatMulInteger(net.input("a", ["n", 8], np.uint8), codes[:, 0].T // 2, np.uint8(3))
    used, _ = recovered(net.model(wide, exact), {"x": normal(3, 32), "a": codes[:3, 1]})
    assert not {"matmul", "decoding_matmul"} & set(used)


def test_experts_run_without_their_engine(monkeypatch):
    monkeypatch.setattr(gemm.Gemm, "plan", broken)
    used, _ = recovered(*microsoft_cases.quantized_experts(4, k=2).model(symbolic=False))
    assert not {"matmul", "decoding_matmul"} & set(used)


def test_a_failing_fusion_is_left_out(monkeypatch):
    joined = fuse._Fuser._joined

    def join(self, node, *rest):
        return broken() if node.origin.name == "tanh" else joined(self, node, *rest)

    monkeypatch.setattr(fuse._Fuser, "_joined", join)
    used, warning = recovered()
    assert {"band", "attention"} <= set(used) and "'tanh'" in warning


def test_a_failing_rewrite_is_left_out(monkeypatch):
    monkeypatch.setattr(simplify, "_merged_axes", broken)
    assert "band" in recovered()[0]


def test_a_node_whose_lowering_fails_becomes_a_host_task(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Tanh", dataclasses.replace(OPERATORS["Tanh"], function=broken))
    used, warning = recovered()
    assert used[-1] == "reference" and "attention" in used and "node 'tanh'" in warning


def test_a_node_that_no_kernel_can_compute_becomes_a_host_task(monkeypatch):
    function = module.ModuleBuilder.function
    monkeypatch.setattr(
        module.ModuleBuilder,
        "function",
        lambda self, launch, nodes: broken() if "tanh" in nodes else function(self, launch, nodes),
    )
    used, warning = recovered()
    assert used[-1] == "reference" and "attention" in used and "'tanh'" in warning


def test_a_bug_in_no_node_makes_the_whole_model_plain(monkeypatch):
    monkeypatch.setattr(driver, "push_down_slices", broken)
    used, warning = recovered()
    assert not {"band", "attention"} & set(used) and "whole model" in warning


def test_a_bug_with_no_way_around_is_an_error(monkeypatch):
    monkeypatch.setattr(driver, "place", broken)
    with pytest.raises(Fail, match=r"The compiler failed with .*a planted bug"):
        load(network(), strict=False)


def test_strict_makes_it_an_error_also_from_the_cache(monkeypatch, tmp_path, compiles):
    monkeypatch.setenv("ONNXJIT_CACHE", str(tmp_path))
    monkeypatch.setattr(by_rows, "WindowStage", broken)
    for expected in (1, 2):
        with pytest.raises(Fail, match=r"nodes 'widen', .*a planted bug"):
            load(network(), strict=True)
        assert len(compiles) == expected
        recovered()
    assert len(compiles) == 2
