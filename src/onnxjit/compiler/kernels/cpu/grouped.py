"""The engine `grouped`: a convolution with groups so narrow that a vector holds several.

A GEMM for each group would use a part of each cache line and of each vector. Here vectors lie
across the channels, as in a depthwise convolution. Each input is multiplied by the weights of all
its group's filters, into as many sums. At the end these are rotated within the group, and added.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from onnxjit.compiler.kernels.cpu import stencil
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Arguments, Launch, show, value
from onnxjit.compiler.kernels.operands import pack_constant
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Buffer, Contraction, Stencil
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_LONGEST_STRIP = 8


@frozen()
class GroupedKernel(stencil.StencilKernel):
    group: int
    """The channels of a group."""

    def _windows(self, k: Code, channel: Value, span: Span) -> list[Value]:
        assert self.weights
        dtype, strip, turns = self.x.dtype, range(len(self.columns)), range(self.group)
        totals = [[k.var(k.const(0, dtype, self.lanes)) for _ in turns] for _ in strip]
        taps = value(k, self.looped_taps)
        panel = self.weights.at(k) + channel * taps * self.group
        for tap in k.range(0, taps):
            entries = (self.table.pointer(k) + (tap * len(strip) + i) for i in strip)
            inputs = [(entry.load().pointer(dtype) + channel).load(span) for entry in entries]
            for turn in turns:
                weights = (panel + (tap * self.group + turn) * self.lanes).load(Span(self.lanes))
                for x, sums in zip(inputs, totals, strict=True):
                    sums[turn].set(x.fma(weights, sums[turn].get()))

        def rotated(x: Value, turn: int) -> Value:
            lanes = range(self.lanes)
            return x.shuffle([i - i % self.group + (i - turn) % self.group for i in lanes])

        return [
            sum((rotated(sums[turn].get(), turn) for turn in turns[1:]), sums[0].get())
            for sums in totals
        ]


def _joined(access: Access, problem: Contraction) -> Access | None:
    """An operand of the epilogue with the groups and their filters as one axis, if it can be."""
    groups, *others, across = access.strides
    if groups != across * problem.body.shape[-1]:
        return None
    return dataclasses.replace(access, strides=(*others, across))


def _objection(problem: Contraction, target: Target) -> str:
    dtype, (groups, *_, filters) = problem.a.memory.dtype, problem.body.shape
    faults = {
        "it takes floats only": dtype.kind != "f",
        "it takes constant weights only": isinstance(problem.b, Access),
        "it takes several groups only": groups == 1,
        "it takes as many filters as channels only": filters != problem.depth,
        "its groups must divide a vector": target.lanes(dtype) % dims.static(filters) != 0,
        "its groups must lie side by side": not all(
            _joined(x, problem) for x in problem.body.operands
        ),
    }
    return next((fault for fault, found in faults.items() if found), "")


def _strips(problem: Contraction, target: Target) -> list[int]:
    """The lengths whose sums and inputs fit the registers, with the likely fastest first."""
    group, width = dims.static(problem.depth), dims.hint(problem.body.shape[-2])
    longest = min(max((target.registers - 1) // (group + 1), 1), _LONGEST_STRIP)
    return sorted(range(longest, 0, -1), key=lambda n: math.ceil(width / n) * (n + 1))[:3]


def _options(problem: Contraction, target: Target) -> Options:
    return {"strip": tuple(_strips(problem, target))}


def _pays(problem: Contraction, target: Target) -> bool:
    """With one output at a time, each product would load its weights."""
    return (target.registers - 1) // (dims.static(problem.depth) + 1) > 1


def _rotations(b: Array, lanes: int) -> Array:
    """`[groups, *taps, channels, filters]` as `[vectors, *taps, turns, lanes]`, in which a
    channel has the weight of the filter that lies so many turns further on in its group."""
    channels = np.arange(b.shape[-1])
    turned = b[..., channels, (channels + channels[:, None]) % len(channels)]
    lines = np.moveaxis(turned, 0, -2)
    return pack_constant(lines.reshape(*lines.shape[:-2], -1), 0, lanes)


def _launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    assert problem.windows and not isinstance(problem.b, Access)
    (groups, *outer, width, group), b = problem.body.shape, problem.b
    operands = tuple(filter(None, (_joined(x, problem) for x in problem.body.operands)))
    body = dataclasses.replace(
        problem.body, shape=(*outer, width, groups * group), operands=operands
    )
    x = dataclasses.replace(problem.a, strides=problem.a.strides[1:])
    packed = _rotations(b, target.lanes(b.dtype))
    weights = Access(Buffer(b.dtype, packed.size, packed), 0, ())
    window = Stencil(body, "add", x, weights, problem.windows)
    plain = stencil.plan(args := Arguments(), target, window, {**knobs, "strips_ahead": 0}, False)
    kernel = GroupedKernel(**vars(plain), group=dims.static(group))
    items, taps = dims.product(outer) * dims.ceil_div(width, knobs["strip"]), b.shape[1:-2]
    flops = 2 * dims.product(body.shape) * group * math.prod(taps)
    detail = (*show(body.shape), ", window ", *show(taps), f", groups of {group}")
    return Launch("grouped", kernel, args, items, flops, detail)


ENGINE = Engine("grouped", _launch, _options, _objection, _pays)
