"""The plans of one model. Finds one whose guards a run passes, and compiles one if none does."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxjit.api.callbacks import Callbacks
from onnxjit.api.options import Settings
from onnxjit.api.providers import CPU_PROVIDER, Choice, cpu_choice
from onnxjit.compiler import target
from onnxjit.compiler.driver import Setup, compile_model
from onnxjit.compiler.frontend.calls import key_of
from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.lower import Witness, has_lowering
from onnxjit.compiler.frontend.model import Model
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.compiler.frontend.source import Source
from onnxjit.devices.cpu.memory import trim_heap
from onnxjit.errors import Fail, InvalidArgument, printable
from onnxjit.runtime.executable import Executable, Run
from onnxjit.runtime.queues import Resources, Station

_MOST_VARIANTS = 16

_KEPT_MODEL_BYTES = 8 << 20
"""A larger model is read again for a variant, so that its weights are in memory only once."""

_compiling = threading.RLock()
"""LLVM compiles one thing at a time anyway. A fork waits for it, so a child finds it whole."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Variants:
    def __init__(self, model: bytes | Path, choices: Sequence[Choice], settings: Settings) -> None:
        self.settings, self._callbacks = settings, Callbacks(settings)
        host = next((choice for choice in choices if choice.name == CPU_PROVIDER), cpu_choice())
        used = [host, *(choice for choice in choices if choice is not host)]
        self._stations = [Station.on(choice.device._backend, choice.queues) for choice in used]
        preference = list(map(used.index, choices))
        self.setup = Setup(list(map(_site, used)), preference, self._callbacks.extensions)
        self.latest: Executable | None = None
        """The plan that ran last, or before any run, the one for the likely shapes."""
        self._source = Source(model)
        self._executables: tuple[Executable, ...] = ()
        self._idle: list[Resources] = []
        self._reported: set[str] = set()
        parsed = Model(self._source)
        self.interface = parsed.interface
        _check_exclusions(choices, parsed)
        with _compiling:
            try:
                self.latest = self._compile(parsed, None)
            except NeedsFeed:
                own = self.setup.extensions.operators
                self._report_hosts(
                    (operator_name(node), node.name, "it has no lowering")
                    for node in parsed.nodes
                    if not has_lowering(node) and key_of(node.domain, node.op_type) not in own
                )
        self._model = parsed if parsed.size <= _KEPT_MODEL_BYTES else None
        if self._model is None:
            del parsed
            trim_heap()

    def run(self, run: Run) -> tuple[dict[str, Any], Executable]:
        """The outputs, and the plan that gave them."""
        try:
            resources = self._idle.pop()
        except IndexError:
            resources = Resources(self._stations)
        try:
            candidates = self._executables
            tried: set[Executable] = set()
            while True:
                for executable in candidates:
                    if (outputs := executable.run(run, resources)) is not None:
                        self.latest = executable
                        return outputs, executable
                tried.update(candidates)
                candidates = self._more(run, tried)
        finally:
            self._idle.append(resources)

    def _more(self, run: Run, tried: set[Executable]) -> tuple[Executable, ...]:
        with _compiling:
            if others := tuple(e for e in self._executables if e not in tried):
                return others  # another thread has compiled meanwhile
            # A variant holds for all that its witness saw, so only new host results can fail it.
            if run.witnessed == len(run.sizes):
                raise Fail("A plan failed the guards that it was compiled for. Please report this.")
            run.witnessed = len(run.sizes)
            witness = Witness(run.feeds, dict(run.sizes))
            try:
                return (self._compile(self._model or Model(self._source), witness),)
            finally:
                if self._model is None:
                    trim_heap()

    def _compile(self, model: Model, witness: Witness | None) -> Executable:
        try:
            setup = dataclasses.replace(self.setup, on_refusals=self._report_refusals)
            plan = compile_model(model, setup, witness)
            hosts = [segment.host for segment in plan.segments if segment.host]
            self._report_hosts((host.operator, host.node, host.reason) for host in hosts)
            executable = Executable(plan, self._stations, self._callbacks, self.settings.threads)
        except MemoryError as error:
            raise Fail("Out of memory while compiling the model.") from error
        # The first plan is the most general, so it stays when the oldest of the others goes.
        kept = self._executables
        self._executables = (*kept[:1], executable, *kept[1 : _MOST_VARIANTS - 1])
        return executable

    def _report_hosts(self, nodes: Iterable[tuple[str, str, str]]) -> None:
        consequence = "They run as host tasks, in Python, which is slow. explain() lists them."
        self._report("These operators cannot be compiled", consequence, nodes)

    def _report_refusals(self, nodes: Iterable[tuple[str, str, str]]) -> None:
        consequence = f"They run on the CPU. To choose that, list {CPU_PROVIDER!r} last."
        self._report("No listed provider takes these operators", consequence, nodes)

    def _report(
        self, problem: str, consequence: str, nodes: Iterable[tuple[str, str, str]]
    ) -> None:
        """Tells of nodes, given as operator, name and reason: once for each operator."""
        new: dict[str, str] = {}
        for operator, node, reason in nodes:
            if (key := f"{problem}: {operator}") not in self._reported:
                new.setdefault(key, f"{printable(operator)} (node {node!r}: {reason})")
        if new:
            self.settings.fall_back(f"{problem}: {', '.join(new.values())}.", consequence)
            self._reported.update(new)


def _site(choice: Choice) -> target.Site:
    traits = choice.device._backend.traits or target.host_target()
    return target.Site(choice.device.name, traits, choice.queues, choice.excluded)


def _check_exclusions(choices: Sequence[Choice], model: Model) -> None:
    """A misspelled name would silently leave its operator where it is."""
    present = {node.op_type for node in model.nodes}
    names = {name for choice in choices for name in choice.excluded} - present
    if names and (unknown := names - {schema.name for schema in onnx.defs.get_all_schemas()}):
        raise InvalidArgument(
            f"exclude_ops names {sorted(unknown)}, but ONNX has no such operator, and nor has the "
            "model. Names look like 'Add,Softmax'."
        )
