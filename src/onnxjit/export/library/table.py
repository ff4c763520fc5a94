"""`OrtGetApiBase`, which fills the table, and the library's code as one module."""

from __future__ import annotations

import importlib
from typing import NamedTuple

import onnxjit
from onnxjit.compiler.dtypes import U64
from onnxjit.compiler.kernels.cpu.interpreter import interpreter
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.render import llvm
from onnxjit.compiler.target import Target, describe
from onnxjit.devices.cpu.levels import Platform
from onnxjit.export.library import memory, messages, names, workspaces
from onnxjit.export.library.entries import ENTRIES, does_nothing, entry, not_implemented
from onnxjit.export.library.language import Chars, Int, Native, Unit, Words, Writer
from onnxjit.export.library.processor import pick_level
from onnxjit.export.library.recognition import cut_to_folder
from onnxjit.export.library.state import TABLE_WORDS, area, locked, state
from onnxjit.export.library.systems import system_of

for _module in ("bindings", "sessions"):  # they register the entries, with all that they import
    importlib.import_module(f"onnxjit.export.library.{_module}")

_APPEND = "OrtSessionOptionsAppendExecutionProvider_"
_OTHER_PROVIDERS = ("CUDA", "Tensorrt", "DML", "CoreML")
"""Programs that can use these name their functions, and would not start without them."""


class Module(NamedTuple):
    source: str
    target: Target
    texts: bytes
    imports: list[str]
    exports: dict[str, str]
    """The symbol in the source of each function that clients call by name."""


@entry("GetBuildInfoString")
def _get_build_info(f: Writer) -> str:
    return f"onnxjit {onnxjit.__version__}, exported for {f.unit.platform}"


@Native
def _get_api(f: Writer, version: Int) -> Value:
    """One table serves every version. As in ONNX Runtime, a later one gets null."""
    return ((version - 1).bits(U64) < names.VERSION).select(area(f, "table").at, 0)


@Native
def _get_version(f: Writer) -> str:
    return names.RELEASE


@Native
def _set_up(f: Writer) -> None:
    """The table is filled here, so that the system's loader has nothing to relocate."""
    base, table, folder = area(f, "base"), area(f, "table"), Chars(area(f, "folder").at)
    base[0], base[1], state(f).level = _get_api, _get_version, pick_level(f)
    for index, name in enumerate(names.NAMES):
        table[index] = ENTRIES.get(name) or not_implemented(name)
    later = not_implemented(f"A function that follows {names.NAMES[-1]} in the table")
    for later_index in f.range(len(names.NAMES), TABLE_WORDS):
        table[later_index] = later
    for part in (messages, memory, workspaces):
        part.set_up(f)
    system_of(f).own_path(f, f.word(_get_api), folder)
    cut_to_folder(f, folder)


@Native
def _get_api_base(f: Writer) -> Words:
    with locked(own := state(f)), f.when(own.is_ready.eq(0)):
        _set_up(f)
        own.is_ready = True
    return area(f, "base")


def module_for(platform: Platform, math: tuple[str, ...]) -> Module:
    """It has only the instructions that every processor of its architecture has."""
    assert ENTRIES.keys() <= set(names.NAMES), ENTRIES.keys() - set(names.NAMES)
    unit, target = Unit(platform, math), describe(platform.triple, "", "")
    public = {"OrtGetApiBase": _get_api_base, f"{_APPEND}CPU": does_nothing}
    public |= {_APPEND + name: not_implemented(_APPEND + name) for name in _OTHER_PROVIDERS}
    exports = {name: unit.need(function) for name, function in public.items()}
    source = llvm.render([*interpreter(), *unit.functions.values()], target)
    return Module(source, target, bytes(unit.texts.content), sorted(unit.imports), exports)
