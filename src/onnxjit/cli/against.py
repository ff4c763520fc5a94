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
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from onnxjit.api.feeds import FeedChecker
from onnxjit.cli import engine_process
from onnxjit.cli.common import Subject, option_fields
from onnxjit.cli.data import plain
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

_TURN_SECONDS = 0.5
"""The engines take turns, so that a slow spell of the machine meets both."""

_PAUSE_SECONDS = 0.25
"""The pause in which one engine's spinning threads go to sleep, before the other's turn."""


@dataclass(frozen=True)
class Figures:
    """What was measured of one engine."""

    version: str
    providers: Sequence[str]
    median: float
    fastest: float
    slow: float
    """The 90th percentile."""
    runs: int
    first_start: float
    later_start: float
    """The seconds from the import to the first result. Only the first start has an empty cache."""
    first_memory: int | None
    later_memory: int | None
    """The peak resident bytes of the processes of those two starts."""


@dataclass(frozen=True)
class Agreement:
    distance: float
    tolerance: float
    detail: str


@dataclass(frozen=True)
class Comparison:
    agree: bool
    outputs: Mapping[str, Agreement]
    threads: int
    engines: Mapping[str, Figures]

    def for_json(self) -> dict[str, Any]:
        described: dict[str, Any] = plain(self)
        for figures in described["engines"].values():
            figures["90th_percentile"] = figures.pop("slow")
        return described


class _Process:
    """A running `engine_process`."""

    def __init__(self, module: str, cache: Path, quiet: bool) -> None:
        self._module = module
        environment = {"ORT_DISABLE_TELEMETRY": "1", "ONNXJIT_CACHE": str(cache)}
        self._process = subprocess.Popen(
            [sys.executable, "-P", *["-W", "ignore"] * quiet, engine_process.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
        )
        self._send(sys.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # reading its answer finds out that it has died
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()

    def call(self, method: str, *arguments: object) -> Any:
        assert self._process.stdout
        self._send((method, arguments))
        try:
            result, problem = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            result, problem = None, f"its process ended with the status {self._process.wait()}."
        if problem is None:
            return result
        if self._module == OWN:
            raise Fail(f"onnxjit cannot run this model: {problem}")
        if problem == engine_process.IS_ALIAS:
            raise Unavailable(peer.IS_ALIAS)
        raise Fail(
            f"ONNX Runtime cannot run this model: {' '.join(problem.split())[:500]} "
            "Without --against, onnxjit is measured alone."
        )


def compare(subject: Subject, seconds: float) -> Comparison:
    """Each engine starts twice, and the second process is timed for `seconds`."""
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
        own = option_fields(threads, subject.strict, subject.precision)
        requests = {
            PEER: (str(path), False, {"intra_op_num_threads": threads, "log_severity_level": 4}),
            OWN: (str(model.path), model.is_saved, own),
        }
        first, later, processes = {}, {}, {}
        for name, request in requests.items():
            with working(f"Starting {name}"), _Process(name, cache, quiet=False) as process:
                start, _ = process.call("start", name, *request, sizes, chosen, feed)
                first[name] = start, process.call("peak_memory")
        with working("Measuring"):
            for name, request in requests.items():
                processes[name] = stack.enter_context(_Process(name, cache, quiet=True))
                later[name] = processes[name].call("start", name, *request, sizes, chosen, feed)
                time.sleep(_PAUSE_SECONDS)
            times = _take_turns(processes, seconds)
        engines = {
            name: Figures(
                version=processes[name].call("version"),
                providers=later[name][1],
                median=float(np.median(times[name])),
                fastest=min(times[name]),
                slow=float(np.percentile(times[name], 90)),
                runs=len(times[name]),
                first_start=first[name][0],
                later_start=later[name][0],
                first_memory=first[name][1],
                later_memory=processes[name].call("peak_memory"),
            )
            for name in (OWN, PEER)
        }
        ours, theirs = (processes[name].call("outputs") for name in (OWN, PEER))
    outputs = {name: _agreement(ours[name], theirs[name]) for name in ours}
    agree = all(x.distance <= x.tolerance for x in outputs.values())
    return Comparison(agree, outputs, threads, engines)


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


def _take_turns(processes: Mapping[str, _Process], seconds: float) -> dict[str, list[float]]:
    """Times the engines in turns.

    A slow model gets fewer turns, since each has at least three runs.
    """
    times: dict[str, list[float]] = {name: [] for name in processes}
    spent = 0.0
    while not spent or spent < seconds * len(processes):
        for name, process in processes.items():
            start = time.perf_counter()
            times[name] += process.call("measure", min(seconds, _TURN_SECONDS))
            spent += time.perf_counter() - start
            time.sleep(_PAUSE_SECONDS)
    return times


def _agreement(ours: Any, theirs: Any) -> Agreement:
    apart = distance(ours, theirs)
    return Agreement(apart, usual_tolerance([theirs]), describe_difference(ours, theirs, apart))
