"""Finds the variants that a model needs, and compiles its plans for other processors.

Runs on this processor show which feeds fail the guards. Each such run is then the witness of a
variant on every level.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from typing import Any

from onnxjit import stopping
from onnxjit.compiler.frontend.shapes.assumptions import breaks
from onnxjit.compiler.target import target_of
from onnxjit.devices.cpu.backend import Cpu
from onnxjit.devices.cpu.levels import Level, Platform
from onnxjit.errors import Error
from onnxjit.execution.plan_cache import Plans
from onnxjit.execution.plan_source import compile_lock
from onnxjit.execution.saved import Build
from onnxjit.execution.variants import Variants
from onnxjit.plan import dims
from onnxjit.plan.records import HOST, Plan, SizeRead, State
from onnxjit.runtime.run import Run
from onnxjit.runtime.weights import WeightStore
from onnxjit.storage.bundle import CompiledPlan

MOST_GUESSED = 12
"""With so many variants, only the user's own feeds add more."""

_USUAL_BYTES, _LEAST_EMPTY = 1 << 20, 2
"""Past this much code and bytecode, only so many variants are made for empty results."""

_PATIENCE = 30.0
"""The seconds for a made-up feed, which might keep a loop from ending."""


class _Deadline:
    def __init__(self) -> None:
        self._end = time.monotonic() + _PATIENCE

    @property
    def terminate(self) -> bool:
        return time.monotonic() > self._end


class Rehearsal:
    def __init__(self, variants: Variants) -> None:
        self.variants, self._store = variants, WeightStore(Cpu())
        self.general = (
            next(iter(variants.loaded)).plan if variants.summary.has_general_plan else None
        )
        self.witnesses: dict[Plan, Run] = {}
        """The variants for this processor, each with a run that it holds for."""
        self._feed: Mapping[str, Any] | None = None
        """One that the general plan takes."""

    @property
    def plans(self) -> list[Plan]:
        return [*filter(None, [self.general]), *self.witnesses]

    def add(self, feed: Mapping[str, Any], shared: tuple[State, ...] = ()) -> None:
        """The feed must have been checked."""
        plan = self.variants.run(run := Run(feed, shared=shared))[1].plan
        if plan is not self.general:
            self.witnesses.setdefault(plan, run)
        if plan is self.general or not (self._feed or shared):
            self._feed = feed

    def guess(self, feed: Mapping[str, Any], shared: tuple[State, ...] = ()) -> None:
        """Adds a made-up feed, unless the model rejects it or would need Python for it."""
        known = set(self.witnesses)
        if len(known) < MOST_GUESSED:
            with contextlib.suppress(Error), stopping.watching(_Deadline()):
                self.add(feed, shared)
        for plan in self.witnesses.keys() - known:
            if not _is_native(plan):
                del self.witnesses[plan]

    def guess_empty_results(self) -> None:
        """Adds variants for the sizes from data that plans take to be positive, such as the count
        of a detector's boxes. No feed has to be found that makes one 0."""
        usual = Run(self._feed or {})
        waiting = [(x, self.witnesses.get(x, usual), dict[str, int]()) for x in self.plans]
        known = len(waiting)
        for plan, run, zeros in waiting if self._feed else ():
            for name in _assumed_positive(plan):
                sizes: dict[str, int] = {**zeros, name: 0}
                is_large = len(waiting) >= known + _LEAST_EMPTY and self._size() > _USUAL_BYTES
                if is_large or len(self.witnesses) >= MOST_GUESSED:
                    return
                empty = dataclasses.replace(run, sizes=sizes)
                with contextlib.suppress(Error), compile_lock:
                    variant = self.variants.plan_source.compiler.variant(empty, {}).plan
                    is_new = _assumptions(variant) not in map(_assumptions, self.plans)
                    if is_new and variant.outputs and _is_native(variant):
                        variant.devices[HOST].weights.clear()
                        self.witnesses[variant] = empty
                        waiting.append((variant, empty, sizes))

    def _size(self) -> int:
        modules = [plan.devices[HOST].module for plan in self.plans]
        code = {x for module in modules for x in (*module.objects, *module.routines)}
        return sum(map(len, code)) + sum(
            len(x.bytecode.registers) for x in self.plans if x.bytecode
        )

    def compiled(self, platform: Platform, level: Level) -> Plans:
        """The general plan and the variants, with their weights. Levels share equal weights."""
        compiler = self.variants.plan_source.compiler_for(target_of(platform.triple, level))

        def each() -> Iterator[CompiledPlan]:
            if self.general and (first := compiler.first(compiler.model())[1]):
                yield first
            yield from (compiler.variant(run, {}) for run in self.witnesses.values())

        with compile_lock:
            plans = [(x, [self._store.upload(x.plan.devices[HOST].weights)]) for x in each()]
        if compiler.kernels:
            compiler.kernels.store()
        return plans

    def builds(self, platform: Platform) -> Iterator[Build]:
        """The plans of each level, for a saved file."""
        for level in platform.levels:
            plans, system = self.compiled(platform, level), f"linux {platform.machine}"
            yield Build(plans, level.abilities, system, platform.is_only_for_amd(level))


def _is_native(plan: Plan) -> bool:
    return bool(plan.bytecode and not plan.bytecode.steps)


def _assumptions(plan: Plan) -> object:
    fixed = {name: value.tobytes() for name, value in plan.fixed.items()}
    return set(plan.inputs), fixed, plan.shared, {x for y in plan.segments for x in y.guards}


def _assumed_positive(plan: Plan) -> list[str]:
    guards = [guard for x in plan.segments if not x.loop for guard in x.guards]
    read = (x for y in plan.segments if isinstance(y.host, SizeRead) for x in y.host.symbols)
    guarded = dims.symbols(*(guard.dim for guard in guards))
    return [name for name in read if name in guarded and breaks({name: 0}, guards)]
