"""Loads one plan, and runs it: gives its bytecode the feed, and takes the outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.devices.base import KernelFault, Tables
from onnxjit.devices.cpu.abi import Exit
from onnxjit.devices.cpu.program import Program
from onnxjit.plan.control import Junction
from onnxjit.plan.records import ENTROPY, HOST, FallbackTask, Plan, State
from onnxjit.runtime.faults import error_for, rejection
from onnxjit.runtime.host import Host
from onnxjit.runtime.residency import Residency, own_outputs
from onnxjit.runtime.resources import Resources, SessionDevice
from onnxjit.runtime.run import Run
from onnxjit.runtime.steps import Callbacks, load_step


class Executable:
    """A plan whose kernels and weights are on their devices. Any number of threads may run it."""

    def __init__(
        self, plan: Plan, devices: Sequence[SessionDevice], callbacks: Callbacks, threads: int
    ) -> None:
        assert plan.bytecode
        self.plan, self._threads, self._entropy = plan, threads, callbacks.entropy
        parts = list(zip(devices, plan.devices, strict=True))
        self.weights = [device.store.upload(part.weights) for device, part in parts]
        """The uploaded weights of each device."""
        counts = len(plan.externals), len(plan.checks)
        functions = list(map(callbacks.address, plan.functions))
        programs = [
            device.backend.load(part.module, Tables([x.memory for x in own], *counts, functions))
            for (device, part), own in zip(parts, self.weights, strict=True)
        ]
        program = programs[HOST]
        assert isinstance(program, Program)
        self._program, steps = program, plan.bytecode.steps
        self._steps = [load_step(step, plan, devices, programs, callbacks) for step in steps]
        self._hosts: dict[Resources, Host] = {}
        self._identity = object()
        self._shared = plan.shared
        """The states as the last caller named them. The same objects are quicker to compare."""
        self._blank = list(map(plan.constants.get, range(len(plan.externals))))
        self._inputs = [(name, index) for name, index in plan.inputs.items() if name != ENTROPY]
        self._fed = [s for index in plan.inputs.values() for s in plan.externals[index].symbols]
        self._has_later_sizes = len(plan.bytecode.symbols) > len(self._fed)
        handed_over = own_outputs(plan)
        self._outputs = [(name, index, name in handed_over) for name, index in plan.outputs.items()]
        self._residency = Residency(plan, [device.backend for device in devices])
        self._is_plain = (
            all(step.kind == "host" for step in steps)
            and not any(isinstance(plan.segments[x.segment].host, FallbackTask) for x in steps)
            and not (plan.fixed or plan.functions)
            and ENTROPY not in plan.inputs
            and all(plan.externals[index].dtype is not None for _, index in self._inputs)
            and bool(plan.outputs)
        )
        """Whether a run needs nothing but dense arrays, and does no harm if it is repeated."""
        self._results = list(plan.outputs.values())
        self._borrowed = [place for place, (*_, own) in enumerate(self._outputs) if not own]

    def follow_weights(self) -> None:
        """Makes later runs look up where the weights lie."""
        self._hosts = {}

    def run_unchecked(
        self, feed: Mapping[str, Any], resources: Resources, shared: tuple[State, ...]
    ) -> list[Any] | None:
        """The outputs in order, for a feed that only the bytecode checks. On a small model, that
        saves most of a call. After None, `run` either takes the checked feed or says what is wrong.
        """
        if resources.user is not self._identity or not self._is_plain or shared != self._shared:
            return None
        if type(feed) is not dict or len(feed) != len(self._inputs):
            return None
        if not (host := self._hosts.get(resources)):
            return None
        values = host.values
        try:
            for name, index in self._inputs:
                values[index] = feed.get(name)
            if host.start() != Exit.END:
                return None
            results = [values[index] for index in self._results]
            for place in self._borrowed:
                results[place] = _copy(results[place])
            return results
        finally:
            values[:] = self._blank

    def run(self, run: Run, resources: Resources) -> dict[str, Any] | None:
        """The outputs, or None if a guard fails."""
        plan = self.plan
        if run.feeds.keys() != plan.inputs.keys() - {ENTROPY} or run.shared != plan.shared:
            return None
        self._shared = run.shared
        if not (host := (hosts := self._hosts).get(resources)):
            host = Host(plan, self._program, self._steps, resources, self._threads)
            hosts[resources] = host
        if resources.user is not self._identity:  # another plan may have moved the memory
            host.interpreter.forget_memory()
            resources.user = self._identity
        values = host.values
        try:
            if not (self._load_feeds(run, host) and self._interpret(run, host)):
                return None
            return {name: values[i] if own else _copy(values[i]) for name, i, own in self._outputs}
        except KernelFault as fault:
            shapes = {name: run.feeds[name].shape for name in self._shaped()}
            raise error_for(fault, plan, host.interpreter.sizes(), shapes) from None
        finally:
            values[:], host.targets, host.resident = self._blank, {}, {}

    def _load_feeds(self, run: Run, host: Host) -> bool:
        """Returns whether the feed has the values that were compiled in."""
        plan, values = self.plan, host.values
        for index, constant in plan.constants.items():
            values[index] = constant
        for name, index in self._inputs:
            values[index] = run.feeds[name]
        if ENTROPY in plan.inputs:
            if run.entropy is None:
                run.entropy = self._entropy()
            values[plan.inputs[ENTROPY]] = run.entropy
        if run.targets is not None:
            host.targets = self._residency.adopt(host, run.targets)
        if run.places:
            places = {
                plan.outputs[name]: x for name, x in run.places.items() if name in plan.outputs
            }
            host.targets = {**places, **host.targets}
        pairs = ((values[plan.inputs[name]], fixed) for name, fixed in plan.fixed.items())
        return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)

    def _interpret(self, run: Run, host: Host) -> bool:
        """Returns whether the bytecode got to its end."""
        plan, interpreter = self.plan, host.interpreter
        if run.times is not None:
            run.times[:] = [0.0] * plan.positions()[-1]
        number, exit = divmod(host.interpret(run), Exit.KINDS)
        host.check(exit)
        if exit == Exit.REJECT:
            junction = plan.segments[number].host
            assert isinstance(junction, Junction)
            raise rejection(junction.rejection, interpreter.sizes())
        if exit == Exit.GUARD and (loop := plan.segments[number % len(plan.segments)].loop):
            run.note_rounds(plan.rounds or {})
            run.note_rounds({loop: [interpreter.sizes()]})
        if self._has_later_sizes:
            run.sizes.update(interpreter.sizes(len(self._fed)))
        return exit == Exit.END

    def _shaped(self) -> list[str]:
        return [name for name, index in self._inputs if self.plan.externals[index].symbols]

    def sizes(self, run: Run) -> dict[str, int]:
        """The value of each symbol in a run that this plan served. A loop's are its last."""
        shapes = (run.feeds[name].shape for name in self._shaped())
        fed = zip(self._fed, (size for shape in shapes for size in shape), strict=False)
        return dict(fed) | run.sizes


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
