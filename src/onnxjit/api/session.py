"""`InferenceSession`: a model, compiled and ready to run."""

from __future__ import annotations

import copy
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxjit import stopping
from onnxjit.api.binding import IOBinding, run_bound
from onnxjit.api.feeds import FeedChecker, names_in
from onnxjit.api.lifecycle import SessionLifecycle
from onnxjit.api.options import SessionOptions, Settings
from onnxjit.api.providers import Provider, as_list
from onnxjit.api.saved import Saved
from onnxjit.api.values import OrtValue
from onnxjit.devices import Buffer
from onnxjit.errors import Error, Fail, InvalidArgument, WrongType, also, also_raising
from onnxjit.frozen import frozen
from onnxjit.plan.interface import Metadata, Port
from onnxjit.runtime.executable import Run

if TYPE_CHECKING:
    from onnxjit.api.explain import Explanation
    from onnxjit.api.memory_info import OrtMemoryInfo


@frozen()
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession(SessionLifecycle):
    """Compiles a model, given as a path, an `hf://owner/repo/file` path, bytes or an object.

    Any number of threads may call `run` at once. It pickles as its source and options.
    """

    @functools.cached_property
    def _check_feed(self) -> FeedChecker:
        return FeedChecker(self._interface)

    @functools.cached_property
    def _output_names(self) -> list[str]:
        return [port.name for port in self._interface.outputs]

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name: i for i, name in enumerate(dict.fromkeys(self._output_names))}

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
        if output_names is not None:
            output_names = self._check_names(output_names)
        if not self._recorder and (results := self._variants.rerun(input_feed)):
            if not output_names and len(results) == len(self._output_names):
                return results
            return [results[self._positions[name]] for name in output_names or self._output_names]
        feeds, names = self._check_feed(input_feed), output_names or self._output_names
        if Buffer in map(type, feeds.values()):
            unique = dict.fromkeys(names)
            outputs = dict(zip(unique, run_bound(self._variants, feeds, unique), strict=True))
        elif recorder := self._recorder:
            start, run = time.perf_counter(), Run(feeds, times=[])
            outputs, executable = self._variants.run(run)
            recorder.add(run, executable, self._variants.devices, start)
        else:
            outputs, _ = self._variants.run(Run(feeds))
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
        names, feed = names_in(output_names), self._check_feed(input_feed)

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
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            kind = also(WrongType, AttributeError)
            raise (InvalidArgument if isinstance(iobinding, IOBinding) else kind)(
                "The binding must come from this session's io_binding()."
            )
        try:
            with stopping.watching(run_options):
                iobinding._run()
        except Error:
            with also_raising(RuntimeError):  # only now, to keep it out of a run's time
                raise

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
        return list(map(_node_arg, self._interface.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._interface.outputs))

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """For each input, the memory of the first provider."""
        return [self._memory_info() for _ in self._interface.inputs]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [self._memory_info() for _ in self._interface.outputs]

    def _memory_info(self) -> OrtMemoryInfo:
        from onnxjit.api.memory_info import memory_of

        return memory_of(self._choices[0].device.name)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return list(map(_node_arg, self._interface.overridable))

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._interface.metadata)

    # These are private in ONNX Runtime, but programs read them.
    _inputs_meta = functools.cached_property(get_inputs)
    _outputs_meta = functools.cached_property(get_outputs)
    _overridable_initializers = functools.cached_property(get_overridable_initializers)
    _model_meta = functools.cached_property(get_modelmeta)

    def disable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on other providers."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Writes the runs under `enable_profiling` as a Chrome trace, and gives the file's path."""
        path = self._recorder.finish() if self._recorder else ""
        self._recorder = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        """When the profile's clock started, since the epoch, or 0 without `enable_profiling`."""
        return self._profiling_start_time_ns

    def explain(self) -> Explanation:
        """The tasks of the plan that ran last, or before any run, of the one for likely shapes."""
        if (executable := self._variants.latest) is None:
            raise Fail(
                "This model has no plan until it has run, because its shapes depend on the values "
                "or ranks of its inputs. Run it once, or give inputs on the command line."
            )
        from onnxjit.api.explain import explanation_of

        return explanation_of(executable.plan, self._variants.devices)

    def _check_names(self, given: Any) -> list[str]:
        """The names of outputs as a list."""
        if type(given) is list:
            for name in given:
                if type(name) is not str or name not in self._positions:
                    break
            else:
                return given
        for name in (names := names_in(given)):
            if name in self._positions:
                continue
            if name in self._interface.weights:
                raise InvalidArgument(f"{name!r} is no output, but a weight that the plan owns.")
            raise InvalidArgument(
                f"The model has no output {name!r}. Its outputs are {self._output_names}."
            )
        return names


def load(
    path: str | os.PathLike[str],
    sess_options: SessionOptions | None = None,
    providers: Sequence[Provider] | None = None,
    provider_options: Sequence[Mapping[str, Any]] | None = None,
) -> InferenceSession:
    """Opens a saved session. The file holds machine code, so it must be one that you trust.

    Without `providers`, it has those that it was saved with.
    """
    saved = Saved.open(path)
    Settings.of(sess_options)  # refuses what is no options
    options = copy.deepcopy(sess_options) or SessionOptions()
    for name, size in {**saved.sizes, **options._sizes}.items():
        options.add_free_dimension_override_by_name(name, size)
    providers = as_list(providers) or options._providers or saved.providers
    return InferenceSession(saved, options, providers, provider_options)


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))
