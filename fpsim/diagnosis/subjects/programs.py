"""A program as the subject of a verdict: softmax, say, or a user's function with several steps that round.

Each mechanism becomes a set of conditions, and the program is run again under them. A quick estimate of the noise comes
first. It is replaced by a measurement wherever the verdict could depend on the difference.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.operations.program import Program
from fpsim.diagnosis.bugs.wrong_steps import WrongSteps
from fpsim.diagnosis.findings import Matches
from fpsim.diagnosis.fits import Fit, Hypothesis, finite, typical_size
from fpsim.diagnosis.known_orders.programs import ProgramOrders
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise.addition_errors import EVEN, most_slices
from fpsim.diagnosis.noise.program_estimate import Conditions, Counts, NoisyArray
from fpsim.diagnosis.noise.programs import (
    Lift,
    ProgramNoise,
    as_rounded,
    as_stored,
    estimated,
    measured,
    really_narrowed,
)
from fpsim.diagnosis.subjects.base import Subject
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32

# Up to this many outputs, each hypothesis is kept for the next result.
REMEMBERED_OUTPUTS = 2**18
# The estimate can be far out once a program has more steps than this.
SHORT_PROGRAM = 40
# A shorter one is measured only if no step has more elements than this, and without need only if all together have not.
SMALL_PROGRAM = 2**20
# A measurement holds ten float64 arrays for each of the program's, so no step may have more elements than this.
LARGEST_MEASURED_STEP = 2**22
# An error is too large to leave to the estimate if it is over this many unit roundoffs, or this share, of the outputs.
NOTABLE_ROUNDOFFS = 100
NOTABLE_SHARE = 1 / 16
# An output has no right digit if it is off by this share of its answer. A result is lost if this share of them are.
LOST = 1 / 4
# With more near ties than this, turning them all shows little of what turning some would do.
FEW_TIES = 8


def _variation(values: Array) -> float:
    """How much an input's elements typically differ. For equal ones it is about their last place."""
    values = finite(values)
    return max(typical_size(values - values.flat[:1].sum()), 2.0**-BINARY32.precision * typical_size(values))


@dataclass(eq=False)
class ProgramSubject(Subject):
    """If it `has_leaves`, each is a subject of its own, which asks this one. So all its runs are remembered."""

    operation: Program
    has_leaves: bool = False
    _narrowed: dict[Mechanism, Array | None] = field(default_factory=dict, init=False)
    _hypotheses: dict[Mechanism, Hypothesis | None] = field(default_factory=dict, init=False)

    @property
    def _arithmetic(self) -> Arithmetic:
        return self.operation.settings.arithmetic

    @cached_property
    def _first_run(self) -> tuple[ProgramNoise, Counts]:
        conditions = Conditions(self._arithmetic)
        return estimated(self.operation, conditions, as_stored), conditions.counts

    @property
    def _counts(self) -> Counts:
        return self._first_run[1]

    @cached_property
    def _known_orders(self) -> ProgramOrders:
        return ProgramOrders(self.operation, self._counts)

    @cached_property
    def _wrong_steps(self) -> WrongSteps:
        return WrongSteps(self.operation, remembers=self.has_leaves)

    def _part(self, values: Array) -> Array:
        """Those of the program's outputs that are being judged."""
        return values

    # From a mechanism to the conditions of a run

    def _conditions(self, mechanism: Mechanism) -> tuple[Conditions, Lift] | None:
        """How the program runs under a mechanism, and how its inputs are read, or None if that cannot apply."""
        cause, counts = mechanism.cause, self._counts
        conditions = Conditions(self._arithmetic, on_cores=mechanism.on_cores)
        # On binary32 inputs a tensor core means tf32, which is a lower precision.
        narrow_storage = self.operation.settings.storage.precision < BINARY32.precision
        if cause is Cause.ORDER or (cause is Cause.TENSOR_CORES and counts.products and narrow_storage):
            return conditions, as_stored
        if cause is Cause.PRINTED_INPUTS:
            return conditions, self._as_printed
        if cause is Cause.POSSIBLE_SPLIT and most_slices(counts.longest_product) > 1 and narrow_storage:
            # A split product is written in that format, so the steps after it start from there.
            kept = mechanism.format
            return replace(conditions, intermediates=kept, merges=kept, on_cores=True), as_stored
        if cause is Cause.OWN_INTERMEDIATES and self._may_work_in_own_format:
            return replace(conditions, intermediates=mechanism.format, on_cores=True), as_stored
        if cause is Cause.NARROW_INTERMEDIATES:
            # Steps in 16 bits add their sums up in binary32, and on tensor cores. Steps in binary32 keep to it.
            fmt, in_half = mechanism.format, mechanism.format != BINARY32
            arithmetic = self._arithmetic if in_half else self._arithmetic.replace(format=fmt)
            return Conditions(arithmetic, intermediates=fmt, on_cores=in_half), partial(as_rounded, Arithmetic(fmt))
        # Flushed inputs, taken as noise, would be wide enough to hide a bug.
        if (into := mechanism.inputs) is None or cause is Cause.FLUSHED_INPUTS:
            return None
        if not counts.products and (
            mechanism.is_tf32 or mechanism.every_input or cause is Cause.NARROW_INPUTS_ON_CORES
        ):
            return None
        only_factors = counts.products and not mechanism.every_input
        return replace(conditions, factors=into), as_stored if only_factors else partial(as_rounded, into)

    @property
    def _may_work_in_own_format(self) -> bool:
        return self.rounds_intermediates is not False

    def _as_printed(self, conditions: Conditions, number: int, values: Array) -> NoisyArray:
        given = sum(x is not None for x in self.operation.inputs[:number])
        complete = len(self.input_widths) == len(self.operation.inputs)
        return conditions.array(values, deviation=EVEN * self.input_widths[number if complete else given])

    # The estimate

    @cached_property
    def _storage_slack(self) -> Array | float:
        """How far storing the inputs moved the answer. The result may have come from the inputs as given."""
        return np.abs(finite(self.operation.storage_error())) if self.stores_inexactly else 0.0

    def _with_noise(self, mechanism: Mechanism, noise: ProgramNoise) -> Hypothesis:
        fmt, slack = self.operation.settings.result_format, noise.ties + self._storage_slack
        return Hypothesis(mechanism, fmt, noise.answer, noise.deviation, noise.bias, slack, 0.0, noise.may_overflow)

    def _remember(self, mechanism: Mechanism, hypothesis: Hypothesis | None) -> None:
        if mechanism == self.stated or self.has_leaves or math.prod(self.shape) <= REMEMBERED_OUTPUTS:
            self._hypotheses[mechanism] = hypothesis

    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        if mechanism in self._hypotheses:
            return self._hypotheses[mechanism]
        hypothesis = None
        if mechanism == self.stated:
            hypothesis = self._with_noise(mechanism, self._first_run[0])
        elif (how := self._conditions(mechanism)) is not None:
            hypothesis = self._with_noise(mechanism, estimated(self.operation, *how))
        elif mechanism.cause is Cause.NARROW_ACCUMULATOR or (
            mechanism.cause is Cause.OWN_FORMAT and self._may_work_in_own_format
        ):
            hypothesis = self._as_loop(mechanism)
        self._remember(mechanism, hypothesis)
        return hypothesis

    def _as_loop(self, mechanism: Mechanism) -> Hypothesis | None:
        """What plain loops give in a narrow format. Its noise would hide any bug, so none is allowed."""
        results = self._known_orders.results(self._arithmetic_under(mechanism)) if self._counts.terms else []
        if not results:
            return None
        answer = results[0][1]
        return Hypothesis(mechanism, self.operation.settings.result_format, answer, np.zeros(self.shape), measured=True)

    @property
    def makes_choices(self) -> bool:
        return self._counts.choices > 0

    def answers_under(self, mechanism: Mechanism, at: Array) -> Array | None:
        if (how := self._conditions(mechanism)) is None:
            return None
        answers = self._narrowed[mechanism] if mechanism in self._narrowed else really_narrowed(self.operation, *how)
        if self.has_leaves:
            self._narrowed[mechanism] = answers
        return None if answers is None else np.asarray(answers.flat[at])

    # The measurement

    @property
    def _is_long(self) -> bool:
        return self._counts.steps > SHORT_PROGRAM

    @property
    def _measures_anyway(self) -> bool:
        return self.thorough and (self._is_long or self._counts.elements <= SMALL_PROGRAM)

    def _roundoff(self, mechanism: Mechanism) -> float:
        return Arithmetic(mechanism.format).unit_roundoff

    def _has_notable_error(self, fit: Fit, mechanism: Mechanism | None = None) -> bool:
        size = np.abs(fit.hypothesis.answer) + typical_size(finite(fit.hypothesis.answer))
        share = min(NOTABLE_ROUNDOFFS * self._roundoff(mechanism or fit.hypothesis.mechanism), NOTABLE_SHARE)
        return bool(np.any(np.abs(fit.error) > share * size + fit.slack - fit.hypothesis.slack))

    def doubts(self, fit: Fit) -> bool:
        if fit.explains:
            return self._measures_anyway or self._has_notable_error(fit)
        # The estimate can be too small where errors build on each other, or where it has turned too few sets of ties.
        return self._is_long or (self.makes_choices and bool(np.any(fit.hypothesis.slack)))

    def refined(self, hypothesis: Hypothesis, doubted: Fit | None = None) -> Hypothesis:
        mechanism = hypothesis.mechanism
        if hypothesis.measured or (doubted is None and not self._measures_anyway):
            return hypothesis
        runs_as = self.stated if mechanism.cause is Cause.NARROW_RESULT else mechanism
        how, estimate = self._conditions(runs_as), self._hypotheses.get(runs_as, hypothesis)
        most = LARGEST_MEASURED_STEP if self._is_long else SMALL_PROGRAM
        if how is None or estimate is None or self._counts.largest_step > most:
            return hypothesis
        result = replace(self._with_noise(runs_as, measured(self.operation, *how, estimate)), measured=True)
        self._remember(runs_as, result)
        return result

    def proves_nothing(self, fit: Fit) -> bool:
        if not fit.hypothesis.measured:
            return self._is_long and self._has_notable_error(fit)  # It was too large to measure.
        error = fit.distance if self._counts.near_ties <= FEW_TIES else np.abs(fit.error)
        size = np.abs(fit.hypothesis.answer)
        # An answer that cancels to almost nothing beside the inputs is expected to keep no digit.
        roundoff = self._roundoff(fit.hypothesis.mechanism if self.rounds_intermediates else self.stated)
        substantial = size > math.sqrt(roundoff) * max(_variation(x) for x in self.operation.inputs if x is not None)
        if np.mean(substantial & (error > LOST * size)) >= LOST:
            return True
        return bool(np.mean(substantial & (fit.limits[0] > size)) > 1 / 2) and self._has_notable_error(fit, self.stated)

    # What a report adds

    def _arithmetic_under(self, mechanism: Mechanism) -> Arithmetic:
        return self._arithmetic.replace(format=self.accumulator(mechanism))

    def matches(self, fit: Fit) -> Matches:
        mechanism = fit.hypothesis.mechanism
        if mechanism.inputs is not None or mechanism.cause is Cause.POSSIBLE_SPLIT:
            return Matches()
        return self._known_orders.matching(fit, self._arithmetic_under(mechanism), self._part)

    def suspects(self, fit: Fit) -> list[str]:
        return self._wrong_steps.suspects(fit, self._part)
