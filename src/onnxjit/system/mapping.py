"""Maps files through libc, which holds no descriptor and can swap the pages under their readers."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

_MAP_FIXED = 0x10
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2


def last_error() -> OSError:
    return OSError(number := ctypes.get_errno(), os.strerror(number))


def _checked(address: int) -> ctypes.c_void_p:
    if address == -1:
        raise last_error()
    return ctypes.c_void_p(address)


class FileMapping:
    """A file's first bytes, read-only, for as long as any view of them lives."""

    def __init__(
        self, libc: ctypes.CDLL, descriptor: int, size: int, is_brief: bool = False
    ) -> None:
        self._libc, self._size, self.is_brief = libc, ctypes.c_size_t(size), is_brief
        self._start = self._map_file(None, mmap.MAP_SHARED, descriptor)
        weakref.finalize(self, libc.munmap, self._start, self._size).atexit = False
        self.__array_interface__ = {
            "data": (self._start.value, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }

    def view(self) -> memoryview:
        return np.asarray(self).data

    def _map(self, start: ctypes.c_void_p | None, *how: int) -> ctypes.c_void_p:
        self._libc.mmap.restype = ctypes.c_ssize_t
        return _checked(self._libc.mmap(start, self._size, *how, ctypes.c_int64(0)))

    def _map_file(self, at: ctypes.c_void_p | None, flags: int, descriptor: int) -> ctypes.c_void_p:
        """What has left the system's cache would come back in small pages, from which weights
        stream up to a fifth slower. A refusal of the advice does no other harm."""
        start = self._map(at, mmap.PROT_READ, flags, descriptor)
        if hasattr(mmap, "MADV_HUGEPAGE") and not self.is_brief:
            self._libc.madvise(start, self._size, mmap.MADV_HUGEPAGE)
        return start

    def move_to(self, descriptor: int) -> None:
        """Maps the same file, opened anew, at the same addresses."""
        self._map_file(self._start, mmap.MAP_SHARED | _MAP_FIXED, descriptor)

    def drop_pages(self) -> None:
        """They stay in the system's cache, and come back when they are read. After `detach` they
        would come back as zeros."""
        self._libc.madvise(self._start, self._size, mmap.MADV_DONTNEED)

    def detach(self) -> None:
        """Puts a private copy in the file's place, which no reader notices. It takes Linux."""
        libc, size, flags = self._libc, self._size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        copy = self._map(None, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1)
        ctypes.memmove(copy, self._start, size.value)
        libc.mremap.restype = ctypes.c_ssize_t
        _checked(libc.mremap(copy, size, size, _MREMAP_MAYMOVE | _MREMAP_FIXED, self._start))
