"""`fpsim reduce`."""

from __future__ import annotations

from typing import Any

import click
import numpy as np

from fpsim import limits
from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.help_sections import Command
from fpsim.cli.shared.simulating import check_flags, check_sizes, run_study
from fpsim.cli.shared.terminal import show
from fpsim.compute.reductions import reduce
from fpsim.data.generators import as_count
from fpsim.report.formatting import plural
from fpsim.report.pictures.plotting import plot
from fpsim.report.results.single_value import reduction_text

# A table counts each order's distinct results over this many seeds, or fewer once that is too many terms.
TABLE_RUNS = 20
TABLE_TERMS = 20_000_000


@click.command("reduce", cls=Command)
@click.argument("file", required=False)
@flags.orders
@flags.op
@flags.option("--axis", type=int, metavar="N", help="Sum along this axis of a matrix.")
@flags.switch("--why", help="Trace the error to single additions.")
@flags.formats
@flags.generated
@flags.option("-n", metavar="COUNT", help="How many values to generate, such as 1e6 or 100x50.  [default: 10000]")
@flags.reading
@flags.workers
@flags.plot
@flags.json
def command(file: str | None, op: str, axis: int | None, why: bool, as_json: bool, **given: Any) -> None:
    """Sum values in a CPU's, a GPU's or a library's order, and see the error.

    The result is compared with the exact sum, and with real NumPy and CuPy. FILE may be .npy, .npz,
    safetensors, raw binary, JSON, text, CSV, a pasted array, or - for standard input. With no FILE, the values are
    generated. `fpsim list orders` describes the orders.

    \b
    Examples:
      fpsim reduce --order random --seed 3
      fpsim reduce --order random --runs 1000
      fpsim reduce --order numpy --order cupy --order torch
      fpsim reduce --data const:0.1 -n 1e5 --format fp16 --why
      fpsim reduce data.csv --column price --order atomic --order binned
    """
    check_flags(given)
    values: Any
    if file is None:
        inputs.refuse_reading_flags(given)
        shape = tuple(
            as_count("-n", size, limits.ELEMENTS) for size in ("10000" if given["n"] is None else given["n"]).split("x")
        )
        values = inputs.generated(given, shape)
        origin = f"generated as {values.data} (data seed {values.seed})"
    else:
        inputs.refuse_unused(given, ("data", "data_seed", "n"), "is for generated data, and a file is given")
        loaded = inputs.read_files([file], given, table=axis is not None)[0]
        values = loaded.source
        shape = loaded.source.values.shape
        origin = f"from {inputs.describe(file, loaded)}"
    size = int(np.prod(shape, dtype=object))
    if why and axis is None:
        limits.check("terms for --why", size, limits.TREE_LEAVES)
    check_sizes(op, [values], given, as_json, axis=axis)
    counted = plural(size, "value") if len(shape) < 2 else f"{' x '.join(f'{n:,}' for n in shape)} values"
    table = max(len(given["order"]), len(given["device"])) > 1
    runs = min(max(TABLE_TERMS // max(size, 1), 2), TABLE_RUNS) if table else None
    study = run_study(reduce, [values], f"{counted} {origin}", given, runs, op=op, axis=axis)
    reasons = [result.why for result in study.results] if why else []
    if given["plot"] is not None:
        spread = study.ensembles[0] is not None and np.ndim(study.results[0].value) == 0
        plot(study.ensembles if spread else study.results, given["plot"])

    def document() -> dict[str, Any]:
        whole = study.to_dict()
        for part, reason in zip(whole.get("results", ()), reasons, strict=False):
            part["why"] = reason.to_dict()
        return {**whole, "why": reasons[0].to_dict()} if reasons else whole

    show(as_json, document, lambda: reduction_text(study, why))
