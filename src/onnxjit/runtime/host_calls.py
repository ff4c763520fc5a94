"""Runs a segment's host task in Python, and checks that its results fit the plan."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.errors import Error, InvalidArgument, printable
from onnxjit.plan.records import (
    HostTask,
    Plan,
    ReferenceTask,
)
from onnxjit.runtime.faults import on_inputs
from onnxjit.runtime.run import Run, dense

HostFunction: TypeAlias = Callable[[Sequence[Any]], list[Any]]


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def call_host(
    plan: Plan, host: HostTask, function: HostFunction, run: Run, values: dict[int, Any]
) -> tuple[int, ...] | None:
    """Returns the sizes that the results bring, or None if one has another rank or type."""
    externals = [plan.externals[index] for index in host.outputs]
    start, key = time.perf_counter(), tuple(external.name for external in externals)
    label = f"Node {host.node!r} ({printable(host.operator)})"
    if key not in run.host_results:
        try:
            run.host_results[key] = function([_read_only(values[i]) for i in host.inputs])
        except (Error, MemoryError):
            raise
        except Exception as error:
            cause = printable(str(error.__cause__ or error))[:300]
            raise InvalidArgument(f"{label} failed{on_inputs(host.sources)}: {cause}") from error
    sizes: tuple[int, ...] = ()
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
            sizes += result.shape if fits else ()
        values[index] = result
    if run.times is not None:
        run.times.append(time.perf_counter() - start)
    return sizes if fits else None
