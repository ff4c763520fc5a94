"""Times each task of a session, and the machine's peak beside them."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxjit.api.explain import Task, describe, tasks_of
from onnxjit.api.options import settings_of
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.api.trace import TimedTask, lay_out
from onnxjit.compiler.families.cpu_module import CpuModule
from onnxjit.compiler.kernels.cpu import fma_peak
from onnxjit.compiler.schedule.bytecode import with_bytecode
from onnxjit.compiler.target import host_target
from onnxjit.devices.cpu.backend import Cpu
from onnxjit.execution.callbacks import Callbacks
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import THREADS, DevicePlan, KernelTask, Plan, RepeatTask, Segment
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.resources import Resources, SessionDevice
from onnxjit.runtime.run import Run


@dataclass(frozen=True)
class Timing:
    task: Task
    seconds: float
    flops: int


@dataclass(frozen=True)
class Temporary:
    device: str
    first: int
    last: int
    """The position of the last task that uses the temporary, as `first` is that of the first."""
    offset: int
    size: int


@dataclass(frozen=True)
class Profile:
    """The time of each task of a run, and the use of the arena."""

    timings: list[Timing]
    threads: int
    peak_flops: float
    """The float32 operations a second that the CPU reaches on that many threads."""
    temporaries: list[Temporary]

    def slowest(self, count: int = 10) -> list[int]:
        """The positions of the tasks that take the longest, with the slowest first."""
        return sorted(range(len(self.timings)), key=lambda at: -self.timings[at].seconds)[:count]

    def spans(self) -> list[TimedTask]:
        return lay_out((timing.task, timing.seconds) for timing in self.timings)


def profile(
    session: InferenceSession, feed: Mapping[str, Any], rounds: Iterable[object]
) -> Profile:
    """Times each task. Times are medians over whole runs, so that caches are as in real use."""
    variants, feeds = state_of(session).variants, state_of(session).check_feed(feed)
    threads, names = variants.settings.threads, variants.device_names
    _, executable = variants.run(run := Run(feeds))
    tasks, sizes = list(tasks_of(executable.plan)), executable.sizes(run)
    samples = []
    for _ in rounds:
        times: list[float] = []
        if variants.run(Run(feeds, times=times))[1] is executable:
            samples.append(times)
    timings = [
        Timing(
            describe(task, names, sizes),
            statistics.median(seconds),
            _value(task.flops, sizes) if isinstance(task, KernelTask | RepeatTask) else 0,
        )
        for task, *seconds in zip(tasks, *samples, strict=True)
    ]
    temporaries = list(_temporaries(executable.plan, names, sizes | {str(THREADS): threads}))
    return Profile(timings, threads, peak_flops(threads), temporaries)


def _value(dim: Dim, sizes: Mapping[str, int]) -> int:
    """A dim's value in the run, or 0 if it belongs to a body that the run did not get to."""
    value = dims.substitute(dim, sizes)
    return max(value, 0) if isinstance(value, int) else 0


def _temporaries(plan: Plan, names: Sequence[str], sizes: Mapping[str, int]) -> Iterator[Temporary]:
    for start, segment in zip(plan.positions(), plan.segments, strict=False):
        for device, lifetimes in zip(names, segment.lifetimes, strict=True):
            found = [(*x[:3], _value(x[3], sizes) * x[4]) for x in lifetimes]
            slots: Counter[int] = Counter()
            for slot, _, _, size in found:
                slots[slot] = max(slots[slot], size)
            offsets = dict(
                zip(slots, itertools.accumulate(slots.values(), initial=0), strict=False)
            )
            for slot, first, last, size in found:
                yield Temporary(device, start + first, start + last, offsets[slot], size)


def peak_flops(threads: int) -> float:
    """Times a plan whose only task is nothing but FMAs."""
    builder = CpuModule(host_target())
    launch = fma_peak.launch(host_target(), items=32 * threads)
    flops, scratch = dims.static(launch.flops), launch.arguments.scratch
    task = KernelTask(
        bindings=(),
        function=builder.function(launch),
        scalars=(),
        items=launch.items,
        scratch=scratch,
        effort=flops,
    )
    segment, device = Segment((), (), ((),), (task,), None), DevicePlan(builder.finish(), [])
    plan = with_bytecode(Plan({}, {}, (), {}, {}, (device,), (segment,)))
    devices, unused = [SessionDevice.on(Cpu())], Callbacks(settings_of(None), {}, lambda _: dict)
    executable, resources = Executable(plan, devices, unused, threads), Resources(devices)
    rounds = [list[float]() for _ in range(40)]
    for times in rounds:
        executable.run(Run({}, times=times), resources)
    return flops / min(rounds)[0]
