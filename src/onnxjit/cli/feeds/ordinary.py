"""Makes up the feeds that a model is likely to get, for an export to compile their plans."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.cli.feeds.made_up import CACHE, MASK, cache_axis, make_up
from onnxjit.cli.feeds.sizes import Shape
from onnxjit.plan.interface import Interface, Port
from onnxjit.plan.records import Array, State


class _Sizes(NamedTuple):
    batch: int
    length: int
    """The size of the open axes of text and of sound."""
    side: int = 32
    """That of an image's."""
    past: int = 8
    is_sound: bool = False
    """Whether the first input alone has a length. The others are states, by the batch."""
    is_first_step: bool = False
    """Whether all caches have the size `past`, also those that are named for an encoder's."""


_SIZES = [_Sizes(2, 128, 256, 0), _Sizes(1, 16, 224), _Sizes(1, 5, 64, 0)]
_SIZES += (_Sizes(1, length) for length in (4, 3, 2, 1))
_SIZES += (_Sizes(1, 16, past=past, is_first_step=True) for past in (0, 1))
_SOUNDS = [_Sizes(1, length, is_sound=True) for length in (256, 512, 16000)]
_CAPACITY = 256
_MOST_SETTINGS = 8


def ordinary_feeds(
    interface: Interface, states: Sequence[State], switches: Mapping[str, Sequence[int]]
) -> Iterator[tuple[dict[str, Array], tuple[State, ...]]]:
    """Feeds of several sizes, under each setting of the switches. Those that come with states
    leave room in them, so that they can be updated in place."""
    ports = {port.name: port.given for port in interface.inputs}
    if not ports or any(port.shape is None for port in ports.values()):
        return
    optional = [port.name for port in interface.inputs if port.is_optional]
    in_place = tuple(state for state in states if not state.appends)
    first, tried = interface.inputs[0].given, set()
    takes_sound = first.dtype == np.float32 and len(first.shape or ()) < 4
    every = [*_SOUNDS * takes_sound, *_SIZES]
    for shared, sizes in itertools.product(dict.fromkeys([(), in_place]), every):
        shapes = _shapes(ports, sizes, dict(interface.implied), [x.input for x in shared])
        if (key := (shared, *shapes.values())) in tried or _is_huge(shapes):
            continue
        tried.add(key)
        feed = make_up(list(ports), ports, shapes, {}, ())
        for values in itertools.islice(itertools.product(*switches.values()), _MOST_SETTINGS):
            pairs = zip(switches, values, strict=True)
            yield (own := feed | {name: np.full_like(feed[name], x) for name, x in pairs}), shared
            if scalars := [name for name, x in own.items() if not x.ndim]:  # as many clients do
                yield own | {name: own[name].reshape(1) for name in scalars}, shared
        if optional:
            yield {name: x for name, x in feed.items() if name not in optional}, shared


def _is_huge(shapes: Mapping[str, Shape]) -> bool:
    return any(math.prod(shape) > 1 << 26 for shape in shapes.values())


def _shapes(
    ports: Mapping[str, Port], sizes: _Sizes, named: dict[str, int], roomy: Sequence[str]
) -> dict[str, Shape]:
    """Axes of one name get one size, but a mask covers both the cache and the new tokens."""
    shapes: dict[str, Shape] = {}
    has_cache = cache_axis(ports) is not None

    def likely(name: str, axis: int, rank: int) -> int:
        if (axis == 0 and rank > 1) or (sizes.is_sound and (shapes or axis < rank - 1)):
            return sizes.batch
        if name in roomy or (has_cache and name.startswith(CACHE)):
            return _CAPACITY if name in roomy else sizes.past
        return sizes.length if rank < 4 else sizes.side if rank == 4 else min(sizes.side, 32)

    def size_of(name: str, axis: int, declared: Sequence[int | str | None]) -> int:
        if isinstance(size := declared[axis], int):
            return size
        if has_cache and (name, axis) == (MASK, 1):
            return sizes.past + sizes.length
        if sizes.is_first_step and name.startswith(CACHE) and axis == len(declared) - 2 > 0:
            return sizes.past
        guess = likely(name, axis, len(declared))
        return named.setdefault(size, guess) if size else guess

    for name, port in ports.items():
        shapes[name] = tuple(
            size_of(name, n, port.shape or ()) for n in range(len(port.shape or ()))
        )
    return shapes
