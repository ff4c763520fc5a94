"""Holds the lowerings of ONNX Runtime's own operators to the schemas of the installed wheel."""

import inspect
import re
from pathlib import Path

import onnx
import pytest
from microsoft_cases import CASES
from onnxruntime.capi import onnxruntime_pybind11_state as wheel
from support import assert_close, unfused_result

import onnxjit
from onnxjit.compiler.frontend.lower import OPERATORS
from onnxjit.compiler.frontend.ops.microsoft import attention, experts

KERNELS = {
    f"{kernel.domain}.{kernel.op_name}"
    for kernel in wheel.get_all_opkernel_def()
    if kernel.provider == "CPUExecutionProvider" and kernel.domain.startswith("com.microsoft")
}
SCHEMAS = {f"{x.domain}.{x.name}".lstrip("."): x for x in wheel.get_all_operator_schema()}
LOWERED = sorted(x for x in KERNELS & OPERATORS.keys() if SCHEMAS[x].domain == "com.microsoft")
PAGE = (Path(__file__).parents[3] / "docs/operators.md").read_text(encoding="utf-8")


def table(heading):
    """For each operator in the first column of a table of the manual, the names in the second."""
    section = PAGE.partition(f"### {heading}\n")[2].partition("\n#")[0]
    names = {}
    for operators, cell in re.findall(r"^\| (\w.*?) \| (.*?) \|", section, re.M)[1:]:
        for operator in operators.split(", "):
            names.setdefault(operator, set()).update(re.findall(r"`(\w+)", cell))
    return names


REFUSED, IDLE = table("Refused forms"), table("What has no effect")

COMPARED_OTHERWISE = {
    "GroupQueryAttention": "q_norm_weight k_norm_weight "
    "q_norm_epsilon k_norm_epsilon qk_norm_epsilon",
    "MoE": "fc3_experts_weights fc3_experts_bias",
    "QMoE": "fc3_experts_weights fc3_scales fc3_experts_bias fc3_zero_points",
    "MoEGroupRouter": "projection_weight selection_scores router_weights",
}
"""What test_microsoft.py checks outside the table of cases."""


ELSEWHERE = ("SparseAttention", "Tokenizer")
"""The operators that have tests of their own."""


def cases_of(name):
    return [case for case in CASES if f"{case.domain}.{case.operator}" == name]


@pytest.mark.parametrize("name", [x for x in LOWERED if SCHEMAS[x].name not in ELSEWHERE])
def test_each_attribute_input_and_output_is_tested_or_listed_in_the_manual(name):
    schema, tested = SCHEMAS[name], set()
    for case in cases_of(name):
        given = zip(schema.inputs, case.inputs, strict=False)
        tested |= {formal.name for formal, value in given if not isinstance(value, str)}
        tested |= {formal.name for formal in schema.outputs[: case.outputs]}
        tested |= case.attributes.keys()
    declared = {formal.name for formal in (*schema.inputs, *schema.outputs)} | {*schema.attributes}
    listed = REFUSED.get(schema.name, set()) | IDLE.get(schema.name, set())
    assert listed <= declared
    assert not declared - tested - listed - set(COMPARED_OTHERWISE.get(schema.name, "").split())


HANDED_ON = {
    **dict.fromkeys(["Attention", "QAttention", "MultiHeadAttention"], attention._Heads),
    "DecoderMaskedMultiHeadAttention": attention._Heads,
    **dict.fromkeys(["MoE", "QMoE"], experts.Mixture),
    "SkipGroupNorm": OPERATORS["com.microsoft.GroupNorm"].function,
}
"""What takes the attributes that a lowering does not name."""


@pytest.mark.parametrize("name", sorted(x for x in OPERATORS if x.startswith("com.microsoft")))
def test_a_lowering_takes_all_that_its_schema_has(name):
    schema, function = SCHEMAS[name], OPERATORS[name].function
    inspect.signature(function).bind_partial(None, *[None] * len(schema.inputs))
    given = inspect.signature(function).bind_partial(**dict.fromkeys(schema.attributes))
    if taker := HANDED_ON.get(name.removeprefix("com.microsoft.")):
        inspect.signature(taker).bind_partial(**given.arguments["attributes"])


def defaults_of(name):
    stored = {key: x._default_value for key, x in SCHEMAS[name].attributes.items()}
    given = {key: onnx.AttributeProto.FromString(x) for key, x in stored.items()}
    return {key: onnx.helper.get_attribute_value(x) for key, x in given.items() if x.type}


@pytest.mark.parametrize("name", [name for name in LOWERED if defaults_of(name)])
def test_attributes_may_be_spelled_out_at_their_defaults(name):
    for case in cases_of(name):
        spelled = case.model(symbolic=False, **defaults_of(name))
        assert_close(unfused_result(*spelled), unfused_result(*case.model(symbolic=False)))


@pytest.mark.parametrize(
    ("operator", "name"), [(op, name) for op, names in REFUSED.items() for name in sorted(names)]
)
def test_a_refused_attribute_or_input_is_an_error(operator, name):
    schema, (case, *_) = SCHEMAS[f"com.microsoft.{operator}"], cases_of(f"com.microsoft.{operator}")
    model, feed = case.model()
    node, inputs = model.graph.node[0], [formal.name for formal in schema.inputs]
    if name in schema.attributes:
        kept = [x for x in node.attribute if x.name != name]
        value = {"quant_type": "fp4", "activation_type": "relu2", "weights_prepacked": 1}.get(
            name, 3
        )
        node.ClearField("attribute")
        node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    elif name in inputs:
        node.input.extend([""] * (len(inputs) - len(node.input)))
        node.input[inputs.index(name)] = "x0"
    else:
        node.output.extend(f"extra{i}" for i in range(len(node.output), len(schema.outputs)))
    with pytest.raises(onnxjit.errors.Unimplemented, match="no lowering"):
        unfused_result(model, feed)
