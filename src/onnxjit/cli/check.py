"""`onnxjit devices --check`: runs every engine of a device, and compares it with the CPU."""

from __future__ import annotations

import platform
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import onnxjit
from onnxjit.api.explain import table, tasks_of
from onnxjit.api.providers import config_of
from onnxjit.api.state import state_of
from onnxjit.cli.check_cases import Case, CaseBuilder, cases
from onnxjit.compiler.kernels.engine import EngineCandidates, EngineChoice
from onnxjit.devices.device import backend_of
from onnxjit.errors import Error, printable
from onnxjit.execution.variants import Variants
from onnxjit.plan.records import KernelTask
from onnxjit.runtime.run import Run
from onnxjit.tools.distance import distance

_RUNS = 3
"""The first launches each kernel, and later ones replay a graph. All must give the same bits."""


@dataclass(frozen=True)
class Finding:
    case: str
    type: str
    engines: str
    error: float | None
    """The largest relative L2 distance from the CPU's result, if the case ran."""
    problem: str


def check(device: onnxjit.devices.Device) -> dict[str, Any]:
    traits = backend_of(device).traits
    assert traits
    fitting = (x for x in cases(traits.units) if not x.rounding or "tf32" in traits.tensor_types)
    findings = [finding for case in fitting for finding in _Trial(device, case).findings()]
    system = f"{platform.platform()}, Python {platform.python_version()}"
    return {
        "device": device.name,
        "description": device.description,
        "software": f"onnxjit {onnxjit.__version__} on {system}",
        "failures": sum(bool(x.problem) for x in findings),
        "findings": findings,
    }


class _Trial:
    def __init__(self, device: onnxjit.devices.Device, case: Case) -> None:
        self._case, builder = case, CaseBuilder(case.dtype)
        builder.g.output(case.build(builder), "y")
        self._feeds = [builder.feed(size) for size in case.sizes]
        exact = builder.g.session(onnxjit.SessionOptions(precision="fma"), ["CPUExecutionProvider"])
        self._expected = [exact.run(None, feed)[0] for feed in self._feeds]
        precision = "half" if case.rounding == "half" else "float32"
        options = onnxjit.SessionOptions(precision=precision, log_severity_level=3)
        self._state = state_of(builder.g.session(options, ["CPUExecutionProvider"]))
        self._config = config_of(device, use_tf32=case.rounding == "tf32")

    def findings(self) -> Iterator[Finding]:
        """One for the usual engines, and one for each other that could serve the case."""
        others: list[str] = []
        yield self._try("", others)
        for engine in dict.fromkeys(others):
            if not self._case.rounding or engine.startswith("tensor_"):
                yield self._try(engine, [])

    def _try(self, wanted: str, others: list[str]) -> Finding:
        def choose(menu: EngineCandidates) -> EngineChoice:
            others.extend((names := list(menu.applicable()))[1:])
            return EngineChoice(wanted if wanted in names else None)

        case, state, engines = self._case, self._state, {wanted: None} if wanted else {}
        errors, problem = [], ""
        try:
            parts = state.variants.source, [self._config], state.settings, state.registered
            variants = Variants(*parts, choose)
            for size, feed, expected in zip(case.sizes, self._feeds, self._expected, strict=True):
                (first, executable), *later = (variants.run(Run(feed)) for _ in range(_RUNS))
                tasks = (x for x in tasks_of(executable.plan) if isinstance(x, KernelTask))
                engines |= dict.fromkeys(task.engine for task in tasks)
                errors.append(distance(first["y"], expected))
                if not errors[-1] <= case.tolerance:
                    problem = problem or f"wrong at size {size}"
                if not all(np.array_equal(first["y"], x["y"]) for x, _ in later):
                    problem = problem or f"differs from run to run at size {size}"
            error = max(errors)
        except Error as failure:
            error, problem = None, printable(" ".join(str(failure).split()))
        return Finding(case.name, case.rounding or case.dtype, ", ".join(engines), error, problem)


def report(found: Mapping[str, Any]) -> str:
    rows = [
        (x.case, x.type, x.engines, "" if x.error is None else f"{x.error:.0e}", x.problem or "ok")
        for x in found["findings"]
    ]
    verdict = f"{len(rows) - found['failures']} of {len(rows)} checks agree with the CPU."
    if found["failures"]:
        verdict += " Do not rely on this device, and please report this text."
    head = f"{found['device']}: {found['description']}\n{found['software']}"
    return "\n\n".join([head, table(("case", "type", "engines", "error", "result"), rows), verdict])
