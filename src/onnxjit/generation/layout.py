"""Works out what each input of a language model is for."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.execution.settings import Settings
from onnxjit.generation.adapting.last_token import of_last_token
from onnxjit.generation.folder import Folder
from onnxjit.plan.interface import Port
from onnxjit.plan.records import DType, Plan, State
from onnxjit.storage.bundle import ModelSummary

POSITIONS, BRANCH = "position_ids", "use_cache_branch"

_RANKS = (2,), (2,), (1, 2, 3), (1,)
"""The ranks that the tokens, the mask, the positions and the branch may have."""

_SIDES = "inputs", "outputs"


class Decoder(NamedTuple):
    """The names of a language model's main ports."""

    tokens: str
    mask: str
    logits: str


class StatePort(NamedTuple):
    """An input that takes its next value from an output: keys or values, or a state of one size."""

    state: State
    in_place: bool
    """Whether it is a cache that each run writes only its new positions into."""
    shape: tuple[int, ...]
    """The shape for one sequence, before any token."""
    axis: int | None
    """The axis of the positions, if it has one."""
    dtype: DType

    def shape_for(self, positions: int) -> tuple[int, ...]:
        return tuple(positions if axis == self.axis else n for axis, n in enumerate(self.shape))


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
    """The inputs of a model: those of a step, with their types, and the states."""

    def __init__(self, folder: Folder, decoder: Decoder, summary: ModelSummary) -> None:
        self._folder, self.decoder = folder, decoder
        inputs = {port.name: port for port in summary.interface.inputs}
        self._outputs = {port.name: port for port in summary.interface.outputs}
        if any(name.startswith("encoder_") for name in inputs):
            raise encoder_decoder(folder)
        if "inputs_embeds" in inputs:
            raise self._unknown(
                "it takes 'inputs_embeds', and no model beside it has its table of embeddings. "
                "The builder keeps that with the option exclude_embeds=false"
            )
        if "block_table" in inputs:
            raise self._unknown("it was written for genai's engine. Leave use_paged_attention out")
        step = {}
        for name, ranks in zip((*decoder[:2], POSITIONS, BRANCH), _RANKS, strict=True):
            if port := inputs.pop(name, None):
                step[name] = port
                if port.shape and len(port.shape) not in ranks:
                    raise self._unknown(f"its input {name!r} has the rank {len(port.shape)}")
        if decoder.tokens not in step:
            raise self._unknown(f"it has no {decoder.tokens!r}")
        self._step, known = step, {state.input: state for state in summary.states}
        self.states = [self._state(port, known.get(name)) for name, port in inputs.items()]
        if not self.states:
            raise self._unknown("it has no KV cache, and no other state")
        self.logits = of_last_token(decoder.logits)
        if self.logits not in self._outputs:
            raise self._unknown(f"it has no {decoder.logits!r}")
        self.types: dict[str, DType] = {name: np.dtype(x.dtype) for name, x in step.items()}
        self.position_rows = _position_rows(step.get(POSITIONS))
        self.thresholds = {n for port in self.states for n in port.state.thresholds}
        in_place = (port.state for port in self.states if port.in_place)
        self.shared = tuple(x._replace(filled=(decoder.mask, decoder.tokens)) for x in in_place)
        *_, width = self._outputs[self.logits].shape or (None,)
        self.vocabulary = width if isinstance(width, int) else folder.number("vocab_size")
        self._caches = [x for x in self.states if x.axis is not None or x.state.input in known]
        self._has_warned = False
        self._copies_nothing: Plan | None = None

    def _state(self, port: Port, known: State | None) -> StatePort:
        output = known.output if known else self._output_for(port.name)
        if not output or not port.shape:
            raise self._unknown(f"its input {port.name!r} is no state with a shape and an output")
        shape, (rows, *_) = list(port.shape), self._step[self.decoder.tokens].shape or (None,)
        batch = shape.index(rows) if isinstance(rows, str) and rows in shape else 0
        if not isinstance(size := shape[batch], int):  # BLOOM had its heads along the same axis
            has_heads = size != rows and "num_heads" in str(size)
            shape[batch] = self._folder.number("num_attention_heads", "n_head") if has_heads else 1
        if len(shape) == 4 and not isinstance(shape[2], int):
            for axis, keys in ((1, ["num_key_value_heads"]), (3, ["head_size", "head_dim"])):
                if not isinstance(shape[axis], int):
                    shape[axis] = self._folder.number(*keys)
        axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if len(axes) > 1:
            raise self._unknown(f"neither {port.name!r} nor a configuration gives its sizes")
        in_place = (
            bool(known) and (len(shape), axes) == (4, [2]) and self.decoder.mask in self._step
        )
        return StatePort(
            known or State(port.name, output, appends=bool(axes)),
            in_place,
            tuple(size if isinstance(size, int) else 0 for size in shape),
            axes[0] if axes else None,
            np.dtype(port.dtype),
        )

    def _output_for(self, name: str) -> str | None:
        """The output that goes with an input, by the builder's configuration or by its name."""
        inputs, outputs = (self._folder.section(self._folder.decoder, x) for x in _SIDES)
        layer, pattern = "".join(re.findall(r"\d+", name)[:1]), re.sub(r"\d+", "%d", name, count=1)
        keys = (key.replace("past", "present") for key, given in inputs.items() if given == pattern)
        names = [str(outputs.get(key)).replace("%d", layer) for key in keys]
        names += (name.replace(past, "present") for past in ("past_key_values", "past"))
        return next((x for x in names if x != name and x in self._outputs), None)

    def report_copies(self, plan: Plan, settings: Settings) -> None:
        """Warns, once, if a plan copies a cache. Under `strict` each call is an error."""
        if self._has_warned or plan is self._copies_nothing:
            return
        for port in self._caches:
            name = port.state.input
            if not port.in_place or plan.inputs.get(name) != plan.outputs.get(port.state.output):
                settings.fall_back(
                    f"The cache {name!r} cannot be updated in place, since {self._why(port)}.",
                    "It is copied at each token, which slows long texts.",
                )
                self._has_warned = True
                return
        self._copies_nothing = plan

    def _why(self, port: StatePort) -> str:
        if (len(port.shape), port.axis) != (4, 2):
            return "it is not [batch, heads, positions, size] with open positions"
        if self.decoder.mask not in self._step:
            return f"the model has no {self.decoder.mask!r} that tells how much of it is filled"
        return (
            f"{port.state.output!r} is not made by one node that alone reads it and appends to it"
        )

    def _unknown(self, why: str) -> InvalidArgument:
        return InvalidArgument(
            f"The model in {self._folder} has a layout that Generator does not know: {why}. It "
            "takes decoder-only models, as onnxruntime-genai's builder writes them, or Optimum "
            "for the task text-generation-with-past."
        )
