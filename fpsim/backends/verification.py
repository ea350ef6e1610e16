"""Run the battery on the backends that are present, or replay a recording of one that was."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fpsim import files
from fpsim.backends.battery import BATTERY, Entry
from fpsim.backends.checks import CHECKS
from fpsim.backends.libraries import BACKENDS, NumPyBackend, Unavailable, import_library
from fpsim.backends.recording import (
    KIND,
    RECORDING_BYTES,
    VERSION,
    Record,
    Recorder,
    Remark,
    decode,
    failure,
    recording_to,
    whole_message,
    write,
)
from fpsim.backends.reference import REFERENCE_CHECKS
from fpsim.errors import InputError
from fpsim.strict_json import SCHEMA

PASS = "pass"
FAIL = "fail"
NOT_RUN = "not run"
_UNFINISHED = "the recording stopped before this was done"


@dataclass(frozen=True)
class CheckResult:
    backend: str
    check: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Verification:
    """Every check's outcome. `recording` holds the real outputs, with a section for each backend that ran."""

    outcomes: list[CheckResult]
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
        write(path, self.recording)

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


def _observe(backend: NumPyBackend, entry: Entry, observation: Record, recorder: Recorder) -> None:
    """Fill in an entry's real outputs, or why there are none, and save after each case."""
    for case in entry.cases:
        try:
            recorder.add(observation, case, CHECKS[entry.check].observe(backend, case))
        except Unavailable as reason:
            observation.setdefault("skipped", whole_message(reason))
        except Exception as error:  # One kernel that fails to compile must not cost the rest of a borrowed GPU's time.
            observation.setdefault("error", whole_message(error))
            observation.setdefault("failures", []).append({"case": case, **failure(error)})
        recorder.save()
    del observation["unfinished"]


def _measure(recorder: Recorder, advance: Callable[[], None]) -> None:
    """Run the battery and judge none of it, since a GPU may be ours for only minutes."""
    for name, entries in BATTERY.items():
        try:
            backend = BACKENDS[name]()
        except Exception as error:  # A broken installation can raise anything.
            recorder.recording["unavailable"].append({"name": name, **failure(error)})
            recorder.save()
            continue
        observations = [{"title": e.title, "check": e.check, "cases": [], "unfinished": True} for e in entries]
        recorder.recording["backends"].append({"setup": backend.describe(), "observations": observations})
        recorder.save()
        for entry, observation in zip(entries, observations, strict=True):
            _observe(backend, entry, observation, recorder)
            recorder.save()
            advance()


def _judge(setup: Record, observed: Record, live: bool) -> CheckResult:
    """An entry passes only if all of its cases ran and passed. One that differs fails it, whatever the rest did."""
    name = str(setup["name"])
    title = str(observed["title"])
    reason = _UNFINISHED if observed.get("unfinished") else observed.get("skipped")
    remarks = []
    for recorded in observed.get("cases", []):
        try:
            with np.errstate(invalid="ignore"):
                difference = CHECKS[observed["check"]].judge(recorded["case"], decode(recorded), setup)
        except Unavailable as unjudged:
            reason = reason or unjudged
            continue
        if isinstance(difference, Remark):
            remarks.append(difference)
        elif difference is not None:
            case = ", ".join(f"{key}={value}" for key, value in recorded["case"].items())
            return CheckResult(name, title, FAIL, f"{difference} ({case})")
    if "error" in observed:
        return CheckResult(name, title, FAIL if live else NOT_RUN, f"the backend raised: {observed['error']}")
    if reason is not None:
        return CheckResult(name, title, NOT_RUN, str(reason))
    if not observed["cases"]:
        raise InputError(f"its entry {title!r} has no cases, and no reason for that")
    return CheckResult(name, title, PASS, "; ".join(remarks))


def _judge_live(setup: Record, observed: Record) -> CheckResult:
    try:
        return _judge(setup, observed, live=True)
    except Exception as error:  # The other verdicts still stand.
        return CheckResult(setup["name"], observed["title"], FAIL, f"the simulator raised: {whole_message(error)}")


def _reference_outcome(title: str) -> CheckResult:
    try:
        import_library("mpmath", "mpmath")
        difference = REFERENCE_CHECKS[title]()
    except Unavailable as reason:
        return CheckResult("mpmath", title, NOT_RUN, whole_message(reason))
    except Exception as error:
        difference = f"the check raised: {whole_message(error)}"
    return CheckResult("mpmath", title, FAIL if difference else PASS, difference or "")


def verify(progress: Callable[[float], None] | None = None, record: files.StrPath | None = None) -> Verification:
    """Check the simulator against mpmath and every backend here, saving to `record` as the outputs arrive."""
    steps = 2 * sum(map(len, BATTERY.values()))
    done = itertools.count(1)

    def advance() -> None:
        if progress is not None:
            progress(next(done) / steps)

    with recording_to(record) as recorder:
        _measure(recorder, advance)
    recording = recorder.recording
    sections = {section["setup"]["name"]: section for section in recording["backends"]}
    reasons = {absent["name"]: absent["message"] for absent in recording["unavailable"]}
    outcomes = [_reference_outcome(title) for title in REFERENCE_CHECKS]
    for name, entries in BATTERY.items():
        if name in reasons:
            outcomes += [CheckResult(name, entry.title, NOT_RUN, reasons[name]) for entry in entries]
            continue
        for observed in sections[name]["observations"]:
            outcomes.append(_judge_live(sections[name]["setup"], observed))
            advance()
    return Verification(outcomes, recording)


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
        for absent in recording.get("unavailable", []):
            outcomes.append(CheckResult(str(absent["name"]), "every check", NOT_RUN, str(absent["message"])))
        if not recording.get("finished", True):
            outcomes.append(
                CheckResult("the rest", "whatever was still to come", NOT_RUN, "the recording was cut short")
            )
    except InputError as error:
        raise InputError(f"{path} is not a valid recording: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, StopIteration):
        raise InputError(f"{path} is not a valid recording: a field is missing or malformed") from None
    return Verification(outcomes, recording, str(path))
