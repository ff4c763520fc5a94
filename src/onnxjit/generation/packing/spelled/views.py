"""Follows a tensor back through the nodes that only rearrange, repeat, convert or scale it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.generation.packing.draft import Refused
from onnxjit.generation.packing.spelled.linear import Linear
from onnxjit.generation.packing.spelled.probe import Probe
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import Array


class View(NamedTuple):
    """A tensor with one open axis, along which it has the positions of its source in order."""

    source: Node
    scale: float
    features: Array
    """The tensor's elements for one position, as flat indices into those of the source."""

    def of(self, earlier: View) -> View:
        """The same tensor as a view of an earlier source, of which `earlier` is this one's."""
        features = earlier.features.ravel()[self.features]
        return View(earlier.source, self.scale * earlier.scale, features)

    @property
    def is_whole(self) -> bool:
        count = math.prod(one_position(self.source.shape))
        return self.scale == 1 and np.array_equal(self.features.ravel(), np.arange(count))


def open_axis(shape: Shape) -> int | None:
    """The one axis whose size is not fixed."""
    axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    return axes[0] if len(axes) == 1 else None


def one_position(shape: Shape) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else 1 for size in shape)


def view_of(probe: Probe, node: Node, is_source: Callable[[Node], bool]) -> View | None:
    """The node as a view of the nearest source, if it is one."""
    path, scale = [], 1.0
    while open_axis(node.shape) is not None and not is_source(node):
        if isinstance(node.op, p.VIEWS) and _keeps_positions(node):
            path.append(node)
            (node,) = node.inputs
        elif is_conversion(node):
            (node,) = node.inputs
        elif scaled := _scaled(probe, node):
            node, scale = scaled[0], scale * scaled[1]
        else:
            return None
    if open_axis(node.shape) is None:
        return None
    shape = one_position(node.shape)
    features = np.arange(math.prod(shape)).reshape(shape)
    for step in reversed(path):
        features = step.op.compute(lambda n: n if isinstance(n, int) else 1, features)
    return View(node, scale, features)


def is_conversion(node: Node) -> bool:
    floats = (x.dtype.kind in "fV" for x in (node, *node.inputs))
    return isinstance(node.op, p.Cast | p.Stored) and all(floats)


def _keeps_positions(view: Node) -> bool:
    old, new = view.inputs[0].shape, view.shape
    if (a := open_axis(old)) is None or (b := open_axis(new)) is None or old[a] != new[b]:
        return False
    if isinstance(view.op, p.Slice):
        is_fixed = all(isinstance(start, int) for start in view.op.starts)
        return is_fixed and a == b and (view.op.starts[a], view.op.steps[a]) == (0, 1)
    return not isinstance(view.op, p.Reshape) or dims.product(old[:a]) == dims.product(new[:b])


def _scaled(probe: Probe, node: Node) -> tuple[Node, float] | None:
    """The operand of a product or a quotient with one number, and its factor."""
    if node.op not in (p.Map("mul"), p.Map("div")) or node.dtype.kind != "f":
        return None
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == p.Map("mul"))]:
        if isinstance(other.op, p.Broadcast) and dims.product(other.inputs[0].shape) == 1:
            try:
                pieces = probe.elements.of(other, (Linear(),) * len(other.shape), probe.steps)
            except Refused:
                continue
            if len(pieces) == 1 and not (factor := pieces[0][1]).terms and factor.constant:
                return x, factor.constant if node.op == p.Map("mul") else 1 / factor.constant
    return None
