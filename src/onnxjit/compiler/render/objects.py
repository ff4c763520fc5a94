"""Compiles LLVM IR to relocatable objects."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import llvmlite.binding as llvm

from onnxjit.compiler.target import Target
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.parallel import Workers, parallel_map
from onnxjit.system import host

_MOST_THREADS = 8
"""One thread renders the sources for all, which takes an eighth of the time."""

_LEAST_ROOM, _ROOM_PER_CHARACTER = 24 << 20, 64
"""The memory that LLVM may take for a module, by the length of its source."""

_ROOM_FOR_A_THREAD = 256 << 20
"""The memory for a thread: its stack, its own heap, and what the caller allocates meanwhile."""


_idle_machines: defaultdict[Target, list[Any]] = defaultdict(list)
"""A target machine serves one thread at a time."""


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _threads() -> int:
    _initialize()
    threads = min(default_threads(), _MOST_THREADS)
    while threads > 1 and not _has_room(_LEAST_ROOM + (threads - 1) * _ROOM_FOR_A_THREAD):
        threads -= 1
    return threads


def compile_objects(sources: Iterable[tuple[str, Target]]) -> list[bytes]:
    """Compiles the sources on all cores, while the caller renders the later ones."""
    return parallel_map(lambda job: _compile(*job), sources, _threads())


class HeadStart:
    """Compiles objects on idle cores while the caller goes on with the plan.

    It passes over any failure. That object's cell stays empty, so it is compiled again in the end,
    where the failure can be blamed on a node.
    """

    def __init__(self, on_compiled: Callable[[int, int], None]) -> None:
        self._on_compiled, self._started, self._done = on_compiled, 0, itertools.count(1)
        self._workers = Workers(self._fill, _threads())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._workers.__exit__(*failure)

    def start(self, cell: list[bytes], render: Callable[[], tuple[str, Target]]) -> None:
        if not cell:
            with contextlib.suppress(Exception):
                self._workers.add((cell, *render()))
                self._started += 1

    def wait(self) -> None:
        self._workers.results()

    def _fill(self, job: tuple[list[bytes], str, Target]) -> None:
        with contextlib.suppress(Exception):
            job[0].append(_compile(*job[1:]))
        self._on_compiled(next(self._done), self._started)


def _compile(source: str, target: Target) -> bytes:
    require_room(_ROOM_PER_CHARACTER * len(source))
    try:
        machine = _idle_machines[target].pop()
    except IndexError:
        machine = llvm.Target.from_triple(target.elf_triple).create_target_machine(
            cpu=target.cpu, features=target.elf_features, opt=2, reloc="pic", codemodel="small"
        )
    with _module(source, machine) as module:
        code = _emit(machine, module)
    _idle_machines[target].append(machine)
    return code


def _emit(machine: Any, module: Any) -> bytes:
    """Does what `emit_object` does, but without the lock that llvmlite takes around every call.

    LLVM needs none, since the thread has a context and a machine of its own.
    """
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as problem:
        if not (
            buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)
        ):
            raise RuntimeError(str(problem))
    try:
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        library.LLVMPY_DisposeMemoryBuffer(buffer)


def require_room(size: int = 0) -> None:
    """Raises `MemoryError` unless the C++ libraries have room to work, and that many bytes more."""
    if not _has_room(_LEAST_ROOM + size):
        raise MemoryError("There is too little memory to compile in.")


def _has_room(size: int) -> bool:
    """Whether that much memory can be allocated.

    LLVM aborts the process when an allocation fails.
    """
    try:
        host.map_pages(size).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _module(source: str, machine: Any) -> Iterator[Any]:
    """Parses a module, puts its variables in registers and moves each loop's test to its end.

    The templates emit the code that they want, so the full optimizer would only cost time.
    """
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
