"""Embeds a few sentences with MiniLM, and prints the one that is most like each."""

import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import onnxjit as ort

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The cat is asleep on the sofa.",
    "How do I reset my password?",
    "Heavy rain is expected tomorrow.",
    "I can no longer log in to my account.",
    "A kitten naps on the couch.",
    "Take an umbrella, the forecast is wet.",
]

print(f"Fetching and compiling {REPOSITORY}...")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
if hasattr(tokenizer, "compile"):  # release 1 of tokenizers needs this step
    tokenizer = tokenizer.compile()
session = ort.InferenceSession(
    f"hf://{REPOSITORY}/onnx/model.onnx", ort.SessionOptions(strict=True)
)

encodings = tokenizer.encode_batch(SENTENCES)
mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
ids = np.array([encoding.ids for encoding in encodings], np.int64)
used = mask.any(axis=0)  # the tokenizer pads every sentence to 128
ids, mask = ids[:, used], mask[:, used]

start = time.perf_counter()
feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
(states,) = session.run(None, feed)
print(f"Embedded {len(SENTENCES)} sentences in {(time.perf_counter() - start) * 1e3:.0f} ms.\n")

embeddings = (states * mask[..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
similarity = embeddings @ embeddings.T
np.fill_diagonal(similarity, -1)
for sentence, row in zip(SENTENCES, similarity, strict=True):
    print(f"{sentence:40}{row.max():.2f}  {SENTENCES[row.argmax()]}")
