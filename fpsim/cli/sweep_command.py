"""`fpsim sweep`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container
from typing import Any

import click

from fpsim import limits
from fpsim.cli.shared import flags, operation_flags
from fpsim.cli.shared.executors import executor_from
from fpsim.cli.shared.help_sections import Command
from fpsim.cli.shared.inputs import import_function
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.data.generators import GENERATORS, as_count
from fpsim.errors import FpsimError, InputError, first_line
from fpsim.orders.registry import ORDERS
from fpsim.report.pictures.plotting import check_plot, plot
from fpsim.report.sweeps import sweep_text
from fpsim.studies.sweeps import sweep

# The arguments of `sweep` itself, which are not an operation's options.
_OWN_ARGUMENTS = frozenset(inspect.signature(sweep).parameters)


def _name_or_function(spec: str, names: Container[str]) -> Any:
    """The function that `module:function` names, unless that is one of `names` with its options."""
    own = re.fullmatch(r"([\w./-]+):[^\W\d][\w.]*", spec)
    known = own is None or own[1].lower().replace("_", "-") in names or spec.endswith(".json")
    return spec if known else import_function(spec)


@click.command("sweep", cls=Command)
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
@flags.option("--data", multiple=True, metavar="KIND", help="A generator, or your module:function.  [default: normal]")
@flags.option("--runs", default="1", metavar="N", help="Seeds for each combination.")
@flags.option("--data-seed", type=int, metavar="N", help="Fix the data.  [default: each run's own seed]")
@flags.option("--op", default="sum", metavar="OP", help="An operation, such as dot, or your own module:function.")
@operation_flags.flags_for_options
@flags.edges
@flags.option("--storage", multiple=True, metavar="NAME", help="The inputs' format, if not the arithmetic's.")
@flags.option("--result-format", metavar="NAME", help="Round the answer once more, into this format.")
@flags.option("--device", multiple=True, metavar="NAME", help="The simulated GPU.  [default: h100]")
@flags.option("--csv", metavar="FILE", help="Save rows as they finish, and resume from those already there.")
@flags.workers
@flags.plot
@flags.json
def command(runs: str, jobs: int | None, dask: str | None, as_json: bool, **given: Any) -> None:
    """Measure how error grows with size, for every combination of orders, formats and data.

    -n, --order, --format, --rounding, --data, --storage and --device may each be repeated.

    \b
    Examples:
      fpsim sweep -n 1e2:1e6 --order sequential --order pairwise --order random --runs 20 --csv out.csv
      fpsim sweep --format fp16 --rounding nearest-even --rounding stochastic --data uniform --runs 5
      fpsim sweep -n 1000 --data conditioned:1e4 --data conditioned:1e8 --order kahan --order neumaier
      fpsim sweep --op dot --no-fma --data uniform --data uniform:low=-1,high=1 --runs 10 --plot dot.png
      fpsim sweep -n 16:4096 --op matmul --order tensor-core --storage fp16 --device v100 --device h100
    """
    picture = given.pop("plot")
    if picture is not None:
        check_plot(picture)
    given["order"] = tuple(_name_or_function(spec, ORDERS) for spec in given["order"])
    given["data"] = tuple(_name_or_function(spec, GENERATORS) for spec in given["data"])
    given["op"] = _name_or_function(given["op"], ())
    runs_own_code = any(map(callable, [*given["order"], *given["data"], given["op"]]))
    options = operation_flags.options_from(given)
    if taken := sorted(options.keys() & _OWN_ARGUMENTS):
        raise InputError(f"--option cannot set {taken[0]}, which is the sweep's own")
    options |= {name: given[name] for name in (*_OWN_ARGUMENTS, "result_format") if given.get(name) not in (None, ())}
    with executor_from(jobs, dask) as executor, progress_bar("sweep") as progress:
        try:
            study = sweep(runs=as_count("--runs", runs, limits.RUNS), executor=executor, progress=progress, **options)
        except Exception as error:
            if isinstance(error, FpsimError | MemoryError) or not runs_own_code:
                raise
            raise InputError(f"your function raised {type(error).__name__}: {first_line(error)}") from None
    if picture is not None:
        plot(study, picture)
    show(as_json, study.to_dict, lambda: sweep_text(study))
