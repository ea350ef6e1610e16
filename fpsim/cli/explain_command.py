"""`fpsim explain`."""

from __future__ import annotations

from typing import Any

import click

from fpsim.cli.shared import flags
from fpsim.cli.shared.terminal import show
from fpsim.errors import InputError, quoted
from fpsim.explaining.explanation import explain
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import block_format
from fpsim.report.explanations import table_text
from fpsim.report.formatting import combined_json
from fpsim.report.pictures.plotting import plot


def _explain_blocks(words: tuple[str, ...], given: dict[str, Any]) -> list[Any]:
    from fpsim.report.block_formats import BlockExplanation

    for name in ("bits", "plot", "flush_subnormals"):
        if given[name]:
            raise InputError(f"--{name.replace('_', '-')} is not for a block format")
    if Arithmetic(rounding=given["rounding"]) != Arithmetic():
        raise InputError("a block format rounds to nearest-even, so it takes no other --rounding")
    numbers = " ".join(words).strip().strip("[]").replace(",", " ").split()
    if not numbers:
        raise InputError("give the numbers of a block, such as: fpsim explain 100 20 3 --format mxfp4")
    explanations = []
    for name in given["format"]:
        if (fmt := block_format(name)) is None:
            raise InputError(f"a block format can be compared only with others, and {quoted(name)} is not one")
        explanations.append(BlockExplanation(numbers, fmt))
    return explanations


@flags.command("explain")
@click.argument("words", nargs=-1, metavar="NUMBER_OR_EXPRESSION")
@flags.option("--bits", metavar="0x...", help="Explain this bit pattern instead.")
@flags.repeated("--format", "NAME", "Repeat it for a table.  [default: binary32]")
@flags.rounding
@flags.edges
@flags.option("--seed", type=int, default=0, metavar="N", help="Picks the stochastic roundings.")
@flags.plot
@flags.json
def command(words: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Show what a number or an expression becomes in a format, and why.

    A number is decimal, a hex float, a fraction, pi, e, inf or nan; 0.1f is a binary32. An expression has
    + - * / **, parentheses, sqrt, fma, exp, exp2, expm1, log, log2, log1p, tanh, erf, sin, cos, rsqrt and pow.
    Two may be compared. A block format takes several numbers, and shows what their shared scale costs each.

    \b
    Examples:
      fpsim explain 0.1
      fpsim explain -1/3 --format bf16 --format fp16 --format fp32
      fpsim explain "(1e8 + 1) - 1e8"
      fpsim explain "0.1 + 0.2 == 0.3"
      fpsim explain --bits 0x3dcccccd
      fpsim explain 100 20 3 0.5 --format mxfp4
    """
    in_blocks = any(map(block_format, given["format"]))
    if in_blocks:
        explanations = _explain_blocks(words, given)
    else:
        text = " ".join(words) if words else None
        edges = {name: given[name] for name in ("flush_subnormals", "saturate")}
        arithmetics = (Arithmetic(name, given["rounding"], **edges) for name in given["format"] or ["binary32"])
        explanations = [explain(text, arithmetic=each, seed=given["seed"], bits=given["bits"]) for each in arithmetics]
    if given["plot"] is not None:
        plot(explanations, given["plot"])
    show(
        as_json,
        lambda: combined_json([each.to_dict() for each in explanations]),
        lambda: table_text(explanations) if explanations[1:] and not in_blocks else "\n\n".join(map(str, explanations)),
    )
