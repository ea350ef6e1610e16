"""`fpsim train`."""

from __future__ import annotations

from typing import Any

import click

from fpsim import limits
from fpsim.cli.shared import flags, inputs
from fpsim.cli.shared.terminal import progress_bar, show
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.report.pictures.plotting import plot
from fpsim.report.training import training_text
from fpsim.studies.training import pair, train


@flags.command("train")
@click.argument("file", required=False)
@flags.repeated("--order", "ORDER", "The batch sum's order.  [default: sequential, then warp]")
@flags.repeated("--seed", "N", "The schedule; two alone compare atomic with itself.", type=int)
@flags.repeated("--format", "NAME", "The format of all arithmetic.  [default: binary32]")
@flags.repeated("--rounding", "MODE", "How each operation rounds.  [default: nearest-even]")
@flags.edges
@flags.device
@flags.option("--lr", type=float, default=0.5, metavar="RATE", help="The learning rate.")
@flags.count("--steps", limits.TRAINING_STEPS, zero=False, default="1000", help="Steps of gradient descent.")
@flags.option("--samples", type=int, default=64, metavar="N", help="Windows in the batch, up to 1024.")
@flags.option("--init-seed", type=int, default=0, metavar="N", help="Picks the initial weights.")
@flags.reading
@flags.plot
@flags.json
def command(file: str | None, as_json: bool, **given: Any) -> None:
    """Train a small temperature forecaster twice from the same weights, and watch the runs diverge.

    FILE holds daily temperatures in Celsius; without one, a synthetic series is used. Give --order, --seed,
    --format or --rounding twice to make the runs differ in it.

    \b
    Examples:
      fpsim train
      fpsim train --lr 0.02
      fpsim train --order atomic --seed 1 --seed 2
      fpsim train weather.csv --column temp_max --plot gap.png
    """
    series = description = None
    if file is None:
        inputs.refuse_reading_flags(given)
    else:
        (loaded,) = inputs.read_files([file], given)
        series, description = loaded.source, inputs.describe(file, loaded)
    formats = pair("--format", given["format"] or "binary32")
    roundings = pair("--rounding", given["rounding"] or "nearest-even")
    edges = {name: given[name] for name in ("flush_subnormals", "saturate")}
    arithmetics = [Arithmetic(*spec, **edges) for spec in zip(formats, roundings, strict=True)]
    options = {name: given[name] for name in ("device", "lr", "steps", "samples", "init_seed")}
    options |= {name: given[name] for name in ("order", "seed") if given[name]}
    with progress_bar("train") as progress:
        training = train(series, arithmetic=arithmetics, progress=progress, **options)
    if given["plot"] is not None:
        plot(training, given["plot"])
    show(as_json, training.to_dict, lambda: training_text(training, description))
