"""Which temporaries share their place in the arena."""

import pytest
from support import Net, check, normal

from onnxjit.api.state import state_of
from onnxjit.compiler.kernels.cpu.chains import costs


@pytest.mark.parametrize(("case", "slots"), [("last", 1), ("read again", 2), ("transposed", 2)])
def test_a_result_overwrites_an_operand_that_it_alone_still_reads(case, slots, monkeypatch):
    monkeypatch.setattr(costs, "gain", lambda *_: None)
    net, size = Net(), 70
    y = net.MatMul(net.input("x", [size, size]), normal(size, size) / 8)
    rows = net.Add(y, net.Transpose(y)) if case == "transposed" else y
    z = net.MatMul(net.LayerNormalization(rows, normal(size)), normal(size, size, seed=1) / 8)
    model = net.model(net.Add(z, y) if case == "read again" else z)
    session = check(model, {"x": normal(size, size)}, floor=1, providers=["CPUExecutionProvider"])
    (lifetimes,) = state_of(session).variants.latest.plan.segments[0].lifetimes
    assert len({slot for slot, *_ in lifetimes}) == slots
