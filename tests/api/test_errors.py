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


@pytest.mark.parametrize(
    "own", [errors.Fail, errors.InvalidGraph, errors.NoSuchFile, errors.RejectedInput]
)
@pytest.mark.parametrize("other", [errors.InvalidGraph, errors.InvalidArgument, RuntimeError])
def test_an_error_is_extended_on_its_way_out(own, other):
    with pytest.raises(other, match="the cause") as caught, errors.also_raising(other):
        raise own("the cause")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert all(isinstance(error, kind) for kind in (other, *getattr(own, "_parts", [own])))
