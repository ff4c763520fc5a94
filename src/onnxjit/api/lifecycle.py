"""A session's life: how it opens its model, changes providers, pickles and closes."""

from __future__ import annotations

import copy
import functools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from onnxjit.api import custom, pickling
from onnxjit.api.locating import locate
from onnxjit.api.options import SessionOptions, Settings, data_folder
from onnxjit.api.providers import CPU_PROVIDER, Choice, Provider, as_list, start_providers
from onnxjit.api.saved import Saved, save
from onnxjit.api.variants import Variants, compiling
from onnxjit.errors import Fail
from onnxjit.plan.interface import Interface
from onnxjit.plan.source import Source

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxjit.api.graph import Graph
    from onnxjit.api.initializers import Overrides
    from onnxjit.api.trace import Recorder

_OWN = frozenset(
    f"_{name}"
    for names in (
        "settings sess_options first_options requested overrides recorder profiling_start_time_ns",
        "registered saved model_path model_bytes open packed choices providers provider_options",
        "interface check_feed output_names positions",
        "inputs_meta outputs_meta overridable_initializers model_meta",
    )
    for name in names.split()
)
"""A session's other attributes are those of a subclass, and are pickled as they are."""


class SessionLifecycle:
    """The part of `InferenceSession` that holds the compiled model."""

    _open: Variants | None = None
    _packed: Mapping[str, Any] | None = None
    """The source of a session that was unpickled."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | ModelProto | Graph | Saved | None = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        """`path_or_bytes` is ONNX Runtime's name for `model`. Its other keywords are ignored."""
        self._configure(sess_options, providers, provider_options)
        self._registered = custom.registered()
        choices = self._start_providers()
        given = others.get("path_or_bytes") if model is None else model
        self._saved = given if isinstance(given, Saved) else None
        located = self._saved or locate(given)
        self._model_bytes = located if isinstance(located, bytes) else None
        self._model_path = None
        if isinstance(located, Path):
            is_as_given = isinstance(given, str) and Path(given) == located
            self._model_path = str(given if is_as_given else located)
        if isinstance(located, Saved):
            source: Source = located.source
        else:
            source = Source(located, folder=data_folder(self._sess_options))
        variants = self._compile(self._overridden(source), choices)
        if self._sess_options.optimized_model_filepath:
            from onnxjit.api.optimized import write_optimized

            write_optimized(variants.source, located, self._sess_options, self._settings)

    def _configure(
        self, options: SessionOptions | None, providers: Any, provider_options: Any
    ) -> None:
        self._settings = Settings.of(options)
        self._sess_options = options = options or SessionOptions()
        self._first_options = pickling.fields_of(options)
        self._requested = as_list(providers) or list(options._providers), as_list(provider_options)
        self._overrides: Overrides | None = None
        if options._initializers or options._external_initializers or options._files:
            from onnxjit.api import initializers

            self._overrides = initializers.Overrides(options)
        self._recorder: Recorder | None = None
        self._profiling_start_time_ns = 0
        if options.enable_profiling:
            from onnxjit.api import trace

            self._recorder = trace.Recorder(str(options.profile_file_prefix))
            self._profiling_start_time_ns = time.time_ns()

    def _start_providers(self) -> list[Choice]:
        providers, options = self._requested
        return start_providers(providers, options, self._settings)

    def _overridden(self, source: Source) -> Source:
        if self._overrides is None:
            return source
        from onnxjit.api.initializers import Overridden

        self._saved = None  # its plans hold the weights that are being replaced
        return Overridden(source, self._overrides)

    def _compile(self, source: Source, choices: list[Choice]) -> Variants:
        saved = self._saved.plans if self._saved else None
        variants = Variants(source, choices, self._settings, self._registered, saved=saved)
        self._choices, self._interface = choices, variants.interface
        for stale in ("_providers", "_provider_options"):
            vars(self).pop(stale, None)
        self._open = variants
        return variants

    @property
    def _variants(self) -> Variants:
        return self._open or self._unpack()

    def _unpack(self) -> Variants:
        """At first use. An error while unpickling would kill a pool's worker, and hang the pool."""
        with compiling:
            if self._open:
                return self._open
            if self._packed is None:
                raise Fail("This session is closed.")
            source, self._registered = pickling.unpack(self._packed)
            return self._compile(self._overridden(source), self._start_providers())

    @functools.cached_property
    def _interface(self) -> Interface:
        return self._variants.interface

    @functools.cached_property
    def _choices(self) -> list[Choice]:
        self._unpack()
        return self._choices

    # These two are private in ONNX Runtime, but programs read them.

    @functools.cached_property
    def _providers(self) -> list[str]:
        return SessionLifecycle.get_providers(self)

    @functools.cached_property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return SessionLifecycle.get_provider_options(self)

    def __getstate__(self) -> dict[str, Any]:
        packed = None if self._overrides else self._packed
        return {
            "source": packed or pickling.pack(self._variants, self._registered),
            "options": self._first_options,
            "providers": self._requested,
            "attributes": {name: x for name, x in vars(self).items() if name not in _OWN},
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._configure(pickling.options_from(state["options"]), *state["providers"])
        self._packed = state["source"]
        self._saved = self._model_path = self._model_bytes = None

    def _with(self, options: SessionOptions, *providers: Any) -> Self:
        """The same model and operators, with other options and providers."""
        other = copy.copy(self)
        other._configure(options, *providers)
        return other

    def close(self) -> None:
        """Frees the weights and memory, once the runs in flight have ended."""
        self._open = self._model_bytes = self._saved = self._packed = self._overrides = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_providers(self) -> list[str]:
        """The providers that started, in order. The CPU is always there, if only as the last."""
        return list(dict.fromkeys([*(choice.name for choice in self._choices), CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        own = {choice.name: choice.options() for choice in reversed(self._choices)}
        return {name: own.get(name, {}) for name in SessionLifecycle.get_providers(self)}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles the model again, if they differ from those that it has."""
        requested = as_list(providers), as_list(provider_options)
        if (choices := start_providers(*requested, self._settings)) != self._choices:
            self._compile(self._variants.source, choices)
        self._requested = requested

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file with the model and its plans so far, which `onnxjit.load` opens."""
        save(self._variants, self._choices, path)
