"""A model's local functions, which are inlined as it loads."""

import numpy as np
import pytest
from onnx import parser
from support import check, load, normal, run

import onnxjit

X = np.array([-4, 2, -1], np.float32)


def parsed(graph, *functions, opset=21, own=None, ports="(float[3] x) => (float[3] y)"):
    """A model from ONNX's text syntax. The functions are in the domain `f`, in the opset `own`."""
    text = f'<ir_version: 10, opset_import: ["": {opset}, "f": 1]> m {ports} {{ {graph} }}'
    for function in functions:
        overload, _, function = function.rpartition("|")
        extra = f', overload: "{overload}"' if overload else ""
        text += f'<domain: "f", opset_import: ["": {own or opset}, "f": 1]{extra}> {function}'
    return parser.parse_model(text)


LEAKY = "Leaky <s: float = 0.25> (a) => (b) { b = LeakyRelu <alpha: float = @s> (a) }"
CHOICE = """Choice <s: float = 0.25> (a) => (b) {
    c = Constant <value = bool {1}> ()
    b = If (c) <
        then_branch = t () => (float[3] r) { r = LeakyRelu <alpha: float = @s> (a) },
        else_branch = e () => (float[3] q) { q = Neg (a) }
    >
}"""
CLIP = "Limit (a, low, high) => (b) { b = Clip (a, low, high) }"
BOTH = "Both (a) => (b, c) { b = Neg (a) c = Abs (b) }"
ONE = "one = Constant <value = float {1}> ()"

CALLS = {
    "default": (["y = f.Leaky (x)", LEAKY], [-1, 2, -0.25]),
    "given": (["y = f.Leaky <s = 0.5> (x)", LEAKY], [-2, 2, -0.5]),
    "each call its own": (
        ["t = f.Leaky <s = 0.5> (x) y = f.Leaky (t)", LEAKY],
        [-0.5, 2, -0.125],
    ),
    "the operator's default": (
        ["y = f.G (x)", "G <s> (a) => (b) { b = LeakyRelu <alpha: float = @s> (a) }"],
        [-0.04, 2, -0.01],
    ),
    "handed on": (
        [
            "y = f.G (x)",
            "G <t: float = 2.0> (a) => (b) { b = f.Leaky <s: float = @t> (a) }",
            LEAKY,
        ],
        [-8, 2, -2],
    ),
    "the inner default": (
        ["y = f.G (x)", "G <t> (a) => (b) { b = f.Leaky <s: float = @t> (a) }", LEAKY],
        [-1, 2, -0.25],
    ),
    "in a subgraph": (["y = f.Choice (x)", CHOICE], [-1, 2, -0.25]),
    "a tensor": (
        [
            "y = f.G (x)",
            "G <k: tensor = float {3}> (a) => (b) "
            "{ c = Constant <value: tensor = @k> () b = Mul (a, c) }",
        ],
        [-12, 6, -3],
    ),
    "overloads": (
        [
            "t = f.G:neg (x) y = f.G:relu (t)",
            "relu|G (a) => (b) { b = Relu (a) }",
            "neg|G (a) => (b) { b = Neg (a) }",
        ],
        [4, 0, 1],
    ),
    "a last input left out": ([f"{ONE} y = f.Limit (x, one)", CLIP], [1, 2, 1]),
    "an inner input left out": ([f'{ONE} y = f.Limit (x, "", one)', CLIP], [-4, 1, -1]),
    "an output left out": (['"", y = f.Both (x)', BOTH], [4, 2, 1]),
    "names that clash": (
        [
            "t__1 = Abs (x) t = f.G (t__1) y = Add (t, t__1)",
            "G (y) => (x) { t = Neg (y) x = Add (t, t) }",
        ],
        [-4, -2, -1],
    ),
    "an input as the output": (["y = f.G (x)", "G (a) => (a) { }"], [-4, 2, -1]),
}


@pytest.mark.parametrize(("texts", "expected"), CALLS.values(), ids=CALLS)
def test_a_call(texts, expected):
    np.testing.assert_allclose(run(load(parsed(*texts)), x=X)[0], expected, rtol=1e-6)


def test_a_function_keeps_its_own_opset():
    x, ports = normal(2, 3, 4), "(float[2,3,4] x) => (float[2,3,4] y)"
    softmax = "G (a) => (b) { b = Softmax <axis = 1> (a) }"
    for opset, own, axes in [(21, 11, (1, 2)), (11, 21, 1)]:
        (y,) = run(load(parsed("y = f.G (x)", softmax, opset=opset, own=own, ports=ports)), x=x)
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axes, keepdims=True), rtol=1e-5)
    check(parsed("y = f.Leaky (x)", LEAKY, own=15), {"x": X})


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["y = f.G (x)", "G (a) => (b) { b = f.G (a) }"], "calls itself"),
        (
            ["y = f.G (x)", "G (a) => (b) { b = f.H (a) }", "H (a) => (b) { b = f.G (a) }"],
            "calls itself",
        ),
        (["y = f.Leaky (x, x)", LEAKY], "has only 1 inputs"),
        (["y = f.Leaky:other (x)", LEAKY], "does not know these operators: f.Leaky"),
    ],
)
def test_a_bad_call_is_refused(texts, words):
    with pytest.raises(onnxjit.Error, match=words):
        load(parsed(*texts))
