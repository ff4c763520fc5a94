"""Wraps the PTX of an intrinsic in a function of CUDA C++."""

from __future__ import annotations

import itertools
import string
from collections.abc import Callable

from onnxjit.compiler.dtypes import BOOL, F32
from onnxjit.compiler.language.intrinsics import INTRINSICS
from onnxjit.compiler.language.ir import Type


def function(name: str, spell: Callable[[Type], str]) -> str:
    """The definition of the function `name`. `spell` gives the C++ for a type."""
    intrinsic, numbers = INTRINSICS[name], itertools.count()
    operands = dict(zip("abc", intrinsic.operands, strict=False))
    parameters = ", ".join(f"{spell(type)} {x}" for x, type in operands.items())
    # An operand that the instruction does not name is the one that its result replaces.
    replaced = [x for x in operands if f"${x}" not in intrinsic.ptx]
    results = _bindings("r", intrinsic.result, "+" if replaced else "=") if intrinsic.result else []
    inputs = {x: _bindings(x, type, "") for x, type in operands.items() if x not in replaced}
    registers = {
        x: ", ".join(f"%{next(numbers)}" for _ in each)
        for x, each in ({"r": results} | inputs).items()
    }
    text = intrinsic.ptx
    for x in (x for x, type in operands.items() if type.dtype == BOOL):
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${x}, 0; {text.replace(f'${x}', 'p')}; }}"
    text = string.Template(text + ";" * (text == intrinsic.ptx)).substitute(registers)
    touches = ' : "memory"' * (not intrinsic.result or any(x.pointer for x in intrinsic.operands))
    statement = (
        f'asm{" volatile" * (not intrinsic.is_pure)}("{text}"\n'
        f"    : {', '.join(results)} : {', '.join(itertools.chain(*inputs.values()))}{touches});"
    )
    if not intrinsic.result:
        return f"__device__ inline void {name}({parameters}) {{\n  {statement}\n}}\n"
    result, first = spell(intrinsic.result), "".join(f" = {x}" for x in replaced)
    return (
        f"__device__ inline {result} {name}({parameters}) {{\n"
        f"  {result} r{first};\n  {statement}\n  return r;\n}}\n"
    )


def _bindings(name: str, type: Type, modifier: str) -> list[str]:
    """The constraint and the expression of each register that an operand takes."""
    if type.pointer:
        return [f'"r"(shared_address({name}))' if type.shared else f'"l"({name})']
    if type.dtype == BOOL:
        return [f'"r"((int){name})']
    letter = "f" if type.dtype == F32 else {2: "h", 4: "r", 8: "l"}[type.dtype.itemsize]
    lanes = [name] if type.lanes == 1 else [f"{name}.x[{i}]" for i in range(type.lanes)]
    return [f'"{modifier}{letter}"({lane})' for lane in lanes]
