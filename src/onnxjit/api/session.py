"""`InferenceSession`: a model, compiled and ready to run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxjit.api import hub
from onnxjit.api.binding import IOBinding, run_bound
from onnxjit.api.explain import Explanation, describe, tasks_of
from onnxjit.api.feeds import FeedChecker
from onnxjit.api.options import SessionOptions, Settings
from onnxjit.api.providers import CPU_PROVIDER, Provider, start_providers
from onnxjit.api.values import OrtValue
from onnxjit.devices import Buffer
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.runtime.executable import Run

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxjit.compiler.frontend.model import Port


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Compiles a model, given as a path, an `hf://owner/repo/file` path, bytes or a `ModelProto`.

    Any number of threads may call `run` at once.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes | ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        from onnxjit.api.variants import Variants  # so that importing onnxjit loads no compiler

        settings = Settings.of(sess_options)
        self._choices = start_providers(providers, provider_options, settings)
        self._variants = Variants(_locate(model), self._choices, settings)
        self._check_feed = FeedChecker(self._variants.interface)
        self._output_names = [port.name for port in self._variants.interface.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None or an empty list. The caller owns them."""
        if output_names:
            self._check_names(output_names)
        feeds, names = self._check_feed(input_feed), output_names or self._output_names
        if Buffer in map(type, feeds.values()):
            unique = dict.fromkeys(names)
            outputs = dict(zip(unique, run_bound(self._variants, feeds, unique), strict=True))
        else:
            outputs, _ = self._variants.run(Run(feeds))
        return [outputs[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        """Like `run`. The outputs are on the host."""
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Returns when the bound outputs are complete."""
        if not isinstance(iobinding, IOBinding) or iobinding._session is not self:
            raise InvalidArgument("The binding must come from this session's io_binding().")
        iobinding._run()

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a feed must have."""
        return list(map(_node_arg, self._variants.interface.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._variants.interface.outputs))

    def get_providers(self) -> list[str]:
        """The providers that started, in order. The CPU is always there, if only as the last."""
        return list(dict.fromkeys([*(choice.name for choice in self._choices), CPU_PROVIDER]))

    def explain(self) -> Explanation:
        """The tasks of the plan that ran last, or before any run, of the one for likely shapes."""
        if (executable := self._variants.latest) is None:
            raise Fail(
                "This model has no plan until it has run, because its shapes depend on the values "
                "or ranks of its inputs. Run it once, or give inputs on the command line."
            )
        names = [site.name for site in self._variants.setup.sites]
        return Explanation(tuple(describe(task, names, {}) for task in tasks_of(executable.plan)))

    def _check_names(self, names: Sequence[str]) -> None:
        if not isinstance(names, list | tuple):
            raise InvalidArgument(f"output_names must be a list of names or None, not {names!r}.")
        for name in names:
            if name not in self._output_names:
                if isinstance(name, str) and name in self._variants.interface.weights:
                    raise InvalidArgument(
                        f"{name!r} is no output, but a weight that the plan owns."
                    )
                raise InvalidArgument(
                    f"The model has no output {name!r}. Its outputs are {self._output_names}."
                )


def _node_arg(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))


def _locate(model: object) -> bytes | Path:
    if isinstance(model, str) and model.startswith(hub.SCHEME):
        return hub.download(model)
    if isinstance(model, str | os.PathLike):
        if "\0" in (path := os.fsdecode(model)):
            raise InvalidArgument(f"{path[:100]!r} is not a path.")
        return Path(path)
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if serialize := getattr(model, "SerializeToString", None):
        return bytes(serialize())
    raise InvalidArgument(f"The model must be a path, bytes or a ModelProto, not {type(model)}.")
