"""Tells the user where a plan or a start is slower than they would expect, once for each cause."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from onnxjit.devices.base import Backend
from onnxjit.errors import printable
from onnxjit.execution.settings import Settings
from onnxjit.storage.bundle import Notice

_reported_caches: set[Path] = set()


def report_cache(settings: Settings, folder: Path, problem: str) -> None:
    """Warns of a cache that keeps no plans, once in the process. It is no fallback, so `strict`
    allows it."""
    if folder not in _reported_caches and not settings.quiet:
        _reported_caches.add(folder)
        settings.warn(f"This model is compiled at every start, since it is not cached. {problem}")


class NoticeLog:
    """Turns the notices of plans into warnings, or under `strict` into errors."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reported: set[tuple[str, str]] = set()

    def report(self, notices: Iterable[Notice]) -> None:
        """Reports each operator once, and all operators with the same problem together."""
        new: dict[tuple[str, str], dict[str, str]] = {}
        for problem, consequence, operator, node, reason in notices:
            if (problem, operator) in self._reported:
                continue
            if not operator:  # the problem names its nodes itself
                self._settings.fall_back(problem, consequence)
                self._reported.add((problem, operator))
            else:
                text = f"{printable(operator)} (node {node!r}: {reason})"
                new.setdefault((problem, consequence), {}).setdefault(operator, text)
        for (problem, consequence), texts in new.items():
            self._settings.fall_back(f"{problem}: {', '.join(texts.values())}.", consequence)
            self._reported.update((problem, operator) for operator in texts)

    def report_caveats(self, backends: Iterable[Backend]) -> None:
        """Warns of each back end's caveat, once in the process."""
        for backend in backends:
            if backend.caveat and not (self._settings.quiet or backend.has_warned):
                backend.has_warned = True
                self._settings.warn(backend.caveat)
