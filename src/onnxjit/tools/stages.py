"""Compiles a model once more, and shows it at one stage of the way."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.api.explain import Stage
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.compiler import problems
from onnxjit.compiler.driver import compile_model
from onnxjit.compiler.frontend.lower import Witness
from onnxjit.compiler.frontend.signals import NeedsFeed
from onnxjit.compiler.graph.flow import every_node
from onnxjit.compiler.graph.node import PrimitiveGraph
from onnxjit.compiler.kernels.module import ModuleBuilder
from onnxjit.errors import Fail, printable
from onnxjit.runtime.run import Run


def lines_of(session: InferenceSession, feed: Mapping[str, Any] | None, stage: Stage) -> list[str]:
    """The lines of one stage. With a feed, they are those of a plan that serves the feed."""
    variants, witness, seen = state_of(session).variants, None, dict[str, Any]()
    if feed is not None:
        _, executable = variants.run(run := Run(state_of(session).check_feed(feed)))
        witness = Witness(run.feeds, run.sizes, run.types, rounds=executable.plan.rounds or {})
    setup = dataclasses.replace(variants.plan_source.compiler.setup, observe=seen.__setitem__)
    try:
        compile_model(variants.plan_source.compiler.model(), setup, witness)
    except NeedsFeed:
        raise Fail("This model has no plan without inputs. Give some.") from None
    write: Any = {Stage.fused: _work, Stage.source: _sources}.get(stage, _graph)
    return list(map(printable, write(seen[stage])))


def _attributes(record: Any) -> str:
    def show(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return str(value.tolist()) if value.size <= 8 else "..."
        if isinstance(value, dict) or (isinstance(value, tuple) and len(repr(value)) > 200):
            return "..."
        if isinstance(value, bytes):
            return f"{len(value)} bytes"
        return f"({_attributes(value)})" if dataclasses.is_dataclass(value) else repr(value)

    fields = ((x, getattr(record, x.name)) for x in dataclasses.fields(record))
    return ", ".join(f"{x.name}={show(value)}" for x, value in fields if value is not x.default)


def _graph(graph: PrimitiveGraph) -> Iterator[str]:
    numbers = {node: f"%{index}" for index, node in enumerate(dict.fromkeys(every_node(graph)))}
    for node, number in numbers.items():
        arguments = filter(None, (*map(numbers.get, node.inputs), _attributes(node.op)))
        call = f"{type(node.op).__name__}({', '.join(arguments)})"
        origin = f"  # {node.origin.name}" * bool(node.origin.name)
        yield f"{number}: {node.dtype}{list(node.shape)} = {call}{origin}"
    yield from (f"output {name!r} = {numbers[node]}" for name, node in graph.outputs.items())


def _work(program: problems.FusedModel) -> Iterator[str]:
    buffers: dict[problems.Buffer, str] = {}

    def show(access: problems.Access) -> str:
        name = access.buffer and buffers.setdefault(access.buffer, f"m{len(buffers)}")
        return f"{name or 'position'}[{access.offset} + {list(access.strides)}]"

    def describe(work: problems.Work) -> Iterator[str]:
        if isinstance(work, problems.SerialWork):
            yield f"{type(work.op).__name__} over {list(work.inputs[0].shape)}  # {work.node}"
            operands = ", ".join(show(x.access) for x in work.inputs)
            yield f"  {show(work.output.access)} = {work.op.kind} {operands}"
        elif isinstance(work, problems.CallWork) or not isinstance(work, problems.Problem):
            yield f"{type(work).__name__}  # {work.node}"
            bodies = [work.work] if isinstance(work, problems.RepeatedWork) else []
            bodies += [x.work for x in work.bodies] if isinstance(work, problems.FlowWork) else []
            for number, steps in enumerate(bodies):
                yield from ["or"] * bool(number)
                yield from (f"  {line}" for step in steps for line in describe(step))
            return
        for index, part in enumerate(problems.parts(work)):
            body, kind = part.body, "and " * bool(index) + type(part).__name__
            yield f"{kind} over {list(body.shape)}  # {', '.join(body.nodes)}"
            for role in ("a", "b", "x", "weights"):
                if isinstance(operand := getattr(part, role, None), problems.Access):
                    yield f"  {role} = {show(operand)}"
                elif operand is not None:
                    yield f"  {role} = constant {list(operand.shape)}"
            for number, step in enumerate(body.formula.steps):
                words = [step.op, *(f"v{arg}" for arg in step.args)]
                words += [show(body.operands[step.operand])] if step.operand is not None else []
                if isinstance(detail := step.detail, bytes):
                    detail = " ".join(map(str, np.frombuffer(detail, step.dtype)))
                yield f"  v{number}: {step.dtype} = {' '.join(words)} {detail}".rstrip()
            yield from (f"  {show(body.operands[to])} = v{x}" for x, to in body.formula.stores)

    return (line for work in program.work for line in describe(work))


def _sources(modules: Sequence[ModuleBuilder]) -> Iterator[str]:
    return (line for module in modules for text in module.sources() for line in text.split("\n"))
