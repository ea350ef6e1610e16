"""Run the suite on the backends that are present, or replay a recording of one that was."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from fpsim import files
from fpsim.errors import InputError
from fpsim.strict_json import SCHEMA
from fpsim.verify.backends.libraries import Unavailable, import_library
from fpsim.verify.checks.against_mpmath import REFERENCE_CHECKS
from fpsim.verify.checks.registry import CHECKS
from fpsim.verify.measuring import measure
from fpsim.verify.recordings.json_file import Record, Remark, decode, read, recorded_cases, whole_message
from fpsim.verify.recordings.recorder import recording_to
from fpsim.verify.suite import SUITE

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
    """Every check's outcome. `recording` holds the real outputs, with a section for each backend that ran.

    `left_out` has a line for each case whose evidence is not whole in the recording's files.
    """

    outcomes: list[CheckResult]
    recording: dict[str, Any]
    replayed: str | None = None
    left_out: tuple[str, ...] = ()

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

    @property
    def archives(self) -> list[str]:
        """The names of the files of evidence that belong with a recording that was just made."""
        places = [recorded["evidence"] for _, recorded in recorded_cases(self.recording) if "evidence" in recorded]
        return sorted({place["archive"] for place in places})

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


def _described(case: Record) -> str:
    return ", ".join(f"{key}={value}" for key, value in case.items())


def _left_out(recording: Record) -> tuple[str, ...]:
    cases = [(title, recorded) for title, recorded in recorded_cases(recording) if "left_out" in recorded]
    return tuple(f"{title} ({_described(recorded['case'])}): {recorded['left_out']}" for title, recorded in cases)


def _difference(check: str, recorded: Record, setup: Record) -> str | None:
    """What a check says of one case. A model that needs a library which is not here cannot judge it."""
    try:
        with np.errstate(invalid="ignore"):
            return CHECKS[check].judge(recorded["case"], decode(recorded), setup)
    except ImportError as error:
        library = (error.name or "fpsim").partition(".")[0]
        if library == "fpsim":
            raise
        raise Unavailable(f"measured, but its model needs {library}: replay a recording where that loads") from None


def _judge(setup: Record, observed: Record, live: bool) -> CheckResult:
    """An entry passes only if all of its cases ran and passed. One that differs fails it, whatever the rest did."""
    name = str(setup["name"])
    title = str(observed["title"])
    reason = _UNFINISHED if observed.get("unfinished") else observed.get("skipped")
    remarks = []
    for recorded in observed.get("cases", []):
        try:
            difference = _difference(observed["check"], recorded, setup)
        except Unavailable as unjudged:
            reason = reason or unjudged
            continue
        if isinstance(difference, Remark):
            remarks.append(difference)
        elif difference is not None:
            return CheckResult(name, title, FAIL, f"{difference} ({_described(recorded['case'])})")
    if "error" in observed:
        return CheckResult(name, title, FAIL if live else NOT_RUN, f"the backend failed: {observed['error']}")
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
    steps = 2 * sum(map(len, SUITE.values()))
    done = itertools.count(1)

    def advance() -> None:
        if progress is not None:
            progress(next(done) / steps)

    with recording_to(record) as recorder:
        measure(SUITE, recorder, advance)
    recording = recorder.recording
    sections = {section["setup"]["name"]: section for section in recording["backends"]}
    reasons = {absent["name"]: absent["message"] for absent in recording["unavailable"]}
    outcomes = [_reference_outcome(title) for title in REFERENCE_CHECKS]
    for name, entries in SUITE.items():
        if name in reasons:
            outcomes += [CheckResult(name, entry.title, NOT_RUN, reasons[name]) for entry in entries]
            continue
        for observed in sections[name]["observations"]:
            outcomes.append(_judge_live(sections[name]["setup"], observed))
            advance()
    return Verification(outcomes, recording, left_out=() if record is None else _left_out(recording))


def replay(path: files.StrPath) -> Verification:
    """Check the simulator against the real outputs in a recording."""
    recording = read(path)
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
        left_out = _left_out(recording)
    except InputError as error:
        raise InputError(f"{path} is not a valid recording: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, StopIteration):
        raise InputError(f"{path} is not a valid recording: a field is missing or malformed") from None
    return Verification(outcomes, recording, str(path), left_out)
