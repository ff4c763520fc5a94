"""Lets `RunOptions.terminate` stop a run, from wherever that has got to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from onnxjit.errors import Fail

STOPPED = "The run was stopped, because RunOptions.terminate is set."

watched: ContextVar[Callable[[], object]] = ContextVar("terminate", default=bool)
"""Reads the flag of the current run. The interpreter calls it, and that runs no Python code."""


class Flag:
    """Stands in for a caller's options, so that one run can be stopped without changing them."""

    def __init__(self, run_options: object) -> None:
        self._run_options, self.cancelled = run_options, False

    @property
    def terminate(self) -> bool:
        return self.cancelled or getattr(self._run_options, "terminate", False)


@contextmanager
def watching(run_options: object) -> Iterator[None]:
    token = watched.set(functools.partial(getattr, run_options, "terminate", False))
    try:
        check()
        yield
    finally:
        watched.reset(token)


def check() -> None:
    if watched.get()():
        raise Fail(STOPPED)
