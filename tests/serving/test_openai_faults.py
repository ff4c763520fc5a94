"""A language model's application in this process, where a test can hold its steps or fail them."""

import asyncio
import json
import sys
import threading

import pytest
from decoder_folders import seeded_decoder

import onnxjit
from onnxjit.errors import Fail, NoSuchFile, Unavailable
from onnxjit.generation.packing.model import PackedModel
from onnxjit.generation.scheduling.batch import Batch

pytestmark = pytest.mark.xdist_group("openai-faults")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded_decoder(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def app(folder):
    options = onnxjit.SessionOptions(intra_op_num_threads=1)
    rules = {"name": "owner/model:1b", "stuck_after_s": 0.01, "cache_mb": 0.1, "speculate": False}
    return onnxjit.serving.application(folder, options, **rules)


async def ask(app, path="/v1/completions", **fields):
    body, sent = [json.dumps({"prompt": "Hi", "ignore_eos": True} | fields).encode()], []

    async def receive():
        return {"type": "http.request", "body": body.pop()} if body else await asyncio.Future()

    async def send(message):
        sent.append(message)

    method = "POST" if path.endswith("completions") else "GET"
    await app({"type": "http", "path": path, "method": method, "headers": []}, receive, send)
    assert not sent[-1].get("more_body")
    return sent[0]["status"], b"".join(x["body"] for x in sent[1:]).decode()


def test_the_pool_bounds_the_context_and_requests_wait_for_it(app):
    async def scenario():
        limit = json.loads((await ask(app, "/v1/models/owner/model:1b"))[1])["max_model_len"]
        status, text = await ask(app, prompt=[5] * (limit + 1))
        assert limit < 700 and status == 400 and "context_length_exceeded" in text
        answers = await asyncio.gather(*(ask(app, max_tokens=limit - 2) for _ in range(3)))
        assert [json.loads(x)["usage"]["total_tokens"] for _, x in answers] == [limit] * 3

    asyncio.run(scenario())


def test_a_stuck_step_fails_readiness_and_the_tokens_before_it_are_sent(app, monkeypatch):
    gate, step, steps, events = threading.Event(), PackedModel.step, [], []

    def held(*arguments):
        steps.append(None)
        assert len(steps) <= 3 or gate.wait(60)
        return step(*arguments)

    async def recording(scope, receive, send):
        await app(scope, receive, lambda x: events.append(x.get("body", b"")) or send(x))

    async def scenario():
        answer = asyncio.create_task(ask(recording, stream=True, logprobs=0))
        async with asyncio.timeout(60):
            while (await ask(app, "/v2/health/ready"))[0] != 503 or (
                b"".join(events).count(b"data: ") != 3
            ):
                await asyncio.sleep(0.01)
        gate.set()
        assert (await answer)[1].count("data: ") == 17 and events[-1].endswith(b"[DONE]\n\n")

    monkeypatch.setattr(PackedModel, "step", held)
    asyncio.run(scenario())


@pytest.mark.parametrize("owner", [PackedModel, Batch])
def test_a_step_that_fails_ends_its_request_and_not_the_service(owner, app, monkeypatch):
    def fail(*_):
        raise Fail("It broke.")

    with monkeypatch.context() as patch:
        patch.setattr(owner, "step", fail)
        (status, whole), (_, events) = (asyncio.run(ask(app, stream=x)) for x in (False, True))
    assert status == 500 and json.loads(whole) == json.loads(events.removeprefix("data: "))
    assert json.loads(whole)["error"]["type"] == "server_error" and "It broke." in whole
    assert asyncio.run(ask(app))[0] == 200


def test_what_keeps_a_folder_from_being_served_is_named(folder, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(NoSuchFile, match=r"no tokenizer\.json"):
        onnxjit.serving.application(tmp_path)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(Unavailable, match=r"tokenizers is missing.*onnxjit\[serve,generate\]"):
        onnxjit.serving.application(folder)
