"""Opens a folder as the language model or the embedding model that it holds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import SessionState
from onnxjit.errors import NoSuchFile
from onnxjit.execution.device_configs import Provider
from onnxjit.generation.folder import Folder
from onnxjit.generation.language_model import LanguageModel
from onnxjit.serving.openai.embedder import Embedder, embedding_output
from onnxjit.serving.openai.pooling import MODULES
from onnxjit.serving.rules import LanguageRules


def load(
    place: str | os.PathLike[str],
    options: SessionOptions | None,
    providers: Sequence[Provider] | None,
    rules: LanguageRules,
) -> LanguageModel | Embedder:
    folder = Folder(place)
    if not folder.find("tokenizer.json"):
        raise NoSuchFile(
            f"{folder} has no tokenizer.json, which OpenAI's protocol needs. Name the model's ONNX "
            "file to serve it with tensors."
        )
    if _generates(folder):
        return LanguageModel(place, options, providers, **rules.arguments())
    return Embedder(folder, InferenceSession(folder.model(), options, providers))


def _generates(folder: Folder) -> bool:
    """The outputs decide, since an embedding model may have the configuration of a decoder."""
    if folder.find(MODULES):
        return False
    if folder.decoder or folder.has_encoder:
        return True
    session = SessionState(None, None, None)
    session.settings = dataclasses.replace(session.settings, waits_for_a_run=True)
    session.open(folder.model(), session.start_providers())
    has_past = any(port.name.startswith("past") for port in session.interface.inputs)
    has_logits = any(
        x.name == "logits" and len(x.shape or ()) != 2 for x in session.interface.outputs
    )
    return has_logits and (has_past or not embedding_output(session.interface))
