"""`Generator` on small seeded models, beside ONNX Runtime reading the whole text at once."""

import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import emulator
import huggingface_hub.errors
import numpy as np
import onnx
import pytest
import support
from decoder_folders import (
    PROMPT,
    byte_tokenizer,
    opened,
    reference,
    seeded_decoder,
    stepped,
    tasks,
)
from ml_dtypes import bfloat16
from scripted import decoded
from support import error

import onnxjit
from onnxjit.cli.generate import generate
from onnxjit.cli.main import app
from onnxjit.generation.generator import model_of


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return lambda *form, **more: seeded_decoder(tmp_path_factory.mktemp("a model ü"), *form, **more)


@pytest.fixture(scope="module")
def generator(folder_of):
    return opened(folder_of())


@pytest.mark.parametrize("style", ["grouped", "concat", "multi_head", "standard"])
def test_each_layout_appends_in_place_with_two_plans(style, folder_of, compiles):
    generator = opened(folder := folder_of(style), packs=False)
    assert error(stepped(generator, PROMPT, 290), reference(folder, PROMPT)[289:]) < 2e-5
    tokens = list(generator.generate(PROMPT[:7], max_new_tokens=270, stop_tokens=()))
    assert tokens == reference(folder, PROMPT[:7] + tokens)[6:-1].argmax(1).tolist()
    assert len(compiles) == 2
    plan = model_of(generator).variants.latest.plan
    assert [plan.inputs[x.input] - plan.outputs[x.output] for x in plan.shared] == [0] * 4
    # Whatever copied a cache would be a map over the positions and a head's elements.
    maps = [t.detail for t in tasks(generator) if t.engine == "map"]
    assert not [x for x in maps if 16 in x and not all(isinstance(n, int | str) for n in x)]
    assert {"keys", "values"} <= {t.engine for t in tasks(generator)}


@pytest.mark.parametrize(
    ("style", "form", "tolerance"),
    [
        ("grouped", {"int4": True}, 3e-2),
        ("grouped", {"dtype": np.float16}, 1e-2),
        ("concat", {"dtype": np.float16}, 1e-2),
        ("multi_head", {"dtype": np.float16}, 1e-2),
        ("standard", {"dtype": bfloat16}, 3e-2),
    ],
    ids=str,
)
def test_narrow_models(style, form, tolerance, folder_of):
    generator = opened(folder_of(style, **form), packs=False)
    expected = reference(folder_of(style, int4="int4" in form), PROMPT[:20])[8:]
    assert error(stepped(generator, PROMPT[:20], 9), expected) < tolerance
    assert len(list(generator.generate([7], max_new_tokens=2, top_k=9, stop_tokens=()))) == 2
    plan = model_of(generator).variants.latest.plan
    assert plan.inputs["past_key_values.1.key"] == plan.outputs["present.1.key"]


@pytest.mark.real_memory
def test_on_a_gpu_the_cache_stays_there_and_one_graph_serves(folder_of, use_device):
    use_device("cuda")
    generator, calls = (
        opened(folder := folder_of()),
        ("cuGraphInstantiateWithFlags", "cuLaunchKernel"),
    )
    tokens = generator.generate(PROMPT[:5], max_new_tokens=12, stop_tokens=())
    first = [next(tokens) for _ in range(5)]
    before = list(map(emulator.calls, calls)) if emulator.is_installed() else None
    every = [*PROMPT[:5], *first, *tokens]
    assert every[5:] == reference(folder, every)[4:-1].argmax(1).tolist()
    if before:
        assert np.subtract(list(map(emulator.calls, calls)), before).tolist() == [0, 0]
    assert "few_rows" in {t.engine for t in tasks(generator)}


def test_a_cache_that_cannot_be_shared_is_fed_back(folder_of, tmp_path):
    folder = shutil.copytree(folder_of("concat"), tmp_path / "copy")
    model = onnx.load(folder / "model.onnx")
    joined = next(x for x in model.graph.node if x.output[0] == "present.1.key")
    joined.input[0] = "negated twice"
    for source, result in (("negated", "negated twice"), ("past_key_values.1.key", "negated")):
        model.graph.node.insert(0, onnx.helper.make_node("Neg", [source], [result]))
    onnx.save(model, folder / "model.onnx")
    generator, cause = onnxjit.Generator(folder / "model.onnx"), "'present.1.key' is not made by"
    with pytest.warns(RuntimeWarning, match=cause) as warned:
        for prompt in (PROMPT[:9], PROMPT[:4] + PROMPT[20:24]):
            tokens = list(generator.generate(prompt, max_new_tokens=6, stop_tokens=()))
            expected = reference(folder, prompt + tokens)[len(prompt) - 1 : -1]
            assert tokens == expected.argmax(1).tolist()
    assert len(warned) == 1
    with pytest.raises(onnxjit.Error, match=cause):
        list(opened(folder).generate(PROMPT[:9], stop_tokens=()))


@pytest.mark.filterwarnings("ignore:The cache .* cannot be updated in place")
def test_a_merged_model_on_the_hub(folder_of, monkeypatch):
    model = onnx.load((folder := folder_of("concat")) / "model.onnx")
    graph, expected = model.graph, list(opened(folder).generate(PROMPT[:9], max_new_tokens=5))
    body = onnx.helper.make_graph(graph.node, "branch", [], graph.output)
    body = onnx.compose.add_prefix_graph(body, "inner/", rename_inputs=False)
    inner = {x for node in body.node for x in node.output}
    for node in body.node:
        node.input[:] = [x if x in inner else x.removeprefix("inner/") for x in node.input]
    names, branches = [x.name for x in graph.output], {"then_branch": body, "else_branch": body}
    del graph.node[:]
    graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], names, **branches))
    graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", 9, [1]))
    (folder / "onnx").mkdir()
    onnx.save(model, folder / "onnx/decoder_model_merged.onnx")
    (folder / "model.onnx").unlink()

    def download(repository, name, revision):
        if repository != "owner/repo" or not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return folder / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for address in ("hf://owner/repo", "hf://owner/repo/onnx/decoder_model_merged.onnx"):
        generator = onnxjit.Generator(address)
        assert list(generator.generate(PROMPT[:9], max_new_tokens=5)) == expected
        assert model_of(generator).limit == 700


def test_the_bits_do_not_depend_on_the_threads(folder_of, generator):
    one, two = (stepped(x, PROMPT, 295) for x in (opened(folder_of(), threads=1), generator))
    np.testing.assert_array_equal(one, two)


def test_threads_and_interleaved_calls_have_their_own_state(generator):
    def answer(start):
        return generator.generate(PROMPT[start : start + 9], max_new_tokens=30, stop_tokens=())

    alone = [list(answer(start)) for start in range(4)]
    assert [list(x) for x in zip(*zip(*map(answer, range(4)), strict=True), strict=True)] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(list, map(answer, [0, 1, 2, 3] * 3))) == alone * 3


def test_stops(generator):
    tokens = list(generator.generate(PROMPT[:5], max_new_tokens=9, stop_tokens=()))
    stopped = generator.generate(np.array(PROMPT[:5]), stop_tokens={tokens[4]})
    assert list(stopped) == tokens[: tokens.index(tokens[4])]
    assert not list(generator.generate(PROMPT, max_new_tokens=0))
    assert len(list(generator.generate([7] * 698, stop_tokens=()))) == 3
    sampled = {"temperature": 50, "seed": 1, "max_new_tokens": 690}
    endless = list(generator.generate([7, 8], stop_tokens=(), **sampled))
    assert list(generator.generate([7, 8], **sampled)) == endless[: endless.index(2)]


def test_an_answer_tells_how_it_went(generator):
    def facts(prompt, **options):
        answer = generator.generate(prompt, **{"stop_tokens": ()} | options)
        assert list(answer) == [x.token for x in answer.logprobs] or not answer.logprobs
        return answer.finish_reason, answer.prompt_tokens, answer.completion_tokens

    answer = generator.generate(PROMPT[:5], stop_tokens=(), logprobs=2)
    tokens = [next(answer) for _ in range(3)]
    answer.close()
    assert not list(answer) and (answer.finish_reason, len(answer.logprobs)) == (None, 3)
    assert [x.top[0].token for x in answer.logprobs] == tokens
    assert facts(PROMPT[:5], max_new_tokens=4, logprobs=True) == ("length", 5, 4)
    assert facts(PROMPT[:5], max_new_tokens=0) == ("length", 5, 0)
    assert facts(PROMPT[:5], stop_tokens=tokens[:1]) == ("stop", 5, 0)
    assert facts([7] * 698, max_new_tokens=None) == ("context", 698, 3)


def test_a_chat_calls_a_tool_and_takes_its_own_message_back(generator):
    parameters = {"properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    tools, messages = (
        [{"name": "light", "parameters": parameters}],
        [{"role": "user", "content": "a"}],
    )
    answer = generator.chat(messages, tools=tools, tool_choice="required")
    (call,) = answer.message()["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == answer.tool_calls[0].arguments
    assert answer.finish_reason == "tool_calls" and list(answer.tool_calls[0].arguments) == ["on"]
    messages += [answer.message(), {"role": "tool", "tool_call_id": call["id"], "content": "done"}]
    for scope, is_kept in ((None, True), ("other", False)):
        answer = generator.chat(messages, tools=tools, schema={"enum": [1, 2]}, scope=scope)
        assert "".join(answer) in ("1", "2") and (answer.cached_tokens > 0) == is_kept


@pytest.mark.parametrize("option", [{"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.01}], ids=str)
def test_a_sampling_option_samples_without_a_temperature(option, generator):
    def answer(**options):
        return list(generator.generate([7], max_new_tokens=9, seed=0, stop_tokens=(), **options))

    assert answer(**option) == answer(temperature=1, **option) != answer()
    assert answer(temperature=0, **option) == answer()


def test_profiling_is_refused(folder_of):
    with pytest.raises(onnxjit.Error, match="enable_profiling"):
        onnxjit.Generator(folder_of(), onnxjit.SessionOptions(enable_profiling=True))


def test_text_comes_in_whole_characters(generator):
    tokenizer = model_of(generator).tokenizer
    ids = tokenizer.encode("né 日本 🙂")
    assert len(ids) == 15 and decoded(tokenizer, [40], ids) == list("né 日本 🙂")
    tokens = generator.generate(ids, max_new_tokens=20)
    expected = "".join(decoded(tokenizer, ids, tokens))
    assert "".join(generator.generate("né 日本 🙂", max_new_tokens=20)) == expected != ""


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([7] * 701, {}, "701 tokens, but the model's context holds 700"),
        ("", {}, "prompt is empty"),
        ("\ud800", {}, "no valid Unicode"),
        ([256], {}, "has the token 256"),
        ([-1], {}, "Each token of prompt"),
        ([[1, 2]], {}, "Each token of prompt"),
        (b"ab", {}, "list of token ids"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"top_k": 1.5}, "top_k"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_p": "1"}, "top_p"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"min_p": 2}, "min_p"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"presence_penalty": float("inf")}, "presence_penalty"),
        ([1], {"logit_bias": {256: 1}}, "logit_bias has the token 256"),
        ([1], {"logit_bias": {1: "1"}}, "value of logit_bias"),
        ([1], {"stop": ["a", ""]}, "Each stop"),
        ([1], {"scope": []}, "scope"),
        ("a" * 99_999, {}, "at least"),
        ([1], {"max_new_tokens": "9"}, "max_new_tokens"),
        ([1], {"stop_tokens": "\n"}, "stop_tokens must be a list"),
    ],
    ids=lambda x: ascii(x)[:20],
)
def test_a_bad_call_fails_at_once(prompt, options, cause, generator):
    with pytest.raises(onnxjit.Error, match=cause):
        generator.generate(prompt, **options)


def test_a_bad_folder_is_named(folder_of, tmp_path):
    def refused(model, cause):
        with pytest.raises(onnxjit.Error, match=cause):
            onnxjit.Generator(model).generate("a")

    refused(b"model", "must be a path")
    refused(tmp_path / "absent", "no file or folder")
    refused(tmp_path, "has none of")
    onnx.save(support.one_node("Relu", support.normal(3))[0], tmp_path / "model.onnx")
    refused(tmp_path, "layout that Generator does not know: it has no 'input_ids'")
    folder = shutil.copytree(folder_of(), tmp_path / "copy")
    config = json.loads((path := folder / "genai_config.json").read_text())
    for content, cause in [
        ("{", "Cannot read genai_config.json"),
        ("[]", "JSON object"),
        ('{"model": {"decoder": {"filename": "../model.onnx"}}}', "no file in it"),
        ('{"model": {"context_length": "long"}}', "'long' as its context_length"),
        ('{"model": {"eos_token_id": "</s>"}}', "eos_token_id"),
    ]:
        path.write_text(content)
        refused(folder, cause)
    path.write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    (folder / "generation_config.json").symlink_to("absent")
    refused(folder, "Cannot read generation_config.json")
    (folder / "generation_config.json").unlink()
    (folder / "tokenizer.json").write_text("{}")
    refused(folder, "Cannot read tokenizer.json")
    (folder / "tokenizer.json").unlink()
    refused(folder, "no tokenizer.json")


def test_the_command_continues_and_chats_from_a_warm_cache(folder_of, generator, tmp_path):
    line = [sys.executable, "-X", "importtime", "-m", "onnxjit", "generate", folder_of()]

    def command(*words, typed=""):
        settings = os.environ | {"ONNXJIT_CACHE": str(tmp_path), "PYTHONIOENCODING": "utf-8"}
        return subprocess.run(
            [*line, "--max-new-tokens=6", *words],
            input=typed,
            capture_output=True,
            encoding="utf-8",
            env=settings,
            check=True,
        )

    def answer(prompt, **options):
        return "".join(generator.generate(prompt, max_new_tokens=6, **options))

    def shown(text):
        plain = (
            x if (x >= " " and not "\x7f" <= x <= "\x9f") or x in "\t\n" else ascii(x)[1:-1]
            for x in text
        )
        return "".join(plain) + "\n"

    done = command("Once", "--raw", "--top-k=40", "--seed=0")
    assert done.stdout == shown(answer("Once", temperature=1, top_k=40, seed=0))
    assert "tokens a second" in done.stderr
    done, first = command(typed="\ufeffHi\r\n\r\nBye\r\n"), answer("<u>Hi<a>")
    assert done.stdout == shown(first) + shown(answer(f"<u>Hi<a>{first}<u>Bye<a>"))
    assert "onnxjit.compiler" not in done.stderr


def test_a_chat_ends_an_answer_at_the_tokenizers_end_token(
    folder_of, generator, monkeypatch, capsys
):
    prompt = model_of(generator).tokenizer.encode("<u>Hi<a>")
    (first,) = generator.generate(prompt, max_new_tokens=1)
    config = {"eos_token": list(byte_tokenizer()["model"]["vocab"])[first]}
    ((folder := folder_of()) / "tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi"))
    generate(str(folder))
    assert "8 tokens read, 0 written" in capsys.readouterr().err


def test_the_command_answers_through_a_template_if_there_is_one(folder_of, tmp_path, capsys):
    def printed(*words):
        app(["generate", str(folder), "--max-new-tokens=4", *words], standalone_mode=False)
        return capsys.readouterr()

    folder = folder_of()
    expected = printed("--raw", "<s>Be brief<u>Hi<a>")
    assert printed("Hi", "--system=Be brief").out == expected.out
    assert "cut at the limit of tokens" in expected.err
    (tmp_path / "schema.json").write_text('{"const": 7}', "utf-8-sig")
    assert printed("Hi", f"--schema={tmp_path / 'schema.json'}").out == "7\n"
    assert "context is full" in printed("a" * 693, "--regex=a+b{9}").err
    (folder / "chat_template.jinja").unlink()
    assert printed("<s>Be brief<u>Hi<a>").out == expected.out
    with pytest.raises(onnxjit.Error, match="no chat template"):
        printed("Hi", "--system=Be brief")


def test_a_step_rotates_and_stores_its_keys_in_the_kernel_of_their_projection(folder_of):
    stepped(generator := opened(folder_of(int4=True), packs=False), PROMPT[:6], 5)
    assert "scatter" not in {task.engine for task in tasks(generator)}
    assert any(", and 3 maps over heads" in task.detail for task in tasks(generator))
