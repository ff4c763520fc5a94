"""Makes up the inputs that a command line leaves out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxjit.cli.feeds.sizes import Shape, shape_of, sizes_of, still_open
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array, DType

# The names that Hugging Face's exporters and onnxruntime-genai give a language model's inputs.
_MASK, _POSITIONS, _CACHE = "attention_mask", "position_ids", "past"
_TOKENS = ("input_ids", "inputs_embeds")


def make_up(
    names: Sequence[str],
    ports: Mapping[str, Port],
    known: Mapping[str, Shape],
    dims: Mapping[str, int],
    implied: Iterable[tuple[str, int]],
) -> dict[str, Array]:
    """The named inputs. `known` has the shapes that files and `--shape` gave."""
    sizes, dtypes = dict(implied) | sizes_of(ports, known, dims), {}
    for name in names:
        if (dtype := ports[name].dtype) is None or dtype.kind == "O":
            raise InvalidArgument(
                f"Cannot make up input {name!r}, which is {ports[name].type}. Give it with --input."
            )
        dtypes[name] = dtype
    shapes = {name: shape_of(ports[name], sizes) for name in names} | {
        name: list(shape) for name, shape in known.items()
    }
    past, derived = _cached_tokens(ports, shapes), set()
    if _MASK in names and _MASK not in known and _mask_spans_cache(ports):
        derived.add(_MASK)
        new = next((shapes[x][1] for x in _TOKENS if len(shapes.get(x, ())) > 1), None)
        is_given = (ports[_MASK].shape or ())[1] in dims
        if past is not None and new is not None and not is_given:
            shapes[_MASK][1] = past + new
    unsettled = [
        name
        for name in names
        if None in shapes[name] or (ports[name].shape is None and name not in known)
    ]
    if unsettled:
        asked = [name for name in unsettled if name not in derived] or unsettled
        raise still_open([ports[name] for name in asked], sizes)
    random, feed = np.random.default_rng(0), {}
    for name, dtype in dtypes.items():
        shape = tuple(size or 0 for size in shapes[name])
        try:
            feed[name] = _values(name, shape, dtype, past or 0, random)
        except (MemoryError, ValueError):
            raise InvalidArgument(f"Input {name!r} of shape {list(shape)} is too large.") from None
    return feed


def _cache_axis(ports: Mapping[str, Port]) -> tuple[str, int] | None:
    """An input of a KV cache, and its axis of tokens, which is the last but one. Recurrent states
    and sliding windows come last, since they do not hold every token."""

    def rank(name: str) -> int:
        size = shapes[name][-2]
        return 2 if isinstance(size, int) else int("slid" in str(size))

    shapes = {x.name: x.shape for x in ports.values() if x.shape and len(x.shape) > 2}
    name = min((x for x in shapes if x.startswith(_CACHE)), key=rank, default=None)
    return (name, len(shapes[name]) - 2) if name else None


def _cached_tokens(
    ports: Mapping[str, Port], shapes: Mapping[str, Sequence[int | None]]
) -> int | None:
    name, axis = _cache_axis(ports) or ("", 0)
    return shapes[name][axis] if axis < len(shapes.get(name, ())) else None


def _mask_spans_cache(ports: Mapping[str, Port]) -> bool:
    """Whether it covers the cached tokens and the new ones. Exporters name that sum in many ways,
    and Optimum's `past_sequence_length + 1` is right only for one new token."""
    shape = ports[_MASK].shape or ()
    return len(shape) == 2 and not isinstance(shape[1], int) and _cache_axis(ports) is not None


def _values(name: str, shape: Shape, dtype: DType, past: int, random: np.random.Generator) -> Array:
    """Floats are normal, and positions count on from the cache. Anything else is 1: a valid
    token, and a mask that hides nothing."""
    if name == _POSITIONS and shape:
        return np.broadcast_to(np.arange(past, past + shape[-1]), shape).astype(dtype, order="C")
    if dtype.kind in "biu" or name == _MASK:
        return np.ones(shape, dtype)
    return np.asarray(random.standard_normal(shape, np.float32), dtype)
