"""Works out what each input of a language model is for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.generation.folder import Folder
from onnxjit.plan.interface import Decoder, Port
from onnxjit.plan.records import DType, State
from onnxjit.storage.bundle import ModelSummary

POSITIONS, BRANCH = "position_ids", "use_cache_branch"


class CachePort(NamedTuple):
    """The keys or the values of one layer, as `[1, heads, positions, size]`."""

    state: State
    in_place: bool
    heads: int
    size: int
    dtype: DType


def decoder_of(folder: Folder) -> Decoder:
    given = folder.section(folder.decoder, "inputs") | folder.section(folder.decoder, "outputs")
    return Decoder(*(str(given.get(x, x)) for x in ("input_ids", "attention_mask", "logits")))


class Layout:
    """The inputs of a model: those of a step, with their types, and the caches."""

    def __init__(self, folder: Folder, decoder: Decoder, summary: ModelSummary) -> None:
        self._folder, self.decoder = folder, decoder
        inputs = {port.name: port for port in summary.interface.inputs}
        self._outputs = {port.name: port for port in summary.interface.outputs}
        for name in decoder:
            if name not in (self._outputs if name == decoder.logits else inputs):
                raise self._unknown(f"it has no {name!r}")
        self.types: dict[str, DType] = {
            name: np.dtype(inputs.pop(name).dtype)
            for name in (decoder.tokens, decoder.mask, POSITIONS, BRANCH)
            if name in inputs
        }
        if not inputs:
            raise self._unknown("it has no KV cache")
        states = {state.input: state for state in summary.states}
        self.caches = [self._cache(port, states.get(name)) for name, port in inputs.items()]
        self.shared = tuple(cache.state for cache in self.caches if cache.in_place)
        *_, width = self._outputs[decoder.logits].shape or (None,)
        self.vocabulary = width if isinstance(width, int) else folder.number("vocab_size")

    def _cache(self, port: Port, state: State | None) -> CachePort:
        output = state.output if state else port.name.replace("past_key_values", "present")
        if output == port.name or output not in self._outputs or len(port.shape or ()) != 4:
            raise self._unknown(f"its input {port.name!r} is no KV cache of rank 4 with an output")
        _, heads, _, size = port.shape or ()
        heads = heads if isinstance(heads, int) else self._folder.number("num_key_value_heads")
        size = size if isinstance(size, int) else self._folder.number("head_size", "head_dim")
        if not heads or not size:
            raise self._unknown(f"neither {port.name!r} nor a configuration gives its heads' sizes")
        own = state or State(port.name, output, appends=True)
        return CachePort(own, bool(state), heads, size, np.dtype(port.dtype))

    def _unknown(self, why: str) -> InvalidArgument:
        return InvalidArgument(
            f"The model in {self._folder} has a layout that Generator does not know: {why}. It "
            "takes decoder-only models, as onnxruntime-genai's builder writes them, or Optimum "
            "for the task text-generation-with-past."
        )
