"""`Result.bounds`: three bounds on the error, each with what it assumes. sum_bounds.py computes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from fpsim.array.containers import Array, read_only
from fpsim.printing import prints_as
from fpsim.strict_json import nested


@prints_as("results.reports.bound_text")
@dataclass(frozen=True)
class Bound:
    """A bound on |error|. `fails` is None while its assumptions hold, and otherwise says which does not."""

    value: Any
    assumes: str
    fails: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"value": nested(self.value), "assumes": self.assumes, "fails": self.fails}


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
        return Bound(unwrapped(np.full(self._shape, np.inf)), "nothing", "this operation has no a priori bound")

    @property
    def running(self) -> Bound:
        """Guaranteed for this run."""
        return self.worst_case

    @property
    def probabilistic(self) -> Bound:
        """Likely, if rounding errors are independent."""
        return self.running

    def to_dict(self) -> dict[str, Any]:
        """All three, as strict JSON."""
        return {name: getattr(self, name).to_dict() for name in ("worst_case", "running", "probabilistic")}
