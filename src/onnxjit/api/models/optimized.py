"""Writes the ONNX file that `SessionOptions.optimized_model_filepath` asks for."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import TensorProto

from onnxjit.api.arguments import checked_path
from onnxjit.api.options import (
    DATA_FILE,
    THRESHOLD,
    GraphOptimizationLevel,
    SessionOptions,
    additions_to,
)
from onnxjit.compiler.frontend.loading.model import all_tensors
from onnxjit.errors import Fail, InvalidArgument, also
from onnxjit.execution.onnx_passes import simplify
from onnxjit.execution.saved import SavedFile
from onnxjit.execution.settings import Settings
from onnxjit.files import replacing
from onnxjit.storage.locations import stays_inside
from onnxjit.storage.source import Source

_FORMAT = "session.save_model_format"

_MOST_INLINE = (1 << 31) - (1 << 26)
"""Protobuf holds less than 2 GB, and the nodes need some of that."""


def write_optimized(
    source: Source, origin: bytes | Path | SavedFile, options: SessionOptions, settings: Settings
) -> None:
    """`origin` is what the session was given. No file of that model is ever overwritten."""
    path = checked_path("optimized_model_filepath", options.optimized_model_filepath)
    entries = additions_to(options).entries
    if str(entries.get(_FORMAT) or path.suffix[1:]).upper() == "ORT":
        settings.fall_back(
            f"optimized_model_filepath asks for {str(path)!r} in the .ort format.",
            "onnxjit only writes ONNX, so no file is written.",
        )
        return
    if _holds(path, origin):  # as when the options that wrote a file go on to open it
        settings.warn(f"optimized_model_filepath is the model itself, so {str(path)!r} is kept.")
        return
    model = ir.from_proto(_with_data(source))
    try:
        simplify(model, options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL)
    except ir.passes.PassError as error:
        raise Fail(f"Cannot write {str(path)!r}: {error}") from error
    location = _data_location(model, path, entries.get(DATA_FILE))
    for target in [path, *([path.parent / location] if location else [])]:
        if source.reads(target) or _holds(target, origin):
            raise InvalidArgument(
                f"The optimized model would overwrite {str(target)!r}, which the model is read "
                "from. Choose another name."
            )
    try:
        _save(ir.to_proto(model), path, location, _threshold(entries.get(THRESHOLD, 1024)))
    except OSError as error:
        raise also(InvalidArgument, Fail)(
            f"Cannot write the optimized model {str(path)!r}: {error.strerror}."
        ) from error


def _holds(path: Path, origin: bytes | Path | SavedFile) -> bool:
    """Whether the model was loaded from that file, or was given as the same bytes."""
    try:
        if isinstance(origin, bytes):
            return path.stat().st_size == len(origin) and path.read_bytes() == origin
        return path.samefile(str(origin.source) if isinstance(origin, SavedFile) else origin)
    except OSError:
        return False


def _with_data(source: Source) -> onnx.ModelProto:
    """The model with its external data read in."""
    model = onnx.ModelProto.FromString(source.content())
    for tensor in all_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            fields = {entry.key: entry.value for entry in tensor.external_data}
            size = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize)
            offset = int(fields.get("offset", 0))
            tensor.raw_data = bytes(source.external(fields.get("location", ""), offset, size))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def _data_location(model: ir.Model, path: Path, given: object) -> str | None:
    """The file for the weights, relative to the model, or None to keep them inside it."""
    if not given:
        values = (value for graph in model.graphs() for value in graph.initializers.values())
        size = sum(x.const_value.nbytes for x in values if x.const_value is not None)
        return f"{path.name}.data" if size > _MOST_INLINE else None
    location = os.fspath(checked_path(DATA_FILE, given))
    if not stays_inside(location) or Path(location) == Path(path.name):
        raise InvalidArgument(
            f"{DATA_FILE} must name another file in the optimized model's folder, relative to "
            f"that, and not {location!r}."
        )
    return location


def _threshold(given: object) -> int:
    try:
        return int(str(given))
    except ValueError:
        raise InvalidArgument(f"{THRESHOLD} must be a whole number, not {given!r}.") from None


def _save(model: onnx.ModelProto, path: Path, location: str | None, threshold: int) -> None:
    """Writes the model and its data. Neither replaces an older file until both are complete."""
    with replacing(path) as file, contextlib.ExitStack() as stack:
        if location:
            data = stack.enter_context(replacing(path.parent / location))
            for tensor in all_tensors(model):
                if content := _raw_data(tensor, threshold):
                    data.write(bytes(-data.tell() % 64))  # so that a mapping of it is aligned
                    onnx.external_data_helper.set_external_data(
                        tensor, location, data.tell(), len(content)
                    )
                    tensor.ClearField("raw_data")
                    data.write(content)
        file.write(model.SerializeToString())


def _raw_data(tensor: TensorProto, least: int) -> bytes | None:
    """The bytes of a tensor of at least `least` bytes. Typed fields are converted to raw data."""
    if tensor.data_type == TensorProto.STRING:
        return None
    if math.prod(tensor.dims) * ir.DataType(tensor.data_type).itemsize < least:
        return None
    if not tensor.HasField("raw_data"):
        array = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    return tensor.raw_data
