"""Finds the inputs that may pick a branch, and the values that are worth trying for them."""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.frontend.loading.model import Model
from onnxjit.compiler.frontend.schema import attributes_of


def switches_of(model: Model) -> dict[str, list[int]]:
    """These are booleans, and integers that the model compares with constants, such as a rate of
    sampling. An integer also gets a value that equals none of those."""
    constants = {x.output[0]: x for x in model.nodes if x.op_type == "Constant"}
    found: dict[str, list[int]] = {}

    def numbers(name: str) -> list[int]:
        if name in model.initializers:
            return list(model.array(name).flat[:1])
        given = attributes_of(constants[name]).values() if name in constants else ()
        return [x for value in given for x in np.ravel(value)[:1]]

    for port in model.interface.inputs:
        if port.dtype is None or port.shape not in ((), (1,)):
            continue
        tests = (x for x in model.nodes if x.op_type == "Equal" and port.name in x.input)
        if port.dtype.kind == "b":
            found[port.name] = [True, False]
        elif port.dtype.kind == "i" and (
            own := [n for x in tests for y in x.input for n in numbers(y)]
        ):
            found[port.name] = [*dict.fromkeys(own), max(own) + 1]
    return found
