"""The ASGI application in this process, with a model that runs only when the test lets it."""

import asyncio
import json
import threading
import time

import numpy as np
import pytest
from support import Net
from tritonclient.grpc import service_pb2

import onnxjit


class Client:
    def __init__(self, app):
        self.app, self.leaves, self.reads = app, asyncio.Event(), 0
        self.sent, self.window = [], asyncio.Semaphore(1000)
        """The messages that it has taken, and how many more it will."""

    async def ask(self, path="/v2/models/model/infer", value=None, **parameters):
        tensor = {"name": "x", "shape": [1], "datatype": "FP32", "data": [value]}
        body, sent = json.dumps({"inputs": [tensor], "parameters": parameters}).encode(), self.sent

        async def receive():
            self.reads += 1
            if self.reads > 1:
                await self.leaves.wait()
                return {"type": "http.disconnect"}
            return {"type": "http.request", "body": body}

        async def send(message):
            await self.window.acquire()
            sent.append(message)

        method = "POST" if path.endswith(("infer", "index")) else "GET"
        await self.app(
            {"type": "http", "path": path, "method": method, "headers": []}, receive, send
        )
        if sent[-1].get("more_body"):
            return None, None
        return sent[0]["status"], json.loads(b"".join(x["body"] for x in sent[1:]))


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def held_at(gate, session, **rules):
    """An application whose runs wait at the gate, and the values of each run that has started."""
    app, run, seen = onnxjit.serving.application(session, **rules), session.run, []

    def held(names, feed, options):
        seen.append(feed["x"].tolist())
        assert gate.wait(60)
        return run(names, feed, options)

    session.run = held
    return app, seen


def negating():
    net = Net()
    net.Neg(net.input("x", ["n"]))
    return net.session()


def looping():
    """It negates its input as many times as the largest value says."""
    body, net = Net(prefix="b"), Net()
    body.input("i", [], np.int64)
    step = body.body(body.input("going", [], bool), body.Neg(body.input("v", ["n"])))
    x = net.input("x", ["n"])
    net.Loop(net.Cast(net.ReduceMax(x, keepdims=0), to=7), np.array(True), x, body=step)
    return net.session()


@pytest.fixture
def gated(gate):
    app, seen = held_at(gate, negating(), max_queue=4)
    return app, gate, seen


def data_of(answer):
    return answer[1]["outputs"][0]["data"]


async def statistics(app):
    return (await Client(app).ask("/v2/models/model/stats"))[1]["model_stats"][0]


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


def test_requests_that_nobody_waits_for_do_not_run(gated):
    app, gate, seen = gated

    async def scenario():
        first = asyncio.create_task(Client(app).ask(value=1))
        await until(lambda: seen)
        status, answer = await Client(app).ask(value=2, timeout=1000)
        assert status == 503 and "timeout passed" in answer["error"]
        leaving, staying = Client(app), Client(app)
        tasks = [asyncio.create_task(x.ask(value=n)) for n, x in ((3, leaving), (4, staying))]
        await until(lambda: leaving.reads == staying.reads == 2)
        leaving.leaves.set()
        assert (await tasks[0])[0] == 408
        gate.set()
        assert [(await x)[1]["outputs"][0]["data"] for x in (first, tasks[1])] == [[-1], [-4]]
        found = await statistics(app)
        assert (found["inference_count"], found["inference_stats"]["fail"]["count"]) == (2, 2)

    asyncio.run(scenario())
    assert seen == [[1], [4]]


@pytest.mark.parametrize("how", ["disconnect", "cancel"])
def test_a_run_ends_when_its_client_goes(how, gate):
    app, seen = held_at(gate, looping())
    gate.set()

    async def scenario():
        endless = asyncio.create_task((client := Client(app)).ask(value=2**62))
        await until(lambda: seen)
        client.leaves.set() if how == "disconnect" else endless.cancel()
        assert data_of(await Client(app).ask(value=3)) == [-3]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("model", "leavers", "runs"),
    [(looping, 1, [[1, 1]]), (looping, 3, []), (negating, 1, []), (negating, 3, [])],
)
def test_a_batch_goes_on_for_the_clients_that_stay(model, leavers, runs, gate):
    """It starts again without the others only where values decide its time."""
    app, seen = held_at(gate, model(), max_batch=3, batch_wait_ms=60_000)

    async def scenario():
        clients = {Client(app): value for value in (2**62, 1, 1)}
        tasks = [asyncio.create_task(x.ask(value=value)) for x, value in clients.items()]
        await until(lambda: seen)
        for client, task in zip(list(clients)[:leavers], tasks, strict=False):
            client.leaves.set()
            assert (await task)[0] == 408
        gate.set()
        assert [data_of(await x) for x in tasks[leavers:]] == [[-1]] * (3 - leavers)
        await until(lambda: not app._models["model"]._runner._is_running)
        assert (await statistics(app))["execution_count"] == (leavers < 3)

    asyncio.run(scenario())
    assert seen == [[2**62, 1, 1], *runs]


def test_a_misjudged_run_gives_the_event_loop_back(monkeypatch):
    monkeypatch.setattr("onnxjit.serving.runner._takes_time_by_shapes", lambda _: True)
    monkeypatch.setattr("onnxjit.serving.endpoint._QUICK_RUNS", 60)
    session, threads = looping(), []
    app, run = onnxjit.serving.application(session), session.run
    session.run = lambda *a: threads.append(threading.get_ident()) or run(*a)

    async def scenario():
        await Client(app).ask(value=1)
        await until(lambda: not app._models["model"]._runner._is_running)
        endless = asyncio.create_task((client := Client(app)).ask(value=2**62))
        await until(lambda: len(threads) == 3)
        client.leaves.set()
        assert (await endless)[0] == 408

    asyncio.run(scenario())
    assert [x == threading.get_ident() for x in threads] == [False, True, False]


@pytest.mark.parametrize(("leaves", "cause"), [(False, "one run has"), (True, "nobody waits")])
def test_a_stuck_model_is_not_ready(leaves, cause, gate, monkeypatch):
    monkeypatch.setattr("onnxjit.serving.runner._STOPPING_SECONDS", 0.01)
    app, seen = held_at(gate, negating(), stuck_after_s=60 if leaves else 0.01)

    async def scenario():
        task = asyncio.create_task((client := Client(app)).ask(value=1))
        await until(lambda: seen)
        if leaves:
            client.leaves.set()
        await until(app._models["model"].why_unready)
        for path in ("/v2/health/ready", "/v2/models/model/ready"):
            status, answer = await Client(app).ask(path)
            assert (status, answer["ready"]) == (503, False) and cause in answer["error"]
        assert (await Client(app).ask("/v2/repository/index"))[1][0]["state"] == "UNAVAILABLE"
        assert (await Client(app).ask("/v2/health/live"))[0] == 200
        gate.set()
        await task
        assert data_of(await Client(app).ask(value=2)) == [-2]
        assert await Client(app).ask("/v2/health/ready") == (200, {"ready": True})

    asyncio.run(scenario())


def test_an_answer_holds_its_place_until_it_is_read_or_given_up(monkeypatch):
    net = Net()
    net.Expand(net.input("x", ["n"]), np.array([20_000]))
    app = onnxjit.serving.application(net.session(), max_queue=1)

    def stalling():
        """The server has taken the head and the one piece, and has not passed that on."""
        (client := Client(app)).window = asyncio.Semaphore(2)
        return client, asyncio.create_task(client.ask(value=1))

    async def scenario():
        client, task = stalling()
        await until(lambda: len(client.sent) == 2)
        assert (await Client(app).ask(value=1))[0] == 503
        client.window.release()
        assert data_of(await task) == [1] * 20_000
        with monkeypatch.context() as patch:
            patch.setattr("onnxjit.serving.http.STALL_SECONDS", 0.05)
            assert await stalling()[1] == (None, None)
        assert (await Client(app).ask(value=1))[0] == 200
        assert (await statistics(app))["inference_stats"]["fail"]["count"] == 2

    asyncio.run(scenario())


def test_the_statistics_have_every_field_of_tritons():
    app = onnxjit.serving.application(negating(), max_batch=2, batch_wait_ms=60_000)

    async def scenario():
        await asyncio.gather(*(Client(app).ask(value=x) for x in (1, 2, 3, 4, "bad")))
        return await statistics(app)

    start, found = time.time(), asyncio.run(scenario())
    stages, (batches,) = found["inference_stats"], found["batch_stats"]
    for fields, kind in (
        (found, service_pb2.ModelStatistics),
        (stages, service_pb2.InferStatistics),
        (batches, service_pb2.InferBatchStatistics),
    ):
        assert fields.keys() == set(kind.DESCRIPTOR.fields_by_name)
    counts = dict.fromkeys(stages, 4) | {"fail": 1, "cache_hit": 0, "cache_miss": 0}
    assert {name: x["count"] for name, x in stages.items()} == counts
    assert all((x["ns"] > 0) == (x["count"] > 0) for x in stages.values())
    parts = ("queue", "compute_input", "compute_infer", "compute_output")
    assert sum(stages[x]["ns"] for x in parts) <= stages["success"]["ns"]
    assert (found["inference_count"], found["execution_count"], batches["batch_size"]) == (4, 2, 2)
    assert batches["compute_infer"]["count"] == 2
    assert 2 * batches["compute_infer"]["ns"] == pytest.approx(stages["compute_infer"]["ns"], abs=9)
    assert start - 1 <= found["last_inference"] / 1e3 <= time.time()


def test_a_full_queue_refuses_before_it_reads(gated):
    app, gate, _ = gated

    async def scenario():
        *held, late = clients = [Client(app) for _ in range(5)]
        tasks = [asyncio.create_task(x.ask(value=1)) for x in clients]
        assert (await tasks[-1])[0] == 503 and not late.reads and all(x.reads for x in held)
        assert await Client(app).ask("/v2/health/ready") == (200, {"ready": True})
        gate.set()
        assert [(await x)[0] for x in tasks[:-1]] == [200] * 4

    asyncio.run(scenario())


@pytest.mark.parametrize(("limit", "inline"), [(60, [False, True, False]), (0, [False] * 3)])
def test_only_a_run_that_is_known_to_be_quick_stays_on_the_event_loop(limit, inline, monkeypatch):
    session, threads = negating(), []
    app, run = onnxjit.serving.application(session), session.run
    monkeypatch.setattr(session, "run", lambda *a: threads.append(threading.get_ident()) or run(*a))
    monkeypatch.setattr("onnxjit.serving.endpoint._QUICK_RUNS", limit)

    async def scenario():
        for more in ({}, {}, {"timeout": 10**8}):
            assert (await Client(app).ask(value=1, **more))[1]["outputs"][0]["data"] == [-1]
            await until(lambda: not app._models["model"]._runner._is_running)

    asyncio.run(scenario())
    assert [x == threading.get_ident() for x in threads] == inline


def test_the_warm_up_runs_the_plan_and_compiles_nothing(compiles, monkeypatch):
    net, calls = Net(), []
    monkeypatch.setattr("onnxjit.execution.custom_ops._registered", {})
    onnxjit.register_op("my", "Seen", lambda x: calls.append(x.shape) or x, outputs=lambda x: x)
    net.NonZero(net.Seen(net.input("x", ["n"]), domain="my"))
    session = net.session()
    compiles.clear()
    onnxjit.serving.application(session)
    assert calls and not compiles
    assert session.run(None, {"x": np.float32([0, 2])})[0].tolist() == [[1]]
