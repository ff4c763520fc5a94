"""Options of sessions and of runs."""

from __future__ import annotations

import copy
import enum
import os
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from onnxjit.api import refusals
from onnxjit.api.arguments import checked_path, whole_number
from onnxjit.api.values import OrtValue
from onnxjit.devices.cpu.abi import MOST_THREADS
from onnxjit.devices.cpu.amx import matrix_unit
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.errors import InvalidArgument, InvalidCall, Unimplemented, WrongType, also
from onnxjit.execution.settings import (
    DENORMAL_AS_ZERO,
    INFO,
    NO_CPU_FALLBACK,
    PRECISIONS,
    WARNING,
    Settings,
)
from onnxjit.plan.records import Array

if TYPE_CHECKING:
    from random import Random

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
DATA_FILE = "session.optimized_model_external_initializers_file_name"
THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"

ALL_STRICT = "ONNXJIT_STRICT"
"""The variable that makes every session strict, for programs whose options cannot be changed."""
PRECISION, SKIP_PADDING = "ONNXJIT_PRECISION", "ONNXJIT_SKIP_PADDING"
"""The variables that give such programs other defaults of those options."""

# The process's defaults, which a session reads when it is created.
default_severity = WARNING
global_threads = 0
global_seed: int | None = None


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL, ORT_ENABLE_BASIC, ORT_ENABLE_EXTENDED, ORT_ENABLE_LAYOUT = range(4)
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL, ORT_PARALLEL = range(2)


class ExecutionOrder(enum.IntEnum):
    DEFAULT, PRIORITY_BASED, MEMORY_EFFICIENT = range(3)


class _Default(str):
    """An option's default. It equals the same text from the user, but is another object."""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def is_default(option: object) -> bool:
    return isinstance(option, _Default)


def _variable(name: str, choices: Sequence[str]) -> str:
    """An environment variable's value, which is the first choice if it is not set."""
    if (given := os.environ.get(name, "").strip() or choices[0]) not in choices:
        raise InvalidArgument(f"{name} must be {' or '.join(choices)}, not {given!r}.")
    return given


def _is_set(name: str) -> bool:
    return _variable(name, ("0", "1")) == "1"


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InvalidCall(f"There is no configuration entry {key!r}.")
    return entries[key]


@dataclass(kw_only=True)
class SessionOptions:
    """Settings for an `InferenceSession`, which reads them when it is created."""

    intra_op_num_threads: int = 0
    """Threads that work on one run, the caller's included. 0 or less means one for each core."""
    use_per_session_threads: bool = True
    """If False, the count of threads comes from `set_global_thread_pool_sizes`."""
    log_severity_level: int = -1
    """At 0 or 1, stderr shows why a run compiles. At 3 and above, warnings are not shown."""
    strict: bool = False
    """Makes errors of host tasks, of a provider that cannot start, and of using an unlisted CPU."""
    precision: str = field(default_factory=lambda: _Default(_variable(PRECISION, PRECISIONS)))
    """How float32 products are computed: "fma" is the most exact, and "half" rounds to 16 bits."""
    skip_padding: bool = field(default_factory=lambda: _is_set(SKIP_PADDING))
    """Makes zeros of the outputs at a batch's padded positions, which are then not computed."""
    dump_nodes: Sequence[str] = ()
    """Names of nodes whose inputs and outputs each run writes to .npy files."""
    dump_dir: str | os.PathLike[str] = "."
    enable_profiling: bool = False
    """Times each task of each run, until `end_profiling()` writes them to a file."""
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    """Where to write the model as an ONNX file, with its constants folded."""
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """The level applies only to the optimized model's file. `ORT_DISABLE_ALL` folds nothing."""

    # These are ONNX Runtime's, and have no effect.
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    inter_op_num_threads: int = 0
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _providers: list[tuple[str, Mapping[str, Any]]] = field(
        default_factory=list, init=False, repr=False
    )
    _policy: int | None = field(default=None, init=False, repr=False)
    _initializers: dict[str, Array] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _external_initializers: dict[str, Array] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _files: dict[str, Array] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not is_default(x)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        """A pickle lacks what the user has not named, and the fields of later releases."""
        vars(self).update(vars(SessionOptions()) | dict(state))

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Any entry can be read back, and a few have an effect."""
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

    def add_initializer(self, name: str, value: OrtValue | Array) -> None:
        """Replaces the initializer of that name, in any model that has one."""
        self._initializers |= _named_tensors([name], [value], self._initializers)

    def add_external_initializers(
        self, names: Sequence[str], values: Sequence[OrtValue | Array]
    ) -> None:
        """Replaces initializers that the model must have, whose external data need not exist."""
        self._external_initializers |= _named_tensors(names, values, self._external_initializers)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Gives the contents of files of external data, under the names that the model uses."""
        if not len(names) == len(buffers) == len(lengths):
            raise InvalidCall("Each file needs a name, a buffer and a length.")
        files = list(map(_file_content, names, buffers, lengths))
        self._files |= _named_tensors(names, files, self._files)

    def add_provider(self, provider_name: str, provider_options: Mapping[str, Any]) -> None:
        """Lists a provider for the sessions that are given none of their own."""
        if not isinstance(provider_name, str) or not isinstance(provider_options, Mapping):
            raise WrongType("add_provider takes a provider's name, and a dict of its options.")
        self._providers.append((provider_name, dict(provider_options)))

    def add_provider_for_devices(
        self, ep_devices: Sequence[object], provider_options: Mapping[str, Any]
    ) -> None:
        """Like `add_provider`, for devices from `get_ep_devices`."""
        from onnxjit.api.ep_devices import providers_for

        self._providers += providers_for(ep_devices, provider_options)

    def set_provider_selection_policy(self, policy: int) -> None:
        """Chooses the provider of the sessions for which none is listed."""
        from onnxjit.api.ep_devices import checked_policy

        self._policy = checked_policy(policy)

    def has_providers(self) -> bool:
        return bool(self._providers) or self._policy is not None

    def set_load_cancellation_flag(self, value: bool) -> None:
        if value:
            refusals.refusing("way to cancel a load", "Load in a process that you can end.")()

    def clear_ep_context_data_read_func(self) -> None:
        """None can have been set."""

    set_ep_context_data_read_func = refusals.refusing("EPContext data", refusals.NO_CONTEXTS)
    set_provider_selection_policy_delegate = refusals.refusing(
        "delegate that selects providers",
        "Pass your choice from `get_ep_devices()` to `add_provider_for_devices`.",
    )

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

    add_active_adapter = refusals.refusing("adapters", refusals.NO_ADAPTERS)


def settings_of(options: SessionOptions | None) -> Settings:
    """Checks the options, and fills in the process's defaults."""
    options = SessionOptions() if options is None else options
    if not isinstance(options, SessionOptions):
        raise WrongType(f"sess_options must be onnxjit.SessionOptions, not {type(options)}.")
    threads = whole_number("intra_op_num_threads", options.intra_op_num_threads)
    threads = max(threads if options.use_per_session_threads else global_threads, 0)
    cpu_fallback = options._entries.get(NO_CPU_FALLBACK) not in ("1", True)
    severity = whole_number("log_severity_level", options.log_severity_level)
    severity = default_severity if severity < 0 else severity
    nodes, folder = _node_names(options.dump_nodes), checked_path("dump_dir", options.dump_dir)
    if not isinstance(precision := options.precision, str) or precision not in PRECISIONS:
        raise InvalidArgument(f"precision must be one of {list(PRECISIONS)}, not {precision!r}.")
    if options.skip_padding not in (False, True):
        raise InvalidArgument(f"skip_padding must be True or False, not {options.skip_padding!r}.")
    return Settings(
        min(threads, MOST_THREADS) or default_threads(),
        _is_set(ALL_STRICT) or bool(options.strict) or not cpu_fallback,
        severity > WARNING,
        nodes,
        folder.absolute() if nodes else folder,
        dict(options._sizes),
        severity <= INFO,
        cpu_fallback,
        None if global_seed is None else _generator(global_seed),
        str(precision),
        options._entries.get(DENORMAL_AS_ZERO) in ("1", True),
        matrix_unit(by_default=precision == "half"),
        bool(options.skip_padding),
    )


class Additions(NamedTuple):
    """What the `add_` methods have put into a `SessionOptions`."""

    entries: Mapping[str, str]
    sizes: Mapping[str, int]
    providers: Sequence[tuple[str, Mapping[str, Any]]]
    initializers: Mapping[str, Array]
    external_initializers: Mapping[str, Array]
    files: Mapping[str, Array]


def additions_to(options: SessionOptions) -> Additions:
    tensors = options._initializers, options._external_initializers, options._files
    providers = options._providers
    if not providers and options._policy is not None:
        from onnxjit.api.ep_devices import providers_by

        providers = providers_by(options._policy)
    return Additions(options._entries, options._sizes, providers, *tensors)


def without_model_data(options: SessionOptions) -> SessionOptions:
    """The options for a model that was written under these, and so holds their tensors."""
    other = copy.copy(options)
    other._entries = {key: x for key, x in options._entries.items() if key != DATA_FOLDER}
    other._initializers, other._external_initializers, other._files = {}, {}, {}
    other.optimized_model_filepath = ""
    return other


def _node_names(given: object) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"dump_nodes must be a list of node names, not {given!r}.")
    return tuple(sorted(names) if isinstance(names, Set) else names)


def data_folder(options: SessionOptions) -> Path | None:
    """The folder that the options name for a model's external data."""
    given = options._entries.get(DATA_FOLDER)
    return checked_path(DATA_FOLDER, given) if given else None


def _generator(seed: int) -> Random:
    from random import Random

    return Random(seed % (1 << 64))


def _named_tensors(
    names: Sequence[str], values: Sequence[OrtValue | Array], taken: Collection[str]
) -> dict[str, Array]:
    if isinstance(names, str) or len(names) != len(values):
        raise InvalidCall("Expected a list of names, and a list of as many values.")
    tensors: dict[str, Array] = {}
    for name, value in zip(names, values, strict=True):
        if not isinstance(name, str) or not isinstance(value, OrtValue | np.ndarray):
            raise also(WrongType, RuntimeError)(
                f"Expected a name and an OrtValue, not {name!r} and {type(value).__name__}."
            )
        if name in taken or name in tensors:
            raise InvalidCall(f"{name!r} has been added already.")
        tensors[name] = np.asarray(value)
        if tensors[name].dtype.kind in "OUST":
            raise InvalidCall(f"{name!r} must hold numbers, not {tensors[name].dtype}.")
    return tensors


def _file_content(name: str, buffer: Any, length: int) -> Array:
    try:
        content = np.frombuffer(buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise WrongType(f"The contents of {name!r} are no contiguous buffer: {error}") from None
    if not 0 <= whole_number(f"The length of {name!r}", length) <= content.size:
        raise InvalidCall(f"{name!r} has {content.size} bytes, so its length cannot be {length}.")
    return content[:length]
