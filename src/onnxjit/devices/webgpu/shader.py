"""Completes a rendered kernel to a shader, for the way in which its operands lie in memory.

Binding 0 is a block of arguments. Its first vector has the dispatch's first work-group, its phase,
and the two constants that the shader compiler must not know. The kernel's int64s follow.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxjit.devices.webgpu import views
from onnxjit.plan.records import Signature

HEADER_WORDS = 2
HIDDEN_CONSTANTS = 0x7FFFFFFF << 32
"""The header's second word."""

_CANARY = """
  var rounds = 0u;
  loop {{ if rounds >= zero + 4u {{ break; }} rounds++; }}
  if rounds != 4u {{ store_{}(0u, 1u); }}"""
"""Older llvmpipes end all loops after one round once a thread has made 65,535. This notices that,
even if the compiler peels a round off."""


class Array(NamedTuple):
    """One memory of a dispatch, and the operands that lie in it."""

    operands: tuple[int, ...]
    pages: int


class Shader(NamedTuple):
    source: str
    writes: tuple[bool, ...]
    """Whether the kernel writes to each binding after the first."""
    argument_bytes: int


class Kernel:
    """A kernel's text, with the accessors that it calls on each operand."""

    def __init__(self, entry: Signature, text: str, has_loop_limit: bool) -> None:
        self.entry, self._text = entry, text
        self._canary = _CANARY.format(entry.buffers) if has_loop_limit and "loop {" in text else ""
        """It reports to one more operand."""
        found = views.uses_in(text + self._canary)
        self.uses = {int(array): uses for array, uses in found.items() if array.isdigit()}

    def writes(self, operands: tuple[int, ...]) -> bool:
        return any(self.uses[operand] - views.READS for operand in operands)

    def shader(self, arrays: tuple[Array, ...], page_bytes: int) -> Shader:
        entry, writes = self.entry, list[bool]()
        vectors = -(-(HEADER_WORDS + entry.buffers + entry.scalars) // 2)
        lines = [
            f"@group(0) @binding(0) var<uniform> arguments: array<vec4<u32>, {vectors}>;",
            "var<private> zero: u32;",
            "var<private> unsigned_bits: u32;",
        ]
        for operands, count in arrays:
            element = views.element_for([use for x in operands for use in self.uses[x]])
            is_written, pages = self.writes(operands), []
            for _ in range(count):
                writes.append(is_written)
                pages.append(name := f"page{len(writes)}")
                access = "read_write" if is_written else "read"
                place = f"@group(0) @binding({len(writes)})"
                lines.append(f"{place} var<storage, {access}> {name}: array<{element}>;")
            for x in operands:
                lines += views.accessors(str(x), self.uses[x], element, pages, page_bytes)
        main = f"""@compute @workgroup_size({entry.group})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) member: u32) {{
  let header = arguments[0];
  zero = header.z;
  unsigned_bits = header.w;
  run(i32(header.x + group.x), i32(member), i32(header.y));{self._canary}
}}"""
        return Shader("\n".join([*lines, self._text, main]), tuple(writes), 16 * vectors)
