"""What a diagnosis says."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from fpsim.array.containers import Array, to_bits
from fpsim.compute.operations.base import Operation
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_fields, nested

# From the least alarming to the most.
VERDICTS = ("rounding", "undecided", "lower-precision", "not-rounding")


@dataclass(frozen=True)
class Match:
    """A model that gives a result bit for bit. `device` is None where it makes no difference."""

    order: str
    device: str | None
    fma: bool | None
    format: str
    evidence: str

    def __str__(self) -> str:
        return self.order + (f" on {self.device}" if self.device else "") + (" unfused" if self.fma is False else "")


class Matches(NamedTuple):
    """The models that agree on the `compared` outputs, and how likely an unrelated order is to agree with one."""

    models: tuple[Match, ...] = ()
    chance: float = 0.0
    compared: int = 0


class Stall(NamedTuple):
    """A chain that absorbed terms whole: the first such term, the running sum there, and how many in all."""

    term: int
    value: float
    absorbed: int


@prints_as("diagnoses.tolerance_text")
@dataclass(frozen=True)
class Tolerance:
    """Tolerances against the exact answer. Double them to compare two results.

    `atol` and `rtol` go together, as `numpy.allclose` takes them, and pass the mechanism that was found.
    `elementwise` is that mechanism's limit for each output, and `simulated` the largest of those. `guaranteed`
    holds for every order in the stated formats, and `probabilistic` is Higham and Mary's; they are infinite for
    an operation with no such bounds.
    """

    guaranteed: float
    probabilistic: float
    simulated: float
    atol: float
    rtol: float
    elementwise: Array = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        numbers = {name: value for name, value in vars(self).items() if name != "elementwise"}
        return {**json_fields(numbers), "elementwise": nested(self.elementwise)}


@prints_as("diagnoses.finding_text")
@dataclass(frozen=True)
class Finding:
    """The verdict on one result. The numbers describe its worst output, which is `at`.

    `limit` is the error that the mechanism explains there, and `hidden_bug` the largest bug that could go
    unreported at any output. `width` is the uncertainty of a typed value. `chance` is roughly how likely an
    unrelated order is to give one of the `matches`, on the `compared` outputs. `overflowed` counts the outputs
    that are infinite or NaN although their exact value is finite.

    Where the result is a pytree, this is the finding of its worst `leaf`, and `leaves` has that of each.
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
    compared: int
    overflowed: int
    leaf: str = ""
    leaves: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        plain = json_fields(asdict(replace(self, leaves=()))) | {"leaves": [each.to_dict() for each in self.leaves]}
        lists = {key: list(plain[key]) for key in ("at", "matches", "suspects")}
        return {**plain, **lists, "stall": None if self.stall is None else self.stall._asdict()}


@prints_as("diagnoses.diagnosis_text")
@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A finding for each result that was given, and the tolerances that a test of this computation can use.

    For a pytree, `tolerance` covers every leaf, and `tolerances` has each float leaf's own.
    """

    findings: tuple[Finding, ...]
    tolerance: Tolerance
    settings: dict[str, Any]
    _problem: Operation = field(repr=False)
    tolerances: dict[str, Tolerance] = field(default_factory=dict)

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
            "tolerance": self.tolerance.to_dict(),
        }
