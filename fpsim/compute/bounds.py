"""`Result.bounds`: three bounds on the error, each with what it assumes. sum_bounds.py computes them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from fpsim.array.containers import Array, read_only
from fpsim.errors import InputError, quoted
from fpsim.printing import prints_as
from fpsim.strict_json import nested

CONFIDENCE = 0.99


@prints_as("results.reports.bound_text")
@dataclass(frozen=True)
class Bound:
    """A bound on |error|. `fails` is None while its assumptions hold, and otherwise says which does not.

    `confidence` is the least probability that it holds under them, which is 1 for a guarantee.
    """

    value: Any
    assumes: str
    fails: str | None = None
    confidence: float = 1.0

    def to_dict(self) -> dict[str, Any]:
        return {
            "value": nested(self.value),
            "assumes": self.assumes,
            "fails": self.fails,
            "confidence": self.confidence,
        }


def checked_confidence(confidence: object) -> float:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise InputError(f"a confidence is a probability between 0 and 1, such as 0.999, not {quoted(confidence)}")
    return float(confidence)


def unwrapped(values: Array) -> Any:
    """A Python scalar for a single result, and the array, read-only, otherwise."""
    return values.item() if values.ndim == 0 else read_only(values)


@prints_as("results.reports.bounds_text")
class Bounds:
    """The bounds on one result. They are infinite unless its operation knows better, as sums do."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    @property
    def depth(self) -> int | None:
        """The most roundings that any term goes through, or None where there is no tree."""
        return None

    @property
    def worst_case(self) -> Bound:
        """Guaranteed for any data."""
        return Bound(
            unwrapped(np.full(self._shape, np.inf)), "nothing", "fpsim bounds the errors only of sums and products"
        )

    @property
    def running(self) -> Bound:
        """Guaranteed for this run."""
        return self.worst_case

    @cached_property
    def probabilistic(self) -> Bound:
        """Holds 99% of the time, if rounding errors are independent with mean zero."""
        return self._likely(CONFIDENCE)

    def at_confidence(self, confidence: float) -> Bound:
        """The probabilistic bound that holds with this probability. Raises InputError unless it is between 0 and 1."""
        return self.probabilistic if confidence == CONFIDENCE else self._likely(checked_confidence(confidence))

    def _likely(self, confidence: float) -> Bound:
        return self.running

    def to_dict(self, confidence: float = CONFIDENCE) -> dict[str, Any]:
        """All three as strict JSON, the probabilistic one at this `confidence`."""
        named = {
            "worst_case": self.worst_case,
            "running": self.running,
            "probabilistic": self.at_confidence(confidence),
        }
        return {name: bound.to_dict() for name, bound in named.items()}
