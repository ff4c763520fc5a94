"""Schemas, grammars and stop strings, on made-up logits."""

import json
import re

import numpy as np
import pytest
from scripted import Script

import onnxjit
from onnxjit.generation.text.marks import Watch
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.schemas import prepared

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
CHAIN = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
RULES = "start: r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(3000))


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return Script(tmp_path_factory.mktemp("script"), special=["<|other|>"])


def request(script, **options):
    return script.requests.completion("a", Options(**options))


def leaning(script, *favourites):
    """Logits that prefer these texts, in falling order."""
    logits = np.zeros(script.size)
    logits[script.tokenizer.encode("".join(favourites))] = np.arange(len(favourites), 0, -1)
    return logits


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"top_k": 3}], ids=str)
def test_the_text_fits_the_schema(options, script):
    for seed in range(5):
        found = script.babbles(request(script, schema=json.dumps(PERSON), seed=0, **options), seed)
        person = json.loads(found.text)
        assert found.finish == "stop" and list(person) == ["name", "age"]
        assert len(person["name"]) <= 5 and type(person["age"]) is int


def test_neither_spaces_nor_digits_nor_keys_run_on(script):
    logits = leaning(script, "\n", " ", "1", ",", '"', "}")
    found = script.runs(request(script, schema=PERSON), [logits] * 99)
    assert (found.text, found.finish) == ('{"name": "     ", "age": ' + "1" * 20 + "}", "stop")
    for options in ({"schema": {"type": "string"}}, {"regex": r'"\d+"'}):
        assert script.says(request(script, **options), text := f'"{"7" * 30}"').text == text


def test_objects_stay_open_where_closing_them_would_change_the_schema():
    assert prepared({"items": PERSON})["items"]["additionalProperties"] is False
    for schema in (PERSON | {"required": ["other"]}, PERSON | {"allOf": [{"required": ["other"]}]}):
        assert "additionalProperties" not in prepared(schema)
    assert "additionalProperties" not in PERSON


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"temperature": 1}, [1, np.e**-1, np.e**-2]), ({"top_k": 2}, [1, np.e**-1, 0])],
)
def test_the_distribution_is_that_of_the_allowed_tokens(options, expected, script):
    own = request(script, regex="[abc]*x", max_new_tokens=2000, seed=0, **options)
    logits = leaning(script, "d", "a", "b", "c") - 50 * leaning(script, "x")
    text = script.runs(own, [logits] * 2000).text
    found = [text.count(x) / 2000 for x in "abc"]
    assert np.abs(found - np.divide(expected, sum(expected))).max() < 0.03 and len(text) == 2000


def test_a_stop_token_ends_the_text_only_where_the_grammar_can_end(script):
    (comma,) = script.tokenizer.encode(",")
    own = request(script, grammar='start: "é," /[a,]*/', stop_tokens=[comma])
    assert script.says(own, "é,a,a").text == "é,a"
    assert re.fullmatch(r"\d{3}", script.says(request(script, regex=r"\d{3,}"), "1<|other|>2").text)
    assert script.says(request(script, regex=""), "a").finish == "stop"
    with pytest.raises(onnxjit.Error, match="none of the tokens"):
        script.says(request(script, regex=",", logit_bias={comma: -np.inf}), "a")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": "{"}, "no valid JSON"),
        ({"schema": [1]}, "must be a JSON object"),
        ({"schema": {"type": "list"}}, "the schema: Invalid type"),
        ({"schema": {"uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "#"}}, "no text fits"),
        ({"schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too many definitions"),
        ({"regex": "\ud800"}, "no valid Unicode"),
        ({"regex": "("}, "the regex.*unclosed group"),
        ({"grammar": "start: other"}, "the grammar.*other"),
        ({"grammar": RULES}, "over 1,000 rules"),
        ({"grammar": f"start: %json {json.dumps({'$defs': CHAIN})}"}, "over 1,000 rules"),
        ({"grammar": b"start"}, "grammar must be a string"),
        ({"regex": "a", "schema": {}}, "only one of schema and regex"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_constraint(options, cause, script):
    with pytest.raises(onnxjit.Error, match=cause):
        request(script, **options)


def test_colons_and_brackets_in_text_are_no_rules(script):
    many = ":(" * 1000
    grammar = f'# {many}\nstart: "a" | "{many}" | /[{many}]/ // {many}'
    assert script.says(request(script, grammar=grammar), "a").text == "a"


def test_a_watch_finds_the_first_mark_however_the_text_is_cut():
    random = np.random.default_rng(0)
    for _ in range(500):
        text, *marks = ("".join(random.choice(list("ab"), n)) for n in (12, 3, 5))
        ends = (n for n in range(13) if text[:n].endswith(tuple(marks)))
        whole = text[: (end := next(ends, None))]
        length = max((len(x) for x in marks if whole.endswith(x)), default=0)
        watch, passed, rest = Watch(marks), "", None
        for piece in np.split(np.array(list(text)), np.sort(random.integers(12, size=4))):
            if rest is None:
                sure, rest = watch.add("".join(piece))
                passed += sure
        assert passed + watch.end() == whole[: len(whole) - length] and (rest is None) == (not end)


def test_stop_strings_leak_no_part_of_themselves(script):
    found = script.says(request(script, stop=["日本", "aab"]), "a日aaab c")
    assert (found.texts, found.finish) == (["a", "日", "a"], "stop")
    found = script.says(request(script, stop="abc", max_new_tokens=3), "xabc")
    assert (found.text, found.finish) == ("xab", "length")
