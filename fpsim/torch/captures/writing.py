"""Append frames to a capture, so that it opens whenever the process dies."""

from __future__ import annotations

import json
import zlib
from typing import Any

from fpsim.files import StrPath, replacing
from fpsim.torch.captures import layout


class FullError(Exception):
    """The next frame would take the file past its size limit."""


class UnstorableError(Exception):
    """The format cannot hold an operation. The message is the reason, as a noun phrase."""


def _frame_parts(position: int, kind: bytes, contents: memoryview) -> tuple[bytes, memoryview, bytes]:
    head = layout.FRAME.pack(kind, len(contents))
    checksum = zlib.crc32(contents, layout.start_checksum(position, head))
    return head, contents, layout.CHECKSUM.pack(checksum)


def _encoded(document: dict[str, Any]) -> memoryview:
    return memoryview(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


class Writer:
    """A capture being written. Readers see frames only once they are committed."""

    def __init__(self, path: StrPath, summary: dict[str, Any], max_bytes: int = layout.FILE_BYTES) -> None:
        first = b"".join(_frame_parts(layout.FIRST_FRAME, layout.SUMMARY, _encoded(summary)))
        self._end = layout.FIRST_FRAME + len(first)
        self._max_bytes = max_bytes
        with replacing(path, layout.KIND) as stream:
            stream.write(layout.preamble(self._end, finished=False) + first)
        # Unbuffered, or a forked data loader would write its copy of the buffer when it exits.
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115

    def check_room(self, count: int) -> None:
        """Refuse a frame of `count` bytes that would not fit."""
        if self._end + layout.FRAME_OVERHEAD + count > self._max_bytes:
            raise FullError

    def add_data(self, contents: memoryview) -> int:
        """Append a tensor's bytes, and return their position."""
        self.check_room(len(contents))
        return self._append(layout.DATA, contents)

    def add_json(self, kind: bytes, document: dict[str, Any]) -> None:
        """Append a frame of JSON. A summary always has room, since it says what had none."""
        contents = _encoded(document)
        if len(contents) > layout.JSON_BYTES:
            raise UnstorableError("too many arguments")
        if kind != layout.SUMMARY:
            self.check_room(len(contents))
        self._append(kind, contents)

    def holds(self, position: int, contents: memoryview) -> bool:
        """Whether the file has these very bytes at `position`."""
        self._file.seek(position)
        for start in range(0, len(contents), layout.CHUNK_BYTES):
            chunk = contents[start : start + layout.CHUNK_BYTES]
            if self._file.read(len(chunk)) != chunk.tobytes():
                return False
        return True

    def commit(self, finished: bool = False) -> None:
        """Make the frames so far part of the file."""
        if finished:
            self._file.truncate(self._end)
        self._file.seek(0)
        self._file.write(layout.preamble(self._end, finished))

    def close(self) -> None:
        """Close the file as it was last committed."""
        self._file.close()

    def _append(self, kind: bytes, contents: memoryview) -> int:
        position = self._end
        self._file.seek(position)
        for part in _frame_parts(position, kind, contents):
            remaining = memoryview(part)
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        self._end += layout.FRAME_OVERHEAD + len(contents)
        return position + layout.FRAME.size
