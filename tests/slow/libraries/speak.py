"""Has sherpa-onnx speak two sentences, and find them again: speak.py FOLDER DETECTOR."""

import json
import sys

import numpy as np
import sherpa_onnx as sherpa

folder, detector = sys.argv[1:]
files = {"model": f"{folder}/voice.onnx", "tokens": f"{folder}/tokens.txt"}
voice = sherpa.OfflineTtsVitsModelConfig(**files, noise_scale=0, noise_scale_w=0)
speaker = sherpa.OfflineTts(
    sherpa.OfflineTtsConfig(sherpa.OfflineTtsModelConfig(voice, num_threads=2))
)
parts, wish = [], sherpa.GenerationConfig()
for phonemes in ("ɡˈʊd mˈɔːɹnɪŋ.", "ðə tɹˈeɪn lˈiːvz æt nˈaɪn."):
    wish.phoneme_codepoints = [list(map(ord, phonemes))]
    parts.append(speaker.generate(phonemes, wish).samples)
sound = np.concatenate([np.pad(part, 22050) for part in parts])

config = sherpa.VadModelConfig(sample_rate=16000)
config.silero_vad.model = detector
listener, speech = sherpa.VoiceActivityDetector(config, buffer_size_in_seconds=30), []
heard = np.interp(np.arange(0, len(sound), 22050 / 16000), np.arange(len(sound)), sound)
for start in range(0, len(heard) - 512, 512):
    listener.accept_waveform(heard[start : start + 512])
    while not listener.empty():
        speech.append([listener.front.start, len(listener.front.samples)])
        listener.pop()
print(json.dumps({"sound": sound.tolist(), "speech": speech}))
