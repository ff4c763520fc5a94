"""Compiles LLVM IR to relocatable objects, on idle cores and as soon as a kernel is known.

Each call into LLVM gives up the GIL, and beside a thread that runs Python, getting it back takes
the whole switch interval of 5 ms. So the thread that renders also makes the twenty short calls for
a module, and other threads make only the long one, which emits the code.

This is the one module that uses what is private to llvmlite: see `_Unit.emit`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import itertools
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, Self

import llvmlite
import llvmlite.binding as llvm

from onnxjit.compiler.render.llvm import UNOPTIMIZED
from onnxjit.compiler.target import Target
from onnxjit.devices.cpu.cores import default_threads
from onnxjit.parallel import Workers, parallel_map
from onnxjit.system import host

_MOST_THREADS = 8
"""One thread renders and parses the sources for all, and could keep no more busy."""

_LEVEL = 1
"""Level 2 would also schedule instructions after registers are allocated, which takes a twelfth of
the time. The processors that kernels are for reorder them anyway."""

_LEAST_ROOM, _ROOM_PER_CHARACTER = 24 << 20, 64
"""The memory that LLVM may take for a module, by the length of its source."""

_ROOM_FOR_A_THREAD = 256 << 20
"""The memory for a thread: its stack, its own heap, and what the caller allocates meanwhile."""


_idle_machines: defaultdict[tuple[Target, int], list[Any]] = defaultdict(list)
"""A target machine serves one thread at a time."""


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _threads() -> int:
    threads = min(default_threads(), _MOST_THREADS)
    while threads > 1 and not _has_room(_LEAST_ROOM + (threads - 1) * _ROOM_FOR_A_THREAD):
        threads -= 1
    return threads


class Object:
    """A module's source until it is compiled, and from then on its code."""

    def __init__(self, source: str, target: Target, calls: tuple[Object, ...] = ()) -> None:
        self.content: str | bytes = source
        self.target, self.calls = target, calls
        made_by = llvmlite.__version__, llvm.llvm_version_info, target.cpu, target.elf_features
        self.key = hashlib.sha256(f"{made_by}{source}".encode()).hexdigest()
        """What names its code, in any process."""

    @property
    def code(self) -> bytes:
        assert isinstance(self.content, bytes)
        return self.content

    def unit(self) -> _Unit | None:
        """What compiles it, unless that has been done."""
        return _Unit(source, self.target) if isinstance(source := self.content, str) else None


class Store(Protocol):
    """Objects that outlive the process, by their keys."""

    def fetch(self, key: str) -> bytes | None: ...

    def keep(self, key: str, code: bytes) -> None: ...


def compile_objects(objects: Iterable[Object]) -> None:
    """Compiles those that have no code yet, on all cores."""
    units = {x: unit for x in dict.fromkeys(objects) if (unit := x.unit())}
    parallel_map(_Unit.emit, units.values(), _threads())
    for x, unit in units.items():
        x.content = unit.code()


class HeadStart:
    """Compiles objects on idle cores while the caller goes on with the plan.

    It passes over any failure. That object is compiled again in the end, where the failure can be
    blamed on a node.
    """

    def __init__(self, on_compiled: Callable[[int, int], None], store: Store | None) -> None:
        self._store = store
        self._on_compiled, self._started, self._done = on_compiled, 0, itertools.count(1)
        self._workers = Workers(self._emit, _threads())
        self._seen, self._emitted = set[Object](), deque[tuple[Object, _Unit]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._workers.__exit__(*failure)

    def start(self, one: Object) -> None:
        self._collect()
        if one in self._seen:
            return
        self._seen.add(one)
        if self._store and isinstance(one.content, str):
            one.content = self._store.fetch(one.key) or one.content
        with contextlib.suppress(Exception):
            if unit := one.unit():
                self._workers.add((one, unit))
                self._started += 1

    def wait(self) -> None:
        self._workers.results()
        self._collect()

    def _emit(self, job: tuple[Object, _Unit]) -> None:
        with contextlib.suppress(Exception):
            job[1].emit()
            self._emitted.append(job)
        self._on_compiled(next(self._done), self._started)

    def _collect(self) -> None:
        while self._emitted:
            one, unit = self._emitted.popleft()
            one.content = unit.code()
            if self._store:
                self._store.keep(one.key, one.content)


class _Unit:
    """A module on its way to an object, with a context of its own.

    The templates emit the code that they want, so the full optimizer would only cost time. The
    passes here put variables in registers, and move each loop's test to its end.
    """

    def __init__(self, source: str, target: Target) -> None:
        self._target, self._room = target, _ROOM_PER_CHARACTER * len(source)
        self._level = 0 if UNOPTIMIZED in source else _LEVEL
        self._has_plenty = self._room < _LEAST_ROOM and _has_plenty(int(20 * time.monotonic()))
        self._require_room()
        # The collector might free the context before its module, so they are closed in order.
        self._close = weakref.finalize(self, (stack := contextlib.ExitStack()).close)
        self._close.atexit = False
        context = stack.enter_context(llvm.create_context())
        self.module = module = stack.enter_context(llvm.parse_assembly(source, context))
        with _machine(target, self._level) as machine:
            module.data_layout = str(machine.target_data)
            module.verify()
            if not self._level:
                return
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_aggressive_dce_pass()
            passes.add_loop_rotate_pass()
            passes.add_simplify_cfg_pass()
            options = llvm.create_pipeline_tuning_options()
            passes.run(module, llvm.create_pass_builder(machine, options))

    def _require_room(self) -> None:
        if not self._has_plenty:
            require_room(self._room)

    def emit(self) -> Self:
        """Does what `emit_object` does, but without the lock that llvmlite takes around every call.

        That would leave all cores but one idle. LLVM needs none, since no other thread has this
        context or this machine.
        """
        self._require_room()
        emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
        problem = llvm.ffi.OutputString(owned=False)
        with _machine(self._target, self._level) as machine:
            self._buffer = emit(machine, self.module, 1, problem)
        if not self._buffer:
            raise RuntimeError(str(problem))
        return self

    def code(self) -> bytes:
        """Takes the object that has been emitted, and frees all else."""
        library, buffer = llvm.ffi.lib, self._buffer
        start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
        code = ctypes.string_at(start, size)
        library.LLVMPY_DisposeMemoryBuffer(buffer)
        self._close()
        return code


@contextlib.contextmanager
def _machine(target: Target, level: int) -> Iterator[Any]:
    try:
        machine = _idle_machines[target, level].pop()
    except IndexError:
        _initialize()
        machine = llvm.Target.from_triple(target.elf_triple).create_target_machine(
            target.least_cpu, target.elf_features, opt=level, reloc="pic", codemodel="small"
        )
    yield machine
    _idle_machines[target, level].append(machine)


def require_room(size: int = 0) -> None:
    """Raises `MemoryError` unless the C++ libraries have room to work, and that many bytes more."""
    if not _has_room(_LEAST_ROOM + size):
        raise MemoryError("There is too little memory to compile in.")


@functools.lru_cache(1)
def _has_plenty(moment: int) -> bool:
    """One answer serves a twentieth of a second, since asking gives up the GIL twice."""
    return _has_room(2 * _ROOM_FOR_A_THREAD)


def _has_room(size: int) -> bool:
    """Whether that much memory can be allocated.

    LLVM aborts the process when an allocation fails.
    """
    try:
        host.map_pages(size).close()
    except OSError:
        return False
    return True
