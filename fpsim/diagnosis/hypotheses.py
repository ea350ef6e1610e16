"""Ways in which a result may have been computed, and how well each accounts for it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fpsim.array.adders import rearranged
from fpsim.array.containers import Array, same_bits, spacing
from fpsim.array.dispatch import operate
from fpsim.compute.operations.summation import Summation
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise import Noise, measure_noise
from fpsim.diagnosis.observations import Observation
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BFLOAT16, BINARY16, BINARY32, TF32, Format
from fpsim.ieee.modes import MODES
from fpsim.orders.registry import as_order

# Narrower formats that a library may use unasked, and the ways it may round inputs into each.
LOWER_FORMATS = {
    BINARY32: ("nearest-even",),
    TF32: ("nearest-away", "toward-zero", "nearest-even"),
    BINARY16: ("nearest-even",),
    BFLOAT16: ("nearest-even", "toward-zero"),
}
# From this many outputs on, the pattern of their errors is evidence in itself.
MANY_OUTPUTS = 16
# A tensor core's truncation is at most about this many times the noise of IEEE additions. A result that is farther
# off is not worth simulating the cores for.
TENSOR_CORE_NOISE = 50
# A kernel that narrows both its inputs and its result may run on tensor cores too, and the last rounding hides which.
NARROW_KERNEL_NOISE = 4
# A chain has stalled if it loses this share of the terms' total size.
STALLED_SHARE = 0.1
# How far past the worst stalled chain a result may lie, as a share of that chain's sum: usually, and at the most.
USUAL_STALL_MARGIN = 0.1
WIDEST_STALL_MARGIN = 0.25
# Errors follow a pattern if one singular value holds this share of their energy. Random ones do not, in a matrix of
# at least the first size, and a corner of the second size is enough to tell.
PATTERN_ENERGY = 0.75
PATTERN_MIN_SIDE = 8
PATTERN_MAX_SIDE = 256
# Outputs look as they should if this share of them lie within this many deviations.
MOST_OUTPUTS = 0.9
USUAL_DEVIATIONS = 2


def varied(problem: Summation, *, fma: bool | None = None, **changes: object) -> Summation:
    """The same stored inputs under other settings."""
    if "order" in changes:
        changes["order"] = as_order(changes["order"])
    settings = replace(problem.settings, **changes)  # type: ignore[arg-type]
    task = replace(problem.task, arithmetic=settings.arithmetic, storage=settings.storage, device=settings.device)
    terms = problem.terms if fma is None or isinstance(problem.terms, np.ndarray) else replace(problem.terms, fused=fma)
    return replace(problem, settings=settings, task=task, terms=terms)


def with_inputs_in(problem: Summation, rounding: Arithmetic) -> Summation:
    """The same computation on inputs that are first rounded to a narrower format."""
    terms = rearranged(problem.terms, lambda x: operate("convert", (x,), rounding))
    return varied(replace(problem, terms=terms), storage=rounding.format)


@dataclass(frozen=True)
class Hypothesis:
    """`problem`'s exact answer, moved by at most `noise`, then perhaps rounded into `result`."""

    mechanism: Mechanism
    problem: Summation
    noise: Noise
    result: Format


@dataclass(frozen=True)
class Fit:
    """An observation under a hypothesis. `slack` is what typing and the last rounding account for."""

    hypothesis: Hypothesis
    observation: Observation

    @cached_property
    def error(self) -> Array:
        return self.hypothesis.problem.exact.errors(self.observation.values, self.hypothesis.result)[0]

    @cached_property
    def slack(self) -> Array:
        problem, result, values = self.hypothesis.problem, self.hypothesis.result, self.observation.values
        finite = np.where(np.isfinite(values), values, 0)
        slack = self.observation.width + np.abs(np.nan_to_num(problem.storage_error(), posinf=0, neginf=0))
        if not result.holds(problem.working.format):
            slack = slack + spacing(finite, result) * (0.5 if problem.working.mode.nearest else 1)
        if problem.task.averages:
            # Multiplying by a rounded 1/n, as many libraries do, is two roundings.
            slack = slack + 1.5 * spacing(finite, problem.working.format)
        return np.asarray(slack)

    @cached_property
    def distance(self) -> Array:
        """The part of each error that is left for the additions to explain."""
        problem, noise, values = self.hypothesis.problem, self.hypothesis.noise, self.observation.values
        with np.errstate(all="ignore"):
            distance = np.maximum(np.abs(self.error) - self.slack, 0)
            overflows = [
                operate("convert", (problem.exact.floats(),), Arithmetic(self.hypothesis.result)),
                *noise.totals,
            ]
        reached = np.logical_or.reduce([same_bits(values, total) for total in overflows])
        return np.where(np.isfinite(distance), distance, np.where(reached & ~np.isfinite(values), 0.0, np.inf))

    def _reach(self, margin: float) -> Array:
        """Where chains lose much of the sum, how far a result can lie on its own side of the exact answer.

        A sum that stalls falls short. It does not overshoot by as much, nor end far below where it stalled.
        """
        problem, noise = self.hypothesis.problem, self.hypothesis.noise
        size = problem.magnitude / problem.task.divisor
        with np.errstate(all="ignore"):
            exact, side = problem.exact.floats(), np.sign(self.error)
            farthest = np.maximum(np.max([side * (total - exact) for total in noise.totals], axis=0), 0)
            reach = farthest + margin * np.where(farthest > STALLED_SHARE * size, np.abs(exact + side * farthest), size)
            stalls = (noise.drift > STALLED_SHARE * size) & (np.abs(exact) > size / 2) & np.isfinite(reach)
        return np.where(stalls, reach, np.inf)

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        inner, outer = self.hypothesis.noise.limits(self.observation.values.size)
        problem = self.hypothesis.problem
        inner = np.minimum(inner, self._reach(USUAL_STALL_MARGIN))
        outer = np.minimum(outer, self._reach(WIDEST_STALL_MARGIN))
        # Some order that was not tried may overflow where the tried ones did not.
        may_overflow = ~np.isfinite(self.observation.values) & (
            problem.magnitude > float(problem.working.format.max_finite)
        )
        return inner, np.where(may_overflow & (problem.exact.special == 0), np.inf, outer)

    @property
    def explains(self) -> bool:
        return bool(np.all(self.distance <= self.limits[0]))

    @property
    def outliers(self) -> Array:
        """Where the hypothesis is ruled out."""
        return np.asarray(self.distance > self.limits[1])

    @property
    def patterned(self) -> bool:
        """Whether a matrix's errors are nearly of rank one, as one wrong term's are and random roundings' are not."""
        noise = self.hypothesis.noise
        if self.error.ndim != 2 or min(self.error.shape) < PATTERN_MIN_SIDE or np.median(noise.drift) > 0:
            return False
        with np.errstate(all="ignore"):
            scaled = np.nan_to_num(self.error / noise.deviation, posinf=0, neginf=0)[
                :PATTERN_MAX_SIDE, :PATTERN_MAX_SIDE
            ]
        energies = np.square(np.linalg.svd(scaled, compute_uv=False))
        return bool(energies[0] > PATTERN_ENERGY * energies.sum())

    @property
    def explains_most(self) -> bool:
        """Whether nine outputs in ten look as they should, so that the rest cannot be put down to precision."""
        busy = self.hypothesis.problem.magnitude > 0
        usual = self.distance <= USUAL_DEVIATIONS * self.hypothesis.noise.deviation
        return bool(busy.sum() >= MANY_OUTPUTS and np.mean(usual[busy]) >= MOST_OUTPUTS)


def tensor_core_noise(problem: Summation, noise: Noise, observation: Observation) -> Noise | None:
    """`noise` widened by the truncation of each generation of tensor core that takes these inputs.

    That is so wide that a few outputs could fall inside by chance, so they must then match a device exactly.
    """
    totals = []
    for device in ("v100", "a100", "l40s", "h100") if problem.settings.storage != BINARY32 else ():
        if device != "l40s" or problem.settings.storage.width <= 8:
            with suppress(UnsupportedError):
                options = {"device": DEVICES[device], "result_format": problem.working.format}
                run = varied(problem, order="tensor-core", fma=True, **options)
                totals.append(run.solve(0)[0].reshape(problem.batch))
    if observation.values.size < MANY_OUTPUTS:
        totals = [total for total in totals if observation.agrees(total).all()]
    if not totals:
        return None
    drift = np.max([np.abs(problem.exact.errors(total, BINARY32)[0]) for total in totals], axis=0)
    return replace(noise, drift=noise.drift + np.nan_to_num(drift, posinf=0) + 2 * noise.deviation)


def alternatives(primary: Hypothesis, observation: Observation, own_format: Format | None) -> Iterator[Hypothesis]:
    """Other accounts of a result, the more innocent and more exact ones first.

    `own_format` is the inputs' format, where accumulating in it is as legitimate as the primary's binary32.
    """
    problem, noise, result = primary.problem, primary.noise, primary.result
    working, storage = problem.working, problem.settings.storage
    if cores := tensor_core_noise(problem, noise, observation):
        yield Hypothesis(Mechanism(Cause.TENSOR_CORES, working.format), problem, cores, result)
    if own_format is not None and observation.fits(own_format):
        narrow = varied(problem, arithmetic=working.replace(format=own_format))
        yield Hypothesis(Mechanism(Cause.OWN_FORMAT, own_format), narrow, measure_noise(narrow), result)
    lower = [fmt for fmt in LOWER_FORMATS if fmt.precision < working.format.precision]
    # A result that fits a narrower format is evidence only if an ordinary result would not.
    ordinary = Observation(noise.totals[0], observation.width, result)
    outputs = [
        f
        for f in lower
        if f != TF32 and f.precision < result.precision and observation.fits(f) and not ordinary.fits(f)
    ]
    narrowed = [(fmt, mode) for fmt in lower if not fmt.holds(storage) for mode in LOWER_FORMATS[fmt]]
    if not problem.task.multiplies:
        narrowed = [(fmt, mode) for fmt, mode in narrowed if fmt != TF32 and MODES[mode].ties_to_even]
    # binary16 and tf32 round alike, so the one that the result is in is the likelier.
    narrowed.sort(key=lambda key: key[0] != result)
    problems = {key: with_inputs_in(problem, Arithmetic(*key)) for key in narrowed}
    mechanisms = {(fmt, mode): Mechanism(Cause.NARROW_INPUTS, fmt, mode) for fmt, mode in narrowed}
    for key, rounded in problems.items():
        yield Hypothesis(mechanisms[key], rounded, noise, result)
    for key, rounded in problems.items():
        on_cores = replace(mechanisms[key], cause=Cause.NARROW_INPUTS_ON_CORES)
        roughly = Hypothesis(on_cores, rounded, _scaled(noise, TENSOR_CORE_NOISE), result)
        if Fit(roughly, observation).explains and (cores := tensor_core_noise(rounded, noise, observation)):
            yield Hypothesis(on_cores, rounded, cores, result)
    for fmt in reversed(outputs):
        yield Hypothesis(Mechanism(Cause.NARROW_RESULT, fmt), problem, noise, fmt)
        rounded = problems.get((fmt, "nearest-even"), problem)
        yield Hypothesis(
            Mechanism(Cause.NARROW_INPUTS_AND_RESULT, fmt), rounded, _scaled(noise, NARROW_KERNEL_NOISE), fmt
        )
    for fmt in reversed(lower):
        if fmt != TF32 and fmt != own_format and observation.fits(fmt):
            narrow = varied(problem, arithmetic=working.replace(format=fmt))
            if fmt in outputs or (not result.holds(working.format) and observation.values.size >= MANY_OUTPUTS):
                yield Hypothesis(Mechanism(Cause.NARROW_ACCUMULATOR, fmt), narrow, measure_noise(narrow), result)
            elif observation.agrees(total := narrow.solve(0)[0].reshape(problem.batch)).all():
                drift = np.abs(problem.exact.errors(total, fmt)[0])
                yield Hypothesis(
                    Mechanism(Cause.NARROW_ACCUMULATOR, fmt), narrow, Noise(noise.deviation, drift, [total]), result
                )


def _scaled(noise: Noise, factor: float) -> Noise:
    return replace(noise, deviation=noise.deviation * factor, drift=noise.drift * math.sqrt(factor))
