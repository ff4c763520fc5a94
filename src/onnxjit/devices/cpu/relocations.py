"""The relocations that LLVM leaves in position-independent ELF objects, for x86-64 and AArch64."""

from __future__ import annotations

import struct

from onnxjit.errors import Fail

X86_64, AARCH64 = 62, 183

_RELATIVE = {(X86_64, 2), (X86_64, 4), (AARCH64, 261), (AARCH64, 314)}
"""PC32 and PLT32, which are the same within one image."""

_PAGE, _BRANCHES = 275, (282, 283)
_OFFSETS_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
"""For an addition and for each size of access, by how many bits the instruction scales it."""


def apply(image: bytearray, machine: int, kind: int, here: int, target: int) -> None:
    """Makes the bytes at `here` refer to `target`. The image will start on a page."""
    if (machine, kind) in _RELATIVE:
        struct.pack_into("<i", image, here, target - here)
        return
    if machine == AARCH64 and kind == _PAGE:
        pages = (target >> 12) - (here >> 12)
        field = (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif machine == AARCH64 and kind in _OFFSETS_IN_PAGE:
        field = (target & 0xFFF) >> _OFFSETS_IN_PAGE[kind] << 10
    elif machine == AARCH64 and kind in _BRANCHES:
        field = (target - here) >> 2 & 0x3FFFFFF
    else:
        raise Fail(f"Cannot link a kernel with relocation {kind}. Please report this.")
    struct.pack_into("<I", image, here, struct.unpack_from("<I", image, here)[0] | field)
