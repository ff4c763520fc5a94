"""Writes the accessors through which a kernel reaches an array, by an offset in bytes.

An array has one element type in WGSL, so it gets the widest that serves all its accessors. Threads
may write to neighbouring bytes at once, and `merge` then changes its part of a word atomically.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

READS = frozenset(("load", "load4"))

_HEADS = {
    "load": "(at: u32) -> u32",
    "load4": "(at: u32) -> vec4<u32>",
    "store": "(at: u32, x: u32)",
    "store4": "(at: u32, x: vec4<u32>)",
    "merge": "(at: u32, x: u32, mask: u32)",
    "swap": "(at: u32, x: i32) -> i32",
    "raise": "(at: u32, x: i32) -> i32",
}
_CALL = re.compile(rf"\b({'|'.join(_HEADS)})_(\w+)\(")
_VECTOR, _WORD, _ATOMIC = "vec4<u32>", "u32", "atomic<i32>"


def uses_in(text: str) -> dict[str, frozenset[str]]:
    """The accessors that a kernel calls on each array."""
    uses: dict[str, frozenset[str]] = defaultdict(frozenset)
    for accessor, array in set(_CALL.findall(text)):
        uses[array] |= {accessor}
    return uses


def element_for(uses: Collection[str]) -> str:
    """A write to one component of a vector may write all four, so it takes an array of words."""
    if any(use in ("merge", "swap", "raise") for use in uses):
        return _ATOMIC
    return _VECTOR if "store" not in uses and any(use.endswith("4") for use in uses) else _WORD


def local(name: str, size: int, uses: Collection[str]) -> str:
    """Declares an array of so many bytes in the work-group's memory, with its accessors."""
    element = element_for(uses)
    count = -(-size // (16 if element == _VECTOR else 4))
    declaration = f"var<workgroup> {name}: array<{element}, {count}>;"
    return "\n".join([declaration, *accessors(name, uses, element, [name])])


def accessors(
    name: str, uses: Iterable[str], element: str, pages: Sequence[str], page_bytes: int = 0
) -> list[str]:
    """The accessors of an array that is made of these variables."""
    texts = []
    for use in sorted(uses):
        *others, body = (_body(use, element, page) for page in pages)
        if others:
            cases = "".join(f"if page == {n}u {{ {x} }} else " for n, x in enumerate(others))
            body = f"let page = at / {page_bytes}u; {cases}{{ {body} }}"
        within = f"at % {page_bytes}u" if others else "at"
        texts.append(f"fn {use}_{name}{_HEADS[use]} {{ let i = {within} / 4u; {body} }}")
    return texts


def _body(use: str, element: str, array: str) -> str:
    """The statements for the word with the index `i`."""

    def word(further: int = 0) -> str:
        if element == _VECTOR:
            return f"{array}[i / 4u][i % 4u]"
        return f"{array}[i + {further}u]" if further else f"{array}[i]"

    def read(place: str) -> str:
        return f"bitcast<u32>(atomicLoad(&{place}))" if element == _ATOMIC else place

    def write(place: str, x: str) -> str:
        is_atomic = element == _ATOMIC
        return f"atomicStore(&{place}, bitcast<i32>({x}));" if is_atomic else f"{place} = {x};"

    match use:
        case "load":
            return f"return {read(word())};"
        case "store":
            return write(word(), "x")
        case "load4" if element == _VECTOR:
            return f"return {array}[i / 4u];"
        case "load4":
            return f"return vec4({', '.join(read(word(n)) for n in range(4))});"
        case "store4" if element == _VECTOR:
            return f"{array}[i / 4u] = x;"
        case "store4":
            return " ".join(write(word(n), f"x[{n}]") for n in range(4))
        case "merge":
            return (
                f"let shift = at % 4u * 8u; atomicAnd(&{word()}, bitcast<i32>(~(mask << shift))); "
                f"atomicOr(&{word()}, bitcast<i32>(x << shift));"
            )
    return f"return {'atomicExchange' if use == 'swap' else 'atomicMax'}(&{word()}, x);"
