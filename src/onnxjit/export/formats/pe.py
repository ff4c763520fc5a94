"""Writes a DLL for x86-64. Its addresses equal its offsets in the file.

It has three sections: constants with the tables of imports and exports, code, and data.
"""

from __future__ import annotations

import itertools
import struct

from onnxjit.export.formats.contents import PAGE, Contents, padded
from onnxjit.export.library.language import Blob
from onnxjit.export.library.state import STATE_BYTES

NAME = "onnxruntime.dll"

_AMD64, _EXECUTABLE_LARGE_DLL, _CONSOLE = 0x8664, 0x2022, 3
_MOVES_AND_HAS_NO_EXECUTABLE_DATA = 0x160
_CONSTANTS, _CODE, _DATA = 0x40000040, 0x60000020, 0xC0000040
_EXPORTS, _IMPORTS, _RELOCATIONS, _ADDRESSES = 0, 1, 5, 12


def write(contents: Contents, machine: str) -> dict[str, bytes]:
    """No section's size depends on an address, so a first pass finds those."""
    code_at = PAGE + len(padded(_sections(contents, 0, 0)[0][0], PAGE))
    data_at = code_at + contents.code_size + -contents.code_size % PAGE
    bodies, tables = _sections(contents, code_at, data_at)
    sizes = len(bodies[0]), len(bodies[1]), len(bodies[2]) + STATE_BYTES
    bodies, end = [padded(body, PAGE) for body in bodies], data_at + sizes[2]
    header = b"MZ".ljust(60, b"\0") + struct.pack("<I4s", 64, b"PE\0\0")
    header += struct.pack("<HH12xHH", _AMD64, 3, 240, _EXECUTABLE_LARGE_DLL)
    header += struct.pack("<H2x5I", 0x20B, len(bodies[1]), len(bodies[0]), 0, 0, code_at)
    header += struct.pack("<QII6H4x", 0x180000000, PAGE, PAGE, 6, 0, 0, 0, 6, 0)
    header += struct.pack(
        "<II4xHH", end + -end % PAGE, PAGE, _CONSOLE, _MOVES_AND_HAS_NO_EXECUTABLE_DATA
    )
    header += struct.pack("<4Q4xI", 1 << 20, PAGE, 1 << 20, PAGE, 16)
    header += b"".join(struct.pack("<II", *tables.get(n, (0, 0))) for n in range(16))
    places = (b".rdata", PAGE, _CONSTANTS), (b".text", code_at, _CODE), (b".data", data_at, _DATA)
    for (name, at, flags), body, size in zip(places, bodies, sizes, strict=True):
        header += struct.pack("<8s4I12xI", name, size, at, len(body), at, flags)
    return {NAME: padded(header, PAGE) + b"".join(bodies)}


def _sections(
    contents: Contents, code_at: int, data_at: int
) -> tuple[list[bytes], dict[int, tuple[int, int]]]:
    """The three bodies, and the address and size of each table."""
    blob, slots, data, descriptors = Blob(), dict[str, int](), b"", b""

    def add(item: bytes | str) -> int:
        return PAGE + blob.add(item)

    def table(item: bytes) -> tuple[int, int]:
        return add(item), len(item)

    constants = add(contents.constants)
    for library, is_own in (("kernel32.dll", str.isupper), ("ucrtbase.dll", str.islower)):
        names = [name for name in contents.module.imports if is_own(name[0])]
        wanted = struct.pack(f"<{len(names)}Q8x", *(add(f"\0\0{name}") for name in names))
        slots |= {name: data_at + len(data) + 8 * n for n, name in enumerate(names)}
        descriptors += struct.pack("<I8xII", add(wanted), add(library), data_at + len(data))
        data += wanted
    data = padded(data, 128)
    code, exports = contents.code(code_at, constants, data_at + len(data), slots)
    tables = {
        _EXPORTS: table(_export_table(exports, PAGE + len(blob.content))),
        _IMPORTS: table(descriptors + bytes(20)),
        _RELOCATIONS: table(struct.pack("<II4x", PAGE, 12)),  # one that changes nothing
        _ADDRESSES: (data_at, len(data)),
    }
    return [bytes(blob.content), code, data], tables


def _export_table(exports: dict[str, int], start: int) -> bytes:
    """GNU's linker wants it in one piece. As in ONNX Runtime, `OrtGetApiBase` has the ordinal 1."""
    names, count = sorted(exports), len(exports)
    texts = [name.encode() + b"\0" for name in (NAME, *names)]
    own, *others, _ = itertools.accumulate(map(len, texts), initial=start + 40 + 10 * count)
    lists = (start + 40 + 4 * count * n for n in range(3))
    head = struct.pack("<12x7I", own, 1, count, count, *lists)
    rows = *map(exports.get, names), *others, *range(count)
    return head + struct.pack(f"<{2 * count}I{count}H", *rows) + b"".join(texts)
