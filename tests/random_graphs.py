"""Grows random graphs with ragged and symbolic sizes, shared values and several outputs."""

import math
from dataclasses import dataclass

import numpy as np
from support import Net

SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 24, 33)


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

    largest = 40_000
    """No rule applies to a value of more elements."""

    def __init__(self, random):
        self.random, self.net = random, Net()
        self.numbers = np.random.default_rng(random.randint(0, 1 << 16))
        self.values, self.feed = [], {}

    def model(self, steps):
        random, rules = self.random, self.rules()
        self.values.append(self.input(self.first_shape()))
        for _ in range(steps):
            x = self.values[-1] if random.randint(0, 3) else random.choice(self.values)
            if x.rank and math.prod(x.shape) <= self.largest and (made := random.choice(rules)(x)):
                self.values.append(self.result(*made))
        outputs = [self.values[-1], *(random.choice(self.values) for _ in range(self.pick(3)))]
        return self.net.model(*(self.net.Identity(value.name) for value in outputs))

    def rules(self):
        rules = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        rules += [self.add_binary] * 3 + [self.add_unary, self.add_transpose, self.add_reshape]
        return [*rules, self.add_conv, self.add_inverted_residual]

    def first_shape(self):
        return [self.random.choice(SIZES) for _ in range(min(self.random.randint(1, 5), 4))]

    def result(self, name, shape):
        return Value(name, tuple(shape))

    def channels(self):
        return self.random.choice(SIZES)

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

    def broadcasts(self, a, b):
        pairs = list(zip(a[::-1], b[::-1], strict=False))
        fits = all(m == n or 1 in (m, n) for m, n in pairs)
        return fits and math.prod(np.broadcast_shapes(tuple(a), tuple(b))) <= self.largest

    def add_unary(self, x):
        operators = ("Relu", "Sigmoid", "Tanh", "Neg", "Abs", "Erf", "Gelu", "LeakyRelu", "Sin")
        return getattr(self.net, self.random.choice(operators))(x.name), x.shape

    def add_binary(self, x):
        fitting = [v for v in self.values if self.broadcasts(v.shape, x.shape)]
        if self.pick(2):
            other = self.random.choice(fitting)
            operand, shape = other.name, other.shape
        else:
            shape = self.thinned(x.shape) if self.pick(6) else [2, *self.thinned(x.shape)]
            if not self.broadcasts(shape, x.shape):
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
        depth, columns = x.shape[-1], self.channels()
        batch = self.thinned(x.shape[:-2]) if self.pick(2) else []
        if self.pick(4) == 0 and x.rank > 1:
            flipped = self.net.Transpose(x.name, perm=_last_two_swapped(x.rank))
            product = self.net.MatMul(x.name, flipped)
            return self.net.Div(product, float(depth)), (*x.shape[:-1], x.shape[-2])
        right = self.operand((*batch, depth, columns), depth**-0.5)
        return self.net.MatMul(x.name, right), (*x.shape[:-1], columns)

    def add_block_quantized_matmul(self, x):
        depth, columns, bits = x.shape[-1], self.channels(), self.random.choice((4, 4, 8))
        block = self.random.choice((16, 32, 64))
        blocks = -(-depth // block)
        codes = self.numbers.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8)
        scales = self.array([columns, blocks], 4 * depth**-0.5 / 2**bits)
        layout = {"K": depth, "N": columns, "bits": bits, "block_size": block}
        product = self.net.MatMulNBits(x.name, codes, scales, domain="com.microsoft", **layout)
        return product, (*x.shape[:-1], columns)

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
        filters = group * (self.channels() if group <= 3 else self.random.choice((1, 1, 2)))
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
        wide = self.result(*self.add_conv(x, group=1, pointwise=self.pick(3)))
        wide = self.random.choice((wide, self.result(*self.add_unary(wide))))
        mixed = self.result(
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


class LargeGrower(Grower):
    """Images and sequences of the sizes at which engines block, chain and transform their work."""

    largest = 1 << 20

    def rules(self):
        heavy = [self.add_conv, self.add_plain_conv, self.add_matmul, self.add_attention]
        return super().rules() + 2 * heavy + 6 * [self.add_inverted_residual]

    def first_shape(self):
        size = self.random.randint
        if self.pick(4):
            return [size(1, 2), self.random.choice((3, 16, 24, 32)), size(50, 72), size(50, 72)]
        return [size(1, 3), size(1, 4), size(60, 300), self.channels()]

    def channels(self):
        return self.random.choice((24, 64, 67, 96, 96))

    def operand(self, shape, scale=1.0):
        """Some engines take constant weights only."""
        return super().operand(shape, scale) if self.pick(4) == 0 else self.weights(shape, scale)

    def weights(self, shape, scale):
        return self.array(shape, scale)

    def add_plain_conv(self, x):
        if x.rank != 4:
            return None
        shape = (self.channels(), x.shape[1], 3, 3)
        result = self.net.Conv(x.name, self.weights(shape, (9 * shape[1]) ** -0.5), pads=[1] * 4)
        return result, _with(x.shape, 1, shape[0])


class QuantizedGrower(Grower):
    """Every value passes through 8 bits, as a static quantizer writes it.

    Scales are powers of two and the operators only add, multiply and move, so float32 is exact.
    Right evaluations then agree to the bit, also in how they round a tie.
    """

    def rules(self):
        names = "unary binary where transpose reshape slice concat pad gather matmul conv conv pool"
        rules = [getattr(self, f"add_{name}") for name in names.split()]
        return rules + 4 * [self.add_inverted_residual]

    def encoding(self):
        dtype, middle = self.random.choice(((np.uint8, 128), (np.uint8, 128), (np.int8, 0)))
        zero = middle + self.random.choice((0, 0, -5, 19, -100))
        return np.float32(2.0 ** -self.random.randint(3, 5)), dtype(zero)

    def result(self, name, shape):
        encoding = self.encoding()
        codes = self.net.QuantizeLinear(name, *encoding)
        return Value(self.net.DequantizeLinear(codes, *encoding), tuple(shape))

    def input(self, shape, scale=1.0):
        return self.result(super().input(shape, scale).name, shape)

    def operand(self, shape, scale=1.0):
        return self.input(shape, scale).name if self.pick(8) == 0 else self.weights(shape, scale)

    def weights(self, shape, scale):
        codes = self.numbers.integers(-31, 32, tuple(shape), np.int8)
        step = np.float32(2.0 ** round(math.log2(scale / 16)))
        if len(shape) < 2 or self.pick(2):
            return self.net.DequantizeLinear(codes, step, np.int8(self.random.choice((0, 0, 3))))
        axis = self.random.choice((0, 0, len(shape) - 1))
        steps = step * self.numbers.choice(np.float32([0.5, 1]), shape[axis])
        return self.net.DequantizeLinear(codes, steps, np.zeros(shape[axis], np.int8), axis=axis)

    def add_unary(self, x):
        return getattr(self.net, self.random.choice(("Relu", "Relu", "Neg", "Abs")))(
            x.name
        ), x.shape

    def add_matmul(self, x):
        depth, columns = x.shape[-1], self.channels()
        batch = self.thinned(x.shape[:-2]) if self.pick(3) == 0 else []
        right = self.operand((*batch, depth, columns), depth**-0.5)
        return self.net.MatMul(x.name, right), (*x.shape[:-1], columns)

    def add_pool(self, x):
        if not 3 <= x.rank <= 5:
            return None
        attributes, positions = self.window(x, pads_within=True)
        return self.net.MaxPool(x.name, **attributes), (*x.shape[:2], *positions)


class LargeQuantizedGrower(QuantizedGrower, LargeGrower):
    pass


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _last_two_swapped(rank):
    return [*range(rank - 2), rank - 1, rank - 2]
