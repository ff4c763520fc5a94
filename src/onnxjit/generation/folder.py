"""Finds a language model's files, on disk or on the Hub, and reads its configuration."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxjit.api.models import hub
from onnxjit.api.models.locating import locate
from onnxjit.errors import InvalidArgument, NoSuchFile, WrongType, printable

_GENAI = "genai_config.json"
_MERGED = "decoder_model_merged"
_USUAL_MODELS = ("model.onnx", "onnx/model.onnx", f"onnx/{_MERGED}.onnx", f"{_MERGED}.onnx")


class Folder:
    """A folder as the builder of onnxruntime-genai or Optimum writes it."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        """`model` is the folder, or an ONNX file in it or in its subfolder `onnx`."""
        if not isinstance(model, str | os.PathLike):
            raise WrongType(f"The model must be a path or an hf:// address, not {type(model)}.")
        self._on_hub = isinstance(model, str) and model.startswith(hub.SCHEME)
        if self._on_hub:
            place = str(model).rstrip("/")
            is_file = place.endswith(".onnx") and place.count("/") > 3
            parent, _, name = place.rpartition("/")
        else:
            path = Path(str(locate(model))).absolute()
            if not path.exists():
                raise NoSuchFile(f"There is no file or folder {printable(str(path))!r}.")
            place, parent, name, is_file = str(path), str(path.parent), path.name, path.is_file()
        self._roots = [parent if is_file else place]
        if is_file and Path(parent).name == "onnx":
            self._roots.append(parent[: -len("/onnx")])
        self._genai = self.section(self.read(_GENAI), "model")
        self.decoder = self.section(self._genai, "decoder")
        """What onnxruntime-genai's configuration says of the decoder, if there is one."""
        config = {} if self._genai else self.read("config.json")
        self.has_encoder = bool(self._genai.get("encoder") or config.get("is_encoder_decoder"))
        # A model that also reads images describes its language model in a section.
        self._config = self.section(config, "text_config") | _given(config)
        self._reads_more = "text_config" in config
        self._name = name if is_file else None

    def __str__(self) -> str:
        return printable(self._roots[0])

    def _named_in(self, section: dict[str, Any]) -> list[str]:
        if (name := section.get("filename")) in (None, ""):
            return []
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise InvalidArgument(f"{_GENAI} in {self} names {name!r}, which is no file in it.")
        return [name]

    def _onnx_file(self, names: Sequence[str]) -> Path | None:
        """The first of these that is there. From the Hub it is downloaded with its data."""
        for name in names:
            if path := self.find(name):
                return hub.download(f"{self._roots[0]}/{name}") if self._on_hub else path
        return None

    def model(self) -> Path:
        names = [self._name] if self._name else self._named_in(self.decoder) or [*_USUAL_MODELS]
        if path := self._onnx_file(names):
            return path
        raise NoSuchFile(f"{self} has none of {names}. Give the path of the model's ONNX file.")

    def embedding(self, decoder: str) -> Path | None:
        """The model that looks up the tokens for the decoder of that name, if it is a file apart.

        genai's configuration names it. Exports for transformers.js name it after their decoder.
        """
        if names := self._named_in(self.section(self._genai, "embedding")):
            return self._onnx_file(names)
        if not decoder.startswith(_MERGED) or (self._on_hub and not self._reads_more):
            return None  # which spares a model for text alone a question to the Hub
        name = decoder.replace(_MERGED, "embed_tokens")
        return self._onnx_file([name, f"onnx/{name}"])

    def find(self, name: str) -> Path | None:
        """The file of that name. One that is there but cannot be read is not taken as absent."""
        for root in self._roots:
            path = hub.find(f"{root}/{name}") if self._on_hub else Path(root, name)
            if path and os.path.lexists(path):
                return path
        return None

    def text(self, name: str) -> str | None:
        """A file's text, if there is such a file."""
        path = self.find(name)
        try:
            return path.read_text("utf-8-sig") if path else None
        except (OSError, ValueError) as error:
            raise self.unreadable(name, error) from error

    def unreadable(self, name: str, error: Exception) -> InvalidArgument:
        return InvalidArgument(f"Cannot read {name} in {self}: {printable(str(error))[:200]}")

    def read(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        if (text := self.text(name)) is None:
            return {}
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.unreadable(name, error) from error
        if not isinstance(content, dict):
            raise InvalidArgument(f"{name} in {self} must hold a JSON object.")
        return content

    def section(self, config: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(found := config.get(key) or {}, dict):
            raise InvalidArgument(f"The configuration in {self} has no object under {key!r}.")
        return found

    def number(self, *keys: str) -> int | None:
        """The positive number that the configuration has under the first of these keys."""
        given = self._config | self._genai | self.decoder
        for key in (key for key in keys if given.get(key) is not None):
            if type(number := given[key]) is not int or number < 1:
                raise InvalidArgument(f"The configuration in {self} has {number!r} as its {key}.")
            return number
        return None

    def short_context(self) -> int | None:
        """The length up to which a model with LongRoPE uses its short factors."""
        options = json.dumps(self.section(self.decoder, "session_options"))
        if offset := re.search(r'"multi_rotary_cache_concat_offset": "([1-9]\d{0,8})"', options):
            return int(offset[1])  # only TensorRT knows to look past it for the long ones
        ropes = [self.section(self._config, key) for key in ("rope_scaling", "rope_parameters")]
        is_long = any("long_factor" in rope for rope in ropes)
        return self.number("original_max_position_embeddings") if is_long else None

    def stop_tokens(self) -> frozenset[int]:
        """Those of `generation_config.json`, or else of `config.json`, as transformers has it. The
        builder's configuration adds its own."""
        stops: set[int] = set()
        for given in (self._genai, self._config | _given(self.read("generation_config.json"))):
            ids = given.get("eos_token_id")
            listed = ids if isinstance(ids, list) else [] if ids is None else [ids]
            if any(type(token) is not int for token in listed):
                raise InvalidArgument(
                    f"The configuration in {self} has {ids!r} as its eos_token_id."
                )
            stops.update(listed)
        return frozenset(stops)


def _given(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}
