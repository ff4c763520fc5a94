"""Feeds from the files, shapes and named sizes of a command line."""

import json
import re
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxjit.cli.feeds.inputs import Feed
from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Interface, Port

TABLE = np.float32([[1.5, -2, 3], [4, 5e-3, 6]])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def port(name="x", shape=("n", 3), dtype=np.float32):
    return Port(name, f"tensor({np.dtype(dtype)})", np.dtype(dtype), shape)


def feed(*ports, files=(), shapes=(), dims=()):
    return Feed(Interface(ports, (), (), frozenset(), None), files, shapes, dims)


def read(name, content, **declared):
    if isinstance(content, np.ndarray):
        np.save(name, content)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return feed(port(**declared), files=[name]).arrays["x"]


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.float64([0.1, np.nan, -np.inf]), np.float32),
        (np.float32([0.1, 65504, 1e-30]), np.float16),
        (np.float32([0.1, 2, 3]), ml_dtypes.bfloat16),
        (np.array([0.1, 2, 3], ml_dtypes.bfloat16), ml_dtypes.bfloat16),
        (np.int32([1, -2, 3]), np.int64),
        (np.int64([1, -2, 3]), np.int32),
        (np.uint8([0, 1, 255]), np.float32),
        (np.float64([1, -2, 3]), np.int64),
        (np.int64([0, 1, 1]), np.bool_),
        (np.bool_([0, 1, 1]), np.int64),
        (np.array([1, 2, 3], ">f4"), np.float32),
    ],
)
def test_an_array_takes_the_type_of_its_input(array, dtype):
    assert_same(read("x.npy", array, shape=(3,), dtype=dtype), array.astype(dtype))


@pytest.mark.parametrize(
    ("array", "dtype", "words"),
    [
        (np.float64([1, 1e39]), np.float32, r"1e\+39 at \[1\]"),
        (np.float32([7e4, 1]), np.float16, r"70000.0 at \[0\]"),
        (np.float64([1, 2.5]), np.int64, "2.5 at"),
        (np.float64([1, np.nan]), np.int64, "nan at"),
        (np.int64([1, 2**40]), np.int32, "1099511627776 at"),
        (np.int64([1, -1]), np.uint64, "-1 at"),
        (np.int64([1, 2**24 + 1]), np.float32, "16777217 at"),
        (np.float32([1, np.inf]), ml_dtypes.float8_e4m3fn, "inf at"),
        (np.float32([6.5, 100]), ml_dtypes.float4_e2m1fn, "100.0 at"),
        (np.int64([1, 9]), ml_dtypes.int4, "9 at"),
        (np.int64([1, 2]), np.bool_, "2 at"),
        (np.complex64([1, 2j]), np.float32, "has complex64"),
        (np.array(["1", "2"]), np.float32, "has <U1"),
        (np.float32([1, 2]), object, "has float32"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(array, dtype, words):
    with pytest.raises(InvalidArgument, match=f"'x.npy': input 'x' must be .*{words}"):
        read("x.npy", array, shape=(2,), dtype=dtype)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.csv", "1.5,-2,3\n4,0.005,6\n"),
        ("x.CSV", "\ufeff1.5, -2, +3\r\n\r\n4,5E-3,6,\r\n,,\r\n"),
        ("x.csv", 'Samples of 2026\n\n"a, b",c,d\n"1.5","-2","3"\n4,.005,6'),
        ("x.csv", "sep=;\n1.5;-2;3\n4;0.005;6\n"),
        ("x.csv", "1,5;-2;3\n4;0,005;6\n"),
        ("x.csv", "Samples\n1.5,\N{MINUS SIGN}2,3\r\r\n4,0.005,6\r\r\n"),
        ("x.csv", "Samples,,\n,,\n1.5,-2,3\n4,0.005,6\n"),
        ("x.csv", "x,y,z\nmm,mm,%\n1.5,-2,3\n4,0.005,6\n"),
        ("x.csv", "```csv\r\n1.5,-2,3\r\n4,0.005,6\r\n```"),
        ("x.csv", "1.5,-2,3\r\n4,0.005,6\r\n\x1a"),
        ("x.txt", "| a | b | c |\n|---|---|---|\n| 1.5 | -2 | 3 |\n| 4 | 0.005 | 6 |\n"),
        ("x.json", "```json\n[[1.5, -2, 3], [4, 0.005, 6]]\n```\n\x1a"),
        ("x.csv", ",0,1,2\n0,1.5,-2,3\n1,4,0.005,6\n"),
        ("x.csv", ",a,b,c\nfirst,1.5,-2,3\nsecond,4,0.005,6\n"),
        ("x.csv", ",1.5,-2,3\n,4,0.005,6\n"),
        ("x.tsv", "1.5\t-2\t3\r4\t0.005\t6\r"),
        ("x.txt", "# 2 rows, saved by NumPy\n 1.5e+00  -2 3\n4 5.0e-03 6 \n# end\n"),
        ("x.json", "[[1.5, -2, 3], [4, 0.005, 6]]"),
        ("x.json", '\ufeff{"x": [[1.5, -2, 3], [4, "0.005", 6]], "label": null}'),
        ("x.json", "[[1.5, -2, 3], [4, 0.005, 6]]".encode("utf-16")),
        ("input_0.pb", onnx.numpy_helper.from_array(TABLE).SerializeToString()),
        ("t.pb", onnx.numpy_helper.from_array(TABLE.astype("d"), "other").SerializeToString()),
    ],
)
def test_formats(name, content):
    assert_same(read(name, content), TABLE)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("x.csv", "1,2,3\n4,5\n", "line 2 has 2 cells, and line 1 3"),
        ("x.csv", "1,,3\n", "line 1 has an empty cell"),
        ("x.csv", "1,500;2;3\n4;5;6\n", "line 1 has '1,500', which may have a decimal comma or"),
        ("x.csv", "1,5;2;3\n4;5;1.25\n", "line 1 has '1,5', .* unlike the '1.25' of line 2"),
        ("x.csv", "1,2,3\n,,\n4,5,6\n", "line 2 has an empty cell"),
        ("x.csv", ",,\n4,5,6\n", "line 1 has an empty cell"),
        ("x.csv", "a,b,c\n,,\n4,5,6\n", "line 2 has an empty cell"),
        ("x.tsv", "1\t2\t3\n\t\t\n4\t5\t6\n", "line 2 has an empty cell"),
        ("x.csv", "a,b,c\n?,?,?\n4,5,6\n", "line 2 has '.', .* titles or units"),
        ("x.csv", "1,500;2.500;3\n", "may have a decimal comma or"),
        ("x.csv", "1,5;2,5,5;3\n", "'2,5,5', which is no number"),
        ("x.csv", "", "it is empty"),
        ("x.csv", "a,b,c\nlost,,\n4,5,6\n", "line 2 has 'lost'"),
        ("x.csv", "one,two,3\n4,5,6\n", "line 1 has both text and the number 3"),
        ("x.csv", "1\n\n2\n3\n", "line 2 is blank"),
        ("x.csv", '1\n2\n3\n""\n', "line 4 has an empty cell"),
        ("x.csv", "count\n1,234,567\n", "line 2 has 3 cells, and line 1 has titles for 1"),
        ("x.txt", '"a" "b"\n"1" 2 3\n', "line 2 has 3 cells, and line 1 has titles for 2"),
        ("x.csv", "1,2,3\n4,5,6\nend of data\n", "line 3 has 1 cells"),
        ("x.csv", "```csv\n1,2,3\n4,5,x\n```\n", "line 3 has 'x'"),
        ("x.csv", "1,2,2024_01\n", "line 1 has '2024_01'"),
        ("x.csv", "1,2,1e400\n", "'1e400', which input 'x', .* cannot hold"),
        ("x.json", "[[1, 2, 1e400]]", r"element \[0, 2\] has '1e400'"),
        ("x.json", "[[1, 2, 3], [4, 5, [6]]]", "differ in length or depth"),
        ("x.json", "// a note\n[1, 2, 3]", "line 1 has '// a note'"),
        ("x.csv", "NA,NA,NA\n4,5,6\n", "line 1 has 'NA'"),
        ("x.csv", "#N/A,2,3\n4,5,6\n", "line 1 has '#N/A'"),
        ("x.csv", "1,2,3\n#DIV/0!,5,6\n", "line 2 has '#DIV/0!'"),
        ("x.csv", "a,b,c,d\n1,2,3,\n", "line 2 has an empty cell"),
        ("x.csv", "a,b,c,d\n,1,2,3\n", "line 2 has an empty cell"),
        ("x.csv", "1,two,3\n4,5,6\n", "line 1 has 'two'"),
        ("x.csv", "0,1,2\n4.0,5.0,6.0\n", "line 1 counts from 0"),
        ("x.csv", "0,1,2\n101,7592,102\n", "line 1 counts from 0"),
        ("x.csv", "0,1,2\n1e-05,2.5,3.5\n", "line 1 counts from 0"),
        ("x.csv", "1,2\n3,4\n5,6\n", "3 rows of 2 values do not fit"),
        ("x.csv", '1,2,"3\n', "is not CSV"),
        ("x.csv", "a,b,c\n", "no values"),
        ("x.csv", "1,2,3".encode("utf-16"), "not text in UTF-8"),
        ("x.json", "[[1, 2, 3], [4, 5]]", "differ in length"),
        ("x.json", "[[1, 2, null]]", "numbers, not null"),
        ("x.json", '{"x": [[1, 2, 3]], "x": [[4, 5, 6]]}', "the key 'x' twice"),
        ("x.json", "[[1, 2, 3],]", "not JSON.*line 1"),
        ("x.json", "[" * 100_000, "not JSON"),
        ("x.json", "{}", "no arrays"),
        ("x.pb", "1,2,3", "not an ONNX TensorProto"),
        ("x.pb", "", "not an ONNX TensorProto"),
        ("x.npz", b"PK\x03\x04", "not a .npy or .npz"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_the_cause(name, content, words):
    with pytest.raises(InvalidArgument, match=f"Cannot read '{name}': .*{words}"):
        read(name, content)


@pytest.mark.parametrize(
    ("content", "declared", "shape"),
    [
        ("1\n2\n3\n4\n5\n6", ("n",), (6,)),
        ("1,2,3,4,5,6", ("n",), (6,)),
        ("1,2,3,4,5,6", ("n", "t"), (1, 6)),
        ("1\n2\n3\n4\n5\n6", ("n", 6), (1, 6)),
        ("1\n2\n3\n4\n5\n6", ("n", 1), (6, 1)),
        ("1,2,3\n4,5,6", ("n", 1, 3), (2, 1, 3)),
        ("1,2,3\n4,5,6", ("n", 1, "h", "w"), (1, 1, 2, 3)),
        ("1,2,3\n4,5,6", ("n", "t", 3), (1, 2, 3)),
        ("1,2,3\n4,5,6", None, (2, 3)),
        ("1", (), ()),
    ],
)
def test_a_table_takes_the_shape_of_its_input(content, declared, shape):
    expected = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    assert_same(read("x.csv", content, shape=declared, dtype=np.int64), expected)


def test_text_keeps_large_integers_strings_and_truth_values():
    large, row = 2**62 + 1, {"shape": ("n",)}
    assert read("x.csv", f"{large},1", dtype=np.int64, **row).tolist() == [large, 1]
    assert read("x.json", f"[{large}, 1]", dtype=np.int64, **row).tolist() == [large, 1]
    assert read("x.csv", "TRUE,false", dtype=np.bool_, **row).tolist() == [True, False]
    assert read("x.csv", 'a b\n"1,2"', dtype=object, **row).tolist() == ["a b", "1,2"]
    assert read("x.json", '["a", "1"]', dtype=object, **row).tolist() == ["a", "1"]
    assert_same(read("x.json", "[1, 2, 3]"), np.float32([[1, 2, 3]]))


@pytest.mark.parametrize(("name", "form"), [("x.csv", "{},1.0"), ("x.json", "[{}, 1.0]")])
def test_whole_numbers_never_pass_through_floats(name, form):
    def first(text, dtype):
        return read(name, form.format(text), shape=(2,), dtype=dtype).tolist()[0]

    for text in ("9007199254740993", "9007199254740993.0", "9.007199254740993e15"):
        assert first(text, np.int64) == 2**53 + 1
    assert first(2**64 - 1, np.uint64) == 2**64 - 1
    for text in (2**63, "1.00000000000000001", "1e999999999", "1e-999999999", "NaN"):
        with pytest.raises(InvalidArgument, match=f"'{text}', which input 'x', .* cannot hold"):
            first(text, np.int64)


@pytest.mark.parametrize(
    ("content", "shape", "expected"),
    [
        ("0,1,2\n4,5,6", (1, 3), [[4, 5, 6]]),
        ("0,1,2\n4,5,6", (2, 3), [[0, 1, 2], [4, 5, 6]]),
        ("0.0,1,2\n4,5,6", ("n", 3), [[0, 1, 2], [4, 5, 6]]),
        ("a,b\n0,1\n4,5", ("n", 2), [[0, 1], [4, 5]]),
        ("0,1,2", ("n", 3), [[0, 1, 2]]),
        ("Day 1\n4\n5", ("n",), [4, 5]),
        ("x,y\n4,5", ("n", "m"), [[4, 5]]),
        ("x,y\n4,5", (2,), [4, 5]),
        (",4\n,5", ("n", "m"), "line 1 has an empty cell"),
        ("0,1\n,\n", ("n", 2), "line 1 counts from 0"),
        ("id,x\n1,4\n2,5", ("n", 1), [[4], [5]]),
        ("0\n4\n5", ("n",), "line 1 counts from 0"),
        ("temp\n1,5\n2,25", ("n", 2), "line 2 has 2 cells, and line 1 has titles for 1"),
        ("x\n1,5\n2,25", ("n", "m"), "line 2 has 2 cells, and line 1 1"),
    ],
)
def test_titles_are_told_from_values_or_the_doubt_is_named(content, shape, expected):
    if isinstance(expected, str):
        with pytest.raises(InvalidArgument, match=expected):
            read("t.csv", content, shape=shape, dtype=np.int64)
    else:
        assert read("t.csv", content, shape=shape, dtype=np.int64).tolist() == expected


@pytest.mark.parametrize(
    ("name", "content", "shape", "expected"),
    [
        ("t.csv", "a\tb\nc\td\n", ("n", 2), [["a", "b"], ["c", "d"]]),
        ("t.csv", "a;b\nc, e;d\n", ("n", "m"), [["a", "b"], ["c, e", "d"]]),
        ("t.tsv", "a,b\tc\nd,e\t\n", ("n", 2), [["a,b", "c"], ["d,e", ""]]),
        ("t.csv", "a,b\n,\nc,d\n", ("n", 2), [["a", "b"], ["", ""], ["c", "d"]]),
        ("t.csv", "sep=;\na,b;c\n", ("n", 2), [["a,b", "c"]]),
        ("t.txt", "well, yes\n# no\nx\n", ("n",), ["well, yes", "# no", "x"]),
        ("t.csv", "```\nx\na; b\n```\n", ("n",), ["a; b"]),
        ("t.csv", "a,b;c\n", ("n", 2), "separator may be ',' or ';'"),
        ("t.txt", "well, yes\n", ("n",), "separator may be"),
        ("t.csv", "1,a\n2,b\n", ("n",), "2 rows of 2 values do not fit"),
        ("t.csv", "a\n\nb\n", ("n",), "line 2 is blank"),
    ],
)
def test_tables_of_strings(name, content, shape, expected):
    if isinstance(expected, str):
        with pytest.raises(InvalidArgument, match=expected):
            read(name, content, shape=shape, dtype=object)
    else:
        assert read(name, content, shape=shape, dtype=object).tolist() == expected


@pytest.mark.parametrize("separator", ",;\t")
def test_titled_columns_go_to_the_inputs_that_they_name(separator):
    ports = port("age", ("n", 1), np.int64), port("fare__eur_", ("n",)), port("who", ("n",), object)
    text = "Passengers\n,who,Fare (EUR),note,age\n0,Ann Lee,1.5,so so,30\n1,,2,,4\n"
    Path("t.csv").write_text(text.replace(",", separator))
    expected = {"age": [[30], [4]], "fare__eur_": [1.5, 2], "who": ["Ann Lee", ""]}
    for files in (["t.csv"], [f"{x.name}=t.csv" for x in ports]):
        assert {k: x.tolist() for k, x in feed(*ports, files=files).arrays.items()} == expected
    assert "In 't.csv', no input takes 'note'." in feed(*ports, files=["t.csv"]).notes
    for text, words in (("age,Age\n1,2", "two columns for input 'age'"), ("age,who", "no values")):
        Path("t.csv").write_text(text.replace(",", separator))
        with pytest.raises(InvalidArgument, match=words):
            feed(*ports, files=["t.csv"])


@pytest.mark.parametrize(
    "text", ['"1,234.5","2,000"', "1.234,5;2.000", "1\xa0234,5\t2000", "1234,5;2000"]
)
def test_a_comma_is_read_in_the_one_way_that_fits_all_numbers(text):
    assert read("x.csv", text, shape=(2,)).tolist() == [1234.5, 2000]


def test_no_array_of_a_numpy_file_is_passed_over():
    with open("x.npy", "wb") as file:
        np.save(file, TABLE)
        np.save(file, TABLE)
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.write("x.npy", "x.npy")
        archive.write("x.npy", "x")
    for name, words in (("x.npy", "goes on after its first array"), ("x.npz", "the key 'x' twice")):
        with pytest.raises(InvalidArgument, match=words):
            feed(port(), files=[name])


def test_arrays_find_their_inputs_by_name_or_by_position():
    x, y = port(), port("y")
    np.savez("one.npz", TABLE)
    np.savez("two.npz", TABLE, -TABLE)
    np.savez("more.npz", y=-TABLE, x=TABLE, labels=np.array([{}]))
    Path("data").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(TABLE), "data/input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(-TABLE), "data/input_1.pb")
    Path("both.json").write_text(json.dumps({"y": (-TABLE).tolist(), "x": TABLE.tolist()}))
    assert_same(feed(x, files=["one.npz"]).arrays["x"], TABLE)
    for files in ("two.npz", "more.npz", "both.json", "data", "data/input_1.pb x=one.npz"):
        found = feed(x, y, files=files.split())
        assert_same([found.arrays["x"], found.arrays["y"]], np.stack([TABLE, -TABLE]))
    assert feed(x, y, files=["more.npz"]).notes == ["In 'more.npz', no input takes 'labels'."]
    for ports, file, words in (
        ((x, y), "one.npz", "say which of"),
        ((x,), "two.npz", "it has .'arr_0', 'arr_1'., but"),
        ((x, port("label")), "more.npz", "If that is 'label', rename it"),
    ):
        with pytest.raises(InvalidArgument, match=words):
            feed(*ports, files=[file])


@pytest.mark.parametrize("text", ["2x3", "(2, 3)", "[2,3]", "2 3", "x=(2, 3,)", "x:2x3", "2*3"])
def test_spellings_of_a_shape(text):
    assert feed(port(), shapes=[text]).arrays["x"].shape == (2, 3)


def decoder(mask, cache="past_key_values.0.key"):
    tokens = ("batch_size", "sequence_length")
    return (
        port("input_ids", tokens, np.int64),
        port("attention_mask", ("batch_size", mask), np.int64),
        port("position_ids", tokens, np.int64),
        port(cache, ("batch_size", 3, "past_sequence_length", 8)),
    )


@pytest.mark.parametrize("past", [0, 4])
@pytest.mark.parametrize(
    "mask",
    ["total_sequence_length", "past_sequence_length + 1", "past_sequence_length + sequence_length"],
)
def test_a_language_model_needs_two_sizes(mask, past):
    dims = ["sequence_length=3", f"past_sequence_length={past}, batch_size=2"]
    ids, seen, positions, cache = feed(*decoder(mask), dims=dims).arrays.values()
    assert ids.shape == (2, 3) and cache.shape == (2, 3, past, 8)
    assert_same(seen, np.ones((2, past + 3), np.int64))
    assert positions.tolist() == [[past, past + 1, past + 2]] * 2
    with pytest.raises(InvalidArgument, match=r"with --dim sequence_length=N --dim past\w+=N or"):
        feed(*decoder(mask))


def test_the_mask_follows_the_cache_that_holds_every_token():
    others = port("past.conv", (1, 5, 3)), port("past.window", (1, 3, "past_sliding_length", 8))
    dims = ["sequence_length=1,past_sequence_length=9,past_sliding_length=4"]
    assert feed(*others, *decoder("total"), dims=dims).arrays["attention_mask"].shape == (1, 10)


def test_named_sizes():
    ports = port("a", ("n", "h")), port("b", (2, "n", "2*h + 1", "h//2", "time-steps"))
    assert feed(*ports, dims=["h=4", "time-steps=5"]).arrays["b"].shape == (2, 1, 9, 2, 5)
    given = feed(*decoder("total"), dims=["sequence_length=1,past_sequence_length=0,total=9"])
    assert given.arrays["attention_mask"].shape == (1, 9)
    for options, words in (
        ({"dims": ["w=4"]}, "no size named 'w'. Its named sizes are ['n', 'h',"),
        ({"dims": ["h=-1"]}, "Cannot read the size"),
        ({"dims": ["h"]}, "Write it like --dim n=8"),
        ({"dims": ["h=1", "h=2"]}, "two different sizes"),
        ({"dims": ["h=1"], "shapes": ["a=1x2"]}, "input 'a' has the shape [1, 2]"),
    ):
        with pytest.raises(InvalidArgument, match=re.escape(words)):
            feed(*ports, **options)
