"""Applies a 1×1 convolution to a coarse image before that is enlarged, as in a feature pyramid.

A Resize treats all channels alike, and the convolution all pixels, so their order is free. Over a
Concat, the convolution is a sum with a term for each part.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.ahead.gathers import gathered
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims

_MANY_CHANNELS = 32
_MOST_STEPS = 64
"""A cubic Resize has about half as many."""

_CHANNELS_LAST = p.Transpose((0, 2, 3, 1))


def is_pointwise(conv: Node) -> bool:
    """Whether the node multiplies each pixel by one constant float32 matrix."""
    if not isinstance(conv.op, p.Conv):
        return False
    (x, w), sliding = conv.inputs, conv.op.sliding
    is_unpadded = sliding.positions == x.shape[1:-1] and set(sliding.before) == {0}
    is_plain = type(w.op) is p.Constant and w.dtype == F32 and w.shape[0] == 1
    return {*sliding.taps, *sliding.strides} == {1} and is_unpadded and is_plain


def _parts(conv: Node) -> Sequence[Node]:
    """The images whose channels a convolution reads, each with its channels first."""
    (x,) = conv.inputs[0].inputs
    return x.inputs if x.op == p.Concat(1) else [x]


def _is_plane(node: Node) -> bool:
    """Whether an index or a weight is the same for all images and channels."""
    return isinstance(node.op, p.Broadcast) and node.inputs[0].shape[:2] == (1, 1)


def _resampled(node: Node) -> Sequence[Node]:
    """The images that a step of a Resize reads. Any other node has none."""
    match node.op, node.inputs:
        case p.Gather(follows=(0, 1, 2 | None, 3 | None)), (x, *indices):
            is_step = all(map(_is_plane, indices))
        case p.Map("mul"), (x, weight):
            is_step = _is_plane(weight) and isinstance(x.op, p.Gather | p.Map)
        case p.Broadcast(), (x,):
            is_step = True
        case p.Map("add"), terms:
            is_blend = all(x.op in (node.op, p.Map("mul")) for x in terms)
            return terms if is_blend else ()
        case _:
            return ()
    return [x] if is_step and x.shape[:2] == node.shape[:2] else ()


def _steps(image: Node) -> list[Node]:
    """A much smaller image, and then the steps that make this one of it."""
    area, steps = dims.hint(dims.product(image.shape[2:])), list[Node]()

    def operands(node: Node) -> Sequence[Node]:
        steps.append(node)
        return _resampled(node) if len(steps) < _MOST_STEPS else ()

    order = postorder([image], operands)
    for count, step in enumerate(order, 1):
        # It ends where nothing but steps on one image's pixels are left.
        later = order[count:]
        if all(_resampled(x) and {*_resampled(x)} <= {step, *later} for x in later):
            is_smaller = area >= 3 * dims.hint(dims.product(step.shape[2:]))
            return [step, *later] if is_smaller else []
    return []


def enlarged_parts(conv: Node) -> dict[Node, list[Node]]:
    """The images under a 1×1 convolution that are made of much smaller ones, with their steps."""
    if not is_pointwise(conv) or conv.inputs[0].op != _CHANNELS_LAST:
        return {}
    if not all(isinstance(x.shape[1], int) for x in _parts(conv)):
        return {}
    wide = (x for x in _parts(conv) if dims.static(x.shape[1]) >= _MANY_CHANNELS)
    return {x: steps for x in wide if (steps := _steps(x))}


def before_enlarging(emit: Emit, op: p.Conv, node: Node) -> Node | None:
    if not (enlarged := enlarged_parts(node)):
        return None
    parts, weights = _parts(node), node.inputs[1].op
    assert isinstance(weights, p.Constant)
    ends = itertools.accumulate((dims.static(x.shape[1]) for x in parts), initial=0)
    shares = list(zip(parts, itertools.starmap(range, itertools.pairwise(ends)), strict=True))

    def multiplied(x: Node, channels: Sequence[int]) -> Node:
        pointwise = p.Conv(dataclasses.replace(op.sliding, positions=x.shape[2:]))
        share = emit.constant(weights.value.take(channels, -2))
        return emit(pointwise, emit(_CHANNELS_LAST, x), share)

    terms = [
        _enlarged(emit, multiplied(enlarged[x][0], channels), enlarged[x])
        for x, channels in shares
        if x in enlarged
    ]
    fine = functools.reduce(functools.partial(emit.map, "add"), terms)
    if not (others := [x for x in parts if x not in enlarged]):
        return fine
    rest = emit(p.Concat(1), *others) if others[1:] else others[0]
    own = multiplied(rest, [n for x, channels in shares if x not in enlarged for n in channels])
    # A gather would keep the other product's epilogue out of registers.
    return emit.map("add", own, emit(p.Stored(), fine))


def _enlarged(emit: Emit, coarse: Node, steps: Sequence[Node]) -> Node:
    """Takes a convolution's result, which has its channels last, through those steps."""
    new = {steps[0]: coarse}
    for step in steps[1:]:
        op, shape = step.op, (step.shape[0], *step.shape[2:], *coarse.shape[3:])
        operands = [
            new.get(x) or emit.spread(emit.reshape(y := x.inputs[0], (*y.shape[1:], 1, 1)), shape)
            for x in step.inputs
        ]
        if isinstance(op, p.Gather):
            pixels = (axis and axis - 1 for axis in op.follows[2:])
            new[step] = gathered(emit, step, p.Gather((0, *pixels, 3, 4), op.complaint), *operands)
        else:
            new[step] = emit(p.Broadcast(shape) if isinstance(op, p.Broadcast) else op, *operands)
    return new[steps[-1]]
