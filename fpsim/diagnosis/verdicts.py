"""`diagnose`: is a result that disagrees a bug, or only rounding?

The result's error is its distance from the exact answer. A *hypothesis* is one way in which it may have been computed,
with the noise that this way makes. It gives each output two limits: an error inside the inner one is usual, and one
past the outer limit is an *outlier*, which rules the hypothesis out. The first hypothesis is that only the order of
additions differs. The *stated formats* are those of the inputs, the accumulator and the result, as the user gave
them or as the dtypes imply. The verdict is:

- `rounding`, if a hypothesis in the stated formats keeps every output inside its inner limit, or a known order gives
  the very same bits;
- `undecided`, if none does, but one in the stated formats has no outlier;
- `lower-precision`, if those are all ruled out, one with a narrower format fits, and the result has digits enough to
  show it;
- `not-rounding` otherwise. A few outliers among outputs that fit the first hypothesis are a bug at once, since a
  lower precision would have moved them all.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim.array.adapters import as_source
from fpsim.array.containers import Array, spacing
from fpsim.array.dispatch import operate
from fpsim.array.sources import Source, natural_format, widest
from fpsim.backends.libraries import NumPyBackend
from fpsim.compute.operations.registry import prepare
from fpsim.compute.operations.summation import Summation
from fpsim.compute.reductions import reduction
from fpsim.diagnosis.candidates import Candidates, Match
from fpsim.diagnosis.findings import Diagnosis, Finding, Tolerance
from fpsim.diagnosis.hypotheses import MANY_OUTPUTS, Fit, Hypothesis, alternatives, varied
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.diagnosis.noise import Stall, find_stall, measure_noise
from fpsim.diagnosis.observations import Observation, needs_binary64, observe, split_results
from fpsim.diagnosis.suspects import printed_inputs, suspects
from fpsim.errors import InputError, unknown
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.formats import BINARY32, BINARY64, Format, as_format

OPS = {"sum": 1, "mean": 1, "dot": 2, "matmul": 2}

# A value given as text is vague if its error is under this many times the uncertainty of its last digit.
VAGUE_WIDTHS = 8
# Random errors rarely reach this many standard deviations. A larger one may come from a stalled sum, which has grown
# so large that new terms round away.
STALL_DEVIATIONS = 4


def _fix(verdict: str, fit: Fit, stall: Stall | None) -> str:
    problem = fit.hypothesis.problem
    wider = "binary32 (dtype=float32)" if problem.working.format.precision < 24 else "binary64 (dtype=float64)"
    if verdict == "not-rounding":
        return "look for a bug: check loop bounds, indexing, masks and races, and that both sides get the same inputs"
    if verdict == "undecided":
        return f"rerun the computation in {wider}: rounding error will all but vanish, and a bug will not"
    if verdict == "lower-precision" and fit.hypothesis.mechanism.is_tf32:
        return (
            'turn TF32 off: torch.set_float32_matmul_precision("highest") and torch.backends.cudnn.allow_tf32 = False, '
            'precision="highest" in JAX, or NVIDIA_TF32_OVERRIDE=0'
        )
    if verdict == "lower-precision":
        return "look for autocast or a stray cast, and pass the accumulator's dtype explicitly"
    if not np.isfinite(fit.error).all():
        return "the result or a partial sum is beyond its format's range: use a wider format, or scale the inputs down"
    if stall is not None:
        return f"accumulate in {wider}, or add pairwise or in blocks, so that no running sum dwarfs its terms"
    return "compare with the simulated tolerance; for equal bits, fix the order or use a reproducible sum (binned)"


class _Examiner:
    """Judges results of one problem, sharing the simulations between them."""

    def __init__(self, problem: Summation, inputs: list[Source], own_format: Format | None) -> None:
        self.problem, self.inputs, self.own_format = problem, inputs, own_format
        self.candidates = Candidates(problem)
        noise = measure_noise(problem)
        errors = [np.abs(problem.exact.errors(x, problem.working.format)[0]) for x in self.candidates.results]
        # Drift is the error that roundings reach when they all fall one way. The known orders may show more of it.
        drift = np.maximum.reduce([noise.drift, *(np.nan_to_num(error, posinf=0) for error in errors)])
        result_holds_accumulator = problem.settings.result_format.holds(problem.working.format)
        noise = replace(
            noise,
            drift=drift if result_holds_accumulator else noise.drift,
            totals=noise.totals + self.candidates.results,
        )
        mechanism = Mechanism(Cause.ORDER, problem.working.format)
        self.primary = Hypothesis(mechanism, problem, noise, problem.settings.result_format)

    @cached_property
    def _real_numpy(self) -> tuple[Match, Array] | None:
        if len(self.inputs) != 2:
            return None
        backend, problem = NumPyBackend(), self.problem
        stored = [problem.settings.store(source) for source in self.inputs]
        real = backend.product(problem.numpy_name, *stored, storage=problem.settings.storage)
        label = Match(
            f"NumPy {backend.version} and its BLAS", "this machine", None, problem.settings.storage.name, "hardware"
        )
        return None if real is None else (label, np.reshape(real, problem.batch))

    def _best_fit(self, observation: Observation) -> tuple[str, Fit]:
        """The verdict, unless a known order turns out to match, and the fit that it rests on."""
        first = Fit(self.primary, observation)
        if first.explains:
            return "rounding", first
        not_ruled_out = None if first.outliers.any() else first
        if first.explains_most:
            return ("undecided" if not_ruled_out else "not-rounding"), first
        # A value with so few digits that it fits several hypotheses is evidence for none.
        vague = np.any(VAGUE_WIDTHS * observation.width > np.abs(first.error).max())
        # The fit that explains most outputs with the fewest outliers. A bug is described against it.
        closest: Fit | None = None
        for hypothesis in alternatives(self.primary, observation, self.own_format):
            mechanism = hypothesis.mechanism
            if closest and (mechanism.widens_noise or closest.hypothesis.mechanism.widens_noise):
                break  # A looser hypothesis must not swallow the few outliers of one that fits the rest.
            fit = Fit(hypothesis, observation)
            if mechanism.narrows_additions and fit.patterned:
                continue  # A narrow accumulator's noise is large enough to hide a bug, but not its pattern.
            if fit.explains and not mechanism.lower:
                return "rounding", fit
            if fit.explains and not not_ruled_out and not vague:
                return "lower-precision", fit
            if not fit.outliers.any() and not mechanism.lower:
                not_ruled_out = not_ruled_out or fit
            elif fit.explains_most and (closest is None or fit.outliers.sum() < closest.outliers.sum()):
                closest = fit
        if not_ruled_out:
            return "undecided", not_ruled_out
        return "not-rounding", closest or first

    def _matches(self, fit: Fit) -> tuple[list[Match], float]:
        problem, observation = fit.hypothesis.problem, fit.observation
        candidates = Candidates(problem) if fit.hypothesis.mechanism.changes_computation else self.candidates
        matches = candidates.matching(observation)
        if self._real_numpy is not None and observation.agrees(self._real_numpy[1]).all():
            matches.append(self._real_numpy[0])
        step = np.maximum(spacing(np.nan_to_num(observation.values), observation.format), 2 * observation.width)
        return matches, candidates.chance(step, fit.hypothesis.noise.deviation)

    def _suspects(self, verdict: str, fit: Fit, at: tuple[int, ...]) -> tuple[str, ...]:
        """With few outputs a bug can land where a lower precision would, so its suspects are listed too."""
        if verdict == "lower-precision" and fit.observation.values.size < MANY_OUTPUTS:
            plain = Fit(self.primary, fit.observation)
            return tuple(suspects(plain, at)) if np.isfinite(plain.error[at]) else ()
        return (*printed_inputs(fit, at, self.inputs), *suspects(fit, at)) if verdict == "not-rounding" else ()

    def examine(self, observation: Observation) -> Finding:
        verdict, fit = self._best_fit(observation)
        matches, chance = self._matches(fit)
        if matches and verdict in ("undecided", "not-rounding") and not fit.hypothesis.mechanism.lower:
            verdict = "rounding"
        problem, (inner, outer) = self.problem, fit.limits
        error, ulps = problem.exact.errors(observation.values, observation.format)
        with np.errstate(all="ignore"):
            badness = np.nan_to_num(
                fit.distance / inner if verdict in ("undecided", "not-rounding") else np.abs(error), nan=0
            )
        at = tuple(int(i) for i in np.unravel_index(int(np.argmax(badness)), problem.batch))
        explained = verdict in ("rounding", "lower-precision")
        stall = None
        mechanism = fit.hypothesis.mechanism
        if explained and abs(error[at]) > fit.slack[at] + STALL_DEVIATIONS * fit.hypothesis.noise.deviation[at]:
            stall = find_stall(fit.hypothesis.problem, at, float(error[at]))
        if stall is not None:
            mechanism = Mechanism(Cause.STAGNATION, fit.hypothesis.problem.working.format)
        elif verdict == "rounding" and not np.isfinite(error[at]):
            mechanism = Mechanism(Cause.OVERFLOW, problem.working.format)
        # How far narrower inputs moved the exact answer.
        moved = (
            np.abs(fit.hypothesis.problem.exact.floats() - problem.exact.floats())
            if fit.hypothesis.mechanism.lower
            else np.zeros(problem.batch)
        )
        # The worst output's index in the shape that the user sees.
        kept = [i for i, size in zip(at, problem.batch, strict=True) if len(problem.shape) == len(at) or size > 1]
        return Finding(
            verdict=verdict,
            mechanism=str(mechanism),
            fix=_fix(verdict, fit, stall),
            at=tuple(kept),
            value=float(observation.values[at]),
            width=float(observation.width[at]),
            exact=float(problem.exact.floats()[at]),
            error=float(error[at]),
            ulps=float(ulps[at]),
            limit=float((inner + fit.slack + np.nan_to_num(moved))[at]),
            hidden_bug=float(np.where(np.isfinite(error), outer + fit.slack, np.inf).max()),
            outliers=int(fit.outliers.sum()) if verdict == "not-rounding" else 0,
            matches=tuple(matches),
            chance=chance if matches else 0.0,
            stall=stall,
            suspects=self._suspects(verdict, fit, at),
        )

    def tolerance(self) -> Tolerance:
        problem = self.problem
        right = operate("convert", (problem.exact.floats(),), Arithmetic(problem.settings.result_format))
        bounds = problem.bounds(0, right, lambda: np.zeros(()))
        fit = Fit(self.primary, Observation(right.astype(np.float64), np.zeros(right.shape), self.primary.result))
        guaranteed, probabilistic = (float(np.max(b.value)) for b in (bounds.worst_case, bounds.probabilistic))
        simulated = np.where(np.isfinite(right), fit.limits[0] + fit.slack, np.inf)
        return Tolerance(guaranteed, probabilistic, min(float(simulated.max()), guaranteed))


def diagnose(
    op: str,
    *inputs: Any,
    got: Any,
    axis: int | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
) -> Diagnosis:
    """Judge `got`, one result or a list of them, as the sum, mean, dot or matmul of `inputs`.

    `storage` defaults to the inputs' dtype and `result_format` to `got`'s. For 16-bit data, both its own
    format and binary32 count as the accumulator unless `arithmetic` names one. A value given as text stands
    for the interval that rounds to its digits.
    """
    if op not in OPS:
        raise unknown("op", op, OPS)
    if len(inputs) != OPS[op] or (axis is not None and OPS[op] == 2):
        raise InputError(
            f"{op} takes {'one input' if OPS[op] == 1 else 'two inputs and no axis'}, and got {len(inputs)}"
        )
    sources = [as_source(x).snapshot() for x in inputs]
    dtypes = [source.format for source in sources if source.format is not None]
    if storage is None and dtypes:
        storage = widest(dtypes)
    elif storage is None:
        # Text and lists have no format, so a result with digits that binary32 lacks is the only clue.
        storage = as_arithmetic(arithmetic or (BINARY64 if needs_binary64(got) else BINARY32)).format
    stored = as_format(storage)
    working = as_arithmetic(natural_format(sources, stored) if arithmetic is None else arithmetic)
    own_format = stored if arithmetic is None and stored != working.format and stored.width == 16 else None
    formats = {"arithmetic": working, "storage": stored}
    base = (
        reduction(sources[0], op=op, axis=axis, **formats)
        if len(sources) == 1
        else prepare(op, *sources, fma=False, **formats)
    )
    assert isinstance(base, Summation)
    if not np.prod(base.batch):
        raise InputError("the inputs give an empty result, so there is nothing to judge")
    base = replace(base, storage_error=partial(np.asarray, base.storage_error()))
    examiners: dict[Format, _Examiner] = {}
    findings = []
    for source in split_results(got, base.shape, sources[0].values.shape):
        stated = source.format if result_format is None else as_format(result_format)
        observation = observe(
            source, [stated] if stated else [own_format or working.format, working.format], base.batch
        )
        if observation.format not in examiners:
            examiners[observation.format] = _Examiner(
                varied(base, result_format=observation.format), sources, own_format
            )
        findings.append(examiners[observation.format].examine(observation))
    examiner = min(examiners.values(), key=lambda each: each.primary.result.precision)
    described = examiner.problem.settings.to_dict()
    settings = {"op": op, "axis": axis, "n": base.task.n, "shape": list(base.shape)}
    settings |= {key: value for key, value in described.items() if key not in ("order", "device")}
    return Diagnosis(tuple(findings), examiner.tolerance(), settings, examiner.problem)
