"""Session options."""

from __future__ import annotations

import itertools
import operator
import os
import sys
import traceback
import warnings
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from onnxjit.devices.cpu.abi import MOST_THREADS
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument, Unimplemented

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
    """Makes errors of host tasks, of a provider that cannot start, and of using an unlisted CPU."""
    dump_nodes: Sequence[str] = ()
    """Names of nodes whose inputs and outputs each run writes to .npy files."""
    dump_dir: str | os.PathLike[str] = "."


@dataclass(frozen=True)
class Settings:
    """A session's options, checked."""

    threads: int
    strict: bool
    quiet: bool
    dump_nodes: tuple[str, ...]
    dump_dir: Path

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
        nodes, folder = _node_names(options.dump_nodes), _folder(options.dump_dir)
        return Settings(
            min(threads, MOST_THREADS) or default_threads(),
            bool(options.strict),
            quiet,
            nodes,
            folder.absolute() if nodes else folder,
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


def _node_names(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"dump_nodes must be a list of node names, not {given!r}.")
    return tuple(sorted(names) if isinstance(names, Set) else names)


def _folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise InvalidArgument(f"dump_dir must be a path, not {given!r}.")
    return Path(os.fsdecode(given))
