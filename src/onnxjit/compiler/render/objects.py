"""Compiles LLVM IR to relocatable objects."""

from __future__ import annotations

import functools
from typing import Any

import llvmlite.binding as llvm

from onnxjit.compiler.target import Target


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def compile_object(source: str, target: Target) -> bytes:
    """The templates emit the code they want, so the optimising pipeline would only cost time.

    The passes here put variables in registers and move each loop's test to its end.
    """
    machine = _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_aggressive_dce_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return bytes(machine.emit_object(module))
