"""Was a product split as cuBLAS splits it? Only its very bits can say so.

Partial sums that are rounded to 16 bits make noise enough to hide a bug. So that noise is allowed only once one split
has reproduced the result, on outputs too many for chance.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fpsim.array.adders.base import factors_of
from fpsim.array.containers import Array, spacing
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.findings import Match, Matches
from fpsim.diagnosis.fits import MANY_OUTPUTS, Fit, Hypothesis, chance_of_match, finite
from fpsim.diagnosis.noise import sum_estimate
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.samples import selected
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format
from fpsim.orders.products.split_search import Kernel, kernels, reproducing
from fpsim.orders.registry import as_order

LONGEST_SEARCHED = 100_000
# A match that is less likely than this to be chance can clear a result by itself.
CONVINCING = 1e-4
# Whether a search is worth making is judged on this many of the most telling outputs.
TELLING_OUTPUTS = 256
MOST_COMPARED = 2**18


def most_telling(fit: Fit, count: int) -> Array:
    """The outputs that best tell orders apart: those rounded the wrong way, and then those that nearly were."""
    excess = np.nan_to_num((np.abs(fit.error) - fit.slack) / fit.hypothesis.deviation, nan=-np.inf).ravel()
    best = np.argpartition(-excess, count)[:count] if count < excess.size else np.arange(excess.size)
    return np.asarray(best[np.argsort(-excess[best], kind="stable")])


class Found(NamedTuple):
    """The kernels that agree on the outputs `at`, and how likely an unrelated result is to agree with one."""

    kernels: list[Kernel]
    at: Array
    chance: float


NOTHING = Found([], np.zeros(0, np.intp), 1.0)


class SplitSearch:
    """The splits that give a result of one problem. The last search is remembered."""

    def __init__(self, problem: Summation) -> None:
        self.problem = problem
        self._last: tuple[Observation, Format, Found] | None = None

    def _kernels(self, output: Format) -> list[Kernel]:
        problem = self.problem
        plain = problem.working == Arithmetic(BINARY32)
        if not (plain and problem.task.multiplies and 0 < problem.n <= LONGEST_SEARCHED):
            return []
        every = kernels(DEVICES.values(), problem.settings.storage, output, problem.n)
        # One plain chain is among the usual models, unless c is added after it.
        return [kernel for kernel in every if problem.start is not None or not kernel.is_one_chain]

    def _inputs(self, at: Array) -> tuple[Array, Array, Array | None]:
        some = selected(self.problem, at)
        a, b = factors_of(some.terms)
        return a, b, some.start

    def _search(self, fit: Fit) -> Found:
        observation, output = fit.observation, fit.hypothesis.result
        tried = self._kernels(output)
        if not tried:
            return NOTHING
        ranked = most_telling(fit, MOST_COMPARED)
        convincing = chance_of_match(fit, ranked[:TELLING_OUTPUTS], len(tried)) < CONVINCING
        # A split that reproduces a result has also left alone the outputs that are as usual, which few would.
        plausible = fit.explains or fit.explains_most
        suggestive = plausible and fit.outputs >= MANY_OUTPUTS and bool(np.any(fit.distance > 0))
        if not (convincing or suggestive):
            return NOTHING

        def agrees(at: Array, values: Array) -> Array:
            return observation.at(at).agrees(values)

        found, at = reproducing(tried, output, ranked, self._inputs, agrees)
        chance = chance_of_match(fit, at, len(tried))
        return Found(found, at, chance) if plausible or chance < CONVINCING else NOTHING

    def _found(self, fit: Fit) -> Found:
        if self._last is None or self._last[0] is not fit.observation or self._last[1] != fit.hypothesis.result:
            self._last = fit.observation, fit.hypothesis.result, self._search(fit)
        return self._last[2]

    def added_to(self, usual: Matches, fit: Fit) -> Matches:
        """The usual models that match a result, and the splits that do."""
        if usual.models and usual.chance < CONVINCING:
            return usual
        found, at, chance = self._found(fit)
        if not found:
            return usual
        models = list(usual.models)
        for kernel in found:
            order = as_order(kernel.order)
            for device in kernel.devices:
                evidence = order.evidence(replace(self.problem.task, device=device))
                models.append(Match(kernel.order, device.name, True, BINARY32.name, evidence))
        return Matches(tuple(models), max(chance, usual.chance), min(len(at), usual.compared or len(at)))

    def hypothesis(self, fit: Fit) -> Hypothesis:
        """The fit's hypothesis, with the noise of the split that gives its result, if one rounds its partial sums."""
        found, at, _ = NOTHING if fit.explains else self._found(fit)
        if not found or any(kernel.merge == "wide" for kernel in found):
            return fit.hypothesis
        deviation = np.hypot(fit.hypothesis.deviation, self._merge_deviation(found[0], fit.hypothesis.result))
        # What the compared outputs show, such as a core's truncation, is allowed to the others too.
        bias = finite(fit.distance / deviation).flat[at].max() * deviation
        return replace(fit.hypothesis, deviation=deviation, bias=bias)

    def _merge_deviation(self, kernel: Kernel, output: Format) -> Array:
        """Each rounding of a merge errs evenly, by up to half the spacing of what it rounds."""
        problem, length = self.problem, kernel.split.slice_length
        running = variance = np.zeros(problem.batch)
        for start in range(0, problem.n, length):
            partial = sum_estimate.totals([x[start : start + length] for x in factors_of(problem.terms)], wide=False)[0]
            running = running + partial
            if problem.start is not None and not start:
                running = running + problem.start
            rounded = running if kernel.merge == "running" else partial
            variance = variance + spacing(finite(rounded), output) ** 2 / 12
        return np.asarray(np.sqrt(variance).reshape(problem.shape))
