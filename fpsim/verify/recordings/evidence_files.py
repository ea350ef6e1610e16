"""Evidence: the raw data of a case, which no check reads but which repairing or fitting a model needs.

A case's evidence is some named arrays of integers. Each is stored as the differences between its neighbours along the
last axis, which compress well for a smooth table or a list of rising times. The arrays make one .npz, and that is a
member of one of the zip archives beside the recording.
"""

from __future__ import annotations

import io
import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpsim import files
from fpsim.array.containers import Array

# A borrowed machine, a mail or a bug report takes only so much. With its JSON, a recording is at most four such files.
FILE_BYTES = 15_000_000
ARCHIVES = 3
# Evidence that does not fit is thinned by the first of these that is enough. They are odd, so the low bits of a
# table's inputs still take every value.
_THINNINGS = (1, 3, 9, 27, 81, 243)
# More than a zip spends on a member's two headers and on its own ending, with names of at most `_LONGEST_NAME`.
_ZIP_OVERHEAD = 500
_LONGEST_NAME = 80


class Packed(NamedTuple):
    """A case's .npz, with one in `every` of the rows of each array. `data` is empty if nothing would fit."""

    data: bytes
    every: int = 1


def pack(arrays: Mapping[str, Array], room: int) -> Packed:
    """As much of the arrays as fits in `room` bytes."""
    for every in _THINNINGS if room > 0 else ():
        # Differences wrap around, and so do the sums that undo them.
        differences: dict[str, Any] = {
            name: np.diff(values[::every], prepend=values.dtype.type(0)) for name, values in arrays.items()
        }
        stream = io.BytesIO()
        np.savez_compressed(stream, **differences)
        if len(data := stream.getvalue()) <= room:
            return Packed(data, every)
    return Packed(b"")


def unpack(data: bytes) -> dict[str, Array]:
    """The arrays that were packed."""
    with np.load(io.BytesIO(data)) as stored:
        return {name: np.cumsum(steps, axis=-1, dtype=steps.dtype) for name, steps in stored.items()}


def plain_name(text: str) -> str:
    """Only letters, digits and hyphens, which every file system and tool accepts."""
    return "-".join(re.findall(r"[A-Za-z0-9]+", text))[:_LONGEST_NAME] or "recording"


class Archives:
    """The zip archives of a recording in the making."""

    def __init__(self, recording: Path) -> None:
        self._folder = recording.resolve().parent
        # Each run has names of its own, so it replaces no evidence that an earlier recording refers to.
        prefix = f"{plain_name(recording.stem)}-{os.urandom(4).hex()}"
        self._members: dict[str, dict[str, bytes]] = {f"{prefix}-{n + 1}.zip": {} for n in range(ARCHIVES)}

    def _room_in(self, archive: str) -> int:
        return FILE_BYTES - _ZIP_OVERHEAD - sum(len(data) + _ZIP_OVERHEAD for data in self._members[archive].values())

    @property
    def room(self) -> int:
        """The size of the largest member that can still be added."""
        return max(map(self._room_in, self._members))

    def add(self, label: str, data: bytes) -> tuple[str, str]:
        """Write `data` into the first archive that has room, and return the names of the archive and the member."""
        archive = next(name for name in self._members if len(data) <= self._room_in(name))
        member = f"{sum(map(len, self._members.values())) + 1:02}-{plain_name(label)}.npz"
        members = self._members[archive] | {member: data}
        with (
            files.replacing(self._folder / archive, files.Kind("a zip file", b"PK")) as stream,
            zipfile.ZipFile(stream, "w") as written,
        ):
            for name, contents in members.items():
                written.writestr(name, contents)
        self._members[archive] = members
        return archive, member
