"""`fpsim explain`."""

from __future__ import annotations

import re
from typing import Any

import click

from fpsim.cli import flags
from fpsim.cli.terminal import show
from fpsim.explaining.explanation import Explanation, explain
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.report.explanations import comparison_text, explanation_text


def _comparison(explanations: list[Explanation]) -> dict[str, Any]:
    documents = [each.to_dict() for each in explanations]
    return {**documents[0], "results": documents}


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click would find the flag -h inside a word such as -tanh(1), unless a space comes first."""
        return super().parse_args(ctx, [f" {word}" if re.match("-[^-].*h", word) else word for word in args])


# Unknown options pass through, so that a negative number needs no "--".
@click.command("explain", cls=_Command, context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, metavar="NUMBER_OR_EXPRESSION")
@flags.option("--bits", metavar="0x...", help="Explain this bit pattern instead.")
@flags.option("--format", multiple=True, metavar="NAME", help="Repeat it for a table.  [default: binary32]")
@flags.rounding
@flags.edges
@flags.option("--seed", type=int, default=0, metavar="N", help="Picks the stochastic roundings.")
@flags.plot
@flags.json
def command(words: tuple[str, ...], bits: str | None, as_json: bool, **given: Any) -> None:
    """Show what a number or an expression becomes in a format, and why.

    A number is decimal, a hex float, a fraction, pi, e, inf or nan; 0.1f is a binary32. An expression has
    + - * / **, parentheses, sqrt, fma, exp, exp2, expm1, log, log2, log1p, tanh, erf, sin, cos, rsqrt and pow.
    Two may be compared.

    \b
    Examples:
      fpsim explain 0.1
      fpsim explain -1/3 --format bf16 --format fp16 --format fp32
      fpsim explain "(1e8 + 1) - 1e8"
      fpsim explain "0.1 + 0.2 == 0.3"
      fpsim explain --bits 0x3dcccccd
    """
    for word in words:
        if word.startswith("--") and word[2:3].isalpha():
            raise click.NoSuchOption(word.partition("=")[0])
    edges = {name: given[name] for name in ("flush_subnormals", "saturate")}
    explanations = [
        explain(
            " ".join(words) if words else None,
            arithmetic=Arithmetic(name, given["rounding"], **edges),
            seed=given["seed"],
            bits=bits,
        )
        for name in given["format"] or ["binary32"]
    ]
    if given["plot"] is not None:
        from fpsim.report.plots import plot

        plot(explanations, given["plot"])
    if len(explanations) == 1:
        show(as_json, explanations[0].to_dict, lambda: explanation_text(explanations[0]))
    else:
        show(as_json, lambda: _comparison(explanations), lambda: comparison_text(explanations))
