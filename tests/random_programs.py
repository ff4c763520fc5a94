"""Writes random programs of nested branches and loops, over matrices and sequences of them.

A matrix has three columns and any number of rows, which may change from round to round and may be
0. Its elements are small integers, so that every engine takes the same branches.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper
from support import Net

TYPES = {
    "matrix": helper.make_tensor_type_proto(TensorProto.FLOAT, [None, 3]),
    "row": helper.make_tensor_type_proto(TensorProto.FLOAT, [3]),
    "integer": helper.make_tensor_type_proto(TensorProto.INT64, []),
    "boolean": helper.make_tensor_type_proto(TensorProto.BOOL, []),
}
TYPES["sequence"] = helper.make_sequence_type_proto(TYPES["matrix"])


@dataclass
class Block:
    """A graph that is being written, and the values that it can see."""

    random: object
    names: object
    depth: int
    values: dict
    net: Net = None

    def inner(self, *kinds):
        """A body with inputs of these kinds, and their names."""
        net = Net(prefix=f"b{next(self.names)}")
        values = {kind: list(names) for kind, names in self.values.items()}
        body = replace(self, depth=self.depth + 1, values=values, net=net)
        given = [f"{net.prefix}in{i}" for i in range(len(kinds))]
        for name, kind in zip(given, kinds, strict=True):
            net.graph.input.add(name=name, type=TYPES[kind])
            body.add(kind, name)
        return body, given

    def close(self, results, kinds):
        for name, kind in zip(results, kinds, strict=True):
            self.net.graph.output.add(name=self.net.Identity(name), type=TYPES[kind])
        return self.net.graph

    def add(self, kind, name):
        self.values.setdefault(kind, []).append(name)
        return name

    def any(self, kind):
        names = self.values[kind]
        return names[-1] if self.random.random() < 0.6 else self.random.choice(names)

    def write(self, steps):
        rules = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        rules += [self.branch, self.loop, self.loop, self.scan] * (3 - self.depth)
        for _ in range(steps):
            self.random.choice(rules)()

    def kinds(self):
        return self.random.choices(["matrix", "matrix", "sequence"], k=self.random.randint(1, 3))

    def small(self, x):
        return self.net.Mod(x, 7.0, fmod=1)

    def total(self):
        return self.net.ReduceSum(self.any("matrix"), [0])

    def condition(self):
        net, form = self.net, self.random.randrange(3)
        if form == 0:
            return net.Greater(self.small(net.ReduceSum(self.any("matrix"), keepdims=0)), 1.0)
        number = self.any("integer") if form == 1 else net.Gather(net.Shape(self.any("matrix")), 0)
        return net.Less(number, self.random.randint(1, 4))

    def do_arithmetic(self):
        self.add("matrix", self.small(self.net.Add(self.any("matrix"), self.total())))

    def do_product(self):
        weights = np.float32([self.random.choices(range(4), k=3) for _ in range(3)])
        self.add("matrix", self.small(self.net.MatMul(self.any("matrix"), weights)))

    def do_append(self):
        last = self.net.Slice(self.any("matrix"), [-2], [2**62])
        self.add("matrix", self.net.Concat(self.any("matrix"), last, axis=0))

    def do_slice(self):
        at = self.net.Unsqueeze(self.any("integer"), [0])
        ends = [(at, self.net.Add(at, 1)), ([0], at), (at, [99]), (self.net.Neg(at), [99])]
        self.add("matrix", self.net.Slice(self.any("matrix"), *self.random.choice(ends)))

    def do_select(self):
        first = self.net.Gather(x := self.any("matrix"), 0, axis=1)
        self.add("matrix", self.net.Compress(x, self.net.Greater(first, 2.0), axis=0))

    def do_count(self):
        total = self.net.Cast(
            self.net.ReduceSum(self.any("matrix"), keepdims=0), to=TensorProto.INT64
        )
        self.add("integer", self.net.Mod(total, 4))

    def longer(self):
        """A sequence with one more element, and a position in it."""
        net, sequence = self.net, self.any("sequence")
        place = net.Mod(self.any("integer"), net.Add(net.SequenceLength(sequence), 1))
        where = [place] if self.random.random() < 0.3 else []
        return net.SequenceInsert(sequence, self.any("matrix"), *where), place

    def do_insert(self):
        self.add("sequence", self.longer()[0])

    do_insert_again = do_insert

    def do_take(self):
        self.add("matrix", self.net.SequenceAt(*self.longer()))

    def do_erase(self):
        self.add("sequence", self.net.SequenceErase(*self.longer()))

    def do_join(self):
        whole = self.net.ConcatFromSequence(self.longer()[0], axis=0)
        self.add("matrix", self.net.Slice(whole, [-5], [2**62]))

    def branch(self):
        kinds, graphs = self.kinds(), []
        for _ in range(2):
            body, _ = self.inner()
            body.write(self.random.randint(0, 3))
            graphs.append(body.close(map(body.any, kinds), kinds))
        arms = {"then_branch": graphs[0], "else_branch": graphs[1]}
        self.results(self.net.If(self.condition(), outputs=len(kinds), **arms), kinds)

    def results(self, names, kinds):
        for name, kind in zip([names] if len(kinds) == 1 else names, kinds, strict=True):
            self.add("matrix" if kind == "row" else kind, name)

    def loop(self):
        kinds = self.kinds()
        body, (_, going, *_) = self.inner("integer", "boolean", *kinds)
        body.write(self.random.randint(1, 4))
        going = body.condition() if self.random.random() < 0.3 else going
        row = body.net.Reshape(body.small(body.total()), [3])
        graph = body.close([going, *map(body.any, kinds), row], ["boolean", *kinds, "row"])
        count = self.any("integer") if self.random.random() < 0.6 else self.random.randint(1, 4)
        starts = self.condition() if self.random.random() < 0.2 else True
        names = self.net.Loop(
            count, starts, *map(self.any, kinds), body=graph, outputs=len(kinds) + 1
        )
        self.results(names[::-1], ["row", *kinds[::-1]])

    def scan(self):
        body, (state, item) = self.inner("row", "row")
        body.add("matrix", body.net.Unsqueeze(body.net.Add(state, item), [0]))
        body.write(self.random.randint(0, 2))
        rows = [body.net.Reshape(body.small(body.total()), [3]) for _ in range(2)]
        x = self.net.Concat(self.any("matrix"), np.float32([[1, 2, 3]]), axis=0)
        first, graph = self.net.Reshape(self.total(), [3]), body.close(rows, ["row", "row"])
        self.add("matrix", self.net.Scan(first, x, body=graph, num_scan_inputs=1, outputs=2)[1])


def random_program(random, steps):
    block = Block(random, itertools.count(), 0, {}, net := Net())
    block.add("sequence", net.SequenceEmpty())
    block.add("integer", net.input("count", [], np.int64))
    block.add("matrix", net.input("x", ["n", 3]))
    block.write(steps)
    outputs = [*block.values["matrix"][-2:], block.values["sequence"][-1]]
    return net.model(*map(net.Identity, outputs))


def random_feed(random):
    rows = random.choice((1, 2, 4, 5))
    x = np.float32(random.choices(range(7), k=3 * rows)).reshape(rows, 3)
    return {"x": x, "count": np.array(random.choice((0, 1, 3, 4, 5)))}
