"""Compiles each distinct template once, and collects the kernels of a plan."""

from __future__ import annotations

import functools

from onnxjit.compiler.kernels.launch import Launch, Template
from onnxjit.compiler.kernels.pool import pool_functions
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.render.llvm import render
from onnxjit.compiler.render.objects import compile_object
from onnxjit.compiler.target import Target
from onnxjit.plan.records import ModuleCode, Signature

_ENTRY = "onnxjit_kernel"


@functools.lru_cache(1024)
def _kernel(template: Template, buffers: int, target: Target) -> bytes:
    """Variants, and other models too, mostly need kernels that are already here."""
    template.write(code := Code(_ENTRY))
    return compile_object(render([code], target, buffers), target)


@functools.cache
def _pool(target: Target) -> bytes:
    return compile_object(render(pool_functions(), target), target)


class ModuleBuilder:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._functions: dict[Template, Signature] = {}

    def function(self, launch: Launch) -> str:
        """The name of the launch's kernel."""
        if launch.template not in self._functions:
            args, name = launch.arguments, f"{launch.engine}_{len(self._functions)}"
            signature = Signature(name, _ENTRY, len(args.buffers), len(args.scalars))
            self._functions[launch.template] = signature
        return self._functions[launch.template].name

    def finish(self) -> ModuleCode:
        functions = self._functions
        objects = tuple(_kernel(t, entry.buffers, self._target) for t, entry in functions.items())
        return ModuleCode(objects, tuple(functions.values()), _pool(self._target))
