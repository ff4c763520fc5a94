"""The program in which `onnxjit bench --against` measures one engine.

It is run as a script and imports nothing of onnxjit by itself, so that neither engine's time or
memory includes the other's. Its arguments are Python's path. Standard input has pickled pairs of a
method's name and its arguments. Each gets a pickled answer: the result, and the text of an error.
"""

import contextlib
import importlib
import os
import pickle
import signal
import sys
import time
import warnings
from typing import Any

IS_ALIAS = "alias"


class Engine:
    def start(
        self,
        module: str,
        path: str,
        is_saved: bool,
        options: dict[str, Any],
        sizes: dict[str, int],
        providers: list[tuple[str, dict[str, Any]]],
        feed: dict[str, Any],
    ) -> float:
        """The seconds from the import to the first result."""
        start = time.perf_counter()
        engine = importlib.import_module(module)
        if hasattr(engine, "__onnxjit__"):
            raise ImportError(IS_ALIAS)
        settings = engine.SessionOptions()
        for name, value in options.items():
            setattr(settings, name, value)
        for name, size in sizes.items():
            settings.add_free_dimension_override_by_name(name, size)
        if module != "onnxjit":
            available = engine.get_available_providers()
            providers = [x for x in providers if x[0] in available]
            providers = providers or [("CPUExecutionProvider", {})]
        opener = engine.load if is_saved else engine.InferenceSession
        self._engine, self._feed = engine, feed
        self._session = opener(path, settings, providers)
        self._session.run(None, feed)
        return time.perf_counter() - start

    def about(self) -> dict[str, Any]:
        return {"version": self._engine.__version__, "providers": self._session.get_providers()}

    def measure(self, seconds: float) -> list[float]:
        """The times of at least three runs, after one that wakes the threads."""
        self._session.run(None, self._feed)
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            self._session.run(None, self._feed)
            times.append(time.perf_counter() - start)
        return times

    def peak_memory(self) -> int:
        """Resident bytes, with the pages of mapped files."""
        from onnxjit.system import host  # only now, so that the other engine's start is its own

        return host.peak_memory()

    def outputs(self) -> dict[str, Any]:
        names = [port.name for port in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, self._feed), strict=True))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an engine prints must not mix with the answers
    sys.path[:], engine = sys.argv[1:], Engine()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            answer: tuple[Any, str | None]
            try:
                answer = getattr(engine, method)(*arguments), None
            except Exception as error:
                answer = None, str(error) or type(error).__name__
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()


if __name__ == "__main__":
    main()
