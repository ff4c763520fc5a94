"""What a back end provides. The runtime binds sizes and orders work, and knows only this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, KernelTask, ModuleCode


class Buffer(ABC):
    """Persistent memory on a device."""

    @abstractmethod
    def holds(self, array: Array) -> bool:
        """Whether it has just the bytes that uploading `array` would give it."""


class Module(ABC):
    """A plan's kernels, loaded, together with the weights that they read."""

    @abstractmethod
    def record(
        self, tasks: Sequence[KernelTask], arena: Dim, row: Callable[[Dim], int]
    ) -> Recording:
        """Prepares tasks for any shape. `row` gives a dim its place in the table of sizes."""


class Recording(ABC):
    @abstractmethod
    def bind(self, table: Array, threads: int) -> Commands:
        """Packs the arguments for one shape, given the table's int64 values."""


class Commands(ABC):
    """Tasks with their arguments packed. Concurrent runs share them."""

    @abstractmethod
    def replay(
        self, workspace: Workspace, externals: Mapping[int, Array], times: list[float] | None = None
    ) -> Sequence[int] | None:
        """Runs the tasks to the end, and returns the fault buffer if a check failed.

        The externals are dense and aligned. With `times`, appends each task's seconds to it.
        """


class Workspace(ABC):  # noqa: B024
    """The temporary memory of one run. It grows as needed, and the next run reuses it."""


class Device(ABC):
    name: str

    @abstractmethod
    def upload(self, arrays: Sequence[Array]) -> list[Buffer]:
        """Copies each array to the device, in C order."""

    @abstractmethod
    def load(
        self, code: ModuleCode, weights: Sequence[Buffer], externals: int, checks: int
    ) -> Module:
        """For a plan with so many externals and index checks."""

    @abstractmethod
    def workspace(self) -> Workspace: ...
