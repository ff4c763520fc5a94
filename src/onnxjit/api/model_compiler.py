"""`ModelCompiler`: writes an ONNX model whose first session finds its plans in the cache."""

from __future__ import annotations

import copy
import enum
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from onnxjit.api import refusals
from onnxjit.api.arguments import checked_path
from onnxjit.api.models.locating import locate
from onnxjit.api.options import (
    DATA_FILE,
    THRESHOLD,
    GraphOptimizationLevel,
    SessionOptions,
    settings_of,
    without_model_data,
)
from onnxjit.api.session import InferenceSession
from onnxjit.errors import Fail, InvalidArgument


class OrtCompileApiFlags(enum.IntFlag):
    NONE, ERROR_IF_NO_NODES_COMPILED, ERROR_IF_OUTPUT_FILE_EXISTS = 0, 1, 2


class ModelCompiler:
    """The model that it writes has standard operators, as ONNX Runtime's has for the CPU. An ONNX
    file is only data to onnxjit, so the code goes into the cache and not into EPContext nodes."""

    def __init__(
        self,
        sess_options: SessionOptions,
        input_model_path_or_bytes: str | os.PathLike[str] | bytes,
        embed_compiled_data_into_model: bool = False,
        external_initializers_file_path: str | os.PathLike[str] | None = None,
        external_initializers_size_threshold: int = 1024,
        flags: int = OrtCompileApiFlags.NONE,
        graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_DISABLE_ALL,
        get_initializer_location_func: object = None,
    ) -> None:
        if get_initializer_location_func is not None:
            refusals.refusing("get_initializer_location_func", refusals.ONE_DATA_FILE)()
        settings_of(sess_options)  # refuses what is no options
        self._options = copy.deepcopy(sess_options) or SessionOptions()
        self._model, self._flags = locate(input_model_path_or_bytes), int(flags)
        self._level = graph_optimization_level
        self._threshold = external_initializers_size_threshold
        self._data = None
        if external_initializers_file_path:
            self._data = checked_path("The file of initializers", external_initializers_file_path)

    def compile_to_file(self, output_model_path: str | os.PathLike[str] | None = None) -> None:
        """Without a path, `model.onnx` becomes `model_ctx.onnx`."""
        if output_model_path:
            path = checked_path("output_model_path", output_model_path)
        elif isinstance(self._model, Path):
            path = self._model.with_name(f"{self._model.stem}_ctx.onnx")
        else:
            raise InvalidArgument("The model was given as bytes, so the output needs a path.")
        if self._flags & OrtCompileApiFlags.ERROR_IF_OUTPUT_FILE_EXISTS and path.exists():
            raise Fail(f"{str(path)!r} exists already, which ERROR_IF_OUTPUT_FILE_EXISTS forbids.")
        self._write(path)

    def compile_to_bytes(self) -> bytes:
        if self._data:
            raise InvalidArgument("A model with a file of initializers needs compile_to_file.")
        with tempfile.TemporaryDirectory(prefix="onnxjit-") as folder:
            self._write(path := Path(folder, "model.onnx"))
            if len(os.listdir(folder)) > 1:
                raise Fail("This model is too large for one file of ONNX. Use compile_to_file.")
            return path.read_bytes()

    def compile_to_stream(self, write_function: Callable[[bytes], object]) -> None:
        write_function(self.compile_to_bytes())

    def _write(self, path: Path) -> None:
        if self._flags & OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED:
            raise Fail(
                "onnxjit writes no EPContext nodes, which ERROR_IF_NO_NODES_COMPILED asks for. "
                f"{refusals.NO_CONTEXTS}"
            )
        options = copy.deepcopy(self._options)
        options.optimized_model_filepath, options.graph_optimization_level = path, self._level
        if self._data:
            location = os.path.relpath(path.parent / self._data, path.parent)
            options.add_session_config_entry(DATA_FILE, location)
            options.add_session_config_entry(THRESHOLD, str(self._threshold))
        InferenceSession(self._model, options).close()
        InferenceSession(path, without_model_data(self._options)).close()

    def clear_ep_context_data_write_func(self) -> None:
        """None can have been set."""

    set_ep_context_data_write_func = refusals.refusing("EPContext data", refusals.NO_CONTEXTS)
    set_ep_context_binary_information = set_ep_context_data_write_func
