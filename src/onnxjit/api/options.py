"""Options of sessions and of runs."""

from __future__ import annotations

import enum
import itertools
import operator
import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxjit.devices.cpu.abi import MOST_THREADS
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument, InvalidCall, Unimplemented, WrongType
from onnxjit.frozen import frozen

_INFO, _WARNING = 1, 2
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


default_severity = _WARNING


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = range(4)
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(enum.IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidCall(f"There is no configuration entry {key!r}.")
    return entries[key]


@dataclass(kw_only=True)
class SessionOptions:
    """Settings for an `InferenceSession`, which reads them when it is created."""

    intra_op_num_threads: int = 0
    """Threads that work on one run, the caller's included. 0 means one for each core."""
    log_severity_level: int = -1
    """At 0 or 1, stderr shows why a run compiles. At 3 and above, warnings are not shown."""
    strict: bool = False
    """Makes errors of host tasks, of a provider that cannot start, and of using an unlisted CPU."""
    dump_nodes: Sequence[str] = ()
    """Names of nodes whose inputs and outputs each run writes to .npy files."""
    dump_dir: str | os.PathLike[str] = "."
    enable_profiling: bool = False
    """Times each task of each run, until `end_profiling()` writes them to a file."""
    profile_file_prefix: str = "onnxruntime_profile_"

    # These are ONNX Runtime's, and have no effect.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """It can be read back, and has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fixes the inputs' axes of that name."""
        if not name or not 0 <= (size := whole_number(f"The size of {name!r}", size)) < 1 << 40:
            raise InvalidArgument(f"An axis cannot have the name {name!r} and the size {size}.")
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.add_free_dimension_override_by_name(denotation.upper(), size)

    def register_custom_ops_library(self, path: str) -> None:
        raise Unimplemented(
            f"Cannot load {path!r}: it is built for ONNX Runtime. See onnxjit.register_op."
        )


@dataclass(kw_only=True)
class RunOptions:
    """Only `terminate` has an effect: it stops the runs that were given these options."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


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

    @staticmethod
    def of(options: SessionOptions | None) -> Settings:
        options = SessionOptions() if options is None else options
        if not isinstance(options, SessionOptions):
            raise WrongType(f"sess_options must be onnxjit.SessionOptions, not {type(options)}.")
        threads = whole_number("intra_op_num_threads", options.intra_op_num_threads)
        if threads < 0:
            raise InvalidArgument(f"intra_op_num_threads must not be negative, but is {threads}.")
        severity = whole_number("log_severity_level", options.log_severity_level)
        severity = default_severity if severity < 0 else severity
        nodes, folder = _node_names(options.dump_nodes), _folder(options.dump_dir)
        return Settings(
            min(threads, MOST_THREADS) or default_threads(),
            bool(options.strict),
            severity > _WARNING,
            nodes,
            folder.absolute() if nodes else folder,
            dict(options._sizes),
            severity <= _INFO,
        )

    def fall_back(self, problem: str, consequence: str) -> None:
        """No fallback is silent: it is an error under `strict`, and otherwise a warning."""
        if self.strict:
            raise Unimplemented(f"{problem} SessionOptions.strict forbids falling back.")
        self.warn(f"{problem} {consequence}")

    def inform(self, message: str) -> None:
        """Logs at INFO to the logger "onnxjit". At severity 0 or 1 it also goes to stderr."""
        if self.verbose:
            print(f"onnxjit: {message}", file=sys.stderr)
        # A program that has not imported logging has no handler, and is spared the import.
        if logging := sys.modules.get("logging"):
            logging.getLogger("onnxjit").info("%s", message)

    def warn(self, message: str) -> None:
        if not self.quiet:
            import traceback

            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            ours = itertools.takewhile(lambda f: f.f_code.co_filename.startswith(_PACKAGE), frames)
            warnings.warn(message, RuntimeWarning, stacklevel=len(list(ours)) + 1)


def whole_number(name: str, given: Any) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise WrongType(f"{name} must be an integer, not {given!r}.") from None


def _node_names(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"dump_nodes must be a list of node names, not {given!r}.")
    return tuple(sorted(names) if isinstance(names, Set) else names)


def _folder(given: object) -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in os.fsdecode(given):
        raise InvalidArgument(f"dump_dir must be a path, not {given!r}.")
    return Path(os.fsdecode(given))
