"""What onnxjit needs of an operating system. A warm start imports no library for any of it."""

from __future__ import annotations

import ctypes
import importlib
import mmap
import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple


class Pages(NamedTuple):
    """Memory that stays mapped for as long as `owner` lives."""

    address: int
    owner: object


class Processor(NamedTuple):
    name: str
    design: str
    """A description that tells apart processors which would get different code."""
    abilities: frozenset[str]
    """Code that is compiled for this processor runs on any that has all of these."""


class FileState(NamedTuple):
    """Which file it is, and what changes when its content does."""

    device: int
    number: int
    size: int
    modified_ns: int
    changed_ns: int
    """The time of the last change of any kind, which copying a file's times does not set back."""


class Writers(NamedTuple):
    """Who can change a file or a folder, besides this user and the system's administrators."""

    owner: bool
    """Another user owns it, and so can give itself any right."""
    others: bool
    """Its permissions let another user or a group write."""


class System(ABC):
    LET_READ: str
    STOP_WRITING: str
    """The commands that errors name, to let other users read a folder and to stop them writing."""

    # Memory

    @abstractmethod
    def map_code(self, code: bytes) -> Pages:
        """A copy that starts on a page and that all threads can run. It raises `OSError`."""

    @abstractmethod
    def map_pages(self, size: int) -> mmap.mmap:
        """Zeroed memory of this process alone. It raises `OSError`."""

    def reserve(self, size: int) -> Pages | None:
        """Addresses that take no memory until `commit`, where even untouched pages would."""
        return None

    def commit(self, address: int, size: int) -> None:
        """Makes the start of reserved addresses usable. It raises `OSError`."""
        raise NotImplementedError

    def trim_heap(self) -> None:  # noqa: B027
        """Gives the system back what the C heap holds on to, and files that were mapped briefly."""

    def drop_code(self, library: str) -> None:  # noqa: B027
        """Takes a loaded library's code out of this process's memory until it is next called."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this process has had resident, with the pages of mapped files."""

    @abstractmethod
    def memory(self) -> int:
        """The bytes of physical memory that this process may use."""

    # The processor

    @abstractmethod
    def cores(self) -> int:
        """The physical cores that this process may use, without those built for efficiency."""

    @abstractmethod
    def processor(self) -> Processor: ...

    def place_thread(self, identity: int, number: int) -> None:  # noqa: B027
        """Lets a worker reach the core of its number, where threads do not spread by themselves."""

    def arm_features(self) -> dict[str, bool]:
        """What the system says of an Arm processor, by LLVM's names. LLVM itself finds few."""
        return {}

    @abstractmethod
    def yield_function(self) -> int:
        """The address of a C function that lets another thread run."""

    @abstractmethod
    def c_library(self) -> ctypes.CDLL:
        """The library that has C's math functions."""

    def math_function(self, name: str) -> Callable[[float, float], float]:
        """A function of C's math library. One of a single float64 ignores the second."""
        return ctypes.CFUNCTYPE(*[ctypes.c_double] * 3)((name, self.c_library()))

    # Files

    @abstractmethod
    def open_to_read(self, path: Path) -> BinaryIO:
        """Opens a file unbuffered, so that it can still be deleted or replaced. It never blocks."""

    @abstractmethod
    def read_at(self, file: BinaryIO, offset: int, length: int) -> bytes:
        """Reads from an offset, in any thread or forked process. It may return fewer bytes."""

    @abstractmethod
    def map_file(self, file: BinaryIO, size: int, trusts_root: bool = False) -> memoryview | None:
        """The file's first bytes, read-only, for as long as any view of them lives.

        They stay as they are whatever is done to the file. Where the system cannot see to that, the
        result is None. With `trusts_root`, it is enough that root owns it and this is another user.
        """

    def map_briefly(self, file: BinaryIO, size: int) -> memoryview | None:
        """`map_file` for a file of the user's that is read once, where that hinders no writer and
        no deletion. `trim_heap` takes its pages out of this process until they are read again."""
        return None

    @abstractmethod
    def try_lock(self, descriptor: int) -> bool:
        """Takes a lock on a file until it is closed, unless that is held. It raises `OSError`."""

    def replace(self, source: Path, target: Path, spare: Path) -> None:
        """Renames a file over another that may be mapped. That one may be left at `spare`."""
        source.replace(target)

    @abstractmethod
    def writers_of(self, file: BinaryIO | Path) -> Writers: ...

    @abstractmethod
    def make_folder(self, path: Path, private: bool) -> None:
        """Makes a folder that no other user can write to, nor read if it is private."""

    def state_of(self, file: BinaryIO) -> FileState:
        x = os.fstat(file.fileno())
        return FileState(x.st_dev, x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)

    def boot(self) -> str:
        """A text that differs after each start of the system, if there is one."""
        return ""


def function_address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def start_of(pages: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(pages))


def known_by_design(name: str, design: str) -> Processor:
    """A processor whose system lists few of its instruction sets. Its code then serves only the
    same design, with the sets that NumPy detects here, since a virtual machine may hide some."""
    detected = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    abilities = frozenset((design, *(feature for feature, has in detected.items() if has)))
    return Processor(name or platform.machine(), design, abilities)
