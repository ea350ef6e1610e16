"""`fpsim.diagnose`, and `judge`, the quicker form that audits call.

Both work out the formats from the caller's inputs, wrap the operation as a `Subject` and each result as an
`Observation`, and hand those to verdicts.py.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source, natural_format, value_format, widest
from fpsim.compute.operations.base import Operation, Progress
from fpsim.compute.operations.function import Function
from fpsim.compute.operations.jax_function import JaxFunction, traced_instead
from fpsim.compute.operations.program import Program
from fpsim.compute.operations.registry import prepare
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.diagnosis.describing import finding
from fpsim.diagnosis.findings import Diagnosis
from fpsim.diagnosis.fits import Hypothesis
from fpsim.diagnosis.observations import (
    Observation,
    needs_binary64,
    observe,
    printed_width,
    short_printed_width,
    split_results,
    with_shown_format,
)
from fpsim.diagnosis.subjects.base import Subject
from fpsim.diagnosis.subjects.one_sum import as_one_sum
from fpsim.diagnosis.subjects.programs import ProgramSubject
from fpsim.diagnosis.subjects.sums import SumSubject
from fpsim.diagnosis.tolerances import tolerance
from fpsim.diagnosis.verdicts import Judgement, decide
from fpsim.errors import InputError
from fpsim.ieee.arithmetic import as_arithmetic
from fpsim.ieee.blocks import block_format
from fpsim.ieee.formats import BINARY32, BINARY64, Format, as_format

Op = str | Callable[..., Any]
# The share of the progress bar that the verdicts take. Known orders and tolerances take the rest.
VERDICT_SHARE = 0.8


@dataclass(frozen=True)
class _Case:
    """An operation on a caller's inputs, and the results that are to be judged."""

    operation: Operation
    sources: Sequence[Source]
    own_format: Format | None
    observations: list[Observation]

    def subject(self, result_format: Format, **traits: Any) -> Subject:
        """What is computed decides the kind of subject, and not how it was named. `traits` are `Subject`'s fields."""
        operation = replace(self.operation, settings=replace(self.operation.settings, result_format=result_format))
        storage = operation.settings.storage
        inexact = not all(source.format is not None and storage.holds(source.format) for source in self.sources)
        # What a block format loses is so much that, as slack, it would hide most bugs.
        inexact = inexact and operation.settings.blocks is None
        if (sums := as_one_sum(operation)) is not None:
            return SumSubject(sums, self.own_format, stores_inexactly=inexact, **traits)
        assert isinstance(operation, Program)
        return ProgramSubject(operation, self.own_format, stores_inexactly=inexact, **traits)

    def input_widths(self) -> tuple[Any, ...]:
        """How far the inputs may be from the real ones, if they look printed.

        An array with a dtype is most likely the real input, however round its numbers, unless the result looks
        printed too.
        """
        arrays = [source for source in self.sources if source.values.ndim]
        typed = all(source.format is not None and source.literals is None for source in arrays)
        printed = (each.width.any() or np.any(short_printed_width(each.values)) for each in self.observations)
        if typed and not any(printed):
            return ()
        widths = tuple(printed_width(source.values) for source in self.sources)
        return widths if any(map(np.any, widths)) else ()


class _Remembered:
    """A function of no arguments that runs once. Unlike `functools.cache`, it can be pickled."""

    def __init__(self, function: Callable[[], Array]) -> None:
        self._function = function

    @cached_property
    def _value(self) -> Array:
        return self._function()

    def __call__(self) -> Array:
        return self._value


def _sources(inputs: Sequence[Any]) -> list[Source]:
    """The inputs that are numbers. A function may take others too, and an operation refuses what it cannot take."""
    sources = []
    for item in inputs:
        if item is not None:
            with suppress(InputError):
                sources.append(with_shown_format(as_source(item)))
    return sources


def _storage(sources: Sequence[Source], got: Any, arithmetic: Any) -> Format:
    """The inputs' format, where the caller names none."""
    arrays = [source for source in sources if source.values.ndim] or sources
    if dtypes := [source.format for source in arrays if source.format is not None]:
        return widest(dtypes)
    # These inputs show no format, so a result with digits that binary32 lacks is the only clue.
    return as_arithmetic(arithmetic or (BINARY64 if needs_binary64(got) else BINARY32)).format


def scatter_add(values: Any, index: Array, *, size: int) -> Any:
    """That operation as a function. Its sums have different lengths, so one_sum.py has to pad them."""
    totals = np.zeros_like(values, shape=(size, *values.shape[1:]))
    np.add.at(totals, index, values)
    return totals


def _prepared(op: Op, inputs: Sequence[Any], got: Any, options: dict[str, Any]) -> _Case:
    """The operation in the formats that the inputs imply, with no result yet."""
    options = dict(options)
    arithmetic, storage, _ = (options.pop(key, None) for key in ("arithmetic", "storage", "result_format"))
    if op == ScatterAdd.name:
        checked = prepare(op, *inputs, **options)
        assert isinstance(checked, ScatterAdd)
        op, inputs, options = scatter_add, (as_source(inputs[0]), checked.index), checked.options
    sources = _sources([*inputs[: 1 if op is scatter_add else None], options.get("c")])
    stored = _storage(sources, got, arithmetic) if storage is None else value_format(storage)
    working = as_arithmetic(natural_format(sources, stored) if arithmetic is None else arithmetic)
    own_format = stored if arithmetic is None and stored != working.format and stored.width == 16 else None
    formats = {"arithmetic": working, "storage": block_format(storage) or stored}
    preparer: Callable[..., Operation] = Function.prepare if callable(op) else prepare
    operation = preparer(op, *inputs, **formats, **options)
    return _Case(operation, sources, own_format, [])


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    for name in ("order", "device"):
        if name in options:
            raise InputError(f"diagnose allows for every order and device, so it takes no {name}")
    return {name: value for name, value in options.items() if name != "axis" or value is not None}


def _observed(case: _Case, got: Any, result_format: Any) -> _Case:
    operation, sources, own_format = case.operation, case.sources, case.own_format
    working = operation.settings.arithmetic
    if not math.prod(operation.shape):
        raise InputError("the inputs give an empty result, so there is nothing to judge")
    operation.storage_error = _Remembered(operation.storage_error)

    observations = []
    along_axis = "axis" in operation.options and sources
    for source in split_results(got, operation.shape, sources[0].values.shape if along_axis else ()):
        stated = source.format if result_format is None else as_format(result_format)
        formats = [stated] if stated else [own_format or working.format, working.format]
        observations.append(observe(source, formats, operation.shape))
    return _Case(operation, sources, own_format, observations)


@np.errstate(all="ignore")
def judge(
    op: Op, /, *inputs: Any, got: Any, rounds_intermediates: bool | None = None, thorough: bool = False, **options: Any
) -> tuple[Subject, Judgement]:
    """Only the verdict on one result, for a caller with thousands. The arguments are those of `diagnose`.

    Inputs are taken at face value, and nothing is measured unless the result is in doubt or the caller is `thorough`.
    It may know whether the kernel `rounds_intermediates` to its 16-bit format.
    """
    case = _observed(_prepared(op, inputs, got, _checked(options)), got, options.get("result_format"))
    (observation,) = case.observations
    subject = case.subject(observation.format, rounds_intermediates=rounds_intermediates, thorough=thorough)
    return subject, decide(subject, observation)


def stated_hypothesis(subject: Subject) -> Hypothesis:
    """The stated formats in any order, checked against real orders on a sample."""
    hypothesis = subject.hypothesis(subject.stated)
    assert hypothesis is not None
    return subject.refined(hypothesis)


@np.errstate(all="ignore")
def examine(
    op: Op, inputs: Sequence[Any], got: Any, options: dict[str, Any], progress: Progress | None = None
) -> Diagnosis:
    """`diagnose`, which tells `progress` what share of its work is done."""
    report = progress or (lambda done: None)
    options, traced = _checked(options), None
    try:
        case = _prepared(op, inputs, got, options)
    except Exception as error:
        if not callable(op):
            raise
        traced = traced_instead(op, inputs, options, error)
    if traced is not None and callable(op):
        function = JaxFunction.of(op, traced, options)
        results = traced.results_in(got)
        if not traced.is_one_array or function.has_narrow_types or as_one_sum(function) is None:
            from fpsim.diagnosis.pytrees import examine_leaves

            return examine_leaves(function, results, report)
        case, got = _Case(function, [each for each in function.sources if each], None, []), [*chain(*results)]
    case = _observed(case, got, options.get("result_format"))
    widths = case.input_widths()
    subjects = {
        fmt: case.subject(fmt, input_widths=widths, thorough=True)
        for fmt in {each.format for each in case.observations}
    }
    stated = {fmt: stated_hypothesis(subject) for fmt, subject in subjects.items()}
    findings, explained = [], []
    for done, observation in enumerate(case.observations):

        def step(share: float, done: int = done) -> None:
            report((done + VERDICT_SHARE * share) / len(case.observations))

        subject = subjects[observation.format]
        judgement = decide(subject, observation, step)
        step(1)
        findings.append(finding(subject, stated[observation.format], judgement))
        if judgement.verdict in ("rounding", "lower-precision"):
            explained.append(judgement.fit)
    narrowest = min(subjects, key=lambda fmt: fmt.precision)
    subject = subjects[narrowest]
    tolerances = tolerance(subject, stated[narrowest], explained)
    report(1)
    return Diagnosis(tuple(findings), tolerances, _settings(case.operation, subject), subject.operation)


def _settings(operation: Operation, subject: Subject) -> dict[str, Any]:
    name = getattr(getattr(operation, "function", None), "__name__", operation.name)
    own = {key: value for key, value in operation.stated_options.items() if key != "fma"}
    formats = {k: value for k, value in subject.operation.settings.to_dict().items() if k not in ("order", "device")}
    return {"axis": None, **own, "op": name, "n": subject.operation.n, "shape": list(operation.shape), **formats}


def diagnose(
    op: Op,
    *inputs: Any,
    got: Any,
    axis: int | tuple[int, ...] | None = None,
    arithmetic: Any = None,
    storage: Any = None,
    result_format: Any = None,
    **options: Any,
) -> Diagnosis:
    """Judge `got`, one result or a list of them, as the result of `op`: an operation's name, or a function.

    The inputs and `options` are as for `evaluate`. `storage` defaults to the inputs' dtype and `result_format` to
    `got`'s. For 16-bit data, both its own format and binary32 count as the accumulator unless `arithmetic` names one. A
    value given as text stands for the interval that rounds to its digits. For a JAX function, `got` is a pytree like
    its result, and the types are those that the function itself has.

    `axis` is that of a reduction. Returns a Diagnosis, whose `verdict` is "rounding", "lower-precision", "not-rounding"
    or "undecided". Raises InputError if `got` has the wrong shape, and as `evaluate` does.
    """
    formats = {"arithmetic": arithmetic, "storage": storage, "result_format": result_format}
    return examine(op, inputs, got, {"axis": axis, **formats, **options})
