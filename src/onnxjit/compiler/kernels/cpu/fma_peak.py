"""A kernel of nothing but independent float32 FMAs, to measure what the machine can do."""

from __future__ import annotations

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments, Launch
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen

_ROUNDS = 20_000


@frozen()
class PeakKernel:
    chains: int
    lanes: int

    def write(self, k: Code) -> None:
        # Unknown operands and stored results keep LLVM from dropping the work.
        scratch, (begin, end) = k.scratch().pointer(F32), k.items()
        x = (begin + 1).to(F32).splat(self.lanes)
        totals = [k.var(x + chain) for chain in range(self.chains)]
        for _ in k.range(0, (end - begin) * _ROUNDS):
            for total in totals:
                total.set(total.get().fma(0.5, x))
        for chain, total in enumerate(totals):
            (scratch + chain * self.lanes).store(total.get(), Span(self.lanes))


def launch(target: Target, items: int) -> Launch:
    kernel, args = PeakKernel(target.registers * 3 // 4, target.lanes(F32)), Arguments()
    args.scratch = kernel.chains * CACHE_LINE
    return Launch(
        "peak", kernel, args, items, items * _ROUNDS * kernel.chains * kernel.lanes * 2, ()
    )
