"""The plans of one model. Finds one whose guards a run passes, and compiles one if none does."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxjit.api.options import Settings
from onnxjit.compiler import target
from onnxjit.compiler.driver import compile_model
from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.lower import Witness, has_lowering
from onnxjit.compiler.frontend.model import Model
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.compiler.frontend.source import Source
from onnxjit.devices.base import Device, Workspace
from onnxjit.devices.cpu.memory import trim_heap
from onnxjit.errors import Fail, printable
from onnxjit.plan.records import HostTask
from onnxjit.runtime.executable import Executable, HostFunction, Run
from onnxjit.runtime.weights import WeightStore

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
    def __init__(self, model: bytes | Path, device: Device, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.latest: Executable | None = None
        """The plan that ran last, or before any run, the one for the likely shapes."""
        self._source = Source(model)
        self._store = WeightStore(device)
        self._executables: tuple[Executable, ...] = ()
        self._idle: list[Workspace] = []
        self._reported: set[str] = set()
        parsed = Model(self._source)
        self.interface = parsed.interface
        with _compiling:
            try:
                self.latest = self._compile(parsed, None)
            except NeedsFeed:
                others = (node for node in parsed.nodes if not has_lowering(node))
                self._report((operator_name(n), n.name, "it has no lowering") for n in others)
        self._model = parsed if parsed.size <= _KEPT_MODEL_BYTES else None
        if self._model is None:
            del parsed
            trim_heap()

    def run(self, run: Run) -> tuple[dict[str, Any], Executable]:
        """The outputs, and the plan that gave them."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.device.workspace()
        try:
            candidates = self._executables
            tried: set[Executable] = set()
            while True:
                for executable in candidates:
                    if (outputs := executable.run(run, workspace)) is not None:
                        self.latest = executable
                        return outputs, executable
                tried.update(candidates)
                candidates = self._more(run, tried)
        finally:
            self._idle.append(workspace)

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
            plan = compile_model(model, target.host_target(), witness)
            hosts = [segment.host for segment in plan.segments if segment.host]
            self._report((host.operator, host.node, host.reason) for host in hosts)
            threads = self.settings.threads
            executable = Executable(plan, self.device, self._store, _host_function, threads)
        except MemoryError as error:
            raise Fail("Out of memory while compiling the model.") from error
        # The first plan is the most general, so it stays when the oldest of the others goes.
        kept = self._executables
        self._executables = (*kept[:1], executable, *kept[1 : _MOST_VARIANTS - 1])
        return executable

    def _report(self, hosts: Iterable[tuple[str, str, str]]) -> None:
        """Tells of host tasks, given as operator, node and reason: once for each operator."""
        new: dict[str, str] = {}
        for operator, node, reason in hosts:
            if operator not in self._reported:
                new.setdefault(operator, f"{printable(operator)} (node {node!r}: {reason})")
        if new:
            self.settings.fall_back(
                f"These operators cannot be compiled: {', '.join(new.values())}.",
                "They run as host tasks, in Python, which is slow. explain() lists them.",
            )
            self._reported.update(new)


def _host_function(task: HostTask) -> HostFunction:
    from onnxjit.compiler.frontend.reference import host_function  # slow to import

    return host_function(task)
