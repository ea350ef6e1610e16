"""What a Result, an Ensemble and their parts print as: the commands' reports, less what only a command knows."""

from __future__ import annotations

import numpy as np

from fpsim.compute.attribution import Attribution
from fpsim.compute.bounds import Bound, Bounds
from fpsim.compute.result import Result, operation_of
from fpsim.gpu.launching import Launch
from fpsim.report.formatting import labelled, number, plural
from fpsim.report.launches import caveat_rows
from fpsim.report.results.result_sets import Study
from fpsim.report.results.single_value import reduction_text, why_lines
from fpsim.studies.ensembles import Ensemble

# How many groups of seeds an ensemble lists.
_GROUPS = 8


def _report(result: Result, runs: Ensemble | None) -> str:
    n = operation_of(result).n
    each = " for each output" if np.ndim(result.value) else ""
    given = "the given input" if n is None else plural(n, "term") + each
    return reduction_text(Study(given, [result], [runs], real=[]))


def result_text(result: Result) -> str:
    """A result's report. No real library is run for it."""
    return _report(result, None)


def ensemble_text(runs: Ensemble) -> str:
    """The first result's report and the spread, or for other members, which seeds agree."""
    if isinstance(runs.first, Result):
        return _report(runs.first, runs)
    try:
        groups = runs.groups
        spread = runs.spread
    except (TypeError, ValueError):
        return f"{plural(len(runs), 'run')}, whose results are in .values and are not arrays of one shape"
    rows = [("spread", number(spread))]
    rows += [(plural(len(seeds), "run"), f"the same bits as seed {seeds[0]}") for seeds in groups[:_GROUPS]]
    if len(groups) > _GROUPS:
        rows.append(("...", f"{len(groups) - _GROUPS:,} more in .groups"))
    if isinstance(runs.first, Launch):
        rows += caveat_rows(runs.first)
    return "\n".join([f"{plural(len(runs), 'run')}: {plural(len(groups), 'distinct result')}", *labelled(rows)])


def bound_text(bound: Bound) -> str:
    """A bound, with what it assumes or why it is void."""
    size = number(np.max(bound.value, initial=0)) + (" at most" if np.ndim(bound.value) else "")
    return f"{size}  (void: {bound.fails})" if bound.fails else f"{size}  (assumes {bound.assumes})"


def bounds_text(bounds: Bounds) -> str:
    """The three bounds."""
    named = {"worst case": bounds.worst_case, "running": bounds.running, "probabilistic": bounds.probabilistic}
    depth = "" if bounds.depth is None else f", at depth {bounds.depth:,}"
    return "\n".join([f"bounds on |error|{depth}", *labelled((name, bound_text(b)) for name, b in named.items())])


def attribution_text(why: Attribution) -> str:
    """What `--why` prints."""
    return "\n".join(why_lines(why, "the error, traced to single additions")).lstrip()
