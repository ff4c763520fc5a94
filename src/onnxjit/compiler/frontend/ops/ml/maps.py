"""The operators that take or give maps, which are Python's dicts."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, F64, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value
from onnxjit.compiler.frontend.ops.ml.scores import labels_of, rows_of
from onnxjit.compiler.frontend.ops.strings import parsed
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.values.edges import edge
from onnxjit.compiler.frontend.values.strings import Strings, as_value
from onnxjit.compiler.graph.primitives import OPAQUE, Input
from onnxjit.host import maps
from onnxjit.plan.records import DType

_VALUE_TYPES = {"float": F32, "double": F64, "int64": I64, "string": OPAQUE}


def _fed_map(value: Value) -> tuple[Tensor, DType]:
    """A map with the type of its values. No operator makes one, so it must be an input."""
    if isinstance(value, Tensor) and isinstance(op := value.node.op, Input):
        for name, dtype in _VALUE_TYPES.items():
            if op.declared.startswith("map(") and op.declared.endswith(f",tensor({name}))"):
                return value, dtype
    raise TypeError("its input is not one of the model's maps")


@operator("ai.onnx.ml.ZipMap")
def zip_map(
    g: Builder,
    x: Tensor,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[bytes] = (),
) -> Tensor:
    labels, scores = labels_of(classlabels_int64s, classlabels_strings), rows_of(x)
    g.assume.require_equal(scores.shape[1], len(labels), "its columns and its labels")
    columns = dict(sorted({label: column for column, label in enumerate(labels)}.items()))
    if (order := list(columns.values())) != list(range(len(labels))):
        scores = scores.take(g.constant(order, I64), 1)
    return edge(g, maps.Zip(tuple(columns)), [scores], None)[0]


@operator("ai.onnx.ml.DictVectorizer", composite=True)
def dict_vectorizer(
    g: Builder,
    x: Value,
    int64_vocabulary: Sequence[int] = (),
    string_vocabulary: Sequence[bytes] = (),
) -> Tensor:
    (given, dtype), keys = _fed_map(x), tuple(labels_of(int64_vocabulary, string_vocabulary))
    return edge(g, maps.Vectorize(keys, dtype), [given], ((1, len(keys)), dtype))[0]


@operator("ai.onnx.ml.CastMap", composite=True)
def cast_map(
    g: Builder, x: Value, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> Value:
    if cast_to not in ("TO_FLOAT", "TO_INT64", "TO_STRING") or map_form not in ("DENSE", "SPARSE"):
        raise TypeError("its cast_to or its map_form is unknown")
    if (width := max_map if map_form == "SPARSE" else None) is not None and width < 1:
        raise TypeError("its max_map is not positive")
    given, dtype = _fed_map(x)
    if cast_to == "TO_STRING":
        return edge(g, maps.ValuesByKey(OPAQUE, width, "0.f"), [given], ((1, width), OPAQUE))[0]
    wanted = F32 if cast_to == "TO_FLOAT" else I64
    (row,) = edge(g, maps.ValuesByKey(dtype, width, "0"), [given], ((1, width), dtype))
    words = as_value(row)
    return (parsed(words, wanted) if isinstance(words, Strings) else row).cast(wanted)
