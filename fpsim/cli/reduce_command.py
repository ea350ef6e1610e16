"""`fpsim reduce`."""

from __future__ import annotations

from typing import Any

import click

from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.simulating import simulate
from fpsim.cli.shared.typed_numbers import gathered
from fpsim.errors import InputError


@flags.command("reduce")
@click.argument("words", nargs=-1, metavar="[FILE | NUMBER...]")
@flags.orders
@flags.option("--op", type=click.Choice(["sum", "mean"]), default="sum", help="What to compute.")
@flags.option("--axis", type=int, metavar="N", help="Sum along this axis of a matrix.")
@flags.switch("--steps", help="Show the additions as they happen, with their values and errors.")
@flags.switch("--why", help="Trace the error to single additions.")
@flags.formats
@flags.generated
@flags.option("-n", metavar="COUNT", help="How many values to generate, such as 1e6 or 100x50.  [default: 10000]")
@flags.reading
@flags.workers
@flags.plot
@flags.json
def command(words: tuple[str, ...], op: str, axis: int | None, **given: Any) -> None:
    """Sum values in a CPU's, a GPU's or a library's order, and see the error.

    The result is compared with the exact sum, and with real NumPy and CuPy. FILE may be .npy, .npz,
    safetensors, raw binary, JSON, text, CSV, a pasted array, or - for standard input. Or type the numbers. With
    neither, the values are generated. `fpsim list orders` describes the orders.

    \b
    Examples:
      fpsim reduce --order random --seed 3
      fpsim reduce --order random --seed 3 -n 100 --steps
      fpsim reduce 1e8 1 -1e8 --steps
      fpsim reduce --order random --runs 1000
      fpsim reduce --order numpy --order cupy --order torch
      fpsim reduce --data const:0.1 -n 1e5 --format fp16 --why
      fpsim reduce data.csv --column price --order atomic --order binned
    """
    if len(paths := gathered(words)) > 1:
        raise InputError(f"reduce takes one file or one list of numbers, and got {len(paths)} inputs")
    shape = inputs.parse_shape("-n", "10000" if given["n"] is None else given["n"])
    options = {} if axis is None else {"axis": axis}
    simulate(op, paths, [shape], given, options, seeded_table=True)
