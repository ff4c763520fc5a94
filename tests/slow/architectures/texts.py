"""What the exporters and the tests agree on. It imports only NumPy, which all of them have."""

import numpy as np

VOCABULARY = 256
TEXT = np.random.default_rng(0).integers(3, 250, 330).tolist()
"""The tokens from 250 on are left for the marks of images and sound."""

SHORT_CONTEXT = 280
"""Where the models with LongRoPE change their factors."""

LENGTHS = (1, 2, 5, 40, 64, 65, 257, SHORT_CONTEXT, SHORT_CONTEXT + 1, 330)
"""A peer gives the logits after so many tokens of the text, each from a fresh start."""

PROMPT, ANSWER_LENGTH = TEXT[:40], 24
"""A peer continues this prompt greedily, and gives the logits that picked each token."""


def save_peer(folder, peer, logits_after):
    """Stores what a peer computes. `logits_after` takes tokens, and gives the last one's logits."""
    tokens, answer = list(PROMPT), []
    for _ in range(ANSWER_LENGTH):
        answer.append(logits_after(tokens))
        tokens.append(int(answer[-1].argmax()))
    logits = [logits_after(TEXT[:length]) for length in LENGTHS]
    np.savez(folder / f"{peer}.npz", logits=logits, answer=answer)
