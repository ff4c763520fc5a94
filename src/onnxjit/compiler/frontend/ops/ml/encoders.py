"""The operators that map categories, whether these are numbers or strings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.frontend.builder import Builder, Tensor, Value, numbers
from onnxjit.compiler.frontend.ops.strings import decoded, text
from onnxjit.compiler.frontend.registry import operator
from onnxjit.compiler.frontend.values.lookup import look_up, required
from onnxjit.compiler.frontend.values.strings import Strings, codes_of
from onnxjit.plan.records import Array

_UNUSED = "_Unused"


def _words(strings: Sequence[bytes | str]) -> Array:
    return np.array(decoded(strings), object)


def _as_numbers(g: Builder, x: Value, keys: Array) -> tuple[Tensor, Array]:
    """An input and the keys that it is compared with, with strings as their codes."""
    if keys.dtype.hasobject:
        return text(x).codes(), codes_of(g, keys)
    if isinstance(x, Strings):
        raise TypeError("its input is strings, but its keys are numbers")
    return numbers(x)[0], keys


def _encoded(g: Builder, x: Value, keys: Array, values: Array, default: Any) -> Value:
    if len(keys) != len(values):
        raise TypeError(f"it has {len(keys)} keys and {len(values)} values")
    found, keys = _as_numbers(g, x, keys)
    if not values.dtype.hasobject:
        return look_up(found, keys, values, default)
    return Strings.among([*values, default], look_up(found, keys, np.arange(len(keys)), len(keys)))


def _one_of(attributes: dict[str, Any], side: str) -> Array:
    forms = ("floats", "int64s", "strings", "tensor")
    given = [form for form in forms if f"{side}_{form}" in attributes]
    if len(given) != 1:
        raise TypeError(f"it needs one attribute for its {side}, but has {len(given)}")
    values = attributes[f"{side}_{given[0]}"]
    dtype = {"floats": F32, "int64s": I64}.get(given[0])
    return _words(values) if given == ["strings"] else np.asarray(values, dtype).ravel()


@operator("ai.onnx.ml.LabelEncoder", composite=True)
def label_encoder(
    g: Builder,
    x: Value,
    classes_strings: Sequence[bytes] | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = _UNUSED,
    default_tensor: Array | None = None,
    **attributes: Any,
) -> Value:
    if classes_strings is not None:  # the first version
        positions = range(len(classes_strings))
        return category_mapper(g, x, positions, classes_strings, default_int64, default_string)
    keys, values = _one_of(attributes, "keys"), _one_of(attributes, "values")
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    default = default if default_tensor is None else default_tensor.flat[0]
    return _encoded(g, x, keys, values, default)


@operator("ai.onnx.ml.CategoryMapper", composite=True)
def category_mapper(
    g: Builder,
    x: Value,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[bytes] = (),
    default_int64: int = -1,
    default_string: str = _UNUSED,
) -> Value:
    """Of equal keys, the last counts."""
    integers, words = np.array(cats_int64s, I64)[::-1], _words(cats_strings)[::-1]
    if isinstance(x, Strings):
        return _encoded(g, x, words, integers, default_int64)
    return _encoded(g, x, integers, words, default_string)


@operator("ai.onnx.ml.OneHotEncoder", composite=True)
def one_hot_encoder(
    g: Builder,
    x: Value,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[bytes] = (),
    zeros: int = 1,
) -> Tensor:
    if bool(cats_int64s) == bool(cats_strings):
        raise TypeError("it needs either integers or strings as its categories")
    categories = _words(cats_strings) if cats_strings else np.array(cats_int64s, I64)
    found, keys = _as_numbers(g, x, categories)
    is_number = found.map("eq", found)  # a NaN is no category, though a cast makes it 0
    found = found.cast(keys.dtype)
    hot = found.insert(-1).map("eq", g.constant(keys)) & is_number.insert(-1)
    if zeros:
        return hot.cast(F32)
    known = hot.reduce("max", [hot.rank - 1])
    return hot.cast(F32) + required(known, "a value is none of its categories").cast(F32)
