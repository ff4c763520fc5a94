import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxjit.compiler.families.cpu_module import CpuModule
from onnxjit.compiler.schedule.assembler import Assembler
from onnxjit.compiler.target import host_target
from onnxjit.devices.base import Tables
from onnxjit.devices.cpu.abi import Register
from onnxjit.devices.cpu.commands import Program, Workspace
from onnxjit.devices.cpu.interpreter import Interpreter
from onnxjit.plan import dims
from onnxjit.plan.control import Bytecode, Exit, ExitKind

A, B = dims.symbol("a"), dims.symbol("b")
OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    operator.floordiv: operator.floordiv,
    operator.mod: operator.mod,
    min: dims.minimum,
    max: dims.maximum,
}
trees = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-9, 33),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=9,
)


def both_ways(tree, sizes):
    if not isinstance(tree, tuple):
        return sizes.get(tree, tree), {"a": A, "b": B}.get(tree, tree)
    (x, first), (y, second) = both_ways(tree[1], sizes), both_ways(tree[2], sizes)
    return tree[0](x, y), OPERATIONS[tree[0]](first, second)


def natively(wanted, **sizes):
    """The values of dims by the bytecode's interpreter."""
    a = Assembler(Register.BASES + 2, sizes)
    a.define(list(sizes))
    registers = [a[dim] for dim in wanted]
    a.leave(Exit(ExitKind.END))
    image = a.finish(), np.array(a.registers, np.int64).tobytes()
    code = Bytecode(*image, (), a.symbols, {}, 0, 0, (), tuple(a.exits))
    program = Program(CpuModule(host_target()).finish(), Tables())
    interpreter = Interpreter(code, program, Workspace(), threads=1)
    interpreter.start(tuple(sizes.values()), timed=False)
    assert interpreter.resume().kind == ExitKind.END
    return [interpreter.registers[x] for x in registers]


@settings(max_examples=1500)
@given(trees, st.integers(1, 70), st.integers(1, 70))
def test_dims_mean_what_integers_do(tree, a, b):
    try:
        number, dim = both_ways(tree, {"a": a, "b": b})
    except ZeroDivisionError:
        return
    low, high = dims.bounds(dim)
    assert low <= number <= high
    assert dims.evaluate(dim, {"a": a, "b": b}) == number
    assert natively([dim], a=a, b=b) == [number]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (A * B - B * A, 0),
        ((A + 1) * (A - 1), A * A - 1),
        ((A * B * 768) // (B * 64), A * 12),
        ((A * B + B) // (A + 1), B),
        ((A - 1) // 2 + 1, (A + 1) // 2),
        (((A + 1) // 2 + 1) // 2, (A + 3) // 4),
        (dims.minimum(A, 2**63 - 1), A),
        (dims.maximum(A, B), dims.maximum(B, A)),
    ],
)
def test_equal_dims_have_one_form(left, right):
    assert left == right


def test_the_bytecode_saturates_and_never_traps():
    x, y = (dims.symbol(name, 1, -(2**63), 2**63) for name in "xy")
    most = 2**63 - 1
    assert natively([x * y, -x * y, x * x + y], x=2**40, y=2**30) == [most, -most - 1, most]
    assert natively([x + 2**63, x // y], x=-most - 1, y=-1) == [0, most]
    assert natively([x // y, x - most], x=most, y=0)[1] == 0
