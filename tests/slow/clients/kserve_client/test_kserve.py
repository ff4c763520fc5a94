"""KServe's own client, against `onnxjit serve`. It has an environment of its own for its pins."""

import asyncio
import socket
import subprocess
import sys

import numpy as np
import pytest
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

import onnxjit


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    g = onnxjit.Graph()
    g.output(g.Log(g.input("x", ["n", 3])), "y")
    g.save(path := tmp_path_factory.mktemp("served") / "log.onnx")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "onnxjit", "serve", path, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize("binary", [False, True])
def test_health_and_numbers_that_json_lacks(url, binary):
    async def ask():
        client = InferenceRESTClient(RESTConfig(protocol="v2"))
        assert await client.is_server_live(url) and await client.is_server_ready(url)
        assert await client.is_model_ready(url, "log")
        given = InferInput("x", [1, 3], "FP32")
        given.set_data_from_numpy(np.float32([[1, 0, -1]]), binary)
        request = InferRequest("log", [given], parameters={"binary_data_output": binary})
        return await client.infer(url, request, model_name="log")

    (output,) = asyncio.run(ask()).outputs
    np.testing.assert_array_equal(
        output.as_numpy(), np.float32([[0, -np.inf, np.nan]]), strict=True
    )
