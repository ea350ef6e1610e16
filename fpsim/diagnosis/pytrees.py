"""Diagnose a JAX function, a leaf at a time.

Its jaxpr states the type of every value, so the noise of a half type belongs to the stated formats.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from fpsim.array.containers import Array, read_only
from fpsim.compute.operations.base import Progress
from fpsim.compute.operations.jax_function import FloatLeaf, JaxFunction
from fpsim.diagnosis.alternatives import fitted
from fpsim.diagnosis.describing import finding
from fpsim.diagnosis.findings import VERDICTS, Diagnosis, Finding, Tolerance
from fpsim.diagnosis.fits import Hypothesis, finite
from fpsim.diagnosis.noise.program_estimate import Conditions
from fpsim.diagnosis.noise.programs import LEANS
from fpsim.diagnosis.observations import Observation, observe
from fpsim.diagnosis.subjects.leaves import LeafSubject
from fpsim.diagnosis.subjects.programs import ProgramSubject
from fpsim.diagnosis.tolerances import allclose_pair, tolerance
from fpsim.diagnosis.verdicts import Judgement, decide
from fpsim.errors import InputError
from fpsim.jax.tracing import plain_numbers

SMALL_LEAF = 64


def _alarm(found: Finding) -> tuple[int, float]:
    """By the verdict, and then by how far off the worst element is for its limit."""
    excess = np.divide(abs(found.error), found.limit)
    return VERDICTS.index(found.verdict), math.inf if math.isnan(found.error) else float(np.nan_to_num(excess))


def _decided(subject: LeafSubject, observation: Observation, larger: list[Judgement]) -> Judgement:
    """A leaf may be too small to show a narrower format. It need only fit one that a larger leaf has shown."""
    judgement = decide(subject, observation)
    if judgement.verdict == "not-rounding" and subject.narrower is not None:
        for mechanism in dict.fromkeys(fit.hypothesis.mechanism for each, fit in larger if each == "lower-precision"):
            if (fit := fitted(subject, mechanism, observation)) is not None and fit.explains:
                return Judgement("lower-precision", fit)
    return judgement


def _float_findings(
    subject: LeafSubject, observations: list[Observation], earlier: list[list[Judgement]]
) -> tuple[list[Finding], Tolerance, Hypothesis]:
    """`earlier` has each result's judgements of larger leaves, and gains those of this one.

    A small leaf fits many a narrower format, and each takes seconds to measure. So where larger leaves are off, it is
    tried only under the mechanisms that those came closest to.
    """
    stated = subject.hypothesis(subject.stated)
    assert stated is not None
    stated = subject.refined(stated)
    for observation, judgements in zip(observations, earlier, strict=True):
        tried = {fit.hypothesis.mechanism for verdict, fit in judgements if verdict != "rounding"}
        subject.narrower = tried if tried and observation.values.size < SMALL_LEAF else None
        judgements.append(_decided(subject, observation, judgements))
    latest = [judgements[-1] for judgements in earlier]
    explained = [fit for verdict, fit in latest if verdict in ("rounding", "lower-precision")]
    findings = [replace(finding(subject, stated, each), leaf=subject.leaf.name) for each in latest]
    if len(formats := subject.formats) > 1:
        own = "rounding in " + " and ".join(map(str, formats))
        findings = [
            replace(each, mechanism=own) if each.mechanism == str(subject.stated) else each for each in findings
        ]
    return findings, tolerance(subject, stated, explained), stated


def _integer_finding(name: str, got: Array, right: Array, turned: Callable[[], list[Array]]) -> Finding:
    """Integers must be equal, but for those that a choice near a tie gives. `turned` has the other choices' results."""
    differs = got != right
    wrong = differs & ~np.any([got == each for each in turned()], axis=0) if differs.any() else differs
    at = tuple(map(int, np.unravel_index(np.argmax(wrong if wrong.any() else differs), got.shape)))
    error = float(got[at]) - float(right[at])
    verdict, fix = "rounding", "none is needed"
    if wrong.any():
        # Several ties may turn together in a way that none of these few runs tried.
        settled = all(np.array_equal(each[wrong], right[wrong]) for each in turned()[:2])
        verdict, fix = "undecided", "it follows from choices near a tie: diagnose the floats that those compare"
        if settled or not np.any([each != right for each in turned()], axis=0)[wrong].all():
            verdict, fix = "not-rounding", "look for a bug: no choice near a tie gives these integers"
    return Finding(
        verdict=verdict,
        mechanism="choices near a tie",
        fix=fix,
        at=at,
        value=float(got[at]),
        width=0.0,
        exact=float(right[at]),
        error=error,
        ulps=error,
        limit=0.0 if wrong.any() else abs(error),
        hidden_bug=0.0,
        outliers=int(wrong.sum()),
        matches=(),
        chance=0.0,
        stall=None,
        suspects=(),
        compared=0,
        overflowed=0,
        leaf=name,
    )


def _joint_tolerance(tolerances: list[Tolerance], answers: list[Array]) -> Tolerance:
    """One tolerance for all the leaves. Its `elementwise` has them end to end."""
    limits = np.concatenate([each.elementwise.ravel() for each in tolerances])
    atol, rtol = allclose_pair(limits, np.concatenate([np.abs(finite(each)).ravel() for each in answers]))
    return Tolerance(math.inf, math.inf, max(each.simulated for each in tolerances), atol, rtol, read_only(limits))


def _observed(source: Any, leaf: FloatLeaf) -> Observation:
    """A wider array that holds only values of the leaf's format is taken to have been converted from it."""
    observation = observe(source, [source.format or leaf.format], leaf.shape)
    narrower = leaf.format.precision < observation.format.precision and observation.fits(leaf.format)
    return replace(observation, format=leaf.format) if narrower else observation


def examine_leaves(operation: JaxFunction, results: list[list[Any]], progress: Progress) -> Diagnosis:
    """The diagnosis of some results, each a list of leaves. Each result's finding is that of its worst leaf."""
    settings, traced = operation.settings, operation.traced
    if not math.prod(operation.shape):
        raise InputError("the inputs give an empty result, so there is nothing to judge")
    sources = [source for source in operation.sources if source is not None]
    inexact = not all(source.format is not None and settings.storage.holds(source.format) for source in sources)
    # XLA flushes subnormal numbers on a CPU.
    flushing = replace(settings, arithmetic=settings.arithmetic.replace(flush_subnormals=True))
    judged = replace(operation, settings=flushing)
    whole = ProgramSubject(judged, stores_inexactly=inexact, thorough=True, has_leaves=True)

    @cache
    def turned() -> list[list[Any]]:
        return [judged.leaves_on(Conditions(flushing.arithmetic, lean=lean).array) for lean in LEANS]

    names = [leaf.name for leaf in traced.leaves if math.prod(leaf.shape)]
    by_leaf, tolerances, answers = {}, {}, {}
    earlier: list[list[Judgement]] = [[] for _ in results]
    floats = {leaf.number: leaf for leaf in operation.float_leaves}
    largest_first = sorted(enumerate(traced.leaves), key=lambda each: -math.prod(each[1].shape))[: len(names)]
    for number, (name, _, _) in largest_first:
        if (leaf := floats.get(number)) is not None:
            subject = LeafSubject(judged, thorough=True, whole=whole, leaf=leaf)
            observations = [_observed(result[number], leaf) for result in results]
            by_leaf[name], tolerances[name], stated = _float_findings(subject, observations, earlier)
            answers[name] = stated.answer
        else:
            right = plain_numbers(operation.reference_leaves[number])

            def others(number: int = number) -> list[Array]:
                return [plain_numbers(leaves[number]) for leaves in turned()]

            by_leaf[name] = [_integer_finding(name, plain_numbers(each[number]), right, others) for each in results]
        progress(len(by_leaf) / len(names))

    stated_settings = {key: value for key, value in settings.to_dict().items() if key not in ("order", "device")}
    described = {"axis": None, **operation.stated_options, "op": traced.name, "n": None, **stated_settings}
    described["shape"] = list(operation.shape)
    if traced.is_one_array:
        return Diagnosis(tuple(by_leaf[""]), tolerances[""], described, operation)
    described["leaves"] = {name: list(shape) for name, shape, _ in traced.leaves}
    by_result = zip(*(by_leaf[name] for name in names), strict=True)
    findings = tuple(replace(max(each, key=_alarm), leaves=each) for each in by_result)
    tolerances = {name: tolerances[name] for name in names if name in tolerances}
    joint = _joint_tolerance(list(tolerances.values()), [answers[name] for name in tolerances])
    return Diagnosis(findings, joint, described, operation, tolerances)
