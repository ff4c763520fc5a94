"""`Predictor` and the service on a real Ray."""

import contextlib
import http.client
import json
import os
import signal
from pathlib import Path

import loopback
import numpy as np
import psutil
import pytest
from support import Net, load, normal

from onnxjit.ray import Predictor, application

PORT = 8474

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.real_memory]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    if not loopback.is_isolated():
        pytest.skip(loopback.NEEDED)
    import ray

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXJIT_CACHE", str(tmp_path_factory.mktemp("ray") / "cache"))
        ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
        patch.setenv("ONNXJIT_CACHE", "off")  # so that only the workers have it
        yield ray
    ray.shutdown()


def test_workers_give_the_rows_of_one_process_share_weights_and_may_be_killed(ray, tmp_path):
    net, x = Net(), normal(400, 600)
    name = net.MatMul(net.input("x", ["n", 600]), normal(600, 500))
    session = load(net.model(), threads=0)

    class Watched(Predictor):
        def __init__(self, model):
            super().__init__(model)
            import sys

            maps = Path("/proc/self/maps").read_text()
            threads = self.session.get_session_options().intra_op_num_threads
            facts = "llvmlite" in sys.modules, ".plan" in maps, threads
            (tmp_path / f"{os.getpid()}.worker").write_text(" ".join(map(str, facts)))

        def __call__(self, batch):
            if 200 in batch["row"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    blocks = ray.data.from_items([{"row": i, "x": x[i]} for i in range(400)], override_num_blocks=8)
    pool = {"compute": ray.data.ActorPoolStrategy(size=2), "num_cpus": 1, "batch_size": 50}
    rows = blocks.map_batches(Watched, fn_constructor_args=(session,), **pool).take_all()
    rows.sort(key=lambda row: row["row"])
    assert [row["row"] for row in rows] == list(range(400)) and (tmp_path / "killed").exists()
    np.testing.assert_array_equal([row[name] for row in rows], session.run(None, {"x": x})[0])
    workers = sorted(file.read_text() for file in tmp_path.glob("*.worker"))
    assert len(workers) > 1 and workers == ["False True 1"] * (len(workers) - 1) + ["True True 1"]


def negated(times, patience):
    most = {"name": "most", "shape": [], "datatype": "INT64", "data": [times]}
    x = {"name": "x", "shape": [1], "datatype": "FP32", "data": [2]}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT, patience)) as client:
        client.request("POST", "/v2/models/model/infer", json.dumps({"inputs": [most, x]}))
        return json.load(client.getresponse())["outputs"][0]["data"]


def is_replica(process):
    with contextlib.suppress(psutil.Error):  # a worker may have ended
        return "ServeReplica" in " ".join(process.cmdline())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.*")
def test_the_service_stays_on_loopback_and_ends_the_run_of_a_client_that_goes(ray):
    from ray import serve

    body, net = Net(prefix="b"), Net()
    body.input("i", [], np.int64)
    step = body.body(body.input("going", [], bool), body.Neg(body.input("v", [1])))
    net.Loop(net.input("most", [], np.int64), np.array(True), net.input("x", [1]), body=step)
    serve.start(http_options={"port": PORT})
    try:
        serve.run(application(net.session()))
        assert negated(3, 60) == [-2]
        (replica,) = (x for x in psutil.Process().children(True) if is_replica(x))
        listening = [x.laddr.ip for x in replica.net_connections() if x.status == "LISTEN"]
        assert {x.removeprefix("::ffff:") for x in listening} == {ray.util.get_node_ip_address()}
        with pytest.raises(TimeoutError):
            negated(2**62, 0.5)
        assert negated(2, 60) == [2]
    finally:
        serve.shutdown()
