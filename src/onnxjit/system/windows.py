"""Windows, through its own API."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import functools
import mmap
import msvcrt
import os
import threading
import time
import weakref
import winreg
from pathlib import Path
from typing import Any, BinaryIO

from onnxjit.system import acl
from onnxjit.system.base import (
    FileState,
    Pages,
    Processor,
    System,
    Writers,
    function_address,
    known_by_design,
)
from onnxjit.system.processor_groups import Affinity, fast_cores, group_for

_WORD, _INT = ctypes.c_void_p, ctypes.c_uint32
_COMMIT, _RESERVE, _RELEASE = 0x1000, 0x2000, 0x8000
_READ_WRITE, _EXECUTE_READ = 0x04, 0x20
_READ, _SHARE_WRITE, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 2, 7, 3
_THIS_PROCESS, _THIS_THREAD, _SET_AND_QUERY = _WORD(-1), _WORD(-2), 0x60
_OWNER, _LIST = 1, 4
_TOKEN_USER, _THIS_TOKEN = 1, _WORD(-4)
_LARGEST_DESCRIPTOR = (1 << 16) + 256
"""An access control list has at most 64 KB, and the header and the owner come on top."""
_GroupAffinity = ctypes.c_uint64 * 2
_ARM_FEATURES = {"lse": 34, "dotprod": 43, "i8mm": 66, "fullfp16": 67, "bf16": 68}
_SPREADS_THREADS = 20348
"""The build of Server 2022. From there on, a process's threads run in every processor group."""
_EPOCH = 116_444_736_000_000_000
"""The start of 1970, in the steps of 100 ns since 1601 that files' times count."""


@functools.cache
def _library(name: str) -> Any:
    """The library with prototypes of our own, which other packages cannot change."""
    return ctypes.WinDLL(name, use_last_error=True)


def _call(name: str, *arguments: object, library: str = "kernel32", result: Any = _INT) -> Any:
    """Calls a function that returns 0 when it fails. Any integer argument is a whole word."""
    function = _library(library)[name]
    function.restype = result
    if found := function(*(_WORD(x) if isinstance(x, int) else x for x in arguments)):
        return found
    raise ctypes.WinError(ctypes.get_last_error())


def _opened(function: str, *arguments: object) -> BinaryIO:
    if (handle := _call(function, *arguments, result=ctypes.c_ssize_t)) == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb", buffering=0)


@functools.cache
def _user() -> str:
    record = (ctypes.c_size_t * 32)()  # it starts with the address of the identifier within it
    sizes = ctypes.sizeof(record), ctypes.byref(_INT())
    _call("GetTokenInformation", _THIS_TOKEN, _TOKEN_USER, record, *sizes, library="advapi32")
    return acl.account_at(bytes(record), record[0] - ctypes.addressof(record))


def _security_descriptor(file: BinaryIO | Path) -> bytes:
    content = ctypes.create_string_buffer(_LARGEST_DESCRIPTOR)
    asked = _OWNER | _LIST, content, len(content), ctypes.byref(_INT())
    if isinstance(file, Path):
        _call("GetFileSecurityW", os.fspath(file), *asked, library="advapi32")
    else:
        handle = msvcrt.get_osfhandle(file.fileno())
        _call("GetKernelObjectSecurity", handle, *asked, library="advapi32")
    return content.raw


class _Allocation:
    def __init__(self, size: int, kind: int) -> None:
        self.address = _call("VirtualAlloc", 0, size, kind, _READ_WRITE, result=_WORD)
        weakref.finalize(self, _call, "VirtualFree", self.address, 0, _RELEASE).atexit = False


class Windows(System):
    LET_READ = STOP_WRITING = "icacls"

    def __init__(self) -> None:
        self._seeking = threading.Lock()

    def map_code(self, code: bytes) -> Pages:
        pages = _Allocation(len(code), _RESERVE | _COMMIT)
        ctypes.memmove(pages.address, code, len(code))
        _call("VirtualProtect", pages.address, len(code), _EXECUTE_READ, ctypes.byref(_INT()))
        _call("FlushInstructionCache", _THIS_PROCESS, pages.address, len(code))
        return Pages(pages.address, pages)

    def map_pages(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def reserve(self, size: int) -> Pages:
        pages = _Allocation(size, _RESERVE)
        return Pages(pages.address, pages)

    def commit(self, address: int, size: int) -> None:
        _call("VirtualAlloc", address, size, _COMMIT, _READ_WRITE, result=_WORD)

    def peak_memory(self) -> int:
        counters = (ctypes.c_uint64 * 9)()  # its second word is the peak of the working set
        _call("K32GetProcessMemoryInfo", _THIS_PROCESS, counters, ctypes.sizeof(counters))
        return int(counters[1])

    def memory(self) -> int:
        status = (ctypes.c_uint64 * 8)(64)  # it starts with its size, and then the total
        _call("GlobalMemoryStatusEx", status)
        return int(status[1])

    def cores(self) -> int:
        return len(self._fast_cores()) or os.cpu_count() or 1

    def _fast_cores(self) -> list[Affinity]:
        """Both masks are 0 once the process has threads in several groups."""
        allowed, present, size = ctypes.c_size_t(), ctypes.c_size_t(), _INT(1 << 18)
        records, own = ctypes.create_string_buffer(size.value), _GroupAffinity()
        _call("GetProcessAffinityMask", _THIS_PROCESS, *map(ctypes.byref, (allowed, present)))
        _call("GetThreadGroupAffinity", _THIS_THREAD, own)
        _call("GetLogicalProcessorInformationEx", 0, records, ctypes.byref(size))
        limit = None if allowed.value == present.value else allowed.value
        return fast_cores(records.raw[: size.value], own[1] & 0xFFFF, limit)

    def place_thread(self, identity: int, number: int) -> None:
        if sys.getwindowsversion().build >= _SPREADS_THREADS:
            return
        with contextlib.suppress(OSError):  # a job may confine the process to some groups
            if place := group_for(self._fast_cores(), number):
                thread = _call("OpenThread", _SET_AND_QUERY, 0, identity, result=_WORD)
                try:
                    affinity = _GroupAffinity(place.mask, place.group)
                    _call("SetThreadGroupAffinity", thread, affinity, 0)
                finally:
                    _call("CloseHandle", thread)

    def arm_features(self) -> dict[str, bool]:
        """An older Windows denies what it does not know, so only what it affirms counts."""
        is_present = _library("kernel32").IsProcessorFeaturePresent
        return {name: True for name, number in _ARM_FEATURES.items() if is_present(number)}

    def processor(self) -> Processor:
        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            name, design = (
                winreg.QueryValueEx(key, x)[0] for x in ("ProcessorNameString", "Identifier")
            )
        return known_by_design(name.strip(), design)

    def yield_function(self) -> int:
        return function_address(_library("kernel32").SwitchToThread)

    def c_library(self) -> ctypes.CDLL:
        return ctypes.CDLL("ucrtbase")

    def open_to_read(self, path: Path) -> BinaryIO:
        return _opened("CreateFileW", os.fspath(path), _READ, _SHARE_ALL, 0, _OPEN_EXISTING, 0, 0)

    def read_at(self, file: BinaryIO, offset: int, length: int) -> bytes:
        with self._seeking:
            file.seek(offset)
            return file.read(min(length, 1 << 30))

    def map_file(self, file: BinaryIO, size: int, trusts_root: bool = False) -> memoryview | None:
        """The mapping keeps a handle that shares no writing, which keeps all writers out."""
        how = msvcrt.get_osfhandle(file.fileno()), _READ, _SHARE_ALL & ~_SHARE_WRITE, 0
        try:
            with _opened("ReOpenFile", *how) as guarded:
                return memoryview(mmap.mmap(guarded.fileno(), size, access=mmap.ACCESS_READ))
        except (OSError, ValueError):  # a writer has it open, or has just shortened it
            return None

    def try_lock(self, descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def replace(self, source: Path, target: Path, spare: Path) -> None:
        """A file that is open or mapped cannot be replaced, but it can be moved away."""
        try:
            source.replace(target)
        except PermissionError:
            if not target.is_file() or not os.access(target, os.W_OK):
                raise
            target.rename(spare)
            try:
                source.replace(target)
            except OSError:
                spare.rename(target)
                raise
            with contextlib.suppress(OSError):
                spare.unlink()

    def writers_of(self, file: BinaryIO | Path) -> Writers:
        return acl.writers_in(_security_descriptor(file), _user())

    def make_folder(self, path: Path, private: bool) -> None:
        """Those who can read the folder above can read this one. For a private one, that is the
        user's own profile."""
        path.mkdir()
        if stricter := acl.read_only_for_others(_security_descriptor(path), _user()):
            _call("SetFileSecurityW", os.fspath(path), _LIST, stricter, library="advapi32")

    def state_of(self, file: BinaryIO) -> FileState:
        """Python's `st_ctime` is the time of creation here."""
        times = (ctypes.c_int64 * 5)()
        handle = msvcrt.get_osfhandle(file.fileno())
        _call("GetFileInformationByHandleEx", handle, 0, times, ctypes.sizeof(times))
        changed = ((times[3] or times[2]) - _EPOCH) * 100  # FAT has only the time of writing
        return super().state_of(file)._replace(changed_ns=changed)

    def boot(self) -> str:
        """The minute of the start. If the clock is set later, files are hashed once more."""
        return str(int(time.time() - _call("GetTickCount64", result=ctypes.c_uint64) / 1000) // 64)
