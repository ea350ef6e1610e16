"""`--help` in sections: a command's own flags first, and then the kinds that several commands share."""

from __future__ import annotations

import click

_OWN = "Options"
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


class Command(click.Command):
    """A command whose help lists its flags by kind."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        own = {flag.opts[0]: row for flag in flags if (row := flag.get_help_record(ctx))}
        shared = {}
        for title, members in _SECTIONS.items():
            present = [name for name in own if name in members.split()]
            if len(present) >= _FEWEST:
                shared[title] = [own.pop(name) for name in present]
        for title, rows in {_OWN: list(own.values()), **shared}.items():
            with formatter.section(title):
                formatter.write_dl(rows)
