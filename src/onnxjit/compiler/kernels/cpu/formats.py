"""Says for which contractions the CPU's engines want operands that their producers round."""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu import costs
from onnxjit.compiler.kernels.cpu.amx import engines as amx
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims

_SHALLOWEST = 16
"""A shallower product waits for memory, and would only lose accuracy."""

_DOT_SHARE = 0.55
"""The time of a product of bfloat16 pairs, as a part of that of float32."""


def wants_bfloat16(problem: Contraction, target: Target) -> bool:
    """`problem` has float32 operands and constant weights."""
    if (depth := dims.static(problem.depth)) % 2 or depth < _SHALLOWEST:
        return False
    if target.matrix_unit and amx.pays(target, problem):
        return True
    return target.multiplies_bfloat16 and costs.winograd_share(problem, target) > _DOT_SHARE
