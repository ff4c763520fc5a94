"""Writes an ELF shared object. Its addresses equal its offsets in the file.

It has three segments: tables and constants, code, and data. The only relocations are those of the
imported functions. The section headers are for linkers, which clients are built with.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from onnxjit.devices.cpu import relocations
from onnxjit.devices.cpu.levels import X86
from onnxjit.export.formats.contents import Contents, padded
from onnxjit.export.library.state import STATE_BYTES

NAMES = "libonnxruntime.so.1", "libonnxruntime.so"

_NEEDED = "libc.so.6", "libm.so.6", "libpthread.so.0", "libdl.so.2"
_VERSIONS = [f"VERS_1.{minor}.{patch}" for minor in range(1, 64) for patch in range(6)]
"""A client asks for the version that it was linked with. The loader only checks that the library
defines that, and then takes a symbol that has none."""

_HEADER, _SEGMENT = struct.Struct("<4s5B7xHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBxHQQ")
_GLOBAL_FUNCTION = 0x12
_SEGMENTS = 5


class _Kind(NamedTuple):
    type: int
    flags: int = 2
    link: str = ""
    entry_size: int = 0
    tag: int = 0
    """The entry of the dynamic section that has its address."""


_SECTIONS = {
    ".hash": _Kind(5, link=".dynsym", entry_size=4, tag=4),
    ".dynsym": _Kind(11, link=".dynstr", entry_size=24, tag=6),
    ".dynstr": _Kind(3, tag=5),
    ".gnu.version": _Kind(0x6FFFFFFF, link=".dynsym", entry_size=2, tag=0x6FFFFFF0),
    ".gnu.version_d": _Kind(0x6FFFFFFD, link=".dynstr", tag=0x6FFFFFFC),
    ".rela.dyn": _Kind(4, link=".dynsym", entry_size=24, tag=7),
    ".rodata": _Kind(1),
    ".text": _Kind(1, flags=6),
    ".dynamic": _Kind(6, flags=3, link=".dynstr", entry_size=16),
    ".got": _Kind(1, flags=3),
}
_DT_NEEDED, _DT_RELASZ, _DT_RELAENT, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 8, 9, 10, 11, 14
_DT_FLAGS_1, _NEVER_UNLOADED, _DT_VERDEFNUM = 0x6FFFFFFB, 8, 0x6FFFFFFD


def _hash(name: str) -> int:
    total = 0
    for byte in name.encode():
        total = (total << 4) + byte
        total = (total ^ total >> 24 & 0xF0) & 0x0FFFFFFF
    return total


def write(contents: Contents, machine: str) -> dict[str, bytes]:
    return dict.fromkeys(NAMES, _File(contents, machine == X86).content())


class _File:
    def __init__(self, contents: Contents, is_x86: bool) -> None:
        self._contents, self._is_x86, self._page = contents, is_x86, 1 << (12 if is_x86 else 16)
        self._imports, exports = contents.module.imports, list(contents.module.exports)
        self._symbols, self._versions = [*self._imports, *exports], [NAMES[0], *_VERSIONS]
        names = "", *_NEEDED, *self._symbols, *self._versions, *_SECTIONS, ".bss"
        self._strings = b"".join(name.encode() + b"\0" for name in names)

    def _name(self, name: str) -> int:
        return self._strings.index(b"\0%s\0" % name.encode()) + 1

    def content(self) -> bytes:
        """No section's size depends on an address, so a first pass finds those."""
        at, end = {}, _HEADER.size + _SEGMENTS * _SEGMENT.size
        for name, body in self._bodies(dict.fromkeys((*_SECTIONS, ".bss"), 0)).items():
            at[name] = end + -end % (self._page if name in (".text", ".dynamic") else 8)
            end = at[name] + len(body)
        at[".bss"] = end + -end % 128
        file, bodies = bytearray(), self._bodies(at)
        for name, body in bodies.items():
            file += bytes(at[name] - len(file)) + body
        headers = self._headers(at, bodies, len(file))
        file[: len(headers)] = headers
        return padded(bytes(file), 8) + self._section_headers(at, bodies)

    def _bodies(self, at: dict[str, int]) -> dict[str, bytes]:
        slots = {name: at[".got"] + 8 * n for n, name in enumerate(self._imports)}
        code, exports = self._contents.code(at[".text"], at[".rodata"], at[".bss"], slots)
        count, text = len(self._symbols) + 1, list(_SECTIONS).index(".text") + 1
        symbols = (
            _SYMBOL.pack(
                self._name(x), _GLOBAL_FUNCTION, text * (x in exports), exports.get(x, 0), 0
            )
            for x in self._symbols
        )
        versions = (
            struct.pack(
                "<4H5I", 1, n == 1, n, 1, _hash(x), 20, 28 * (x != _VERSIONS[-1]), self._name(x), 0
            )
            for n, x in enumerate(self._versions, 1)
        )
        kind = 6 if self._is_x86 else 1025  # GLOB_DAT
        fixes = (struct.pack("<QIIq", x, kind, n, 0) for n, x in enumerate(slots.values(), 1))
        dynamic = [(_DT_NEEDED, self._name(name)) for name in _NEEDED]
        dynamic += ((x.tag, at[name]) for name, x in _SECTIONS.items() if x.tag)
        dynamic += (_DT_SONAME, self._name(NAMES[0])), (_DT_FLAGS_1, _NEVER_UNLOADED)
        dynamic += (_DT_RELASZ, 24 * len(slots)), (_DT_RELAENT, 24), (_DT_SYMENT, 24)
        dynamic += (_DT_STRSZ, len(self._strings)), (_DT_VERDEFNUM, len(self._versions)), (0, 0)
        one_chain = 1, count, count - 1, 0, *range(count - 1)
        return {
            ".hash": struct.pack(f"<{len(one_chain)}I", *one_chain),
            ".dynsym": bytes(_SYMBOL.size) + b"".join(symbols),
            ".dynstr": self._strings,
            ".gnu.version": b"\0\0" + b"\1\0" * len(self._symbols),
            ".gnu.version_d": b"".join(versions),
            ".rela.dyn": b"".join(fixes),
            ".rodata": self._contents.constants,
            ".text": code,
            ".dynamic": b"".join(struct.pack("<qQ", *pair) for pair in dynamic),
            ".got": bytes(8 * len(slots)),
        }

    def _headers(self, at: dict[str, int], bodies: dict[str, bytes], end: int) -> bytes:
        def segment(kind: int, flags: int, start: int, size: int, zeros: int = 0) -> bytes:
            alignment = self._page if kind == 1 else 8
            return _SEGMENT.pack(kind, flags, start, start, start, size, size + zeros, alignment)

        data, machine = at[".dynamic"], relocations.X86_64 if self._is_x86 else relocations.AARCH64
        identity = b"\x7fELF", 2, 1, 1, 0, 0, 3, machine, 1
        tables = 0, _HEADER.size, end + -end % 8, 0, _HEADER.size, _SEGMENT.size, _SEGMENTS
        sections = _SECTION.size, len(_SECTIONS) + 2, list(_SECTIONS).index(".dynstr") + 1
        return b"".join(
            [
                _HEADER.pack(*identity, *tables, *sections),
                segment(1, 4, 0, at[".rodata"] + len(bodies[".rodata"])),
                segment(1, 5, at[".text"], len(bodies[".text"])),
                segment(1, 6, data, end - data, at[".bss"] + STATE_BYTES - end),
                segment(2, 6, data, len(bodies[".dynamic"])),
                segment(0x6474E551, 6, 0, 0),  # the stack is not executable
            ]
        )

    def _section_headers(self, at: dict[str, int], bodies: dict[str, bytes]) -> bytes:
        numbers = {name: number for number, name in enumerate(("", *_SECTIONS))}
        infos, rows = {".dynsym": 1, ".gnu.version_d": len(self._versions)}, [bytes(_SECTION.size)]
        for name, kind in (_SECTIONS | {".bss": _Kind(8, flags=3)}).items():
            span = at[name], at[name], len(bodies[name]) if name in bodies else STATE_BYTES
            links = numbers[kind.link], infos.get(name, 0), 8, kind.entry_size
            rows.append(_SECTION.pack(self._name(name), kind.type, kind.flags, *span, *links))
        return b"".join(rows)
