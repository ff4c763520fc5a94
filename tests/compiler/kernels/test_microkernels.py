"""A micro-kernel that is only listed serves every kernel that multiplies."""

import numpy as np
import pytest
from support import Net, assert_close, check, engines, normal, run

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.kernels.cpu.microkernels import catalog
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Packing
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen

STEP = 8


@frozen()
class Toy(MicroKernel):
    """Each chunk of a row has a scale of its own, and each chunk of a panel lies upside down. No
    part of the GEMM could read either by chance."""

    prefix, packs_rows, vectors, dtype = "toy_", True, 2, F32

    rows: int = 3
    lanes: int = 4

    @staticmethod
    def objection(problem, target):
        return "" if problem.a.memory.dtype == F32 and not problem.scaling else "it takes float32"

    @classmethod
    def of(cls, shape, target, knobs):
        return cls()

    @property
    def row_format(self):
        return Packing(F32, STEP, STEP + 1, interleaved=self.rows)

    @property
    def panel_format(self):
        return Packing(F32, STEP, STEP * self.columns)

    def pack_row(self, k, to, source, span, table):
        x = source.load(span)
        scale = x.apply("abs").fold(Value.max).max(1e-9)
        to.store(x / scale)
        (to + STEP).store(scale)

    def pack_weights(self, b, shape):
        runs, width = b.reshape(-1, shape.depth, b.shape[-1]), b.shape[-1]
        runs = np.pad(runs, [(0, 0), (0, -shape.depth % STEP), (0, -width % self.columns)])
        batch = b.shape[: shape.problem.batch_rank]
        chunks = runs.reshape(*batch, -1, STEP, runs.shape[-1] // self.columns, self.columns)
        return np.moveaxis(chunks[..., ::-1, :, :], -2, len(batch))

    def pack_columns(self, k, to, staged, depth, table):
        for step in k.range(0, STEP):
            line = (staged + step * self.columns).load(Span(self.columns))
            (to + (STEP - 1 - step) * self.columns).store(line)

    def lower(self, finely):
        return (1,)

    def accumulate(self, k, tile):
        for step in k.range(0, tile.panel.depth):
            chunk, within = step // STEP, step % STEP
            line = tile.panel.start + (chunk * STEP + (STEP - 1 - within)) * self.columns
            for row, sums in zip(tile.rows, tile.sums, strict=True):
                record = row + chunk * (self.rows * (STEP + 1))
                x = (record + within).load() * (record + STEP).load()
                for vector, total in enumerate(sums):
                    weights = (line + vector * self.lanes).load(Span(self.lanes))
                    total.set(weights.fma(x, total.get()))

    def __str__(self):
        return "a toy"


class SlicedToy(Toy):
    slice_kb = (1,)


@pytest.fixture(params=[Toy, SlicedToy])
def toy(request, monkeypatch):
    monkeypatch.setattr(catalog, "MICRO_KERNELS", (request.param, *catalog.MICRO_KERNELS))
    return request.param


@pytest.mark.parametrize("constant", [True, False])
def test_matmul(constant, toy):
    net, feed = Net(), {"a": normal(2, 11, 77)} | ({} if constant else {"b": normal(2, 77, 21)})
    b = normal(2, 77, 21) if constant else net.input("b", [2, 77, "n"])
    net.Relu(net.MatMul(net.input("a", [2, "rows", 77]), b))
    assert engines(check(net.model(), feed, floor=1)) == ["toy_matmul"]


@pytest.mark.parametrize(
    ("engine", "constant"), [("toy_conv", True), ("toy_conv", False), ("toy_winograd", True)]
)
def test_convolution(engine, constant, toy, prefer_engines):
    prefer_engines(engine)
    net, w, feed = Net(), normal(19, 13, 3, 3), {"x": normal(2, 13, 9, 10)}
    feed |= {} if constant else {"w": w}
    x = net.input("x", ["n", 13, "h", "w"])
    net.Conv(x, w if constant else net.input("w", w.shape), normal(19), pads=[1] * 4)
    assert engine in engines(check(net.model(), feed, floor=10))


def test_causal_attention(toy):
    net = Net(opset=23)
    net.Attention(*(net.input(name, [1, 2, "t", 21]) for name in "qkv"), is_causal=1)
    feed = {name: normal(1, 2, 301, 21, seed=seed) for seed, name in enumerate("qkv")}
    assert "toy_attention" in engines(check(net.model(), feed, floor=1))


def test_a_chain(toy, monkeypatch):
    blocks = []
    monkeypatch.setattr(toy, "planned", lambda self, args: blocks.append(self) or self)
    net = Net()
    y = net.Relu(net.Conv(net.input("x", ["n", 3, "h", "w"]), normal(20, 3, 1, 1)))
    net.Conv(net.Conv(y, normal(20, 1, 3, 3), group=20), normal(11, 20, 1, 1))
    assert "band" in engines(check(net.model(), {"x": normal(1, 3, 67, 75)}, floor=1))
    assert len(blocks) == 2


def test_products_share_only_rows_of_one_format():
    """Weights with other bits, or with zero points, want other records of the same input."""
    net, random = Net(), np.random.default_rng(0)
    x, outputs = net.input("x", ["rows", 64]), []
    for bits, has_zeros in ((4, False), (4, True), (2, False)):
        weights = [random.integers(0, 256, (40, 2, 4 * bits), np.uint8), normal(40, 2)]
        weights += [random.integers(0, 256, (40, 1), np.uint8)] * has_zeros
        form = {"K": 64, "N": 40, "bits": bits, "block_size": 32, "accuracy_level": 4}
        outputs.append(net.MatMulNBits(x, *weights, domain="com.microsoft", **form))
    x = random.integers(-127, 128, (7, 64)).astype(np.float32)
    x[:, ::32] = 127  # so that int8 holds them exactly
    sessions = (net.session(*outputs, precision=precision) for precision in ("float32", "fma"))
    assert_close(*(run(session, x=x) for session in sessions), floor=100)
