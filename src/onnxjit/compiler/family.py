"""What the compiler asks about a device. Each family of devices answers in `families/`.

The driver, the passes, fusion and the scheduler know devices only through this. Where they name
`HOST`, they mean the memory that Python and the bytecode see.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from onnxjit.compiler.kernels.engine import Chooser, Engine, EngineCandidates
from onnxjit.compiler.kernels.module import ModuleBuilder, Show
from onnxjit.compiler.problems import Chain, Contraction, Problem
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import Array, DType


class Family(ABC):
    """One device, as the family that shares its engines describes it."""

    target: object
    """The device's properties. Only the family's own engines read them."""
    tuning_name: str
    """How the keys of tuning results name the device. It is part of their format."""

    most_fused: int
    """The most primitives in one kernel."""

    has_float64: bool = True
    has_tensor_cores: bool = False
    splits_depth: bool = True
    """Whether its engines share the depth of a narrow product among threads."""
    has_planar: bool = False
    """Whether it can run a convolution with vectors along lines."""
    reads_sizes_at_once: bool = False
    """Whether a size that depends on data costs no wait, so that a loop may read one each round."""
    multiplies_any_bytes: bool = False
    """Whether integer products also take a computed right operand, and padding other than 0."""

    @abstractmethod
    def integer_rows(self, weights: Array | None) -> DType:
        """The integer type that the device multiplies by these int8 weights fastest, with exact
        sums. They are None if they are computed. A 16-bit type holds a byte less its zero point."""

    def convolves_along_lines(self, problem: Contraction, is_first: bool, is_last: bool) -> bool:
        """Whether a convolution's vectors had better lie along its lines.

        `is_first` says that its image lies channels-first, and `is_last` that no later kernel
        wants its result channels-last.
        """
        return False

    def transposes_apart(self, shape: Shape) -> bool:
        """Whether a product of this shape had better store its columns side by side, and leave any
        other layout to a transposing copy."""
        return False

    def window_axes(self, shape: Shape) -> tuple[int, ...]:
        """The axes along which a pool or a depthwise convolution with a result of this shape may
        find its input contiguous: -1 for the channels, -2 for the lines. The best is first."""
        return (-1,)

    @abstractmethod
    def gain(self, chain: Chain) -> float | None:
        """What the chain is likely to save beside its stages one by one, in any unit. It is None
        if the engines take neither this chain nor a longer one."""

    @abstractmethod
    def half_type(self, problem: Contraction, is_exact: Callable[[DType], bool]) -> DType | None:
        """The 16-bit type in which producers should write a float32 product's operands, if any.

        `is_exact` tells whether a type loses nothing that the model has asked for.
        """

    def wants_pairs(self, problem: Contraction, choose: Chooser) -> bool:
        """Whether the product's engine wants its left operand as pairs of bfloat16."""
        return False

    @abstractmethod
    def engines(self, problem: Problem) -> Sequence[Engine]:
        """The engines for the problem's kind. The last one runs every problem of that kind."""

    @abstractmethod
    def module(self, show: Show) -> AbstractContextManager[ModuleBuilder]:
        """The builder of one plan's kernels, which may compile them while the plan is made."""

    def menu(self, problem: Problem) -> EngineCandidates:
        return EngineCandidates(problem, self.target, self.tuning_name, self.engines(problem))


@frozen()
class DeviceTarget:
    """One device of a plan."""

    name: str
    family: Family
    queues: int = 1
    excluded: frozenset[str] = frozenset()
    """The ONNX operators that the user keeps off the device."""
