"""Writes the lists in operators.md from the code: `python docs/list_operators.py`."""

import re
import textwrap
from pathlib import Path

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from onnxjit.compiler.frontend.lower import OPERATORS, has_lowering

PAGE = Path(__file__).with_name("operators.md")


def lowered_in(domain: str) -> list[str]:
    return [name for own, _, name in (x.rpartition(".") for x in OPERATORS) if own == domain]


def remaining() -> set[str]:
    """What the installed ONNX Runtime has a CPU kernel for, and is neither ONNX's nor lowered."""
    return {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if kernel.provider == "CPUExecutionProvider"
        and kernel.op_name not in lowered_in(kernel.domain)
        and not onnx.defs.has(kernel.op_name, kernel.domain)
    }


def lists() -> dict[str, list[str]]:
    newest, schemas = onnx.defs.onnx_opset_version(), onnx.defs.get_all_schemas()
    others = {x.name for x in schemas if not x.domain} - OPERATORS.keys()
    defined = {name for name in others if has_lowering(onnx.NodeProto(op_type=name), newest)}
    return {
        "compiled": lowered_in(""),
        "ml": lowered_in("ai.onnx.ml"),
        "microsoft": lowered_in("com.microsoft"),
        "nchwc": lowered_in("com.microsoft.nchwc"),
        "remaining": list(remaining()),
        "defined": list(defined),
        "host": list(others - defined),
    }


def filled(page: str) -> str:
    for key, names in lists().items():
        text = textwrap.fill(", ".join(sorted(names)) + ".", 100)
        page, count = re.subn(rf"(?s)(<!-- generated: {key} -->\n).*?\n\n", rf"\1{text}\n\n", page)
        if count != 1:
            raise SystemExit(f"{PAGE.name} needs one list marked {key!r}.")
    return page


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
