"""Compare recorded outputs with the simulator, and mark each entry of the suite as passed, failed or not run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fpsim.errors import InputError, whole_message
from fpsim.verify.backends.libraries import Unavailable, import_library
from fpsim.verify.checks.cases import Remark
from fpsim.verify.checks.registry import CHECKS
from fpsim.verify.recordings.json_file import Record, decode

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


def described(case: Record) -> str:
    return ", ".join(f"{key}={value}" for key, value in case.items())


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


def judge_entry(setup: Record, observed: Record, live: bool) -> CheckResult:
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
            return CheckResult(name, title, FAIL, f"{difference} ({described(recorded['case'])})")
    if "error" in observed:
        return CheckResult(name, title, FAIL if live else NOT_RUN, f"the backend failed: {observed['error']}")
    if reason is not None:
        return CheckResult(name, title, NOT_RUN, str(reason))
    if not observed["cases"]:
        raise InputError(f"its entry {title!r} has no cases, and no reason for that")
    return CheckResult(name, title, PASS, "; ".join(remarks))


def judge_live(setup: Record, observed: Record) -> CheckResult:
    try:
        return judge_entry(setup, observed, live=True)
    except Exception as error:  # The other verdicts still stand.
        return CheckResult(setup["name"], observed["title"], FAIL, f"the simulator raised: {whole_message(error)}")


def judge_by_mpmath(title: str, check: Callable[[], str | None]) -> CheckResult:
    try:
        import_library("mpmath", "mpmath")
        difference = check()
    except Unavailable as reason:
        return CheckResult("mpmath", title, NOT_RUN, whole_message(reason))
    except Exception as error:
        difference = f"the check raised: {whole_message(error)}"
    return CheckResult("mpmath", title, FAIL if difference else PASS, difference or "")
