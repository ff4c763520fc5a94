"""Makes up the inputs that a command line leaves out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxjit.cli.feeds.sizes import Shape, shape_of, sizes_of, still_open
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Port
from onnxjit.plan.records import Array, DType

# The names that Hugging Face's exporters and onnxruntime-genai give a language model's inputs.
MASK, _POSITIONS, CACHE = "attention_mask", "position_ids", "past"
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
    cache, axis = cache_axis(ports) or ("", 0)
    past, derived = shapes[cache][axis] if axis < len(shapes.get(cache, ())) else None, set()
    mask = (ports[MASK].shape or ()) if MASK in names and MASK not in known else ()
    # The mask covers the cached tokens and the new ones. Exporters name that sum in many ways, and
    # Optimum's `past_sequence_length + 1` is right only for one new token.
    if cache and len(mask) == 2 and not isinstance(mask[1], int):
        derived.add(MASK)
        new = next((shapes[x][1] for x in _TOKENS if len(shapes.get(x, ())) > 1), None)
        if past is not None and new is not None and mask[1] not in dims:
            shapes[MASK][1] = past + new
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


def cache_axis(ports: Mapping[str, Port]) -> tuple[str, int] | None:
    """An input of a KV cache, and its axis of tokens, which is the last but one. Recurrent states
    and sliding windows come last, since they do not hold every token."""

    def rank(name: str) -> int:
        size = shapes[name][-2]
        return 2 if isinstance(size, int) else int("slid" in str(size))

    shapes = {x.name: x.shape for x in ports.values() if x.shape and len(x.shape) > 2}
    name = min((x for x in shapes if x.startswith(CACHE)), key=rank, default=None)
    return (name, len(shapes[name]) - 2) if name else None


def _values(name: str, shape: Shape, dtype: DType, past: int, random: np.random.Generator) -> Array:
    """Floats are normal, and positions count on from the cache. Anything else is 1: a valid
    token, and a mask that hides nothing."""
    if name == _POSITIONS and shape:
        return np.broadcast_to(np.arange(past, past + shape[-1]), shape).astype(dtype, order="C")
    if dtype.kind in "biu" or name == MASK:
        return np.ones(shape, dtype)
    return np.asarray(random.standard_normal(shape, np.float32), dtype)
