"""Was a variance computed in one pass, as E[x^2] - E[x]^2?

That is right in algebra, but its rounding errors are relative to the mean's square, and not to the variance. Where the
mean is large beside the spread, it can be far off, zero or negative. The errors depend on an order that we do not know,
so the program is run with every variance pushed down, and then up, as far as they reach. The result must lie between.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Self

import numpy as np

from fpsim.array.containers import Array
from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, count_along
from fpsim.compute.programs.double import DoubleArray
from fpsim.diagnosis.fits import Fit
from fpsim.errors import FpsimError

ONE_PASS = 'a "one-pass" variance, E[x^2] - E[x]^2, cancelled: subtract the mean first, or use Welford\'s method'
# Terms round the same way each time if their squared distances from the mean are under this share of their squares.
NEARLY_CONSTANT = 1e-6
# A quarter of the outliers must be off by at least what this share of the full push does.
LEAST_PUSH = 1 / 200


class _PushedArray(DoubleArray):
    """`minuend` is x, if this array is x - m. `uncentred` is x^2, if it is (x - m)^2. `shared` is the push."""

    minuend: Array | None = None
    uncentred: Array | None = None

    def apply(self, name: str, *operands: Self) -> Self:
        result = super().apply(name, *operands)
        if name == "sub" and operands[1].size < operands[0].size == result.size:
            result.minuend = operands[0].parts[0]
        elif name == "mul" and operands[0] is operands[1] and operands[0].minuend is not None:
            result.uncentred = np.square(operands[0].minuend).reshape(result.shape)
        return result

    def sum_over(self, axes: Shape) -> Self:
        total = super().sum_over(axes)
        if self.uncentred is None:
            return total
        count, centred, squares = count_along(axes, self.shape), total.parts[0], self.uncentred.sum(axes)
        roundings = 3 + np.where(centred < NEARLY_CONSTANT * squares, count / 2, 2 * math.sqrt(count))
        return self.with_parts(centred + self.shared * roundings * np.maximum(squares - centred, 0))


def one_pass_variance(operation: Program, fit: Fit) -> list[str]:
    """The description of this bug, if the program has a variance and the bug can give the fit's result."""
    roundoff = operation.settings.arithmetic.unit_roundoff
    try:
        lifts = (partial(_PushedArray.of, shared=push * roundoff) for push in (-1, 1, LEAST_PUSH))
        down, up, least = (operation.run(lift).parts[0] for lift in lifts)
    except FpsimError:
        return []
    values, answer, room = fit.observation.values, fit.hypothesis.answer, fit.room
    if not down.shape == up.shape == least.shape == answer.shape:
        return []
    # The root of a negative variance is NaN, and on the way there an output can be anything on that side.
    negative = np.isnan(down) & ~np.isnan(answer)
    down = np.where(negative, np.copysign(np.inf, answer - up), down)
    between = (values >= np.minimum(down, up) - room) & (values <= np.maximum(down, up) + room)
    possible = between | (negative & ~np.isfinite(values)) | (fit.distance <= fit.limits[0])
    large_enough = ~(np.abs(fit.error) < np.minimum(np.abs(least - answer), np.abs(answer) / 2))
    return [ONE_PASS] if possible.all() and 4 * np.sum(large_enough & fit.outliers) > fit.outliers.sum() else []
