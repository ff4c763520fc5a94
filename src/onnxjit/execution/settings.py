"""A session's options once they are checked, and how it warns and logs under them."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onnxjit.errors import Unimplemented
from onnxjit.files import PACKAGE
from onnxjit.frozen import frozen

if TYPE_CHECKING:
    from random import Random


NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
DENORMAL_AS_ZERO = "session.set_denormal_as_zero"
PRECISIONS = ("float32", "fma", "half")
INFO, WARNING = 1, 2
"""ONNX Runtime's numbers for these severities."""

log_callback: Callable[[int, str, str, str, str], object] | None = None
"""Takes the messages of all sessions, in place of standard error and of Python's warnings."""


def _hand_over(severity: int, message: str) -> bool:
    """Gives a message to the user's callback, if there is one."""
    if callback := log_callback:
        callback(severity, "onnxjit", "", "", message)
    return callback is not None


@frozen()
class Settings:
    """A session's options, checked."""

    threads: int
    strict: bool
    quiet: bool
    dump_nodes: tuple[str, ...]
    dump_dir: Path
    sizes: Mapping[str, int]
    verbose: bool = False
    cpu_fallback: bool = True
    """Whether the CPU may take what the listed providers do not. False implies `strict`."""
    keys: Random | None = None
    """After `set_seed`, the generator of a key for the random operators of the model and each
    body."""
    precision: str = PRECISIONS[0]
    flushes: bool = False
    """Whether elementwise operators on the CPU treat subnormal numbers as 0."""
    matrix_unit: str = ""
    skip_padding: bool = False
    waits_for_a_run: bool = False
    """Whether to do without a general plan, as a caller can whose runs all share their states."""

    def fall_back(self, problem: str, consequence: str) -> None:
        """No fallback is silent: it is an error under `strict`, and otherwise a warning."""
        if self.strict:
            option = "SessionOptions.strict" if self.cpu_fallback else NO_CPU_FALLBACK
            raise Unimplemented(f"{problem} {option} forbids falling back.")
        self.warn(f"{problem} {consequence}")

    def inform(self, message: str) -> None:
        """Logs at INFO to the logger "onnxjit". At severity 0 or 1 it also goes to stderr."""
        if self.verbose and not _hand_over(INFO, message):
            print(f"onnxjit: {message}", file=sys.stderr)
        # A program that has not imported logging has no handler, and is spared the import.
        if logging := sys.modules.get("logging"):
            logging.getLogger("onnxjit").info("%s", message)

    def warn(self, message: str) -> None:
        if not self.quiet and not _hand_over(WARNING, message):
            import inspect
            import traceback

            frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
            ours = itertools.takewhile(
                lambda f: f.f_code.co_filename.startswith(PACKAGE + os.sep), frames
            )
            warnings.warn(message, RuntimeWarning, stacklevel=len(list(ours)) + 1)
