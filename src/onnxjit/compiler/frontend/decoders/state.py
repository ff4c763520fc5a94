"""Lowers the caches that a run updates in place. Each lies as `[batch, head, position, size]`.

An update is a scatter into the input. Fusion gives its result the input's own memory.

A run names the states that it shares, and is served only by a plan for just those. The filled
length is a symbol, which comes from the width of a mask or is read back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxjit.compiler.frontend.builder import Builder, Tensor, Value, numbers, same_type
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.errors import InvalidArgument
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import State

POSITIONS = 2


def stored(x: Tensor) -> Tensor | None:
    """The input as it lies in memory, if `x` is a cache that the run updates in place."""
    node = _unwidened(x.node)
    return Tensor(x.g, x.g.states[node]) if node in x.g.states and not x.g.assume.in_body else None


def _unwidened(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, p.Cast) else node


def rounded_for(cache: Tensor, new: Tensor) -> Tensor:
    """New elements as the cache stores them, if it is updated in place.

    Elements that are still held in float32 would widen the whole cache around them.
    """
    if not (whole := stored(cache)):
        return new
    same_type(cache, new)
    return (new.widen() if new.is_unrounded else new).cast(whole.dtype, rounds=True)


def specialize(g: Builder, *sizes: Dim) -> None:
    """Gives a single token, and a single row, plans of their own, since most runs have one."""
    for size in sizes:
        g.assume.equal(size, 1, likely=False)


def overwrite(cache: Tensor, new: Tensor, start: Tensor | Dim) -> Tensor:
    """The cache with the new keys or values from that position on. It keeps its stored type."""
    g, added = new.g, new.shape[POSITIONS]
    if whole := stored(cache):
        specialize(g, new.shape[0], added)
        cache, new = whole, rounded_for(cache, new)
    shape = (*new.shape[:POSITIONS], cache.shape[POSITIONS], new.shape[3])
    cache, follows = cache.conform(shape), (0, 1, None, 3)
    if isinstance(start, Tensor) or not all(
        map(g.assume.non_negative, (start, shape[POSITIONS] - start - added))
    ):
        return cache.scatter(follows, new, g.positions(added, POSITIONS, 4) + start)
    same_type(cache, new)
    places = g.emit(p.Ramp(new.shape, start, (0, 0, 1, 0)))
    return g.emit(Scatter(follows, consecutive=True), cache, new, places)


def append(past: Tensor, new: Tensor) -> Tensor:
    """The past followed by the new keys or values. Where it has spare room, they go there."""
    g, had, added = new.g, past.shape[POSITIONS], new.shape[POSITIONS]
    if not stored(past) or g.states[node := _unwidened(past.node)] is node:
        return g.concat([past, new], POSITIONS)
    present = overwrite(past, new, had)
    return present.slice(POSITIONS, 0, had + added).cast(past.dtype)


def open_states(
    g: Builder, shared: Iterable[State], inputs: Mapping[str, Value | None]
) -> dict[str, Tensor]:
    """Notes the shared inputs. Returns the filled part of each that is appended to."""
    filled = {}
    for state in shared:
        (cache,) = numbers(*filter(None, [inputs[state.input]]))
        if state.appends:
            mask, tokens = numbers(*filter(None, map(inputs.get, state.filled)))
            had, spare = mask.shape[1] - tokens.shape[1], cache.shape[POSITIONS] - mask.shape[1]
            if not (g.assume.non_negative(had) and g.assume.non_negative(spare)):
                raise InvalidArgument(f"The mask's length does not fit the cache {state.input!r}.")
            filled[state.input] = cache.slice(POSITIONS, 0, had)
        g.states[filled.get(state.input, cache).node] = g.states[cache.node] = cache.node
    return filled


def close_states(
    shared: Iterable[State], inputs: Mapping[str, Node], outputs: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The outputs, with whole caches for their filled parts."""
    closed = dict(outputs)
    for state in (x for x in shared if x.appends):
        node = (present := outputs[state.output]).node
        while isinstance(node.op, p.Cast | p.Slice):
            (node,) = node.inputs
        # The branch of a merged decoder that starts a text does not append, but gives all anew.
        is_appended = isinstance(node.op, Scatter) and node.shape != present.shape
        cache = Tensor(g := present.g, inputs[state.input])
        closed[state.output] = Tensor(g, node) if is_appended else overwrite(cache, present, 0)
    return closed
