"""Run the battery on the backends that are present, or replay a recording of one that was."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fpsim import files
from fpsim.array.containers import Array
from fpsim.backends.battery import BATTERY, Entry
from fpsim.backends.checks import CHECKS
from fpsim.backends.libraries import BACKENDS, NumPyBackend, Unavailable
from fpsim.backends.reference import REFERENCE_CHECKS
from fpsim.errors import InputError, first_line
from fpsim.ieee.decimals import SCHEMA

KIND = "fpsim-recording"
VERSION = 1
RECORDING_BYTES = 2**24
PASS, FAIL, NOT_RUN = "pass", "fail", "not run"


@dataclass(frozen=True)
class Outcome:
    backend: str
    check: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Verification:
    """Every check's outcome. `recording` holds the real outputs, with a section for each backend that ran."""

    outcomes: list[Outcome]
    recording: dict[str, Any]
    replayed: str | None = None

    def count(self, status: str) -> int:
        return sum(outcome.status == status for outcome in self.outcomes)

    @property
    def passed(self) -> bool:
        """Whether something ran and nothing failed."""
        return self.count(PASS) > 0 and not self.count(FAIL)

    @property
    def setups(self) -> list[dict[str, Any]]:
        """Each backend's library and device."""
        return [section["setup"] for section in self.recording["backends"]]

    def save(self, path: files.StrPath) -> None:
        files.write_text(path, json.dumps(self.recording, separators=(",", ":")) + "\n")

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "value": None,
            "bits": None,
            "settings": {"replay": self.replayed},
            "passed": self.passed,
            "counts": {status: self.count(status) for status in (PASS, FAIL, NOT_RUN)},
            "backends": self.setups,
            "checks": [asdict(outcome) for outcome in self.outcomes],
        }


def _encode(values: Array) -> dict[str, str]:
    dtype = f"<f{values.dtype.itemsize}"
    return {"dtype": dtype, "base64": base64.b64encode(values.astype(dtype).tobytes()).decode()}


def _decode(outputs: dict[str, str]) -> Array:
    if outputs["dtype"] not in ("<f2", "<f4", "<f8"):
        raise ValueError
    return np.frombuffer(base64.b64decode(outputs["base64"], validate=True), dtype=outputs["dtype"])


def _observe(backend: NumPyBackend, entry: Entry) -> dict[str, Any]:
    """An entry's real outputs, or why there are none."""
    try:
        cases = [{"case": case, **_encode(CHECKS[entry.check].observe(backend, case))} for case in entry.cases]
    except Unavailable as reason:
        return {"title": entry.title, "skipped": str(reason)}
    except Exception as error:  # One kernel that fails to compile must not cost the rest of a borrowed GPU's time.
        return {"title": entry.title, "error": first_line(error)}
    return {"title": entry.title, "check": entry.check, "cases": cases}


def _judge(setup: dict[str, Any], observed: dict[str, Any], live: bool) -> Outcome:
    name, title = str(setup["name"]), str(observed["title"])
    if "error" in observed:
        return Outcome(name, title, FAIL if live else NOT_RUN, f"the backend raised: {observed['error']}")
    if "skipped" in observed or not observed["cases"]:
        return Outcome(name, title, NOT_RUN, str(observed["skipped"]))
    try:
        for recorded in observed["cases"]:
            with np.errstate(invalid="ignore"):
                difference = CHECKS[observed["check"]].judge(recorded["case"], _decode(recorded), setup)
            if difference is not None:
                case = ", ".join(f"{key}={value}" for key, value in recorded["case"].items())
                return Outcome(name, title, FAIL, f"{difference} ({case})")
    except Unavailable as reason:
        return Outcome(name, title, NOT_RUN, str(reason))
    return Outcome(name, title, PASS)


def verify(progress: Callable[[float], None] | None = None) -> Verification:
    """Check the simulator against mpmath and every backend here."""
    differences = {title: check() for title, check in REFERENCE_CHECKS.items()}
    outcomes = [Outcome("mpmath", title, FAIL if found else PASS, found or "") for title, found in differences.items()]
    total, sections = len(outcomes) + sum(map(len, BATTERY.values())), []
    for name, entries in BATTERY.items():
        try:
            backend = BACKENDS[name]()
        except Unavailable as reason:
            outcomes += [Outcome(name, entry.title, NOT_RUN, str(reason)) for entry in entries]
            continue
        setup, observations = backend.describe(), []
        for entry in entries:
            observations.append(_observe(backend, entry))
            outcomes.append(_judge(setup, observations[-1], live=True))
            if progress is not None:
                progress(len(outcomes) / total)
        sections.append({"setup": setup, "observations": observations})
    return Verification(outcomes, {"kind": KIND, "version": VERSION, "backends": sections})


def replay(path: files.StrPath) -> Verification:
    """Check the simulator against the real outputs in a recording."""
    recording: dict[str, Any] = files.read_versioned(path, KIND, VERSION, RECORDING_BYTES)
    try:
        outcomes = []
        for section in recording["backends"]:
            setup = section["setup"]
            json.dumps(setup, allow_nan=False)
            if not all(
                isinstance(text, str) for text in (setup["name"], setup["version"], (setup["gpu"] or setup)["name"])
            ):
                raise TypeError
            outcomes += [_judge(setup, observed, live=False) for observed in section["observations"]]
    except InputError as error:
        raise InputError(f"{path} is not a valid recording: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, StopIteration):
        raise InputError(f"{path} is not a valid recording: a field is missing or malformed") from None
    return Verification(outcomes, recording, str(path))
