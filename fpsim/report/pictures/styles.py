"""The colours, markers and log scales that the pictures share."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, StrMethodFormatter

from fpsim.array.containers import Array

# Okabe and Ito's colours, which stay distinct under colour blindness, and then some of Paul Tol's.
_MORE = ("#882255", "#999933", "#332288", "#117733", "#AA4499")
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", *_MORE)
MARKERS = "osD^vPX"
GREY = "#666666"
_RAISED = str.maketrans("-0123456789", "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079")
# A longer curve has more points than the picture has pixels.
_POINTS = 4000


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def power_of_ten(exponent: int) -> str:
    return "10" + str(exponent).translate(_RAISED)


def plain_ticks(axes: Axes) -> None:
    """Whole labels on the y axis, where Matplotlib would set a common factor apart in the corner."""
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.6g}"))


def outline_of(path: Array) -> tuple[Array, Array]:
    """A curve's positions and heights. A long one keeps its ends, and the lowest and highest point of each stretch."""
    path = np.where(np.isfinite(path), path, np.nan)
    places = np.arange(len(path))
    if len(path) > _POINTS:
        width = 2 * len(path) // _POINTS
        stretches = path[: len(path) // width * width].reshape(-1, width)
        extremes = width * np.arange(len(stretches)) + [stretches.argmin(axis=1), stretches.argmax(axis=1)]
        places = np.unique([0, *extremes.ravel(), *places[stretches.size :], len(path) - 1])
    return places, path[places]


def logarithmic(axes: Axes, which: str) -> None:
    """Log scales on the axes named in `which`, with tick labels that need no TeX."""

    def power(value: float, _: Any) -> str:
        mantissa, exponent = f"{value:.0e}".split("e")
        return ("" if mantissa == "1" else f"{mantissa}\u00d7") + power_of_ten(int(exponent))

    for name in which:
        getattr(axes, f"set_{name}scale")("log")
        axis = getattr(axes, f"{name}axis")
        axis.set_major_formatter(FuncFormatter(power))
        low, high = axis.get_view_interval()
        # Labels between the powers of ten are wider than they are high, so fewer fit side by side.
        short = high < (200 if name == "y" else 30) * low
        if short:
            axis.set_minor_locator(LogLocator(subs=(2, 5) if high > 5 * low else range(2, 10)))
        axis.set_minor_formatter(FuncFormatter(power) if short else NullFormatter())
    axes.grid(alpha=0.25)
