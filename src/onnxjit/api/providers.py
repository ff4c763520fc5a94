"""Turns a list of execution providers into the devices of a session."""

from __future__ import annotations

import operator
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnxjit import devices
from onnxjit.devices.device import backend_of
from onnxjit.devices.discovery import KINDS, survey
from onnxjit.errors import Fail, InvalidArgument, Unavailable, WrongType, also
from onnxjit.execution.device_configs import (
    CPU_PROVIDER,
    USER_STREAM,
    DeviceConfig,
    Provider,
    cpu_config,
)
from onnxjit.execution.self_check import require_right_answers
from onnxjit.execution.settings import NO_CPU_FALLBACK, Settings

PROVIDERS = {name: kind.provider for name, kind in reversed(KINDS.items())}
"""The name of the provider for each kind of device."""

_KINDS = {name: kind for kind, name in PROVIDERS.items()}
_STAND_INS = {
    "DmlExecutionProvider": ("webgpu", "opencl"),
    "CoreMLExecutionProvider": ("webgpu", "opencl"),
    "ROCMExecutionProvider": ("opencl", "webgpu"),
    "MIGraphXExecutionProvider": ("opencl", "webgpu"),
    "TensorrtExecutionProvider": ("cuda",),
}
"""The kinds of device that serve each of ONNX Runtime's other providers for GPUs, in order."""

_USUAL_ON = {"win32": "DmlExecutionProvider", "darwin": "CoreMLExecutionProvider"}
"""Programs for these systems look for this provider before they ask for a GPU."""

_MOST_QUEUES = 64


def get_available_providers() -> list[str]:
    """The providers that have a working device on this machine."""
    kinds = {x.name.partition(":")[0] for x in survey() if not (x.problem or x.is_software)}
    names = [name for kind, name in PROVIDERS.items() if kind in kinds]
    if sys.platform in _USUAL_ON and (
        "webgpu" in kinds or ("opencl" in kinds and is_gpu(devices.get("opencl:0")))
    ):
        names.insert(-1, _USUAL_ON[sys.platform])
    return names


def is_gpu(device: devices.Device) -> bool:
    traits = backend_of(device).traits
    return bool(traits and not (traits.serial or traits.is_software))


def get_all_providers() -> list[str]:
    return list(PROVIDERS.values())


def provider_for(device: devices.Device) -> tuple[str, Mapping[str, Any]]:
    kind, _, index = device.name.partition(":")
    return PROVIDERS[kind], {"device_id": index or 0}


def config_of(device: devices.Device, **options: Any) -> DeviceConfig:
    name, own = provider_for(device)
    return _start(name, {**own, **options})


def as_list(given: Any) -> Any:
    """A copy of any collection of providers or of their options. One name becomes a list too."""
    if isinstance(given, str):
        return [given] if given else []
    is_collection = isinstance(given, Iterable) and not isinstance(given, Mapping | bytes)
    return list(given) if is_collection else given


def start_providers(
    providers: Sequence[Provider] | None,
    options: Sequence[Mapping[str, Any]] | None,
    settings: Settings,
) -> list[DeviceConfig]:
    """Starts the providers in the order of preference. Of two on one device, the first counts,
    unless it only stands in for one that onnxjit does not have."""
    started: dict[devices.Device, DeviceConfig] = {}
    problems = []
    forced = _from_environment()
    for name, own in forced or _paired(providers, options):
        try:
            config = _start(name, own)
            require_right_answers(config.device)
            first = started.setdefault(config.device, config)
            if first.name in _STAND_INS and name not in _STAND_INS:
                started[config.device] = config
        except Unavailable as error:
            problems.append(f"Cannot start {name!r}. {error}")
    if not settings.cpu_fallback and not (forced and started):
        _refuse_cpu(list(started.values()), problems)
    configs = list(started.values()) or [cpu_config()]
    for config in (config for config in configs if config.name in _STAND_INS):
        where = f"{config.device.name} ({config.device.description})"
        settings.warn(f"{config.name} runs on {where}, with onnxjit's own kernels.")
    if problems:
        where = configs[0].device.name.replace("cpu", "the CPU")
        problem, consequence = " ".join(problems), f"The model runs on {where}."
        if settings.cpu_fallback:
            settings.fall_back(problem, consequence)
        else:  # another accelerator has taken its place, which that option allows
            settings.warn(f"{problem} {consequence}")
    return configs


def _refuse_cpu(started: Sequence[DeviceConfig], problems: Sequence[str]) -> None:
    if any(config.name == CPU_PROVIDER for config in started):
        raise also(InvalidArgument, Fail)(
            f"{CPU_PROVIDER} is listed, but {NO_CPU_FALLBACK} forbids it."
        )
    if not started:
        cause = " ".join(problems) or "No provider is listed."
        raise Fail(f"{cause} {NO_CPU_FALLBACK} forbids falling back to the CPU.")


def _from_environment() -> list[tuple[str, Mapping[str, Any]]]:
    """Names of providers or of devices, which override what a program hard-codes."""
    pairs: list[tuple[str, Mapping[str, Any]]] = []
    for entry in filter(None, map(str.strip, os.environ.get("ONNXJIT_PROVIDERS", "").split(","))):
        kind, _, index = entry.partition(":")
        pairs.append((PROVIDERS.get(kind.lower(), kind), {"device_id": index} if index else {}))
    return pairs


def _paired(
    providers: Sequence[Provider] | None, options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if providers is not None and not isinstance(providers, list | tuple):
        raise WrongType(f"providers must be a list, such as [{CPU_PROVIDER!r}].")
    if not providers:
        return []
    if options and (not isinstance(options, list | tuple) or len(options) != len(providers)):
        raise InvalidArgument("provider_options must be a list with a dict for each provider.")
    pairs: list[tuple[str, Mapping[str, Any]]] = []
    for provider, shared in zip(providers, options or [{}] * len(providers), strict=True):
        paired = isinstance(provider, tuple | list) and len(provider) == 2
        name, own = (provider[0], provider[1] or {}) if paired else (provider, {})
        if not isinstance(name, str) or not isinstance(own, Mapping):
            raise InvalidArgument(f"A provider is a name or a (name, options) pair: {provider!r}.")
        if not isinstance(shared or {}, Mapping):
            raise InvalidArgument(f"The options of {name!r} must be a dict, not {shared!r}.")
        pairs.append((name, {**(shared or {}), **own}))
    return pairs


def _start(name: str, options: Mapping[str, Any]) -> DeviceConfig:
    """Starts one provider. As in ONNX Runtime, an option that it does not know is ignored."""
    if name not in _KINDS and name not in _STAND_INS:
        raise Unavailable(f"onnxjit has only {', '.join(map(repr, _KINDS))}.")
    device = _stand_in(name, options) if name in _STAND_INS else _device(_KINDS[name], options)
    kind = device.name.partition(":")[0]
    traits = backend_of(device).traits
    # Where copies are transfers, a second queue lets them overlap with kernels. On CUDA that
    # would cut the graph into pieces, and WebGPU has only one.
    usual = 2 if traits and not traits.shares_memory and kind == "opencl" else 1
    queues = _number(options, "queues", usual, range(1, _MOST_QUEUES + 1))
    tf32 = kind == "cuda" and _flag(options, "use_tf32")
    stream = None
    if kind == "cuda" and options.get(USER_STREAM) is not None:
        stream, queues = _number(options, USER_STREAM, 0, range(1 << 62)), 1
    excluded = _operators(options.get("exclude_ops", ""))
    return DeviceConfig(name, device, queues, excluded, tf32, stream)


def _device(kind: str, options: Mapping[str, Any]) -> devices.Device:
    if kind == "cpu" or "device_id" not in options:
        return devices.get(kind)
    if kind == "cuda" and re.fullmatch(r"sm_[0-9]{1,9}", str(options["device_id"])):
        return devices.get(f"cuda:{options['device_id']}")
    return devices.get(f"{kind}:{_number(options, 'device_id', 0, range(10**6))}")


def _stand_in(name: str, options: Mapping[str, Any]) -> devices.Device:
    """The first GPU that serves another provider and gives right answers."""
    problems = []
    for kind in _STAND_INS[name]:
        try:
            if is_gpu(device := _device(kind, options)):
                require_right_answers(device)
                return device
            problems.append(f"It needs a GPU, and {device.name} is a processor.")
        except Unavailable as error:
            problems.append(str(error))
    raise Unavailable(" ".join(problems))


def _flag(options: Mapping[str, Any], key: str) -> bool:
    if (given := str(options.get(key, 0)).lower()) not in ("0", "1", "false", "true"):
        raise InvalidArgument(f"The provider option {key} must be 0 or 1, not {options[key]!r}.")
    return given in ("1", "true")


def _number(options: Mapping[str, Any], key: str, default: int, allowed: range) -> int:
    given = options.get(key, default)
    try:
        number = int(given) if isinstance(given, str) else operator.index(given)
    except (TypeError, ValueError):
        number = -1
    if number not in allowed:
        raise InvalidArgument(
            f"The provider option {key} must be a whole number from {allowed[0]} to "
            f"{allowed[-1]}, not {given!r}."
        )
    return number


def _operators(given: Any) -> frozenset[str]:
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise InvalidArgument(f"exclude_ops must look like 'Add,Softmax', not {given!r}.")
    return frozenset(filter(None, map(str.strip, names)))
