"""Bindings for other languages, unchanged, give the same answers with either library."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from support import error

from bench.c_programs import export
from bench.models import CACHE, environment, model_path

HERE = Path(__file__).parent


def both(home, pattern, library, command):
    """What a command prints with a package's own library, and with ours in its place."""
    (original,) = home.glob(pattern)
    answers = [subprocess.run(command, capture_output=True)]
    original.rename(kept := home / "original")
    try:
        added = [Path(shutil.copy(file, original.parent)) for file in library.iterdir()]
        answers.append(subprocess.run(command, capture_output=True))
    finally:
        for file in added:
            file.unlink()
        kept.rename(original)
    assert not any(x.returncode for x in answers), [x.stderr[-2000:] for x in answers]
    assert b"no version information" not in answers[1].stderr
    return [json.loads(answer.stdout.splitlines()[-1]) for answer in answers]


def test_node(tmp_path):
    if not (home := CACHE / "node").exists():
        install = "npm", "install", "--ignore-scripts", "--no-package-lock", "onnxruntime-node"
        subprocess.run([*install, "--prefix", home], check=True)
    models = model_path("minilm"), model_path("mobilenetv2")
    command = "node", HERE / "embed.js", home / "node_modules/onnxruntime-node", *models
    library = export(tmp_path, *models)
    peers, own = both(home, "**/linux/x64/libonnxruntime.so.1", library, command)
    assert own["about"] == peers["about"] and "'input_ids' must be tensor(int64)" in own["refusal"]
    assert all(error(np.array(own[x]), np.array(peers[x])) < 1e-4 for x in ("text", "image"))


def test_sherpa_onnx_speaks_and_hears(tmp_path):
    """Piper's voice gets the metadata that sherpa-onnx wants."""
    python, voice = environment("bindings-env"), onnx.load(model_path("piper"))
    about = {"model_type": "vits", "comment": "piper", "language": "English", "voice": "en-us"}
    onnx.helper.set_model_props(
        voice, about | {"has_espeak": "1", "n_speakers": "1", "sample_rate": "22050"}
    )
    onnx.save(voice, tmp_path / "voice.onnx")
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json"
    tokens = json.loads(Path(hf_hub_download("rhasspy/piper-voices", name)).read_bytes())
    lines = (f"{token} {ids[0]}\n" for token, ids in tokens["phoneme_id_map"].items())
    (tmp_path / "tokens.txt").write_text("".join(lines), "utf-8")
    home, detector = python.parents[1], model_path("silero_stream")
    library = export(tmp_path / "out", tmp_path / "voice.onnx", detector)
    command = python, HERE / "speak.py", tmp_path, detector
    peers, own = both(home, "**/sherpa_onnx/lib/libonnxruntime.so", library, command)
    assert own["speech"] == peers["speech"] and len(own["speech"]) == 2
    assert error(np.array(own["sound"]), np.array(peers["sound"])) < 1e-3


def test_rust(tmp_path):
    """embed-anything loads the library of ONNX Runtime's wheel through the crate `ort`."""
    python, library = environment("bindings-env"), export(tmp_path, model_path("minilm"))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
    script = """if True:
        from embed_anything import EmbeddingModel, WhichModel, embed_query
        where = {"hf_model_id": "Xenova/all-MiniLM-L6-v2", "path_in_repo": "onnx/model.onnx"}
        model = EmbeddingModel.from_pretrained_onnx(WhichModel.Bert, **where)
        found = embed_query(["A cat sleeps.", "Prices rose in the last quarter."], model)
        is_ours = int(".weights" in open("/proc/self/maps").read())
        print([[is_ours, *x.embedding] for x in found])
    """
    answers = both(python.parents[1], "**/capi/libonnxruntime.so*", library, [python, "-c", script])
    peers, own = np.array(answers)
    assert (peers[0, 0], own[0, 0]) == (0, 1) and error(own[:, 1:], peers[:, 1:]) < 1e-4
