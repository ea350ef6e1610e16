"""The picture of two runs of a model: their gap, layer by layer."""

from __future__ import annotations

import math
from itertools import groupby
from typing import TYPE_CHECKING

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fpsim.errors import InputError
from fpsim.report.formatting import elided
from fpsim.report.pictures.styles import GREY, colour, logarithmic
from fpsim.report.torch.comparisons import headline, module_name

if TYPE_CHECKING:
    from fpsim.torch.audits.results import Audit
    from fpsim.torch.comparison.differences import Gap, RunComparison

# More names than this would overlap along the axis.
_MOST_LABELS = 48
_LABEL_WIDTH = 30
# A log scale has no zero, so equal results sit this far below the smallest gap, and infinite gaps this far above 1.
_MARGIN = 30
_BINARY32_ROUNDOFF = 2.0**-24


def _draw_gaps(axes: Axes, gaps: tuple[Gap, ...], heights: list[float]) -> None:
    axes.plot(heights, color=GREY, linewidth=0.8)
    for i, phase in enumerate(dict.fromkeys(gap.phase for gap in gaps)):
        places = [x for x, gap in enumerate(gaps) if gap.phase == phase]
        axes.plot(places, [heights[x] for x in places], "o", markersize=4, color=colour(2 * i), label=phase)


def _mark_causes(axes: Axes, comparison: RunComparison) -> None:
    """A line where each cause first appears, solid for the one that matters."""
    leading = comparison.difference
    firsts = {each.cause: each for each in reversed(comparison.differences)}
    if leading is not None:
        firsts[leading.cause] = leading
    for i, each in enumerate(sorted(firsts.values(), key=lambda each: each.index)):
        x = max(sum(gap.index <= each.index for gap in comparison.gaps) - 1, 0)
        shade = colour(1) if each is leading else GREY
        axes.axvline(x, color=shade, linestyle="-" if each is leading else ":", linewidth=1)
        axes.text(x, 0.98 - 0.06 * i, f" {each.cause}", color=shade, va="top", transform=axes.get_xaxis_transform())


def _label_places(axes: Axes, gaps: tuple[Gap, ...]) -> None:
    """Modules' names along the axis, or the steps if there are too many for each to show its modules."""
    starts = [next(group)[0] for _, group in groupby(enumerate(gaps), key=lambda pair: pair[1].step)]
    if len(starts) > 1 and len(gaps) > _MOST_LABELS:
        places = starts[:: math.ceil(2 * len(starts) / _MOST_LABELS)]
        axes.set_xticks(places, [str(gaps[x].step) for x in places])
        axes.set_xlabel("step")
        return
    places = list(range(0, len(gaps), math.ceil(len(gaps) / _MOST_LABELS)))
    names = [elided(module_name(gaps[x].module), _LABEL_WIDTH) for x in places]
    axes.set_xticks(places, names, rotation=60, ha="right", rotation_mode="anchor", fontsize=8)
    axes.set_xlabel("module, in the order run")


def growing_gap(figure: Figure, audit: Audit) -> None:
    comparison = audit.comparison
    if comparison is None:
        raise InputError("the picture of an audit compares two runs: give the other capture as against")
    gaps = comparison.gaps
    if not gaps:
        raise InputError("the two captures have no results in common, so there is no gap to draw")
    sizes = [gap.size for gap in gaps if 0 < gap.size < math.inf]
    floor = min([*sizes, _BINARY32_ROUNDOFF]) / _MARGIN
    figure.set_size_inches(9, 5)
    axes = figure.subplots()
    _draw_gaps(axes, gaps, [min(gap.size or floor, _MARGIN) for gap in gaps])
    for height, label in ((floor, "same bits"), (_BINARY32_ROUNDOFF, "one binary32\nrounding")):
        axes.axhline(height, color=GREY, linewidth=0.6, linestyle="--")
        axes.text(1.01, height, label, color=GREY, fontsize=8, va="center", transform=axes.get_yaxis_transform())
    axes.set_ylim(floor / 3, 2 * _MARGIN)
    logarithmic(axes, "y")
    axes.set_yticks([tick for tick in axes.get_yticks() if 2 * floor < tick <= 1])
    axes.set_ylabel("gap, |a - b| / max(|a|, |b|)")
    _mark_causes(axes, comparison)
    _label_places(axes, gaps)
    axes.set_title(headline(comparison), loc="left")
    figure.legend(loc="outside upper right", ncols=3)
