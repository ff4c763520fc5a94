"""Session options and execution providers."""

from __future__ import annotations

import itertools
import operator
import os
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnxjit.devices.cpu.abi import MOST_THREADS
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument, Unimplemented

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]

CPU_PROVIDER = "CPUExecutionProvider"
_WARNING = 2
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(kw_only=True)
class SessionOptions:
    """Settings for an `InferenceSession`, which reads them when it is created."""

    intra_op_num_threads: int = 0
    """Threads that work on one run, the caller's included. 0 means one for each core."""
    log_severity_level: int = -1
    """At 3 (errors) and above, warnings are not shown."""
    strict: bool = False
    """Makes errors of host tasks and of a provider that cannot start."""


@dataclass(frozen=True)
class Settings:
    """A session's options, checked."""

    threads: int
    strict: bool
    quiet: bool

    @staticmethod
    def of(options: SessionOptions | None) -> Settings:
        options = SessionOptions() if options is None else options
        if not isinstance(options, SessionOptions):
            raise InvalidArgument(
                f"sess_options must be onnxjit.SessionOptions, not {type(options)}."
            )
        threads = _integer(options, "intra_op_num_threads")
        if threads < 0:
            raise InvalidArgument(f"intra_op_num_threads must not be negative, but is {threads}.")
        quiet = _integer(options, "log_severity_level") > _WARNING
        return Settings(
            min(threads, MOST_THREADS) or default_threads(), bool(options.strict), quiet
        )

    def fall_back(self, problem: str, consequence: str) -> None:
        """No fallback is silent: it is an error under `strict`, and otherwise a warning."""
        if self.strict:
            raise Unimplemented(f"{problem} SessionOptions.strict forbids falling back.")
        if not self.quiet:
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = itertools.takewhile(lambda f: f.f_code.co_filename.startswith(_PACKAGE), frames)
            warnings.warn(
                f"{problem} {consequence}", RuntimeWarning, stacklevel=len(list(ours)) + 1
            )


def _integer(options: SessionOptions, name: str) -> int:
    try:
        return operator.index(getattr(options, name))
    except TypeError:
        raise InvalidArgument(
            f"{name} must be an integer, not {getattr(options, name)!r}."
        ) from None


def check_providers(providers: Sequence[Provider] | None, settings: Settings) -> None:
    if providers is not None and not isinstance(providers, list | tuple):
        raise InvalidArgument(f"providers must be a list, such as [{CPU_PROVIDER!r}].")
    missing = []
    for provider in providers or ():
        name = provider[0] if isinstance(provider, tuple | list) and provider else provider
        if not isinstance(name, str):
            raise InvalidArgument(f"A provider is a name or a (name, options) pair: {provider!r}.")
        if name != CPU_PROVIDER:
            missing.append(repr(name))
    if missing:
        settings.fall_back(
            f"Cannot start {', '.join(missing)}: onnxjit has only {CPU_PROVIDER!r}.",
            "The model runs on the CPU.",
        )
