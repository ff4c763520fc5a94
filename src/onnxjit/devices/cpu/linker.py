"""Links relocatable objects into executable memory.

On x86-64 Linux that takes a page of code, and spares a plan LLVM's memory. Elsewhere MCJIT does it.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.devices.cpu.memory import map_pages, start_of
from onnxjit.errors import Fail

_SYMBOL_TABLE, _RELOCATIONS, _ZEROS = 2, 4, 8
_ALLOCATED = 2
_X86_64 = 62
_PC_RELATIVE = (2, 4)  # R_X86_64_PC32, and R_X86_64_PLT32, which is the same within one image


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
        self.undefined = [name for name, section, _ in self.symbols if name and not section]

    def body(self, section: _Section) -> bytes:
        if section.type == _ZEROS:
            return bytes(section.size)
        return self._code[section.offset : section.offset + section.size]


def link(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    if not objects:
        return Image([], None)
    if objects[0].startswith(b"\x7fELF"):
        parsed = list(map(_Elf, objects))
        # LLVM calls a library in place of an instruction that is missing.
        if missing := sorted({name for elf in parsed for name in elf.undefined}):
            raise Fail(f"This processor lacks instructions that kernels need, for {missing}.")
        if parsed[0].machine == _X86_64:
            return _map(parsed, symbols)
    return link_with_llvm(objects, symbols)


def _map(objects: Sequence[_Elf], symbols: Sequence[Sequence[str]]) -> Image:
    content = bytearray()
    offsets = [_append(content, elf) for elf in objects]
    pages = map_pages(len(content))
    pages.write(content)
    start, libc = start_of(pages), ctypes.CDLL(None, use_errno=True)
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(content)), protection):
        raise Fail(f"This system forbids running generated code (errno {ctypes.get_errno()}).")
    pairs = zip(offsets, symbols, strict=True)
    return Image([{name: start + found[name] for name in names} for found, names in pairs], pages)


def _append(image: bytearray, elf: _Elf) -> dict[str, int]:
    """Adds an object to a position-independent image, and returns its symbols' offsets."""
    starts: dict[int, int] = {}
    for index, section in enumerate(elf.sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 64))
            starts[index] = len(image)
            image += elf.body(section)
    for section in elf.sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", elf.body(section)):
                if kind not in _PC_RELATIVE:
                    raise Fail(f"Cannot link a kernel with relocation {kind}. Please report this.")
                (_, home, place), here = elf.symbols[symbol], starts[section.info] + offset
                struct.pack_into("<i", image, here, starts[home] + place + addend - here)
    return {name: starts[home] + place for name, home, place in elf.symbols if home in starts}


def link_with_llvm(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    """Links through MCJIT. Each object gets its own engine, since all name their kernel alike."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engines, addresses = [], []
    for code, names in zip(objects, symbols, strict=True):
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        engines.append(engine)
        addresses.append({name: engine.get_function_address(name) for name in names})
    return Image(addresses, engines)
