"""Makes one vector of a text's token vectors, as the files of sentence-transformers say."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from pathlib import PurePosixPath

import numpy as np

from onnxjit.errors import InvalidArgument, printable
from onnxjit.generation.folder import Folder
from onnxjit.plan.records import Array

MODULES = "modules.json"

_MODES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "cls": ("cls_token", lambda x: x[0]),
    "max": ("max_tokens", lambda x: x.max(0)),
    "mean": ("mean_tokens", lambda x: x.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x: x.sum(0) / len(x) ** 0.5),
    "weightedmean": ("weightedmean_tokens", lambda x: np.average(x, 0, np.arange(1, len(x) + 1))),
    "lasttoken": ("lasttoken", lambda x: x[-1]),
}
"""Each mode with its flag in the older files, in the order in which those join the results."""


class Pooling:
    def __init__(self, folder: Folder, is_pooled: bool, is_decoder: bool) -> None:
        """A model that `is_pooled` has all of its modules in the ONNX file."""
        modules = _modules(folder)
        self._normalizes = "Normalize" in modules or not modules
        self._modes: list[str] = []
        self.includes_prompt = True
        if is_pooled:
            return
        for kind in modules.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise InvalidArgument(
                f"{MODULES} in {folder} has a {printable(kind)} module, which the ONNX file lacks. "
                "Export the model with: optimum-cli export onnx --library sentence_transformers"
            )
        name = str(PurePosixPath(modules.get("Pooling", "1_Pooling"), "config.json"))
        config = folder.read(name)
        flagged = [mode for mode, (flag, _) in _MODES.items() if config.get(f"pooling_mode_{flag}")]
        modes = config.get("pooling_mode") or flagged or ("lasttoken" if is_decoder else "mean")
        self._modes = list(map(str, modes if isinstance(modes, list) else [modes]))
        self.includes_prompt = config.get("include_prompt") is not False
        for mode in set(self._modes) - _MODES.keys():
            raise InvalidArgument(f"{name} in {folder} has the unknown pooling mode {mode!r}.")
        if not config:
            warnings.warn(
                f"{folder} has no {printable(name)}, so its pooling mode is taken as {modes!r}.",
                stacklevel=1,
            )

    def vector(self, result: Array, tokens: int, dimensions: int | None) -> Array:
        """The embedding from one text's row of the output, which may be padded past its tokens."""
        vector = result.astype(np.float32, copy=False)
        if self._modes:
            vector = np.concatenate([_MODES[mode][1](vector[:tokens]) for mode in self._modes])
        vector = vector[:dimensions].astype(np.float32)
        if self._normalizes:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return vector


def _modules(folder: Folder) -> dict[str, str]:
    """The subfolder of each kind of module."""
    try:
        listed = json.loads(folder.text(MODULES) or "[]")
        modules = {x["type"].rpartition(".")[2]: PurePosixPath(x["path"]) for x in listed}
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        raise folder.unreadable(MODULES, error) from error
    for path in modules.values():
        if path.is_absolute() or ".." in path.parts:
            raise InvalidArgument(f"{MODULES} in {folder} names {str(path)!r}, which is not in it.")
    return {kind: str(path) for kind, path in modules.items()}
