"""`onnxjit serve` with a language model and an embedding model, as the openai package finds it."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import openai
import pydantic
import pytest
from decoder_folders import PROMPT, SIZES, byte_tokenizer, reference, seeded_decoder
from prometheus_client.parser import text_string_to_metric_families
from support import Net, normal

from onnxjit.generation.folder import Folder
from onnxjit.generation.text.tokenizer import Tokenizer

pytestmark = [pytest.mark.xdist_group("openai"), pytest.mark.filterwarnings("ignore:deprecated")]

PORT, QUEUE, LIMIT, TABLE = 8481, 4, 40, normal(256, 8)
ROOT = f"http://127.0.0.1:{PORT}"
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{{ greeting }}{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
LETTERS = dict.fromkeys(map(str, range(64, 90)), 100)
"""A bias under which the seeded model writes only a to z."""


def embedding_folder(folder):
    """Each token's vector has the sum of its text's added, so that padding would show."""
    net = Net()
    ids, mask = (net.input(x, ["n", "t"], np.int64) for x in ("input_ids", "attention_mask"))
    own, axis = net.Gather(TABLE, ids), np.array([1])
    net.Add(own, net.ReduceSum(net.Mul(own, net.Unsqueeze(net.Cast(mask, to=1), axis + 1)), axis))
    net.graph.node[-1].output[0] = "last_hidden_state"
    (folder / "onnx").mkdir(parents=True)
    onnx.save(onnx.shape_inference.infer_shapes(net.model()), folder / "onnx/model.onnx")
    (folder / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (folder / "config.json").write_text('{"vocab_size": 256}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": LIMIT}))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = seeded_decoder(tmp_path_factory.mktemp("openai") / "smollm2")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    models = folder, embedding_folder(folder.with_name("minilm"))
    options = f"--port {PORT} --threads 1 --max-queue {QUEUE} --max-batch 3 --max-request-mb 2"
    command = [Path(sys.executable).with_name("onnxjit"), "serve", *models, *options.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == f"Serving {ROOT}/v1 with the model 'smollm2'\n"
            with openai.OpenAI(base_url=f"{ROOT}/v1", api_key="key", max_retries=0) as client:
                yield client
        finally:
            process.terminate()
        assert process.wait(60) == 0


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(Folder(folder))


def chat(client, **fields):
    usual = {"model": "smollm2", "messages": HELLO, "max_tokens": 12, "temperature": 0}
    return client.chat.completions.create(**usual | fields)


def complete(client, **fields):
    return client.completions.create(
        **{"model": "smollm2", "prompt": "Hi", "temperature": 0} | fields
    )


def embed(client, **fields):
    return client.embeddings.create(**{"model": "minilm", "input": "a"} | fields)


def said(client, **fields):
    return chat(client, **fields).choices[0].message.content


def log_softmax(logits):
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))


def metric(name, **labels):
    with urllib.request.urlopen(f"{ROOT}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    wanted = f"onnxjit_{name}", {"model": "smollm2", **labels}
    return sum(x.value for one in families for x in one.samples if (x.name, x.labels) == wanted)


def until(holds):
    for _ in range(3000):
        if holds():
            return
        time.sleep(0.02)
    pytest.fail("it never came to hold")


def test_the_manual_s_example(client, capsys):
    page = (Path(__file__).parents[2] / "docs/openai.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    exec(code.replace("8000", str(PORT)).replace("stream=", "seed=0, stream="), scope := {})
    assert capsys.readouterr().out and np.shape(scope["vectors"]) == (2, 8)


def test_the_models_and_their_health(client):
    limits = {x.id: x.max_model_len for x in client.models.list()}
    assert limits == {"smollm2": SIZES.context, "minilm": LIMIT}
    assert client.models.retrieve("minilm").object == "model"
    for path in ("health/ready", "models/smollm2/ready", "models/smollm2/stats", "models/minilm"):
        assert urllib.request.urlopen(f"{ROOT}/v2/{path}").status == 200


def test_a_chat_has_the_model_s_tokens_and_probabilities(client, folder, tokenizer):
    answer = chat(client, logit_bias=LETTERS, logprobs=True, top_logprobs=3)
    (choice,), prompt = answer.choices, tokenizer.encode("<u>Hello<a>")
    tokens = tokenizer.encode(choice.message.content)
    expected = log_softmax(reference(folder, prompt + tokens)[len(prompt) - 1 : -1])
    assert tokens == (64 + expected[:, 64:90].argmax(1)).tolist() and len(tokens) == 12
    entries = choice.logprobs.content
    assert b"".join(bytes(x.bytes) for x in entries).decode() == choice.message.content
    np.testing.assert_allclose([x.logprob for x in entries], expected[range(12), tokens], atol=1e-3)
    best = [[y.logprob for y in x.top_logprobs] for x in entries]
    np.testing.assert_allclose(best, -np.sort(-expected)[:, :3], atol=1e-3)
    usage = answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens
    assert usage == (11, 12, 23) and choice.finish_reason == "length"


def test_a_stream_adds_up_to_the_whole_answer(client):
    fields = {"n": 4, "temperature": 1, "seed": -1, "max_tokens": 70, "logprobs": True}
    whole = chat(client, **fields)
    *chunks, last = chat(client, **fields, stream=True, stream_options={"include_usage": True})
    assert len({x.id for x in (*chunks, last)}) == 1 and not last.choices
    assert last.usage.completion_tokens == whole.usage.completion_tokens
    assert last.usage.prompt_tokens == 11 and len({x.message.content for x in whole.choices}) == 4
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        assert [y for x in own if x.logprobs for y in x.logprobs.content] == choice.logprobs.content
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_where_an_answer_ends(client, tokenizer):
    text = said(client, logit_bias=LETTERS)
    before = text.partition(text[5:7])[0]
    for fields in {"stop": text[5:7]}, {"stop": ["", "?", text[5:7]]}:
        (choice,) = chat(client, logit_bias=LETTERS, **fields).choices
        assert (choice.message.content, choice.finish_reason) == (before, "stop")
    assert said(client, logit_bias=LETTERS, max_completion_tokens=2) == text[:2]
    stops = {"stop_token_ids": tokenizer.encode(text[5])}
    assert said(client, logit_bias=LETTERS, extra_body=stops) == text.partition(text[5])[0]
    long = [{"role": "user", "content": "a" * 400}]
    full = chat(client, messages=long, max_tokens=None, extra_body={"ignore_eos": True})
    assert (
        full.usage.total_tokens == SIZES.context + 1 and full.choices[0].finish_reason == "length"
    )


def test_each_option_of_sampling_reaches_the_model(client):
    def text(**fields):
        return said(client, logit_bias=LETTERS, max_tokens=26, seed=0, extra_body=fields)

    greedy = text()
    assert text(temperature=None) == text(temperature=1, top_k=-1) != greedy
    for narrow in {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-6}, {"min_p": 1}:
        assert text(temperature=1, **narrow) == greedy
    for penalty in "presence_penalty", "frequency_penalty", "repetition_penalty":
        assert len(set(text(**{penalty: 2}))) > len(set(greedy))
    harmless = {"store": False, "metadata": {}, "modalities": ["text"], "audio": None, "n": None}
    assert text(**harmless) == greedy != text(chat_template_kwargs={"greeting": "Good day."})


def test_completions(client, tokenizer):
    both = complete(client, prompt=["Hi", "Once upon"], n=2, logit_bias=LETTERS)
    texts = [x.text for x in both.choices]
    assert texts[0] == texts[1] != texts[2] == texts[3] and set(map(len, texts)) == {16}
    assert [x.index for x in both.choices] == [0, 1, 2, 3] and both.usage.prompt_tokens == 11
    for prompt in (ids := tokenizer.encode("Hi")), [ids]:
        chunks = complete(client, prompt=prompt, echo=True, stream=True, logit_bias=LETTERS)
        assert "".join(x.choices[0].text for x in chunks) == "Hi" + texts[0]
    assert complete(client, max_tokens=0).choices[0].text == ""


@pytest.mark.parametrize(("prompt", "more"), [("Café ok", 0), ("Café ok", 2), ("a", 0), ("a", 1)])
def test_echo_scores_the_prompt(prompt, more, client, folder, tokenizer):
    answer = complete(
        client, prompt=prompt, max_tokens=more, echo=True, logprobs=1, logit_bias=LETTERS
    )
    (choice,), ids = answer.choices, tokenizer.encode(answer.choices[0].text)
    assert choice.text.startswith(prompt) and answer.usage.completion_tokens == more
    expected = log_softmax(reference(folder, ids))[range(len(ids) - 1), ids[1:]]
    first, *scores = choice.logprobs.token_logprobs
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert first is None and choice.finish_reason == "length"
    offsets = [n for n, letter in enumerate(choice.text) for _ in letter.encode()]
    assert choice.logprobs.text_offset == offsets


class Paint(pydantic.BaseModel):
    colour: Literal["red", "green"]
    is_dry: bool


class Light(pydantic.BaseModel):
    is_on: bool


def test_response_formats(client):
    answer = client.chat.completions.parse(
        model="smollm2", messages=HELLO, response_format=Paint, seed=0
    )
    assert isinstance(answer.choices[0].message.parsed, Paint)
    closing = {str(ord("}") - 33): 100}
    assert (
        json.loads(said(client, response_format={"type": "json_object"}, logit_bias=closing)) == {}
    )
    assert said(client, response_format={"type": "text"}) == said(client)


def test_tools(client):
    tools = list(map(openai.pydantic_function_tool, (Paint, Light)))
    fields = {"model": "smollm2", "messages": HELLO, "tools": tools, "temperature": 0}
    fields |= {"parallel_tool_calls": False, "max_tokens": 200}
    light = {"type": "function", "function": {"name": "Light"}}
    paint = {"mode": "required", "tools": [{"type": "function", "function": {"name": "Paint"}}]}
    allowed = {"type": "allowed_tools", "allowed_tools": paint}
    for wanted, kind in ("required", Paint | Light), (light, Light), (allowed, Paint):
        (whole,) = client.chat.completions.parse(**fields, tool_choice=wanted).choices
        with client.chat.completions.stream(**fields, tool_choice=wanted) as stream:
            (streamed,) = stream.get_final_completion().choices
        (call,), (again,) = whole.message.tool_calls, streamed.message.tool_calls
        assert isinstance(call.function.parsed_arguments, kind) and call.id and again.id
        assert (call.function.name, call.function.arguments) == (
            again.function.name,
            again.function.arguments,
        )
        assert whole.finish_reason == streamed.finish_reason == "tool_calls"
        assert whole.message.content is None
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    for wanted in "auto", "none":
        after = chat(
            client, messages=[*HELLO, whole.message, result], tools=tools, tool_choice=wanted
        )
        assert after.choices[0].message.tool_calls is None
        assert after.usage.prompt_tokens > len(call.function.arguments) + 40


def test_prefixes_are_kept_apart_by_whatever_tells_clients_apart(client):
    def cached(**how):
        return complete(
            client, prompt=PROMPT, max_tokens=1, **how
        ).usage.prompt_tokens_details.cached_tokens

    fields = "cache_salt", "prompt_cache_key", "user", "safety_identifier"
    others = [{"extra_body": {x: "secret"}} for x in fields]
    for how in {}, {"extra_headers": {"Authorization": "Bearer other"}}, *others:
        assert cached(**how) == 0 and cached(**how) >= 256


def test_answers_do_not_depend_on_each_other(client):
    def text(seed):
        return said(client, temperature=1, seed=seed, max_tokens=60 + seed)

    with ThreadPoolExecutor(QUEUE) as pool:
        assert list(pool.map(text, range(QUEUE))) == list(map(text, range(QUEUE)))


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_places(stream, client):
    """The first of them runs, and the others wait behind its many choices."""
    fields = {"model": "smollm2", "messages": HELLO, "n": 128, "ignore_eos": True, "stream": stream}
    body = json.dumps(fields).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(
        body
    )
    until(lambda: not metric("queue_length"))
    left, tokens = metric("requests_total", status="408"), metric("tokens_total", kind="completion")
    with contextlib.ExitStack() as stack:
        for _ in range(QUEUE):
            stack.enter_context(socket.create_connection(("127.0.0.1", PORT))).sendall(head + body)
        until(lambda: metric("sequences", state="waiting") > 128 * (QUEUE - 1))
        assert metric("sequences", state="running") <= 3
        with pytest.raises(openai.InternalServerError, match="queue is full") as refused:
            chat(client)
        assert refused.value.status_code == 503 and embed(client).data
    until(lambda: metric("requests_total", status="408") == left + QUEUE)
    assert metric("queue_length") == metric("sequences", state="running") == 0
    assert metric("tokens_total", kind="completion") - tokens < 128 * 600 and said(client)


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings(encoding, client, tokenizer):
    texts = ["é", "a" * LIMIT, "The cat sleeps.", *map(str, range(0, 3000, 7))]
    ids = list(map(tokenizer.encode, texts))
    for given, size in (texts, openai.omit), (ids, 3):
        answer = embed(client, input=given, encoding_format=encoding, dimensions=size)
        expected = np.array([TABLE[x].mean(0) + TABLE[x].sum(0) for x in ids])[:, : size or 8]
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
        np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-4)
        assert [x.index for x in answer.data] == list(range(len(texts)))
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))


def saying(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
TOO_LONG, UNSUPPORTED = "context_length_exceeded", "unsupported_parameter"


@pytest.mark.parametrize(
    ("ask", "fields", "status", "code", "cause"),
    [
        (chat, saying("a" * 700), 400, TOO_LONG, "700"),
        (chat, saying("ab " * 500_000) | {"stream": True}, 400, TOO_LONG, "700"),
        (chat, {"messages": HELLO * 701}, 400, TOO_LONG, "701 messages"),
        (complete, {"prompt": [[5], [5] * 701]}, 400, TOO_LONG, "701"),
        (embed, {"input": ["a", "a" * (LIMIT + 1)]}, 400, TOO_LONG, "Input 1"),
        (chat, saying("a" * 3_000_000), 413, None, "too large"),
        (chat, {"model": "other"}, 404, "model_not_found", "smollm2"),
        (chat, {"model": "minilm"}, 400, "model_not_supported", "only embeds"),
        (embed, {"model": "smollm2"}, 400, "model_not_supported", "only writes"),
        (chat, {"temprature": 0}, 400, "unknown_parameter", "temprature"),
        (chat, {"modalities": ["audio"]}, 400, UNSUPPORTED, "modalities"),
        (chat, {"functions": [{"name": "f"}]}, 400, UNSUPPORTED, "'tools'"),
        (chat, {"reasoning_effort": "high"}, 400, UNSUPPORTED, "reasoning_effort"),
        (complete, {"suffix": "end"}, 400, UNSUPPORTED, "suffix"),
        (complete, {"best_of": 2}, 400, UNSUPPORTED, "best_of"),
        (chat, {"messages": None}, 400, "missing_required_parameter", "messages"),
        (chat, {"messages": []}, 400, "invalid_value", "messages"),
        (chat, saying("a", "wizard"), 400, "invalid_value", "messages[0]"),
        (chat, saying(None), 400, "invalid_value", "no content"),
        (chat, saying([IMAGE]), 400, None, "image_url"),
        (chat, {"temperature": 3}, 400, "invalid_value", "temperature"),
        (chat, {"max_tokens": "9"}, 400, "invalid_type", "max_tokens"),
        (chat, {"n": 0}, 400, "invalid_value", "'n'"),
        (chat, {"top_logprobs": 2}, 400, None, "needs 'logprobs'"),
        (chat, {"logit_bias": {"256": 1}}, 400, None, "256"),
        (chat, {"tool_choice": "required"}, 400, None, "no tools"),
        (chat, {"tool_choice": "any"}, 400, "invalid_value", "tool_choice"),
        (
            chat,
            {"response_format": {"type": "json_schema"}},
            400,
            "missing_required_parameter",
            "json_schema",
        ),
        (
            chat,
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "x"}},
                },
                "stream": True,
            },
            400,
            None,
            "schema",
        ),
        (complete, {"prompt": ""}, 400, None, "empty"),
        (complete, {"prompt": [256]}, 400, None, "256"),
        (complete, {"prompt": ["a"] * 65, "n": 2}, 400, None, "128"),
        (embed, {"input": ""}, 400, None, "empty"),
        (embed, {"input": [1, "a"]}, 400, "invalid_value", "token ids"),
        (embed, {"input": [-1]}, 400, None, "own tokenizer"),
        (embed, {"dimensions": 9}, 400, None, "only 8"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_refusal_names_its_cause(ask, fields, status, code, cause, client):
    with pytest.raises(openai.APIStatusError) as refused:
        ask(client, extra_body=fields)
    error = refused.value
    assert (error.status_code, error.code, error.type) == (status, code, "invalid_request_error")
    assert cause in error.body["message"]


def test_other_routes_and_bodies_get_errors_of_the_same_form(client):
    with pytest.raises(openai.NotFoundError, match="no route") as refused:
        client.responses.create(model="smollm2", input="Hi")
    assert refused.value.type == "invalid_request_error"
    with pytest.raises(openai.NotFoundError, match="'owner/other' does not exist"):
        client.models.retrieve("owner/other")
    for body in b"{", b"[]", b'{"prompt": "\\ud800"}':
        with pytest.raises(urllib.error.HTTPError) as refused:
            urllib.request.urlopen(f"{ROOT}/v1/completions", body)
        assert refused.value.code == 400 and "JSON" in json.load(refused.value)["error"]["message"]
