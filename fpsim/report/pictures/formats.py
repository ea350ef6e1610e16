"""The pictures of a format: one value's sign, exponent and fraction, and the spacing of numbers at each magnitude."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fpsim.explaining.explanation import Explanation
from fpsim.ieee.decimals import approximate, shortest
from fpsim.ieee.formats import Format, binade
from fpsim.report.formatting import number, plural
from fpsim.report.pictures.styles import GREY, colour, power_of_ten

# Wider formats have no room for a digit in each bit's box.
_WRITTEN_BITS = 80
# A staircase of more steps than this is drawn as a straight line.
_MOST_STEPS = 300
_DECADES = math.log10(2)


def _field_meanings(bits: int, fmt: Format) -> tuple[list[str], str]:
    """What each field says, and the value that they make together."""
    sign, exponent, fraction = fmt.fields(bits)
    kind = fmt.classify(bits)
    if kind in ("nan", "infinite"):
        return ["", "", ""], f"this pattern is reserved for {shortest(bits, fmt)}"
    power = exponent - fmt.bias if exponent else fmt.min_exponent
    digits = 17 if fmt.precision > 24 else 9
    mantissa = approximate((exponent > 0) + fraction * fmt.epsilon, digits)
    meanings = [
        ("positive", "negative")[sign],
        f"{exponent}, less the bias of {fmt.bias}, gives 2^{power}" if exponent else f"all zeros gives 2^{power}",
        f"after {'a hidden 1' if exponent else 'a 0'} and a binary point, they make the mantissa, {mantissa}",
    ]
    return meanings, f"{'+-'[sign]}{mantissa} \u00d7 2^{power} = {approximate(fmt.decode(bits), digits)}"


def draw_fields(axes: Axes, bits: int, fmt: Format) -> None:
    """A box for each bit, coloured by its field. A line below says what each field means."""
    meanings, value = _field_meanings(bits, fmt)
    names = ("sign", "exponent", "fraction")
    start = 0
    for i, (width, field) in enumerate(zip((1, fmt.exponent_bits, fmt.fraction_bits), fmt.fields(bits), strict=True)):
        shade = colour((3, 2, 0)[i])
        for k in range(width):
            bit = field >> (width - 1 - k) & 1
            axes.add_patch(Rectangle((start + k, 0), 1, 1, facecolor=shade, alpha=0.2 + 0.3 * bit, edgecolor="white"))
            if fmt.width <= _WRITTEN_BITS:
                axes.text(
                    start + k + 0.5, 0.47, str(bit), ha="center", va="center", fontsize=10 if fmt.width < 40 else 8
                )
        start += width
        words = f"{names[i]}, {plural(width, 'bit')}" + (f": {meanings[i]}" if meanings[i] else "")
        axes.text(0, -0.5 - 0.6 * i, words, color=shade, va="center", fontsize=9)
    axes.set(xlim=(0, max(fmt.width, 32)), ylim=(-2, 1))
    axes.set_axis_off()
    axes.set_title(f"The {fmt.width} bits of {fmt}: {value}", loc="left")


def _decades(value: Fraction) -> float:
    """log10 of a positive number, which may be beyond a float's range."""
    return math.log10(value.numerator) - math.log10(value.denominator)


def _size(explanation: Explanation) -> Fraction | None:
    return abs(explanation.value) or None if isinstance(explanation.value, Fraction) else None


def draw_doubling(axes: Axes, explanation: Explanation) -> None:
    """On a linear scale, the spacing around the stored value, or around 1 if that is zero or not finite."""
    fmt = explanation.arithmetic.format
    size = _size(explanation)
    centre = binade(size or min(Fraction(1), fmt.max_finite))
    unit = Fraction(2) ** centre
    gap = fmt.ulp(unit)
    powers = [power for power in range(centre - 8, centre + 3) if power <= fmt.max_exponent]
    edges = [2.0 ** (power - centre) for power in (*powers, powers[-1] + 1)]
    heights = [float(fmt.ulp(Fraction(2) ** power) / gap) for power in powers]
    axes.stairs(heights, edges, color=colour(0), baseline=None, linewidth=1.5)
    if size is not None:
        axes.plot(float(size / unit), 1, "o", color=colour(0), markersize=7)
    ticks = [0, *(edge for edge in edges if edge >= edges[-1] / 8)]
    axes.set_xticks(ticks, [number(Fraction(tick) * unit) for tick in ticks], fontsize=8, rotation=30)
    levels = sorted({height for height in heights if height >= heights[-1] / 8})
    axes.set_yticks(levels, [number(Fraction(level) * gap) for level in levels], fontsize=8)
    axes.set(xlim=(0, edges[-1]), ylim=(0, 1.15 * heights[-1]), xlabel="size of a number", ylabel="spacing (one ULP)")
    doubles = "doubles at each power of two" if len(set(heights[-3:])) > 1 else "is even among the subnormals"
    axes.set_title(f"In {fmt} the spacing {doubles}", loc="left")


def draw_spacings(axes: Axes, explanations: Sequence[Explanation]) -> None:
    """On log scales, the spacing over each format's whole range, with a dot at each stored value."""
    formats = list(dict.fromkeys(each.arithmetic.format for each in explanations))
    for i, fmt in enumerate(formats):
        first, last = fmt.min_exponent, fmt.max_exponent
        powers = range(first, last + 1) if last - first <= _MOST_STEPS else (first, last)
        corners = [(first - fmt.fraction_bits, first)]
        corners += [(power + side, power) for power in powers for side in (0, 1)]
        xs, ys = zip(*((x * _DECADES, (y - fmt.fraction_bits) * _DECADES) for x, y in corners), strict=True)
        axes.plot(xs, ys, color=colour(i), linewidth=1.2, label=f"{fmt}, up to {number(fmt.max_finite)}")
        for each in explanations:
            if each.arithmetic.format == fmt and (size := _size(each)) is not None:
                axes.plot(_decades(size), _decades(fmt.ulp(size)), "o", color=colour(i), markersize=7)
    axes.axhline(0, color=GREY, linestyle=":", linewidth=0.8, label="above this, whole numbers are skipped")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
        axis.set_major_formatter(FuncFormatter(lambda power, _: power_of_ten(round(power))))
    axes.set(xlabel="size of a number", ylabel="spacing (one ULP)")
    axes.set_title("Over the whole range; a dot is the stored value", loc="left")
    axes.legend(loc="best", fontsize=8)
