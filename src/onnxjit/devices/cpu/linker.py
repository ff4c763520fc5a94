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
    addresses: list[dict[str, int]]
    """For each object, where the symbols that were asked for are."""
    owner: object
    """The code is there for as long as this is."""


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


def link(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    if not objects:
        return Image([], None)
    if all(o[:4] == b"\x7fELF" and struct.unpack_from("<H", o, 18)[0] == _X86_64 for o in objects):
        return _map(objects, symbols)
    return link_with_llvm(objects, symbols)


def _map(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    content = bytearray()
    offsets = [_append(content, code) for code in objects]
    pages = map_pages(len(content))
    pages.write(content)
    start, libc = start_of(pages), ctypes.CDLL(None, use_errno=True)
    protection = mmap.PROT_READ | mmap.PROT_EXEC
    if libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(len(content)), protection):
        raise Fail(f"This system forbids running generated code (errno {ctypes.get_errno()}).")
    pairs = zip(offsets, symbols, strict=True)
    return Image([{name: start + found[name] for name in names} for found, names in pairs], pages)


def _append(image: bytearray, code: bytes) -> dict[str, int]:
    """Adds an ELF object to a position-independent image, and returns its symbols' offsets."""
    (table,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
    headers = struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count])
    sections = [_Section(*header) for header in headers]

    def body(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    starts: dict[int, int] = {}
    for index, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 64))
            starts[index] = len(image)
            image += bytes(section.size) if section.type == _ZEROS else body(section)

    symbols = next(section for section in sections if section.type == _SYMBOL_TABLE)
    names = body(sections[symbols.link])
    places = [
        (names[name : names.index(0, name)].decode(), starts[home] + at if home in starts else None)
        for name, _, _, home, at, _ in struct.iter_unpack("<IBBHQQ", body(symbols))
    ]
    for section in sections:
        if section.type != _RELOCATIONS or section.info not in starts:
            continue
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", body(section)):
            (name, target), here = places[symbol], starts[section.info] + offset
            if target is None or kind not in _PC_RELATIVE:
                raise Fail(
                    f"A kernel needs {name!r} from outside (relocation {kind}), which this "
                    "processor may lack an instruction for. Please report this."
                )
            struct.pack_into("<i", image, here, target + addend - here)
    return {name: place for name, place in places if place is not None}


def link_with_llvm(objects: Sequence[bytes], symbols: Sequence[Sequence[str]]) -> Image:
    """Each object gets its own engine, since they all name their kernel alike."""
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
