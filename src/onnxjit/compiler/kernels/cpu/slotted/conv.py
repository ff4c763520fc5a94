"""The engine `causal_conv`. An item is a block of the channels of one part."""

from __future__ import annotations

from collections.abc import Iterator

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.graph.slotted import CausalConv
from onnxjit.compiler.kernels.cpu.serial.masks import load_strided
from onnxjit.compiler.kernels.cpu.slotted.slots import BYTE_EFFORT, Slots, either
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import Arguments, Launch, Strided, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_BLOCK = 512


@frozen()
class CausalConvKernel:
    slots: Slots
    x: Strided
    weights: Strided
    result: Strided
    channels: int
    taps: int
    dilation: int
    lanes: int

    def write(self, k: Code) -> None:
        blocks, reach = -(-self.channels // _BLOCK), (self.taps - 1) * self.dilation
        for item in k.range(*k.items()):
            (first, end, source), left = self.slots.part(k, item // blocks), item % blocks * _BLOCK
            for token in k.range(first, end):
                backs = range(reach, -1, -self.dilation)
                rows = [self._row(k, token - back, first, source) for back in backs]
                for at, span in self._vectors(k, left):
                    total = k.const(0, F32, self.lanes)
                    for tap, row in enumerate(rows):
                        weights = self.weights.at(k, [k.const(tap), at])
                        factors = load_strided(k, weights, value(k, self.weights.strides[1]), span)
                        total = (row + at).load(span).fma(factors, total)
                    (self.result.at(k, [token]) + at).store(total, span)
                slot = self.slots.saved(k, token)
                for line in k.range(0, slot.ne(0).select(reach, 0)):
                    row = self._row(k, token + line + (1 - reach), first, source)
                    for at, span in self._vectors(k, left):
                        (self.slots.pool.at(k, [slot, line]) + at).store(
                            (row + at).load(span), span
                        )

    def _row(self, k: Code, token: Value, first: Value, source: Value) -> Value:
        """A token's channels. Those before a part's `first` lie in its slot."""
        line = token - first + (self.taps - 1) * self.dilation
        return either(token < first, self.slots.pool.at(k, [source, line]), self.x.at(k, [token]))

    def _vectors(self, k: Code, left: Value) -> Iterator[tuple[Value, Span]]:
        for at in k.range(left, (left + _BLOCK).min(self.channels), self.lanes):
            active = (self.channels - at).min(self.lanes) if self.channels % self.lanes else None
            yield at, Span(self.lanes, active)


def _launch(problem: SerialWork, target: Target, knobs: Knobs) -> Launch:
    op, (x, _, parts, _, weights), args = problem.op, problem.inputs, Arguments()
    assert isinstance(op, CausalConv)
    tokens, (taps, channels) = x.shape[0], map(dims.static, weights.shape)
    kernel = CausalConvKernel(
        Slots.of(args, problem),
        args.strided(x.access),
        args.strided(weights.access),
        args.strided(problem.output.access),
        channels,
        taps,
        op.dilation,
        target.lanes(F32),
    )
    items, flops = parts.shape[0] * -(-channels // _BLOCK), 2 * tokens * taps * channels
    effort = (tokens + parts.shape[0] * taps) * channels * F32.itemsize * BYTE_EFFORT
    detail = tokens, " tokens of ", parts.shape[0], " sequences, ", f"{channels} channels"
    return Launch(ENGINE.name, kernel, args, items, flops, detail, effort=effort)


ENGINE = Engine("causal_conv", _launch)
