"""The body of `reduce`, `matmul` and `evaluate`, which differ only in their flags.

`simulate` reads or generates the inputs, runs the operation under every --order and --device, and reports.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fpsim import limits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source, value_format
from fpsim.cli.shared import inputs
from fpsim.cli.shared.executors import executor_from
from fpsim.cli.shared.inputs import OptionValues
from fpsim.cli.shared.outputs import check_output, save_array
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.compute.bounds import checked_confidence
from fpsim.compute.evaluation import evaluate
from fpsim.compute.operations.base import Shape
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.program import Program
from fpsim.compute.operations.registry import operation_class, prepare, result_shape
from fpsim.compute.programs.reference import PRECISE_BITS, check_precise, reference_bits
from fpsim.compute.pytrees import returns_pytree
from fpsim.compute.reductions import REDUCTIONS
from fpsim.compute.result import operation_of, solve
from fpsim.compute.settings import default_storage
from fpsim.errors import InputError
from fpsim.gpu.devices import as_device
from fpsim.ieee.formats import BINARY16
from fpsim.orders.base import check_length
from fpsim.orders.registry import as_order
from fpsim.report.formatting import extents, listed
from fpsim.report.pictures.plotting import plot
from fpsim.report.results.reports import report_text
from fpsim.report.results.result_sets import ResultSet
from fpsim.studies.ensembles import ensemble
from fpsim.verify.backends.real_results import real_outputs, real_torch_outputs

# A table counts each order's distinct results over this many seeds, or fewer once that is too many terms.
_TABLE_RUNS = 20
_TABLE_TERMS = 20_000_000


def _cases(given: OptionValues) -> list[tuple[str, str]]:
    """Every order on every device. More than one make a table."""
    return list(itertools.product(given["order"] or ["sequential"], given["device"] or ["h100"]))


def _check_flags(paths: Sequence[str], given: OptionValues) -> None:
    """Refuse a mistyped name now, not after reading a large file."""
    inputs.arithmetic_from(given, [])
    for order, device in _cases(given):
        as_order(order)
        as_device(device)
    if given.get("steps"):
        from fpsim.compute.steps import check_order

        for order in given["order"]:
            check_order(as_order(order))
    checked_confidence(given["confidence"])
    check_output(given, paths)
    if given.get("output") is not None and len(_cases(given)) > 1:
        raise InputError("--output saves one result, so give one --order and one --device")


def _counted(*shapes: Shape) -> str:
    return listed([extents(shape) for shape in shapes]) + (" value" if shapes in (((),), ((1,),)) else " values")


def _read(op: Any, paths: Sequence[str], given: OptionValues, axis: Any) -> tuple[list[Any], str]:
    inputs.refuse_unused(given, ("data", "data_seed", "n", "shape"), "is for generated data, and an input is given")
    loaded = inputs.read_operands(op, paths, given, axis)
    sources = [each.source for each in loaded]
    origins = map(inputs.describe, paths, loaded)
    return sources, listed([f"{_counted(x.values.shape)} from {at}" for x, at in zip(sources, origins, strict=True)])


def _generated(shapes: Sequence[Shape], given: OptionValues) -> tuple[list[Any], str]:
    """Only specifications of the data, which are small enough to send to workers."""
    inputs.refuse_reading_flags(given)
    arrays = [inputs.generated(given, shape, offset) for offset, shape in enumerate(shapes)]
    return arrays, f"{_counted(*shapes)} generated as {arrays[0].data} (data seed {arrays[0].seed})"


def _check_sizes(op: Any, arrays: Sequence[Any], given: OptionValues, options: dict[str, Any]) -> None:
    """Refuse from the shapes alone what the report could not hold, before any input is generated."""
    shapes = [x.values.shape if isinstance(x, Source) else x.shape for x in arrays]
    shape = result_shape(op, *shapes, **options)
    outputs = 0 if shape is None else math.prod(shape)
    limits.check("outputs to compare with exact results", outputs, limits.EXACT_RESULTS)
    if given.get("steps") and shape != ():
        raise InputError("--steps shows a single sum, and --axis makes several")
    for flag in ("why", "steps"):
        if given.get(flag) and shape == ():
            limits.check(f"terms for --{flag}", math.prod(shapes[0]), limits.TREE_LEAVES)
    if given["as_json"]:
        limits.check("outputs for --json", outputs * len(_cases(given)), limits.JSON_OUTPUTS)
    arithmetic = inputs.arithmetic_from(given, [x for x in arrays if isinstance(x, Source)])
    if operation_class(op) in REDUCTIONS.values():
        for order in given["order"]:
            check_length(as_order(order), math.prod(shapes[0]) // max(outputs, 1), arithmetic)
    if issubclass(operation_class(op), Program):
        named = [value_format(given[key]) for key in ("storage", "result_format") if given[key] is not None]
        sizes = [math.prod(each) for each in shapes]
        limits.check("elements in an input of this operation", max(sizes), limits.PROGRAM_ELEMENTS)
        if reference_bits([arithmetic.format, *named], sum(sizes)) == PRECISE_BITS:
            check_precise(outputs, *sizes)


def _formats(op: Any, sources: Sequence[Source], given: OptionValues) -> dict[str, Any]:
    storage = given["storage"]
    if storage is None and given["format"] is None:
        # A table has one arithmetic, so if a tensor core is in it, every order adds in binary32.
        factors = sources[:2] if issubclass(operation_class(op), Dot) else sources
        storage = next(filter(None, (default_storage(as_order(order), factors) for order in given["order"])), None)
    arithmetic = inputs.arithmetic_from({**given, "storage": storage}, sources)
    return {"arithmetic": arithmetic, "storage": storage, "result_format": given["result_format"]}


def _run(op: Any, arrays: Sequence[Any], description: str, given: OptionValues, options: dict[str, Any]) -> ResultSet:
    sources = [as_source(item) for item in arrays]
    options = options | _formats(op, sources, given)
    seed, runs = given["seed"], given["runs"]
    if callable(op) and returns_pytree(prepare(op, *sources, **options)):
        raise InputError("a command takes a function that returns one array: for a pytree, call fpsim.evaluate")
    results, ensembles = [], []
    with executor_from(given["jobs"], given["dask"]) as executor:
        for order, device in _cases(given):
            options |= {"order": order, "device": device}
            with progress_bar(order) as progress:
                if runs is None:
                    results.append(solve(prepare(op, *sources, **options), seed, progress))
                else:
                    sent = sources if executor is None else arrays
                    options |= {"seeds": range(seed, seed + runs), "executor": executor, "progress": progress}
                    ensembles.append(ensemble(evaluate, op, *sent, **options))
                    results.append(ensembles[-1].first)
    # A library is asked only for what it has a function for.
    comparable = operation_of(results[0]).numpy_name is not None and len(sources) <= 2
    real = [*real_outputs(results[0], sources), *real_torch_outputs(results, sources[0])] if comparable else []
    why = [result.why for result in results] if given.get("why") else []
    return ResultSet(description, results, ensembles, real, why, bool(given.get("steps")), given["confidence"])


def _pictured(found: ResultSet) -> Sequence[Any]:
    if found.steps:
        return [result.steps for result in found.results]
    return found.ensembles if found.ensembles and not np.ndim(found.results[0].value) else found.results


def simulate(
    op: Any,
    paths: Sequence[str],
    shapes: Sequence[Shape],
    given: OptionValues,
    options: dict[str, Any],
    *,
    seeded_table: bool = False,
) -> None:
    """Run `op` with its `options` on the files at `paths`, or else on generated arrays of these `shapes`, and report.

    With `seeded_table`, a table tries several seeds even without --runs, to count each order's distinct results.
    """
    _check_flags(paths, given)
    arrays, description = _read(op, paths, given, options.get("axis")) if paths else _generated(shapes, given)
    _check_sizes(op, arrays, given, options)
    if seeded_table and given["runs"] is None and len(_cases(given)) > 1:
        terms = arrays[0].values.size if paths else math.prod(shapes[0])
        given = {**given, "runs": min(max(_TABLE_TERMS // max(terms, 1), 2), _TABLE_RUNS)}
    found = _run(op, arrays, description, given, options)
    first = found.results[0]
    if given.get("output") is not None:
        save_array(given["output"], np.asarray(first.value, np.float16 if first.format == BINARY16 else None))
    if given["plot"] is not None:
        plot(_pictured(found), given["plot"])
    show(given["as_json"], found.to_dict, lambda: report_text(found))
