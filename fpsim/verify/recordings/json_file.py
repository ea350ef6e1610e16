"""The file that `fpsim verify --record` writes: what is in it, and how to read it.

A recording is JSON: a section for each backend, an observation for each entry of the suite, and the outputs of
each case. A case may also name its evidence, and say what was `left_out` for want of room.

Version 1 has no evidence, and an entry has either all of its cases or none. In version 2, a case's evidence is a
plain .npz in the folder FILE.evidence. In version 3 it is packed, in the archives that evidence.py describes.
"""

from __future__ import annotations

import base64
import json
import re
import traceback
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpsim import files
from fpsim.array.containers import Array
from fpsim.errors import InputError, first_line
from fpsim.verify.recordings.evidence_files import unpack

KIND = "fpsim-recording"
VERSION = 3
RECORDING_FILE = files.json_kind(KIND)
RECORDING_BYTES = 2**26
_DTYPES = ("<f2", "<f4", "<f8", "<u1", "<u2", "<u4", "<i4", "<i8")
# In a traceback, all of a file's path but its last folder and its name.
_FOLDERS = re.compile(r'(File ")[^"\n]*[/\\](?=[^"/\\]+[/\\][^"/\\]+")')

Record = dict[str, Any]


class Remark(str):
    """What a check found out about a case that passed. Any other text that it returns is a difference."""


class Measured(NamedTuple):
    """A case's outputs, with its evidence: arrays of integers, by name."""

    outputs: Array
    evidence: dict[str, Array]


class Evidence(NamedTuple):
    """The evidence of a recorded case. Its arrays hold one in `every` of the rows that were measured."""

    title: str
    case: Record
    arrays: dict[str, Array]
    every: int


def encode(values: Array) -> dict[str, str]:
    dtype = f"<{values.dtype.kind}{values.dtype.itemsize}"
    return {"dtype": dtype, "base64": base64.b64encode(values.astype(dtype).tobytes()).decode()}


def decode(outputs: dict[str, str]) -> Array:
    if outputs["dtype"] not in _DTYPES:
        raise ValueError
    return np.frombuffer(base64.b64decode(outputs["base64"], validate=True), dtype=outputs["dtype"])


def whole_message(error: BaseException) -> str:
    """Everything that an error and its causes say."""
    text = str(error).strip() or type(error).__name__
    return text if error.__cause__ is None else f"{text}: {whole_message(error.__cause__)}"


def failure(error: BaseException) -> dict[str, str]:
    """An error as a recording keeps it. Recordings are passed on, so its traceback names no one's home folder."""
    whole = "".join(traceback.format_exception(error))
    return {"message": whole_message(error), "traceback": _FOLDERS.sub(r"\1", whole)}


def write(path: files.StrPath, recording: Record) -> None:
    files.write_text(path, json.dumps(recording, separators=(",", ":")) + "\n", RECORDING_FILE)


def read(path: files.StrPath) -> Record:
    return files.read_versioned(path, KIND, VERSION, RECORDING_BYTES)


def recorded_cases(recording: Record) -> Iterator[tuple[str, Record]]:
    """Every case that was measured, with the title of its entry."""
    for section in recording["backends"]:
        for observation in section["observations"]:
            for recorded in observation.get("cases", []):
                yield observation["title"], recorded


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
    except (
        OSError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise InputError(f"cannot read the evidence of {path}: {first_line(error)}") from None
