"""`sweep`: measure how error grows with size, for every combination of orders, formats, rounding modes and data.

Each combination, at one size and one seed, is a *case*, and gives one row (`sweep_rows.py`). The rows that differ only
in size and seed are a *series*: one curve of the plot, with one fitted exponent.
"""

from __future__ import annotations

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fpsim import files, limits, rng
from fpsim.array.containers import Array
from fpsim.array.intake.sources import natural_format
from fpsim.compute.operations.registry import operation_class, prepare, result_shape
from fpsim.compute.operations.summation import Summation
from fpsim.compute.reductions import REDUCTIONS
from fpsim.data.generators import as_count
from fpsim.errors import InputError, quoted, whole_number
from fpsim.gpu.devices import as_device
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat, block_format
from fpsim.ieee.formats import Format, as_format
from fpsim.orders.base import Order
from fpsim.orders.libraries.base import check_operation
from fpsim.orders.products.base import for_blocks
from fpsim.orders.registry import as_order
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_fields
from fpsim.studies.own_functions import NameOrFunction, checked_data, input_shapes
from fpsim.studies.parallel import TASK_SECONDS, WorkerLostError, completed
from fpsim.studies.sweep_rows import (
    SWEEP_FILE,
    SweepCase,
    SweepRow,
    identifiers_of,
    key_of,
    measure,
    not_a_sum_note,
    option_texts,
    read_rows,
    write_rows,
)

SERIES_COLUMNS = ("order", "format", "rounding", "data", "storage", "device", "variant")
# Options of `evaluate` that a sweep varies, and what takes their place.
_SET_BY_SWEEP = {"arithmetic": "format and rounding", "seed": "runs and data_seed"}


@dataclass(frozen=True)
class Growth:
    """For one series, the p in error ~ n**p, fitted to the root mean square over seeds at each size.

    `absolute` is for |value - exact|, `forward` for that over |exact|, and `backward` for it over the sum of
    |terms|. Each is None with fewer than two sizes that have a finite, nonzero error.
    """

    label: str
    absolute: float | None
    forward: float | None
    backward: float | None


def root_mean_square(rows: list[SweepRow], column: str, per: str | None = None) -> tuple[Array, Array]:
    """The sizes in a series, and at each the root mean square of a column, or of its ratio to `per`."""
    by_size: dict[int, list[float]] = {}
    for row in rows:
        value = math.nan if row[column] is None else row[column]
        by_size.setdefault(row["n"], []).append(value if per is None else value / (row[per] or math.nan))
    sizes = sorted(by_size)
    return np.array(sizes), np.array([math.hypot(*by_size[n]) / math.sqrt(len(by_size[n])) for n in sizes])


def series_of(rows: list[SweepRow], apart_from: str | None = None) -> dict[str, list[SweepRow]]:
    """The rows of each curve, by label. Rows that differ only in the column `apart_from` share a curve."""
    columns = [c for c in SERIES_COLUMNS if c != apart_from]
    varying = [c for c in columns[:-1] if len({row[c] for row in rows}) > 1] or ["order"]
    if "storage" in varying and all(row["storage"] == row["format"] for row in rows):
        varying.remove("storage")
    found: dict[tuple[Any, ...], list[SweepRow]] = {}
    for row in rows:
        found.setdefault(tuple(row[c] for c in columns), []).append(row)
    labelled: dict[str, list[SweepRow]] = {}
    for members in found.values():
        label = ", ".join(members[0][c] for c in varying)
        labelled[f"{label} {members[0]['variant']}" if label in labelled else label] = members
    return labelled


def _exponent(rows: list[SweepRow], column: str) -> float | None:
    sizes, errors = root_mean_square(rows, column)
    usable = np.isfinite(errors) & (errors > 0) & (sizes > 0)
    return float(np.polyfit(np.log(sizes[usable]), np.log(errors[usable]), 1)[0]) if usable.sum() > 1 else None


@prints_as("sweeps.sweep_text")
@dataclass(frozen=True, eq=False)
class Sweep:
    """`rows` is tidy data, a dict for each run. `resumed` of them were already in the CSV file.

    A sweep iterates over its rows, so `pandas.DataFrame(sweep)` is their table.
    """

    rows: list[SweepRow] = field(repr=False)
    settings: dict[str, Any]
    resumed: int

    def __iter__(self) -> Iterator[SweepRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def series(self) -> dict[str, list[SweepRow]]:
        """The rows of each curve, under a label made of the settings that vary."""
        return series_of(self.rows)

    @cached_property
    def growth(self) -> list[Growth]:
        """The fitted exponents of each series."""
        columns = ("error", "forward_error", "backward_error")
        return [Growth(label, *(_exponent(rows, c) for c in columns)) for label, rows in self.series.items()]

    def to_dict(self) -> dict[str, Any]:
        """The sweep as strict JSON. `value` and `bits` have an entry for each row."""
        rows = [json_fields(row) for row in self.rows]
        return {
            "schema": SCHEMA,
            "value": [row["value"] for row in rows],
            "bits": [row["bits"] for row in rows],
            "settings": self.settings,
            "rows": rows,
            "growth": [asdict(fit) for fit in self.growth],
            "resumed": self.resumed,
        }


def parse_sizes(spec: Any) -> list[int]:
    """Sizes from numbers, or from "LOW:HIGH" (two a decade), "LOW:HIGH:COUNT" and lists of them with commas."""
    sizes: set[int] = set()
    for part in spec.split(",") if isinstance(spec, str) else spec if isinstance(spec, Iterable) else [spec]:
        if isinstance(part, str) and "," in part:
            sizes.update(parse_sizes(part))
            continue
        ends = [as_count("n", end, limits.ELEMENTS) for end in (part.split(":") if isinstance(part, str) else [part])]
        if len(ends) > 3 or (len(ends) > 1 and not 0 < ends[0] <= ends[1]):
            raise InputError(f"a range of sizes is LOW:HIGH or LOW:HIGH:COUNT, such as 1e2:1e6, not {quoted(part)}")
        sizes.update(ends[:2])
        if len(ends) > 1:
            decades = math.log10(ends[1] / ends[0])
            steps = round(2 * decades) if len(ends) == 2 else whole_number("COUNT", ends[2], 2, 1000) - 1
            sizes.update(round(ends[0] * (ends[1] / ends[0]) ** (i / steps)) for i in range(1, steps))
    return sorted(sizes)


def _several(spec: Any) -> list[Any]:
    return list(spec) if isinstance(spec, list | tuple) else [spec]


def _tasks(cases: list[SweepCase]) -> list[tuple[list[SweepCase]]]:
    """The cases in batches of about TASK_SECONDS each, by a rough estimate of their cost."""
    tasks: list[tuple[list[SweepCase]]] = []
    cost = math.inf
    for case in cases:
        if cost >= TASK_SECONDS:
            tasks.append(([],))
            cost = 0
        tasks[-1][0].append(case)
        terms = case.n if callable(case.data) else sum(map(math.prod, input_shapes(case.op, case.n, case.options)))
        cost += 0.005 + terms * (4e-7 if isinstance(case.order, Order) else 1e-5)
    return tasks


def _run(
    cases: list[SweepCase], saved: list[SweepRow], csv: files.StrPath | None, executor: Executor | None, progress: Any
) -> tuple[list[SweepRow], int]:
    """Measure the cases that the CSV file lacks, saving as they finish. Rows of other sweeps in it are kept."""
    wanted = {case.key(): case for case in cases}
    done = {key_of(row): row for row in saved}
    others = [row for key, row in done.items() if key not in wanted]
    missing = [case for key, case in wanted.items() if key not in done]
    tasks = _tasks(missing)
    next_save = 0.0

    def save() -> None:
        if csv is not None:
            write_rows(csv, others + [done[key] for key in wanted if key in done])

    try:
        for count, (_, rows) in enumerate(completed(measure, tasks, executor), 1):
            done.update((key_of(row), row) for row in rows)
            if (started := time.monotonic()) >= next_save:
                save()
                # A large file is saved less often, so that saving stays a small share of the time.
                next_save = started + 10 * (time.monotonic() - started)
            if progress is not None:
                progress(count / len(tasks))
    except WorkerLostError as error:
        if csv is None:
            raise
        kept = f"{len(done) - len(others):,} of {len(wanted):,} rows are in {csv}"
        raise WorkerLostError(f"{error}; {kept}, and the same sweep resumes from there") from None
    finally:
        if len(done) > len(others):
            save()
    return [done[key] for key in wanted], len(wanted) - len(missing)


def _formats(
    format: Any, rounding: Any, storage: Any, edges: dict[str, Any]
) -> list[tuple[Arithmetic, Format | BlockFormat]]:
    """Each arithmetic, with each storage. Either format, if it is not given, follows the other."""
    pairs = []
    for stored, fmt, mode in itertools.product(_several(storage), _several(format), _several(rounding)):
        arithmetic = Arithmetic(natural_format([], stored) if fmt is None else fmt, mode, **edges)
        pairs.append((arithmetic, block_format(stored) or as_format(stored or arithmetic.format)))
    return pairs


def _check_early(op: NameOrFunction, order: Any, sizes: list[int], options: dict[str, Any]) -> None:
    """Raise what the order would raise later in the sweep, even for rows that the CSV file already has."""
    kind = operation_class(op)
    if not isinstance(order, Order):
        if kind not in REDUCTIONS.values() or options.get("axis") is not None:
            raise InputError("a function as an order stands for one whole sum: give it as op= (--op) instead")
        return
    if callable(op):
        return
    defaults = {name: parameter.default for name, parameter in kind.signature().parameters.items()}
    if kind not in REDUCTIONS.values():
        check_operation(order, kind.name, options["arithmetic"].format, defaults | options)
    if not issubclass(kind, Summation):
        return
    problem = prepare(op, *map(np.zeros, kind.input_shapes(1)), **options)
    if problem.settings.blocks is not None:
        order = for_blocks(order, problem.settings.blocks)
    assert isinstance(problem, Summation)
    for size in sizes:
        order.check(replace(problem.task, n=size))


def sweep(
    n: Any = "1e2:1e5",
    *,
    order: Any = "sequential",
    format: Any = None,
    rounding: Any = "nearest-even",
    data: Any = "normal",
    runs: int = 1,
    op: NameOrFunction = "sum",
    storage: Any = None,
    flush_subnormals: bool = False,
    saturate: bool = False,
    device: Any = "h100",
    data_seed: int | None = None,
    csv: files.StrPath | None = None,
    executor: Executor | None = None,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Sweep:
    """Run `op` on generated data for every combination. The first five, `storage` and `device` may each be a list.

    `op` is an operation's name or your own function, with its `options`, as `evaluate` takes them. `data` may be your
    own function(n, seed), which returns the input or a tuple of them. For a sum, an order may be your own function,
    from a SimulatedArray to its sum; one that is not a sum draws a warning. Run k has seed k, for the data too unless
    `data_seed` fixes that. With `csv`, rows are saved as they finish, and those already there are reused, unless they
    are a function's that cannot be shown to be unchanged.

    `n` is sizes, or a range such as "1e2:1e5". Each `order`, `format` and `rounding` has so many `runs`.
    `flush_subnormals` and `saturate` are as for Arithmetic, and `executor` and `progress` as for `ensemble`.

    Returns a Sweep, with its `rows` and the fitted `growth`. Raises InputError for a bad option, or a `csv` file that
    is of another kind or in use.
    """
    sizes = parse_sizes(n)
    runs = whole_number("runs", runs, 1, limits.RUNS)
    if taken := sorted(options.keys() & _SET_BY_SWEEP.keys()):
        raise InputError(f"a sweep sets {taken[0]} itself; use {_SET_BY_SWEEP[taken[0]]}")
    orders = [spec if callable(spec) else as_order(spec) for spec in _several(order)]
    devices = [as_device(spec) for spec in _several(device)]
    edges = {"flush_subnormals": flush_subnormals, "saturate": saturate}
    formats = _formats(format, rounding, storage, edges)
    generators = [checked_data(spec) for spec in _several(data)]
    count = len(sizes) * len(orders) * len(formats) * len(generators) * len(devices) * runs
    limits.check("rows in a sweep", count, limits.SWEEP_ROWS)
    if not count:
        raise InputError("a sweep needs at least one size, order, format, rounding mode, generator and device")
    for each, (arithmetic, stored), gpu in itertools.product(orders, formats, devices):
        _check_early(op, each, sizes, {"arithmetic": arithmetic, "storage": stored, "device": gpu, **options})
    if not callable(op) and not all(map(callable, generators)):
        result_shape(op, *input_shapes(op, sizes[-1], options), **options)
    fixed = None if data_seed is None else rng.check_seed(data_seed, "data_seed")
    with nullcontext() if csv is None else files.reserved(csv, SWEEP_FILE):
        saved = [] if csv is None else read_rows(csv)
        identifiers = identifiers_of([*orders, op, *generators, *options.values()], saved)
        cases = []
        for size, spec, seed, (arithmetic, stored), gpu, each in itertools.product(
            sizes, generators, range(runs), formats, devices, orders
        ):
            words = [*(identifiers[id(x)] for x in (each, op, spec)), *option_texts(options, identifiers)]
            identifier = " ".join(filter(None, words))
            own_seed = seed if fixed is None else fixed
            cases.append(SweepCase(size, each, seed, arithmetic, spec, own_seed, op, options, stored, gpu, identifier))
        rows, resumed = _run(cases, saved, csv, executor, progress)
    listed = {column: list(dict.fromkeys(row[column] for row in rows)) for column in ("n", *SERIES_COLUMNS[:-1])}
    settings: dict[str, Any] = {**listed, "runs": runs, "op": rows[0]["op"], "data_seed": fixed, **edges}
    if len(listed["device"]) == 1:
        settings["device"] = listed["device"][0]
    if options:
        settings["options"] = option_texts(options, identifiers)
    study = Sweep(rows, settings, resumed)
    for label, members in study.series.items():
        if note := not_a_sum_note(members):
            warnings.warn(f"{label} is {note}", stacklevel=2)
    return study
