"""Spreads work that releases the GIL over threads, which have all ended when it returns."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")


def parallel_map(function: Callable[[_T], _R], items: Iterable[_T], threads: int) -> list[_R]:
    """Other threads start on the items while the caller still produces them, and then it helps.

    Unlike an executor, it also works where no thread can be started, as when Python is exiting.
    """
    waiting = collections.deque[tuple[int, _T]]()
    results: dict[int, _R] = {}
    errors: list[Exception] = []
    helpers: list[threading.Thread] = []

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                errors.append(error)

    try:
        for entry in enumerate(items):
            waiting.append(entry)
            helpers = [helper for helper in helpers if helper.is_alive()]
            if len(helpers) < threads - 1:
                with contextlib.suppress(RuntimeError):
                    (helper := threading.Thread(target=work, name="onnxjit-load")).start()
                    helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors.pop(0)
    return [results[index] for index in range(len(results))]
