"""`fpsim sweep`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Container
from typing import Any

from fpsim.cli.shared import flags, operation_flags
from fpsim.cli.shared.executors import executor_from
from fpsim.cli.shared.inputs import import_function
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.data.generators import GENERATORS
from fpsim.errors import FpsimError, InputError, first_line
from fpsim.orders.registry import ORDERS
from fpsim.report.pictures.plotting import plot
from fpsim.report.sweeps import sweep_text
from fpsim.studies.sweeps import sweep

# The arguments of `sweep` itself, which are not an operation's options.
_OWN_ARGUMENTS = frozenset(inspect.signature(sweep).parameters)


def _name_or_function(spec: str, names: Container[str]) -> Any:
    """The function that `module:function` names, unless that is one of `names` with its options."""
    own = re.fullmatch(r"([\w./-]+):[^\W\d][\w.]*", spec)
    known = own is None or own[1].lower().replace("_", "-") in names or spec.endswith(".json")
    return spec if known else import_function(spec)


@flags.command("sweep")
@flags.repeated("-n", "SIZES", "LOW:HIGH (two a decade), LOW:HIGH:COUNT or a list.  [default: 1e2:1e5]")
@flags.repeated("--order", "ORDER", "An order, or your own module:function.  [default: sequential]")
@flags.repeated("--format", "NAME", "The format that operations round in.  [default: binary32]")
@flags.repeated("--rounding", "MODE", "How each operation rounds.  [default: nearest-even]")
@flags.repeated("--data", "KIND", "A generator, or your module:function.  [default: normal]")
@flags.runs("Seeds for each combination.", default="1")
@flags.option("--data-seed", type=int, metavar="N", help="Fix the data.  [default: each run's own seed]")
@flags.option("--op", default="sum", metavar="OP", help="An operation, such as dot, or your own module:function.")
@operation_flags.declared
@flags.edges
@flags.repeated("--storage", "NAME", "The inputs' format, if not the arithmetic's.")
@flags.result_format
@flags.repeated("--device", "NAME", "The simulated GPU.  [default: h100]")
@flags.option("--csv", metavar="FILE", help="Save rows as they finish, and resume from those already there.")
@flags.workers
@flags.plot
@flags.json
def command(jobs: int | None, dask: str | None, as_json: bool, **given: Any) -> None:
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
            study = sweep(executor=executor, progress=progress, **options)
        except Exception as error:
            if isinstance(error, FpsimError | MemoryError) or not runs_own_code:
                raise
            raise InputError(f"your function raised {type(error).__name__}: {first_line(error)}") from None
    if given["plot"] is not None:
        plot(study, given["plot"])
    show(as_json, study.to_dict, lambda: sweep_text(study))
