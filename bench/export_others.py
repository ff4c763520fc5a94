"""Exports models of other families than the suite's, mostly with PyTorch's older exporter."""

import itertools
import sys
from pathlib import Path

import torch
import transformers as t
from export import FirstOutput
from torch import nn


def _block(inputs: int, outputs: int, taps=3, stride=1, act=nn.ReLU, groups=1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), act())


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)) -> None:
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(nn.Sequential(_block(a, b), _block(b, b)) for a, b in pairs)
        self.grow = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.up = nn.ModuleList(nn.Sequential(_block(b, a), _block(a, a)) for a, b in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        skips = []
        for level in self.down:
            skips.append(x := level(nn.functional.max_pool2d(x, 2) if skips else x))
        for grow, level, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([skip, grow(x)], 1))
        return (self.head(x),)


class Split(nn.Module):
    """A cross-stage block, as in the YOLO detectors."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first = _block(inputs, outputs, 1, act=nn.SiLU)
        self.inner = nn.Sequential(*(_block(half, half, act=nn.SiLU) for _ in range(2)))
        self.last = _block(3 * half, outputs, 1, act=nn.SiLU)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.inner(b)], 1))


class Detector(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128, 256)) -> None:
        super().__init__()
        self.stem = _block(3, widths[0], stride=2, act=nn.SiLU)
        self.stages = nn.ModuleList(
            nn.Sequential(_block(a, b, stride=2, act=nn.SiLU), Split(b, b))
            for a, b in itertools.pairwise(widths)
        )
        self.neck = nn.ModuleList(Split(3 * n, n) for n in widths[-2:1:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(_block(n, 64, act=nn.SiLU), nn.Conv2d(64, 84, 1)) for n in widths[:1:-1]
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        x = self.stem(x)
        maps = [x := stage(x) for stage in self.stages]
        levels = [x]
        for block, skip in zip(self.neck, maps[-2:0:-1], strict=True):
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), skip], 1))
            levels.append(x)
        found = [head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)]
        return (torch.cat(found, 2).sigmoid(),)


class Grouped(nn.Module):
    """A bottleneck whose 3×3 convolution has 32 groups, as in ResNeXt."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, stride = outputs // 2, 2 if outputs == 2 * inputs else 1
        middle = _block(half, half, stride=stride, groups=32)
        last = _block(half, outputs, 1, act=nn.Identity)
        self.inner = nn.Sequential(_block(inputs, half, 1), middle, last)
        projection = _block(inputs, outputs, 1, stride, nn.Identity)
        self.around = nn.Identity() if inputs == outputs else projection

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.inner(x) + self.around(x)).relu()


class Shuffled(nn.Module):
    """Works on half of the channels, and interleaves the halves, as in ShuffleNet V2."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half, self.keeps = outputs // 2, inputs == outputs

        def separable(width: int) -> list[nn.Module]:
            window = _block(width, width, 3, 1 if self.keeps else 2, nn.Identity, groups=width)
            return [window, _block(width, half, 1)]

        self.left = nn.Identity() if self.keeps else nn.Sequential(*separable(inputs))
        self.right = nn.Sequential(
            _block(half if self.keeps else inputs, half, 1), *separable(half)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, 1) if self.keeps else (x, x)
        both = torch.cat([self.left(a), self.right(b)], 1)
        batch, channels, height, width = both.shape
        halves = both.view(batch, 2, channels // 2, height, width)
        return halves.transpose(1, 2).reshape(batch, channels, height, width)


class Dense(nn.Module):
    """Appends 32 channels that are made from all before, or halves the image, as in DenseNet."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.grows, first = outputs > inputs, [nn.BatchNorm2d(inputs), nn.ReLU()]
        growth = [_block(inputs, 128, 1), nn.Conv2d(128, 32, 3, padding=1, bias=False)]
        transition = [nn.Conv2d(inputs, outputs, 1, bias=False), nn.AvgPool2d(2)]
        self.inner = nn.Sequential(*first, *(growth if self.grows else transition))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.inner(x)], 1) if self.grows else self.inner(x)


class Classifier(nn.Module):
    """A stem, a block from each width to the next, and a linear layer."""

    def __init__(self, block, widths: list[int], taps: int = 7) -> None:
        super().__init__()
        stem = [_block(3, widths[0], taps, 2), nn.MaxPool2d(3, 2, 1)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
        blocks = itertools.starmap(block, itertools.pairwise(widths))
        self.layers = nn.Sequential(*stem, *blocks, *head)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.layers(x),)


def calibrated(model: nn.Module, example: torch.Tensor) -> nn.Module:
    """Seeded weights need fitted batch norms, or the activations die out."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.reset_running_stats()
            nn.init.ones_(layer.weight)
    with torch.no_grad():
        model.train()(torch.randn(4, *example.shape[1:]))
    return model


def _published(name: str, kind=t.AutoModel, **options) -> nn.Module:
    return kind.from_pretrained(name, attn_implementation="eager", **options)


_IMAGE, _TOKENS = torch.randn(1, 3, 224, 224), torch.randint(1000, 2000, (1, 128))
_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_REGNET = {"hidden_sizes": [48, 104, 208, 440], "depths": [1, 3, 6, 6], "groups_width": 8}
_RESNEXT = [64, *[256] * 3, *[512] * 4, *[1024] * 6, *[2048] * 3]
_SHUFFLENET = [24, *[116] * 4, *[232] * 8, *[464] * 4]
_DENSENET = [
    n for a, b in ((2, 8), (4, 16), (8, 32), (16, 32)) for n in range(32 * a, 32 * b + 1, 32)
]

SEEDED = {
    "resnet18": (lambda: t.ResNetModel(t.ResNetConfig(**_RESNET18)), _IMAGE),
    "efficientnet": (lambda: t.EfficientNetModel(t.EfficientNetConfig(**_B0)), _IMAGE),
    "convnext": (lambda: t.ConvNextModel(t.ConvNextConfig()), _IMAGE),
    "segformer": (lambda: t.SegformerForSemanticSegmentation(t.SegformerConfig()), _IMAGE),
    "unet": (UNet, _IMAGE),
    "detector": (Detector, _IMAGE),
    "resnext": (lambda: Classifier(Grouped, _RESNEXT), _IMAGE),
    "shufflenet": (lambda: Classifier(Shuffled, _SHUFFLENET, taps=3), _IMAGE),
    "densenet": (lambda: Classifier(Dense, _DENSENET), _IMAGE),
    "regnet": (lambda: t.RegNetModel(t.RegNetConfig(**_REGNET)), _IMAGE),
    "swin": (lambda: t.SwinModel(t.SwinConfig()), _IMAGE),
    "mobilevit": (lambda: t.MobileViTModel(t.MobileViTConfig()), torch.randn(1, 3, 256, 256)),
    "mobilenetv1": (lambda: t.MobileNetV1Model(t.MobileNetV1Config()), _IMAGE),
    "poolformer": (lambda: t.PoolFormerModel(t.PoolFormerConfig()), _IMAGE),
    "pvt": (lambda: t.PvtModel(t.PvtConfig()), _IMAGE),
    "focalnet": (lambda: t.FocalNetModel(t.FocalNetConfig()), _IMAGE),
    "bit": (lambda: t.BitModel(t.BitConfig()), _IMAGE),
    "clip": (lambda: t.CLIPVisionModel(t.CLIPVisionConfig(attn_implementation="eager")), _IMAGE),
}
PUBLISHED = {
    "dinov2": (lambda: _published("facebook/dinov2-small"), _IMAGE),
    "distilgpt2": (
        lambda: _published("distilbert/distilgpt2", t.AutoModelForCausalLM, use_cache=False),
        _TOKENS,
    ),
    "t5_encoder": (lambda: _published("google-t5/t5-small", t.T5EncoderModel), _TOKENS),
    "whisper_encoder": (
        lambda: _published("openai/whisper-tiny").encoder,
        torch.randn(1, 80, 3000),
    ),
    "roberta": (lambda: _published("FacebookAI/roberta-base"), _TOKENS),
    "flan_encoder": (lambda: _published("google/flan-t5-small", t.T5EncoderModel), _TOKENS),
    "wav2vec2": (lambda: _published("facebook/wav2vec2-base-960h"), torch.randn(1, 32000)),
}


def export(name: str, path: Path) -> None:
    torch.manual_seed(0)
    make, example = (SEEDED | PUBLISHED)[name]
    model = calibrated(make(), example) if name in SEEDED else make()
    axes = {0: "batch", 2: "height", 3: "width"} if name in ("unet", "detector") else {0: "batch"}
    newer = name == "distilgpt2"  # which the older exporter cannot trace
    partial = path.with_suffix(".part")
    torch.onnx.export(
        FirstOutput(model).eval(),
        (example,),
        partial,
        input_names=["x"],
        dynamic_axes=None if newer else {"x": axes},
        opset_version=18 if newer else 17,
        dynamo=newer,
        external_data=False,
    )
    partial.replace(path)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]))
