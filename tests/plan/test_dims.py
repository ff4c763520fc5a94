import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxjit.compiler.families.cpu_module import CpuModule
from onnxjit.compiler.frontend.shapes.float_sizes import FUNCTIONS
from onnxjit.compiler.schedule.assembler import Assembler
from onnxjit.compiler.target import host_target
from onnxjit.devices.base import Tables
from onnxjit.devices.cpu.abi import Exit, Op, Register
from onnxjit.devices.cpu.interpreter import Interpreter
from onnxjit.devices.cpu.pool import word
from onnxjit.devices.cpu.program import Program
from onnxjit.plan import dims, floats
from onnxjit.plan.control import Bytecode
from onnxjit.system.base import start_of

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
    for name, size in sizes.items():
        a.registers[a.symbols[name]] = size
    registers = [a[dim] for dim in wanted]
    a.emit(Op.EXIT, Exit.END)
    image = a.finish(), np.array(a.registers, np.int64).tobytes()
    code = Bytecode(*image, (), a.library, a.symbols, {}, 0, ())
    interpreter = Interpreter(code, Program(CpuModule(host_target()).finish(), Tables()), [], 1)
    job = interpreter.job(None)
    assert interpreter.pool.enter(word(start_of(job)), word(0)) == Exit.END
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


NUMBERS = [
    0.0,
    -0.0,
    0.3,
    -2.5,
    3.5,
    8.0,
    2049.0,
    65519.9,
    65520.0,
    3e-8,
    1e-40,
    3.4028236e38,
    1e300,
]
NUMBERS += [-1e13, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_bytecode_rounds_floats_as_the_compiler_does(dtype):
    unary = {x for x in FUNCTIONS.values() if getattr(np, x).nin == 1} | {"positive", "to_int"}
    names = sorted({*FUNCTIONS.values(), *floats.BUILT_IN})
    x, y, n = (dims.symbol(name, 1, -(2**63), 2**63) for name in "xyn")
    operands = [[n] if name == "from_int" else [x, y][: 2 - (name in unary)] for name in names]
    wanted = [dims.float_op(f"{f} {dtype}", *own) for f, own in zip(names, operands, strict=True)]
    for count, (a, b) in enumerate(itertools.product(NUMBERS, [*NUMBERS[2::3], math.nan])):
        sizes = {"x": floats.encode(a), "y": floats.encode(b), "n": (-3) ** (count % 30)}
        for name, dim, got in zip(names, wanted, natively(wanted, **sizes), strict=True):
            expected = dims.evaluate(dim, sizes)
            both_nan = math.isnan(floats.decode(got)) and math.isnan(floats.decode(expected))
            assert got == expected or (both_nan and name != "to_int"), (name, a, b)
