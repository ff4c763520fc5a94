"""Multiplies a tile on tensor cores, and lays out constant weights for them.

A step takes four chunks of each row and column. The thread that is `t`th of four gets word `t` of
each chunk, which serves two instructions. A sum does not care which term is where, so any other
source of words will do if rows and columns agree on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, I32, U16, U32, U64
from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK, STEP, Later
from onnxjit.compiler.kernels.gpu.gemm.products import Product, Row, Staged
from onnxjit.compiler.kernels.gpu.gemm.tiling import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    Form,
    WarpTiling,
)
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import LARGEST_BFLOAT16, cast
from onnxjit.compiler.language.intrinsics import WARP, call
from onnxjit.compiler.language.ir import Value
from onnxjit.plan.records import Array

_Left: TypeAlias = Sequence[Value]
"""The two operands of a step for 16 rows. Each has the words of a row and of the row 8 further
down, and then their next words."""

_Rows: TypeAlias = Callable[[int, int], _Left]
"""Loads the operands of a strip for a step."""

_HALF = FRAGMENT_ROWS // 2
_CHUNKS = STEP // CHUNK

_LOW_SCALE = 128.0
"""The low parts of pairs are scaled up, so that those of tiny numbers keep their bits."""


class WarpProduct(Product):
    """Sums that tensor cores add to. A warp's fragments of rows lie between those of the others.

    With `prepared`, the right operand is as `prepare` has made it.
    """

    sharing = 4

    def __init__(
        self, k: Code, tiling: WarpTiling, form: Form, architecture: int, prepared: bool = False
    ) -> None:
        self._k, self._tiling, self._form, self._prepared = k, tiling, form, prepared
        self._is_turing = architecture < 80
        self.has_warpgroups = tiling.has_warpgroups(architecture)
        self._element = (Form.BFLOAT16 if form is Form.PAIRS else form).value
        self._to_tf32 = "round_tf32" + "_to_even" * (architecture >= 90)  # one instruction, not two
        warp, self._lane = k.member() // WARP, k.member() % WARP
        self._top = warp // tiling.across * FRAGMENT_ROWS
        self._left = warp % tiling.across * (tiling.columns * FRAGMENT_COLUMNS)
        zero = k.const(0, I32 if form is Form.INT8 else F32, 4)

        def zeros() -> list[tuple[Var, ...]]:
            return [tuple(k.var(zero) for _ in range(tiling.columns)) for _ in range(tiling.rows)]

        self._sums = zeros()
        # The small products of pairs have sums of their own. Tensor cores cut a sum short each
        # time that they add to it, and the low part of an infinity is NaN.
        self._small = zeros() if form is Form.PAIRS else []

    def add(self, left: Staged, right: Staged, is_across: bool, meanwhile: Later) -> None:
        line, strip = self._top + self._lane % FRAGMENT_ROWS, self._tiling.down * FRAGMENT_ROWS

        def rows(i: int, step: int) -> _Left:
            chunks = (self._lane // FRAGMENT_ROWS + (_CHUNKS * step + n) for n in (0, 2))
            return [call(self._k, "load_matrices", left.at(line, x, i * strip)) for x in chunks]

        self._add(left.tile.chunks // _CHUNKS, rows, right, is_across, meanwhile)

    def add_weights(
        self, weights: Sequence[Sequence[Value]], right: Staged, is_across: bool
    ) -> None:
        """Adds a slice whose left operand is in registers. `weights` has a thread's vectors for
        each of its rows, where the sums of a product with one warp across have them."""
        k, count = self._k, 2 if self._is_wide else 4

        def rows(i: int, step: int) -> _Left:
            upper, lower = (
                x[count * step : count * (step + 1)] for x in weights[2 * i : 2 * i + 2]
            )
            if self._is_wide:
                return [
                    x.shuffle((0, 2, 1, 3), y).bits(U32) for x, y in zip(upper, lower, strict=True)
                ]
            words = [
                self._packed(x.lane(0), x.lane(1))
                for pair in zip(upper, lower, strict=True)
                for x in pair
            ]
            return [k.join(words[:4]), k.join(words[4:])]

        assert is_across or not self._is_wide
        self._add(len(weights[0]) // count, rows, right, is_across, lambda: None)

    @property
    def _is_wide(self) -> bool:
        """Whether a word of an operand is one float32."""
        return self._form in (Form.TF32, Form.PAIRS)

    def _add(
        self, steps: int, rows: _Rows, right: Staged, is_across: bool, meanwhile: Later
    ) -> None:
        is_as_stored = self._prepared or not self._is_wide
        has_layout = right.tile.swizzled and right.tile.chunks in (4, 8)  # those that wgmma reads
        if self.has_warpgroups and is_as_stored and has_layout:
            self._add_by_warpgroups(steps, rows, right, is_across, meanwhile)
            return
        meanwhile()
        for step in range(steps):
            columns = [self._column(right, j, step, is_across) for j in range(self._tiling.columns)]
            if not is_as_stored:
                columns = [self._narrowed_column(words) for words in columns]
            for i in range(self._tiling.rows):
                a = self._narrowed_rows(rows(i, step))
                for sums, row_part, column_part in self._terms(i):
                    for total, b in zip(sums, columns, strict=True):
                        words = b.shuffle((2 * column_part, 2 * column_part + 1))
                        total.set(self._multiplied(a[row_part], words, total.get()))

    def _terms(self, strip: int) -> list[tuple[tuple[Var, ...], int, int]]:
        """The sums of each instruction of a step, and the halves of the operands that it takes."""
        sums = self._sums[strip]
        if self._form is Form.PAIRS:  # a high part comes first, and then a low one
            return [(sums, 0, 0), (self._small[strip], 1, 0), (self._small[strip], 0, 1)]
        return [(sums, 0, 0), (sums, 1, 1)]

    def _add_by_warpgroups(
        self, steps: int, rows: _Rows, right: Staged, is_across: bool, meanwhile: Later
    ) -> None:
        """One instruction takes all columns, straight from local memory. A step's products run
        while the next step's rows are loaded."""
        k, line = self._k, CHUNK * right.tile.chunks
        name = f"wgmma_{self._element}{'_across' * is_across}_{self._tiling.width}"
        # A descriptor has the address, twice the distance of eight lines, and the swizzle.
        layout = line // 2 << 16 | line // 2 << 32 | 128 // line << 62
        first = call(k, "matrix_address", right.at(k.const(0), 0)).to(U64) + layout
        half_step = FRAGMENT_ROWS * right.tile.chunks if is_across else _CHUNKS // 2

        def in_order(x: Value) -> Value:
            return call(k, "in_order", x.bits(U32)).bits(x.dtype)

        running = {
            sums: in_order(k.join([x.get().lane(n) for x in sums for n in range(4)]))
            for sums in (*self._sums, *self._small)
        }
        for step in range(steps):
            every = [self._narrowed_rows(rows(i, step)) for i in range(self._tiling.rows)]
            every = [list(map(in_order, a)) for a in every]
            call(k, "begin_products")
            for i, a in enumerate(every):
                for sums, row_part, column_part in self._terms(i):
                    b = first + (2 * step + column_part) * half_step
                    running[sums] = call(k, name, a[row_part], b, running[sums])
        call(k, "commit_products")
        meanwhile()
        call(k, "wait_for_products")
        for sums, total in zip(running, map(in_order, running.values()), strict=True):
            for j, fragment in enumerate(sums):
                fragment.set(total.shuffle(range(4 * j, 4 * j + 4)))

    def _column(self, right: Staged, j: int, step: int, is_across: bool) -> Value:
        """The four words of a step, for one fragment of columns."""
        k, lane, first = self._k, self._lane, j * FRAGMENT_COLUMNS
        if not is_across:
            line = self._left + lane % FRAGMENT_COLUMNS
            chunk = lane // FRAGMENT_COLUMNS + _CHUNKS * step
            return call(k, "load_matrices", right.at(line, chunk, first))
        if not self._is_wide:
            chunk = self._left // FRAGMENT_COLUMNS + j
            return call(k, "load_transposed_matrices", right.at(lane, chunk, WARP * step))
        # These terms are those that `add_weights` has.
        column, line = self._left + lane // 4 + first, lane % 4 * 2
        return k.join([(right.at(line, 0, 16 * step + n) + column).load() for n in (0, 1, 8, 9)])

    def _narrowed_rows(self, words: _Left) -> _Left:
        if not self._is_wide:
            return words
        if self._form is Form.TF32:
            return [call(self._k, self._to_tf32, x.bits(F32)) for x in words]
        pairs = [self._split(x.lane(row), x.lane(row + 2)) for x in words for row in (0, 1)]
        return [self._k.join(part) for part in zip(*pairs, strict=True)]

    def _narrowed_column(self, words: Value) -> Value:
        if self._form is Form.TF32:
            return call(self._k, self._to_tf32, words.bits(F32))
        high, low = zip(
            *(self._split(words.lane(n), words.lane(n + 1)) for n in (0, 2)), strict=True
        )
        return self._k.join([*high, *low])

    def _split(self, first: Value, second: Value) -> tuple[Value, Value]:
        """The word with the high parts of two float32 words, and that with their low parts."""
        x, y = first.bits(F32), second.bits(F32)
        # A finite number must not round up to infinity.
        high = self._packed(
            *((z.apply("abs") > LARGEST_BFLOAT16).select(z * (1 - 2**-8), z) for z in (x, y))
        )
        lows = x - (high << 16).bits(F32), y - (high & 0xFFFF0000).bits(F32)
        return high, self._packed(*(z * _LOW_SCALE for z in lows))

    def _packed(self, first: Value, second: Value) -> Value:
        if self._is_turing:
            low, high = (cast(x, F32, F16).to(U32) for x in (first, second))
            return low | (high << 16)
        name = "pack_float16" if self._form is Form.FLOAT16 else "pack_bfloat16"
        return call(self._k, name, second, first)

    def _multiplied(self, a: Value, b: Value, total: Value) -> Value:
        k, name = self._k, f"mma_{self._element}"
        if not self._is_turing:
            return call(k, name, a, b, total)
        if self._form is Form.FLOAT16:  # Turing takes half of the depth at a time
            for n in (0, 1):
                total = call(k, f"turing_{name}", a.shuffle((2 * n, 2 * n + 1)), b.lane(n), total)
            return total
        halves = [total.shuffle((0, 1)), total.shuffle((2, 3))]  # and of bytes, half of the rows
        for n in range(4):
            halves[n % 2] = call(k, f"turing_{name}", a.lane(n), b.lane(n // 2), halves[n % 2])
        return halves[0].shuffle(range(4), halves[1])

    def strips(self) -> list[list[Row]]:
        return [self._strip(strip) for strip in range(self._tiling.rows)]

    def _strip(self, strip: int) -> list[Row]:
        """A thread has two neighbouring sums of a row, and two of the row 8 further down."""
        tiling, totals = self._tiling, [total.get() for total in self._sums[strip]]
        for j, small in enumerate(self._small[strip] if self._small else ()):
            is_finite = totals[j].apply("abs") < math.inf
            totals[j] = is_finite.select(small.get().fma(1 / _LOW_SCALE, totals[j]), totals[j])
        number = self._top + self._lane // 4 + strip * tiling.down * FRAGMENT_ROWS
        first = self._left + self._lane % 4 * 2
        columns = [first + j * FRAGMENT_COLUMNS for j in range(tiling.columns)]
        return [
            Row(number + down, columns, [total.shuffle(lanes) for total in totals])
            for down, lanes in ((0, (0, 1)), (_HALF, (2, 3)))
        ]

    def scale(self, factors: Sequence[Value]) -> None:
        for sums in (self._sums, self._small):
            for i, totals in enumerate(sums):
                spread = self._k.join([factors[2 * i + lane // 2] for lane in range(4)])
                for total in totals:
                    total.set(total.get() * spread)


def prepare(columns: Array, form: Form) -> Array:
    """Rounds or splits weights, whose last axis has whole steps of the depth. The type stays."""
    if form is Form.TF32:  # as `cvt.rna` does
        rounded = (columns.view(U32) + 0x1000 & 0xFFFFE000).view(F32)
        return np.where(np.isnan(columns), np.float32(np.nan), rounded)
    if form is not Form.PAIRS:
        return columns
    # The axes of a step are an instruction's two words, the halves of a word, and the threads.
    terms = columns.reshape(-1, 2, 2, 4).swapaxes(2, 3)
    high = terms.astype(BF16)
    low = ((terms - high.astype(F32)) * _LOW_SCALE).astype(BF16)
    both = np.ascontiguousarray(np.stack([high.view(U16), low.view(U16)], 1))
    return both.view(F32).reshape(columns.shape)
