"""`onnxjit serve`: answers for some models over HTTP, from processes that it keeps alive."""

from __future__ import annotations

import contextlib
import functools
import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Annotated

import typer

from onnxjit.api.options import SessionOptions
from onnxjit.cli.common import Devices, PrecisionOrSaved, SkipPadding, Strict, Trust, option_fields
from onnxjit.cli.models import ModelFile, providers_named
from onnxjit.cli.repository import models_in
from onnxjit.cli.terminal import tell
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument


def serve(
    models: Annotated[
        list[str],
        typer.Argument(help="Paths, hf://owner/repo/file, or folders in Triton's layout."),
    ],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    name: Annotated[str, typer.Option(help="In URLs. The default is the file's.")] = "",
    replicas: Annotated[int, typer.Option(min=1, max=1024, help="Processes that run it.")] = 1,
    threads: Annotated[int, typer.Option(min=0, help="For each replica. 0 shares the cores.")] = 0,
    max_batch: Annotated[int, typer.Option(min=1, help="Requests that may run as one.")] = 1,
    batch_wait_ms: Annotated[float, typer.Option(min=0, help="For a batch to fill.")] = 2,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests that a replica holds.")] = 64,
    max_request_mb: Annotated[float, typer.Option(min=0)] = 64,
    stuck_after_s: Annotated[float, typer.Option(min=0, help="A longer run fails /ready.")] = 60,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    skip_padding: SkipPadding = False,
    on: Devices = None,
    trust: Trust = False,
) -> None:
    """Serve models over HTTP, by the Open Inference Protocol (KServe v2)."""
    from onnxjit.serving import opening, supervisor
    from onnxjit.serving.rules import Rules

    found = [one for given in models for one in _named(given, trust)]
    if name and len(found) > 1:
        raise InvalidArgument("--name is for one model. Several take the names of their files.")
    if twice := [x for x, count in Counter(x for x, _, _ in found).items() if count > 1]:
        raise InvalidArgument(
            f"Two models have the name {twice[0]!r}. Rename a file, or use Triton's layout."
        )
    limits = max_batch, batch_wait_ms, max_queue, max_request_mb, stuck_after_s
    every = [Rules(name or own, *limits, version) for own, version, _ in found]
    opening.require("uvicorn")
    threads = threads or max(default_threads() // replicas, 1)
    options = SessionOptions(**option_fields(threads, strict, precision, skip_padding))
    how = options, providers_named(on)
    openers = [functools.partial(file.open, *how) for _, _, file in found]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        supervisor.bind(host, port) as listener,
        supervisor.Supervisor(list(zip(openers, every, strict=True)), listener, tell) as running,
    ):
        running.start(replicas)
        address = f"[{host}]" if ":" in host else host
        for rules in every:
            print(f"Serving http://{address}:{port}/v2/models/{rules.name}", flush=True)
        running.keep_alive()


def _named(given: str, trust: bool) -> Iterator[tuple[str, str, ModelFile]]:
    """The name, the version and the file of each model that an argument stands for."""
    if not Path(given).is_dir():
        yield PurePath(given).stem, "1", ModelFile.find(given, trust)
        return
    for name, version, path in models_in(Path(given)):
        if Path(given, name, "config.pbtxt").exists():
            tell(f"The config.pbtxt of {name} is not read. The command's options hold for it.")
        yield name, version, ModelFile.find(str(path), trust)
