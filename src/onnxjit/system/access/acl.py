"""Reads and edits Windows' security descriptors, as bytes in their self-relative form."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.system.access.writers import Writers

_ADMINISTRATORS = ("S-1-5-18", "S-1-5-32-544")
"""The system's account, and the group that owns what an elevated process makes."""

_THE_OWNER = ("S-1-3-0", "S-1-3-4")
"""CREATOR OWNER and OWNER RIGHTS, which stand for whoever owns the file."""

_HEADER = struct.Struct("<2xHI8xI")
"""The control flags, and the offsets of the owner and of the access control list."""
_HAS_LIST, _PROTECTED = 0x4, 0x1000

_ENTRY = struct.Struct("<BBHI")
"""The type, the flags, the size and the rights. In the usual types, an account follows."""
_USUAL_GRANTS, _DENIALS = (0, 9), (1, 6, 10, 12)
_ONLY_FOR_CHILDREN, _INHERITED = 0x08, 0x10

_GENERIC_ALL, _GENERIC_WRITE, _GENERIC_READ_AND_EXECUTE = 1 << 28, 1 << 30, 1 << 31 | 1 << 29
_WRITE, _APPEND, _DELETE_CHILD = 0x2, 0x4, 0x40
_DELETE, _CHANGE_PERMISSIONS, _TAKE_OWNERSHIP = 1 << 16, 1 << 18, 1 << 19
_WRITING = _GENERIC_ALL | _GENERIC_WRITE | _WRITE | _APPEND | _DELETE_CHILD
_WRITING |= _DELETE | _CHANGE_PERMISSIONS | _TAKE_OWNERSHIP


class _Entry(NamedTuple):
    offset: int
    type: int
    flags: int
    size: int
    rights: int
    lets_others_write: bool


def account_at(content: bytes, offset: int) -> str:
    """A security identifier in its usual notation, such as `S-1-5-18`."""
    revision, count, authority = struct.unpack_from("<BB6s", content, offset)
    parts = struct.unpack_from(f"<{count}I", content, offset + 8)
    return "-".join(map(str, ("S", revision, int.from_bytes(authority), *parts)))


def _entries(descriptor: bytes, user: str) -> Iterator[_Entry]:
    """A denial is not weighed against a grant, so a grant that it cancels still counts."""
    *_, start = _HEADER.unpack_from(descriptor)
    (count,), offset = struct.unpack_from("<4xH", descriptor, start), start + 8
    for _ in range(count):
        kind, flags, size, rights = _ENTRY.unpack_from(descriptor, offset)
        account = account_at(descriptor, offset + _ENTRY.size) if kind in _USUAL_GRANTS else ""
        is_trusted = kind in _DENIALS or account in (user, *_ADMINISTRATORS, *_THE_OWNER)
        yield _Entry(offset, kind, flags, size, rights, bool(rights & _WRITING) and not is_trusted)
        offset += size


def _has_list(descriptor: bytes) -> bool:
    """Without a list, as on a FAT drive, everyone has every right."""
    control, _, start = _HEADER.unpack_from(descriptor)
    return bool(control & _HAS_LIST and start)


def writers_in(descriptor: bytes, user: str) -> Writers:
    _, owner, _ = _HEADER.unpack_from(descriptor)
    is_ours = owner and account_at(descriptor, owner) in (user, *_ADMINISTRATORS)
    is_shared = not _has_list(descriptor) or any(
        x.lets_others_write and not x.flags & _ONLY_FOR_CHILDREN for x in _entries(descriptor, user)
    )
    return Writers(owner=not is_ours, others=is_shared)


def read_only_for_others(descriptor: bytes, user: str) -> bytes:
    """The descriptor without other users' rights to write, also to the files in a folder. It no
    longer inherits, since the folder above would then grant them again."""
    edited = bytearray(descriptor)
    entries = list(_entries(descriptor, user)) if _has_list(descriptor) else []
    if not any(entry.lets_others_write for entry in entries):
        return descriptor
    struct.pack_into("<H", edited, 2, _HEADER.unpack_from(descriptor)[0] | _PROTECTED)
    for offset, kind, flags, size, rights, lets_others_write in entries:
        if lets_others_write:
            rights = rights & ~_WRITING | (
                _GENERIC_READ_AND_EXECUTE if rights & _GENERIC_ALL else 0
            )
        _ENTRY.pack_into(edited, offset, kind, flags & ~_INHERITED, size, rights)
    return bytes(edited)
