"""Puts in memory the operands and results of what fuses with nothing: calls, serial work, loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.fusion import views
from onnxjit.compiler.fusion.groups import Groups
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.repeat import Repeat
from onnxjit.compiler.graph.serial import Scatter, Serial
from onnxjit.compiler.problems import (
    Access,
    Buffer,
    CallWork,
    NativeCall,
    ReadWork,
    RepeatedWork,
    SerialWork,
    StoredTensor,
    Work,
)
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import ROUND, IndexCheck, StatusCheck


class Unfused:
    def __init__(
        self, groups: Groups, home: Callable[[Node], Buffer], external: Callable[[Node], Buffer]
    ) -> None:
        self._groups, self._home, self._external = groups, home, external
        self.results: dict[Node, Access] = {}
        self._status: Buffer | None = None

    def _claim(self, results: Sequence[Node], index: int) -> Access | None:
        """The place of a result, if anything reads that result."""
        for node in results:
            if isinstance(node.op, p.Result) and node.op.index == index:
                return self.results.setdefault(node, views.dense(self._home(node), node.shape))
        return None

    def _dense(self, x: Node, reader: Node) -> Access:
        strides = views.dense(None, x.shape).strides
        return self._groups.memory(x, reader, lambda access: access.strides == strides)

    def read(self, node: Node, op: p.Read) -> None:
        self._groups.work.append(ReadWork(op, node.origin.name, self._dense(node.inputs[0], node)))

    def call(self, node: Node, op: p.Call, results: Sequence[Node]) -> None:
        def operand(x: Node) -> StoredTensor:
            if x.opaque:
                return StoredTensor(views.dense(self._external(x), ()), ())
            return StoredTensor(self._dense(x, node), x.shape)

        operands = map(operand, node.inputs)
        inputs = tuple(next(operands) if present else None for present in op.present)
        outputs: list[StoredTensor | None] = [None] * len(op.results)
        for index, type in enumerate(op.results):
            if type:
                shape, dtype = type
                unread = views.dense(Buffer(dtype, dims.product(shape)), shape)
                outputs[index] = StoredTensor(self._claim(results, index) or unread, shape)
        call = op, node.origin.name, inputs, tuple(outputs)
        if op.engine == "native":
            status = Buffer(I64, 2, check=StatusCheck(node.origin.name, op.operator))
            self._groups.work.append(NativeCall(*call, status, self._status))
            self._status = status
        else:
            self._groups.work.append(CallWork(*call))

    def serial(
        self, node: Node, op: Serial, sources: tuple[str, ...], held: Access | None = None
    ) -> Access:
        """A scatter may be given the place where its first operand is `held` already."""
        groups, name, operands = self._groups, node.origin.name, node.inputs
        result, faults = held or views.dense(self._home(node), node.shape), []
        if isinstance(op, Scatter):
            if not held and groups.values[operands[0]].term.access != result:
                groups.store(operands[0], result, node, "a copy, to scatter into", lasting=False)
            groups.settled(operands[0])
            if op.consecutive and self._store_run(node, op, result):
                return result
            sizes = [n for axis, n in zip(op.follows, node.shape, strict=True) if axis is None]
            faults = [Buffer(I64, 2, check=IndexCheck(name, sources, size)) for size in sizes]
            operands = operands[1:]
        stored = self._dense if isinstance(op, Forest) else groups.memory
        inputs = tuple(StoredTensor(stored(x, node), x.shape) for x in operands)
        output, device = StoredTensor(result, node.shape), groups.devices[node]
        groups.work.append(SerialWork(op, name, device, inputs, output, tuple(faults)))
        return result

    def _store_run(self, node: Node, op: Scatter, whole: Access) -> bool:
        """Whether the updates could be written as a slice, by their own kernel if that is open."""
        groups, (_, updates, indices) = self._groups, node.inputs
        places = groups.values[indices].term
        if places.op != "position" or not places.access or groups.values[indices].group:
            return False
        offset = whole.offset + places.access.offset * whole.strides[op.follows.index(None)]
        run = views.strided(whole.buffer, offset, updates.shape, whole.strides)
        groups.store(updates, run, node, "a copy, into the cache")
        groups.settled(updates)
        return True

    def repeat(
        self,
        node: Node,
        op: Repeat,
        results: Sequence[Node],
        fuse_body: Callable[[Sequence[Term], Sequence[Access | None]], list[Work]],
    ) -> None:
        """Each state has two places, which swap roles in every round."""
        groups, given = self._groups, []
        targets: list[Access | None] = []
        for index, first in enumerate(node.inputs[: op.states]):
            both = Buffer(first.dtype, 2 * dims.product(first.shape))
            pair = views.dense(both, (2, *first.shape))
            groups.store(first, _slice(pair, 0), node, "a copy, as the first state", lasting=False)
            groups.settled(first)
            given.append(Term("load", first.dtype, access=_slice(pair, ROUND % 2)))
            targets.append(_slice(pair, 1 - ROUND % 2))
            for result in results:
                if isinstance(result.op, p.Result) and result.op.index == index:
                    self.results[result] = _slice(pair, op.count % 2)
        for x in node.inputs[op.states : op.states + op.slices]:
            given.append(Term("load", x.dtype, access=_slice(groups.memory(x, node), ROUND)))
        given += map(groups.settled, node.inputs[op.states + op.slices :])
        for index in range(op.states, len(op.body)):
            collected = self._claim(results, index)
            targets.append(collected and _slice(collected, ROUND))
        if work := tuple(fuse_body(given, targets)):
            groups.work.append(RepeatedWork(op.count, work, node.origin.name, groups.devices[node]))


def _slice(access: Access, index: Dim) -> Access:
    return Access(access.buffer, access.offset + index * access.strides[0], access.strides[1:])
