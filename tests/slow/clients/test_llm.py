"""The `llm` command, unchanged, talks to SmolLM2 and MiniLM behind `onnxjit serve`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

BIN = Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDER = "text-embedding-3-small"
"""`llm` knows only OpenAI's own names of embedding models."""


@contextlib.contextmanager
def serving(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    command = [sys.executable, "-m", "onnxjit", "serve", *arguments, "--port", port, "--strict"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "smollm2"
    export = "optimum.exporters.onnx", "-m", SMOL, "--task", "text-generation-with-past", folder
    subprocess.run([sys.executable, "-m", *export], check=True)
    with serving(folder) as url:
        yield url


@pytest.fixture(scope="module")
def embeddings():
    with serving("hf://Xenova/all-MiniLM-L6-v2", "--name", EMBEDDER) as url:
        yield url


@pytest.fixture
def llm(chat, embeddings, tmp_path):
    model = {"model_name": "smollm2", "api_base": chat}
    models = [
        model | {"model_id": "smol", "supports_schema": True, "supports_tools": True},
        model | {"model_id": "raw", "completion": True},
    ]
    (tmp_path / "extra-openai-models.yaml").write_text(json.dumps(models))
    own = {"LLM_USER_PATH": str(tmp_path), "OPENAI_BASE_URL": embeddings, "OPENAI_API_KEY": "none"}
    how = {"env": os.environ | own, "text": True, "stdin": subprocess.DEVNULL}
    return lambda *words: subprocess.check_output([BIN / "llm", *words], **how)


GREEDY = "-o", "temperature", "0", "-o", "max_tokens", "60"


def test_a_conversation(llm):
    question = "What is the capital of France?"
    streamed = llm("-m", "smol", *GREEDY, question)
    assert "Paris" in streamed and llm("-m", "smol", *GREEDY, "--no-stream", question) == streamed
    assert "Berlin" in llm("--continue", *GREEDY, "And what is the capital of Germany?")
    first, second = json.loads(llm("logs", "--current", "--json"))
    assert second["input_tokens"] > first["input_tokens"] + first["output_tokens"] > 0


def test_a_completion(llm):
    assert "Paris" in llm(
        "-m", "raw", *GREEDY, "Rome is the capital of Italy. The capital of France is"
    )


def test_a_schema(llm):
    answer = json.loads(
        llm("-m", "smol", *GREEDY, "--schema", "name, age int", "Rex is a dog of 3.")
    )
    assert {key: type(x) for key, x in answer.items()} == {"name": str, "age": int}


def test_a_search_by_meaning(llm):
    texts = {"pets": "The cat sleeps on the sofa.", "money": "The markets fell sharply today."}
    for key, text in texts.items():
        llm("embed", "notes", key, "-m", EMBEDDER, "-c", text)
    for key, query in {"pets": "a tired kitten", "money": "shares lost value"}.items():
        assert json.loads(llm("similar", "notes", "-n", "1", "-c", query))["id"] == key


def test_embeddings_are_those_of_sentence_transformers(embeddings):
    from sentence_transformers import SentenceTransformer

    texts = ["A cat sleeps.", "The markets fell. " * 40, "  Ünïcode 日本語 ", "x"]
    answer = openai.OpenAI(base_url=embeddings, api_key="none").embeddings.create(
        model=EMBEDDER, input=texts
    )
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-5)
