"""Uses a published package as its own manual does, and prints its answer as JSON.

    python programs.py NAME FOLDER

Nothing here knows of onnxjit.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download


def magika(folder):
    from magika import Magika

    samples = [Path(__file__).read_bytes(), json.dumps({str(i): [i] for i in range(99)}).encode()]
    results = [Magika().identify_bytes(sample) for sample in samples]
    return [str(result.output.label) for result in results], [result.score for result in results]


def rapidocr(folder):
    import cv2
    from rapidocr import RapidOCR

    engine, texts, scores = RapidOCR(), [], []
    for size, words in (((200, 640), "Fused kernels 2026"), ((420, 900), "A second page")):
        image = np.full((*size, 3), 255, np.uint8)
        cv2.putText(image, words, (20, 110), cv2.FONT_HERSHEY_SIMPLEX, 1.6, (0, 0, 0), 3)
        result = engine(image)
        texts += result.txts
        scores += [*result.scores, *np.ravel(result.boxes).tolist()]
    return texts, scores


def _speech():
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    )
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "Hello there. This sentence is a good deal longer than the first."
    return [chunk.audio_float_array for chunk in voice.synthesize(text, steady)]


def piper(folder):
    sentences = _speech()
    return list(map(len, sentences)), np.concatenate(sentences).tolist()


def voice_detection(folder):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    silence = np.zeros(22050, np.float32)
    sound = np.concatenate([part for sentence in _speech() for part in (silence, sentence)])
    sound = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
    sound = sound[: len(sound) // 512 * 512].astype(np.float32)
    spans = get_speech_timestamps(sound, VadOptions(min_silence_duration_ms=300, speech_pad_ms=0))
    return [[span["start"], span["end"]] for span in spans], get_vad_model()(sound).ravel().tolist()


def fastembed(folder):
    from fastembed import TextEmbedding

    for name in (
        "onnx/model.onnx",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder / Path(name).name)
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))
    vectors = np.array(list(model.embed(["A cat sleeps.", "The markets fell sharply today."])))
    return list(vectors.shape), vectors.ravel().tolist()


def _greedy(model, **inputs):
    """The tokens of each row, and the logits that they were picked from."""
    how = {"max_new_tokens": 12, "do_sample": False, "num_beams": 1}
    result = model.generate(**inputs, **how, output_logits=True, return_dict_in_generate=True)
    return result.sequences.tolist(), np.stack(result.logits)[..., :500].ravel().tolist()


def _exported(kind, name, folder):
    """The first run exports the model, and the second finds it."""
    if not (folder / "config.json").exists():
        kind.from_pretrained(name, export=True).save_pretrained(folder)
    return kind.from_pretrained(folder)


def optimum_causal(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = ["Gravity is", "The three largest cities of Europe are"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    return _greedy(_exported(ORTModelForCausalLM, name, folder), **inputs)


def optimum_t5(folder):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    name, task = "google-t5/t5-small", "translate English to German: "
    prompts = [f"{task}Good morning.", f"{task}The house stands beside a quiet lake."]
    inputs = AutoTokenizer.from_pretrained(name)(prompts, padding=True, return_tensors="pt")
    return _greedy(_exported(ORTModelForSeq2SeqLM, name, folder), **inputs)


def optimum_whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    name, time = "openai/whisper-tiny", np.arange(32_000) / 16_000
    sounds = [np.sin(pitch * time * (1 + time)) for pitch in (900, 2500)]
    inputs = AutoProcessor.from_pretrained(name)(sounds, sampling_rate=16_000, return_tensors="pt")
    return _greedy(_exported(ORTModelForSpeechSeq2Seq, name, folder), language="en", **inputs)


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    if not (folder / "modules.json").exists():
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").save(str(folder))
        SentenceTransformer(str(folder), backend="onnx").save(str(folder))
    model = SentenceTransformer(str(folder), backend="onnx")
    vectors = model.encode(["A cat sleeps.", "The markets fell sharply today."])
    return list(vectors.shape), vectors.ravel().tolist()


if __name__ == "__main__":
    exact, numbers = globals()[sys.argv[1]](Path(sys.argv[2]))
    native = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    print(json.dumps({"exact": exact, "numbers": numbers, "native": native}))
