"""The text of a result that is a pytree, and of what `fpsim.jax.nondeterministic` finds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fpsim.array.containers import same_bits
from fpsim.compute.pytrees import PytreeResult
from fpsim.report.formatting import extents, labelled, listed, number, paragraph, plural, table
from fpsim.report.results.many_values import median_and_max
from fpsim.report.results.result_sets import formats_phrase

if TYPE_CHECKING:
    from fpsim.jax.varying import AllVarying, Varying
    from fpsim.studies.ensembles import Ensemble

_LEAVES = 40


def pytree_text(result: PytreeResult, runs: Ensemble | None = None) -> str:
    """Each float leaf's error, and how far it moves between an ensemble's runs."""
    settings = result.settings
    rows = [["leaf", "shape", "format", "median ULPs", "largest error", *(["varying", "spread"] if runs else [])]]
    for name, leaf in result.leaves.items():
        errors = median_and_max(leaf.ulps)[0], median_and_max(leaf.error)[1]
        rows.append([name, extents(shape) if (shape := np.shape(leaf.value)) else "scalar", str(leaf.format), *errors])
        if runs:
            own = runs.leaves[name]
            rows[-1] += [f"{(~same_bits(own.values, own.values[0])).any(axis=0).sum():,}", number(own.spread)]
    closing = [("reference", f"{result.reference_bits} bits, not exact  ({result.confirmation})")]
    if runs:
        closing.append((plural(len(runs), "run"), plural(runs.distinct, "distinct result")))
    how = f"order {settings['order']}; scatters on a simulated {settings['device']}, seed {result.seed}"
    heading = [*paragraph(f"{settings['function']}, read from JAX"), *paragraph(f"{formats_phrase(result)}; {how}")]
    more = [f"  and {len(rows) - 1 - _LEAVES:,} more, which .leaves has"] * (len(rows) - 1 > _LEAVES)
    return "\n".join(
        [*heading, "", *table(rows[: _LEAVES + 1], "lllrrrr"[: len(rows[0])]), *more, "", *labelled(closing)]
    )


def varying_text(found: Varying) -> str:
    where = f"{found.line}: {found.op}{', in the gradient of this line' * found.in_gradient}"
    times = f" ({found.count:,} times)" * (found.count > 1)
    return "\n".join([where + times, *labelled([("why", found.reason), ("fix", found.fix)])])


def all_varying_text(found: AllVarying) -> str:
    lines = list(map(varying_text, found)) or ["No scatter here can vary from run to run."]
    counts = {"matrix product": found.products, "convolution": found.convolutions}
    tuned = listed([*(plural(count, noun) for noun, count in counts.items() if count), "fused steps"])
    advice = f"Another process can still differ, since XLA times kernels for {tuned}: keep its autotuning results."
    atomics = " A library's kernel may also add by atomics." * any(counts.values())
    return "\n".join([*lines, *paragraph(advice + atomics)])
