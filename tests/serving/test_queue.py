"""The ASGI application in this process, with a model that runs only when the test lets it."""

import asyncio
import json
import threading
import time

import numpy as np
import pytest
from support import Net

import onnxjit


class Client:
    def __init__(self, app):
        self.app, self.leaves, self.reads = app, asyncio.Event(), 0

    async def ask(self, path="/v2/models/model/infer", value=None, **parameters):
        tensor = {"name": "x", "shape": [1], "datatype": "FP32", "data": [value]}
        body, sent = json.dumps({"inputs": [tensor], "parameters": parameters}).encode(), []

        async def receive():
            self.reads += 1
            if self.reads > 1:
                await self.leaves.wait()
                return {"type": "http.disconnect"}
            return {"type": "http.request", "body": body}

        async def send(message):
            sent.append(message)

        method = "GET" if value is None else "POST"
        await self.app(
            {"type": "http", "path": path, "method": method, "headers": []}, receive, send
        )
        return sent[0]["status"], json.loads(b"".join(x["body"] for x in sent[1:]))


@pytest.fixture
def gated(monkeypatch):
    """An application, the gate of its model, and the values that have run."""
    net, gate, seen = Net(), threading.Event(), []
    net.Neg(net.input("x", ["n"]))
    session = net.session()
    app, run = onnxjit.serving.application(session, max_queue=4), session.run

    def held(names, feed):
        seen.append(float(feed["x"][0]))
        assert gate.wait(60)
        return run(names, feed)

    monkeypatch.setattr(session, "run", held)
    yield app, gate, seen
    gate.set()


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
        (found,) = (await Client(app).ask("/v2/models/model/stats"))[1]["model_stats"]
        assert (found["inference_count"], found["inference_stats"]["fail"]["count"]) == (2, 2)

    asyncio.run(scenario())
    assert seen == [1, 4]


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
    net, threads = Net(), []
    net.Neg(net.input("x", ["n"]))
    session = net.session()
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
