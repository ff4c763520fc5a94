"""Networks with seeded weights for the GPU's benchmark. They need nothing but PyTorch."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

_BERT = {"bert": (768, 12, 12), "minilm": (384, 6, 12)}
"""The width, the layers and the heads."""


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs, momentum=1.0)]


class _Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)
        nn.init.constant_(branch[-1].weight, 0.2)  # as after training, or rounding errors explode

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


def _classifier(layers: list[nn.Module], width: int) -> nn.Module:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    with torch.no_grad():
        model(torch.randn(4, 3, 96, 96))  # which calibrates the batch norms
    return model


def _resnet50() -> nn.Module:
    layers, inputs = [*_conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for number in range(count):
            stride = 1 if number or width == 64 else 2
            branch = [*_conv(inputs, width, 1), nn.ReLU(), *_conv(width, width, 3, stride)]
            branch += [nn.ReLU(), *_conv(width, 4 * width, 1)]
            shortcut = [] if number else _conv(inputs, 4 * width, 1, stride)
            layers, inputs = [*layers, _Residual(branch, shortcut), nn.ReLU()], 4 * width
    return _classifier(layers, inputs)


def _mobilenetv2() -> nn.Module:
    layers = [*_conv(3, 32, 3, 2), nn.ReLU6(), *_conv(32, 32, 3, 1, 32), nn.ReLU6()]
    layers, inputs = [*layers, *_conv(32, 16, 1)], 16
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for width, count, stride in stages:
        for number in range(count):
            wide = 6 * inputs
            branch = [*_conv(inputs, wide, 1), nn.ReLU6()]
            branch += [*_conv(wide, wide, 3, 1 if number else stride, wide), nn.ReLU6()]
            branch += _conv(wide, width, 1)
            layers, inputs = [*layers, *([_Residual(branch, [])] if number else branch)], width
    return _classifier([*layers, *_conv(inputs, 1280, 1), nn.ReLU6()], 1280)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, norm_first: bool) -> None:
        super().__init__()
        self.heads, self.size, self.norm_first = heads, width // heads, norm_first
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def attend(self, x):
        *inputs, output = self.projections
        split = (one(x).reshape(x.shape[0], -1, self.heads, self.size) for one in inputs)
        mixed = functional.scaled_dot_product_attention(*(y.transpose(1, 2) for y in split))
        return output(mixed.transpose(1, 2).reshape(x.shape[0], -1, self.heads * self.size))

    def forward(self, x):
        for norm, part in zip(self.norms, (self.attend, self.mlp), strict=True):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x


class _Bert(nn.Module):
    def __init__(self, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, width), nn.Parameter(torch.randn(512, width))
        stack = (_Layer(width, heads, norm_first=False) for _ in range(layers))
        self.layers = nn.Sequential(nn.LayerNorm(width), *stack)

    def forward(self, x):
        return self.layers(self.words(x) + self.places[: x.shape[1]]).mean(1)


class _Vit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 768, 16, 16), nn.Parameter(torch.randn(197, 768))
        stack = (_Layer(768, 12, norm_first=True) for _ in range(12))
        self.layers, self.head = nn.Sequential(*stack, nn.LayerNorm(768)), nn.Linear(768, 1000)

    def forward(self, x):
        tokens = functional.pad(self.patches(x).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return self.head(self.layers(tokens + self.places).mean(1))


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    others = {"resnet50": _resnet50, "mobilenetv2": _mobilenetv2, "vit": _Vit}
    return (_Bert(*_BERT[name]) if name in _BERT else others[name]()).eval()


def feed(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """`shape` has the batch, and for text the length."""
    random = np.random.default_rng(0)
    if name in _BERT:
        return random.integers(1000, 30000, shape)
    return random.standard_normal((*shape, 3, 224, 224), np.float32).astype(dtype)


def export(name: str, dtype: str, path: str) -> None:
    """The older exporter needs no further package. The batch and the length stay open."""
    shape, axes = ((2, 16), {0: "batch", 1: "length"}) if name in _BERT else ((2,), {0: "batch"})
    x, model = torch.from_numpy(feed(name, shape, dtype)), network(name).to(getattr(torch, dtype))
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": axes}}
    with torch.no_grad():
        torch.onnx.export(model, (x,), path, dynamo=False, opset_version=20, **names)
