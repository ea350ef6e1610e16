"""How a verdict sees a program, such as softmax or a user's function: it is run again for each mechanism."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fpsim.array.containers import Array, same_bits, spacing
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.program import Program
from fpsim.diagnosis.bugs.wrong_steps import likely_mistakes
from fpsim.diagnosis.findings import Match, Matches
from fpsim.diagnosis.fits import Fit, Hypothesis
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise.addition_errors import EVEN, most_slices
from fpsim.diagnosis.noise.program_estimate import Conditions, NoisyArray
from fpsim.diagnosis.subjects.base import Subject
from fpsim.errors import FpsimError, UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32
from fpsim.orders.registry import as_order

# The orders that are simulated in search of the very same bits, if the program adds up at most so many terms.
ORDERS = ("sequential", "torch")
SIMULATED_TERMS = 2**17
# A program with a matrix product is far slower to simulate, term for term.
SIMULATED_PRODUCTS = 2**10
# Up to this size, each hypothesis is kept for the next result.
REMEMBERED_OUTPUTS = 2**18
# A normal distribution is as dense at its middle as an even one that is this many deviations wide.
SCATTER_DEVIATIONS = 2.5
# A bias comes on top of the random errors, of which this many deviations are allowed for.
DEVIATIONS_WITH_BIAS = 3

# Makes input number i into an array, under some conditions.
Lift = Callable[[Conditions, int, Array], NoisyArray]


def _as_stored(conditions: Conditions, _: int, values: Array) -> NoisyArray:
    return conditions.array(values)


@dataclass(eq=False)
class ProgramSubject(Subject):
    operation: Program
    _hypotheses: dict[Mechanism, Hypothesis | None] = field(default_factory=dict, init=False)
    _simulations: dict[Arithmetic, list[tuple[Match, Array]]] = field(default_factory=dict, init=False)

    @property
    def _arithmetic(self) -> Arithmetic:
        return self.operation.settings.arithmetic

    def _run(self, conditions: Conditions, lift: Lift) -> NoisyArray:
        inputs = (None if x is None else lift(conditions, i, x) for i, x in enumerate(self.operation.inputs))
        result = self.operation.call(*inputs)
        assert isinstance(result, NoisyArray)
        return result

    def _modelled(self, mechanism: Mechanism, conditions: Conditions, lift: Lift = _as_stored) -> Hypothesis:
        """One run, and two more if it came near a tie: they show what the other choices would give."""
        result = self._run(conditions, lift)
        slack = np.zeros(())
        for lean in (1, -1) if conditions.near_ties else ():
            with suppress(FpsimError), np.errstate(invalid="ignore"):
                other = self._run(replace(conditions, lean=lean, near_ties=0), lift)
                if other.shape == result.shape:
                    apart = np.abs(other.values - result.values)
                    slack = np.fmax(slack, np.where(apart > 0, apart + np.fmax(other.reach - result.reach, 0), 0.0))
        # An error that no float64 holds says nothing, and must not excuse everything.
        deviation, bias, slack = (np.where(np.isfinite(x), x, 0.0) for x in (result.deviation, result.bias, slack))
        bias = bias + np.minimum(bias, DEVIATIONS_WITH_BIAS * deviation)
        fmt = self.operation.settings.result_format
        slack = slack + self._storage_slack
        return Hypothesis(mechanism, fmt, result.values, deviation, bias, slack, may_overflow=result.overflows)

    @cached_property
    def _storage_slack(self) -> Array | float:
        """How far storing the inputs moved the answer. The result may have come from the inputs as given."""
        if not self.stores_inexactly:
            return 0.0
        return np.asarray(np.abs(np.nan_to_num(self.operation.storage_error(), posinf=0, neginf=0)))

    @cached_property
    def _first_run(self) -> tuple[Hypothesis, Conditions]:
        """The stated mechanism's hypothesis, and what its run counted."""
        conditions = Conditions(self._arithmetic)
        return self._modelled(self.stated, conditions), conditions

    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        if math.prod(self.shape) > REMEMBERED_OUTPUTS:
            return self._hypothesis(mechanism)
        if mechanism not in self._hypotheses:
            self._hypotheses[mechanism] = self._hypothesis(mechanism)
        return self._hypotheses[mechanism]

    def _hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        stated, counted = self._first_run
        if mechanism == self.stated:
            return stated
        if mechanism.cause is Cause.FLUSHED_INPUTS:
            return None  # As noise, it would be wide enough to hide a bug.
        conditions = Conditions(self._arithmetic, on_cores=mechanism.on_cores)
        if mechanism.inputs is not None:
            return self._with_narrow_inputs(mechanism, conditions, mechanism.inputs)
        # On binary32 inputs a tensor core means tf32, which is a lower precision.
        narrow_storage = self.operation.settings.storage.precision < BINARY32.precision
        if mechanism.cause == Cause.TENSOR_CORES and counted.products and narrow_storage:
            return self._modelled(mechanism, conditions)
        if mechanism.cause == Cause.PRINTED_INPUTS and self.input_widths:
            return self._modelled(mechanism, conditions, self._as_printed)
        if mechanism.cause == Cause.POSSIBLE_SPLIT and most_slices(counted.longest_product) > 1 and narrow_storage:
            # A split product is written in that format, so the steps after it start from there.
            kept = mechanism.format
            return self._modelled(mechanism, replace(conditions, intermediates=kept, merges=kept, on_cores=True))
        declared = self.operation.rounds_intermediates
        if mechanism.cause == Cause.NARROW_INTERMEDIATES or (mechanism.cause == Cause.OWN_INTERMEDIATES and declared):
            return self._modelled(mechanism, replace(conditions, intermediates=mechanism.format, on_cores=True))
        if mechanism.cause == Cause.NARROW_ACCUMULATOR or (
            mechanism.cause == Cause.OWN_FORMAT and self.operation.accumulates_narrowly
        ):
            return self._as_loop(mechanism)
        return None

    def answers_from(self, inputs: Arithmetic, at: Array) -> Array | None:
        if self._first_run[1].products:
            return None  # Only its factors are rounded, and not a bias.
        rounded = tuple(None if x is None else operate("convert", (x,), inputs) for x in self.operation.inputs)
        with suppress(FpsimError):
            answer = replace(self.operation, inputs=rounded).approximate
            return np.asarray(answer.flat[at]) if answer.shape == self.shape else None
        return None

    def _as_printed(self, conditions: Conditions, number: int, values: Array) -> NoisyArray:
        given = sum(x is not None for x in self.operation.inputs[:number])
        complete = len(self.input_widths) == len(self.operation.inputs)
        return conditions.array(values, deviation=EVEN * self.input_widths[number if complete else given])

    def _with_narrow_inputs(self, mechanism: Mechanism, conditions: Conditions, into: Arithmetic) -> Hypothesis | None:
        """A matrix product rounds its factors, and its bias may be rounded or not. Elsewhere all inputs are."""
        multiplies = self._first_run[1].products > 0
        if not multiplies and (mechanism.is_tf32 or mechanism.cause == Cause.NARROW_INPUTS_ON_CORES):
            return None

        def lift(conditions: Conditions, _: int, values: Array) -> NoisyArray:
            rounded = operate("convert", (values,), into)
            if not multiplies:
                return conditions.array(rounded)
            with np.errstate(invalid="ignore"):
                return conditions.array(values, bias=0.0 if mechanism.is_tf32 else np.fmax(abs(rounded - values), 0))

        return self._modelled(mechanism, replace(conditions, factors=into), lift)

    def _as_loop(self, mechanism: Mechanism) -> Hypothesis | None:
        """What plain loops give in a narrow format. Its noise would hide any bug, so none is allowed."""
        simulations = self._simulated(self._arithmetic.replace(format=mechanism.format))
        if not simulations or not self._first_run[1].terms:
            return None
        answer = simulations[0][1]
        return Hypothesis(mechanism, self.operation.settings.result_format, answer, np.zeros(answer.shape))

    def _simulated(self, arithmetic: Arithmetic) -> list[tuple[Match, Array]]:
        """The results of the known orders, unless the program is too large."""
        if arithmetic not in self._simulations:
            terms = self._first_run[1].terms
            size = sum(x.size for x in self.operation.inputs if x is not None)
            most = SIMULATED_PRODUCTS if self._first_run[1].products else SIMULATED_TERMS
            orders = () if max(terms, size) > most else ORDERS if terms else ORDERS[:1]
            found = self._simulations[arithmetic] = []
            for order in orders:
                with suppress(UnsupportedError):
                    settings = replace(self.operation.settings, arithmetic=arithmetic, order=as_order(order))
                    run = replace(self.operation, settings=settings)
                    values = run.solve(0)[0].astype(np.float64)
                    found.append((Match(order, None, None, arithmetic.format.name, run.evidence), values))
        return self._simulations[arithmetic]

    def matches(self, fit: Fit) -> Matches:
        mechanism, observation = fit.hypothesis.mechanism, fit.observation
        if mechanism.inputs is not None or mechanism.cause is Cause.POSSIBLE_SPLIT:
            return Matches()
        narrow = self._arithmetic.replace(format=mechanism.format)
        simulations = self._simulated(narrow if mechanism.narrows_additions else self._arithmetic)
        models = tuple(match for match, values in simulations if observation.agrees(values).all())
        if not models:
            return Matches()
        different = sum(
            not any(same_bits(values, other).all() for _, other in simulations[:i])
            for i, (_, values) in enumerate(simulations)
        )
        step = np.maximum(spacing(np.nan_to_num(observation.values), observation.format), 2 * observation.width)
        each = step / (step + SCATTER_DEVIATIONS * self._first_run[0].deviation)
        chance = min(different * float(np.prod(each)), 1.0)
        return Matches(models, chance, observation.values.size)

    def suspects(self, fit: Fit) -> list[str]:
        return likely_mistakes(self.operation, fit.observation.values, fit.room)
