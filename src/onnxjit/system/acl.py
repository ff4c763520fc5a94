"""Reads and edits Windows' security descriptors, as bytes in their self-relative form."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

from onnxjit.system.base import Writers

_ADMINISTRATORS = ("S-1-5-18", "S-1-5-32-544")
"""The system's account, and the group that owns what an elevated process makes."""

_THE_OWNER = ("S-1-3-0", "S-1-3-4")
"""CREATOR OWNER and OWNER RIGHTS, which stand for whoever owns the file."""

_HEADER = struct.Struct("<BxHI8xI")
"""The revision, the control flags, and the offsets of the owner and of the access control list."""
_HAS_LIST, _PROTECTED, _SELF_RELATIVE = 0x4, 0x1000, 0x8000

_LIST = struct.Struct("<BxHH2x")
"""The revision, the size, and the number of entries."""

_ENTRY = struct.Struct("<BBHI")
"""The type, the flags, the size and the rights. In the usual types, an account follows."""
_ALLOWED, _ALLOWED_ON_CONDITION, _DENIALS = 0, 9, (1, 6, 10, 12)
_ALSO_FOR_CHILDREN, _ONLY_FOR_CHILDREN, _INHERITED = 0x03, 0x08, 0x10

_FULL = 0x1F01FF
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


def _list_of(descriptor: bytes) -> tuple[int, int, int]:
    """The list's revision, its number of entries, and the offset of the first."""
    *_, start = _HEADER.unpack_from(descriptor)
    revision, _, count = _LIST.unpack_from(descriptor, start)
    return revision, count, start + _LIST.size


def _entries(descriptor: bytes, user: str) -> Iterator[_Entry]:
    """A denial is not weighed against a grant, so a grant that it cancels still counts."""
    _, count, offset = _list_of(descriptor)
    for _ in range(count):
        kind, flags, size, rights = _ENTRY.unpack_from(descriptor, offset)
        is_usual = kind in (_ALLOWED, _ALLOWED_ON_CONDITION)
        account = account_at(descriptor, offset + _ENTRY.size) if is_usual else ""
        is_trusted = kind in _DENIALS or account in (user, *_ADMINISTRATORS, *_THE_OWNER)
        yield _Entry(offset, kind, flags, size, rights, bool(rights & _WRITING) and not is_trusted)
        offset += size


def _has_list(descriptor: bytes) -> bool:
    """Without a list, as on a FAT drive, everyone has every right."""
    _, control, _, start = _HEADER.unpack_from(descriptor)
    return bool(control & _HAS_LIST and start)


def writers_in(descriptor: bytes, user: str) -> Writers:
    _, _, owner, _ = _HEADER.unpack_from(descriptor)
    is_ours = owner and account_at(descriptor, owner) in (user, *_ADMINISTRATORS)
    is_shared = not _has_list(descriptor) or any(
        x.lets_others_write and not x.flags & _ONLY_FOR_CHILDREN for x in _entries(descriptor, user)
    )
    return Writers(owner=not is_ours, others=is_shared)


def _identifier(account: str) -> bytes:
    revision, authority, *parts = map(int, account.split("-")[1:])
    return struct.pack(f"<BB6s{len(parts)}I", revision, len(parts), authority.to_bytes(6), *parts)


def read_only_for_others(descriptor: bytes, user: str) -> bytes | None:
    """A folder's list without other users' rights to write, or None if they have none.

    It no longer inherits, since the folder above would grant them again. The user gets an entry
    of their own, since they may have been writing as one of a group.
    """
    entries = list(_entries(descriptor, user)) if _has_list(descriptor) else []
    if not any(entry.lets_others_write for entry in entries):
        return None
    listed = b""
    for offset, kind, flags, size, rights, lets_others_write in entries:
        if lets_others_write:
            reading = _GENERIC_READ_AND_EXECUTE if rights & _GENERIC_ALL else 0
            rights = rights & ~_WRITING | reading
        listed += _ENTRY.pack(kind, flags & ~_INHERITED, size, rights)
        listed += descriptor[offset + _ENTRY.size : offset + size]
    own = _identifier(user)
    listed += _ENTRY.pack(_ALLOWED, _ALSO_FOR_CHILDREN, _ENTRY.size + len(own), _FULL) + own
    control, revision = _SELF_RELATIVE | _PROTECTED | _HAS_LIST, _list_of(descriptor)[0]
    header = _HEADER.pack(1, control, 0, _HEADER.size)
    return header + _LIST.pack(revision, _LIST.size + len(listed), len(entries) + 1) + listed
