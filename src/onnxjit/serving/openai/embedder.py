"""An embedding model with its tokenizer: turns texts into feeds, and outputs into vectors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import InvalidArgument
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import Array
from onnxjit.serving.openai.pooling import Pooling

_OUTPUTS = "sentence_embedding", "text_embeds", "last_hidden_state", "token_embeddings"
_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"

_BATCH_TOKENS = 2048
"""A run of so many tokens fills the kernels, and lets other requests have their turn soon."""

_MOST_PADDING = 64
"""The padded tokens of a batch, which cost about as much as another run."""


def embedding_output(interface: Interface) -> Port | None:
    """An output with a usual name, or else the only one, unless that holds logits."""
    ports = {x.name: x for x in interface.outputs if not x.name.startswith(("present", "pooler"))}
    named = (ports[name] for name in _OUTPUTS if name in ports)
    is_alone = len(ports) == 1 and "logits" not in ports
    return next(named, ports.popitem()[1] if is_alone else None)


class Embedder:
    def __init__(self, folder: Folder, session: InferenceSession) -> None:
        self.session, interface = session, state_of(session).interface
        self._inputs = {x.name: x for x in interface.inputs if x.name in _INPUTS}
        self._pasts = {
            x.name: _empty_past(x, folder) for x in interface.inputs if x.name not in _INPUTS
        }
        if not (output := embedding_output(interface)) or "input_ids" not in self._inputs:
            raise InvalidArgument(
                f"The model in {folder} is neither a language model nor an embedding model, which "
                f"takes 'input_ids' and has one of the outputs {list(_OUTPUTS)}. Name its "
                "ONNX file to serve it with tensors."
            )
        self._output, self._tokenizer = output.name, Tokenizer(folder)
        settings = folder.read("sentence_bert_config.json")
        self._lowers, self._prompt = bool(settings.get("do_lower_case")), _default_prompt(folder)
        rows, length = (*(self._inputs["input_ids"].shape or ()), None, None)[:2]
        self._length = length if isinstance(length, int) else 0
        self._takes_batches = not isinstance(rows, int) and "attention_mask" in self._inputs
        self.limit = _limit(folder, settings.get("max_seq_length"), self._length)
        """The most tokens of a text, its special tokens included."""
        self.vocabulary, self._padding = folder.number("vocab_size"), _padding_token(folder)

        sample = self.tokens("a a")[: self.limit] or [self._padding]
        (result,) = session.run([self._output], self.feed([sample]))  # this compiles the plan
        if (rank := np.ndim(result)) not in (2, 3):
            raise InvalidArgument(
                f"The output {output.name!r} in {folder} has {rank} axes, not 2 or 3."
            )
        self._pooling = Pooling(folder, is_pooled=rank == 2, is_decoder=bool(self._pasts))
        if self._prompt and not self._pooling.includes_prompt:
            raise InvalidArgument(
                f"{folder} pools without its default prompt, which is unsupported."
            )
        self.dimensions = len(self._pooling.vector(result[0], len(sample), None))

    def tokens(self, text: str) -> list[int]:
        """It gives up on a text that is far past the limit, and returns more tokens than that."""
        text = self._prompt + text
        return self._tokenizer.encode(text.lower() if self._lowers else text, most=self.limit)

    def batches(self, texts: Sequence[list[int]]) -> Iterator[list[int]]:
        """The texts' indices, in groups of about one length."""
        batch: list[int] = []
        padding = 0
        for index in sorted(range(len(texts)), key=lambda i: -len(texts[i])):
            if batch:
                padding += (length := len(texts[batch[0]])) - len(texts[index])
                is_full = (len(batch) + 1) * (self._length or length) > _BATCH_TOKENS
                if is_full or padding > _MOST_PADDING or not self._takes_batches:
                    yield batch
                    batch, padding = [], 0
            batch.append(index)
        yield batch

    def feed(self, texts: Sequence[list[int]]) -> dict[str, Array]:
        lengths = np.array(list(map(len, texts)))
        positions = np.indices((len(texts), self._length or lengths.max()))[1]
        mask, ids = positions < lengths[:, None], np.full_like(positions, self._padding)
        ids[mask] = np.concatenate(texts)
        known = dict(zip(_INPUTS, (ids, mask, np.zeros_like(ids), positions), strict=True))
        feed = {name: known[name].astype(port.dtype) for name, port in self._inputs.items()}
        return feed | {name: x.repeat(len(texts), 0) for name, x in self._pasts.items()}

    def vectors(
        self, results: Mapping[str, Array], texts: Sequence[list[int]], dimensions: int | None
    ) -> list[Array]:
        rows = zip(results[self._output], texts, strict=True)
        return [self._pooling.vector(row, len(text), dimensions) for row, text in rows]


def _empty_past(port: Port, folder: Folder) -> Array:
    """Embedding models that were made from decoders are often exported with their KV cache."""
    match port.shape:
        case (_, int(heads), _, int(size)) if port.name.startswith("past"):
            return np.zeros((1, heads, 0, size), port.dtype)
    raise InvalidArgument(
        f"The model in {folder} has the input {port.name!r}, and an embedding model may only have "
        f"{list(_INPUTS)}. Name its ONNX file to serve it with tensors."
    )


def _limit(folder: Folder, stated: object, fixed: int) -> int | None:
    """A tokenizer without a limit has a huge number for one."""
    stated = stated or folder.read("tokenizer_config.json").get("model_max_length")
    limits = stated, folder.number("max_position_embeddings", "n_positions"), fixed
    return min((x for x in limits if type(x) is int and 0 < x < 1 << 31), default=None)


def _default_prompt(folder: Folder) -> str:
    config = folder.read("config_sentence_transformers.json")
    return str(folder.section(config, "prompts").get(str(config.get("default_prompt_name"))) or "")


def _padding_token(folder: Folder) -> int:
    token = folder.read("config.json").get("pad_token_id")
    return token if type(token) is int and token >= 0 else 0
