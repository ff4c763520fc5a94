"""The kernels that fusion is still growing, and the point at which their values get memory.

A value starts out pending in an open group, as an expression over the group's domain plus a chain
of index maps. When some reader needs it in memory, the group closes: every value of it that still
has a reader is stored, and the group becomes a problem. Open groups read closed ones only, so the
order of closing is an order in which they can run.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TypeAlias

from onnxjit.compiler.family import Family
from onnxjit.compiler.fusion import terms, views
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.fusion.views import Chain
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.repeat import LoopOperand
from onnxjit.compiler.problems import Access, Body, Buffer, Problem, Rows, Work
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import External

Results: TypeAlias = Mapping[int, Node]
"""The results of a call, a branch or a loop that are read, by their positions."""

Fits: TypeAlias = Callable[[Access], bool]
"""A function that tells whether a reader can take a value with these strides."""


@dataclass(eq=False)
class Group:
    """The primitives that will become one kernel, over one loop domain."""

    shape: Shape
    device: int
    anchor: Callable[[Body], Problem] | None = None
    """For a contraction or window, makes the problem once its epilogue is known."""
    along: int = -1
    """The axis that the anchor's vectors lie along."""
    reduced: tuple[int, ...] = ()
    note: str = ""
    size: int = 0
    """How many primitives the group holds."""
    nodes: dict[str, None] = field(default_factory=dict)
    live: dict[Node, None] = field(default_factory=dict)
    """Members that still have readers."""
    stores: list[tuple[Term, Access]] = field(default_factory=list)
    readable: dict[tuple[Term, Shape], Access] = field(default_factory=dict)
    """The stores that later kernels may read a value from."""

    @property
    def plain(self) -> bool:
        return not self.anchor and not self.reduced

    def suits(self, access: Access, shape: Shape) -> bool:
        """Whether the kernel can store whole vectors there."""
        return not self.anchor or views.is_contiguous(access, shape, self.along)


@frozen()
class FusedValue:
    """A node's value. With no group, its term is a load, a position, a literal, or a cheap
    expression of these that each reader computes again."""

    term: Term
    group: Group | None = None
    base: Shape = ()
    """The shape before the chain: the group's domain, or that with the reduced axes at 1."""
    chain: Chain = ()


class Groups:
    """All open groups, the value of each node, and the problems of the closed groups."""

    def __init__(
        self, nodes: Sequence[Node], devices: Mapping[Node, int], families: Sequence[Family]
    ) -> None:
        self.devices, self.families = devices, families
        self.exported = {x for node in nodes if isinstance(node.op, p.Host) for x in node.inputs}
        """The nodes whose values Python reads."""
        self.externals: dict[Node, Buffer] = {}
        self.work: list[Work] = []
        self.values: dict[Node, FusedValue] = {}
        self._readers = Counter(operand for node in nodes for operand in node.inputs)
        self._is_body = any(isinstance(node.op, LoopOperand) for node in nodes)
        self._one_device = len({devices[node] for node in nodes if node.inputs}) == 1
        self.before_windows = _before_windows(nodes)

    def external(self, node: Node) -> Buffer:
        """The buffer that Python holds the node's value in."""
        if node not in self.externals:
            symbols = node.op.symbols if isinstance(node.op, p.RuntimeValue) else ()
            name = node.op.name if isinstance(node.op, p.HostResult) else ""
            is_tensor = not node.opaque or (isinstance(node.op, p.RuntimeValue) and node.op.is_text)
            external = External(node.dtype if is_tensor else None, node.shape, symbols, name)
            constant = node.op.value if isinstance(node.op, p.Constant) else None
            self.externals[node] = Buffer(node.dtype, dims.product(node.shape), constant, external)
        return self.externals[node]

    def home(self, node: Node) -> Access:
        """The place for a value that is written densely and as a whole."""
        if node in self.exported:
            return views.dense(self.external(node), node.shape)
        return views.temporary(node.dtype, node.shape)

    def define(self, node: Node, value: FusedValue) -> None:
        self.values[node] = value
        if value.group:
            value.group.live[node] = None
            if not isinstance(node.op, p.VIEWS) or not value.group.nodes:
                value.group.nodes[node.origin.name] = None
            value.group.size += 1

    def room(self, group: Group) -> int:
        """How many more primitives the group may take."""
        return self.families[group.device].most_fused - group.size

    def readers(self, node: Node) -> int:
        """How many reads of the node are still to come."""
        return self._readers[node]

    def involved(self, node: Node) -> Iterator[str]:
        """The names of the node, and of those in the open kernels that it may join or close."""
        for x in (*node.inputs, node):
            if x in self.values and (group := self.values[x].group):
                yield from group.nodes
        yield node.origin.name

    def retire(self, node: Node) -> None:
        """Notes that `node` has read its operands."""
        self._readers.subtract(node.inputs)
        self.release(*node.inputs)

    def release(self, *nodes: Node) -> None:
        """Drops those of the nodes that have no readers left, and closes the groups left empty."""
        for done in dict.fromkeys(nodes):
            group = self.values[done].group if done in self.values else None
            if group and not self._readers[done]:
                group.live.pop(done, None)
                if not group.live:
                    self.close(group)

    def absorb(self, group: Group, other: Group) -> None:
        """Moves an anchorless group over the same domain into `group`."""
        for node in other.live:
            self.values[node] = replace(self.values[node], group=group)
        group.live.update(other.live)
        group.readable.update(other.readable)
        group.nodes = other.nodes | group.nodes
        group.stores += other.stores
        group.size += other.size

    def expression(self, node: Node, reader: Node, into: Group) -> Term:
        """The term of `node` in its own shape.

        Maps that only `reader` needs move into the group `into`.
        """
        value = self.values[node]
        group = value.group
        if group and group.plain and not group.stores and group.device == into.device:
            alone = all(self._readers[n] == reader.inputs.count(n) for n in group.live)
            repeated = any(isinstance(view.op, p.Broadcast) for view in value.chain)
            # A scalar made from sizes is cheaper to compute again than to pass through memory.
            free = dims.product(group.shape) == 1 and not terms.loads([value.term])
            # So is a cheap operand of a loop's small product, whose own kernel would cost a wait.
            if self._is_body and into.anchor and alone and terms.is_cheap(value.term):
                free |= dims.hint(dims.product(into.shape[:-1])) <= _FEW_ROWS
            if (free or (alone and not repeated)) and group.size <= self.room(into):
                term = terms.remap(value.term, lambda access: views.forward(access, value.chain))
                if term and value.chain and self.gathers_apart(term, node, across=True):
                    self.settled(node)
                    return terms.load(self.rows(node, reader))
                if term and not (into.anchor and self.gathers_apart(term, node)):
                    into.nodes = group.nodes | into.nodes
                    into.size += group.size
                    return term
        term = self.settled(node)
        into.size += terms.size(term) - 1
        return term

    def gathers_apart(self, term: Term, node: Node, across: bool = False) -> bool:
        """Whether a large gather has an index for each lane, as relative positions do. By itself
        it permutes whole vectors, which it cannot in an epilogue, or `across` its data's rows."""
        if not self.families[self.devices[node]].transposes_apart(node.shape):
            return False
        return any(x.strides[-1] not in (0, 1) or not across for x in terms.gathers_by_lane(term))

    def is_pending(self, node: Node) -> bool:
        """Whether an open group holds the value for readers that are still to come."""
        group = self.values[node].group if node in self.values else None
        return group is not None and node in group.live

    def settled(self, node: Node) -> Term:
        while group := self.values[node].group:
            self.close(group)
        return self.values[node].term

    def memory(
        self,
        node: Node,
        reader: Node,
        fits: Fits = lambda _: True,
        order: Sequence[int] | None = None,
    ) -> Access:
        """Stores `node` in a buffer.

        It is copied to a dense one, with its axes in that order, unless its strides fit the reader.
        """
        while group := self.values[node].group:
            self.close(group, {node: fits})
        term = self.values[node].term
        if term.op == "load" and term.access and fits(term.access):
            return term.access
        return self.move(node, reader, _LAYOUT_COPY, order)

    def rows(self, node: Node, reader: Node) -> Access:
        """Stores `node` with the elements of its last axis side by side, sizes of 1 aside."""
        moving = [axis for axis, size in enumerate(node.shape) if size != 1]
        return self.memory(node, reader, lambda x: not moving or x.strides[moving[-1]] == 1)

    def with_whole_rows(self, node: Node, reader: Node) -> Term | None:
        """A copy of an operand that several epilogues would load lane by lane, such as a bias of
        all layers' scores. What it repeats is still stored once."""
        value = self.values[node]
        access = None if value.group or value.term.op != "load" else value.term.access
        if not access or self._readers[node] < 2 or set(access.strides[-1:]) <= {0, 1}:
            return None
        pairs = zip(node.shape, access.strides, strict=True)
        shape = tuple(1 if stride == 0 else size for size, stride in pairs)
        if dims.hint(dims.product(shape)) < _WORTH_A_COPY:
            return None
        to = views.temporary(node.dtype, shape)
        self.copy(value.term, to, shape, reader, _LAYOUT_COPY)
        self.values[node] = FusedValue(terms.load(to))
        return self.values[node].term

    def dense(self, node: Node, reader: Node) -> Access:
        strides = views.dense(None, node.shape).strides
        return self.memory(node, reader, lambda access: access.strides == strides)

    def move(
        self, node: Node, owner: Node, note: str, order: Sequence[int] | None = None
    ) -> Access:
        """Copies a settled value to a dense temporary, from which it is read from now on."""
        access = views.temporary(node.dtype, node.shape, order)
        self.copy(self.values[node].term, access, node.shape, owner, note)
        self.values[node] = FusedValue(terms.load(access))
        return access

    def store(
        self, node: Node, access: Access, reader: Node, note: str, lasting: bool = True
    ) -> None:
        """Writes `node` to a given place: from the kernel that computes it, if that is open.

        The write is only certain to have happened once `node` is settled. If the place is going to
        be overwritten, the write is not `lasting`.
        """
        while 0 not in node.shape and not self.store_in_kernel(node, access, reader, lasting):
            if not (group := self.values[node].group):
                self.copy(self.values[node].term, access, node.shape, reader, note)
                return
            self.close(group)  # which may open the copy of a reshape

    def store_in_kernel(
        self, node: Node, access: Access, reader: Node, lasting: bool = True
    ) -> bool:
        """Whether the kernel that computes `node` could take on the write."""
        value, device = self.values[node], self.devices[reader]
        # All writes to one buffer are on one device, so that a copy of it has them all.
        if not (group := value.group) or group.device != device or 0 in node.shape:
            return False
        if not (target := views.backward(access, value.chain)):
            return False
        in_order = group.suits(target, value.base)
        if not in_order and self.families[device].transposes_apart(value.base):
            return False
        group.stores.append((value.term, target))
        group.nodes[reader.origin.name] = None
        if lasting and in_order:
            group.readable[value.term, value.base] = target
        return True

    def copy(self, term: Term, to: Access, shape: Shape, owner: Node, note: str) -> None:
        if 0 not in shape:
            device, nodes = self.devices[owner], {owner.origin.name: None}
            self.close(Group(shape, device, note=note, nodes=nodes, stores=[(term, to)]))

    def close(self, group: Group, wanted: Mapping[Node, Fits] = MappingProxyType({})) -> None:
        live, group.live = list(group.live), {}
        homes = dict(group.readable)
        for node in [node for node in live if node not in wanted]:
            if term := self._recomputed(self.values[node], group):
                self.values[node] = FusedValue(term)
                live.remove(node)
        # A dequantized value is stored as its bytes, which its readers widen again.
        wider: dict[Node, Term] = {}
        for node in live:
            value = self.values[node]
            is_free = node not in wanted and (value.term, value.base) not in homes
            if is_free and (narrow := terms.bytes_under(value.term)):
                wider[node], value = value.term, FusedValue(narrow, group, value.base, value.chain)
            self.values[node] = _per_row(value, group)
        for node in live:
            value = self.values[node]
            key = (value.term, value.base)
            if key not in homes:
                users = [n for n in live if self.values[n].term is value.term]
                users = [n for n in users if self.values[n].base == value.base]
                homes[key] = self._layout(group, users, wanted)
                group.stores.append((value.term, homes[key]))
        if group.stores:
            formula, operands = terms.linearize(group.stores)
            names = tuple(filter(None, group.nodes))
            body = Body(group.shape, formula, operands, names, group.note, group.device)
            self.work.append(group.anchor(body) if group.anchor else Rows(body, group.reduced))
            group.stores = []
        copies: dict[Hashable, FusedValue] = {}
        for node in live:
            value = self.values[node]
            seen = self._seen(homes[value.term, value.base], node, group)
            if seen.group and not views.invertible(seen.chain):  # the parts of a split share a copy
                first = copies.setdefault((seen.term.access, seen.base), seen)
                seen = replace(seen, term=first.term, group=first.group)
            if node in wider:
                rank = len(seen.base if seen.group else node.shape)
                term = terms.substituted(wider[node], value.term, seen.term, rank)
                seen = FusedValue(term, seen.group, seen.base, seen.chain)
            self.define(node, seen)

    def _recomputed(self, value: FusedValue, group: Group) -> Term | None:
        """The value as an expression for its readers, if it is like a causal mask: cheap, and far
        larger than all that it is made from."""
        count = dims.product(value.base)
        if not self._one_device or (isinstance(count, int) and count < _LARGE_MASK):
            return None
        if not terms.is_cheap(value.term) or (value.term, value.base) in group.readable:
            return None
        for access in terms.loads([value.term]):
            read = (n for n, stride in zip(value.base, access.strides, strict=True) if stride != 0)
            if dims.hint(dims.product(read)) * _MASK_GROWTH > dims.hint(count):
                return None
        if sum(dims.hint(n) >= _MASK_GROWTH for n in value.base) < 2:
            return None
        return terms.remap(value.term, lambda access: views.forward(access, value.chain))

    def _seen(self, access: Access, node: Node, closed: Group) -> FusedValue:
        """A stored value as seen through its chain of views.

        A copy that this takes stays open to maps.
        """
        chain = self.values[node].chain
        for index, view in enumerate(chain):
            if not (onward := views.forward(access, (view,))):
                if closed.note != RESHAPE_COPY:
                    copy = Group(view.source, self.devices[node], note=RESHAPE_COPY)
                    return FusedValue(terms.load(access), copy, view.source, chain[index:])
                to = views.temporary(access.memory.dtype, view.source)
                self.copy(terms.load(access), to, view.source, node, RESHAPE_COPY)
                onward = views.dense(to.buffer, view.result)
            access = onward
        return FusedValue(terms.load(access))

    def _layout(self, group: Group, users: Sequence[Node], wanted: Mapping[Node, Fits]) -> Access:
        """Chooses the strides of one stored term, so that its readers need no copy."""
        first = self.values[users[0]]
        buffer = Buffer(first.term.dtype, dims.product(first.base))
        order: Sequence[int] | None
        if group.anchor:
            order = views.innermost(group.along, len(first.base))
        else:
            for_windows = not self.before_windows.isdisjoint(users)
            order = views.axis_order(first.base, terms.loads([first.term]), for_windows)
        natural = views.dense(buffer, first.base, order)

        def misses(layout: Access) -> int:
            seen = {node: views.forward(layout, self.values[node].chain) for node in users}
            return sum(
                not x or (node in wanted and not wanted[node](x)) for node, x in seen.items()
            )

        if not misses(natural):
            return natural
        candidates = [natural]
        for node in users:
            for prefix in itertools.accumulate((view,) for view in self.values[node].chain):
                shape = prefix[-1].result
                for order in (views.axis_order(shape, [views.roughly(natural, prefix)]), None):
                    layout = views.backward(views.dense(buffer, shape, order), prefix)
                    if layout and group.suits(layout, first.base):
                        candidates.append(layout)
        return min(
            [*candidates, views.dense(buffer, first.base)] if group.along == -1 else candidates,
            key=misses,
        )


_LARGE_MASK = 1 << 18
"""The fewest elements of a recomputed mask.

A smaller one stays in cache, and is cheaper to load.
"""

_MASK_GROWTH = 64

_FEW_ROWS = 4

_WORTH_A_COPY = 1 << 12

_LAYOUT_COPY = "a copy, into the layout that the node's kernel reads"
RESHAPE_COPY = "a copy, since strides cannot express the reshape"


def _before_windows(nodes: Sequence[Node]) -> set[Node]:
    """The nodes whose next anchor, on some path, is a convolution or a pool across channels."""
    found: set[Node] = set()
    for node in reversed(nodes):
        op = node.op
        is_window = isinstance(op, p.Window) or (isinstance(op, p.Conv) and not op.along_lines)
        if is_window if isinstance(op, p.ANCHORS) else node in found:
            found.update(node.inputs)
    return found


def _per_row(value: FusedValue, group: Group) -> FusedValue:
    """A row's result that was spread over the row needs to be stored only once."""
    if not group.reduced or value.base != group.shape or (value.term, value.base) in group.readable:
        return value
    if not terms.is_per_row(value.term, group.reduced):
        return value
    base = tuple(1 if axis in group.reduced else n for axis, n in enumerate(group.shape))
    spread = views.View(p.Broadcast(group.shape), base, group.shape)
    return FusedValue(value.term, group, base, (spread, *value.chain))
