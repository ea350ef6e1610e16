"""The colours, markers and log scales that the pictures share."""

from __future__ import annotations

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

# Okabe and Ito's colours, which stay distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vP"
GREY = "#666666"


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def logarithmic(axes: Axes, which: str) -> None:
    """Log scales on the axes named in `which`, with tick labels that need no TeX."""
    raised = str.maketrans("-0123456789", "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079")

    def power(value: float, _: Any) -> str:
        mantissa, exponent = f"{value:.0e}".split("e")
        return ("" if mantissa == "1" else f"{mantissa}\u00d7") + "10" + str(int(exponent)).translate(raised)

    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(power))
        low, high = axis.get_view_interval()
        if high < 200 * low:
            axis.set_minor_locator(LogLocator(subs=(2, 5) if high > 5 * low else range(2, 10)))
        axis.set_minor_formatter(FuncFormatter(power) if high < 200 * low else NullFormatter())
    axes.grid(alpha=0.25)
