"""A folder's chat template, special tokens and stop tokens."""

import json
import time

import pytest

import onnxjit
from onnxjit.generation.folder import Folder
from onnxjit.generation.text.chat_template import ChatTemplate, template_sources

CONFIG, OLD_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ add_bos_token }}"


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return Folder(folder)


def rendered(folder, files):
    source = template_sources(folder := written(folder, files))["default"]
    return ChatTemplate(folder, source).render([{"role": "user", "content": "{{ é< }}"}])


TEMPLATES = [
    ("{{ messages[0].content }}", "{{ é< }}"),
    ("{% set x = 1 %}\n {% generation %}\na{% set x = 2 %}{%- endgeneration %}{{ x }}", "a1"),
    ("{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}", "True True True"),
    ("{{ messages[0].content | tojson }}", '"{{ é< }}"'),
    ("{{ ['é'] | tojson(true, 1) }}", '[\n "\\u00e9"\n]'),
    ("{% for x in 'abc' %}{% if x == 'c' %}{% break %}{% endif %}{{ x }}{% endfor %}", "ab"),
    ("{% set n = namespace(x=1) %}{% set n.x = n.x + 1 %}{{ n.x }}", "2"),
    ("{{ dict(a=1) }} {{ dict.fromkeys('aab') | join }}", "{'a': 1} ab"),
]

FILES = [
    (
        {CONFIG: {"bos_token": None, "eos_token": "e", "add_bos_token": True}},
        "|e||",
    ),
    (
        {CONFIG: {"bos_token": {"__type": "AddedToken", "content": "b"}, "image_token": "i"}},
        "b||i|",
    ),
    ({CONFIG: {"extra_special_tokens": {"image_token": "i"}}}, "||i|"),
    (
        {CONFIG: {"bos_token": "b", "eos_token": "e"}, OLD_TOKENS: {"eos_token": {"content": "f"}}},
        "b|f||",
    ),
    (
        {CONFIG: {"eos_token": "e", "added_tokens_decoder": {}}, OLD_TOKENS: {"eos_token": "f"}},
        "|e||",
    ),
]


@pytest.mark.parametrize(("source", "expected"), TEMPLATES)
def test_the_language(source, expected, tmp_path):
    assert rendered(tmp_path, {"chat_template.jinja": source}) == expected


def test_the_date(tmp_path):
    before = time.strftime("%Y")
    year = rendered(tmp_path, {"chat_template.jinja": "{{ strftime_now('%Y') }}"})
    assert year in (before, time.strftime("%Y"))


@pytest.mark.parametrize(("files", "expected"), FILES)
def test_special_tokens(files, expected, tmp_path):
    assert rendered(tmp_path, files | {"chat_template.jinja": TOKENS}) == expected


def test_each_place_of_a_template_overrides_those_before(tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "3"}]
    places = [
        ("processor_config.json", {"chat_template": "0"}),
        ("chat_template.json", {"chat_template": "1"}),
        (CONFIG, {"chat_template": {"default": "2"}}),
        (CONFIG, {"chat_template": named}),
        ("chat_template.jinja", "4"),
        ("additional_chat_templates/default.jinja", "5"),
    ]
    assert [rendered(tmp_path, dict([place])) for place in places] == list("012345")


def test_a_model_in_a_subfolder_finds_the_template_above(tmp_path):
    written(tmp_path, {"onnx/model_q4.onnx": "", CONFIG: {"chat_template": "a"}})
    assert template_sources(Folder(tmp_path / "onnx/model_q4.onnx")) == {"default": "a"}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{{ dict.clear(messages[0]) }}", "SecurityError"),
        ("{{ namespace(__html__=raise_exception) | e }}{{ raise_exception('on') }}", "Error: on"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% for", "TemplateSyntaxError"),
        ([{"name": "rag", "template": "a"}, 1], "with the name 'default'"),
    ],
)
def test_a_bad_template(entry, cause, tmp_path):
    with pytest.raises(onnxjit.Error, match=cause):
        rendered(tmp_path, {CONFIG: {"chat_template": entry}})


@pytest.mark.parametrize(
    ("config", "generation", "builder", "expected"),
    [
        ({"eos_token_id": 1}, {"eos_token_id": [2, 3]}, None, {2, 3}),
        ({"eos_token_id": 1}, {"eos_token_id": None}, None, {1}),
        ({"eos_token_id": None, "text_config": {"eos_token_id": 4}}, {}, None, {4}),
        ({"eos_token_id": 1}, {"eos_token_id": 2}, {"eos_token_id": 5}, {2, 5}),
    ],
)
def test_stop_tokens(config, generation, builder, expected, tmp_path):
    files = {"config.json": config, "generation_config.json": generation}
    assert (
        written(tmp_path, files | {"genai_config.json": {"model": builder}}).stop_tokens()
        == expected
    )
