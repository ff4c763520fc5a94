"""Makes seeded models with transformers, in an exporter's environment."""

import contextlib
import io
import logging
import shutil
import traceback

import tokenizers
import torch
import transformers

from architectures.texts import VOCABULARY, save_peer

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 800,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "initializer_range": 0.15,
}

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|endoftext|>"}


def seeded(config, kind=transformers.AutoModelForCausalLM):
    """Norms and biases start as constants, which would hide a mix-up of them, so they get noise."""
    torch.manual_seed(0)
    model = kind.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for weights in model.parameters():
        if weights.min() == weights.max():
            weights += 0.1 * torch.randn_like(weights)
    return model


def save(model, folder):
    """Writes a checkpoint, with a tokenizer that has a token for each byte."""
    model.save_pretrained(folder)
    unused = set("ýþÿ")  # these stand for bytes that UTF-8 never has
    letters = [
        *_SPECIAL.values(),
        *sorted({*tokenizers.pre_tokenizers.ByteLevel.alphabet()} - unused),
    ]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL).save_pretrained(
        folder
    )


def save_logits(model, folder):
    def logits_after(tokens):
        return model(torch.tensor([tokens]), use_cache=False).logits[0, -1].numpy()

    save_peer(folder, "transformers", logits_after)


def write_all(write, root, names):
    """Calls `write(name, folder)` for each name. A folder appears only once it is whole."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in names:
        partial, log = root / f"{name}.partial", io.StringIO()
        shutil.rmtree(partial, ignore_errors=True)
        try:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                write(name, partial)
            partial.rename(root / name)
        except Exception:  # the other models are still of use, and this one's tests will fail
            print(f"{name} was not written:\n{traceback.format_exc(-3)}", flush=True)
