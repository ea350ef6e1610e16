"""The file that `fpsim verify --record` writes, kept up to date while the battery runs.

A recording is JSON: a section for each backend, an observation for each entry of the battery, and the outputs of
each case. *Evidence* is raw data that no check reads but that repairing a model needs. It is large, so each case's
goes to a NumPy archive in a folder beside the recording.

Version 2 added evidence, integer outputs, whole error messages, and entries of which only some cases ran.
"""

from __future__ import annotations

import base64
import hashlib
import io
import itertools
import json
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fpsim import __version__, files
from fpsim.array.containers import Array

KIND = "fpsim-recording"
VERSION = 2
RECORDING_BYTES = 2**26
_DTYPES = ("<f2", "<f4", "<f8", "<u1", "<u2", "<u4", "<i4", "<i8")

Record = dict[str, Any]
Evidence = Callable[[], dict[str, Array]]


class Remark(str):
    """What a check found out about a case that passed. Any other text that it returns is a difference."""


class Measured(NamedTuple):
    """A case's outputs, and a function that gives its evidence. That is called only if there is a file for it."""

    outputs: Array
    evidence: Evidence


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
    """An error as a recording keeps it."""
    return {"message": whole_message(error), "traceback": "".join(traceback.format_exception(error))}


def write(path: files.StrPath, recording: Record) -> None:
    files.write_text(path, json.dumps(recording, separators=(",", ":")) + "\n")


def evidence_folder(path: files.StrPath) -> Path:
    return Path(f"{path}.evidence")


class Recorder:
    """A recording in the making. With no `path` it stays in memory, and evidence is dropped."""

    def __init__(self, path: files.StrPath | None) -> None:
        self.path = path
        self.recording: Record = {
            "kind": KIND,
            "version": VERSION,
            "fpsim": __version__,
            "finished": False,
            "backends": [],
            "unavailable": [],
        }
        self._unsaved: list[tuple[Record, Record, Evidence]] = []

    def add(self, observation: Record, case: Record, measured: Array | Measured) -> None:
        """Keep what one case of an entry gave."""
        recorded = {"case": case, **encode(measured.outputs if isinstance(measured, Measured) else measured)}
        observation["cases"].append(recorded)
        if isinstance(measured, Measured) and self.path is not None:
            self._unsaved.append((observation, recorded, measured.evidence))

    def save(self) -> None:
        """Bring the files up to date. Evidence leaves the queue only once written, so a second call can finish."""
        if self.path is None:
            return
        write(self.path, self.recording)
        while self._unsaved:
            observation, recorded, evidence = self._unsaved[0]
            try:
                recorded["evidence"] = _save_evidence(evidence_folder(self.path), recorded["case"], evidence())
            except Exception as error:  # A full disk may still have room for the entries to come.
                observation.setdefault("error", f"its evidence was not saved: {whole_message(error)}")
            del self._unsaved[0]
            write(self.path, self.recording)


def _save_evidence(folder: Path, case: Record, arrays: dict[str, Any]) -> str:
    """Write an archive and return its name, which ends in a hash so that no later run replaces other data."""
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    label = re.sub(r"\W+", "-", " ".join(map(str, case.values())))
    name = f"{label}-{hashlib.sha256(archive.getbuffer()).hexdigest()[:12]}.npz"
    folder.mkdir(exist_ok=True)
    with files.replacing(folder / name) as stream:
        stream.write(archive.getbuffer())
    return name


def _set_aside(path: Path) -> Path | None:
    """Copy what is at `path` to the first free name of PATH.1, PATH.2 and so on."""
    if not path.is_file() or not path.stat().st_size:
        return None
    copy = next(name for number in itertools.count(1) if not (name := Path(f"{path}.{number}")).exists())
    with files.replacing(copy) as stream:
        stream.write(path.read_bytes())
    return copy


@contextmanager
def recording_to(path: files.StrPath | None) -> Iterator[Recorder]:
    """A recorder that saves however the block ends. An earlier file outlives a block that does not finish."""
    if path is not None:
        files.check_writable(path)
    # A pipe or a device takes one document, and has no folder beside it.
    stream = path is not None and Path(path).exists() and not Path(path).is_file()
    recorder = Recorder(None if stream else path)
    earlier = None if path is None else _set_aside(Path(path))
    try:
        recorder.save()
        yield recorder
        recorder.recording["finished"] = True
    finally:
        recorder.save()
        if stream and path is not None:
            write(path, recorder.recording)
    if earlier is not None:
        earlier.unlink()
