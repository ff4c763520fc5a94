"""The interface of a system. Each method writes its code into the function that it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod

from onnxjit.compiler.language.ir import Value
from onnxjit.export.library.language import Chars, Operand, Words, Writer

PATH_BYTES = 8192


class System(ABC):
    SEPARATORS = "/"

    # Memory

    @abstractmethod
    def map_pages(self, f: Writer, size: Value) -> Value:
        """The address of so many zeros, or 0."""

    @abstractmethod
    def unmap_pages(self, f: Writer, start: Value, size: Value) -> None: ...

    def prefer_huge_pages(self, f: Writer, start: Value, size: Value) -> None:
        return

    # Files. Their paths are in UTF-8.

    @abstractmethod
    def copy_path(self, f: Writer, given: Operand, target: Chars) -> None:
        """Copies a path from the form that the C API has it in."""

    @abstractmethod
    def own_path(self, f: Writer, inside: Value, target: Chars) -> None:
        """Gives the absolute path of the library that has this address."""

    @abstractmethod
    def open(self, f: Writer, path: Chars) -> Value:
        """A handle for reading, or -1. It never blocks."""

    @abstractmethod
    def size_and_time(self, f: Writer, file: Value) -> tuple[Value, Value]:
        """The second is `File.modified`."""

    @abstractmethod
    def read(self, f: Writer, file: Value, target: Value, size: Value, offset: Value) -> Value:
        """Gives the count of the bytes that it has read, or less than 1."""

    @abstractmethod
    def close(self, f: Writer, file: Value) -> None: ...

    @abstractmethod
    def map_file(self, f: Writer, file: Value, size: Value) -> Value:
        """The address of its content, which processes share, or 0."""

    def unmap_file(self, f: Writer, start: Value, size: Value) -> None:
        self.unmap_pages(f, start, size)

    # Threads

    @abstractmethod
    def start_thread(self, f: Writer, function: Value, argument: Value) -> Value:
        """A handle, or 0."""

    @abstractmethod
    def join_thread(self, f: Writer, thread: Value) -> None: ...

    @abstractmethod
    def new_semaphore(self, f: Writer, room: Words) -> Value:
        """One that counts 0, or 0. It may lie in the eight words of `room`."""

    @abstractmethod
    def free_semaphore(self, f: Writer, semaphore: Value) -> None: ...

    @abstractmethod
    def semaphore_functions(self, f: Writer) -> tuple[Operand, Operand]:
        """`Pool.ACQUIRE` and `Pool.RELEASE`."""

    @abstractmethod
    def yield_function(self, f: Writer) -> Value: ...

    @abstractmethod
    def process(self, f: Writer) -> Value: ...

    @abstractmethod
    def nanoseconds(self, f: Writer) -> Value: ...

    # The processor

    @abstractmethod
    def cores(self, f: Writer) -> Value:
        """The physical cores that the process can keep busy, or 0 if that is unknown."""

    def has_arm_feature(self, f: Writer, name: str) -> Value:
        raise NotImplementedError
