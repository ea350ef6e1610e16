"""Open a capture, check all of it, and stream its records."""

from __future__ import annotations

import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from fpsim.errors import InputError
from fpsim.files import StrPath
from fpsim.torch.captures import decoding, layout
from fpsim.torch.captures.decoding import MalformedError
from fpsim.torch.captures.records import Record

_DIED = "the process was killed, or is still running"


class Capture:
    """A capture file. Opening checks every checksum and record, and iterating gives the records in order.

    `finished` is false if the run crashed or was killed, and `stopped` then says how. `skipped` counts the operations
    that were left out, by reason, and `notes` has anything else that a report should repeat. `flags` are the first
    operation's, `version` is the format's, and `length` is in bytes. No file stays open, and memory does not depend on
    the number of records.
    """

    versions: Mapping[str, str]
    devices: Mapping[str, str]
    skipped: Mapping[str, int]
    notes: tuple[str, ...]
    stopped: str
    # So many records came before training began. They belong to step 0, whatever step they were written with.
    _warm_up: int

    def __init__(self, path: StrPath) -> None:
        self.path = os.fspath(path)
        self.flags: Mapping[str, Any] = {}
        self._absolute_path = os.path.abspath(path)
        self._identity: tuple[int, ...] | None = None
        self._count = 0
        with self._opened() as stream:
            self.version, self.length, self.finished = self._read_preamble(stream)
            self._check_frames(stream)
            status = os.fstat(stream.fileno())
        # A run that is still going only appends, so its file may change.
        self._identity = (status.st_ino, status.st_mtime_ns) if self.finished else (status.st_ino,)
        if not self.finished:
            self.stopped = self.stopped or _DIED
        for record in self:
            self.flags = self.flags or record.flags
            self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Record]:
        flags: dict[str, Any] = {}
        index = 0
        with self._opened() as stream:
            for position, kind, length in self._frames(stream):
                if kind == layout.FLAGS:
                    flags = decoding.flags(decoding.parse(_exactly(stream, length)))
                elif kind == layout.OPERATION:
                    decoder = decoding.RecordDecoder(index, position, self._read_data, self.version)
                    record = decoder.record(decoding.parse(_exactly(stream, length)), flags)
                    yield replace(record, step=0) if index < self._warm_up else record
                    index += 1

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            status = os.stat(self._absolute_path)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"cannot read {self.path}: a capture must be an ordinary file")
            if self._identity and self._identity != (status.st_ino, status.st_mtime_ns)[: len(self._identity)]:
                raise InputError(f"{self.path} changed while it was being read")
            with open(self._absolute_path, "rb") as stream:
                yield stream
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror or error}") from None
        except MalformedError as problem:
            raise InputError(f"{self.path} is damaged: {problem}") from None

    def _read_preamble(self, stream: IO[bytes]) -> tuple[int, int, bool]:
        start = stream.read(layout.FIRST_FRAME)
        size = os.fstat(stream.fileno()).st_size
        if not start:
            raise InputError(f"{self.path} is empty")
        if not layout.MAGIC.startswith(start[: len(layout.MAGIC)]):
            raise InputError(f"{self.path} is not a capture; make one with fpsim capture or fpsim.torch.capture")
        if len(start) < layout.FIRST_FRAME:
            raise InputError(f"{self.path} is truncated: it has only {size} bytes; copy it again")
        fields = start[: layout.PREAMBLE.size]
        if layout.CHECKSUM.pack(zlib.crc32(fields)) != start[layout.PREAMBLE.size :]:
            raise MalformedError("the checksum of its first bytes is wrong")
        _, version, length, finished = layout.PREAMBLE.unpack(fields)
        if version > layout.VERSION:
            raise InputError(
                f"{self.path} has format version {version}, and this fpsim reads up to {layout.VERSION}: upgrade it"
            )
        if version < 1 or finished > 1:
            raise MalformedError("its first bytes are not valid")
        if max(size, length) > layout.FILE_BYTES:
            raise InputError(f"{self.path} is longer than the limit of {layout.FILE_BYTES:,} bytes for a capture")
        if size < length:
            raise InputError(f"{self.path} is truncated: it has {size:,} of its {length:,} bytes; copy it again")
        if finished and size > length:
            raise MalformedError(f"it goes on past its end at byte {length:,}")
        return version, length, bool(finished)

    def _frames(self, stream: IO[bytes]) -> Iterator[tuple[int, bytes, int]]:
        """Each frame's position, kind and length, with the stream at its contents."""
        position = layout.FIRST_FRAME
        while position < self.length:
            stream.seek(position)
            kind, length = layout.FRAME.unpack(_exactly(stream, layout.FRAME.size))
            end = position + layout.FRAME_OVERHEAD + length
            if kind not in (layout.DATA, layout.OPERATION, layout.FLAGS, layout.SUMMARY) or end > self.length:
                raise MalformedError(f"there is no valid frame at byte {position:,}")
            limit = layout.TENSOR_BYTES if kind == layout.DATA else layout.JSON_BYTES
            if length > limit:
                raise MalformedError(f"the frame at byte {position:,} is over the limit of {limit:,} bytes")
            yield position, kind, length
            position = end

    def _check_frames(self, stream: IO[bytes]) -> None:
        summary = None
        for position, kind, length in self._frames(stream):
            checksum = layout.start_checksum(position, layout.FRAME.pack(kind, length))
            for done in range(0, length, layout.CHUNK_BYTES):
                checksum = zlib.crc32(_exactly(stream, min(layout.CHUNK_BYTES, length - done)), checksum)
            if layout.CHECKSUM.pack(checksum) != _exactly(stream, layout.CHECKSUM.size):
                raise MalformedError(f"the checksum of the frame at byte {position:,} is wrong")
            if kind == layout.SUMMARY:
                stream.seek(position + layout.FRAME.size)
                summary = decoding.summary(decoding.parse(_exactly(stream, length)))
        if summary is None:
            raise MalformedError("it has no summary")
        vars(self).update(summary)

    def _read_data(self, position: int, count: int, *, mapped: bool = False) -> NDArray[np.uint8]:
        with self._opened() as stream:
            if mapped:
                return np.memmap(stream, np.uint8, "r", position, (count,))
            data = np.empty(count, np.uint8)
            stream.seek(position)
            if stream.readinto(data) != count:  # type: ignore[attr-defined]
                raise MalformedError("it ends inside a tensor")
        return data


def _exactly(stream: IO[bytes], count: int) -> bytes:
    data = stream.read(count)
    if len(data) != count:
        raise MalformedError("it ends inside a frame")
    return data
