"""`fpsim sweep`."""

from __future__ import annotations

import re
from typing import Any

import click

from fpsim import limits
from fpsim.cli import flags
from fpsim.cli.inputs import import_function
from fpsim.cli.terminal import progress_bar, show
from fpsim.cli.workers import executor_from
from fpsim.data.generators import as_count
from fpsim.errors import FpsimError, InputError, first_line
from fpsim.orders.registry import ORDERS
from fpsim.report.plots import check_plot, plot
from fpsim.report.research import sweep_text
from fpsim.studies.sweeps import sweep


def _order(spec: str) -> Any:
    own = re.fullmatch(r"([\w./]+):[\w.]+", spec)
    return import_function(spec) if own and own[1].lower() not in ORDERS and not spec.endswith(".json") else spec


@click.command("sweep")
@flags.option(
    "-n", multiple=True, metavar="SIZES", help="LOW:HIGH (two a decade), LOW:HIGH:COUNT or a list.  [default: 1e2:1e5]"
)
@flags.option(
    "--order", multiple=True, metavar="ORDER", help="An order, or your own module:function.  [default: sequential]"
)
@flags.option(
    "--format", multiple=True, metavar="NAME", help="The format that operations round in.  [default: binary32]"
)
@flags.option("--rounding", multiple=True, metavar="MODE", help="How each operation rounds.  [default: nearest-even]")
@flags.option("--data", multiple=True, metavar="KIND", help="A generator, such as conditioned:1e12.  [default: normal]")
@flags.option("--runs", default="1", metavar="N", help="Seeds for each combination.")
@flags.option("--data-seed", type=int, metavar="N", help="Fix the data.  [default: each run's own seed]")
@flags.op
@flags.edges
@flags.storage
@flags.device
@flags.option("--csv", metavar="FILE", help="Save rows as they finish, and resume from those already there.")
@flags.workers
@flags.plot
@flags.json
def command(runs: str, jobs: int | None, dask: str | None, as_json: bool, **given: Any) -> None:
    """Measure how error grows, over every combination of the options.

    -n, --order, --format, --rounding and --data may each be repeated.

    \b
    Examples:
      fpsim sweep -n 1e2:1e6 --order sequential --order pairwise --order random --runs 20 --csv out.csv
      fpsim sweep --format fp16 --rounding nearest-even --rounding stochastic --data uniform --runs 5
      fpsim sweep -n 1000 --data conditioned:1e4 --data conditioned:1e8 --order kahan --order neumaier
    """
    picture = given.pop("plot")
    if picture is not None:
        check_plot(picture)
    given["order"] = tuple(map(_order, given["order"]))
    options = {name: value for name, value in given.items() if value != ()}
    with executor_from(jobs, dask) as executor, progress_bar("sweep") as progress:
        try:
            study = sweep(runs=as_count("--runs", runs, limits.RUNS), executor=executor, progress=progress, **options)
        except Exception as error:
            if isinstance(error, FpsimError | MemoryError) or not any(map(callable, given["order"])):
                raise
            raise InputError(f"your function raised {type(error).__name__}: {first_line(error)}") from None
    if picture is not None:
        plot(study, picture)
    show(as_json, study.to_dict, lambda: sweep_text(study))
