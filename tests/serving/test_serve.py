"""`onnxjit serve`, as tritonclient and plain HTTP find it."""

import contextlib
import gzip
import http.client
import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from support import Net, normal

import onnxjit

pytestmark = pytest.mark.xdist_group("serve")

PORT, QUEUE, TABLE, INFER = 8471, 8, normal(100, 3), "/v2/models/table/infer"
COMMAND = [Path(sys.executable).with_name("onnxjit"), "serve"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its output `rows` tells each row how many ran with it."""
    net = Net()
    ids = net.input("ids", ["n", "length"], np.int64)
    count = net.Shape(ids, end=1)
    outputs = net.Gather(TABLE, ids, name="y"), net.Expand(count, count, name="rows")
    path = tmp_path_factory.mktemp("served") / "table.onnx"
    onnx.save(onnx.shape_inference.infer_shapes(net.model(*outputs), data_prop=True), path)
    return path


@contextlib.contextmanager
def serving(*arguments):
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("Serving http://127.0.0.1:")
            yield process
        finally:
            process.terminate()
        assert process.wait(60) == 0


@pytest.fixture(scope="module", autouse=True)
def service(model):
    options = f"--port {PORT} --max-batch 4 --batch-wait-ms 200 --max-queue {QUEUE}"
    with serving(model, *options.split(), "--max-request-mb", "0.1") as process:
        yield process


def send(method, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
    connection.request(method, path, body, headers or {})
    with connection.getresponse() as response:
        return response.status, json.loads(response.read() or "null")


def message(*ids, **more):
    tensor = {"name": "ids", "shape": [1, len(ids)], "datatype": "INT64", "data": ids}
    return json.dumps({"inputs": [tensor | more]}).encode()


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritonclient(compression):
    with triton.InferenceServerClient(f"127.0.0.1:{PORT}") as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("table", "1") and not client.is_model_ready("other")
        assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
        about, ids = client.get_model_metadata("table"), np.array([[1, 2], [3, 99]])
        assert about["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
        assert client.get_model_config("table")["output"][0]["data_type"] == "TYPE_FP32"
        given = [triton.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids)]
        result = client.infer("table", given, request_compression_algorithm=compression)
        np.testing.assert_array_equal(result.as_numpy("y:0"), TABLE[ids])
        result = client.infer("table", given, outputs=[triton.InferRequestedOutput("rows:0")])
        assert result.as_numpy("y:0") is None and result.as_numpy("rows:0").tolist() == [2, 2]
        with pytest.raises(triton.InferenceServerException, match="no output 'z'"):
            client.infer("table", given, outputs=[triton.InferRequestedOutput("z")])


@pytest.mark.parametrize(
    ("asked", "status", "cause"),
    [
        (("POST", INFER, b"{"), 400, "not JSON"),
        (("POST", INFER, message(1, name="id")), 400, "no input 'id'"),
        (("POST", INFER, message(1, datatype="INT32")), 400, "must be tensor(int64)"),
        (("POST", INFER, message(1, shape=[1])), 400, "rank 2"),
        (("POST", INFER, message(100)), 400, "index 100"),
        (("POST", INFER, b" " * 110_000), 413, "104,857 bytes"),
        (("POST", INFER, [b" " * 1000] * 110), 413, "too large"),
        (("POST", INFER, gzip.compress(b" " * 10**7), {"Content-Encoding": "gzip"}), 413, "large"),
        (("POST", INFER, b"{}", {"Content-Encoding": "gzip"}), 400, "not gzip"),
        (("POST", INFER, b"{}", {"Content-Encoding": "br"}), 415, "'br'"),
        (("POST", "/v2/models/other/infer", message(1)), 404, "only the model 'table'"),
        (("GET", INFER), 405, "takes POST"),
        (("GET", "/v2/models/table/versions/2"), 404, "version 1"),
        (("GET", "/"), 404, "/v2/models/table"),
    ],
)
def test_a_refusal_names_its_cause(asked, status, cause):
    got, answer = send(*asked)
    assert got == status and cause in answer["error"], answer


def test_requests_run_together_and_a_bad_one_spoils_none():
    with ThreadPoolExecutor(QUEUE) as pool:
        for ids in ([0, 1, 2, 3, 4, 5, 6, 7], [8, 100, 9, 10]):
            answers = list(pool.map(lambda i: send("POST", INFER, message(i)), ids))
            assert [status for status, _ in answers] == [400 if i == 100 else 200 for i in ids]
            good = [answer["outputs"] for status, answer in answers if status == 200]
            found = np.float32([y["data"] for y, _ in good])
            np.testing.assert_array_equal(found, TABLE[[i for i in ids if i != 100]])
            assert 100 in ids or max(rows["data"][0] for _, rows in good) > 1


def test_a_full_queue_answers_503_stays_healthy_and_recovers():
    def until(status):
        for _ in range(200):
            if (answer := send("POST", INFER, b"{"))[0] == status:
                return answer[1]
            time.sleep(0.05)
        pytest.fail(f"no answer had the status {status}")

    unfinished = [socket.create_connection(("127.0.0.1", PORT)) for _ in range(QUEUE)]
    for client in unfinished:
        client.sendall(f"POST {INFER} HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{{".encode())
    time.sleep(1)  # a probe that came first would have one of them refused
    assert "queue is full" in until(503)["error"]
    assert send("GET", "/v2/health/ready")[0] == 200
    for client in unfinished:
        client.close()
    until(400)
    assert send("POST", INFER, message(1))[0] == 200


def test_a_body_of_several_gzip_members_is_one_request():
    body = gzip.compress(message(1, 2)[:20]) + gzip.compress(message(1, 2)[20:])
    status, answer = send("POST", INFER, body, {"Content-Encoding": "gzip"})
    assert status == 200 and answer["outputs"][0]["shape"] == [1, 2, 3]


def replicas(service):
    return psutil.Process(service.pid).children(recursive=True)


def test_it_listens_only_where_it_was_told(service):
    sockets = (x for process in replicas(service) for x in process.net_connections())
    assert {x.laddr for x in sockets if x.status == "LISTEN"} == {("127.0.0.1", PORT)}


def test_the_index_the_statistics_and_the_metrics():
    with triton.InferenceServerClient(f"127.0.0.1:{PORT}") as client:
        assert client.get_model_repository_index() == [
            {"name": "table", "version": "1", "state": "READY"}
        ]
        (before,) = client.get_inference_statistics()["model_stats"]
        assert send("POST", INFER, message(1))[0] == 200
        (after,) = client.get_inference_statistics("table")["model_stats"]
    assert after["inference_count"] == before["inference_count"] + 1
    assert after["last_inference"] > before["last_inference"] and after["batch_stats"]
    with urllib.request.urlopen(f"http://127.0.0.1:{PORT}/metrics") as response:
        families = {x.name: x for x in text_string_to_metric_families(response.read().decode())}
    assert families["onnxjit_queue_length"].samples[0].value == 0
    assert {"onnxjit_requests", "onnxjit_batch_size", "onnxjit_request_seconds"} <= families.keys()
    assert send("GET", "/v2/health/live/") == (200, {"live": True})


def test_a_replica_that_dies_is_replaced(service):
    (replica,) = replicas(service)
    replica.kill()
    replica.wait(60)
    assert send("POST", INFER, message(1))[0] == 200
    assert replicas(service) != [replica]


def test_a_folder_a_saved_plan_and_a_classifier_from_one_command(model, tmp_path):
    net = Net()
    net.ZipMap(
        net.Softmax(net.input("x", ["n", 2])), classlabels_int64s=[7, 9], domain="ai.onnx.ml"
    )
    for version in ("2", "10"):
        (folder := tmp_path / "models/odds" / version).mkdir(parents=True)
    classifier = net.model()
    scores = onnx.helper.make_map_type_proto(7, onnx.helper.make_tensor_type_proto(1, []))
    classifier.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    onnx.save(classifier, folder / "model.onnx")
    onnxjit.InferenceSession(model).save(plan := tmp_path / "saved.plan")
    with serving(
        tmp_path / "models", plan, "--trust", "--replicas", "2", "--port", str(PORT + 1)
    ) as process:
        assert len(replicas(process)) == 2
        with triton.InferenceServerClient(f"127.0.0.1:{PORT + 1}") as client:
            assert client.is_model_ready("odds", "10") and client.is_model_ready("saved")
            (about,) = client.get_model_metadata("odds")["outputs"]
            given = triton.InferInput("x", [1, 2], "FP32").set_data_from_numpy(
                np.zeros((1, 2), "f4")
            )
            assert client.infer("odds", [given]).as_numpy(about["name"]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (f"--port {PORT}", "Cannot listen"),
        ("--name a/b", "URL"),
        (f"--port {PORT + 2} absent.onnx", "absent.onnx does not exist"),
        ("other/table.onnx", "Two models have the name 'table'"),
        (".", "no NAME/VERSION/model.onnx"),
    ],
)
def test_what_keeps_it_from_starting_is_one_line(options, cause, model):
    command = [*COMMAND, model, *options.split()]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=model.parent)
    assert ended.returncode and cause in ended.stderr and ended.stderr.count("\n") == 1
