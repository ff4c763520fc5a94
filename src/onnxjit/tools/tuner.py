"""Measures engines and knobs inside the model itself, where kernels find the caches as in use.

Each trial compiles the model with one candidate for every problem that has any left, and times its
tasks in turns with those of the untuned plan. A problem tries the other engines, and then one knob
after another.
"""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxjit.api.explain import describe, tasks_of
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.compiler.kernels.engine import EngineCandidates, EngineChoice, Options, likely_best
from onnxjit.errors import Error
from onnxjit.execution import tuning_results
from onnxjit.execution.variants import Variants
from onnxjit.plan.records import KernelTask, RepeatTask
from onnxjit.runtime.run import Run
from onnxjit.tools.distance import distance

_MARGIN = 0.97
"""A candidate must take less than this share of the best time so far."""

_TOLERANCE = 1e-4
"""The relative L2 distance from the untuned outputs at which a candidate counts as wrong."""

_HALF_TOLERANCE = 1e-2
_TRIAL_SECONDS = 0.5
_FEWEST_RUNS = 5


@dataclass
class ProblemTuning:
    """The tuning of one problem, which several layers may share."""

    menu: Mapping[str, Options]
    usual: EngineChoice
    best: EngineChoice
    detail: str = ""
    seconds: float = 0
    """The problem's untuned time in one run."""
    share: float = 1
    """The best candidate's time, as a share of the untuned time."""
    tried: list[tuple[EngineChoice, float | None]] = field(default_factory=list)
    """The candidates tried so far, with their shares. One that gave a wrong result has None."""

    def candidates(self) -> Iterator[EngineChoice]:
        """The candidates to try. Each changes one thing in the best so far."""
        for engine, options in list(self.menu.items())[1:]:
            yield EngineChoice(engine, likely_best(options))
        engine = self.best.engine or ""
        for knob, values in self.menu[engine].items():
            yield from (
                EngineChoice(engine, {**self.best.knobs, knob: value}) for value in values[1:]
            )


class Tuner:
    """Tunes every problem of one session, at the shapes of one feed."""

    def __init__(self, session: InferenceSession, feed: Mapping[str, Any], folder: Path) -> None:
        self.problems: dict[str, ProblemTuning] = {}
        self.finished = False
        """Whether every candidate has been tried."""
        self._state, self._folder = state_of(session), folder
        self._untuned = self._compiled({})
        self._first = Run(self._state.check_feed(feed))
        self._expected, executable = self._untuned.run(self._first)
        names, sizes = self._untuned.device_names, executable.sizes(self._first)
        details = {
            key: describe(task, names, sizes).detail.partition(",")[0]
            for task in tasks_of(executable.plan)
            for key in _problems(task)
        }
        self.problems = {key: one for key, one in self.problems.items() if key in details}
        for key, tuning in self.problems.items():
            tuning.detail = details[key]

    def run(self, seconds: float, progress: Callable[[int, int], None]) -> None:
        """Tunes, and stores each winner at once.

        `progress` gets the counts of trials and of winners.
        """
        deadline, longest = time.monotonic() + seconds, 0.0
        queues = {key: tuning.candidates() for key, tuning in self.problems.items()}
        while picks := {key: x for key, queue in queues.items() if (x := next(queue, None))}:
            if (start := time.monotonic()) + longest >= deadline:
                return
            self._try(picks, deadline)
            longest = max(longest, time.monotonic() - start)
            problems = self.problems.values()
            progress(sum(len(c.tried) for c in problems), sum(c.best != c.usual for c in problems))
        self.finished = True
        for key, tuning in self.problems.items():  # so that no earlier winner lingers
            tuning_results.save(self._folder, key, tuning.best)

    def _compiled(self, picks: Mapping[str, EngineChoice]) -> Variants:
        def choose(menu: EngineCandidates) -> EngineChoice:
            applicable = menu.applicable()
            engine, options = next(iter(applicable.items()))
            if len(applicable) > 1 or any(len(values) > 1 for values in options.values()):
                usual = EngineChoice(engine, likely_best(options))
                self.problems.setdefault(menu.key, ProblemTuning(applicable, usual, usual))
            return picks.get(menu.key, EngineChoice())

        state = self._state
        source = state.variants.source
        return Variants(source, state.configs, state.settings, state.registered, choose)

    def _again(self, times: list[float] | None = None) -> Run:
        return Run(self._first.feeds, entropy=self._first.entropy, times=times)

    def _try(self, picks: Mapping[str, EngineChoice], deadline: float) -> None:
        try:
            candidate = self._compiled(picks)
            right = _agree(candidate.run(self._again())[0], self._expected)
        except Error:  # a driver may refuse a tile, for one
            right = False
        if not right:
            self._find_the_wrong(picks, deadline)
            return

        def winners(shares: Mapping[str, float]) -> set[str]:
            return {key for key in picks if shares[key] < _MARGIN * self.problems[key].share}

        shares = self._shares(candidate, picks)
        if winners(shares):  # of many candidates, some win once by luck
            second = self._shares(candidate, picks)
            shares = {key: max(share, second[key]) for key, share in shares.items()}
        for key in winners(shares):
            self.problems[key].best, self.problems[key].share = picks[key], shares[key]
            tuning_results.save(self._folder, key, picks[key])
        for key, pick in picks.items():
            self.problems[key].tried.append((pick, shares[key]))

    def _find_the_wrong(self, picks: Mapping[str, EngineChoice], deadline: float) -> None:
        pairs = list(picks.items())
        if len(pairs) == 1:
            self.problems[pairs[0][0]].tried.append((pairs[0][1], None))
            return
        for half in (pairs[::2], pairs[1::2]):
            if time.monotonic() < deadline:
                self._try(dict(half), deadline)

    def _shares(self, candidate: Variants, picks: Mapping[str, EngineChoice]) -> dict[str, float]:
        """Each problem's time over its untuned time: the median over alternating runs."""
        turns: list[tuple[Counter[str], Counter[str]]] = []
        end = time.monotonic() + _TRIAL_SECONDS
        while len(turns) < _FEWEST_RUNS or time.monotonic() < end:
            turns.append((self._timed(self._untuned), self._timed(candidate)))
        for key in picks:
            self.problems[key].seconds = statistics.median(old[key] for old, _ in turns)
        return {
            key: statistics.median((new[key] or 1) / (old[key] or 1e-9) for old, new in turns)
            for key in picks
        }

    def _timed(self, variants: Variants) -> Counter[str]:
        variants.run(self._again())  # the other plan has had the caches
        _, executable = variants.run(run := self._again([]))
        total: dict[str, float] = defaultdict(float)
        for task, seconds in zip(tasks_of(executable.plan), run.times or (), strict=True):
            for key in _problems(task):
                total[key] += seconds
        return Counter(total)


def _problems(task: object) -> set[str]:
    if isinstance(task, RepeatTask):
        return {kernel.problem for kernel, _ in task.kernels}
    return {task.problem} if isinstance(task, KernelTask) else set()


def _agree(got: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    return all(
        distance(got[name], x) <= (_TOLERANCE if getattr(x, "itemsize", 4) > 2 else _HALF_TOLERANCE)
        for name, x in expected.items()
    )
