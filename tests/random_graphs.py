"""Grows random graphs with ragged and symbolic sizes, shared values and several outputs."""

import math
from dataclasses import dataclass

import numpy as np
from support import Net

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33)
LARGEST = 40_000


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)


class Grower:
    """Every value is float32 and of moderate size, and every operator is continuous or reads a
    fed mask, so that right evaluations differ by rounding alone."""

    def __init__(self, random):
        self.random, self.net = random, Net()
        self.numbers = np.random.default_rng(random.randint(0, 1 << 16))
        self.values, self.feed = [], {}

    def model(self, steps):
        random = self.random
        self.values.append(
            self.input([random.choice(SIZES) for _ in range(min(random.randint(1, 5), 4))])
        )
        rules = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        rules += [self.add_binary] * 3 + [self.add_unary, self.add_transpose, self.add_reshape]
        rules += [self.add_conv, self.add_inverted_residual]
        for _ in range(steps):
            x = self.values[-1] if random.randint(0, 3) else random.choice(self.values)
            if x.rank and math.prod(x.shape) <= LARGEST and (made := random.choice(rules)(x)):
                self.values.append(Value(made[0], tuple(made[1])))
        outputs = [self.values[-1], *(random.choice(self.values) for _ in range(self.pick(3)))]
        return self.net.model(*(self.net.Identity(value.name) for value in outputs))

    def pick(self, count):
        return self.random.randint(0, count - 1)

    def array(self, shape, scale=1.0):
        return np.asarray(self.numbers.standard_normal(tuple(shape)) * scale, np.float32)

    def fed(self, array):
        name = f"x{len(self.feed)}"
        self.feed[name] = array
        declared = [self.random.choice((n, n, f"n{n}", f"n{n}", None)) for n in array.shape]
        return self.net.input(name, declared, array.dtype)

    def input(self, shape, scale=1.0):
        return Value(self.fed(self.array(shape, scale)), tuple(shape))

    def operand(self, shape, scale=1.0):
        return self.input(shape, scale).name if self.pick(3) == 0 else self.array(shape, scale)

    def thinned(self, shape):
        return [n if self.pick(3) else 1 for n in shape[self.pick(len(shape) + 1) :]]

    def add_unary(self, x):
        operators = ("Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Gelu", "LeakyRelu", "Sin")
        return getattr(self.net, self.random.choice(operators))(x.name), x.shape

    def add_binary(self, x):
        fitting = [v for v in self.values if _broadcast(v.shape, x.shape)]
        if self.pick(2):
            other = self.random.choice(fitting)
            operand, shape = other.name, other.shape
        else:
            shape = self.thinned(x.shape) if self.pick(6) else [2, *self.thinned(x.shape)]
            if not _broadcast(shape, x.shape):
                return None
            operand = self.operand(shape)
        operands = (x.name, operand) if self.pick(2) else (operand, x.name)
        operator = self.random.choice(("Add", "Add", "Mul", "Sub", "Max", "Min"))
        return getattr(self.net, operator)(*operands), np.broadcast_shapes(x.shape, tuple(shape))

    def add_where(self, x):
        mask = self.fed(np.asarray(self.array(self.thinned(x.shape)) > 0))
        return self.net.Where(mask, x.name, self.operand(self.thinned(x.shape))), x.shape

    def add_transpose(self, x):
        order = self.random.sample(range(x.rank), x.rank)
        return self.net.Transpose(x.name, perm=order), [x.shape[axis] for axis in order]

    def add_reshape(self, x):
        axis, shape, net = self.pick(x.rank), list(x.shape), self.net
        before, after = net.Shape(x.name, end=axis), net.Shape(x.name, start=axis + 1)
        if self.pick(2) and axis + 1 < x.rank:
            shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
            middle, after = [-1], net.Shape(x.name, start=axis + 2)
        elif x.rank < 6:
            part = self.random.choice([n for n in range(1, 9) if shape[axis] % n == 0])
            order = 1 if self.pick(2) else -1
            shape[axis : axis + 1], middle = (
                [part, shape[axis] // part][::order],
                [part, -1][::order],
            )
        else:
            return None
        return net.Reshape(x.name, net.Concat(before, middle, after, axis=0)), shape

    def add_slice(self, x):
        axis, step = self.pick(x.rank), self.random.choice((1, 1, 2, -1, -3))
        size = x.shape[axis]
        start, end = self.random.randint(-size, size), self.random.randint(-size - 1, size + 20)
        if not (count := len(range(size)[start:end:step])):
            return None
        return self.net.Slice(x.name, [start], [end], [axis], [step]), _with(x.shape, axis, count)

    def add_concat(self, x):
        axis = self.pick(x.rank)
        alike = [v for v in self.values if v.rank == x.rank]
        alike = [v for v in alike if _with(v.shape, axis, 0) == _with(x.shape, axis, 0)]
        parts = [x, self.random.choice(alike)]
        if self.pick(2):
            parts.insert(self.pick(3), self.input(_with(x.shape, axis, 1 + self.pick(5))))
        size = sum(part.shape[axis] for part in parts)
        return self.net.Concat(*(p.name for p in parts), axis=axis), _with(x.shape, axis, size)

    def add_pad(self, x):
        mode = self.random.choice(("constant", "constant", "edge", "reflect"))
        pads = [min(self.pick(3), n - 1) * self.pick(2) for n in x.shape * 2]
        shape = [n + pads[axis] + pads[x.rank + axis] for axis, n in enumerate(x.shape)]
        return self.net.Pad(x.name, pads, float(self.pick(2)), mode=mode), shape

    def add_expand(self, x):
        shape = [n if n > 1 else 1 + self.pick(4) for n in x.shape]
        target = [1 if n > 1 else size for n, size in zip(x.shape, shape, strict=True)]
        return self.net.Expand(x.name, target), shape

    def add_gather(self, x):
        axis = self.pick(x.rank)
        shape = [1 + self.pick(9) for _ in range(self.pick(3))]
        indices = np.asarray(self.numbers.integers(-x.shape[axis], x.shape[axis], shape))
        result = self.net.Gather(x.name, self.fed(indices) if self.pick(2) else indices, axis=axis)
        return result, (*x.shape[:axis], *shape, *x.shape[axis + 1 :])

    def add_reduce(self, x):
        axes, keep = self.random.sample(range(x.rank), 1 + self.pick(x.rank)), min(self.pick(4), 1)
        operator = self.random.choice(("ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"))
        shape = [1 if a in axes else n for a, n in enumerate(x.shape) if keep or a not in axes]
        return getattr(self.net, operator)(x.name, axes, keepdims=keep), shape

    def add_running_sum(self, x):
        axis, flags = self.pick(x.rank), {"exclusive": self.pick(2), "reverse": self.pick(2)}
        return self.net.Div(self.net.CumSum(x.name, axis, **flags), float(x.shape[axis])), x.shape

    def add_softmax(self, x):
        operator = self.random.choice(("Softmax", "LogSoftmax"))
        return getattr(self.net, operator)(x.name, axis=self.pick(x.rank)), x.shape

    def add_layer_norm(self, x):
        axis = self.pick(x.rank)
        scale, bias = self.operand(x.shape[axis:]), self.operand(x.shape[axis:])
        return self.net.LayerNormalization(x.name, scale, bias, axis=axis, epsilon=0.1), x.shape

    def add_matmul(self, x):
        depth, columns = x.shape[-1], self.random.choice(SIZES)
        batch = self.thinned(x.shape[:-2]) if self.pick(2) else []
        if self.pick(4) == 0 and x.rank > 1:
            flipped = self.net.Transpose(x.name, perm=_last_two_swapped(x.rank))
            product = self.net.MatMul(x.name, flipped)
            return self.net.Div(product, float(depth)), (*x.shape[:-1], x.shape[-2])
        right = self.operand((*batch, depth, columns), depth**-0.5)
        return self.net.MatMul(x.name, right), (*x.shape[:-1], columns)

    def add_attention(self, x):
        if x.rank < 2:
            return None
        net, keys, width = self.net, self.random.choice(SIZES), self.random.choice(SIZES)
        batch = self.thinned(x.shape[:-2])
        k = self.input((*batch, keys, x.shape[-1]), x.shape[-1] ** -0.5)
        scores = net.MatMul(x.name, net.Transpose(k.name, perm=_last_two_swapped(k.rank)))
        shape = (*x.shape[:-1], keys)
        if self.pick(2):
            scores = net.Add(scores, self.operand(self.thinned(shape)))
        weights = net.Softmax(scores, axis=-1)
        if self.pick(4) == 0:
            self.values.append(Value(self.random.choice((scores, weights)), shape))
        return net.MatMul(weights, self.input((*batch, keys, width)).name), (*x.shape[:-1], width)

    def window(self, x, pads_within):
        spatial, rank = x.shape[2:], x.rank - 2
        taps = [min(self.random.choice((1, 2, 3, 3, 5)), n) for n in spatial]
        gaps = [
            2 if self.pick(4) == 0 and 2 * t <= n else 1 for t, n in zip(taps, spatial, strict=True)
        ]
        pads = [self.pick(t if pads_within else 3) for t in taps * 2]
        strides = [self.random.choice((1, 1, 2, 3)) for _ in spatial]
        positions = [
            (n + pads[a] + pads[rank + a] - (taps[a] - 1) * gaps[a] - 1) // strides[a] + 1
            for a, n in enumerate(spatial)
        ]
        return {
            "kernel_shape": taps,
            "dilations": gaps,
            "pads": pads,
            "strides": strides,
        }, positions

    def add_conv(self, x, group=None, pointwise=False):
        if not 3 <= x.rank <= 5:
            return None
        channels = x.shape[1]
        group = group or self.random.choice(
            [1, 1, channels, *(n for n in (2, 3) if channels % n == 0)]
        )
        filters = group * (
            self.random.choice(SIZES) if group <= 3 else self.random.choice((1, 1, 2))
        )
        attributes, positions = self.window(x, pads_within=False)
        if pointwise:
            attributes, positions = {"kernel_shape": [1] * len(positions)}, x.shape[2:]
        shape = (filters, channels // group, *attributes["kernel_shape"])
        operands = [self.operand(shape, math.prod(shape[1:]) ** -0.5), self.operand([filters])]
        result = self.net.Conv(x.name, *operands[: 1 + self.pick(2)], group=group, **attributes)
        return result, (x.shape[0], filters, *positions)

    def add_inverted_residual(self, x):
        if x.rank != 4:
            return None
        wide = Value(*self.add_conv(x, group=1, pointwise=self.pick(3)))
        wide = self.random.choice((wide, Value(*self.add_unary(wide))))
        mixed = Value(
            *(self.add_conv(wide, wide.shape[1]) if self.pick(3) else self.add_pool(wide))
        )
        if self.pick(5) == 0:
            self.values += [wide, mixed]
        return self.add_conv(mixed, group=1, pointwise=self.pick(4))

    def add_pool(self, x):
        if not 3 <= x.rank <= 5:
            return None
        attributes, positions = self.window(x, pads_within=True)
        if self.pick(2):
            result = self.net.MaxPool(x.name, **attributes)
        else:
            result = self.net.AveragePool(x.name, count_include_pad=self.pick(2), **attributes)
        return result, (*x.shape[:2], *positions)


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _last_two_swapped(rank):
    return [*range(rank - 2), rank - 1, rank - 2]


def _broadcast(a, b):
    pairs = list(zip(a[::-1], b[::-1], strict=False))
    fits = all(m == n or 1 in (m, n) for m, n in pairs)
    return fits and math.prod(np.broadcast_shapes(tuple(a), tuple(b))) <= LARGEST
