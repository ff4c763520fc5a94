"""What is changed in every decoder, whether or not it is then packed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxjit.generation.adapting.state_windows import drop_state_windows
from onnxjit.generation.folder import Folder
from onnxjit.storage.source import Change, Source


def for_text(folder: Folder, decoder: Path, tokens: str) -> Change:
    """`decoder` is the model's file, and `tokens` the name for its input of token ids."""
    path = folder.embedding(decoder.name)
    embedding = path and Source(path)
    place = Path(os.path.relpath((path or decoder).parent, decoder.parent)).as_posix()

    def edit(model: Any) -> None:
        from onnxjit.generation.adapting.embedding import join

        drop_state_windows(model)
        if embedding:
            join(embedding, place, tokens, model)

    return Change(("for text", embedding and embedding.digest(), place, tokens), edit=edit)
