"""Fuses primitives into problems, by rule.

- A map joins the kernel of an operand, a contraction's before any other, through any reshapes and
  transposes between them. That makes epilogues.
- Reductions over the same axes, and the maps around them, are one kernel. So LayerNorm and softmax
  need no pattern.
- Nothing fuses across devices.
- An index map becomes strides, which are picked so that readers need no copy. The channels-last
  layout follows from that, with no rewrite of the graph.
- A concatenation is written by the kernels of its parts, and concatenations nest in place.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.family import Family
from onnxjit.compiler.faults import FallbackLevel, blaming
from onnxjit.compiler.fusion import flow, terms, views
from onnxjit.compiler.fusion.anchors import anchored
from onnxjit.compiler.fusion.concat import ConcatLayout
from onnxjit.compiler.fusion.groups import RESHAPE_COPY, FusedValue, Group, Groups
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.fusion.unfused import Unfused
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Flow
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.ranges import Ranges
from onnxjit.compiler.graph.repeat import LoopOperand, Repeat
from onnxjit.compiler.graph.serial import Scatter, Serial
from onnxjit.compiler.problems import PARAMETER, Access, Buffer, FusedModel, Work
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import IndexCheck, State

_MOST_LITERALS = 32
"""A model with more distinct scalars likely has its own in each layer, as scales and zero points
are. Literals would give each layer a kernel of its own, so kernels load them."""

_ALWAYS_BAKED = frozenset({0, 1, -1, -128, 127, 255, 1.5 * 2**23})


def fuse(
    graph: PrimitiveGraph,
    devices: Mapping[Node, int],
    families: Sequence[Family],
    shared: Sequence[State] = (),
) -> FusedModel:
    return _Fuser(graph, devices, families).run(shared)


def _visiting_order(nodes: Sequence[Node], overwriting: Collection[Node]) -> Iterator[Node]:
    """Yields cheap nodes as early as possible, so that their operands' kernels are still open.

    Those that overwrite a state come late, so that its other readers need no copy of it.
    """

    def urgency(node: Node) -> tuple[int, float, int]:
        costly = isinstance(node.op, (*p.ANCHORS, p.Stored, Serial, Repeat))
        costly &= not (isinstance(node.op, Scatter) and node.op.consecutive)
        costly |= isinstance(node.op, p.Call) and bool(node.op.results)
        weight: float = 3 if isinstance(node.op, p.Host | p.Read | Flow) else 1 if costly else 0
        if isinstance(node.op, p.Gather):
            weight = 0.5  # it closes the kernel of its indices, which often makes weights too
        elif isinstance(node.op, p.Reduce) and isinstance(node.inputs[0].op, p.Reduce):
            weight = 0.5  # it closes a kernel that other reductions of the same tensor may join
        elif node in overwriting:
            weight = 2
        elif isinstance(node.op, p.Edge) and all(isinstance(x.op, p.Input) for x in node.inputs):
            weight = -1  # before all kernels, so that they stay in one segment
        elif isinstance(node.op, p.Input):
            weight = -2
        return node.origin.epoch, weight, position[node]

    position = {node: index for index, node in enumerate(nodes)}
    waiting = {node: len(node.inputs) for node in nodes}
    readers = defaultdict(list)
    for node in nodes:
        for operand in node.inputs:
            readers[operand].append(node)
    ready = sorted(urgency(node) for node in nodes if not node.inputs)
    while ready:
        yield (node := nodes[heapq.heappop(ready)[2]])
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, urgency(reader))


class _Fuser:
    """One pass over a graph, or over the body of a loop."""

    def __init__(
        self,
        graph: PrimitiveGraph,
        devices: Mapping[Node, int],
        families: Sequence[Family],
        given: Mapping[int, Term] | None = None,
        in_place: Mapping[Node, flow.InPlace] | None = None,
        sources: tuple[str, ...] = (),
    ) -> None:
        """The last three are for a body: the term of each of its operands, the nodes that
        are made in place, and the model's inputs that it depends on."""
        self._graph, self._devices, self._nodes = graph, devices, graph.nodes()
        self._groups = Groups(self._nodes, devices, families)
        self._given, self._in_place = given or {}, in_place or {}
        numbers = {_sole_element(x.op) for x in self._nodes if isinstance(x.op, p.Constant)}
        self._bakes_all = len(numbers) <= _MOST_LITERALS
        self._whole, self._ranges = Unfused(self._groups), Ranges()
        others = [node for node in self._nodes if node not in self._in_place]
        self._assembly = ConcatLayout(self._groups, others)
        self._reductions: dict[tuple[Node, tuple[int, ...], int], Node] = {}
        self._results: dict[Node, dict[int, Node]] = defaultdict(dict)
        self._sources: dict[Node, tuple[str, ...]] = {}
        for node in self._nodes:
            own = p.sources(node) if isinstance(node.op, p.Input) else ()
            own = sources if isinstance(node.op, LoopOperand) else own
            inherited = (name for operand in node.inputs for name in self._sources[operand])
            self._sources[node] = tuple(dict.fromkeys((*own, *inherited)))
            if isinstance(node.op, p.Result | p.HostResult):
                self._results[node.inputs[0]][node.op.index] = node

    def run(self, shared: Sequence[State]) -> FusedModel:
        groups = self._groups
        groups.exported.update(self._graph.outputs.values())
        for state in shared:
            cache, update = self._graph.inputs[state.input], self._graph.outputs.get(state.output)
            if update and self._may_overwrite(cache, update):
                groups.externals[update] = groups.external(cache)
        for node in self._visit():
            if node in groups.exported and node not in groups.externals:
                with blaming(groups.involved(node)):
                    groups.store(
                        node, groups.home(node), node, "a copy, which hands the value over"
                    )
        return FusedModel(
            tuple(groups.work),
            {name: groups.external(node) for name, node in self._graph.inputs.items()},
            {name: groups.external(node) for name, node in self._graph.outputs.items()},
        )

    def _may_overwrite(self, cache: Node, update: Node) -> bool:
        """Whether nothing else needs the old contents. A run that fails a guard starts again, so
        the update must also give the same result if it is done twice."""
        scatters = isinstance(update.op, Scatter) and not update.op.fold
        alone = self._groups.readers(cache) == 1 and cache not in self._groups.exported
        return scatters and update.inputs[0] is cache and alone

    def _visit(self) -> Iterator[Node]:
        """Yields each node once it has a value, and while it can still be stored."""
        writers = (x for x in self._in_place if isinstance(x.op, Scatter | p.Concat))
        overwriting = {x for x in writers if self._in_place[x].overwrites}
        whole = self._whole
        for node in _visiting_order(self._nodes, overwriting):
            with blaming(self._groups.involved(node)):
                match op := node.op:
                    case p.Host():
                        whole.host(node, op, self._results[node], self._sources[node])
                    case p.Read():
                        whole.read(node, op)
                    case Flow():
                        known = self._results[node], self._in_place, self._body
                        whole.results.update(flow.fuse_flow(self._groups, node, *known))
                    case p.Call():
                        whole.call(node, op, self._results[node])
                    case Repeat():
                        whole.repeat(node, op, self._results[node], self._body)
                    case _ if node.origin.level >= FallbackLevel.UNFUSED:
                        self._define_alone(node)
                    case _:
                        self._groups.define(node, self._value(node))
                        self._assembly.offer(node)
                self._groups.retire(node)  # first, or a kernel that closes would store the operands
                if node in self._groups.values:
                    yield node
                self._groups.release(node)

    def _define_alone(self, node: Node) -> None:
        """Gives a node a kernel of its own.

        A product stays with its sum, since it would be too large.
        """
        groups, product = self._groups, p.Map("mul")
        for x in node.inputs:
            summed = isinstance(node.op, p.Reduce) and x.op == product and x.origin == node.origin
            if x in groups.values and not summed:
                groups.settled(x)
        groups.define(node, self._value(node))
        if node.op != product:
            groups.settled(node)

    def _body(
        self,
        owner: Node,
        body: PrimitiveGraph,
        given: Mapping[int, Term],
        targets: Sequence[Access | None],
        in_place: Mapping[Node, flow.InPlace],
    ) -> list[Work]:
        """The work of a body, which writes its results to their places on the owner's device."""
        places: dict[Node, list[Access]] = defaultdict(list)
        for node, target in zip(body.outputs.values(), targets, strict=True):
            if target:
                places[node].append(target)
        needed = {str(i): x for i, x in enumerate((*places, *in_place))}
        graph, devices = PrimitiveGraph({}, needed, body.effects), self._groups.devices
        if isinstance(owner.op, Repeat):  # it was placed as a whole
            devices = dict.fromkeys((*graph.nodes(), owner), devices[owner])
        inner = _Fuser(graph, devices, self._groups.families, given, in_place, self._sources[owner])
        for node in inner._visit():
            for target in places[node]:
                inner._groups.store(node, target, owner, "a copy, which carries the value on")
        return inner._groups.work

    def _value(self, node: Node) -> FusedValue:
        whole = self._whole
        match op := node.op:
            case p.RuntimeValue():
                return _loaded(views.dense(self._groups.external(node), node.shape))
            case p.Result():
                return _loaded(whole.results[node])
            case LoopOperand():
                return FusedValue(self._given[op.index])
            case Scatter() if node in self._in_place:
                held = flow.take_over(self._groups, node, self._in_place[node])
                return _loaded(whole.serial(node, op, self._sources[node], held))
            case Serial():
                return _loaded(whole.serial(node, op, self._sources[node]))
            case p.Constant():
                return self._constant(node, op)
            case p.Stored():
                store = self._groups.rows if op.in_rows else self._groups.memory
                return _loaded(store(node.inputs[0], node))
            case p.Ramp():
                return FusedValue(terms.position(node.shape, op.start, op.steps))
            case p.BitCast():
                return self._map(node, "bits")
            case p.Map() | p.Cast():
                return self._map(node, op.name if isinstance(op, p.Map) else "cast")
            case p.Reduce() | p.Scan():
                return self._reduce(node, op)
            case p.Gather():
                return self._gather(node, op)
            case p.Concat() if node in self._in_place:
                return _loaded(flow.append(self._groups, node, self._in_place[node]))
            case p.Concat() | p.Pad():
                return _loaded(self._assembly.assemble(node, op))
            case _ if isinstance(op, p.ANCHORS):
                group = anchored(self._groups, node)
                return FusedValue(Term("result", node.dtype), group, node.shape)
        return self._view(node)

    def _constant(self, node: Node, op: p.Constant) -> FusedValue:
        if node in self._groups.exported:
            self._groups.external(node)
        if element := _sole_element(op):
            number = op.value.reshape(-1)[:1]
            if self._bakes_all or node.dtype.kind not in "fiu" or number.item() in _ALWAYS_BAKED:
                return FusedValue(Term("literal", node.dtype, detail=element))
            access = Access(Buffer(node.dtype, 1, number), 0, (0,) * len(node.shape))
            return FusedValue(Term("load", node.dtype, access=access, detail=PARAMETER))
        return _loaded(views.dense(Buffer(node.dtype, op.value.size, op.value), node.shape))

    def _view(self, node: Node) -> FusedValue:
        (x,) = node.inputs
        value, view = self._groups.values[x], views.View(node.op, x.shape, node.shape)
        if group := value.group:
            spreads = isinstance(node.op, p.Broadcast) and node.shape == group.shape
            if spreads and group.reduced and not value.chain:
                return FusedValue(value.term, group, group.shape)
            return FusedValue(value.term, group, value.base, views.extend(value.chain, view))
        if term := terms.remap(value.term, lambda access: views.forward(access, (view,))):
            return FusedValue(term)
        group = Group(x.shape, self._devices[node], note=RESHAPE_COPY)
        return FusedValue(value.term, group, x.shape, (view,))

    def _map(self, node: Node, name: str) -> FusedValue:
        groups = self._groups
        while owner := self._owner(node):
            assert owner.group
            if (args := self._joined(node, owner, owner.group)) is not None:
                return FusedValue(
                    Term(name, node.dtype, args), owner.group, owner.base, owner.chain
                )
            groups.close(owner.group)
        group = Group(node.shape, self._devices[node])
        args = tuple(groups.expression(operand, node, group) for operand in node.inputs)
        return FusedValue(Term(name, node.dtype, args), group, node.shape)

    def _owner(self, node: Node) -> FusedValue | None:
        """The operand whose kernel a map should join. A contraction's kernel is preferred."""
        best: tuple[int, FusedValue | None] = (0, None)
        for operand in node.inputs:
            value = self._groups.values[operand]
            group = value.group
            if group and group.device == self._devices[node] and views.invertible(value.chain):
                due = not value.chain or group.note == RESHAPE_COPY
                rank = 3 if group.anchor else 2 if group.reduced else int(due)
                if rank > best[0]:
                    best = (rank, value)
        return best[1]

    def _joined(self, node: Node, owner: FusedValue, group: Group) -> tuple[Term, ...] | None:
        """The map's operands over the owner's domain, if they can all be brought there."""
        groups, args = self._groups, []
        if groups.room(group) <= 0:
            return None
        for operand in node.inputs:
            value = groups.values[operand]
            aligned = (value.base, value.chain) == (owner.base, owner.chain)
            other = value.group if aligned else None
            is_apart = group.anchor and not owner.chain and groups.gathers_apart(value.term, node)
            if other and not is_apart and _fits(other, group, groups.room(group)):
                groups.absorb(group, other)
            if groups.values[operand].group is group:
                term = value.term if aligned else None
            else:
                term = groups.expression(operand, node, group)
                if owner.chain:
                    term = terms.remap(term, lambda access: views.backward(access, owner.chain))
                elif group.anchor and group.along == -1:
                    term = groups.with_whole_rows(operand, node) or term
            if term is None:
                return None
            args.append(term)
        return tuple(args)

    def _reduce(self, node: Node, op: p.Reduce | p.Scan) -> FusedValue:
        (x,) = node.inputs
        along = op.axes if isinstance(op, p.Reduce) else (op.axis,)
        axes = tuple(axis for axis in along if x.shape[axis] != 1)
        value = self._groups.values[x]
        group, term = value.group, value.term
        whole = group and not group.anchor and not value.chain and value.base == group.shape
        device = self._devices[node]
        if not (group and whole and group.reduced in ((), axes) and group.device == device):
            group = self._sibling(node, axes) or Group(x.shape, device)
            term = self._groups.expression(x, node, group)
        group.reduced = axes
        kind, fold = ("reduce", op.name) if isinstance(op, p.Reduce) else ("scan", op.name)
        return FusedValue(Term(kind, node.dtype, (term,), detail=fold), group, node.shape)

    def _sibling(self, node: Node, axes: tuple[int, ...]) -> Group | None:
        """Any open kernel that reduces the same stored tensor over the same axes."""
        groups, (x,) = self._groups, node.inputs
        first = self._reductions.setdefault((x, axes, self._devices[node]), node)
        if groups.values[x].group or not groups.is_pending(first):
            return None
        group = groups.values[first].group
        fits = group and (group.shape, group.reduced) == (x.shape, axes) and groups.room(group) > 0
        return group if fits else None

    def _gather(self, node: Node, op: p.Gather) -> FusedValue:
        data, *indices = node.inputs
        group = Group(node.shape, self._devices[node])
        source, offset = self._gathered(data, node, group)
        strides: list[Dim] = [0] * len(node.shape)
        start = source.offset
        for follows, size, stride in zip(op.follows, data.shape, source.strides, strict=True):
            if follows is not None:
                strides[follows] += stride
                continue
            index = indices.pop(0)
            own = self._sources[index]
            report = IndexCheck(
                node.origin.name, own or self._sources[node], size, not own, op.complaint
            )
            faults = Access(Buffer(I64, 2, check=report), 0, (0,) * len(node.shape))
            args = (self._groups.expression(index, node, group), terms.position(node.shape, size))
            is_within, ramp = self._ranges.is_within(index, size), args[0].access
            if is_within and args[0].op == "position" and ramp and set(ramp.strides) - {0}:
                start += ramp.offset * stride  # evenly spaced indices need no gather
                strides = [n + step * stride for n, step in zip(strides, ramp.strides, strict=True)]
                continue
            place = Term("check", I64, args, None if is_within else faults)
            move = Term("mul", I64, (place, terms.position(node.shape, stride)))
            offset = Term("add", I64, (offset, move)) if offset else move
        access = views.strided(source.buffer, start, node.shape, strides)
        term = Term("load", node.dtype, (offset,) if offset else (), access)
        return FusedValue(term, group, node.shape)

    def _gathered(self, data: Node, node: Node, into: Group) -> tuple[Access, Term | None]:
        """Where a gather's data lies. Data that single indices have picked, as `x[i]` in `x[i][j]`,
        is not copied: it comes with its offset."""
        value, still = self._groups.values[data], (0,) * len(node.shape)
        term, group = value.term, value.group
        if group and group.plain and group.device == into.device and term.op == "load":
            assert term.access
            source = views.forward(term.access, value.chain)
            if source and term.args and (offset := terms.uniform(term.args[0], still)):
                into.nodes |= group.nodes
                return source, offset
        return self._groups.memory(data, node), None


def _sole_element(op: p.Constant) -> bytes:
    """The bytes of a small constant's element if all its elements are equal, or else none."""
    if op.opaque or not 0 < op.value.size <= 4096:
        return b""
    content, size = op.value.tobytes(), op.value.itemsize
    return content[:size] if content == content[:size] * op.value.size else b""


def _fits(other: Group, group: Group, room: int) -> bool:
    same_rows = not other.reduced or other.reduced == group.reduced
    alike = (other.shape, other.device) == (group.shape, group.device)
    return other is not group and not other.anchor and alike and same_rows and other.size <= room


def _loaded(access: Access) -> FusedValue:
    return FusedValue(terms.load(access))
