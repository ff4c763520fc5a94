"""Reads what a tokenizer's configuration says of its special tokens, as transformers does."""

from __future__ import annotations

from typing import Any

from onnxjit.generation.folder import Folder

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class SpecialTokens:
    def __init__(self, folder: Folder) -> None:
        config = folder.read("tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # the files that hold this ignore the older one
            config |= folder.read("special_tokens_map.json")
        extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
        roles = {role: x for role, x in config.items() if role.endswith("_token")}
        roles |= extra if isinstance(extra, dict) else {}

        self.named = {role: text for role, x in roles.items() if (text := _content(x))}
        """The text of each token that has a role, such as `bos_token`. A null one is left out."""

        listed = [*roles.values(), *(extra if isinstance(extra, list) else ())]
        self.required = {
            text: _flags(x) | {"special": True} for x in listed if (text := _content(x))
        }
        """The tokens that must be whole, with their flags in case the tokenizer lacks them."""

        numbered = folder.section(config, "added_tokens_decoder")
        in_order = (numbered[n] for n in sorted(numbered, key=lambda n: (len(n), n)))
        self.added = {text: _flags(x) for x in in_order if (text := _content(x))}
        """The added tokens by rising id, whose flags override those in `tokenizer.json`."""


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _flags(token: object) -> dict[str, Any]:
    return {x: token[x] for x in _FLAGS if x in token} if isinstance(token, dict) else {}
