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


if __name__ == "__main__":
    exact, numbers = globals()[sys.argv[1]](Path(sys.argv[2]))
    native = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    print(json.dumps({"exact": exact, "numbers": numbers, "native": native}))
