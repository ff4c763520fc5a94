"""Says what a file is that should have been a model, and what to do about it."""

from __future__ import annotations

from onnxjit.storage.archive import MAGIC

TRUNCATED = "it is truncated. Download or copy it again."

_LFS = b"version https://git-lfs"
_EXPORT = "Export the model with torch.onnx.export."
_STARTS = {
    _LFS: "it is a Git LFS pointer. Run `git lfs pull`, or download the file itself.",
    b"PK\x03\x04": "it is a zip archive or a PyTorch checkpoint. Unpack it, or export it to ONNX.",
    b"\x80\x02": f"it is a Python pickle, as an old PyTorch checkpoint is. {_EXPORT}",
    b"\x80\x04": f"it is a Python pickle, as an old PyTorch checkpoint is. {_EXPORT}",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it.",
    b"GGUF": "it is a GGUF file. Get the model's ONNX form.",
    b"\x89HDF": "it is an HDF5 file, as Keras writes. Convert it with tf2onnx.",
    MAGIC: "it is a saved plan, which holds machine code. If you trust it, use onnxjit.load.",
}
_AT_4 = {
    b"ORTM": "it is in ONNX Runtime's own .ort format. Use the .onnx file that it was made from.",
    b"TFL3": "it is a TensorFlow Lite model. Convert it with tf2onnx.",
}
_NUMBERS, _TEXTS = (1, 5), (2, 3, 4, 6, 7, 8, 14, 20, 25, 26)
"""The fields of a ModelProto."""


def other_format(start: bytes, lfs_only: bool = False) -> str:
    """The cause and the cure, if the file's first bytes show it to be something else."""
    if lfs_only:
        return _STARTS[_LFS] * start.startswith(_LFS)
    if not start:
        return "it is empty. Download or copy it again."
    text = start[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<") and any(tag in text for tag in (b"html", b"<head", b"<body")):
        return "it is an HTML page. Download the file that the page is about, by its raw link."
    if start[8:10] == b'{"':
        return f"it is a safetensors file, which has weights and no graph. {_EXPORT}"
    known = (cause for magic, cause in _STARTS.items() if start.startswith(magic))
    return next(known, _AT_4.get(start[4:8], ""))


def why_no_model(content: bytes) -> str:
    usual = TRUNCATED if _ends_early(content) else "it is not an ONNX model, or it is damaged."
    return other_format(content[:1024]) or usual


def _ends_early(content: bytes) -> bool:
    """Whether it starts as a model does, and ends within a field or before the needed ones."""
    position, seen = 0, set()

    def number() -> int:
        nonlocal position
        total = 0
        for shift in range(0, 70, 7):
            total |= (content[position] & 0x7F) << shift
            position += 1
            if content[position - 1] < 0x80:
                break
        return total

    try:
        while position < len(content) and content[0] == 8:
            field, kind = divmod(number(), 8)
            if field not in {0: _NUMBERS, 2: _TEXTS}.get(kind, ()):
                return False
            length = number()
            position += length * (kind == 2)
            seen.add(field)
    except IndexError:
        return True
    return bool(seen) and (position > len(content) or not seen >= {7, 8})
