"""`onnxjit serve`: starts a Ray of its own on this machine, and a model's service on it."""

from __future__ import annotations

import copy
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from pathlib import PurePath
from typing import Annotated

import typer

from onnxjit.api.state import state_of
from onnxjit.cli.common import Devices, Model, Precision, PrecisionName, Strict, Trust, load_session
from onnxjit.cli.models import ModelFile
from onnxjit.cli.terminal import working
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import Fail
from onnxjit.ray import serving
from onnxjit.ray.rules import Rules, served_outputs

_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's own ports run anyone's code. This keeps them on loopback, on Linux too, but for one
    # that Serve opens to all for each replica. So they also ask for a token.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # so that --device means what it says
}


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    name: Annotated[str, typer.Option(help="In URLs. The default is the file's.")] = "",
    replicas: Annotated[int, typer.Option(min=1, max=1024, help="Processes that run it.")] = 1,
    threads: Annotated[int, typer.Option(min=0, help="For each replica. 0 shares the cores.")] = 0,
    max_batch: Annotated[int, typer.Option(min=1, help="Requests that may run as one.")] = 1,
    batch_wait_ms: Annotated[float, typer.Option(min=0, help="For a batch to fill.")] = 2,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests that a replica holds.")] = 64,
    max_request_mb: Annotated[float, typer.Option(min=0)] = 64,
    strict: Strict = False,
    precision: Precision = PrecisionName.float32,
    on: Devices = None,
    trust: Trust = False,
) -> None:
    """Serve a model over HTTP, by the Open Inference Protocol (KServe v2)."""
    file, name = ModelFile.find(model, trust), name or PurePath(model).stem
    rules = Rules(name, max_batch, batch_wait_ms, max_queue, max_request_mb)
    _check_port(host, port)
    os.environ.update(_RAY | {"RAY_AUTH_TOKEN": secrets.token_hex()} | os.environ)
    ray_serve, ray = serving.import_serve(), sys.modules["ray"]
    threads = threads or max(default_threads() // replicas, 1)
    # What is wrong with the model is said plainly here, and the replicas find it compiled.
    with load_session(file, threads, strict, on, precision) as session:
        served_outputs(state_of(session).interface, rules)
        application = serving.application(
            copy.copy(session) if file.is_saved else os.path.abspath(file.path),
            session.get_session_options(),
            state_of(session).requested[0],
            **vars(rules),
            deployment={"num_replicas": replicas, "ray_actor_options": {"num_cpus": 0}},
        )
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    try:
        with working("Starting Ray"):
            logging.disable(logging.INFO)
            ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
            ray_serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            ray_serve.run(application, name="onnxjit", logging_config=quiet)
        stopped = threading.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopped.set())
        address = f"[{host}]" if ":" in host else host
        print(f"Serving http://{address}:{port}/v2/models/{name}", flush=True)
        stopped.wait()
        ray_serve.delete("onnxjit")  # it lets the requests under way end
    except (RuntimeError, OSError, ray.exceptions.RayError) as error:
        raise Fail(f"Ray could not run the service: {error}") from error
    finally:
        ray.shutdown()


def _check_port(host: str, port: int) -> None:
    """Refuses a port that is in use, since Ray Serve would retry for ever."""
    try:
        family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        raise Fail(f"Cannot listen on {host}:{port}: {error}. See --host and --port.") from None
