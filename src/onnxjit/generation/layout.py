"""Works out what each input of a language model is for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.generation.folder import Folder
from onnxjit.generation.last_token import of_last_token
from onnxjit.plan.interface import Port
from onnxjit.plan.records import DType, State
from onnxjit.storage.bundle import ModelSummary

POSITIONS, BRANCH = "position_ids", "use_cache_branch"

_RANKS = (2,), (2,), (1, 2, 3), (1,)
"""The ranks that the tokens, the mask, the positions and the branch may have."""


class Decoder(NamedTuple):
    """The names of a language model's main ports."""

    tokens: str
    mask: str
    logits: str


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


def encoder_decoder(folder: Folder) -> InvalidArgument:
    return InvalidArgument(
        f"The model in {folder} is an encoder-decoder, as T5 and Whisper are, and Generator takes "
        "only decoder-only models. Optimum runs it, on onnxjit if started with `onnxjit exec`."
    )


def _position_rows(port: Port | None) -> tuple[int, ...]:
    """The positions' axes before that of the tokens. A model that also reads images has streams of
    them for time, height and width, which are equal in text."""
    shape = port.shape if port and port.shape else (None, None)
    if len(shape) == 3:
        return shape[0] if isinstance(shape[0], int) else 3, 1
    return (1,) * (len(shape) - 1)


class Layout:
    """The inputs of a model: those of a step, with their types, and the caches."""

    def __init__(self, folder: Folder, decoder: Decoder, summary: ModelSummary) -> None:
        self._folder, self.decoder = folder, decoder
        inputs = {port.name: port for port in summary.interface.inputs}
        self._outputs = {port.name: port for port in summary.interface.outputs}
        if any(name.startswith("encoder_") for name in inputs):
            raise encoder_decoder(folder)
        if "inputs_embeds" in inputs:
            raise self._unknown(
                "it takes 'inputs_embeds', since it was written without its table of embeddings. "
                "The builder keeps that with the option exclude_embeds=false"
            )
        step = {}
        for name, ranks in zip((*decoder[:2], POSITIONS, BRANCH), _RANKS, strict=True):
            if port := inputs.pop(name, None):
                step[name] = port
                if port.shape and len(port.shape) not in ranks:
                    raise self._unknown(f"its input {name!r} has the rank {len(port.shape)}")
        if decoder.tokens not in step:
            raise self._unknown(f"it has no {decoder.tokens!r}")
        states = {state.input: state for state in summary.states}
        self.caches = [self._cache(port, states.get(name)) for name, port in inputs.items()]
        if not self.caches:
            raise self._unknown("it has no KV cache")
        self.logits = of_last_token(decoder.logits)
        if decoder.mask not in step:
            raise self._unknown(f"it has no {decoder.mask!r}")
        if self.logits not in self._outputs:
            raise self._unknown(f"it has no {decoder.logits!r}")
        self.types: dict[str, DType] = {name: np.dtype(x.dtype) for name, x in step.items()}
        self.position_rows = _position_rows(step.get(POSITIONS))
        self.thresholds = {n for cache in self.caches for n in cache.state.thresholds}
        in_place = (cache.state for cache in self.caches if cache.in_place)
        self.shared = tuple(x._replace(filled=(decoder.mask, decoder.tokens)) for x in in_place)
        *_, width = self._outputs[self.logits].shape or (None,)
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
