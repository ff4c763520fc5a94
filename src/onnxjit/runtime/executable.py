"""Runs one plan: binds each segment, replays its kernels and calls its host task."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from onnxjit.devices.base import Device, Workspace
from onnxjit.errors import Error, Fail, InvalidArgument, printable
from onnxjit.plan import dims
from onnxjit.plan.records import Array, DType, HostTask, Plan
from onnxjit.runtime.binding import Binder
from onnxjit.runtime.weights import WeightStore

HostFunction: TypeAlias = Callable[[Sequence[Any]], list[Any]]


@dataclass(slots=True)
class Run:
    """One call, which may try several plans before one's guards hold to the end."""

    feeds: Mapping[str, Any]
    """Tensors among them are dense, aligned and of the right type."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The symbols that host results have defined."""
    host_results: dict[tuple[int, str], list[Any]] = field(default_factory=dict)
    """Kept from one try to the next, so that a random operator cannot fail every plan in turn."""
    witnessed: int = -1
    """How many of those symbols there were when a plan was last compiled for this run."""
    times: list[float] | None = None
    """If a list, it gets the seconds of each task."""


def allocate(shape: tuple[int, ...], dtype: DType | None) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise Fail(f"Out of memory: cannot allocate a tensor of shape {list(shape)}.") from error


def dense(array: Array) -> Array:
    """The array as kernels need it: a copy, if it is a view or is unaligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


class Executable:
    def __init__(
        self,
        plan: Plan,
        device: Device,
        store: WeightStore,
        host_function: Callable[[HostTask], HostFunction],
        threads: int,
    ) -> None:
        self._weights = store.upload(plan.weights)
        self.plan = plan = dataclasses.replace(plan, weights=())  # lets the originals go
        module = device.load(plan.module, self._weights, len(plan.externals), len(plan.checks))
        self._inputs = [
            (name, index, len(external.symbols) if external.dtype is not None else None)
            for name, index in plan.inputs.items()
            for external in [plan.externals[index]]
        ]
        self._symbols = [s for index in plan.inputs.values() for s in plan.externals[index].symbols]
        self._stages = []
        for segment in plan.segments:
            binder, host = Binder(plan, segment, self._symbols, module, threads), segment.host
            self._stages.append((binder.bind, host, host and host_function(host)))
            for index in host.outputs if host else ():
                self._symbols += plan.externals[index].symbols
        # The caller owns its outputs, so only an array that this run made can be handed over.
        unclaimed = {index for segment in plan.segments for index in segment.allocations}
        self._outputs = []
        for name, index in plan.outputs.items():
            self._outputs.append((name, index, index in unclaimed))
            unclaimed.discard(index)

    def run(self, run: Run, workspace: Workspace) -> dict[str, Any] | None:
        """The outputs, or None if a guard fails."""
        plan, feeds = self.plan, run.feeds
        if len(feeds) != len(self._inputs):
            return None
        values = dict(plan.constants)
        sizes: tuple[int, ...] = ()
        for name, index, rank in self._inputs:
            if name not in feeds or (rank is not None and feeds[name].ndim != rank):
                return None
            values[index] = feeds[name]
            if rank:
                sizes += feeds[name].shape
        for name, fixed in plan.fixed.items():
            if feeds[name].shape != fixed.shape or feeds[name].tobytes() != fixed.tobytes():
                return None
        if run.times:
            run.times.clear()
        for stage, (bind, host, function) in enumerate(self._stages):
            if (bound := bind(sizes)) is None:
                return None
            for index, shape, dtype in bound.allocations:
                values[index] = allocate(shape, dtype)
            if faults := bound.commands.replay(workspace, values, run.times):
                raise self._index_error(faults, sizes)
            if host and function:
                sizes += self._call_host(stage, host, function, run, values)
        return {name: values[i] if own else _copy(values[i]) for name, i, own in self._outputs}

    def sizes(self, run: Run) -> dict[str, int]:
        """The value of each symbol in a run that this plan served."""
        shapes = (run.feeds[name].shape for name, _, rank in self._inputs if rank)
        fed = zip(self._symbols, (size for shape in shapes for size in shape), strict=False)
        return dict(fed) | run.sizes

    def _call_host(
        self, stage: int, host: HostTask, function: HostFunction, run: Run, values: dict[int, Any]
    ) -> tuple[int, ...]:
        """Returns the sizes that the results bring."""
        start, key = time.perf_counter(), (stage, host.node)
        label = f"Node {host.node!r} ({printable(host.operator)})"
        if key not in run.host_results:
            try:
                run.host_results[key] = function([_read_only(values[i]) for i in host.inputs])
            except Error:
                raise
            except Exception as error:
                cause = printable(str(error.__cause__ or error))[:300]
                raise InvalidArgument(f"{label} failed{_on(host.sources)}: {cause}") from error
        sizes: tuple[int, ...] = ()
        for index, result in zip(host.outputs, run.host_results[key], strict=True):
            external = self.plan.externals[index]
            if external.dtype is not None:
                result, rank = dense(np.asarray(result, external.dtype)), len(external.symbols)
                if result.ndim != rank and result.size != 1:
                    raise Fail(f"{label} gave a result of rank {result.ndim}, not {rank}.")
                result = result.reshape((1,) * rank) if result.ndim != rank else result
                run.sizes.update(zip(external.symbols, result.shape, strict=True))
                sizes += result.shape
            values[index] = result
        if run.times is not None:
            run.times.append(time.perf_counter() - start)
        return sizes

    def _index_error(self, faults: Sequence[int], sizes: Sequence[int]) -> Error:
        failed = list(faults[::2]).index(1)
        check, index = self.plan.checks[failed], faults[2 * failed + 1]
        size = dims.evaluate(check.size, dict(zip(self._symbols, sizes, strict=False)))
        return InvalidArgument(
            f"Node {check.node!r} failed{_on(check.sources)}: index {index} is out of range. "
            f"The axis has {size} elements, so indices go from {-size} to {size - 1}."
        )


def _on(sources: Sequence[str]) -> str:
    return f" on input {' and '.join(map(repr, sources))}" if sources else ""


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def _copy(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
