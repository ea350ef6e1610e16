"""A recording's evidence: raw data that no check reads, kept for repairing or fitting a model.

A case's evidence is some named arrays of integers, such as the order in which a kernel's blocks finished. Each is
stored as the differences between its neighbours along the last axis, which compress well for a smooth table or a list
of rising times. The arrays make one .npz, inside one of the zip archives beside the recording.

That is format version 3. Version 2 has a plain .npz for each case in the folder FILE.evidence, and version 1 has none.

`read_evidence("my-gpu.json")` gives each case's arrays, which may be thinned to one in `every` inputs or runs:

- The blocks' completion order has `order`: each run's block ids as they finished.
- Their SMs and clocks have `timed_order`, and by block id `sm`, `start_cycle`, `end_cycle`, `start_ns` and `end_ns`.
- An approximate instruction has `results`, which `restored` in checks/approximations.py turns into floats. That module
  lists the inputs.
"""

from __future__ import annotations

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpsim import files
from fpsim.array.containers import Array
from fpsim.errors import InputError, first_line
from fpsim.verify.recordings.json_file import Record, read, recorded_cases

# A borrowed machine, a mail or a bug report takes only so much. With its JSON, a recording is at most four such files.
FILE_BYTES = 15_000_000
ARCHIVES = 3
# Evidence that does not fit is thinned by the first of these that is enough. They are odd, so the low bits of a
# table's inputs still take every value.
_THINNINGS = (1, 3, 9, 27, 81, 243)
# More than a zip spends on a member's two headers and on its own ending, with names of at most `_LONGEST_NAME`.
_ZIP_OVERHEAD = 500
_LONGEST_NAME = 80
_DAMAGE = (OSError, EOFError, zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError, AttributeError)


class Evidence(NamedTuple):
    """The evidence of a recorded case. Its arrays hold one in `every` of the rows that were measured."""

    title: str
    case: Record
    arrays: dict[str, Array]
    every: int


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


def _inside(folder: Path, name: str) -> Path:
    if Path(name).name != name:
        raise ValueError(f"{name} is not the name of a file beside it")
    return folder / name


def _from_folder(path: Path, name: str) -> dict[str, Array]:
    """Version 2's evidence. A recording that was set aside as FILE.1 left its own in FILE.evidence."""
    folder = Path(f"{path}.evidence")
    if not folder.is_dir():
        folder = Path(re.sub(r"(\.\d+)?$", "", str(path)) + ".evidence")
    with np.load(_inside(folder, name)) as stored:
        return dict(stored)


def _from_archive(path: Path, place: Record) -> dict[str, Array]:
    with zipfile.ZipFile(_inside(path.resolve().parent, place["archive"])) as archive:
        return unpack(archive.read(place["member"]))


def read_evidence(path: files.StrPath) -> Iterator[Evidence]:
    """The evidence of each case that has any, from a recording of any version."""
    recording = read(path)
    try:
        for title, recorded in recorded_cases(recording):
            if (place := recorded.get("evidence")) is None:
                continue
            if recording["version"] == 2:
                yield Evidence(title, recorded["case"], _from_folder(Path(path), place), 1)
            else:
                yield Evidence(title, recorded["case"], _from_archive(Path(path), place), place["every"])
    except _DAMAGE as error:
        raise InputError(f"cannot read the evidence of {path}: {first_line(error)}") from None
