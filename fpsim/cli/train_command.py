"""`fpsim train`."""

from __future__ import annotations

from typing import Any

import click

from fpsim import limits
from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.help_sections import Command
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.data.generators import as_count
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.report.pictures.plotting import check_plot, plot
from fpsim.report.training import training_text
from fpsim.studies.training import pair, train


@click.command("train", cls=Command)
@click.argument("file", required=False)
@flags.option(
    "--order", multiple=True, metavar="ORDER", help="The batch sum's order.  [default: sequential, then warp]"
)
@flags.option(
    "--seed", multiple=True, type=int, metavar="N", help="The schedule; two alone compare atomic with itself."
)
@flags.option("--format", multiple=True, metavar="NAME", help="The format of all arithmetic.  [default: binary32]")
@flags.option("--rounding", multiple=True, metavar="MODE", help="How each operation rounds.  [default: nearest-even]")
@flags.edges
@flags.device
@flags.option("--lr", type=float, default=0.5, metavar="RATE", help="The learning rate.")
@flags.option("--steps", default="1000", metavar="N", help="Steps of gradient descent.")
@flags.option("--samples", type=int, default=64, metavar="N", help="Windows in the batch, up to 1024.")
@flags.option("--init-seed", type=int, default=0, metavar="N", help="Picks the initial weights.")
@flags.reading
@flags.plot
@flags.json
def command(file: str | None, as_json: bool, **given: Any) -> None:
    """Train a small temperature forecaster twice from the same weights, and watch the runs part.

    FILE holds daily temperatures in Celsius; without one, a synthetic series is used. Give --order, --seed,
    --format or --rounding twice to make the runs differ in it.

    \b
    Examples:
      fpsim train
      fpsim train --lr 0.02
      fpsim train --order atomic --seed 1 --seed 2
      fpsim train weather.csv --column temp_max --plot gap.png
    """
    if given["plot"] is not None:
        check_plot(given["plot"])
    series = None
    description = "a synthetic series"
    if file is None:
        inputs.refuse_reading_flags(given)
    else:
        loaded = inputs.read_files([file], given)[0]
        series = loaded.source
        description = inputs.describe(file, loaded)
    specs = zip(
        pair("--format", given["format"] or "binary32"),
        pair("--rounding", given["rounding"] or "nearest-even"),
        strict=True,
    )
    arithmetics = [
        Arithmetic(*spec, flush_subnormals=given["flush_subnormals"], saturate=given["saturate"]) for spec in specs
    ]
    options = {name: given[name] for name in ("device", "lr", "samples", "init_seed")}
    options["steps"] = as_count("--steps", given["steps"], limits.TRAINING_STEPS)
    with progress_bar("train") as progress:
        study = train(
            series,
            order=given["order"] or None,
            arithmetic=arithmetics,
            seed=given["seed"] or 0,
            progress=progress,
            **options,
        )
    if given["plot"] is not None:
        plot(study, given["plot"])
    show(as_json, study.to_dict, lambda: training_text(study, description))
