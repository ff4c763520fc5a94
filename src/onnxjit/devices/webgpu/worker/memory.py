"""An allocation, which is a row of equal buffers with a shorter one at its end."""

from __future__ import annotations

from collections.abc import Iterator

from onnxjit.devices.webgpu.worker import queue as usage
from onnxjit.devices.webgpu.worker.queue import Queue
from onnxjit.devices.webgpu.worker.staging import STAGING_BYTES, Piece


class Paged:
    def __init__(self, queue: Queue, page_bytes: int, size: int) -> None:
        self._queue, self._page_bytes = queue, page_bytes
        uses = usage.STORAGE | usage.COPY_FROM | usage.COPY_TO
        self.pages = [
            queue.buffer(min(size - x, page_bytes), uses) for x in range(0, size, page_bytes)
        ]

    def pieces(self, size: int, start: int = 0, most: int = STAGING_BYTES) -> Iterator[Piece]:
        """Cuts a range into pieces that each lie in one page."""
        while size > 0:
            page, offset = divmod(start, self._page_bytes)
            yield Piece(
                self.pages[page], offset, part := min(size, self._page_bytes - offset, most)
            )
            start, size = start + part, size - part

    def copy(self, start: int, target: Paged, to: int, size: int) -> None:
        for source, offset, whole in self.pieces(size, start, size):
            done = 0
            for piece in target.pieces(whole, to, whole):
                self._queue.copy(source, offset + done, *piece)
                done += piece.size
            to += whole
