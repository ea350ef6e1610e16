"""Append frames to a capture, so that it opens whenever the process dies."""

from __future__ import annotations

import json
import os
import zlib
from typing import Any

from fpsim.files import StrPath, replacing
from fpsim.torch.captures import layout

# The file's latest bytes also stay in memory, in a buffer of this size. So an operation's frames take one write, and
# a tensor that was saved lately is compared with no read. A frame of over a quarter of it goes straight to the file.
_RECENT_BYTES = 2**20
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


class FullError(Exception):
    """The next frame would take the file past its size limit."""


class UnstorableError(Exception):
    """The format cannot hold an operation. The message is the reason, as a noun phrase."""


def _frame_parts(position: int, kind: bytes, contents: memoryview) -> tuple[bytes, memoryview, bytes]:
    head = layout.FRAME.pack(kind, len(contents))
    checksum = zlib.crc32(contents, layout.start_checksum(position, head))
    return head, contents, layout.CHECKSUM.pack(checksum)


def _encoded(document: dict[str, Any]) -> memoryview:
    return memoryview(_ENCODER.encode(document).encode())


class Writer:
    """A capture being written. Readers see frames only once they are committed."""

    def __init__(self, path: StrPath, summary: dict[str, Any], max_bytes: int = layout.FILE_BYTES) -> None:
        first = b"".join(_frame_parts(layout.FIRST_FRAME, layout.SUMMARY, _encoded(summary)))
        self._end = layout.FIRST_FRAME + len(first)
        self._max_bytes = max_bytes
        # `_recent` has the bytes from `_recent_start` to the end. Those from `_written` on are not yet in the file.
        self._recent = bytearray(_RECENT_BYTES)
        self._buffer = memoryview(self._recent)
        self._recent_start = self._written = self._end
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
        if position >= self._recent_start:
            return self._recent.startswith(contents, position - self._recent_start)
        self._flush()
        self._file.seek(position)
        for start in range(0, len(contents), layout.CHUNK_BYTES):
            chunk = contents[start : start + layout.CHUNK_BYTES]
            if not self._file.read(len(chunk)).startswith(chunk):
                return False
        return True

    def commit(self, finished: bool = False) -> None:
        """Make the frames so far part of the file."""
        self._flush()
        if finished:
            self._file.truncate(self._end)
        self._write(0, layout.preamble(self._end, finished))

    def close(self) -> None:
        """Close the file as it was last committed."""
        self._file.close()

    def _append(self, kind: bytes, contents: memoryview) -> int:
        position, size = self._end, layout.FRAME_OVERHEAD + len(contents)
        head, _, checksum = _frame_parts(position, kind, contents)
        start, stop = position + len(head), position + size - len(checksum)
        if size > _RECENT_BYTES // 4:
            self._flush()
            for at, part in ((position, head), (start, contents), (stop, checksum)):
                self._write(at, part)
            self._recent_start = self._written = position + size
        else:
            if position + size - self._recent_start > _RECENT_BYTES:
                self._forget_older()
            buffer, base = self._buffer, self._recent_start
            buffer[position - base : start - base] = head
            buffer[start - base : stop - base] = contents
            buffer[stop - base : position + size - base] = checksum
        self._end += size
        return start

    def _forget_older(self) -> None:
        """Keep only a quarter of a buffer's worth of the recent bytes."""
        self._flush()
        held, kept = self._end - self._recent_start, _RECENT_BYTES // 4
        self._buffer[:kept] = self._buffer[held - kept : held]
        self._recent_start = self._end - kept

    def _flush(self) -> None:
        if self._written < self._end:
            self._write(
                self._written, self._buffer[self._written - self._recent_start : self._end - self._recent_start]
            )
            self._written = self._end

    def _write(self, position: int, data: bytes | memoryview) -> None:
        while data:
            if hasattr(os, "pwrite"):
                count = os.pwrite(self._file.fileno(), data, position)
            else:
                self._file.seek(position)
                count = self._file.write(data)
            position, data = position + count, data[count:]
