"""Links relocatable objects into executable memory.

They are ELF on every system, with that system's calling convention. So a warm start needs no LLVM.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxjit.devices.cpu import relocations
from onnxjit.errors import Fail
from onnxjit.system import host
from onnxjit.system.base import Pages

_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8
_ALLOCATED = 2


class Image(NamedTuple):
    """Objects that are linked and mapped as executable memory."""

    addresses: list[dict[str, int]]
    """For each object, where the symbols that were asked for are."""
    owner: object
    """The object that keeps the code mapped for as long as it lives."""


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Elf:
    def __init__(self, code: bytes) -> None:
        self._code = code
        self.machine, table, count = struct.unpack_from("<18xH20xQ12xH", code)
        headers = struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count])
        self.sections = [_Section(*header) for header in headers]
        symbols = next(section for section in self.sections if section.type == _SYMBOL_TABLE)
        names = self.body(self.sections[symbols.link])
        self.symbols = [
            (names[name : names.index(0, name)].decode(), section, offset)
            for name, section, offset in struct.iter_unpack("<I2xHQ8x", self.body(symbols))
        ]

    def body(self, section: _Section) -> bytes:
        if section.type == _ZEROS:
            return bytes(section.size)
        return self._code[section.offset : section.offset + section.size]


def link(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    content, offsets = lay_out(objects)
    start, owner = load(content)
    pairs = zip(offsets, symbols, strict=True)
    return Image([{name: start + found[name] for name in names} for found, names in pairs], owner)


def load(content: bytes) -> Pages:
    """Maps an image from `lay_out` as executable memory."""
    try:
        return host.map_code(content) if content else Pages(0, None)
    except OSError as error:
        raise Fail(f"This system forbids running generated code: {error.strerror}.") from error


def lay_out(
    objects: Sequence[bytes], routines: Sequence[bytes] = (), outside: Mapping[str, int] = {}
) -> tuple[bytes, list[dict[str, int]]]:
    """One position-independent image of the objects, and the offsets of each one's symbols.

    They may call the `routines`, each of which may call those before it. The symbols that
    lie `outside` come with their distances from the image's start.
    """
    content, known = bytearray(), dict(outside)
    for code in routines:
        known.update(_append(content, _Elf(code), known))
    offsets = [_append(content, _Elf(code), known) for code in objects]
    return bytes(content), offsets


def _append(image: bytearray, elf: _Elf, known: Mapping[str, int]) -> dict[str, int]:
    """Adds an object to the image, and returns its symbols' offsets."""
    # LLVM calls a library in place of an instruction that is missing.
    if missing := [x for x, home, _ in elf.symbols if x and not home and x not in known]:
        raise Fail(f"This processor lacks instructions that kernels need, for {missing}.")
    starts: dict[int, int] = {}
    for index, section in enumerate(elf.sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 64))
            starts[index] = len(image)
            image += elf.body(section)
    for section in elf.sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", elf.body(section)):
                (name, home, place), here = elf.symbols[symbol], starts[section.info] + offset
                target = starts[home] + place if home else known[name]
                relocations.apply(image, elf.machine, kind, here, target + addend)
    return {name: starts[home] + place for name, home, place in elf.symbols if home in starts}
