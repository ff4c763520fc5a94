"""Writes random loops that update their state in place, while its earlier values are still read."""

import itertools

import numpy as np
from random_programs import Block
from support import Net


class Updating(Block):
    """Each update takes a state with at least one row or element, and gives such a state."""

    def updated(self, state, kind):
        for _ in range(self.random.randint(1, 3)):
            self.meddle()
            own = [self.scatter, self.swap_last] if kind == "matrix" else [self.set, self.rotate]
            update = self.random.choice(own * 2 + [self.in_loop, self.in_branch] * (self.depth < 3))
            state = self.add(kind, update(state, kind))
        self.meddle()
        return state

    def any(self, kind):
        return self.random.choice(self.values[kind][-4:])

    def meddle(self):
        rules = [self.do_arithmetic, self.do_product, self.do_slice, self.do_select, self.do_count]
        for rule in self.random.choices([*rules, self.take], k=self.random.randint(0, 2)):
            rule()

    def take(self):
        sequence = self.any("sequence")
        at = self.net.Mod(self.any("integer"), self.net.SequenceLength(sequence))
        self.add("matrix", self.net.SequenceAt(sequence, at))

    def row(self, x):
        own = self.random.random() < 0.3
        return self.net.Slice(x, [-1], [2**62]) if own else self.small(self.total())

    def scatter(self, x, _):
        net = self.net
        at = net.Mod(self.any("integer"), net.Gather(net.Shape(x), 0))
        if self.random.random() < 0.5:
            return net.ScatterND(x, net.Reshape(at, [1, 1]), self.row(x))
        return net.ScatterElements(
            x, net.Expand(at, [1, 3]), self.small(self.row(x)), reduction="add"
        )

    def swap_last(self, x, _):
        return self.net.Concat(self.net.Slice(x, [0], [-1]), self.row(x), axis=0)

    def element(self):
        return self.any("matrix") if self.random.random() < 0.2 else self.small(self.total())

    def set(self, sequence, _):
        length = self.net.SequenceLength(sequence)
        at, other = (self.net.Mod(self.any("integer"), length) for _ in range(2))
        shorter = self.net.SequenceErase(sequence, at)
        return self.net.SequenceInsert(shorter, self.element(), self.random.choice([at, other]))

    def rotate(self, sequence, _):
        shorter = self.net.SequenceErase(sequence, *self.random.choice([[0], [0], [-1], []]))
        return self.net.SequenceInsert(shorter, self.element())

    def in_branch(self, state, kind):
        arms = {}
        for name in ("then_branch", "else_branch"):
            body, _ = self.inner()
            result = body.updated(state, kind) if self.random.random() < 0.7 else state
            arms[name] = body.close([result, body.any("matrix")], [kind, "matrix"])
        state, other = self.net.If(self.condition(), outputs=2, **arms)
        self.add("matrix", other)
        return state

    def in_loop(self, state, kind):
        body, (_, going, own, _) = self.inner("integer", "boolean", kind, "matrix")
        results = [going, body.updated(own, kind), body.any("matrix")]
        graph = body.close(results, ["boolean", kind, "matrix"])
        count = self.any("integer") if self.depth == 0 else self.random.randint(1, 3)
        state, other = self.net.Loop(count, True, state, self.any("matrix"), body=graph, outputs=2)
        self.add("matrix", other)
        return state


def random_updates(random):
    block = Updating(random, itertools.count(), 0, {}, net := Net())
    block.add("integer", net.input("count", [], np.int64))
    block.add("sequence", net.SplitToSequence(block.add("matrix", net.input("x", ["n", 3]))))
    kind = random.choice(["matrix", "sequence"])
    block.add(kind, block.in_loop(block.any(kind), kind))
    outputs = [*block.values["matrix"][-2:], block.values["sequence"][-1]]
    return net.model(*map(net.Identity, outputs))
