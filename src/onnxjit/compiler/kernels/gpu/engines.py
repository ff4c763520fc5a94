"""The engines of a GPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from onnxjit.compiler.kernels.engine import Engine, EngineCandidates, Knobs
from onnxjit.compiler.kernels.gpu import (
    attention,
    contraction,
    few_rows,
    maps,
    rows,
    stencil,
    warps,
)
from onnxjit.compiler.kernels.gpu.gemm import AnyTiling
from onnxjit.compiler.kernels.gpu.panels import in_panels
from onnxjit.compiler.kernels.launch import Launch
from onnxjit.compiler.problems import Attention, Contraction, Problem, Rows, Stencil, parts
from onnxjit.devices.base import CudaTraits, Traits

_TENSOR = "tensor_"
"""Starts the name of an engine on tensor cores."""


def _tilings(
    name: str, problem: Contraction | Attention, traits: Traits
) -> Mapping[str, AnyTiling]:
    if isinstance(problem, Attention):
        return attention.tilings(problem, traits, name.startswith(_TENSOR))
    return contraction.tilings(problem, traits, name.startswith(_TENSOR))


def _launch(name: str, problem: Contraction | Attention, traits: Traits, knobs: Knobs) -> Launch:
    tile = _tilings(name, problem, traits)[knobs["tile"]]
    if isinstance(problem, Attention):
        (keys, scores), (values, mix) = (in_panels(x, tile) for x in (problem.scores, problem.mix))
        copies = keys + values
        launch = attention.launch(Attention(scores, problem.softmax, mix), traits, tile)
    else:
        copies, packed = in_panels(problem, tile)
        launch = contraction.launch(packed, tile)
    first = tuple((copy, maps.launch(copy, traits)) for copy in copies)
    return dataclasses.replace(launch, engine=name, preparations=first)


def _objection(problem: Contraction | Attention, traits: Traits) -> str:
    kinds = {warps.kind_of(x.a.memory.dtype) for x in parts(problem) if isinstance(x, Contraction)}
    if (
        "tf32" in kinds - {*traits.tensor_types}
        and isinstance(traits, CudaTraits)
        and traits.architecture >= 80
    ):
        return "it would round float32 to TF32, which has not been asked for"
    if missing := sorted(kinds - {*traits.tensor_types}):
        return f"this device's tensor cores do not take {missing[0]}"
    return ""


def _tiled(name: str) -> Engine:
    return Engine(
        name,
        functools.partial(_launch, name),
        lambda problem, traits: {"tile": tuple(_tilings(name, problem, traits))},
    )


def menu(problem: Problem, traits: Traits) -> EngineCandidates:
    match problem:
        case Rows(reduced=()):
            engines = [Engine("map", lambda x, on, _: maps.launch(x, on))]
        case Rows():
            engines = [Engine("rows", lambda x, on, _: rows.launch(x, on))]
        case Stencil():
            name = "depthwise" if problem.weights else "pool"
            engines = [Engine(name, lambda x, on, _: stencil.launch(x, on))]
        case Contraction() | Attention():
            name = (
                ("conv" if problem.windows else "matmul")
                if isinstance(problem, Contraction)
                else "attention"
            )
            tensor = dataclasses.replace(_tiled(_TENSOR + name), objection=_objection)
            engines = [*[tensor] * bool(traits.tensor_types), _tiled(name)]
            engines[:0] = [few_rows.ENGINE] * (name == "matmul")
        case _:
            raise AssertionError("bands are made for the CPU alone")
    return EngineCandidates(problem, traits, engines)
