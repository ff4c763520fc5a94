"""Runs a segment's host task in Python, and checks that its results fit the plan."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.errors import Error, RejectedInput, printable
from onnxjit.plan.records import (
    EdgeTask,
    HostTask,
    Plan,
    ReferenceTask,
)
from onnxjit.runtime.faults import on_inputs
from onnxjit.runtime.run import Run, dense

HostFunction: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def call_host(
    plan: Plan, host: HostTask, function: HostFunction, run: Run, values: dict[int, Any], row: int
) -> bool:
    """Returns whether the results have the ranks and types that the plan expects.

    `row` is the task's position among the run's times.
    """
    start, fits = time.perf_counter(), True
    if isinstance(host, EdgeTask):
        results = _guarded(host, function, [values[i] for i in host.inputs])
        values.update(zip(host.outputs, results, strict=True))
    else:
        fits = _fall_back(plan, host, function, run, values)
    if run.times:
        run.times[row] = time.perf_counter() - start
    return fits


def _guarded(host: HostTask, function: HostFunction, inputs: Sequence[Any]) -> Sequence[Any]:
    try:
        return function(inputs)
    except (Error, MemoryError):
        raise
    except Exception as error:
        label = f"Node {host.node!r} ({printable(host.operator)})" if host.node else "The run"
        cause = printable(str(error.__cause__ or error))[:300]
        raise RejectedInput(f"{label} failed{on_inputs(host.sources)}: {cause}") from error


def _fall_back(
    plan: Plan, host: HostTask, function: HostFunction, run: Run, values: dict[int, Any]
) -> bool:
    externals = [plan.externals[index] for index in host.outputs]
    if (key := tuple(external.name for external in externals)) not in run.host_results:
        inputs = [_read_only(values[i]) for i in host.inputs]
        run.host_results[key] = list(_guarded(host, function, inputs))
    fits, is_reference = True, isinstance(host, ReferenceTask)
    for index, external, result in zip(host.outputs, externals, run.host_results[key], strict=True):
        if isinstance(result, np.ndarray | np.generic):
            # The evaluator is careless with types, and with the ranks of single elements.
            rank = len(external.symbols)
            result = np.asarray(result, external.dtype if is_reference else None)
            if is_reference and external.dtype is not None and result.size == 1:
                result = result.reshape((1,) * rank)
            result = dense(result)
            run.types[external.name] = result.dtype, result.ndim
            run.sizes.update((f"{external.name}.{a}", n) for a, n in enumerate(result.shape))
        else:
            run.types[external.name] = None, 0
        if external.dtype is not None:
            fits &= run.types[external.name] == (external.dtype, len(external.symbols))
        values[index] = result
    return fits
