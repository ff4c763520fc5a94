"""`onnxjit serve`: answers for some models over HTTP, from processes that it keeps alive."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Annotated

import typer

from onnxjit.api.models import hub
from onnxjit.api.options import SessionOptions
from onnxjit.cli.common import Devices, PrecisionOrSaved, SkipPadding, Strict, Trust, option_fields
from onnxjit.cli.models import ModelFile, providers_named
from onnxjit.cli.repository import models_in
from onnxjit.cli.terminal import tell
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument, printable


def serve(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Files, folders of text models or in Triton's layout, or hf://owner/repo."
        ),
    ],
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    name: Annotated[str, typer.Option(help="The default is the file's or the folder's.")] = "",
    replicas: Annotated[int, typer.Option(min=1, max=1024, help="Processes that run it.")] = 1,
    threads: Annotated[int, typer.Option(min=0, help="For each replica. 0 shares the cores.")] = 0,
    max_batch: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Requests that may run as one.",
            show_default="1, or 64 for a language model",
        ),
    ] = None,
    batch_wait_ms: Annotated[float, typer.Option(min=0, help="For a batch to fill.")] = 2,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests that a replica holds.")] = 64,
    max_request_mb: Annotated[float, typer.Option(min=0)] = 64,
    stuck_after_s: Annotated[float, typer.Option(min=0, help="A longer run fails /ready.")] = 60,
    cache_mb: Annotated[
        float | None,
        typer.Option(min=0, help="For a language model's KV caches. Past it, requests wait."),
    ] = None,
    speculate: Annotated[bool, typer.Option(help="Propose tokens from the context.")] = True,
    openai: Annotated[
        bool, typer.Option("--openai", help="Serve each file with the tokenizer of its folder.")
    ] = False,
    strict: Strict = False,
    precision: PrecisionOrSaved = None,
    skip_padding: SkipPadding = False,
    on: Devices = None,
    trust: Trust = False,
) -> None:
    """Serve models over HTTP, by OpenAI's protocol or the Open Inference Protocol (KServe v2)."""
    from onnxjit.serving import opening, supervisor
    from onnxjit.serving.rules import LanguageRules, Rules

    found = [one for given in models for one in _named(given, trust, openai)]
    if name and len(found) > 1:
        raise InvalidArgument("--name is for one model. Several take the names of their files.")
    if twice := [x for x, count in Counter(x for x, _, _ in found).items() if count > 1]:
        raise InvalidArgument(
            f"Two models have the name {twice[0]!r}. Rename a file, or use Triton's layout."
        )
    language = LanguageRules(max_batch, cache_mb, speculate)
    limits = max_batch or 1, batch_wait_ms, max_queue, max_request_mb, stuck_after_s
    every = [Rules(name or own, *limits, version, isinstance(x, str)) for own, version, x in found]
    opening.require("uvicorn", text=any(rules.speaks_openai for rules in every))
    threads = threads or max(default_threads() // replicas, 1)
    options = SessionOptions(**option_fields(threads, strict, precision, skip_padding))
    how = options, providers_named(on)
    openers = [
        functools.partial(opening.open_text_model, x, *how, language)
        if isinstance(x, str)
        else functools.partial(x.open, *how)
        for _, _, x in found
    ]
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
            name = rules.name
            where = f"v1 with the model {name!r}" if rules.speaks_openai else f"v2/models/{name}"
            print(f"Serving http://{address}:{port}/{where}", flush=True)
        running.keep_alive()


def _named(given: str, trust: bool, openai: bool) -> Iterator[tuple[str, str, ModelFile | str]]:
    """The name, the version and the file of each model that an argument stands for. A model of text
    has its place instead of a file."""
    from onnxjit.serving.opening import is_text_folder

    is_folder = os.path.isdir(given)
    if versions := models_in(Path(given)) if is_folder else []:
        for name, version, path in versions:
            if Path(given, name, "config.pbtxt").exists():
                tell(f"The config.pbtxt of {name} is not read. The command's options hold for it.")
            yield name, version, ModelFile.find(str(path), trust)
    elif (is_text := is_text_folder(given)) or (openai and not is_folder):
        place = PurePath(given if given.startswith(hub.SCHEME) else os.path.abspath(given))
        if not is_text:
            place = place.parents[place.parent.name == "onnx"]
        yield place.name.partition("@")[0], "1", given
    elif is_folder:
        raise InvalidArgument(
            f"The folder {printable(given)} has no NAME/VERSION/model.onnx and no tokenizer.json. "
            "Name a model's file, the folder of a language or embedding model, or a folder in "
            "Triton's layout."
        )
    else:
        yield PurePath(given).stem, "1", ModelFile.find(given, trust)
