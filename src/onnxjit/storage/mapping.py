"""Maps a file without holding a descriptor, of which a process with many sessions runs out."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import weakref
from typing import BinaryIO

import numpy as np


def mapped(file: BinaryIO, size: int) -> memoryview:
    """The file's first bytes, read-only. They stay mapped for as long as any view of them lives."""
    if sys.platform == "win32":  # its handles are not scarce
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
    if sys.version_info >= (3, 13):
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False))
    return np.asarray(_Mapping(file, size)).data


class _Mapping:
    """A mapping made through libc. Before Python 3.13, `mmap.mmap` always keeps a descriptor."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        libc, length = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(size)
        libc.mmap.restype = ctypes.c_ssize_t
        offset = ctypes.c_int64(0)
        address = libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), offset)
        if address == -1:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))
        weakref.finalize(self, libc.munmap, ctypes.c_void_p(address), length).atexit = False
        self.__array_interface__ = {
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }
