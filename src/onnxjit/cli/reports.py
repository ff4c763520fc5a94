"""The tables that commands print. Text from a model is never read as markup or escape codes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit import devices
from onnxjit.api.explain import summary, table
from onnxjit.api.providers import PROVIDERS
from onnxjit.devices.base import Candidate
from onnxjit.errors import Error, printable
from onnxjit.execution.self_check import require_right_answers

if TYPE_CHECKING:
    from onnxjit.tools.diff import Difference, Finding
    from onnxjit.tools.profile import Profile, Timing
    from onnxjit.tools.tuner import Tuner


def outputs_report(outputs: Mapping[str, Any]) -> str:
    rows = []
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray):
            rows.append((name, type(value).__name__, "", str(value)[:60]))
            continue
        first = ", ".join(
            f"{x:.5g}" if isinstance(x, float) else str(x) for x in value.flat[:6].tolist()
        )
        shape = "×".join(map(str, value.shape)) or "scalar"
        rows.append((name, str(value.dtype), shape, first + ", …" * (value.size > 6)))
    return table(("output", "type", "shape", "values"), rows)


def tried(candidate: Candidate) -> dict[str, Any]:
    problem = candidate.problem or _trouble(candidate.name)
    provider = PROVIDERS[candidate.name.partition(":")[0]]
    state = {"device": candidate.name, "works": not problem, "provider": provider}
    return state | {"description": candidate.description, "problem": problem or None}


def devices_report(found: Sequence[Mapping[str, Any]]) -> str:
    rows = [
        (x["device"], ("no", "yes")[x["works"]], x["provider"], x["description"]) for x in found
    ]
    problems = [printable(f"{x['device']}: {x['problem']}") for x in found if x["problem"]]
    return "\n\n".join([table(("device", "works", "provider", "description"), rows), *problems])


_PROBES = {
    "opencl": "kernel void probe(global int *x) { x[get_global_id(0)] = 7; }",
    "cuda": "__global__ void probe(int *x) { x[threadIdx.x] = 7; }",
}


def _trouble(name: str) -> str:
    """Why a device fails a test kernel.

    A driver may list a device that it cannot run anything on.
    """
    try:
        device = devices.get(name)
        if (language := name.partition(":")[0]) not in _PROBES:
            require_right_answers(device)
            return ""
        module = devices.Module(_PROBES[language], language)
        module["probe"](x := device.zeros(1, np.int32), grid=1, block=1)
        return "" if x.numpy()[0] == 7 else "a test kernel gave a wrong result. Update its driver."
    except Error as error:
        return f"{' '.join(str(error).split())} Update or reinstall its driver."


def latency_report(figures: Mapping[str, Any]) -> str:
    *times, (_, runs), (_, threads) = figures.items()
    rows = [(name.replace("_", " "), f"{seconds * 1e3:.3f}") for name, seconds in times]
    return f"{table(('', 'ms'), rows, right=(1,))}\n{runs} runs, threads: {threads}"


def profile_report(profile: Profile) -> str:
    total = sum(timing.seconds for timing in profile.timings)

    def figures(timings: Sequence[Timing]) -> tuple[str, ...]:
        seconds, flops = map(sum, zip(*((t.seconds, t.flops) for t in timings), strict=True))
        rate = flops / max(seconds, 1e-9)
        on_cpu = all(t.task.device in ("cpu", "host") for t in timings)
        share = f"{rate / profile.peak_flops:.0%}" if on_cpu else ""
        speed = (f"{rate / 1e9:.1f}", share) if flops else ("", "")
        return f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}", *speed

    columns = ("ms", "of time", "GFLOP/s", "of peak")
    tasks = [
        (str(index), t.task.engine, *figures([t]), t.task.detail, summary(t.task.nodes))
        for index, t in enumerate(profile.timings)
    ]
    engines = defaultdict(list)
    for timing in sorted(profile.timings, key=lambda timing: timing.task.engine):
        engines[timing.task.engine].append(timing)
    groups = [*engines.items(), ("all", profile.timings)] if engines else []
    totals = [(str(len(timings)), engine, *figures(timings)) for engine, timings in groups]
    head, right = ("#", "engine", *columns, "detail", "nodes"), (0, 2, 3, 4, 5)
    slowest = [tasks[index] for index in profile.slowest()]
    everything = [f"All {len(tasks)} kernels, in order:\n{table(head, tasks, right)}"]
    return "\n\n".join(
        (
            f"The slowest kernels:\n{table(head, slowest, right)}",
            f"By engine:\n{table(('tasks', 'engine', *columns), totals, right)}",
            *everything * (len(tasks) > len(slowest)),
            f"Peak of the CPU: {profile.peak_flops / 1e9:.0f} GFLOP/s in float32, "
            f"threads: {profile.threads}",
        )
    )


def tuning_report(tuner: Tuner, folder: Path) -> str:
    contests = sorted(tuner.problems.values(), key=lambda contest: -contest.seconds)
    rows = [
        (
            x.detail,
            f"{x.seconds * 1e3:.3f}",
            f"{x.seconds * x.share * 1e3:.3f}",
            str(x.best.engine),
            " ".join(f"{knob}={value}" for knob, value in x.best.knobs.items()),
        )
        for x in contests
        if x.best != x.usual
    ]
    tried = [share for contest in contests for _, share in contest.tried]
    before, after = sum(x.seconds for x in contests), sum(x.seconds * x.share for x in contests)
    head = ("problem", "untuned ms", "tuned ms", "engine", "knobs")
    lines = [table(head, rows, right=(1, 2)), ""] * bool(rows)
    lines.append(f"Tried {len(tried)} candidates for {len(contests)} problems.")
    if wrong := tried.count(None):
        lines.append(f"{wrong} failed or changed the outputs, and were left out.")
    if rows:
        lines.append(f"The problems took {before * 1e3:.2f} ms, and now take {after * 1e3:.2f}.")
        lines.append(f"The winners are stored in {printable(str(folder))}.")
    if not tuner.finished:
        lines.append("Some candidates were not reached. --seconds gives more time.")
    return "\n".join(lines)


def diff_report(found: Difference) -> str:
    def at(x: Finding) -> str:
        return f"node {x.node!r} ({printable(x.operator)}), in {x.value!r}: {printable(x.detail)}."

    sides = " and ".join(found.sides)
    lines = [
        f"{sides} part ways at {at(found.first)}"
        if found.first
        else f"{sides} agree on all {found.compared} values, within {found.tolerance:g}."
    ]
    if found.differs and not found.first:
        lines.append("The model as it is does differ, so the cause is in how its nodes are fused.")
    if found.jump:
        lines.append(f"The largest jump is at {at(found.jump)}")
    for what, firsts in (("infinity", found.infinities), ("NaN", found.nans)):
        lines += [f"On {side}, the first {what} is at {at(x)}" for side, x in firsts.items() if x]
        if not any(firsts.values()):
            lines.append(f"No node makes {'an' if what == 'infinity' else 'a'} {what}.")
    lines += [
        f"On {side}, the outputs change when every value is stored, so a run as usual may not "
        "have these values."
        for side in found.disturbed
    ]
    rows = [(name, f"{distance:.1e}") for name, distance in found.outputs.items()]
    return "\n".join([*lines, "", table(("output", "distance"), rows, right=(1,))])


def comparison_report(found: Mapping[str, Any]) -> str:
    (own, ours), (peer, theirs) = found["engines"].items()

    def row(label: str, key: str, unit: float, digits: int) -> tuple[str, ...]:
        if not ((a := ours[key]) and (b := theirs[key])):
            return label, "unknown", "unknown", ""
        return label, f"{a / unit:.{digits}f}", f"{b / unit:.{digits}f}", f"{a / b:.2f}"

    providers = (x["providers"][0].removesuffix("ExecutionProvider") for x in (ours, theirs))
    rows = [
        ("version", ours["version"], theirs["version"], ""),
        ("provider", *providers, ""),
        row("median latency, ms", "median", 1e-3, 3),
        row("fastest run, ms", "fastest", 1e-3, 3),
        row("90th percentile, ms", "90th_percentile", 1e-3, 3),
        row("first start, s", "first_start", 1, 2),
        row("later start, s", "later_start", 1, 2),
        row("peak memory of the first start, MB", "first_memory", 2**20, 0),
        row("peak memory later, MB", "later_memory", 2**20, 0),
        ("runs", str(ours["runs"]), str(theirs["runs"]), ""),
    ]
    speedup = theirs["median"] / ours["median"]
    speed = f"{max(speedup, 1 / speedup):.2f} times as {'fast' if speedup >= 1 else 'slow'} as"
    return "\n".join(
        [
            *_agreement(found["outputs"]),
            f"A run on {own} is {speed} on {peer}, with threads: {found['threads']}.",
            "",
            table(("", own, peer, "ratio"), rows, right=(1, 2, 3)),
            "",
            "A start goes from the import to the first result, in a new process.",
        ]
    )


def _agreement(outputs: Mapping[str, Any]) -> list[str]:
    excess = {name: x["distance"] / x["tolerance"] for name, x in outputs.items()}
    differing = sorted((name for name in outputs if excess[name] > 1), key=lambda x: -excess[x])
    if not differing:
        apart = max((x["distance"] for x in outputs.values()), default=0)
        return [f"The outputs agree: their relative L2 distance is at most {apart:.1e}."]
    return [
        f"The outputs DIFFER, {len(differing)} of {len(outputs)}:",
        *(printable(f"  {name}: {outputs[name]['detail']}") for name in differing[:5]),
        "Quantized activations and random operators do that between right engines too. "
        "`onnxjit diff` shows where it starts.",
    ]
