"""Compiles the kernels of the CPU, each to an object of its own, as soon as it is known."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxjit.compiler.kernels.cpu.interpreter import interpreter
from onnxjit.compiler.kernels.cpu.python_host import python_host
from onnxjit.compiler.kernels.cpu.thread_pool import pool_functions
from onnxjit.compiler.kernels.launch import Launch, Size, Template, value
from onnxjit.compiler.kernels.module import ModuleBuilder, Show
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.render import llvm
from onnxjit.compiler.render.objects import HeadStart, compile_objects, require_room
from onnxjit.compiler.target import Target, describe
from onnxjit.frozen import frozen
from onnxjit.plan.records import KernelTask, ModuleCode, Signature

_ENTRY = "onnxjit_kernel"

_FLUSH = 0x807F
"""The bits of x86's MXCSR that flush subnormal results and operands, and the flags of exceptions,
which are slow to raise for the first time."""


@frozen()
class _Either:
    """Alternatives in one kernel, so that the thread pool has one function for each task."""

    usual: Template
    other: Template
    choice: Size
    number: int

    def write(self, k: Code) -> None:
        with k.when(value(k, self.choice) >= self.number):
            self.other.write(k)
        with k.otherwise():
            self.usual.write(k)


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
    return llvm.render([*pool_functions(), interpreter(), *python_host()], plain), plain


def _kernel_source(template: Template, buffers: int, target: Target) -> tuple[str, Target]:
    return _llvm(template, _ENTRY, buffers, target), target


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


class CpuModule(ModuleBuilder):
    def __init__(self, target: Target, ahead: HeadStart | None = None) -> None:
        super().__init__()
        self._target, self._ahead = target, ahead

    def task(self, launch: Launch, nodes: tuple[str, ...] = ()) -> KernelTask:
        if launch.alternatives:
            kernel, choice = launch.template, launch.arguments.size(launch.choice)
            for number, (other, _) in enumerate(launch.alternatives, 1):
                kernel = _Either(kernel, other, choice, number)
            launch = replace(launch, template=kernel, alternatives=(), choice=0)
        return super().task(launch, nodes)

    def symbol(self, name: str, engine: str) -> str:
        return _ENTRY

    def source(self, template: Template, entry: Signature) -> str:
        return _llvm(template, entry.symbol, entry.buffers, self._target)

    def add(self, template: Template, entry: Signature) -> None:
        super().add(template, entry)
        if self._ahead:
            key = template, entry.buffers, self._target
            self._ahead.start(_place_of(*key), functools.partial(_kernel_source, *key))

    def compile(self, functions: Mapping[Template, Signature]) -> ModuleCode:
        if self._ahead:
            self._ahead.wait()
        target = self._target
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


@contextlib.contextmanager
def with_head_start(target: Target, show: Show) -> Iterator[CpuModule]:
    """A builder for which idle cores compile. They start with the pool, which every plan needs."""
    require_room()  # ONNX's checker can abort too
    with HeadStart(lambda done, count: show(f"kernel {done} of {count}")) as ahead:
        ahead.start(_pools[target.triple], functools.partial(_pool_source, target))
        yield CpuModule(target, ahead)
