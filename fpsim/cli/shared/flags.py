"""The flags that several commands share, and the sections in which `--help` lists them."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

import click

from fpsim import limits
from fpsim.errors import InputError
from fpsim.report.pictures.plotting import check_plot

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
# Some commands take several of these. The others refuse a second one, where click would quietly keep the last.
_REPEATABLE_ELSEWHERE = ("--format", "--rounding", "--device", "--order", "--data")
_SECTIONS = {
    "Arithmetic": "--format --rounding --flush-subnormals --saturate --storage --result-format",
    "Generated input": "--data --data-seed -n --shape",
    "Compiling": "--define --include --compiler-option",
    "The operation's own options": "--axis --ddof --eps --stride --padding --dilation --groups --mask --add-mask "
    "--causal --scale --no-fma --option",
    "How to read a file": "--column --key --raw --delimiter --decimal --missing --comments --skip-rows --skip-footer",
}
# Fewer flags than this are easier to find among the command's own.
_FEWEST = 3
# The start of a negative number or expression: -1e8, -.5, -inf, -pi, -(1 + 2), -tanh(1). No flag looks like one.
_NEGATIVE = re.compile(r"-+[\d.( +]|-+(?:inf|infinity|nan|pi|e)\b|-[a-z]\w*[.(]", re.IGNORECASE)


class Command(click.Command):
    """A command whose arguments may be negative numbers, and whose help lists its flags by kind."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click takes a word that starts with a minus for a flag, unless it follows "--". So arguments move there."""
        if not ctx.allow_interspersed_args:  # The words belong to a script.
            return super().parse_args(ctx, args)
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        values = {name: 0 if each.is_flag else each.nargs for each in options for name in each.opts}
        flags: list[str] = []
        arguments: list[str] = []
        words = iter(args)
        for word in words:
            if word == "--":
                arguments += words
            elif word == "-" or not word.startswith("-") or _NEGATIVE.match(word):
                arguments.append(word)
            else:
                flags += [word, *(own := list(islice(words, values.get(word, 0))))]
                if len(own) < values.get(word, 0):
                    return super().parse_args(ctx, flags)  # It says which flag lacks its value.
        return super().parse_args(ctx, [*flags, "--", *arguments])

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own = {flag.opts[0]: row for flag in flags if (row := flag.get_help_record(ctx))}
        shared = {}
        for title, members in _SECTIONS.items():
            present = [name for name in own if name in members.split()]
            if len(present) >= _FEWEST:
                shared[title] = [own.pop(name) for name in present]
        for title, rows in {"Options": list(own.values()), **shared}.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def command(name: str, **settings: Any) -> Callable[[Callable[..., Any]], Command]:
    return click.command(name, cls=Command, **settings)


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


def repeated(name: str, metavar: str, help: str, *names: str, **settings: Any) -> Decorator:
    """A flag that may be given several times."""
    return option(name, *names, multiple=True, metavar=metavar, help=help, **settings)


def switch(*names: str, help: str) -> Decorator:
    return option(*names, is_flag=True, help=help)


def count(name: str, limit: int, *, zero: bool = True, metavar: str = "N", **settings: Any) -> Decorator:
    """A whole number up to `limit`, which may be written like 1e6."""

    def parsed(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
        from fpsim.data.generators import as_count  # It needs NumPy, which `fpsim explain` starts without.

        number = None if text is None else as_count(name, text, limit)
        if number == 0 and not zero:
            raise InputError(f"{name} must be at least 1")
        return number

    return option(name, metavar=metavar, callback=parsed, **settings)


def runs(help: str = "Run this many seeds, from --seed upward, and show the spread.", **settings: Any) -> Decorator:
    return count("--runs", limits.RUNS, zero=False, help=help, **settings)


def _picture_path(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    if path is not None:
        check_plot(path)
    return path


json = switch("--json", "as_json", help="Print JSON instead of text.")
plot = option("--plot", metavar="FILE", callback=_picture_path, help="Also draw a picture: .png, .svg or .pdf.")
seed = option("--seed", type=int, default=0, metavar="N", help="Picks the schedule and the stochastic roundings.")
device = option("--device", default="h100", metavar="NAME", help="The simulated GPU.")
result_format = option("--result-format", metavar="NAME", help="Round the answer once more, into this format.")
edges = together(
    switch("--flush-subnormals", help="Treat subnormal operands and results as zero."),
    switch("--saturate", help="Give the largest finite number instead of an infinity."),
)
rounding = option("--rounding", default="nearest-even", metavar="MODE", help="How each operation rounds.")
formats = together(
    option("--format", metavar="NAME", help="The format that operations round in.  [default: the file's, or binary32]"),
    rounding,
    edges,
    option("--storage", metavar="NAME", help="The inputs' format, if not the arithmetic's."),
    result_format,
)
orders = together(
    repeated("--order", "ORDER", "name[:key=value,...] or tree.json; repeat for a table.  [default: sequential]"),
    repeated("--device", "NAME", "The simulated GPU; repeat for a table.  [default: h100]"),
    seed,
    runs(),
    option("--confidence", type=float, default=0.99, metavar="P", help="How often the probabilistic bound must hold."),
)
generated = together(
    option("--data", metavar="KIND", help="Generate the input; see `fpsim list generators`.  [default: normal]"),
    option("--data-seed", type=int, metavar="N", help="The generated data's seed.  [default: 0]"),
)
reading = together(
    repeated("--column", "NAME", "A column by name or by number from 0, or 'all'."),
    repeated("--key", "NAME", "The array to take from .npz, safetensors or JSON."),
    repeated("--raw", "FORMAT[@RxC]", "The file is bare little-endian values of this format."),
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
