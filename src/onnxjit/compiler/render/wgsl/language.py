"""Puts a kernel's text together: its functions, the work-group's arrays, and `run`."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from importlib import resources

from onnxjit.compiler.language.ir import Function
from onnxjit.compiler.render.wgsl.kernel import Kernel
from onnxjit.devices.base import Traits, WebGpuTraits
from onnxjit.devices.webgpu import views
from onnxjit.plan.records import ModuleCode, Signature


class Wgsl:
    def __init__(self, traits: Traits) -> None:
        assert isinstance(traits, WebGpuTraits)
        self._room = traits.shared_bytes
        self.builtins = frozenset(("sin", "cos", "pow", *["widen_half"] * traits.float16))

    def symbol(self, name: str, engine: str) -> str:
        return name

    def render(self, function: Function, entry: Signature) -> tuple[str, Signature]:
        kernel = Kernel(function, entry)
        assert sum(kernel.shared.values()) <= self._room, "The work-group's memory is too small."
        uses = views.uses_in(kernel.text)
        arrays = [views.local(name, size, uses[name]) for name, size in kernel.shared.items()]
        return "\n".join([*_needed_by(kernel.text), *arrays, kernel.text]), entry

    def module(self, texts: Sequence[str], entries: tuple[Signature, ...]) -> ModuleCode:
        return ModuleCode(entries, objects=tuple(text.encode() for text in texts))


@functools.cache
def _functions() -> dict[str, str]:
    source = (resources.files(__package__) / "functions.wgsl").read_text("utf-8")
    paragraphs = re.sub(r" *//.*", "", source).split("\nfn ")[1:]
    return {text.partition("(")[0]: f"fn {text.strip()}" for text in paragraphs}


def _needed_by(text: str) -> list[str]:
    """The functions that the text calls, and those that they call."""
    needed, pending = set[str](), [text]
    while pending:
        called = (set(re.findall(r"(\w+)\(", pending.pop())) & _functions().keys()) - needed
        needed |= called
        pending += map(_functions().__getitem__, called)
    return [text for name, text in _functions().items() if name in needed]
