"""Measures onnxjit and ONNX Runtime on one model: a process each, the same threads and inputs."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnxjit.api.feeds import FeedChecker
from onnxjit.cli import data, engine_process
from onnxjit.cli.common import Subject, option_fields
from onnxjit.cli.models import providers_named
from onnxjit.cli.terminal import working
from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.lower import lower
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import Error, Fail, Unavailable
from onnxjit.execution import tuning_results
from onnxjit.execution.saved import SavedFile
from onnxjit.plan.interface import Interface
from onnxjit.storage.source import Source
from onnxjit.tools import peer
from onnxjit.tools.distance import describe_difference, distance, usual_tolerance
from onnxjit.tools.peer import PEER

OWN = "onnxjit"

_Call: TypeAlias = Callable[..., Any]

_TURN_SECONDS = 0.5
"""The engines take turns, so that a slow spell of the machine meets both."""

_PAUSE_SECONDS = 0.25
"""The pause in which one engine's spinning threads go to sleep, before the other's turn."""


@contextlib.contextmanager
def _engine(module: str, cache: Path, quiet: bool) -> Iterator[_Call]:
    """Starts an `engine_process`, and yields the function that calls its methods."""
    process = subprocess.Popen(
        [sys.executable, "-P", *["-W", "ignore"] * quiet, engine_process.__file__, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"ORT_DISABLE_TELEMETRY": "1", "ONNXJIT_CACHE": str(cache)},
    )

    def call(method: str, *arguments: object) -> Any:
        assert process.stdin and process.stdout
        try:
            pickle.dump((method, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            result, problem = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            result, problem = None, f"its process ended with the status {process.wait()}."
        if problem is None:
            return result
        if module == OWN:
            raise Fail(f"onnxjit cannot run this model: {problem}")
        if problem == engine_process.IS_ALIAS:
            raise Unavailable(peer.IS_ALIAS)
        raise Fail(
            f"ONNX Runtime cannot run this model: {' '.join(problem.split())[:500]} "
            "Without --against, onnxjit is measured alone."
        )

    try:
        yield call
    finally:
        process.kill()
        with contextlib.suppress(OSError):
            process.communicate()


def compare(subject: Subject, seconds: float) -> dict[str, Any]:
    """Each engine starts twice, and the second process is timed for `seconds`. Only the first
    start has an empty cache. A start's memory is the peak resident bytes of its process."""
    model, providers = subject.file, providers_named(subject.on)
    peer.require_peer()
    threads = subject.threads or default_threads()
    with contextlib.ExitStack() as stack:
        saved = SavedFile.open(model.path) if model.is_saved else None
        source, sizes = (saved.source, dict(saved.sizes)) if saved else (Source(model.path), {})
        interface, locations = _outline(source, sizes)
        feed = FeedChecker(interface)(subject.feed_for(interface).arrays)
        path = stack.enter_context(peer.unpacked(source, locations)) if saved else model.path
        cache = stack.enter_context(_empty_cache())
        chosen = [
            (x, {}) if isinstance(x, str) else tuple(x)
            for x in providers or (saved.providers if saved else ())
        ]
        own = option_fields(threads, subject.strict, subject.precision, subject.skip_padding)
        requests = {
            PEER: (str(path), False, {"intra_op_num_threads": threads, "log_severity_level": 4}),
            OWN: (str(model.path), model.is_saved, own),
        }
        engines: dict[str, dict[str, Any]] = {OWN: {}, PEER: {}}
        calls = {}
        for name, request in requests.items():
            with working(f"Starting {name}"), _engine(name, cache, quiet=False) as call:
                engines[name]["first_start"] = call("start", name, *request, sizes, chosen, feed)
                engines[name]["first_memory"] = call("peak_memory")
        with working("Measuring"):
            for name, request in requests.items():
                calls[name] = call = stack.enter_context(_engine(name, cache, quiet=True))
                engines[name]["later_start"] = call("start", name, *request, sizes, chosen, feed)
                time.sleep(_PAUSE_SECONDS)
            for name, times in _take_turns(calls, seconds).items():
                engines[name]["later_memory"] = calls[name]("peak_memory")
                engines[name] |= calls[name]("about") | data.spread(times)
        ours, theirs = calls[OWN]("outputs"), calls[PEER]("outputs")
    outputs = {name: _agreement(ours[name], theirs[name]) for name in ours}
    agree = all(x["distance"] <= x["tolerance"] for x in outputs.values())
    return {"agree": agree, "outputs": outputs, "threads": threads, "engines": engines}


def _outline(source: Source, sizes: Mapping[str, int]) -> tuple[Interface, Sequence[str]]:
    """The model's interface and data files. No kernel is compiled here, and nothing is kept."""
    model = Model(source, sizes)
    try:
        shapes = {name: node.shape for name, node in lower(model).graph.inputs.items()}
    except (NeedsFeed, Error):  # starting the engines shows the error, and who has it
        shapes = {}
    return model.interface.implying(shapes), model.locations


@contextlib.contextmanager
def _empty_cache() -> Iterator[Path]:
    """A cache with no plans, and with the tuning results that the user's sessions have."""
    with tempfile.TemporaryDirectory(prefix="onnxjit-") as folder:
        if tuning := tuning_results.folder():
            with contextlib.suppress(OSError):
                shutil.copytree(tuning, Path(folder, tuning.name))
        yield Path(folder)


def _take_turns(calls: Mapping[str, _Call], seconds: float) -> dict[str, list[float]]:
    """Times the engines in turns.

    A slow model gets fewer turns, since each has at least three runs.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    spent = 0.0
    while not spent or spent < seconds * len(calls):
        for name, call in calls.items():
            start = time.perf_counter()
            times[name] += call("measure", min(seconds, _TURN_SECONDS))
            spent += time.perf_counter() - start
            time.sleep(_PAUSE_SECONDS)
    return times


def _agreement(ours: Any, theirs: Any) -> dict[str, Any]:
    detail = describe_difference(ours, theirs, apart := distance(ours, theirs))
    return {"distance": apart, "tolerance": usual_tolerance([theirs]), "detail": detail}
