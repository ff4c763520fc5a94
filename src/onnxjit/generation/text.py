"""Turns text into tokens, and a stream of tokens into whole characters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxjit.errors import Fail, InvalidArgument, NoSuchFile, printable
from onnxjit.generation.folder import Folder

EXTRA = "needs further packages: pip install 'onnxjit[generate]'"


class Tokenizer:
    """A folder's `tokenizer.json`."""

    def __init__(self, folder: Folder) -> None:
        try:
            import tokenizers
        except ImportError:
            raise Fail(f"Text {EXTRA}") from None
        if not hasattr(tokenizers, "CompiledTokenizer"):
            raise Fail(f"Text needs release 1 of tokenizers, not {tokenizers.__version__}.")
        if not (path := folder.find("tokenizer.json")):
            raise NoSuchFile(f"{folder} has no tokenizer.json, so the prompt must be token ids.")
        try:
            self._compiled = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).compile()
        except Exception as error:  # the library raises no narrower kind
            cause = printable(str(error))[:200]
            raise InvalidArgument(f"Cannot read tokenizer.json in {folder}: {cause}") from error

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"The prompt is no valid Unicode: {error}.") from None
        encoding = self._compiled.encode(
            text, add_special_tokens=add_special_tokens, padding=None, truncation=None
        )
        return list(encoding.ids)

    def decode(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of the tokens. Some tokenizers space it by the end of the prompt."""
        stream = self._compiled.decode_stream(prompt[-8:], skip_special_tokens=True)
        yield from filter(None, map(stream.step, tokens))
