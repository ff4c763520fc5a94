"""Adds edge tasks, which pass values between Python's own objects and tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnxjit.compiler.frontend.builder import Builder, Tensor
from onnxjit.compiler.frontend.signals import Unsupported
from onnxjit.compiler.graph import primitives as p
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

EdgeResult: TypeAlias = tuple[Sequence[Dim | None], DType] | None
"""A tensor's shape and type, with None for a size that only a run shows. None is any object."""


def edge(
    g: Builder,
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Tensor],
    *results: EdgeResult,
    key: object = "",
) -> list[Tensor]:
    """Calls a function of `onnxjit.host`. Sizes that a run shows may be 0.

    `key` tells apart those functions of one node which give other sizes for the same run.
    """
    if g.assume.in_body or g.in_loop:
        raise Unsupported("it works on Python's objects")
    call, name = g.emit(p.Edge(g.origin.operator, function), *operands), g.name(f"edge{key}")
    tensors = []
    for index, result in enumerate(results):
        sizes, dtype = result or ((), p.OPAQUE)
        symbols = tuple(f"{name}.{index}.{axis}" for axis in range(len(sizes))) * (None in sizes)
        shape = tuple(
            g.assume.count(symbols[axis], 64) if size is None else size
            for axis, size in enumerate(sizes)
        )
        is_text = bool(result) and dtype == p.OPAQUE
        op = p.HostResult(shape, dtype, symbols, index, "", is_text=is_text)
        tensors.append(g.emit(op, call))
    g.effects += (tensor.node for tensor in tensors)
    if any(result and None in result[0] for result in results):
        g.next_epoch()
    return tensors
