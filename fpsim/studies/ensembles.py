"""`ensemble`: one computation under many seeds."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array, freeze_arrays, read_only, to_bits
from fpsim.compute import evaluation, reductions
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.registry import prepare
from fpsim.compute.operations.scatter import ScatterAdd
from fpsim.compute.result import Result, operation_of, solver
from fpsim.errors import InputError, quoted, whole_number
from fpsim.gpu.launching import Launch, LaunchPlan, launch
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_number, nested
from fpsim.studies.parallel import TASK_SECONDS, completed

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
    """`values[k]` is what `seeds[k]` gave: a row of one array for results, a tuple of outputs for launches.

    `first` is the whole Result or Launch of the first seed.
    """

    seeds: tuple[int, ...] = field(repr=False)
    values: Any = field(repr=False)
    first: Any

    def __post_init__(self) -> None:
        freeze_arrays(self)

    def __len__(self) -> int:
        return len(self.seeds)

    @cached_property
    def _rows(self) -> Array:
        """Each member's numbers as one row."""
        if isinstance(self.values, np.ndarray):
            return self.values.reshape(len(self), -1)
        members = (value if isinstance(value, tuple) else (value,) for value in self.values)
        return np.array(
            [np.concatenate([np.zeros(0), *(_numbers(np.asarray(x)) for x in member)]) for member in members]
        )

    @property
    def groups(self) -> list[list[int]]:
        """The seeds, gathered by the bits that they gave, in order of first appearance."""
        found: dict[bytes, list[int]] = {}
        for seed, value in zip(self.seeds, self.values, strict=True):
            key = b"".join(np.asarray(x).tobytes() for x in (value if isinstance(value, tuple) else (value,)))
            found.setdefault(key, []).append(seed)
        return list(found.values())

    @property
    def distinct(self) -> int:
        """How many different results there were."""
        return len(self.groups)

    @cached_property
    def spread(self) -> float:
        """The highest result minus the lowest. For arrays, the largest such gap of any element."""
        with np.errstate(all="ignore"):
            high, low = np.fmax.reduce(self._rows, axis=0), np.fmin.reduce(self._rows, axis=0)
            return float(np.where(high > low, np.subtract(high, low, dtype=np.float64), 0).max(initial=0))

    def _extreme(self, sign: int) -> int | None:
        if self._rows.shape[1] != 1:
            return None
        column = sign * self._rows[:, 0].astype(np.float64)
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
        if not isinstance(self.first, Result):
            raise InputError("only an ensemble of Results has an exact answer to measure errors from")
        operation = operation_of(self.first)
        known = {}
        for row in self._rows:
            if row.tobytes() not in known:
                known[row.tobytes()] = operation.errors(row, self.first.format)[1]
        return read_only(np.array([known[row.tobytes()] for row in self._rows]).reshape(self.values.shape))

    def to_dict(self) -> dict[str, Any]:
        """A summary as strict JSON, under the first member's value. It lists each distinct single number."""
        results = None
        if isinstance(self.first, Result) and self.values.ndim == 1:
            fmt = self.first.format
            position = {seed: k for k, seed in enumerate(self.seeds)}
            groups = sorted(self.groups, key=lambda seeds: float(np.nan_to_num(self.values[position[seeds[0]]])))
            members = [position[seeds[0]] for seeds in groups]
            columns = (
                nested(self.values[members]),
                nested(to_bits(self.values[members], fmt), fmt.hex),
                nested(self.ulps[members]),
            )
            results = [
                {"value": value, "bits": bits, "ulps": ulps, "count": len(seeds), "seed": seeds[0]}
                for value, bits, ulps, seeds in zip(*columns, groups, strict=True)
            ]
        result = self.first if isinstance(self.first, Result) else None
        return {
            "schema": SCHEMA,
            "value": None if result is None else nested(result.value),
            "bits": None if result is None else nested(result.bits, result.format.hex),
            "settings": {"seed": self.seeds[0]} if result is None else result.settings,
            "runs": len(self),
            "distinct": self.distinct,
            "spread": json_number(self.spread),
            "lowest_seed": self.lowest_seed,
            "highest_seed": self.highest_seed,
            "results": results,
        }


def _numbers(values: Array) -> Array:
    """An array's numbers along one axis. A kernel's array may hold records, or complex numbers."""
    if values.dtype.names:
        return np.concatenate([_numbers(values[name]) for name in values.dtype.names])
    if values.dtype.kind == "c":
        return _numbers(np.stack([values.real, values.imag]))
    return values.ravel().astype(float)


def _is_operation(function: Callable[..., Any]) -> bool:
    """By identity: a user's callable object may be unhashable, or equal to anything."""
    return any(function is known for known in _PREPARERS)


def _runner(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Callable[[int], Any], bool]:
    """A function from a seed to a member, which does the seed-free work only once; and whether seeds matter."""
    if function is launch:
        return LaunchPlan(*args, **options).run, True
    if not _is_operation(function):
        return lambda seed: function(*args, seed=seed, **options), True
    operation = _PREPARERS[function](*args, **options)
    return solver(operation), operation.seeded


def _value(member: Any) -> Any:
    return member.outputs if isinstance(member, Launch) else member.value if isinstance(member, Result) else member


def _members(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], seeds: tuple[int, ...]
) -> list[Any]:
    run = _runner(function, args, options)[0]
    return [_value(run(seed)) for seed in seeds]


def as_seeds(seeds: Any) -> tuple[int, ...]:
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

    With `evaluate` the inputs are prepared once. With `reduce`, `dot`, `matmul`, `scatter_add` or `launch`, the
    kernel runs once and each seed replays only its schedule. An executor changes the speed and nothing else.
    """
    chosen = as_seeds(seeds)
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
        limits.check("values in an ensemble", len(chosen) * np.size(first.value), limits.ELEMENTS)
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
    stacks = isinstance(first, Result | int | float | np.generic)
    return Ensemble(chosen, np.array(values) if stacks else values, first)
