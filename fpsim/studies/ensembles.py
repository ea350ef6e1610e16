"""`ensemble`: run one computation or one launch under many seeds, to see how much its result varies."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array, freeze_arrays, read_only, to_bits
from fpsim.compute import evaluation, reductions
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.registry import prepare
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.pytrees import PytreeResult, solve_as_given
from fpsim.compute.result import Result, operation_of
from fpsim.errors import InputError, quoted, whole_number
from fpsim.gpu.launching import Launch, LaunchPlan, launch
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, nested
from fpsim.studies.parallel import TASK_SECONDS, completed
from fpsim.studies.tallies import Tally, arrays_of, flat_numbers

# For each of fpsim's own functions, the half of it that does not depend on the seed.
_PREPARERS: dict[Any, Callable[..., Any]] = {
    reductions.reduce: reductions.reduction,
    evaluation.evaluate: prepare,
    reductions.dot: Dot.prepare,
    reductions.matmul: Matmul.prepare,
    reductions.scatter_add: ScatterAdd.prepare,
}


@prints_as("results.reports.ensemble_text")
@dataclass(frozen=True, eq=False)
class Ensemble:
    """What `ensemble` returns. Each run is a *member*, and `first` is the first one's whole Result or Launch.

    `values[k]` is what `seeds[k]` gave. For Results and numbers, `values` is one array with a row for each seed. For
    launches it is a list, with each launch's `outputs`. For a JAX function that returns a pytree, it is a list of
    those, and `leaves` has an ensemble for each float leaf.
    """

    seeds: tuple[int, ...] = field(repr=False)
    values: Any = field(repr=False)
    first: Any

    def __post_init__(self) -> None:
        freeze_arrays(self)

    def __len__(self) -> int:
        return len(self.seeds)

    @cached_property
    def _runs(self) -> Any:
        """What each seed gave, as an array or a tuple of them."""
        return list(map(self.first.arrays_in, self.values)) if isinstance(self.first, PytreeResult) else self.values

    @cached_property
    def leaves(self) -> dict[str, Ensemble]:
        """For a pytree, the ensemble of each float leaf, by its path."""
        if not isinstance(self.first, PytreeResult):
            raise InputError("only the ensemble of a function that returns a pytree has leaves")
        columns = dict(zip(self.first.names, zip(*self._runs, strict=True), strict=True))
        return {name: Ensemble(self.seeds, np.array(columns[name]), leaf) for name, leaf in self.first.leaves.items()}

    @cached_property
    def _tally(self) -> Tally:
        tally = Tally()
        for seed, value in zip(self.seeds, self._runs, strict=True):
            tally.include(seed, value)
        return tally

    @property
    def groups(self) -> list[list[int]]:
        """The seeds, gathered by the bits that they gave, in order of first appearance."""
        return [list(seeds) for seeds in self._tally.groups.values()]

    @property
    def distinct(self) -> int:
        """How many different results there were."""
        return len(self._tally.groups)

    @property
    def spread(self) -> float:
        """The highest result minus the lowest. For arrays, the largest such gap of any element."""
        return self._tally.spread

    def _extreme(self, sign: int) -> int | None:
        rows = self._runs
        if not isinstance(rows, np.ndarray):
            rows = [np.concatenate([[], *map(flat_numbers, arrays_of(value))]) for value in rows]
        if any(np.size(row) != 1 for row in rows):
            return None
        column = sign * np.ravel(rows).astype(np.float64)
        return self.seeds[int(np.argmax(np.where(np.isnan(column), -np.inf, column)))]

    @property
    def lowest_seed(self) -> int | None:
        """The first seed that gave the lowest result, where results are single numbers."""
        return self._extreme(-1)

    @property
    def highest_seed(self) -> int | None:
        """The first seed that gave the highest result, where results are single numbers."""
        return self._extreme(1)

    @cached_property
    def ulps(self) -> Array:
        """Each member's error in ULPs, for an ensemble of Results."""
        if isinstance(self.first, PytreeResult):
            raise InputError("the errors of a pytree are those of its leaves, as in .leaves[name].ulps")
        if not isinstance(self.first, Result):
            raise InputError("only an ensemble of Results has an exact answer to measure errors from")
        operation = operation_of(self.first)
        rows = self.values.reshape(len(self), -1)
        distinct = {row.tobytes(): row for row in rows}
        ulps = {key: operation.errors(row, self.first.format)[1] for key, row in distinct.items()}
        return read_only(np.array([ulps[row.tobytes()] for row in rows]).reshape(self.values.shape))

    def _distinct_numbers(self) -> list[dict[str, Any]]:
        """For an ensemble of single numbers, an entry for each that came up, from the lowest."""
        position = {seed: k for k, seed in enumerate(self.seeds)}
        groups = sorted(self.groups, key=lambda seeds: float(np.nan_to_num(self.values[position[seeds[0]]])))
        members = [position[seeds[0]] for seeds in groups]
        values, fmt = self.values[members], self.first.format
        columns = nested(values), nested(to_bits(values, fmt), fmt.hex), nested(self.ulps[members])
        return [
            {"value": value, "bits": bits, "ulps": ulps, "count": len(seeds), "seed": seeds[0]}
            for value, bits, ulps, seeds in zip(*columns, groups, strict=True)
        ]

    def to_dict(self) -> dict[str, Any]:
        """A summary as strict JSON, under the first member's value. It lists each distinct single number."""
        result = self.first if type(self.first) is Result else None
        return {
            "schema": SCHEMA,
            "value": None if result is None else nested(result.value),
            "bits": None if result is None else nested(result.bits, result.format.hex),
            "settings": {"seed": self.seeds[0]} if result is None else result.settings,
            **self._tally.to_dict(),
            "lowest_seed": self.lowest_seed,
            "highest_seed": self.highest_seed,
            "results": self._distinct_numbers() if result is not None and self.values.ndim == 1 else None,
        }


def tally_of(runs: Ensemble) -> Tally:
    """An ensemble's counts, for its report."""
    return runs._tally


def _is_operation(function: Callable[..., Any]) -> bool:
    """By identity: a user's callable object may be unhashable, or equal to anything."""
    return any(function is known for known in _PREPARERS)


def _runner(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Callable[[int], Any], bool]:
    """A function from a seed to a member, which prepares the inputs only once; and whether the seed matters."""
    if function is launch:
        return LaunchPlan(*args, **options).run, True
    if not _is_operation(function):
        return lambda seed: function(*args, seed=seed, **options), True
    operation = _PREPARERS[function](*args, **options)
    # With a cache, each kernel runs once, and later seeds replay only its schedule.
    return partial(solve_as_given, operation, cache={}), operation.seeded


def _value(member: Any) -> Any:
    return member.outputs if isinstance(member, Launch) else member.value if isinstance(member, Result) else member


def _members(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], seeds: tuple[int, ...]
) -> list[Any]:
    run = _runner(function, args, options)[0]
    return [_value(run(seed)) for seed in seeds]


def _as_seeds(seeds: Any) -> tuple[int, ...]:
    """A count, meaning seeds 0 upward, or the seeds themselves."""
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        return tuple(range(whole_number("the number of runs", seeds, 1, limits.RUNS)))
    chosen = []
    for seed in seeds:
        chosen.append(rng.check_seed(seed))
        limits.check("runs", len(chosen), limits.RUNS)
    if not chosen:
        raise InputError("an ensemble needs at least one seed")
    return tuple(chosen)


def ensemble(
    function: Callable[..., Any],
    *args: Any,
    seeds: int | Iterable[int],
    executor: Executor | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Ensemble:
    """`function(*args, seed=k, **options)` for each seed k. `seeds` is a count or the seeds themselves.

    With `evaluate` the inputs are prepared once. With `reduce`, `dot`, `matmul`, `scatter_add` or `launch`, the kernel
    runs once and each seed replays only its schedule. An executor changes the speed and nothing else.

    `executor` is any `concurrent.futures.Executor`, and `progress` gets the share that is done. Returns an Ensemble.
    Raises InputError for bad `seeds`, and whatever `function` raises.
    """
    chosen = _as_seeds(seeds)
    if not callable(function) or "seed" in options:
        raise InputError(f"ensemble takes a function and seeds=, and passes seed= itself; it got {quoted(function)}")
    if function is launch or _is_operation(function):
        try:
            inspect.signature(function).bind(*args, **options)
        except TypeError as error:
            raise InputError(f"{function.__name__}: {error}") from None
    run, seeded = _runner(function, args, options)
    first = run(chosen[0])
    values = [_value(first)]
    if isinstance(first, Result):
        limits.check("values in an ensemble", len(chosen) * math.prod(operation_of(first).shape), limits.ELEMENTS)
    if not seeded:
        values *= len(chosen)
    elif len(chosen) > 1:
        started = time.perf_counter()
        values.append(_value(run(chosen[1])))
        size = max(min(int(TASK_SECONDS / (time.perf_counter() - started + 1e-6)), math.ceil(len(chosen) / 8)), 1)
        parts = [chosen[i : i + size] for i in range(2, len(chosen), size)]
        if executor is None:
            finished = completed(lambda part: [_value(run(seed)) for seed in part], [(part,) for part in parts], None)
        else:
            finished = completed(_members, [(function, args, options, part) for part in parts], executor)
        results = {}
        for number, members in finished:
            results[number] = members
            if progress is not None:
                progress(len(results) / len(parts))
        values += [value for number in range(len(parts)) for value in results[number]]
    stacks = isinstance(first, Result | int | float | np.generic) and not isinstance(first, PytreeResult)
    return Ensemble(chosen, np.array(values) if stacks else values, first)
