"""The peer of `onnxjit serve`: ONNX Runtime behind FastAPI, for binary tensors of int64."""

import json
import sys

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

HEADER_LENGTH = "Inference-Header-Content-Length"

path, port, threads = sys.argv[1:]
(options := onnxruntime.SessionOptions()).intra_op_num_threads = int(threads)
session, app = onnxruntime.InferenceSession(path, options), FastAPI()


@app.get("/v2/health/ready")
async def ready() -> dict:
    return {"ready": True}


@app.post("/v2/models/model/infer")
async def infer(request: Request) -> Response:
    body, offset = await request.body(), int(request.headers[HEADER_LENGTH])
    message, feed = json.loads(body[:offset]), {}
    for tensor in message["inputs"]:
        size = tensor["parameters"]["binary_data_size"]
        feed[tensor["name"]] = np.frombuffer(body, np.int64, size // 8, offset).reshape(
            tensor["shape"]
        )
        offset += size
    (y,) = await run_in_threadpool(session.run, None, feed)
    output = {"name": session.get_outputs()[0].name, "datatype": "FP32", "shape": y.shape}
    outputs = [output | {"parameters": {"binary_data_size": y.nbytes}}]
    head = json.dumps({"id": message["id"], "outputs": outputs}).encode()
    return Response(head + y.tobytes(), headers={HEADER_LENGTH: str(len(head))})


uvicorn.run(app, port=int(port), access_log=False, log_level="error")
