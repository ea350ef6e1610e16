"""The picture of `fpsim explain`: a stored value among its neighbours on the number line, with those of formats.py."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fpsim.explaining.blame import costliest_step
from fpsim.explaining.explanation import Explanation
from fpsim.ieee.decimals import apart, decimal_digits, distinguishing
from fpsim.ieee.formats import Format, binade
from fpsim.report.formatting import elided, number
from fpsim.report.pictures.formats import draw_doubling, draw_fields, draw_spacings
from fpsim.report.pictures.styles import GREY, colour

# How many ULPs a number line shows on each side.
_EDGE = Fraction(13, 5)


def _number_line(axes: Any, fmt: Format, stored: int, exact: Fraction | None, title: str) -> None:
    sign = 0 if stored == fmt.nan_bits else stored & fmt.sign_bit
    patterns = [stored if fmt.classify(stored) not in ("nan", "infinite") else fmt.max_finite_bits | sign]
    for _ in range(2):
        reach = fmt.next_down(patterns[0]), *patterns, fmt.next_up(patterns[-1])
        patterns = [bits for bits in reach if bits is not None and fmt.classify(bits) != "infinite"]
    values = [Fraction(fmt.decode(bits)) for bits in patterns]
    centre = values[len(values) // 2]
    unit = fmt.ulp(centre)
    places = [float((value - centre) / unit) for value in values]
    axes.plot(places, [0] * len(places), "|", color=GREY, markersize=18)
    if stored in patterns:
        axes.plot(places[patterns.index(stored)], 0, "o", color=colour(0), markersize=9, label="stored")
    if exact is not None:
        offset = (exact - centre) / unit
        beyond = "" if abs(offset) <= _EDGE else f", {number(abs(offset))} ULPs off the scale"
        place = float(max(min(offset, _EDGE), -_EDGE))
        axes.plot(place, 0.35, "v", color=colour(1), markersize=9, label=f"exact{beyond}")
    axes.axhline(0, color=GREY, linewidth=1, zorder=0)
    labels = [f"{elided(distinguishing(bits, fmt, exact), 24)}\n{elided(fmt.hex(bits), 24)}" for bits in patterns]
    # Below a power of two the ticks are twice as close, so every other long label drops down.
    if fmt.width > 32 and np.diff(places).min() < 1:
        labels[1::2] = [f"\n\n{label}" for label in labels[1::2]]
    axes.set_xticks(places, labels, fontsize=8 if fmt.width <= 32 else 7)
    axes.set(xlim=(-2.8, 2.8), ylim=(-0.4, 1.2), yticks=[])
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.tick_params(length=0)
    about = f"spacing {number(unit)} = 2^{binade(unit)}" if stored in patterns else "the finite numbers end here"
    axes.set_title(f"{title}; {about}", loc="left", fontsize=10)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper right", ncols=2)


def _draw_explanation(axes: Any, explanation: Explanation) -> None:
    """A number among its neighbours. For an expression, that of the step whose rounding cost the most."""
    fmt = explanation.arithmetic.format
    steps = explanation.steps
    value = elided(distinguishing(explanation.bits, fmt, explanation.exact), 26)
    title = f"{elided(steps[-1].text if steps else explanation.input, 40)} is {value} in {fmt}"
    step = costliest_step(steps) if len(steps) > 1 else None
    if step is None:
        _number_line(axes, fmt, explanation.bits, explanation.exact, title)
        return
    if explanation.exact is not None and explanation.error:
        exact = apart(explanation.exact, explanation.value, decimal_digits(fmt))
        title += f", and {elided(exact, 26)} with no rounding"
    stored = elided(distinguishing(step.bits, step.format, step.unrounded), 26)
    error = "" if step.error is None else f" (error {number(step.error, signed=True)})"
    title += f"\nThe costliest rounding: {elided(step.text, 30)} becomes {stored}{error}"
    _number_line(axes, step.format, step.bits, step.unrounded, title)


def number_lines(figure: Figure, explanations: Sequence[Explanation]) -> None:
    """Each value's fields and its place among its neighbours, then the spacing. A comparison has two values."""
    sides = []
    for explanation in explanations:
        sides.append(explanation)
        if explanation.comparison is not None:
            sides.append(explanation.comparison.right)
    heights = [0.9, 0.9] * len(sides) + [2.2]
    figure.set_size_inches(10, 3.2 + 3.2 * len(sides))
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights, hspace=0.08)
    for i, side in enumerate(sides):
        _draw_explanation(figure.add_subplot(grid[2 * i + 1, :]), side)
        draw_fields(figure.add_subplot(grid[2 * i, :]), side.bits, side.arithmetic.format)
    draw_doubling(figure.add_subplot(grid[-1, 0]), sides[0])
    draw_spacings(figure.add_subplot(grid[-1, 1]), sides)
