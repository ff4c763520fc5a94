"""The family of processors, whose kernels LLVM compiles and the thread pool runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from onnxjit.compiler.dtypes import BF16, F32, U8
from onnxjit.compiler.families.cpu_module import CpuModule, with_head_start
from onnxjit.compiler.family import Family
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu import products
from onnxjit.compiler.kernels.cpu.chains import costs
from onnxjit.compiler.kernels.cpu.engines import engines_for
from onnxjit.compiler.kernels.cpu.microkernels import byte_pairs
from onnxjit.compiler.kernels.cpu.microkernels.base import Use
from onnxjit.compiler.kernels.cpu.microkernels.catalog import serving
from onnxjit.compiler.kernels.cpu.planar import engine as planar
from onnxjit.compiler.kernels.engine import Chooser, Engine, EngineChoice
from onnxjit.compiler.kernels.module import Show
from onnxjit.compiler.kernels.weights import once_per_object
from onnxjit.compiler.problems import Access, Chain, Contraction, Problem
from onnxjit.compiler.render.objects import Store
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import Array, DType


class CpuFamily(Family):
    target: Target
    most_fused = 160  # which bounds the time that a kernel takes to compile
    has_planar = multiplies_any_bytes = reads_sizes_at_once = True
    splits_depth = False

    def __init__(self, target: Target, store: Store | None = None) -> None:
        self._store = store
        self.target = target
        self.tuning_name = f"{target.cpu}, {target.registers}x{target.vector_bytes} bytes"
        self.tuning_name += f", {target.matrix_unit}" * bool(target.matrix_unit)

    def integer_rows(self, weights: Array | None) -> DType:
        if weights is not None and byte_pairs.serves(self.target) and byte_pairs.pays(weights):
            return U8
        return self.target.quantized

    def convolves_along_lines(self, problem: Contraction, is_first: bool, is_last: bool) -> bool:
        return planar.pays(problem, self.target, is_first, is_last, self._is_plain)

    def _is_plain(self, product: Contraction) -> bool:
        """Whether nothing multiplies it faster than direct FMA does."""
        product = product.under(product.formats)
        is_rounded = self.half_type(product, lambda _: False)
        return not is_rounded and self.menu(product).resolve(EngineChoice())[0].name == "conv"

    def transposes_apart(self, shape: Shape) -> bool:
        return dims.hint(dims.product(shape)) >= 1 << 15 and dims.hint(shape[-1]) >= 8

    def window_axes(self, shape: Shape) -> tuple[int, ...]:
        lanes, (width, channels) = self.target.lanes(F32), shape[-2:]
        if dims.bounds(channels)[1] <= min(lanes // 2, 4) and dims.hint(width) > dims.hint(
            channels
        ):
            return (-2,)
        # An open length may be that of a stream's one new sample, but an image is never so narrow.
        is_wide = (
            dims.hint(width) > 1.5 * lanes if shape[3:] else dims.bounds(width)[0] >= 4 * lanes
        )
        return (-1, -2) if is_wide else (-1,)

    def gain(self, chain: Chain) -> float | None:
        return costs.gain(chain, self.target, self._is_direct)

    def _is_direct(self, product: Contraction) -> bool:
        """Only windows and weights of a few bits have other engines. Asking those takes time."""
        if isinstance(product.b, Access) or (product.is_pointwise and not product.scaling):
            return True
        names = {x.prefix + noun for x in serving(Use.CHAIN) for noun in ("conv", "matmul")}
        return _likely_engine(product, self) in names

    def half_type(self, problem: Contraction, is_exact: Callable[[DType], bool]) -> DType | None:
        may_round = Format.BFLOAT16 in problem.formats and not isinstance(problem.b, Access)
        return (
            BF16 if may_round and products.wanting(Format.BFLOAT16, problem, self.target) else None
        )

    def wants_pairs(self, problem: Contraction, choose: Chooser) -> bool:
        if not (kinds := products.wanting(Format.BFLOAT16_PAIR, problem, self.target)):
            return False
        menu = self.menu(problem)
        return menu.resolve(choose(menu))[0].name in {f"{x.prefix}conv" for x in kinds}

    def engines(self, problem: Problem) -> Sequence[Engine]:
        return engines_for(problem, self.target)

    def module(self, show: Show) -> AbstractContextManager[CpuModule]:
        return with_head_start(self.target, show, self._store)


@once_per_object
def _likely_engine(product: Contraction, family: CpuFamily) -> str:
    return family.menu(product).resolve(EngineChoice())[0].name
