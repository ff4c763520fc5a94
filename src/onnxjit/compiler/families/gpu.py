"""The family of GPUs, whose devices share all engines and differ in `Traits` and in language.

An item is a work-group, and indices have 32 bits, which binding checks. Work-groups exchange
results only between phases, so nothing depends on which of them runs first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from onnxjit.compiler.dtypes import BF16, HALVES, I8, I16, I32
from onnxjit.compiler.family import Family
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.engine import Engine
from onnxjit.compiler.kernels.gpu import scores
from onnxjit.compiler.kernels.gpu.engines import engines_for
from onnxjit.compiler.kernels.launch import Launch, Template
from onnxjit.compiler.kernels.module import ModuleBuilder, Show
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Function
from onnxjit.compiler.problems import Chain, Contraction, Problem
from onnxjit.compiler.render import c, cuda, opencl
from onnxjit.compiler.render.wgsl.language import Wgsl
from onnxjit.devices.base import Traits
from onnxjit.plan.records import Array, DType, KernelTask, ModuleCode, Signature


class Language(Protocol):
    """Renders kernels for a device."""

    builtins: frozenset[str]

    def symbol(self, name: str, engine: str) -> str:
        """What the source calls the kernel that a plan calls `name`."""

    def render(self, function: Function, entry: Signature) -> tuple[str, Signature]:
        """The kernel's text, and its entry with what its launches have to provide."""

    def module(self, texts: Sequence[str], entries: tuple[Signature, ...]) -> ModuleCode:
        """The kernels of these texts, in the form that the device loads."""


_LANGUAGES: dict[str, Callable[[Traits], Language]] = {
    "opencl": functools.partial(c.C, opencl.OpenCL()),
    "cuda": functools.partial(c.C, cuda.Cuda()),
    "wgsl": Wgsl,
}
"""The renderer for each `Traits.language`."""


class GpuFamily(Family):
    target: Traits
    most_fused = 40  # each primitive may bring three buffers, and OpenCL promises 128 arguments

    def __init__(self, traits: Traits) -> None:
        self.target = traits
        self.tuning_name = f"{traits.language}, {traits.model}, {traits.units} units"
        self.has_float64, self.has_tensor_cores = traits.float64, bool(traits.tensor_types)

    def integer_rows(self, weights: Array | None) -> DType:
        return I8 if "int8" in self.target.tensor_types else I16

    def gain(self, chain: Chain) -> float | None:
        return scores.gain(chain)

    def half_type(self, problem: Contraction, is_exact: Callable[[DType], bool]) -> DType | None:
        offered = [half for half in HALVES if half.name in self.target.tensor_types]
        rounded = BF16 if Format.BFLOAT16 in problem.formats and BF16 in offered else None
        return next(filter(is_exact, offered), rounded)

    def engines(self, problem: Problem) -> Sequence[Engine]:
        return engines_for(problem, self.target)

    def module(self, show: Show) -> contextlib.nullcontext[GpuModule]:
        return contextlib.nullcontext(GpuModule(self.target))


class GpuModule(ModuleBuilder):
    def __init__(self, traits: Traits) -> None:
        super().__init__()
        self._language = _LANGUAGES[traits.language](traits)

    def task(self, launch: Launch, nodes: tuple[str, ...] = ()) -> KernelTask:
        groups = (launch.group, *(group for _, group in launch.alternatives))
        extents = *launch.arguments.extents(), launch.items // launch.phases * max(groups)
        return replace(super().task(launch, nodes), extents=tuple(dict.fromkeys(extents)))

    def symbol(self, name: str, engine: str) -> str:
        return self._language.symbol(name, engine)

    def source(self, template: Template, entry: Signature) -> list[str]:
        return [self._render(template, entry)[0]]

    def compile(self, functions: Mapping[Template, Signature]) -> ModuleCode:
        if not functions:
            return ModuleCode(())
        texts, entries = zip(*(self._render(*x) for x in functions.items()), strict=True)
        return self._language.module(texts, entries)

    def _render(self, template: Template, entry: Signature) -> tuple[str, Signature]:
        template.write(code := Code(entry.symbol, index=I32, builtins=self._language.builtins))
        return self._language.render(code, entry)
