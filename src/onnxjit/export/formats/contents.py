"""What a library holds, whatever its format."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from onnxjit.compiler.render.objects import HeadStart, Object, Store, compile_objects
from onnxjit.devices.cpu.linker import lay_out
from onnxjit.export.library.language import CATALOG, IMPORT, KERNELS, STATE, TEXTS
from onnxjit.export.library.table import Module

PAGE = 4096
"""Code starts at a multiple of this, which Arm's addresses count in."""


def padded(content: bytes, unit: int) -> bytes:
    return content + bytes(-len(content) % unit)


class Contents:
    def __init__(self, module: Module, catalog: bytes, kernels: bytes, store: Store | None) -> None:
        self.module, self.catalog, self.kernels = module, catalog, padded(kernels, PAGE)
        self.constants, self._store = module.texts + catalog, store

    @functools.cached_property
    def _object(self) -> bytes:
        with HeadStart(lambda *_: None, self._store) as ahead:
            ahead.start(compiled := Object(self.module.source, self.module.target))
            ahead.wait()
        compile_objects([compiled])
        return compiled.code

    @functools.cached_property
    def code_size(self) -> int:
        return len(self.code(0, 0, 0, dict.fromkeys(self.module.imports, 0))[0])

    def code(
        self, start: int, constants: int, state: int, imports: Mapping[str, int]
    ) -> tuple[bytes, dict[str, int]]:
        """The code for these addresses, and the address of each function that it exports."""
        places = {TEXTS: constants, CATALOG: constants + len(self.module.texts), STATE: state}
        places |= {KERNELS: start, **{IMPORT + name: at for name, at in imports.items()}}
        own = start + len(self.kernels)
        image, (found,) = lay_out([self._object], outside={x: at - own for x, at in places.items()})
        exports = {name: own + found[symbol] for name, symbol in self.module.exports.items()}
        return self.kernels + image, exports
