"""Gets and sets the security descriptors of files."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import functools
import msvcrt
import os
from pathlib import Path
from typing import BinaryIO

from onnxjit.system.access import acl
from onnxjit.system.access.writers import Writers

LET_READ = STOP_WRITING = "icacls"

_OWNER, _LIST = 1, 4
_TOKEN_USER, _THIS_TOKEN = 1, ctypes.c_void_p(-4)
_LARGEST_DESCRIPTOR = (1 << 16) + 256
"""A list has at most 64 KB, and the header and the owner come on top."""

_advapi = ctypes.WinDLL("advapi32", use_last_error=True)


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


@functools.cache
def _user() -> str:
    record = (ctypes.c_size_t * 32)()  # it starts with the address of the identifier within it
    sizes = ctypes.sizeof(record), ctypes.byref(ctypes.c_uint32())
    _check(_advapi.GetTokenInformation(_THIS_TOKEN, _TOKEN_USER, record, *sizes))
    return acl.account_at(bytes(record), record[0] - ctypes.addressof(record))


def _descriptor_of(file: BinaryIO | Path) -> bytes:
    content = ctypes.create_string_buffer(_LARGEST_DESCRIPTOR)
    asked = _OWNER | _LIST, content, len(content), ctypes.byref(ctypes.c_uint32())
    if isinstance(file, Path):
        _check(_advapi.GetFileSecurityW(os.fspath(file), *asked))
    else:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        _check(_advapi.GetKernelObjectSecurity(handle, *asked))
    return content.raw


def writers_of(file: BinaryIO | Path) -> Writers:
    return acl.writers_in(_descriptor_of(file), _user())


def make_folder(path: Path, private: bool) -> None:
    """Makes a folder that no other user can write to. Those who can read the folder above can read
    it, which for a private one is the user's own profile."""
    path.mkdir()
    if stricter := acl.read_only_for_others(_descriptor_of(path), _user()):
        _check(_advapi.SetFileSecurityW(os.fspath(path), _LIST, stricter))
