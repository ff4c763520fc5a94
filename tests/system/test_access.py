"""Who may write to the cache: Windows' descriptors on any system, and this system's real files."""

import struct
import sys

import pytest

from onnxjit.system import host
from onnxjit.system.acl import read_only_for_others, writers_in

ME, OTHER = "S-1-5-21-1-2-3-1001", "S-1-5-21-1-2-3-1002"
SYSTEM, ADMINISTRATORS, USERS, SIGNED_IN = "S-1-5-18", "S-1-5-32-544", "S-1-5-32-545", "S-1-5-11"
ALLOW, DENY = 0, 1
FULL, MODIFY, READ = 0x1F01FF, 0x1301BF, 0x1200A9
INHERITED, FOR_CHILDREN = 0x13, 0x1B


def identifier(text):
    revision, authority, *parts = map(int, text.split("-")[1:])
    return struct.pack(f"<BB6s{len(parts)}I", revision, len(parts), authority.to_bytes(6), *parts)


def descriptor(entries, owner=ME, control=0x8004):
    """Each entry is a type, flags, rights and an account."""
    body = b"".join(
        struct.pack("<BBHI", kind, flags, 8 + len(identifier(who)), rights) + identifier(who)
        for kind, flags, rights, who in entries or ()
    )
    listed = struct.pack("<BxHH2x", 2, 8 + len(body), len(entries or ())) + body
    named = identifier(owner) if owner else b""
    at = 0 if entries is None else 20 + len(named)
    return struct.pack("<BxHIIII", 1, control, 20 * bool(owner), 0, 0, at) + named + listed


PROFILE = [(ALLOW, INHERITED, FULL, x) for x in (SYSTEM, ADMINISTRATORS, ME)]
DRIVE = [
    *PROFILE[:2],
    (ALLOW, INHERITED, READ, USERS),
    (ALLOW, 0x10, MODIFY, SIGNED_IN),
    (ALLOW, FOR_CHILDREN, 0xE0010000, SIGNED_IN),
]
"""What a folder inherits from the top of the system's drive."""


@pytest.mark.parametrize(
    ("entries", "others"),
    [
        (PROFILE, False),
        ([], False),
        ([*PROFILE, (ALLOW, 0, READ, USERS), (DENY, 0, FULL, OTHER)], False),
        ([(ALLOW, 3, FULL, "S-1-3-4"), (ALLOW, FOR_CHILDREN, FULL, OTHER)], False),
        (DRIVE, True),
        (None, True),
        *(([*PROFILE, (ALLOW, 0, 1 << bit, OTHER)], True) for bit in (1, 2, 6, 16, 18, 19, 28, 30)),
    ],
)
def test_who_may_write(entries, others):
    assert writers_in(descriptor(entries), ME) == (False, others)


def test_the_owner():
    owners = ME, SYSTEM, ADMINISTRATORS, OTHER
    assert [writers_in(descriptor(PROFILE, x), ME).owner for x in owners] == [0, 0, 0, 1]


def test_a_new_folder_keeps_its_readers_and_has_one_writer():
    expected = [
        *((ALLOW, 3, FULL, x) for x in (SYSTEM, ADMINISTRATORS)),
        (ALLOW, 3, READ, USERS),
        (ALLOW, 0, 0x1201B9, SIGNED_IN),
        (ALLOW, 0xB, 0xA0000000, SIGNED_IN),
        (ALLOW, 3, FULL, ME),
    ]
    assert read_only_for_others(descriptor(DRIVE), ME) == descriptor(expected, None, 0x9004)
    assert read_only_for_others(descriptor(PROFILE), ME) is None


def let_everyone_write(path):
    if sys.platform != "win32":
        return path.chmod(0o777)
    import ctypes

    everyone = descriptor([(ALLOW, 3, FULL, "S-1-1-0")])
    assert ctypes.WinDLL("advapi32").SetFileSecurityW(str(path), 4, everyone)


def test_real_files_and_folders(tmp_path):
    let_everyone_write(tmp_path)
    assert host.writers_of(tmp_path) == (False, True)
    host.make_folder(folder := tmp_path / "plans", private=False)
    (path := folder / "file").touch(0o644)
    with path.open("rb") as file:
        assert host.writers_of(folder) == host.writers_of(file) == (False, False)
        let_everyone_write(path)
        assert host.writers_of(file) == (False, True)
