"""The service's messages and batches."""

import gzip
import json
import zlib

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from support import Net, assert_close, normal
from tritonclient.utils import np_to_triton_dtype

import onnxjit
from onnxjit.api.state import state_of
from onnxjit.serving import batching, http, protocol, responses
from onnxjit.serving.rules import Rules, served_outputs

NUMBERS = [f"{kind}{size}" for kind in "iuf" for size in (1, 2, 4, 8) if (kind, size) != ("f", 1)]


def request(**changes):
    tensor = {"name": "x", "shape": [2], "datatype": "INT8", "data": [1, 2]} | changes
    return json.dumps({"inputs": [tensor]}).encode()


def binary(content, size=None, **changes):
    size = len(content) if size is None else size
    head = request(parameters={"binary_data_size": size}, **{"data": None} | changes)
    return head + content, str(len(head))


@pytest.mark.parametrize("in_binary", [False, True])
@pytest.mark.parametrize("dtype", [*NUMBERS, "?", "O"])
def test_what_tritonclient_sends_comes_back_to_it(dtype, in_binary):
    array = np.array([["", "é\0"], ["a", "b"]], "O") if dtype == "O" else np.eye(2, 3, dtype=dtype)
    given = triton.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
    given.set_data_from_numpy(array, in_binary)
    wanted = [triton.InferRequestedOutput("x", in_binary)]
    body, length = triton.InferenceServerClient.generate_request_body([given], wanted, "7")
    asked = protocol.read_request(body, length and str(length))
    assert_close([asked.feed["x"]], [array], 0)
    answer = responses.write("m", "1", asked, asked.feed)
    length = answer.headers.get(protocol.HEADER_LENGTH)
    result = triton.InferenceServerClient.parse_response_body(answer.body, header_length=length)
    assert (length is not None) == in_binary and result.get_response()["id"] == "7"
    expected = np.vectorize(str.encode, "O")(array) if dtype == "O" and in_binary else array
    assert_close([result.as_numpy("x")], [expected], 0)


def strict_json(body):
    return json.loads(body, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.bfloat16])
def test_numbers_that_json_lacks_go_both_ways(dtype):
    array = np.resize(np.array([1.5, 0.1], dtype), 70_000)
    array[-3:] = np.nan, np.inf, -np.inf
    answer = responses.write("m", "1", protocol.read_request(request(), None), {"x": array})
    (output,) = strict_json(answer.body)["outputs"]
    assert output["data"][-3:] == ["NaN", "Infinity", "-Infinity"]
    assert protocol.read_request(request(**output), None).feed["x"].tobytes() == array.tobytes()
    bare = protocol.read_request(request(datatype="FP32", data=[np.nan, -np.inf]), None)
    np.testing.assert_array_equal(bare.feed["x"], [np.nan, -np.inf])


def test_outputs_that_are_no_tensors():
    maps, ragged = [{"a": 0.25, "b": 0.75}, {"a": 1.0, "b": 0.0}], [np.ones((1, 2)), np.zeros(1)]
    results = {"maps": maps, "ragged": ragged, "nothing": None}
    answer = responses.write("m", "1", protocol.read_request(request(), None), results)
    matrix, texts, nothing = strict_json(answer.body)["outputs"]
    assert (matrix["shape"], matrix["data"]) == ([2, 2], [0.25, 0.75, 1, 0])
    assert json.loads(matrix["parameters"]["labels"]) == ["a", "b"] and nothing["shape"] == [0]
    assert json.loads(texts["data"][0]) == {"shape": [1, 2], "data": [1, 1]}


@pytest.mark.parametrize(
    ("shape", "found"),
    [(["n", 3], (2, 3)), (["n", "t"], (1, 6)), ([6], (6,)), ([4], None), (["n", "h", "w"], None)],
)
def test_a_raw_request_gets_its_shape_from_its_size(shape, found):
    net, body = Net(), normal(6).tobytes()
    net.Neg(net.input("x", shape))
    inputs = state_of(net.session()).interface.inputs
    if found is None:
        with pytest.raises(ValueError, match="6 raw values"):
            protocol.read_request(body, "0", inputs)
    else:
        asked = protocol.read_request(body, "0", inputs)
        assert asked.feed["x"].shape == found and asked.feed["x"].tobytes() == body and asked.binary


def test_nested_data_bfloat16_and_loose_bools():
    feed = protocol.read_request(request(data=[[1.5], [2]], datatype="BF16"), None).feed
    assert feed["x"].dtype == ml_dtypes.bfloat16 and feed["x"].tolist() == [1.5, 2]
    cube = np.arange(12).reshape(2, 3, 2)
    for data in (cube, cube.reshape(2, 6), cube.reshape(6, 2), cube[None]):
        feed = protocol.read_request(request(data=data.tolist(), shape=cube.shape), None).feed
        assert feed["x"].tolist() == cube.tolist()
    feed = protocol.read_request(*binary(b"\0\7", datatype="BOOL")).feed
    assert feed["x"].tobytes() == b"\0\1"


@pytest.mark.parametrize("name", ["x", 'like a key": '], ids=["orjson", "json"])
@pytest.mark.parametrize(
    ("datatype", "data"), [("INT64", [2**53 + 1, -(2**63)]), ("UINT64", [2**64 - 1, 0])]
)
def test_large_integers_are_exact_with_either_parser(name, datatype, data):
    feed = protocol.read_request(request(name=name, datatype=datatype, data=data), None).feed
    assert feed[name].tolist() == data


def test_all_of_a_compressed_body_counts():
    members = gzip.compress(b"one") + gzip.compress(b"") + gzip.compress(b"two")
    assert http.inflate(members, "gzip", 6) == b"onetwo"
    with pytest.raises(HTTPException, match="too large"):
        http.inflate(members, "gzip", 5)
    for body, encoding, cause in (
        (members + b"more", "gzip", "its end, is not gzip"),
        (members[:-1], "gzip", "cut short"),
        (members[:-5] + b"?" + members[-4:], "gzip", "CRC"),
        (zlib.compress(b"one") * 2, "deflate", "11 bytes after its deflate data"),
        (zlib.compress(b"one")[:-1], "deflate", "cut short"),
    ):
        with pytest.raises(onnxjit.Error, match=cause):
            http.inflate(body, encoding, 99)


def test_a_repeated_header_is_not_taken_for_its_last_value():
    asked = Headers(raw=[(b"length", b"1"), (b"length", b"2")])
    with pytest.raises(onnxjit.Error, match="must be a number"):
        protocol.read_request(request(), http.header(asked, "Length"))


BOTH_WAYS = b', "outputs": [{"name": "y"}, {"name": "y", "parameters": {"binary_data": true}}]}'


@pytest.mark.parametrize(
    ("body", "length", "message"),
    [
        (b"", None, "not JSON"),
        (b"[" * 100_000, None, "not JSON"),
        (b"[]", None, "must be a JSON object"),
        (b"{}", None, "'inputs' as an array"),
        (request(), "-1", "Header-Content-Length must"),
        (request(), "999", "Header-Content-Length must"),
        (request(name=1), None, "'name' as a string"),
        (request(datatype="FP8"), None, "datatype 'FP8'"),
        (request(shape=[-2]), None, "cannot have the shape"),
        (request(shape=[0, 2**62, 2**62], data=[]), None, "cannot have the shape"),
        (request(shape=[3]), None, r"2 values, and the shape \[3\]"),
        (request(shape=[2, 4], data=[[1, 2, 3], [4, 5, 6, 7, 8]]), None, "differ in length"),
        (request(shape=[2, 2], data=[[1, 2], 3, 4]), None, "differ in length or depth"),
        (request(shape=[2, 3], data=[[1, 2], [3, 4], [5, 6]]), None, "3 lists of 2"),
        (request().replace(b'"data"', b'"data" : [3, 4], "data"'), None, "key 'data' twice"),
        (request().replace(b"{", b'{"inputs": [], ', 1), None, "key 'inputs' twice"),
        (request().replace(b"[{", b"[" + request()[12:-2] + b",{"), None, "'x' is there twice"),
        (request()[:-1] + BOTH_WAYS, None, "both in binary and in JSON"),
        (request() + b"{}", None, "not JSON"),
        (request(datatype="FP64").replace(b"[1,", b"[1e400,"), None, "1e400"),
        (request(data=[1, 1e39], datatype="BF16"), None, "no BF16"),
        (request(data=[1, 2**63], datatype="INT64"), None, "no INT64"),
        (request(data=[1, 2**64], datatype="UINT64"), None, "no UINT64"),
        (request(data=[1, -1], datatype="UINT64"), None, "no UINT64"),
        (request(data=[1, 2.0**53], datatype="INT64"), None, "no INT64"),
        (request(data=["a", "\ud800"], datatype="BYTES"), None, "no BYTES"),
        (*binary(b"ab", data=[1, 2]), "both 'data' and 'binary_data_size'"),
        (*binary(b"", -1), "claims -1 bytes"),
        (request(data=[1, 128]), None, "no INT8"),
        (request(data=[1, 1.5]), None, "no INT8"),
        (request(data=[1, None]), None, "no INT8"),
        (request(data=[1, 1e9], datatype="FP16"), None, "no FP16"),
        (request(parameters={"shared_memory_region": "a"}), None, "not supported"),
        (binary(b"\xff\xff")[0], None, "need the header"),
        (*binary(b"ab", 3), "claims 3 bytes"),
        (*binary(b"abc", 2), "1 bytes that belong to no input"),
        (*binary(b"abc", datatype="INT16"), "3 bytes"),
        (*binary(b"\2\0\0\0a", datatype="BYTES"), "cut short"),
        (*binary(b"\1\0\0\0\xff", datatype="BYTES"), "not UTF-8"),
    ],
    ids=lambda x: "" if isinstance(x, bytes) else None,
)
def test_a_bad_request_names_its_cause(body, length, message):
    with pytest.raises(ValueError, match=message) as caught:
        protocol.read_request(body, length)
    assert isinstance(caught.value, onnxjit.Error)


@given(
    st.sampled_from(["name", "shape", "data", "parameters"]),
    st.sampled_from(["INT8", "UINT64", "FP16", "BF16", "BOOL", "BYTES"]),
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
        lambda x: st.lists(x, max_size=2) | st.dictionaries(st.just("binary_data_size"), x),
    ),
)
def test_any_value_in_any_field_is_read_or_refused(field, datatype, value):
    try:
        asked = protocol.read_request(request(datatype=datatype, **{field: value}), None)
    except onnxjit.Error as error:
        assert isinstance(error, ValueError)
    else:
        assert [x.size for x in asked.feed.values()] == [2]


def test_a_batch_joins_feeds_of_one_form_and_a_bad_one_spoils_no_other():
    net, table = Net(), normal(9, 2)
    net.Gather(table, net.input("ids", ["n", "length"], np.int64))
    session, shapes = net.session(), []

    def run(_, feed):
        shapes.append(feed["ids"].shape)
        return session.run(None, feed)

    ids = [[[1]], [[2, 3]], [[4], [5]], [[6, 9]], [[7, 8]]]
    jobs = [batching.Job({"ids": np.array(x)}, 0) for x in ids]
    results = list(map(dict(batching.run_all(run, jobs, ())).get, jobs))
    assert shapes == [(3, 1), (3, 2), (1, 2), (1, 2), (1, 2)]
    assert isinstance(error := results.pop(3), ValueError) and "index 9" in str(error)
    assert_close([y for (y,) in results], [table[x] for x in ids if x != [[6, 9]]], 0)


def test_what_cannot_be_served_is_refused_at_the_start():
    net = Net()
    net.Relu(net.input("x", [1, 3]))
    with pytest.raises(onnxjit.Error, match=r"cannot be batched, because 'x' .* \[1, 3\]"):
        served_outputs(state_of(net.session()).interface, Rules("m", 2, 0, 2, 1))
    net.input("small", [1], ml_dtypes.float8_e4m3fn)
    with pytest.raises(onnxjit.Error, match="no type for 'small'"):
        served_outputs(state_of(net.session()).interface, Rules("m", 1, 0, 2, 1))
    for rules, message in [(("a/b", 1, 0, 1, 1), "URL"), (("m", 3, 0, 2, 1), "batch of 3")]:
        with pytest.raises(onnxjit.Error, match=message):
            Rules(*rules)
