"""Known orders, run on a whole program to see which give the user's result bit for bit."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.operations.program import Program
from fpsim.diagnosis.findings import Match, Matches
from fpsim.diagnosis.fits import Fit, chance_of_match
from fpsim.diagnosis.known_orders.by_value import BY_VALUE
from fpsim.diagnosis.known_orders.sums import SIMPLE_ORDERS
from fpsim.diagnosis.noise.program_estimate import Counts
from fpsim.errors import FpsimError
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32
from fpsim.orders.base import Order
from fpsim.orders.registry import as_order

# Each order is tried on a program of up to so much work: the terms that it adds, and the elements of its other steps.
MOST_WORK = {"sequential": 2**24, "numpy:version=2.3": 2**22, "pairwise": 2**22, "torch": 2**19}
USUAL_WORK = 2**19
# The host has no instruction for a 16-bit step or for a fused multiply-add, so those take this many times longer.
SLOWER = 8
# A step takes as long as this many elements, however small it is.
STEP = 1000


class ProgramOrders:
    """What a program gives in each known order, as far as its size allows. Every run is remembered."""

    def __init__(self, program: Program, counts: Counts) -> None:
        self.program = program
        self.counts = counts
        self._results: dict[tuple[str, Arithmetic], tuple[Match, Array] | None] = {}

    def _result(self, order: Order, arithmetic: Arithmetic) -> tuple[Match, Array] | None:
        key = str(order), arithmetic
        if key not in self._results:
            self._results[key] = None
            with suppress(FpsimError):  # The order has no model of some step, or rounding changes the result's shape.
                run = replace(self.program, settings=replace(self.program.settings, arithmetic=arithmetic, order=order))
                values = run.solve(0)[0].astype(np.float64)
                self._results[key] = Match(str(order), None, None, arithmetic.format.name, run.evidence), values
        return self._results[key]

    def results(self, arithmetic: Arithmetic, unusual: bool = False) -> list[tuple[Match, Array]]:
        """The result of each order. A narrow format has so few values that more orders would only match by chance."""
        counts, wide = self.counts, arithmetic.format.holds(BINARY32)
        orders = [as_order(name) for name in MOST_WORK][: None if counts.terms else 1]
        # An order with no scan of its own takes quadratic time for one.
        if wide and counts.terms and not counts.scans:
            orders += [as_order(name) for name in SIMPLE_ORDERS if name not in MOST_WORK]
            orders += BY_VALUE * unusual
        work = (counts.terms + counts.elements) * (1 if wide and not counts.products else SLOWER) + STEP * counts.steps
        chosen = (order for order in orders if work <= MOST_WORK.get(str(order), USUAL_WORK))
        return [result for order in chosen if (result := self._result(order, arithmetic))]

    def matching(self, fit: Fit, arithmetic: Arithmetic, part: Callable[[Array], Array]) -> Matches:
        """The orders that give a fit's bits, which are that `part` of the program's result."""
        results = [(match, part(values)) for match, values in self.results(arithmetic, unusual=not fit.explains)]
        models = tuple(match for match, values in results if fit.observation.agrees(values).all())
        if not models:
            return Matches()
        different = len({values.tobytes() for _, values in results})
        return Matches(models, chance_of_match(fit, np.arange(fit.outputs), different), fit.outputs)
