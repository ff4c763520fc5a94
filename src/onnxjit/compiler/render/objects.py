"""Compiles LLVM IR to relocatable objects."""

from __future__ import annotations

import contextlib
import functools
import mmap
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import llvmlite.binding as llvm

from onnxjit.compiler.target import Target

_LEAST_ROOM, _ROOM_PER_CHARACTER = 24 << 20, 64
"""The memory that LLVM may take for a module, by the length of its source."""

_ROOM_FOR_A_THREAD = 256 << 20
"""The memory for a thread: its stack, its own heap, and what the caller allocates meanwhile."""


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_objects(sources: Iterable[str], target: Target) -> Iterator[bytes]:
    """Compiles each source. LLVM works without the GIL, while the caller renders the next one."""
    remaining = iter(sources)
    source = next(remaining, None)
    while source is not None:
        require_room(room := _ROOM_PER_CHARACTER * len(source))
        with _module(source, target) as module:
            emission = _Emission(_machine(target), module)
            if _has_room(_LEAST_ROOM + room + _ROOM_FOR_A_THREAD):
                emission.begin()
            try:
                source = next(remaining, None)
            finally:
                code = emission.result()
        yield code


def require_room(size: int = 0) -> None:
    """Raises `MemoryError` unless the C++ libraries have room to work, and that many bytes more."""
    if not _has_room(_LEAST_ROOM + size):
        raise MemoryError("There is too little memory to compile in.")


def _has_room(size: int) -> bool:
    """Whether that much memory can be allocated.

    LLVM aborts the process when an allocation fails.
    """
    try:
        mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
    except OSError:
        return False
    return True


class _Emission(threading.Thread):
    def __init__(self, machine: Any, module: Any) -> None:
        super().__init__(name="onnxjit-llvm")
        self._emit, self._code = functools.partial(machine.emit_object, module), b""

    def begin(self) -> None:
        """Starts the thread. Without this call, `result` does the work."""
        with contextlib.suppress(RuntimeError):  # no thread to spare, or Python is exiting
            self.start()

    def run(self) -> None:
        with contextlib.suppress(Exception):  # `result` meets it again
            self._code = self._emit()

    def result(self) -> bytes:
        if self.ident:
            self.join()
        return bytes(self._code or self._emit())


@contextlib.contextmanager
def _module(source: str, target: Target) -> Iterator[Any]:
    """Parses a module, puts its variables in registers and moves each loop's test to its end.

    The templates emit the code that they want, so the full optimizer would only cost time.
    """
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        yield module
