"""Run one input under every order and device that the flags name. `reduce`, `matmul` and `evaluate` share this."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fpsim import files, limits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source, value_format
from fpsim.cli.shared.executors import executor_from
from fpsim.cli.shared.inputs import OptionValues, arithmetic_from
from fpsim.cli.shared.terminal import progress_bar
from fpsim.compute.operations.program import Program
from fpsim.compute.operations.registry import operation_class, result_shape
from fpsim.compute.programs.reference import PRECISE_BITS, check_precise, reference_bits
from fpsim.compute.reductions import REDUCTIONS, matmul
from fpsim.compute.result import Result, operation_of
from fpsim.compute.settings import default_storage
from fpsim.data.generators import as_count
from fpsim.errors import InputError
from fpsim.gpu.devices import as_device
from fpsim.ieee.formats import BINARY16
from fpsim.orders.base import check_length
from fpsim.orders.registry import as_order
from fpsim.report.pictures.plotting import check_plot
from fpsim.report.results.result_sets import Study
from fpsim.studies.ensembles import Ensemble, ensemble
from fpsim.verify.backends.real_results import real_outputs, real_torch_outputs


def check_flags(flags: OptionValues) -> None:
    """Refuse a mistyped name now, not after reading a large file."""
    arithmetic_from(flags, [])
    for order in flags["order"]:
        as_order(order)
    for device in flags["device"]:
        as_device(device)
    if flags["runs"] is not None and not as_count("--runs", flags["runs"], limits.RUNS):
        raise InputError("--runs must be at least 1")
    if flags["plot"] is not None:
        check_plot(flags["plot"])


def check_output(output: str | None, paths: Sequence[str], flags: OptionValues, what: str) -> None:
    """Refuse an --output that cannot be saved, before any work."""
    if output is None:
        return
    if os.path.splitext(output)[1].lower() not in (".npy", ""):
        raise InputError(f"--output writes NumPy's .npy format, and {output} is named as something else")
    files.check_writable(output, files.NPY, [*paths, *filter(None, map(flags.get, ("mask", "add_mask")))])
    if max(len(flags["order"]), len(flags["device"])) > 1:
        raise InputError(f"--output saves one {what}, so give one --order and one --device")


def save_output(output: str | None, result: Result) -> None:
    if output is not None:
        with files.replacing(output, files.NPY) as stream:
            np.save(stream, np.asarray(result.value, dtype=np.float16 if result.format == BINARY16 else None))


def check_sizes(op: Any, inputs: Sequence[Any], flags: OptionValues, as_json: bool, **options: Any) -> None:
    """Refuse from the shapes alone what the report could not hold, before any input is generated."""
    shapes = [x.values.shape if isinstance(x, Source) else x.shape for x in inputs]
    shape = result_shape(op, *shapes, **options)
    outputs = 0 if shape is None else math.prod(shape)
    limits.check("outputs to compare with exact results", outputs, limits.EXACT_RESULTS)
    if as_json:
        results = max(len(flags["order"]), 1) * max(len(flags["device"]), 1)
        limits.check("outputs for --json", outputs * results, limits.JSON_OUTPUTS)
    arithmetic = arithmetic_from(flags, [x for x in inputs if isinstance(x, Source)])
    if operation_class(op) in REDUCTIONS.values():
        for order in flags["order"]:
            check_length(as_order(order), math.prod(shapes[0]) // max(outputs, 1), arithmetic)
    if issubclass(operation_class(op), Program):
        named = [value_format(flags[key]) for key in ("storage", "result_format") if flags[key] is not None]
        sizes = [math.prod(each) for each in shapes]
        limits.check("elements in an input of this operation", max(sizes), limits.PROGRAM_ELEMENTS)
        if reference_bits([arithmetic.format, *named], sum(sizes)) == PRECISE_BITS:
            check_precise(outputs, *sizes)


def run_study(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    description: str,
    flags: OptionValues,
    runs: int | None,
    leading: tuple[Any, ...] = (),
    /,
    **options: Any,
) -> Study:
    """`inputs` are sources, or specifications of them, which is what workers are sent. `runs` is a default.

    `leading` are the arguments that `function` takes before the inputs.
    """
    sources: list[Source] = [as_source(item) for item in inputs]
    count = runs if flags["runs"] is None else as_count("--runs", flags["runs"], limits.RUNS)
    storage = flags["storage"]
    if storage is None and flags["format"] is None:
        # A table has one arithmetic, so if a tensor core is in it, every order adds in binary32.
        factors = sources[:2] if leading[:1] in (("dot",), ("matmul",)) else sources
        storage = next(filter(None, (default_storage(as_order(order), factors) for order in flags["order"])), None)
    arithmetic = arithmetic_from({**flags, "storage": storage}, sources)
    options |= {"arithmetic": arithmetic, "storage": storage, "result_format": flags["result_format"]}
    results = []
    seed = flags["seed"]
    ensembles: list[Ensemble | None] = []
    with executor_from(flags["jobs"], flags["dask"]) as executor:
        for order, device in itertools.product(flags["order"] or ["sequential"], flags["device"] or ["h100"]):
            options |= {"order": order, "device": device}
            with progress_bar(order) as progress:
                if count is None:
                    ensembles.append(None)
                    results.append(
                        function(
                            *leading,
                            *sources,
                            seed=seed,
                            **options,
                            **({"progress": progress} if function is matmul else {}),
                        )
                    )
                    continue
                given = sources if executor is None else inputs
                members = ensemble(
                    function,
                    *leading,
                    *given,
                    seeds=range(seed, seed + count),
                    executor=executor,
                    progress=progress,
                    **options,
                )
                ensembles.append(members)
                results.append(members.first)
    # A library is asked only for what it has a function for.
    comparable = not leading or (operation_of(results[0]).numpy_name is not None and len(sources) <= 2)
    real = [*real_outputs(results[0], sources), *real_torch_outputs(results, sources[0])] if comparable else []
    return Study(description, results, ensembles, real)
