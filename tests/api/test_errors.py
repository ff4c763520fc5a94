"""Errors have ONNX Runtime's classes as well as their own."""

import pickle

import pytest

from onnxjit import errors


@pytest.mark.parametrize(
    "kind",
    [
        errors.RejectedInput,
        errors.UnknownOperator,
        errors.WrongType,
        errors.also(errors.NoSuchFile, errors.Fail),
        errors.also(errors.RejectedInput, RuntimeError),
    ],
)
def test_an_error_of_several_classes_pickles(kind):
    error = kind("the cause")
    error.add_note("a note")
    copy = pickle.loads(pickle.dumps(error))
    assert type(copy) is kind
    assert (str(copy), copy.__notes__) == ("the cause", ["a note"])
