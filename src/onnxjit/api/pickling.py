"""What a session pickles as: its source and options, in plain data that later releases read."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.api.options import SessionOptions
from onnxjit.errors import Fail
from onnxjit.execution import custom_ops
from onnxjit.execution.device_configs import USER_STREAM
from onnxjit.storage.archive import Section
from onnxjit.storage.source import Source

if TYPE_CHECKING:
    from onnxjit.execution.variants import Variants

VERSION = 1


def fields_of(options: SessionOptions) -> dict[str, Any]:
    """A copy of the options' fields, since the caller may go on to change them.

    Their initializers and files are left out, because the packed model holds those.
    """
    names = (field.name for field in dataclasses.fields(SessionOptions) if field.compare)
    return {name: copy.copy(getattr(options, name)) for name in names}


def without_streams(providers: Any) -> Any:
    """Providers and their options, without the handles of streams, which only one process knows."""
    if isinstance(providers, Mapping) and USER_STREAM in providers:
        return {key: option for key, option in providers.items() if key != USER_STREAM}
    if type(providers) in (list, tuple):
        return type(providers)(map(without_streams, providers))
    return providers


def pack(variants: Variants, registered: custom_ops.Registry) -> dict[str, Any]:
    """The model, its external data and its custom operators, for a pickle.

    The content is included, since a path means nothing on another machine. It is held in arrays,
    which Ray sends outside the pickle and shares between the workers of a node.
    """
    source = variants.source
    model = source.content()
    # An operator that the model does not name is left behind, since it may not pickle.
    named = {key: x for key, x in registered.items() if not key[0] or key[1].encode() in model}
    return {
        "version": VERSION,
        "name": str(source),
        "model": np.frombuffer(model, np.uint8),
        "data": {
            location: np.frombuffer(b"".join(pieces), np.uint8)
            for location, pieces in source.data_files(variants.summary.locations)
        },
        "operators": {
            key: (x.function, x.library, x.symbol, x.outputs) for key, x in named.items()
        },
    }


def unpack(packed: Mapping[str, Any]) -> tuple[Source, custom_ops.Registry]:
    if packed["version"] > VERSION:
        raise Fail("This session was pickled by a later release of onnxjit. Upgrade it here.")
    data = {location: Section.of(memoryview(x)) for location, x in packed["data"].items()}
    operators = {key: custom_ops.registration(*given) for key, given in packed["operators"].items()}
    model = Section.of(memoryview(packed["model"]))
    return Source.embedded(packed["name"], model, data), operators


def options_from(fields: Mapping[str, Any]) -> SessionOptions:
    vars(options := SessionOptions()).update(copy.deepcopy(fields))
    return options
