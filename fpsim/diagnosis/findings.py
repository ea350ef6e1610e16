"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from fpsim.array.containers import to_bits
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.candidates import Match
from fpsim.diagnosis.noise import Stall
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_fields, nested

# From the least alarming to the most.
VERDICTS = ("rounding", "undecided", "lower-precision", "not-rounding")


@prints_as("diagnoses.tolerance_text")
@dataclass(frozen=True)
class Tolerance:
    """Absolute tolerances against the exact answer, for the worst output. Double them to compare two results.

    `guaranteed` holds for every order, `probabilistic` is Higham and Mary's, and `simulated` is the limit that
    the verdict uses, from running real orders on these inputs.
    """

    guaranteed: float
    probabilistic: float
    simulated: float


@prints_as("diagnoses.finding_text")
@dataclass(frozen=True)
class Finding:
    """The verdict on one result. The numbers describe its worst output, which is `at`.

    `limit` is the error that the mechanism explains there, and `hidden_bug` the largest bug that could go
    unreported at any output. `width` is the uncertainty of a typed value. `chance` is roughly how likely an
    unrelated order is to give one of the `matches`.
    """

    verdict: str
    mechanism: str
    fix: str
    at: tuple[int, ...]
    value: float
    width: float
    exact: float
    error: float
    ulps: float
    limit: float
    hidden_bug: float
    outliers: int
    matches: tuple[Match, ...]
    chance: float
    stall: Stall | None
    suspects: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        plain = json_fields(asdict(self))
        lists = {key: list(plain[key]) for key in ("at", "matches", "suspects")}
        return {**plain, **lists, "stall": None if self.stall is None else self.stall._asdict()}


@prints_as("diagnoses.diagnosis_text")
@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A finding for each result that was given, and the tolerances that a test of this computation can use."""

    findings: tuple[Finding, ...]
    tolerance: Tolerance
    settings: dict[str, Any]
    _problem: Summation = field(repr=False)

    @property
    def verdict(self) -> str:
        """The most alarming of the findings: rounding, undecided, lower-precision or not-rounding."""
        return max((finding.verdict for finding in self.findings), key=VERDICTS.index)

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as strict JSON. `value` and `bits` are the correctly rounded answer."""
        problem = self._problem
        fmt = problem.settings.result_format
        right = problem.exact.rounded(Arithmetic(fmt)).reshape(problem.shape)
        return {
            "schema": SCHEMA,
            "value": nested(right),
            "bits": nested(to_bits(right, fmt), fmt.hex),
            "settings": self.settings,
            "verdict": self.verdict,
            "findings": [finding.to_dict() for finding in self.findings],
            "tolerance": json_fields(asdict(self.tolerance)),
        }
