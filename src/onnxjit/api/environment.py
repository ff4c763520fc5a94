"""ONNX Runtime's module-level functions."""

from __future__ import annotations

import sys
from collections.abc import Callable

from onnxjit.api import options
from onnxjit.api.arguments import whole_number
from onnxjit.devices.discovery import survey
from onnxjit.errors import InvalidCall, WrongType, printable
from onnxjit.execution import settings


def get_device() -> str:
    """Returns `"GPU"` where CUDA works.

    Programs take that to mean CUDA, so OpenCL does not count.
    """
    return "CPU" if all(candidate.problem for candidate in survey("cuda")) else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Sets the severity for later sessions that have no `log_severity_level` of their own."""
    options.default_severity = whole_number("severity", severity)


def set_default_logger_callback(
    callback: Callable[[int, str, str, str, str], object] | None, severity: int = settings.WARNING
) -> None:
    """Has `callback(severity, category, logid, code_location, message)` take what sessions would
    warn of or print, and sets the default severity. None removes the callback."""
    if callback is not None and not callable(callback):
        raise WrongType(f"The callback must be a function or None, not {callback!r}.")
    if whole_number("severity", severity) not in range(5):
        raise InvalidCall(f"severity must be from 0 to 4, not {severity}.")
    settings.log_callback = callback
    if callback is not None:
        set_default_logger_severity(severity)


def set_seed(seed: int) -> None:
    """Makes the random operators repeatable, in the sessions created from now on."""
    options.global_seed = whole_number("seed", seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int, inter_op_num_threads: int) -> None:
    """Sets the threads of the sessions created from now on without `use_per_session_threads`."""
    options.global_threads = whole_number("intra_op_num_threads", intra_op_num_threads)


def get_version_string() -> str:
    return str(sys.modules["onnxjit"].__version__)


def get_build_info() -> str:
    """The versions of onnxjit and of the packages that decide what it compiles."""
    from importlib.metadata import version

    packages = ", ".join(f"{name}={version(name)}" for name in ("llvmlite", "numpy", "onnx"))
    return f"onnxjit {get_version_string()}: {packages}"


def print_debug_info() -> None:
    """Prints the versions, the system and the devices, as a report of a bug needs them."""
    import platform

    print(get_build_info())
    print(f"Python {platform.python_version()} on {platform.platform()}")
    for candidate in survey():
        print(printable(f"{candidate.name}: {candidate.problem or candidate.description}"))


def has_collective_ops() -> bool:
    """There are no operators that span processes, such as AllReduce."""
    return False


def _no_effect(*arguments: object, **keywords: object) -> None:
    """onnxjit has no telemetry, no verbose log, no libraries to preload, and its own arenas."""


disable_telemetry_events = enable_telemetry_events = _no_effect
set_default_logger_verbosity = preload_dlls = _no_effect
create_and_register_allocator = create_and_register_allocator_v2 = _no_effect
