"""How an attention's kernel finds the number of keys that a text has before its padding."""

from __future__ import annotations

from onnxjit.compiler.kernels.launch import Arguments, Size, Strided, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Contraction
from onnxjit.frozen import frozen
from onnxjit.plan import dims


@frozen()
class KeyCounts:
    counts: Strided
    matrices: Size
    """How many matrices of scores belong to one text."""

    @staticmethod
    def plan(args: Arguments, mix: Contraction) -> KeyCounts | None:
        if not mix.key_counts:
            return None
        access, (texts,) = mix.key_counts
        return KeyCounts(
            args.strided(access), args.size(dims.product(mix.body.shape[:-2]) // texts)
        )

    def of(self, k: Code, matrix: Value) -> Value:
        return self.counts.at(k, [matrix // value(k, self.matrices)]).load().to(matrix.dtype)
