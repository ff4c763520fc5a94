"""The user's own operators, and dumps."""

import ctypes
import math
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import CPU, OPENCL, Net, assert_close, engines, load, normal, run

import onnxjit
from onnxjit import register_op
from onnxjit.api.state import state_of
from onnxjit.execution import custom_ops


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Under Wine there is no compiler, so `make test-windows` builds the DLL beforehand."""
    if built := os.environ.get("ONNXJIT_TEST_LIBRARY"):
        return Path(built).absolute()
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    flags += ["-I", onnxjit.get_include(), *["-Wl,--export-all-symbols"] * (os.name == "nt")]
    path = tmp_path_factory.mktemp("ops") / "libops.so"
    subprocess.run(["cc", *flags, Path(__file__).with_name("ops.c"), "-o", path], check=True)
    return path


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(custom_ops, "_registered", {})


def sandwich(times=1, **attributes):
    net = Net()
    y = net.Mul(net.Transpose(net.input("x", ["n", 3])), 2.0)
    for i in range(times):
        y = net.Own(y, domain="my.domain", name=f"own{i}", **attributes)
    net.Add(y, 1.0)
    return net


def test_a_native_operator_starts_from_zeros_and_runs_on_the_cpu(library, any_device, compiles):
    register_op("my.domain", "Own", library=library, symbol="accumulate")
    session = sandwich(2).session()
    for n in (5, 5, 1, 1001):
        x = np.abs(normal(n, 3))
        assert_close(run(session, x=x), [2 * x.T + 1])
    assert [t.device for t in session.explain().tasks if t.engine == "native"] == ["cpu"] * 2
    assert len(compiles) == 1 and run(session, x=normal(0, 3))[0].shape == (3, 0)


def test_native_operators_are_called_from_the_replay_loop(library):
    register_op("my.domain", "Own", library=library, symbol="accumulate")
    session = sandwich(3).session()
    (segment,) = state_of(session).variants.latest.plan.segments
    assert segment.is_native and "native" in [task.engine for task in segment.tasks]


@pytest.mark.real_memory
def test_a_status_names_the_node_and_stops_what_follows(library, any_device):
    register_op("my.domain", "Own", library=str(library), symbol="accumulate")
    session, calls = sandwich(3).session(), ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "calls")
    for _ in range(2):
        calls.value = 0
        with pytest.raises(onnxjit.Error, match=r"'own0' \(my.domain.Own\) failed.*returned -7"):
            run(session, x=-np.ones((2, 3), np.float32))
        assert calls.value == 1
        assert run(session, x=np.ones((1, 3), np.float32))[0].tolist() == [[3]] * 3


def test_the_block_is_packed_as_documented(library):
    register_op("my.domain", "Own", library=library, symbol="record")
    net, x = Net(), normal(2, 3)
    net.Own(net.input("x", ["n", 3]), "", "x", domain="my.domain", note="é" * 200)
    (y,) = net.session().run(None, {"x": x})
    block = bytes((ctypes.c_ubyte * 4096).in_dll(ctypes.CDLL(str(library)), "last_block"))
    length, count, extension, where, *addresses, size = struct.unpack_from("=IIIQ4QI", block)
    assert (count, addresses) == (4, [x.ctypes.data, 0, x.ctypes.data, y.ctypes.data])
    assert length == 56 + size and onnx.NodeProto.FromString(block[56:length]) == net.graph.node[0]
    assert where and extension == 8 * (3 + 4 + 2 + 4 + 4) and not y.any()


def test_the_header_reads_tensors_and_attributes(library):
    register_op(
        "my.domain",
        "Own",
        library=library,
        symbol="describe",
        outputs=lambda *_: [None, ((18,), "f8")],
    )
    net = Net()
    attributes = {
        "count": -5,
        "zero": 0,
        "ratio": 0.25,
        "mode": "AB",
        "axes": [1, 300, 2],
        "scales": [1.0, -2.5],
    }
    net.Own(
        net.input("x", ["n", 3]), "", 7, domain="my.domain", outputs=2, name="own", **attributes
    )
    net.graph.node[0].output[0] = ""
    (y,) = run(net.session("own:1"), x=normal(2, 3))
    assert y.tolist() == [3, 2, 1206, 0, 7001, 0, 3, 1, -5, 0, 9, 0.25, 9, 67, 3, 300, 2, -2.5]


def test_a_python_operator_gets_the_attributes_that_it_asks_for(any_device):
    kept = []

    def own(x, factor, shift=0.5):
        kept.append(x)
        x *= factor
        return x + shift

    register_op("my.domain", "Own", own)
    session = sandwich(2, factor=3.0, unused="text").session()
    register_op("my.domain", "Own", np.negative)
    for n in (4, 0, 9):
        assert_close(run(session, x=normal(n, 3)), [(6 * normal(n, 3).T + 0.5) * 3 + 1.5])
    assert_close(kept[:1], [6 * normal(4, 3).T])
    assert engines(session).count("python") == 2
    assert_close(run(sandwich(factor=1.0).session(), x=normal(2, 3)), [1 - 2 * normal(2, 3).T])


def test_a_registered_operator_replaces_a_standard_one():
    register_op("", "Relu", np.abs)
    net = Net()
    net.Relu(net.input("x", [2]))
    assert run(net.session(), x=np.float32([-1, 2]))[0].tolist() == [1, 2]


def test_several_results_absent_inputs_and_strings(any_device):
    def own(x, absent, words):
        assert absent is None
        return x.sum(0), np.zeros(1), np.int32(len("".join(words)))

    def rule(x, absent, words):
        return [(x.shape[1:], x.dtype), ((1,), float), ((), np.int32)]

    register_op("my.domain", "Own", own, outputs=rule)
    net = Net()
    words = net.input("words", [2], object)
    total, _, count = net.Own(net.input("x", ["n", "m"]), "", words, domain="my.domain", outputs=3)
    session = net.session(net.Neg(total), count, total)
    results = session.run(None, {"x": normal(3, 5), "words": np.array(["ab", "cde"], object)})
    assert_close(results, [-normal(3, 5).sum(0), np.array(5, np.int32), normal(3, 5).sum(0)])


@pytest.mark.parametrize(
    ("size", "most_compiles"),
    [
        (lambda n: (2 * n + 1) // 3 + n % 2, 1),
        (lambda n: np.int64(2) * n - 1, 1),
        (lambda n: math.prod((n, n)), 1),
        (lambda n: max(n, 6), 2),
        (lambda n: 1 if n == 7 else n, 2),
        (lambda n: {7: 1}.get(n, 2), 6),
        (lambda n: math.ceil(n / 2), 6),
        (lambda n: len(range(n)) + n.bit_length(), 6),
        (lambda n: int(np.prod((n, 2))), 6),
    ],
)
def test_a_shape_rule_may_do_anything_with_open_sizes(size, most_compiles, compiles):
    def rule(x, dtype):
        return (size(x.shape[0]),), dtype

    register_op("my.domain", "Own", lambda x: np.ones(size(len(x)), "f4"), outputs=rule)
    net = Net()
    net.ReduceSum(net.Own(net.input("x", ["n"]), domain="my.domain", dtype="float32"))
    session = net.session()
    assert [run(session, x=normal(n))[0].item() for n in (9, 3, 7, 8, 2)] == list(
        map(size, (9, 3, 7, 8, 2))
    )
    assert len(compiles) <= most_compiles


@pytest.mark.parametrize(
    ("function", "rule", "words"),
    [
        (lambda x: 1 / 0, None, "'own0'.*raised ZeroDivisionError"),
        (lambda x: x[0], None, r"'own0'.*float32\[3, 2\].*returned float32\[2\]"),
        (lambda x: x.astype(float), None, "returned float64"),
        (lambda x: None, None, "returned NoneType"),
        (lambda x: (), None, "1 outputs, but its function returned 0"),
        (abs, lambda x: x.shape[5], "'own0'.*shape rule raised IndexError"),
        (abs, lambda x: x.shape, "'own0'.*must give a"),
        (abs, lambda x: ((1.5,), "f4"), "must give a"),
        (abs, lambda x: ((1,), str), "must give a"),
        (abs, lambda x: ((x.shape[1] - 5,), "f4"), r"input 'x'.*gives the shape \[-3\]"),
        (abs, lambda x: [], "does not describe them all"),
    ],
)
def test_a_faulty_operator_is_named(function, rule, words):
    register_op("my.domain", "Own", function, outputs=rule)
    with pytest.raises(onnxjit.Error, match=words):
        run(sandwich().session(), x=normal(2, 3))


@pytest.mark.real_memory
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("providers", [[(OPENCL, {"queues": 3})], [(CPU, {"queues": 3})]])
def test_a_failure_between_queues_leaves_the_session_usable(providers, error):
    def own(x):
        if x.min() > 0:
            raise error("on purpose")
        return x

    register_op("my.domain", "Own", own)
    net, w = Net(), normal(8, 8)
    x = net.input("x", ["n", 8])
    net.Add(net.MatMul(net.Own(x, domain="my.domain"), w), net.MatMul(net.MatMul(x, -w), w))
    session = net.session(providers=providers)
    for _ in range(3):
        with pytest.raises(onnxjit.Error if error is ValueError else error, match="on purpose"):
            run(session, x=np.ones((5, 8), np.float32))
        assert_close(run(session, x=normal(5, 8)), [normal(5, 8) @ (w - w @ w)])


def test_bad_registrations(library):
    for arguments, words in (
        ({}, "either function="),
        ({"library": library}, "either function="),
        ({"function": abs, "library": library, "symbol": "record"}, "either function="),
        ({"function": 3}, "must be a function"),
        ({"library": "libabsent.so", "symbol": "f"}, "Cannot load the library 'libabsent.so'"),
        ({"library": __file__, "symbol": "f"}, "Cannot load the library"),
        ({"library": library, "symbol": "absent"}, "no symbol 'absent'"),
    ):
        with pytest.raises(onnxjit.Error, match=words):
            register_op("my.domain", "Own", **arguments)
    with pytest.raises(onnxjit.Error, match=r"my\.domain\.Own.*register_op"):
        sandwich().session()


def test_dumps_show_tensors_that_fusion_would_hide(any_device, tmp_path):
    net, w, bias = Net(), normal(5, 4), normal(4)
    y = net.MatMul(net.Transpose(net.input("x", [5, "n"])), w, name="../../product")
    net.Relu(net.Add(y, bias, name="/product/"))
    session = net.session(dump_nodes=["../../product", "/product/"], dump_dir=tmp_path / "new")
    for x in (normal(5, 3), normal(5, 7)):
        assert_close(run(session, x=x), [np.maximum(x.T @ w + bias, 0)])
    expected = {"0-product-input0": x.T, "0-product-input1": w, "0-product-output0": x.T @ w}
    expected |= {
        "1-product-input0": x.T @ w,
        "1-product-input1": bias,
        "1-product-output0": x.T @ w + bias,
    }
    files = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert files == [tmp_path / "new" / f"{name}.npy" for name in expected]
    assert_close(list(map(np.load, files)), list(expected.values()))


def test_a_host_task_can_be_dumped(tmp_path):
    net = Net()
    net.SplitToSequence(net.input("x", [2, 3]), name="split")
    run(
        net.session(dump_nodes=["split"], dump_dir=tmp_path, strict=False, quiet=True),
        x=normal(2, 3),
    )
    assert_close([np.load(tmp_path / "0-split-output0-1.npy")], [normal(2, 3)[1:]])


def test_the_inputs_of_a_node_that_fails_are_dumped(tmp_path):
    register_op("my.domain", "Own", lambda x: 1 / 0)
    with pytest.raises(onnxjit.Error, match="ZeroDivisionError"):
        run(sandwich().session(dump_nodes=["own0"], dump_dir=tmp_path), x=normal(2, 3))
    assert_close([np.load(path) for path in tmp_path.iterdir()], [2 * normal(2, 3).T])


def test_bad_dump_options(tmp_path):
    net = Net()
    net.Neg(net.input("x", [1]), name="neg")
    (file := tmp_path / "file").touch()
    for options, words in (
        ({"dump_nodes": ["nope"]}, r"names \['nope'\]"),
        ({"dump_nodes": [1]}, "list of node names"),
        ({"dump_nodes": ["neg"], "dump_dir": 3}, "must be a path"),
        ({"dump_nodes": ["neg"], "dump_dir": file}, "Cannot dump"),
    ):
        with pytest.raises(onnxjit.Error, match=words):
            run(load(net.model(), **options), x=normal(1))
