"""Renders each distinct template once, and collects the kernels of one device."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.faults import BugSite, CompilerBug, blaming
from onnxjit.compiler.kernels.cpu.interpreter import interpreter
from onnxjit.compiler.kernels.cpu.thread_pool import pool_functions
from onnxjit.compiler.kernels.launch import Launch, Template
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.render import c, llvm
from onnxjit.compiler.render.cuda import Cuda
from onnxjit.compiler.render.objects import HeadStart, compile_objects
from onnxjit.compiler.render.opencl import OpenCL
from onnxjit.compiler.target import Target, describe
from onnxjit.devices.base import CudaTraits, Traits
from onnxjit.plan.records import ModuleCode, Signature

Show: TypeAlias = Callable[[str], None]
"""A function that is told of each step of a compile."""

_ENTRY = "onnxjit_kernel"
_DIALECTS: dict[str, c.Dialect] = {"opencl": OpenCL(), "cuda": Cuda()}

_FLUSH = 0x807F
"""The bits of x86's MXCSR that flush subnormal results and operands, and the flags of exceptions,
which are slow to raise for the first time."""


class _Kernel(NamedTuple):
    """A template with the counts of its arguments, some of which may be for its alternatives."""

    template: Template
    buffers: int
    scalars: int

    def write(self, k: Code) -> None:
        self.template.write(k)


@functools.lru_cache(1024)
def _place_of(template: Template, buffers: int, target: Target) -> list[bytes]:
    """The cache cell for a kernel's object.

    Variants mostly need kernels that are compiled already.
    """
    return []


_pools: defaultdict[str, list[bytes]] = defaultdict(list)
"""For each triple, the cache cell for the thread pool and the interpreter."""


def _pool_source(target: Target) -> tuple[str, Target]:
    """Plans for GPUs need the pool too, and may move to another processor, so it has only the
    instructions that all have."""
    plain = describe(target.triple, "", "")
    return llvm.render([*pool_functions(), interpreter()], plain), plain


def _kernel_source(template: Template, buffers: int, target: Target) -> tuple[str, Target]:
    return _llvm(template, _ENTRY, buffers, target), target


@contextlib.contextmanager
def head_start(target: Target, show: Show) -> Iterator[HeadStart]:
    """Starts with the pool, which every plan needs."""
    with HeadStart(lambda done, count: show(f"kernel {done} of {count}")) as ahead:
        ahead.start(_pools[target.triple], functools.partial(_pool_source, target))
        yield ahead


def _cpu_module(functions: Mapping[Template, Signature], target: Target) -> ModuleCode:
    places = {x: _place_of(x, entry.buffers, target) for x, entry in functions.items()}
    missing, pool = [x for x, place in places.items() if not place], _pools[target.triple]
    empty = [places[x] for x in missing] + [pool] * (not pool)

    def sources() -> Iterator[tuple[str, Target]]:
        yield from (_kernel_source(x, functions[x].buffers, target) for x in missing)
        if not pool:
            yield _pool_source(target)

    for place, code in zip(empty, compile_objects(sources()), strict=True):
        place.append(code)
    return ModuleCode(tuple(functions.values()), tuple(x[0] for x in places.values()), pool[0])


def _llvm(template: Template, name: str, buffers: int, target: Target) -> str:
    code = Code(name, builtins=frozenset(["round_bfloat16"] * target.has("avx512bf16")))
    if target.flushes and target.is_x86:
        own = code.machine("get_float_mode")
        code.machine("set_float_mode", own | _FLUSH)
        template.write(code)
        code.machine("set_float_mode", own)
    else:
        template.write(code)
    return llvm.render([code], target, buffers)


def _source(template: Template, entry: Signature, dialect: c.Dialect) -> tuple[str, Signature]:
    template.write(code := Code(entry.symbol, index=I32, builtins=dialect.builtins))
    return c.render(code, entry, dialect)


class ModuleBuilder:
    """Collects the distinct templates of one device, and compiles them."""

    def __init__(self, target: Target | Traits, ahead: HeadStart | None = None) -> None:
        self._target, self._ahead = target, ahead
        self._functions: dict[Template, Signature] = {}
        self._nodes: dict[Template, list[str]] = {}

    def function(self, launch: Launch, nodes: Iterable[str] = ()) -> str:
        """The name of the launch's kernel, which computes the ONNX nodes of these names."""
        args = launch.arguments
        kernel = _Kernel(launch.template, len(args.buffers), len(args.scalars))
        self._nodes.setdefault(kernel, []).extend(nodes)
        if kernel not in self._functions:
            name, symbol = f"{launch.engine}_{len(self._functions)}", _ENTRY
            if isinstance(self._target, Traits):  # a cubin has one kernel, and other plans share it
                symbol = (
                    f"onnxjit_{launch.engine}" if isinstance(self._target, CudaTraits) else name
                )
            self._functions[kernel] = Signature(name, symbol, *kernel[1:], launch.group)
            if self._ahead and isinstance(target := self._target, Target):
                source = functools.partial(_kernel_source, kernel, kernel.buffers, target)
                self._ahead.start(_place_of(kernel, kernel.buffers, target), source)
        return self._functions[kernel].name

    def sources(self) -> list[str]:
        """Each kernel's text, under its own name."""
        target, pairs = self._target, self._functions.items()
        if isinstance(target, Target):
            return [_llvm(template, x.name, x.buffers, target) for template, x in pairs]
        dialect = _DIALECTS[target.language]
        return [_source(template, replace(x, symbol=x.name), dialect)[0] for template, x in pairs]

    def finish(self) -> ModuleCode:
        try:
            with blaming():
                return self._compile()
        except CompilerBug as bug:
            raise CompilerBug(*(self._faults() or bug.faults)) from None

    def _faults(self) -> list[BugSite]:
        """Finds the kernels that do not compile, by trying each alone."""
        faults: list[BugSite] = []
        for template, signature in self._functions.items():
            alone = ModuleBuilder(self._target)
            alone._functions[template] = signature
            try:
                with blaming(self._nodes[template]):
                    alone._compile()
            except CompilerBug as bug:
                faults += bug.faults
        return faults

    def _compile(self) -> ModuleCode:
        target = self._target
        if isinstance(target, Target):
            if self._ahead:
                self._ahead.wait()
            return _cpu_module(self._functions, target)
        if not self._functions:
            return ModuleCode(())
        dialect = _DIALECTS[target.language]
        texts, entries = zip(*(_source(*x, dialect) for x in self._functions.items()), strict=True)
        if not isinstance(target, CudaTraits):
            source = "\n\n".join(texts)
            return ModuleCode(entries, source=f"{dialect.preamble(target, source)}\n\n{source}")
        from onnxjit.compiler.render.cubins import compile_cubins  # it needs the extra

        sources = [f"{dialect.preamble(target, text)}\n{text}\n" for text in texts]
        cubins = compile_cubins(sources, target.architecture)
        return ModuleCode(entries, tuple(cubin.code for cubin in cubins))
