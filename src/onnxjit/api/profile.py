"""Times each task of a session, and the machine's peak beside them."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.api.explain import Task, describe, tasks_of
from onnxjit.api.session import InferenceSession
from onnxjit.compiler.kernels import peak
from onnxjit.compiler.schedule.module import ModuleBuilder
from onnxjit.compiler.target import host_target
from onnxjit.devices.base import Device
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import KernelTask
from onnxjit.runtime.executable import Run


@dataclass(frozen=True)
class Timing:
    task: Task
    seconds: float
    flops: int


@dataclass(frozen=True)
class Profile:
    timings: list[Timing]
    threads: int
    peak_flops: float
    """Float32 operations a second on that many threads."""


def profile(
    session: InferenceSession, feed: Mapping[str, Any], rounds: Iterable[object]
) -> Profile:
    """Medians over whole runs, so that each kernel finds the caches as it would in use."""
    variants, feeds = session._variants, session._check_feed(feed)
    threads, device = variants.settings.threads, variants.device
    _, executable = variants.run(run := Run(feeds))
    tasks, sizes = list(tasks_of(executable.plan)), executable.sizes(run)
    samples = []
    for _ in rounds:
        times: list[float] = []
        if variants.run(Run(feeds, times=times))[1] is executable:
            samples.append(times)
    timings = [
        Timing(
            describe(task, device.name, sizes),
            statistics.median(seconds),
            dims.evaluate(task.flops, sizes) if isinstance(task, KernelTask) else 0,
        )
        for task, *seconds in zip(tasks, *samples, strict=True)
    ]
    return Profile(timings, threads, peak_flops(device, threads))


def peak_flops(device: Device, threads: int) -> float:
    builder = ModuleBuilder(host_target())
    launch = peak.launch(host_target(), items=32 * threads)
    flops, scratch = dims.static(launch.flops), launch.arguments.scratch
    task = KernelTask(
        builder.function(launch), (), (), launch.items, scratch, flops, flops, "", (), ()
    )
    table: list[Dim] = []

    def row(dim: Dim) -> int:
        table.append(dim)
        return len(table) - 1

    recording = device.load(builder.finish(), [], 0, 0).record([task], 0, row)
    commands, workspace = recording.bind(np.array(table, np.int64), threads), device.workspace()
    times: list[float] = []
    for _ in range(40):
        commands.replay(workspace, {}, times)
    return flops / min(times)
