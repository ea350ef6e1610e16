"""The flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Some command compares these when they are repeated, so the others must not quietly keep the last.
_REPEATABLE_ELSEWHERE = ("--format", "--rounding", "--device", "--order", "--data")


def together(*decorators: Decorator) -> Decorator:
    """Several flags as one decorator, listed in the help in this order."""

    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def option(*names: str, help: str, metavar: str | None = None, **settings: Any) -> Decorator:
    if names[0] in _REPEATABLE_ELSEWHERE and not settings.get("multiple"):
        default = settings.pop("default", None)

        def only_one(context: click.Context, parameter: click.Parameter, values: tuple[Any, ...]) -> Any:
            if len(set(values)) > 1:
                raise click.UsageError(f"{context.info_name} takes only one {names[0]}")
            return values[0] if values else default

        help += "" if default is None else f"  [default: {default}]"
        settings |= {"multiple": True, "callback": only_one}
    show_default = settings.get("default") is not None and not settings.get("is_flag")
    return click.option(*names, help=help, metavar=metavar, show_default=show_default, **settings)


def switch(*names: str, help: str) -> Decorator:
    return option(*names, is_flag=True, help=help)


json = switch("--json", "as_json", help="Print JSON instead of text.")
plot = option("--plot", metavar="FILE", help="Also draw a picture: .png, .svg or .pdf.")
seed = option("--seed", type=int, default=0, metavar="N", help="Picks the schedule and the stochastic roundings.")
op = option("--op", type=click.Choice(["sum", "mean"]), default="sum", help="What to compute.")
device = option("--device", default="h100", metavar="NAME", help="The simulated GPU.")
storage = option("--storage", metavar="NAME", help="The inputs' format, if not the arithmetic's.")
edges = together(
    switch("--flush-subnormals", help="Treat subnormal operands and results as zero."),
    switch("--saturate", help="Give the largest finite number instead of an infinity."),
)
rounding = option("--rounding", default="nearest-even", metavar="MODE", help="How each operation rounds.")
formats = together(
    option("--format", metavar="NAME", help="The format that operations round in.  [default: the file's, or binary32]"),
    rounding,
    edges,
    storage,
    option("--result-format", metavar="NAME", help="Round the answer once more, into this format."),
)
orders = together(
    option(
        "--order",
        multiple=True,
        metavar="ORDER",
        help="name[:key=value,...] or tree.json; repeat for a table.  [default: sequential]",
    ),
    option("--device", multiple=True, metavar="NAME", help="The simulated GPU; repeat for a table.  [default: h100]"),
    seed,
    option("--runs", metavar="N", help="Run this many seeds, from --seed upward, and show the spread."),
)
generated = together(
    option("--data", metavar="KIND", help="Generate the input; see `fpsim list generators`.  [default: normal]"),
    option("--data-seed", type=int, metavar="N", help="The generated data's seed.  [default: 0]"),
)
reading = together(
    option("--column", multiple=True, metavar="NAME", help="A column by name or by number from 0, or 'all'."),
    option("--key", multiple=True, metavar="NAME", help="The array to take from .npz, safetensors or JSON."),
    option(
        "--raw", multiple=True, metavar="FORMAT[@RxC]", help="The file is bare little-endian values of this format."
    ),
    option(
        "--delimiter",
        type=click.Choice(["comma", "semicolon", "tab", "pipe", "space", "none", ",", ";", "|"]),
        metavar="NAME",
        help="comma, semicolon, tab, pipe, space or none.",
    ),
    option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark."),
    option("--missing", type=click.Choice(["skip", "zero", "nan"]), help="What to do with an empty cell."),
    option(
        "--comments", type=click.Choice(["skip", "none"]), help="Whether lines that start with # or % are comments."
    ),
    option("--skip-rows", type=click.IntRange(min=0), metavar="N", help="Ignore the first N lines."),
    option("--skip-footer", type=click.IntRange(min=0), metavar="N", help="Ignore the last N lines."),
)
workers = together(
    option("--jobs", type=click.IntRange(1, 1024), metavar="N", help="Use N processes."),
    option("--dask", metavar="ADDRESS", help="Use the Dask cluster whose scheduler is at ADDRESS."),
)
