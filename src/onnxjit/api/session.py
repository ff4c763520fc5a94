"""`InferenceSession`: a model, compiled and ready to run."""

from __future__ import annotations

import copy
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from onnxjit import stopping
from onnxjit.api import pickling, refusals
from onnxjit.api.arguments import checked_path
from onnxjit.api.binding import IOBinding, run_binding, run_bound
from onnxjit.api.feeds import names_in
from onnxjit.api.models.locating import ModelBuilder, locate
from onnxjit.api.options import SessionOptions, additions_to, is_default, settings_of
from onnxjit.api.providers import as_list
from onnxjit.api.state import SessionState
from onnxjit.api.values import OrtValue
from onnxjit.devices import Buffer
from onnxjit.errors import Error, Fail
from onnxjit.execution.device_configs import CPU_PROVIDER, Provider
from onnxjit.execution.saved import SavedFile, save
from onnxjit.frozen import frozen
from onnxjit.plan.interface import Metadata, Port
from onnxjit.runtime.run import Run

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxjit.api.ep_devices import OrtEpDevice
    from onnxjit.api.explain import Explanation
    from onnxjit.api.memory_info import OrtMemoryInfo


@frozen()
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Compiles a model, given as a path, an `hf://owner/repo/file` path, bytes or an object.

    Any number of threads may call `run` at once. It pickles as its source and options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | ModelProto | ModelBuilder | SavedFile | None = None,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **others: Any,
    ) -> None:
        """`path_or_bytes` is ONNX Runtime's name for `model`. Its other keywords are ignored."""
        self._onnxjit = state = SessionState(sess_options, providers, provider_options)
        configs = state.start_providers()
        given = others.get("path_or_bytes") if model is None else model
        located = given if isinstance(given, SavedFile) else locate(given)
        self._model_bytes = located if isinstance(located, bytes) else None
        self._model_path = None
        if isinstance(located, Path):
            is_as_given = isinstance(given, str) and Path(given) == located
            self._model_path = str(given if is_as_given else located)
        state.open(located, configs)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None or an empty list. The caller owns them."""
        if run_options is not None:
            with stopping.watching(run_options):
                return InferenceSession.run(self, output_names, input_feed)
        state = self._onnxjit
        if output_names is not None:
            output_names = state.check_names(output_names)
        variants, names = state.variants, output_names or state.output_names
        if not state.recorder and (results := variants.run_unchecked(input_feed)):
            if not output_names and len(results) == len(names):
                return results
            return [results[state.output_positions[name]] for name in names]
        feeds = state.check_feed(input_feed)
        if Buffer in map(type, feeds.values()):
            unique = dict.fromkeys(names)
            outputs = dict(zip(unique, run_bound(variants, feeds, unique), strict=True))
        elif recorder := state.recorder:
            start, run = time.perf_counter(), Run(feeds, times=[])
            outputs, executable = variants.run(run)
            recorder.add(run, executable, variants.device_names, start)
        else:
            outputs, _ = variants.run(Run(feeds))
        return [outputs[name] for name in names]

    async def arun(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """`run`, on a thread of the event loop's executor. Cancelling it stops the run."""
        import asyncio

        flag = stopping.Flag(run_options)
        try:
            return await asyncio.to_thread(self.run, output_names, input_feed, flag)
        except asyncio.CancelledError:
            flag.cancelled = True
            raise

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        """Like `run`. The outputs are on the host."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: object = None,
    ) -> None:
        """Runs on another thread, which then calls `callback(outputs, user_data, error_text)`."""
        names, feed = names_in(output_names), self._onnxjit.check_feed(input_feed)

        def work() -> None:
            try:
                outputs, problem = self.run(names, feed, run_options), ""
            except Error as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work, name="onnxjit-run").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Returns when the bound outputs are complete."""
        run_binding(self._onnxjit, iobinding, run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Any session can use the value."""
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id)

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a feed must have."""
        return list(map(_node_arg, self._onnxjit.interface.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._onnxjit.interface.outputs))

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each input, the memory of the first provider."""
        return [self._memory_info() for _ in self._onnxjit.interface.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info() for _ in self._onnxjit.interface.outputs]

    def _memory_info(self) -> OrtMemoryInfo:
        from onnxjit.api.memory_info import memory_info_of

        return memory_info_of(self._onnxjit.configs[0].device.name)

    def get_input_epdevices(self) -> list[OrtEpDevice]:
        """For each input, the device of the first provider."""
        from onnxjit.api.ep_devices import ep_device_of

        device = self._onnxjit.configs[0].device
        return [ep_device_of(device.name, device.description)] * len(self._onnxjit.interface.inputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return list(map(_node_arg, self._onnxjit.interface.overridable))

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._onnxjit.interface.metadata)

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on other providers."""

    enable_fallback = disable_fallback

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """No effect: a graph pins no binding, since it is patched when an address moves."""

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """No effect: a provider ignores the options that it does not know."""

    def get_tuning_results(self) -> list[Any]:
        """None of ONNX Runtime's kind. Those of `onnxjit tune` are in the cache's folder."""
        return []

    def set_tuning_results(self, results: Sequence[Any], *, error_on_invalid: bool = False) -> None:
        if results:
            refusals.refusing("use for ONNX Runtime's tuning results", "Run `onnxjit tune`.")()

    get_provider_graph_assignment_info = refusals.refusing(
        "get_provider_graph_assignment_info", refusals.USE_EXPLAIN
    )
    run_with_ortvaluevector = refusals.refusing("OrtValueVector", "Use `run_with_ort_values`.")

    def end_profiling(self) -> str:
        """Writes the runs under `enable_profiling` as a Chrome trace, and gives the file's path."""
        path = self._onnxjit.recorder.finish() if self._onnxjit.recorder else ""
        self._onnxjit.recorder = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        """When the profile's clock started, since the epoch, or 0 without `enable_profiling`."""
        return self._onnxjit.profiling_start_ns

    def explain(self) -> Explanation:
        """The tasks of the plan that ran last, or before any run, of the one for likely shapes."""
        if (executable := self._onnxjit.variants.latest) is None:
            raise Fail(
                "This model has no plan until it has run, because its shapes depend on the values "
                "or ranks of its inputs. Run it once, or give inputs on the command line."
            )
        from onnxjit.api.explain import explanation_of

        variants = self._onnxjit.variants
        return explanation_of(executable.plan, variants.device_names, variants.summary.notices)

    def get_providers(self) -> list[str]:
        """The providers that started, in order. The CPU is always there, if only as the last."""
        return list(dict.fromkeys([*(x.name for x in self._onnxjit.configs), CPU_PROVIDER]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        own = {config.name: config.options() for config in reversed(self._onnxjit.configs)}
        return {name: own.get(name, {}) for name in InferenceSession.get_providers(self)}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Compiles the model again, if they differ from the providers that it has."""
        self._onnxjit.set_providers(providers, provider_options)
        for stale in ("_providers", "_provider_options"):
            vars(self).pop(stale, None)

    def get_session_options(self) -> SessionOptions:
        return self._onnxjit.options

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file with the model and its plans so far, which `onnxjit.load` opens."""
        save(self._onnxjit.variants, self._onnxjit.configs, checked_path("path", path))

    def close(self) -> None:
        """Frees the weights and memory, once the runs in flight have ended."""
        self._onnxjit.close()
        self._model_bytes = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """The attributes that a subclass has added are pickled as they are."""
        state = self._onnxjit
        return {
            "source": state.pack(),
            "options": state.first_options,
            "providers": pickling.without_streams(state.requested),
            "attributes": {name: x for name, x in vars(self).items() if name not in _OWN},
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state["attributes"])
        self._onnxjit = SessionState(pickling.options_from(state["options"]), *state["providers"])
        self._onnxjit.packed = state["source"]
        self._model_path = self._model_bytes = None

    def _native(self) -> InferenceSession:
        """The same session without a subclass's methods, which may be the ones that call it."""
        plain = InferenceSession.__new__(InferenceSession)
        plain._onnxjit = self._onnxjit
        return plain

    # These are private in ONNX Runtime, but programs read them.
    _sess = functools.cached_property(_native)
    _inputs_meta = functools.cached_property(get_inputs)
    _outputs_meta = functools.cached_property(get_outputs)
    _overridable_initializers = functools.cached_property(get_overridable_initializers)
    _model_meta = functools.cached_property(get_modelmeta)
    _providers = functools.cached_property(get_providers)
    _provider_options = functools.cached_property(get_provider_options)
    _sess_options = functools.cached_property(get_session_options)


_OWN = {"_onnxjit", "_model_path", "_model_bytes"} | {
    name for name, x in vars(InferenceSession).items() if isinstance(x, functools.cached_property)
}


def session_of(
    model: Any, options: SessionOptions | None, providers: Any, provider_options: Any = None
) -> InferenceSession:
    """Opens a model. A session opens again with its class and its operators, and with its own
    options or providers where none are given."""
    if not isinstance(model, InferenceSession):
        return InferenceSession(model, options, providers, provider_options)
    chosen = (providers, provider_options) if providers else model._onnxjit.requested
    other, state = copy.copy(model), SessionState(options or model.get_session_options(), *chosen)
    state.packed, other._onnxjit = other._onnxjit.packed, state
    return other


def load(
    path: str | os.PathLike[str],
    sess_options: SessionOptions | None = None,
    providers: Sequence[Provider] | None = None,
    provider_options: Sequence[Mapping[str, Any]] | None = None,
) -> InferenceSession:
    """Opens a saved session. The file holds machine code, so it must be one that you trust.

    Without `providers`, it has those that it was saved with. So it has its precision, unless the
    options name one. If it was saved with `skip_padding`, that stays on.
    """
    saved = SavedFile.open(checked_path("path", path))
    settings_of(sess_options)  # refuses what is no options
    options = copy.deepcopy(sess_options) or SessionOptions()
    if is_default(options.precision):
        options.precision = saved.precision
    options.skip_padding = options.skip_padding or saved.skip_padding
    for name, size in {**saved.sizes, **additions_to(options).sizes}.items():
        options.add_free_dimension_override_by_name(name, size)
    providers = as_list(providers) or additions_to(options).providers or saved.providers
    return InferenceSession(saved, options, providers, provider_options)


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
