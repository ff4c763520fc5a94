"""Files that are no model, models past the limits, and feeds that are too long."""

import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper
from support import Net, load, normal, run

import onnxjit
from onnxjit.compiler.frontend.loading import limits
from onnxjit.compiler.frontend.ops import control
from onnxjit.compiler.frontend.signals import Unsupported

CAUSES = ("empty", "truncated", "LFS", "HTML", "zip")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
PAGE = b"\n<!DOCTYPE html>\n<html><body>404</body></html>"


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", "")
    return content.getvalue()


def dense():
    net = Net()
    net.MatMul(net.input("x", [1, 40]), normal(40, 40))
    return net.model()


def refusal(model):
    with pytest.raises(onnxjit.Error) as caught:
        onnxjit.InferenceSession(model)
    return str(caught.value).replace(str(getattr(model, "parent", "\0")), "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (POINTER, "LFS"),
        (PAGE, "HTML"),
        (zipped(), "zip"),
        (pickle.dumps({}, 2), "PyTorch"),
        (b"\x14\0\0\0ORTM", ".ort"),
        (b'\x10\0\0\0\0\0\0\0{"a":1}', "safetensors"),
        (b"just some words", "not an ONNX model"),
    ],
    ids=range(8),
)
def test_a_file_gets_its_one_cause(content, cause, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(content)
    for message in map(refusal, (path, content)):
        assert cause in message and {word for word in CAUSES if word in message} <= {cause}


def test_a_model_that_is_cut_anywhere_is_called_truncated():
    whole = dense().SerializeToString()
    for end in (*range(1, 40), *range(len(whole) - 60, len(whole))):
        assert "it is truncated" in refusal(whole[:end]), end


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "beside the model"),
        (b"", "empty"),
        (b"\0" * 99, "truncated"),
        (POINTER, "LFS"),
        (PAGE, "HTML"),
    ],
    ids=range(5),
)
def test_external_data_gets_its_one_cause(content, cause, tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (data := tmp_path / "m.data").unlink()
    if content is not None:
        data.write_bytes(content)
    message = refusal(path)
    assert "m.data" in message and cause in message
    assert {word for word in CAUSES if word in message} <= {cause}


def calling(bodies):
    """A model that calls `f0`, where each function calls those that it lists."""
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    net = Net()
    net.f0(net.input("x", [1]), domain="own")
    model = net.model()
    for number, callees in enumerate(bodies):
        nodes = [
            helper.make_node(f"f{n}", [f"v{i}"], [f"v{i + 1}"], domain="own")
            for i, n in enumerate(callees)
        ]
        nodes.append(helper.make_node("Neg", [f"v{len(callees)}"], ["y"]))
        model.functions.append(
            helper.make_function("own", f"f{number}", ["v0"], ["y"], nodes, opsets)
        )
    return model


def test_functions_that_expand_without_end_are_refused():
    assert "250,000 nodes" in refusal(calling([[n + 1] * 9 for n in range(15)] + [[]]))
    assert "calls itself" in refusal(calling([[1], [0]]))
    assert run(load(calling([[1, 1], []])), x=np.float32([2]))[0] == -2


def test_subgraphs_nest_up_to_the_limit():
    def nested(depth):
        node = helper.make_node("Neg", ["x"], ["y0"])
        for level in range(depth):
            inner = helper.make_graph([node], "then", [], [onnx.ValueInfoProto(name=f"y{level}")])
            other = helper.make_graph([], "else", [], [onnx.ValueInfoProto(name="x")])
            node = helper.make_node(
                "If", ["on"], [f"y{level + 1}"], then_branch=inner, else_branch=other
            )
        net = Net()
        net.input("x", [1]), net.constant(np.array(True), "on"), net.graph.node.append(node)
        return net.model()

    assert run(load(nested(limits.DEEPEST)), x=np.float32([2]))[0] == -2
    assert "limit" in refusal(nested(limits.DEEPEST + 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda net: net.Neg(net.input("y", [1] * 33)),
        lambda net: net.Neg(net.input("y", [2**31, 2**31, 4])),
        lambda net: net.Reshape("x", [1] * 99),
        lambda net: net.ConstantOfShape([2**32, 2**32]),
        lambda net: net.Tile("x", [2**62]),
        lambda net: net.Expand("x", net.ReduceMax(net.Range(0, 2**33, 1))),
    ],
)
def test_tensors_past_the_limits_are_refused(build):
    net = Net()
    net.input("x", [1])
    build(net)
    assert "limit" in refusal(net.model())


@pytest.mark.parametrize("form", ["sliced", "counted"])
def test_a_text_that_is_too_long_names_its_input_and_the_limit(form):
    net = Net()
    ids = net.input("input_ids", ["batch", "tokens"], np.int64)
    length = net.Shape(ids, start=1)
    places = net.Range(0, net.Squeeze(length), 1)
    if form == "sliced":
        places = net.Slice(np.arange(512)[None], [0], length, [1])
    net.Add(net.Gather(normal(9, 4), ids), net.Gather(normal(512, 4), places))
    session = net.session()
    with pytest.raises(onnxjit.Error, match=r"'input_ids' is too long.* 600 .*limit is 512"):
        run(session, input_ids=np.ones((2, 600), np.int64))
    assert run(session, input_ids=np.ones((2, 512), np.int64))[0].shape == (2, 512, 4)
    with pytest.raises(onnxjit.Error, match="index 9 is out of range"):
        run(session, input_ids=np.full((2, 20), 9))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y = Trilu(x, two)", "shape"),
        ("y = RNN <hidden_size = 2, layout = 1> (x, x, x)", "rank 3"),
        ("y = Loop <body = 1> (one, on, x)", "body"),
        ("y = If <then_branch = g () => (float[1] a) { a = Neg(x) }> (on)", "else_branch"),
        (
            "w = Reshape(x, four)\n y = ConvTranspose <dilations = [2147483648, 4096]> (w, w)",
            "limit|memory",
        ),
        (
            'y = TfIdfVectorizer <mode = "TF", max_gram_length = 1, min_gram_length = 1, '
            "max_skip_count = 0, ngram_counts = [0], pool_int64s = [1], "
            "ngram_indexes = [4611686018427387904]> (two)",
            "limit",
        ),
        (
            'y = TfIdfVectorizer <mode = "TF", max_gram_length = 1, min_gram_length = 1, '
            "max_skip_count = 0, ngram_counts = [0, 4611686018427387904], pool_int64s = [1], "
            "ngram_indexes = [0]> (two)",
            "pool of 1",
        ),
    ],
    ids=range(7),
)
def test_malformed_nodes(text, words):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]> bad (float[2, 2] x) => (float[] y)
        <int64[2] two = {{6, 7}}, int64[4] four = {{1, 1, 2, 2}},
         int64 one = {{1}}, bool on = {{1}}> {{ {text} }}"""
    )
    with pytest.raises(onnxjit.Error, match=words) as caught:
        run(load(model, strict=False, quiet=True), x=normal(2, 2))
    assert "report" not in str(caught.value)


def test_a_definition_whose_scan_cannot_be_compiled_is_a_host_task(monkeypatch):
    def refuse(*_):
        raise Unsupported("it interrupts a loop")

    monkeypatch.setattr(control, "repeat", refuse)
    monkeypatch.setattr(control, "while_loop", refuse)
    net, x = Net(29), normal(2, 3, 4)
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    net.LinearAttention(*[net.input("x", x.shape)] * 3, outputs=2, **heads)
    with pytest.warns(RuntimeWarning, match="its definition"):
        assert run(load(net.model(), strict=False), x=x)[0].shape == x.shape


OUT_OF_MEMORY = """
import re, resource, sys
import numpy as np, onnxjit
import onnxjit.execution.compiling

used = int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
outcomes = set()
for spare in range(2 << 20, 200 << 20, 3 << 20):
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
    try:
        onnxjit.InferenceSession(sys.argv[1])
        break
    except onnxjit.Error as error:
        outcomes.add(str(error))
print(outcomes, spare < 197 << 20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads its address space from /proc")
def test_compiling_with_too_little_memory_is_an_error(tmp_path):
    net = Net()
    net.Softmax(net.Conv(net.input("x", [1, 8, "h", "w"]), normal(8, 8, 3, 3)))
    onnx.save(net.model(), tmp_path / "m.onnx")
    command = [sys.executable, "-c", OUT_OF_MEMORY, tmp_path / "m.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.strip() == "{'Out of memory while loading the model.'} True", done.stderr
