"""Tiny seeded models of eight families, with the patterns that exporters write for them."""

import math

import numpy as np
import onnx
from support import Net, normal


class Layers(Net):
    """A `Net` with the usual layers, whose weights keep activations near unit size."""

    def weight(self, *shape, fan_in=None):
        values = normal(*shape, seed=len(self.graph.node))
        return values / np.float32(math.sqrt(fan_in or shape[0]))

    def bias(self, size):
        return self.weight(size, fan_in=100)

    def dense(self, x, inputs, outputs, bias=True):
        y = self.MatMul(x, self.weight(inputs, outputs))
        return self.Add(y, self.bias(outputs)) if bias else y

    def conv(self, x, inputs, outputs, taps, stride=1, group=1):
        filters = self.weight(
            outputs, inputs // group, *taps, fan_in=inputs // group * math.prod(taps)
        )
        window = {"kernel_shape": taps, "pads": [n // 2 for n in taps] * 2}
        strides = [stride] * len(taps)
        return self.Conv(x, filters, self.bias(outputs), strides=strides, group=group, **window)

    def gelu(self, x):
        return self.Mul(self.Mul(x, self.Add(self.Erf(self.Div(x, math.sqrt(2))), 1.0)), 0.5)

    def layer_norm(self, x, width):
        scale, shift = 1 + self.bias(width), self.bias(width)
        if self.opset >= 17:
            return self.LayerNormalization(x, scale, shift, axis=-1, epsilon=1e-5)
        centered = self.Sub(x, self.ReduceMean(x, axes=[-1]))
        variance = self.ReduceMean(self.Pow(centered, 2.0), axes=[-1])
        normalized = self.Div(centered, self.Sqrt(self.Add(variance, 1e-5)))
        return self.Add(self.Mul(normalized, scale), shift)

    def rms_norm(self, x, width):
        square = self.ReduceMean(self.Pow(x, 2.0), axes=[-1])
        inverse = self.Div(1.0, self.Sqrt(self.Add(square, 1e-5)))
        return self.Mul(1 + self.bias(width), self.Mul(x, inverse))

    def heads(self, x, count, size, perm=(0, 2, 1, 3)):
        return self.Transpose(self.Reshape(x, [0, 0, count, size]), perm=perm)

    def attend(self, queries, transposed_keys, values, mask, width, size):
        scores = self.Div(self.MatMul(queries, transposed_keys), math.sqrt(size))
        weights = self.Softmax(self.Add(scores, mask) if mask else scores, axis=3)
        mixed = self.Transpose(self.MatMul(weights, values), perm=[0, 2, 1, 3])
        return self.Reshape(mixed, [0, 0, width])

    def self_attention(self, x, width, count, mask=None):
        q, k, v = (
            self.heads(self.dense(x, width, width), count, width // count, perm)
            for perm in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
        )
        return self.dense(self.attend(q, k, v, mask, width, width // count), width, width)

    def feed_forward(self, x, width):
        return self.dense(self.gelu(self.dense(x, width, 2 * width)), 2 * width, width)

    def typed_model(self, *outputs):
        """Converters need outputs that declare their types."""
        return onnx.shape_inference.infer_shapes(self.model(*outputs), strict_mode=True)


def _images(*shape):
    return lambda seed: {"x": normal(*shape, seed=seed)}


def resnet():
    net = Layers(17)
    x = net.Relu(net.conv(net.input("x", ["batch", 3, 32, 32]), 3, 16, (3, 3)))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.Relu(net.Add(net.conv(x, 16, 16, (3, 3)), x))
    net.Gemm(net.Flatten(net.GlobalAveragePool(x)), net.weight(40, 16), net.bias(40), transB=1)
    return net.typed_model(), _images(2, 3, 32, 32), None


def mobilenet():
    """An inverted residual block, large enough to be computed as one band."""
    net = Layers(13)
    x = net.Clip(net.conv(net.input("x", [1, 16, 56, 56]), 16, 96, (1, 1)), 0.0, 6.0)
    x = net.Clip(net.conv(x, 96, 96, (3, 3), group=96), 0.0, 6.0)
    net.conv(x, 96, 24, (1, 1))
    return net.typed_model(), _images(1, 16, 56, 56), None


def unet():
    net = Layers(13)
    skip = net.LeakyRelu(net.conv(net.input("x", [1, 3, 16, 16]), 3, 8, (3, 3)), alpha=0.1)
    low = net.AveragePool(skip, kernel_shape=[2, 2], strides=[2, 2])
    low = net.Mul(low, net.Sigmoid(low))
    grown = net.ConvTranspose(low, net.weight(8, 8, 2, 2), kernel_shape=[2, 2], strides=[2, 2])
    resized = net.Resize(low, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
    net.Sigmoid(net.conv(net.Concat(skip, grown, resized, axis=1), 24, 2, (1, 1)))
    return net.typed_model(), _images(1, 3, 16, 16), None


def ocr():
    """A line of text: convolutions with squeeze and excitation, then a softmax for each column."""
    net = Layers(14)
    x = net.HardSwish(net.conv(net.input("x", [1, 3, 8, "width"]), 3, 32, (3, 3), stride=2))
    x = net.Mul(x, net.HardSigmoid(net.conv(net.GlobalAveragePool(x), 32, 32, (1, 1))))
    columns = net.Transpose(net.ReduceMean(x, axes=[2], keepdims=0), perm=[0, 2, 1])
    net.Softmax(net.dense(columns, 32, 12), axis=2)
    return net.typed_model(), _images(1, 3, 8, 40), None


def lstm():
    net = Layers(13)
    x = net.Relu(net.conv(net.input("x", ["batch", 8, 24]), 8, 16, (3,), stride=2))
    weights = (net.weight(1, 4 * 32, n, fan_in=n) for n in (16, 32))
    states = net.LSTM(net.Transpose(x, perm=[2, 0, 1]), *weights, hidden_size=32)
    net.Tanh(net.dense(net.Squeeze(states, [1]), 32, 8))
    return net.typed_model(), _images(2, 8, 24), None


def bert():
    """Opset 11, where LayerNorm and GELU are spelled out."""
    net, width = Layers(11), 32
    ids, mask, types = (
        net.input(name, ["batch", "sequence"], np.int64)
        for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    length = net.Unsqueeze(net.Gather(net.Shape(ids), 1), axes=[0])
    positions = net.Slice(np.arange(16)[None], [0], length, [1], [1])
    x = net.Add(net.Gather(normal(50, width), ids), net.Gather(normal(2, width), types))
    x = net.layer_norm(net.Add(x, net.Gather(normal(16, width), positions)), width)
    mask = net.Cast(net.Unsqueeze(net.Unsqueeze(mask, axes=[1]), axes=[2]), to=1)
    mask = net.Mul(net.Sub(1.0, mask), -10000.0)
    x = net.layer_norm(net.Add(net.self_attention(x, width, 2, mask), x), width)
    net.layer_norm(net.Add(net.feed_forward(x, width), x), width)

    def feed(seed):
        ids = np.random.default_rng(seed).integers(0, 50, (2, 9))
        mask = (np.arange(9) < np.array([[9], [6]])).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}

    return net.typed_model(), feed, ("bert", 2, width)


def vit():
    net, width = Layers(17), 32
    filters = net.weight(width, 3, 4, 4, fan_in=48)
    patches = net.Conv(net.input("x", [1, 3, 16, 16]), filters, strides=[4, 4])
    tokens = net.Transpose(net.Reshape(patches, [1, width, 16]), perm=[0, 2, 1])
    x = net.Add(net.Concat(normal(1, 1, width), tokens, axis=1), normal(1, 17, width))
    x = net.Add(net.self_attention(net.layer_norm(x, width), width, 2), x)
    x = net.Add(net.feed_forward(net.layer_norm(x, width), width), x)
    net.dense(net.Gather(net.layer_norm(x, width), 0, axis=1), width, 40)
    return net.typed_model(), _images(1, 3, 16, 16), ("vit", 2, width)


def decoder():
    """A Llama layer with a KV cache. As in real ones, one channel's square overflows float16."""
    net, width, size = Layers(17), 32, 16
    ids, positions = (net.input(x, [1, "new"], np.int64) for x in ("input_ids", "position_ids"))
    mask = net.input("mask", [1, 1, "new", "total"], np.bool_)
    pasts = [net.input(f"past_{x}", [1, 2, "past", size]) for x in ("key", "value")]
    table = 60 * normal(50, width)
    table[:, 3] = 300
    x = net.Gather(table, ids)
    angles = np.tile(np.outer(np.arange(16), 0.5 ** np.arange(size // 2)), 2).astype(np.float32)
    cos, sin = (net.Unsqueeze(net.Gather(f(angles), positions), [1]) for f in (np.cos, np.sin))

    def rotated(y):
        low, high = net.Split(y, outputs=2, axis=3)
        return net.Add(net.Mul(y, cos), net.Mul(net.Concat(net.Neg(high), low, axis=3), sin))

    normed = net.rms_norm(x, width)
    q, k, v = (net.heads(net.dense(normed, width, width, False), 2, size) for _ in range(3))
    keys, values = net.Concat(pasts[0], rotated(k), axis=2), net.Concat(pasts[1], v, axis=2)
    hidden = net.Where(mask, 0.0, float(np.finfo(np.float32).min))
    mixed = net.attend(
        rotated(q), net.Transpose(keys, perm=[0, 1, 3, 2]), values, hidden, width, size
    )
    x = net.Add(x, net.Mul(net.dense(mixed, width, width, False), 60.0))
    normed = net.rms_norm(x, width)
    gate, up = (net.dense(normed, width, 50, False) for _ in range(2))
    logits = net.Mul(net.Mul(gate, net.Sigmoid(gate)), up)

    def feed(seed):
        return {
            "input_ids": np.random.default_rng(seed).integers(0, 50, (1, 5)),
            "position_ids": np.arange(3, 8)[None],
            "mask": np.tri(5, 8, 3, bool)[None, None],
            "past_key": normal(1, 2, 3, size, seed=seed),
            "past_value": normal(1, 2, 3, size, seed=seed + 100),
        }

    return net.typed_model(logits, keys, values), feed, ("qwen3", 2, width)


FAMILIES = {x.__name__: x for x in (resnet, mobilenet, unet, ocr, lstm, bert, vit, decoder)}
"""Each gives a model, a function from a seed to a feed, and the transformer optimizer's options."""
