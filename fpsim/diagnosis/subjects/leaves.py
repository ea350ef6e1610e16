"""One leaf of a JAX function's result, as the subject of a verdict.

Each leaf is judged alone, since it has its own shape, size and format. All of them share the runs of the function.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.jax_function import FloatLeaf, JaxFunction
from fpsim.diagnosis.fits import Fit, Hypothesis
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise.program_estimate import Counts
from fpsim.diagnosis.subjects.programs import ProgramSubject
from fpsim.ieee.formats import Format

_ARRAYS = ("answer", "deviation", "bias", "slack", "may_overflow")


@dataclass(eq=False, kw_only=True)
class LeafSubject(ProgramSubject):
    """`narrower` has the narrower mechanisms that are worth trying on it, or is None if they all are."""

    operation: JaxFunction = field(kw_only=False)
    whole: ProgramSubject
    leaf: FloatLeaf
    narrower: set[Mechanism] | None = None

    def __post_init__(self) -> None:
        self._known_orders, self._wrong_steps = self.whole._known_orders, self.whole._wrong_steps

    @property
    def shape(self) -> Shape:
        return self.leaf.shape

    @property
    def formats(self) -> list[Format]:
        """Those that the function rounds in, the narrowest first."""
        narrow = self.operation.traced.formats - {self.operation.traced.wide}
        return sorted(narrow | {self.stated.format}, key=lambda fmt: (fmt.precision, fmt.name))

    @property
    def _counts(self) -> Counts:
        return self.whole._counts

    def _part(self, values: Array) -> Array:
        return self.leaf.of(values)

    def _own(self, hypothesis: Hypothesis) -> Hypothesis:
        parts = {name: self.leaf.of(getattr(hypothesis, name)) for name in _ARRAYS}
        return replace(hypothesis, result=self.leaf.format, **parts)  # type: ignore[arg-type]

    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        if mechanism.lower and self.narrower is not None and mechanism not in self.narrower:
            return None
        found = self.whole.hypothesis(mechanism)
        return None if found is None else self._own(found)

    def answers_under(self, mechanism: Mechanism, at: Array) -> Array | None:
        return self.whole.answers_under(mechanism, np.add(at, self.leaf.places.start))

    def refined(self, hypothesis: Hypothesis, doubted: Fit | None = None) -> Hypothesis:
        runs_as = self.stated if hypothesis.mechanism.cause is Cause.NARROW_RESULT else hypothesis.mechanism
        if hypothesis.measured or (whole := self.whole.hypothesis(runs_as)) is None:
            return hypothesis
        whole = self.whole.refined(whole, doubted)
        return self._own(whole) if whole.measured else hypothesis
