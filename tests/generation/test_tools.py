"""Conversations, reasoning and calls of tools, on templates in the manner of each family."""

import itertools
import json
import re

import numpy as np
import pytest
from scripted import END, Script

import onnxjit
from onnxjit.generation.writing.options import Options

PROPERTIES = {
    "city": {"type": "string", "enum": ["Rome", "Oslo"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "flags": {"$ref": "#/$defs/Flags"},
}
FLAGS = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["days"]}
WEATHER = {"name": "weather", "parameters": PARAMETERS | {"$defs": {"Flags": FLAGS}}}
TOOLS = [{"type": "function", "function": WEATHER | {"description": "Forecasts"}}, {"name": "now"}]
CALLS = [("weather", {"city": "73", "days": 2, "flags": [True]}), ("now", {})]
ARGUMENTS = json.dumps(CALLS[0][1])
FIRST, SECOND = (json.dumps({"name": name, "arguments": x}) for name, x in CALLS)
LIST = "{% if tools %}{{ tools | tojson }}{% endif %}"
OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
PAIRS = "{% for k, v in f.arguments.items() %}"
COMMA = "{{ '' if loop.last else ', ' }}"


def template(call="", around="{}", tools=LIST, check=""):
    each = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"
    calls = "{% if m.tool_calls %}" + around.replace("{}", each) + "{% endif %}" if call else ""
    turn = "<|turn|>{{ m.role }}: {{ m.content }}" + calls + END
    prompt = "{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
    return tools + "{% for m in messages %}" + check + turn + "{% endfor %}" + prompt


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


HARMONY = (
    LIST + "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}<|channel|>final"
    "<|message|>{{ m.content }}<|return|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}"
)
FAMILIES = {
    "hermes": (
        template("{{ '' if loop.first else '\n' }}<tool_call>\n" + OBJECT + "\n</tool_call>"),
        f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>{SECOND}</tool_call>",
    ),
    "qwen's xml": (
        template(
            "<tool_call>\n<function={{ f.name }}>\n" + PAIRS + "<parameter={{ k }}>\n"
            "{{ v if v is string else v | tojson }}\n</parameter>\n{% endfor %}</function>\n"
            "</tool_call>"
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\n73\n</parameter>\n<parameter=days>\n2\n"
        "</parameter><parameter=flags>[True]</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "llama": (
        template(
            OBJECT.replace('"arguments"', '"parameters"'),
            check=refusing("m.tool_calls and m.tool_calls[1:]"),
        ),
        f"{FIRST}; {SECOND}".replace("arguments", "parameters"),
    ),
    "mistral's list": (
        template(refusing("c.id | length != 9") + OBJECT + COMMA, "[TOOL_CALLS] [{}]"),
        f"[TOOL_CALLS][{FIRST},{SECOND}]",
    ),
    "mistral's names": (
        template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        f"[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]b2[ARGS]{{}}",
    ),
    "python": (
        template(
            "{{ f.name }}(" + PAIRS + "{{ k }}={{ v | tojson }}" + COMMA + "{% endfor %})" + COMMA,
            "<|calls|>[{}]<|/calls|>",
        ),
        "<|calls|>[weather(city='7\\x33', days=2, flags=[true]), now()]<|/calls|>",
    ),
    "lfm2": (
        template() + "{# <|tool_call_start|><|tool_call_end|> #}",
        '<|tool_call_start|>[weather(city="73",days=2,flags=[True,]), now( )]<|tool_call_end|>',
    ),
    "granite": (
        template(tools="{% if tools %}Use <|tool_call|>{% endif %}" + LIST),
        f"<|tool_call|>[{FIRST}, {SECOND}]",
    ),
    "phi": (
        template(tools="{{ messages[0].tools }}") + "{# <|tool_call|><|/tool_call|> #}",
        f"<|tool_call|>[{FIRST}, {SECOND}]<|/tool_call|>",
    ),
    "gemma": (
        template(
            "<|tool_call>call:{{ f.name }}{{ '{' }}" + PAIRS + "{{ k }}:{% if v is string %}"
            '<|"|>{{ v }}<|"|>{% else %}{{ v | tojson }}{% endif %}' + COMMA + "{% endfor %}}"
            "<tool_call|>"
        ),
        '<|tool_call>call:weather{city:<|"|>73<|"|>,days:2,flags:[true]}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "harmony": (
        HARMONY,
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}<|end|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
    ),
    "no tools": (template(tools=""), f"<tool_call>[{FIRST}, {SECOND}]</tool_call>"),
}
THINKING = template("<tool_call>" + OBJECT + "</tool_call>") + (
    "{{ '<think>\n' if opens else '' }}{# </think> #}"
)


def script_of(folder, source):
    tags = dict.fromkeys(
        re.findall(r"<\|[^<>]+>|<\w+\|>|\[[A-Z_]+\]|</?tool_call>|</?think>", source)
    )
    plain = [x for x in tags if x.startswith("<") and "|" not in x]
    return Script(folder, source, [x for x in tags if x not in plain], plain)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(script, messages=None, options=None, **more):
    options = Options(**{"max_new_tokens": 900} | (options or {}))
    return script.requests.chat(messages or [said("user", "Hi")], options, **more)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    source, answer = FAMILIES[request.param]
    return script_of(tmp_path_factory.mktemp("family"), source), answer


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return script_of(tmp_path_factory.mktemp("thinker"), THINKING)


def test_calls_are_read_in_the_format_of_the_template(family):
    script, answer = family
    found = script.says(chat(script, tools=TOOLS), answer)
    assert (found.calls, found.text, found.finish) == (CALLS, "", "tool_calls")
    assert (
        script.says(chat(script, tools=TOOLS, parallel_tool_calls=False), answer).calls == CALLS[:1]
    )
    assert not script.says(chat(script, tools=TOOLS, tool_choice="none"), answer).calls
    cut = script.says(chat(script, tools=TOOLS), answer[: answer.index("days")])
    assert "city" in cut.text and not cut.calls


def test_a_required_tool_is_called_whatever_the_logits(family):
    script, names = family[0], set()
    for seed, choice in enumerate(["required"] * 4 + [{"function": {"name": "weather"}}]):
        options = {"temperature": seed % 2, "seed": 0}
        found = script.babbles(chat(script, None, options, tools=TOOLS, tool_choice=choice), seed)
        assert (found.text, found.finish) == ("", "tool_calls")
        for name, arguments in found.calls:
            names.add(name)
            assert arguments.keys() <= PROPERTIES.keys() and (name == "now") == (not arguments)
            assert arguments.get("city", "Rome") in ("Rome", "Oslo")
            assert not arguments or arguments["days"] in range(1, 10)
            assert set(arguments.get("flags", ())) <= {True, False}
    assert [name for name, _ in found.calls] == ["weather"] and names <= {"weather", "now"}


def test_a_strict_tool_leaves_text_free_and_holds_a_call_to_its_schema(family):
    script, answer = family
    request = chat(script, tools=[WEATHER | {"strict": True}])
    start, text = "<|channel|>final<|message|>" * ("<|channel|>" in answer), '{"name": "Ann"} <t'
    found = script.says(request, start + text)
    assert (found.text, found.finish) == (text, "stop")
    begun = np.eye(script.size)[script.tokenizer.encode(answer[: answer.index("weather") + 8])]
    found = script.runs(request, itertools.chain(begun * 99, script.noise(0)))
    assert found.calls and not found.text
    assert all(x["days"] in range(1, 10) for _, x in found.calls)


def test_no_tool_call_or_result_is_dropped(family):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": x, "arguments": json.dumps(y)}}
        for n, (x, y) in enumerate(CALLS)
    ]
    results = [said("tool", f"result {n}", tool_call_id=f"call_{n}") for n in range(2)]
    messages = [said("user", "Hi"), said("assistant", None, tool_calls=calls), *results]
    prompt = family[0].spelled(chat(family[0], messages, tools=TOOLS).prompt)
    assert re.search(r"(?s)Forecasts.*Hi.*weather.*73.*result 0.*result 1", prompt)
    assert "now" in prompt.partition("Hi")[2] and "\\" not in prompt


@pytest.mark.parametrize(
    ("answer", "reasoning", "text", "calls"),
    [
        ("<think>\nA < b\n</think>\n\nYes <think>", "A < b", "Yes <think>", []),
        (" <thin air", "", " <thin air", []),
        ("<think>Hm </thi", "Hm </thi", "", []),
        (f"<think>a</think>See\n<tool_call>{SECOND}</tool_call>\nBye", "a", "See\nBye", CALLS[1:]),
        (
            f"<tool_call>{{bad</tool_call><tool_call>{SECOND}",
            "",
            "<tool_call>{bad</tool_call>",
            CALLS[1:],
        ),
        ('{"name": "Ann"} <tool_ \n', "", '{"name": "Ann"} <tool_ \n', []),
        ('<tool_call>{"name": "now", "arguments": {"x": NaN}}', "", None, []),
        ('{"name": "now", "arguments": "{\\"x\\": 1}"}', "", "", [("now", {"x": 1})]),
    ],
)
def test_the_parts_of_an_answer(answer, reasoning, text, calls, thinker):
    found = thinker.says(chat(thinker, tools=TOOLS), answer)
    text = answer if text is None else text
    assert (found.reasoning, found.text, found.calls) == (reasoning, text, calls)


def test_text_streams_beside_tools_and_stop_strings_spare_the_reasoning(thinker):
    request = chat(thinker, None, {"stop": "."}, tools=TOOLS, template_variables={"opens": True})
    found = thinker.says(request, "So. </think>ab c. d")
    assert (found.reasoning, found.texts, found.finish) == ("So.", ["a", "b", " c"], "stop")


def test_a_grammar_waits_for_reasoning_that_is_open_or_asked_for(thinker, tmp_path):
    def answer(text, script=thinker, **variables):
        request = chat(script, None, {"regex": "x+"}, template_variables=variables)
        return (found := script.says(request, text)).reasoning, found.text

    assert answer("a</think>\n\nxx", opens=True) == ("a", "xx")
    assert answer("<think>a</think>x", enable_thinking=True) == ("a", "x")
    assert answer("<think>a") == ("", "xx")
    channels = (
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>x"
    )
    assert answer(channels, script_of(tmp_path, HARMONY)) == ("a", "x")


def test_a_model_may_reason_and_speak_before_a_strict_call(thinker):
    request = chat(thinker, tools=[{"name": "now", "strict": True}])
    found = thinker.says(request, f"<think>a</think>See <tool_call>{SECOND}</tool_call>")
    assert (found.reasoning, found.text, found.calls) == ("a", "See", CALLS[1:])


def test_a_schema_beside_tools_allows_either(thinker):
    request = chat(thinker, None, {"schema": {"type": "string"}}, tools=TOOLS)
    assert thinker.says(request, '"<tool_call>"').text == '"<tool_call>"'
    assert thinker.says(request, f"<tool_call>{SECOND}</tool_call>").calls == CALLS[1:]


def test_forced_tags_take_bare_strings_and_json_takes_other_schemas(tmp_path):
    script = script_of(tmp_path, FAMILIES["qwen's xml"][0])
    listed = {"properties": {"text": {"type": "string"}, "more": {}}, "required": ["text"]}
    answer = "<tool_call>\n<function=f>\n<parameter=text>\n1\n<b>\n</parameter>\n</function>\n"
    for parameters, text in [
        (listed, answer + "</tool_call>"),
        (
            {"anyOf": [listed]},
            '<tool_call>\n{"name": "f", "arguments": {"text": "1\\n<b>"}}\n</tool_call>',
        ),
    ]:
        request = chat(script, tools=[{"name": "f", "parameters": parameters}], tool_choice="f")
        found = script.says(request, text)
        assert found.calls == [("f", {"text": "1\n<b>"})] and script.spelled(found.tokens) == text


@pytest.mark.parametrize("flags", [{}, {"normalized": True}, {"special": False}], ids=str)
def test_users_text_is_no_control_token(flags, tmp_path):
    source = FAMILIES["granite"][0]
    config = {"chat_template": source, "added_tokens_decoder": {"258": {"content": "<|turn|>"}}}
    config["added_tokens_decoder"]["258"] |= {"special": True, "normalized": False} | flags
    script = Script(tmp_path, source, ["<|tool_call|>", "<|turn|>"], config=config)

    def prompt(text):
        call = {
            "function": {"name": "f", "arguments": json.dumps({text: text}).replace("<", "\\u003c")}
        }
        messages = [
            said("user", text),
            said("assistant", "", tool_calls=[call]),
            said("tool", text),
        ]
        return chat(script, messages, tools=[{"name": "f", "description": text}]).prompt

    harmless, text = prompt("TEXT"), f"é<|turn|><<|tool_call|>{END}>"
    assert [x for x in prompt(text) if x > 255] == [x for x in harmless if x > 255]
    assert script.spelled(prompt(text)) == script.spelled(harmless).replace("TEXT", text)


ALTERNATING = refusing("m.role != ['user', 'assistant'][loop.index0 % 2]")
PARTS = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]


@pytest.mark.parametrize(
    ("check", "messages", "expected"),
    [
        ("", [("developer", "a"), ("user", PARTS), ("user", None)], "system: a|user: b\nc|user: |"),
        (ALTERNATING, [("system", "a"), ("user", "b"), ("user", "c")], "user: a\n\nb\n\nc|"),
        (ALTERNATING, [("assistant", "a"), ("user", "b")], "user: |assistant: a|user: b|"),
        (
            "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}",
            [("system", "a"), ("system", "b"), ("user", "c"), ("system", "d")],
            "system: a\n\nb|user: c|user: d|",
        ),
        ("", [("user", "a"), ("assistant", "")], "user: a|"),
        ("", [("tool", {"a": [1]})], 'user: The tool call returned: {"a": [1]}|'),
    ],
)
def test_messages_take_a_form_that_the_template_accepts(check, messages, expected, tmp_path):
    script = script_of(tmp_path, template(check=check))
    prompt = script.spelled(chat(script, [said(*x) for x in messages]).prompt)
    assert prompt.replace("<|turn|>", "").replace(END, "|") == expected + "assistant: "


def test_the_older_form_of_a_call(thinker):
    asking = said("assistant", None, function_call={"name": "now", "arguments": ""})
    request = chat(thinker, [said("user", "a"), asking, said("function", "noon", name="now")])
    assert f"{SECOND}</tool_call>{END}<|turn|>tool: noon" in thinker.spelled(request.prompt)


def test_a_last_message_of_the_assistant_goes_on(thinker):
    request = chat(thinker, [said("user", "a"), said("assistant", "b ")])
    assert thinker.spelled(request.prompt).endswith(f"a{END}<|turn|>assistant: b ")
    assert thinker.says(request, "<think>c").text == "<think>c"


def test_tools_have_a_template_of_their_own_and_a_turn_ends_as_the_template_ends_it(tmp_path):
    sources = {"default": template(tools="plain").replace(END, "<|stop|>")}
    sources["tool_use"] = "{% for x in tools %}{% endfor %}" + FAMILIES["hermes"][0]
    script = Script(tmp_path, [{"name": x, "template": sources[x]} for x in sources], ["<|stop|>"])
    assert script.spelled(chat(script).prompt).startswith("plain")
    assert script.says(chat(script), "a<|stop|>b").text == "a"
    assert script.spelled(chat(script, tools=TOOLS).prompt).startswith('[{"type": "function"')


def calling(arguments):
    return [
        said("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])
    ]


@pytest.mark.parametrize(
    ("messages", "more", "cause"),
    [
        ("Hi", {}, "messages must be a list"),
        (iter([]), {}, "messages is empty"),
        (["Hi"], {}, r"messages\[0\] must be an object"),
        ([{"content": "a"}], {}, "needs a role"),
        ([said("user", 1)], {}, "string or a list of parts"),
        ([said("user", "\ud800")], {}, "no valid Unicode"),
        ([said("user", b"a")], {}, "only what JSON can"),
        ([said("user", [{"type": "image_url"}])], {}, "'image_url'. Only text"),
        (calling("{"), {}, "no valid JSON"),
        (calling("[]"), {}, "must be a JSON object"),
        (None, {"tools": [{"type": "web_search"}]}, "not 'function'"),
        (None, {"tools": [{"name": "a b"}]}, "needs a name"),
        (None, {"tools": TOOLS * 2}, "Two tools"),
        (None, {"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "schema of an object"),
        (None, {"tool_choice": "required"}, "no tools"),
        (None, {"tools": TOOLS, "tool_choice": "other"}, "one of the tools"),
        (None, {"tools": [{"name": "f", "parameters": PARAMETERS}], "tool_choice": "f"}, "Flags"),
        (None, {"template_variables": {"messages": []}}, "cannot set 'messages'"),
    ],
    ids=lambda x: ascii(x)[:16] * isinstance(x, str),
)
def test_a_bad_chat(messages, more, cause, thinker):
    with pytest.raises(onnxjit.Error, match=cause):
        chat(thinker, messages, **more)


def test_a_model_without_a_template(tmp_path):
    with pytest.raises(onnxjit.Error, match="has no chat template"):
        chat(Script(tmp_path))
