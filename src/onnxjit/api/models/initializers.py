"""Gives a model the initializers and the files of external data that its options hold.

A replaced initializer becomes external data that lies in memory. So the cache's key, pickles and
saved files cover it as they cover any other external data.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from onnxjit.api.options import Additions
from onnxjit.api.values import is_sub_byte
from onnxjit.errors import InvalidArgument, InvalidGraph, also
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType
from onnxjit.storage.archive import Section
from onnxjit.storage.source import Change, Source

if TYPE_CHECKING:
    from onnx import GraphProto, TensorProto

_Mismatch = also(InvalidArgument, InvalidGraph)


@frozen()
class _Replacement:
    dtype: DType
    shape: tuple[int, ...]
    required: bool
    """Whether the model must have an initializer of this name."""
    location: str
    """The name of its data, made from a hash so that it cannot clash with a file of the model."""


class Overrides:
    """A copy of the tensors and files in a session's options, which the caller may then change."""

    def __init__(self, added: Additions) -> None:
        self.files = {name: x.tobytes() for name, x in added.files.items()}
        self.replacements: dict[str, _Replacement] = {}
        for name, array in {**added.external_initializers, **added.initializers}.items():
            array = array.astype(array.dtype.newbyteorder("="), copy=False)
            content = _raw_data(array)
            location = f"initializer-{hashlib.sha256(content).hexdigest()}"
            self.files[location] = content
            required = name in added.external_initializers
            self.replacements[name] = _Replacement(array.dtype, array.shape, required, location)

    def apply(self, source: Source) -> Source:
        new = self.replacements
        about = sorted((n, x.dtype.name, x.shape, x.required, x.location) for n, x in new.items())
        source = source.with_data({n: Section.of(memoryview(x)) for n, x in self.files.items()})
        return source.changed(Change(about, lambda x: _rewritten(x, new))) if new else source


def _raw_data(array: Array) -> bytes:
    if not is_sub_byte(array.dtype):
        return array.tobytes()
    from onnx import numpy_helper

    return numpy_helper.from_array(array).raw_data


def _rewritten(content: bytes, replacements: Mapping[str, _Replacement]) -> bytes:
    """The model, with its replaced initializers pointing to their new contents."""
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        return content  # for the loader to say what it is
    missing = {name for name, replacement in replacements.items() if replacement.required}
    for name, tensor in list(_constants(model.graph)):
        if replacement := replacements.get(name):
            _replace(name, tensor, replacement)
            missing.discard(name)
    if missing:
        raise _Mismatch(f"The model has no initializers {sorted(missing)} to replace.")
    return model.SerializeToString()


def _constants(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """The initializers and the tensors of Constant nodes, at any depth, with their names."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and node.output and attribute.HasField("t"):
                yield node.output[0], attribute.t
            elif attribute.HasField("g"):
                yield from _constants(attribute.g)


def _replace(name: str, tensor: TensorProto, new: _Replacement) -> None:
    from onnx import TensorProto, helper

    from onnxjit.compiler.frontend.loading.model import element_type

    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    if (dtype, shape) != (new.dtype, new.shape):
        raise _Mismatch(
            f"Initializer {name!r} is {dtype}{list(shape)} in the model, but its replacement is "
            f"{new.dtype}{list(new.shape)}."
        )
    code = helper.np_dtype_to_tensor_dtype(dtype)
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=code, dims=shape))
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=new.location)
