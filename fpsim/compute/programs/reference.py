"""A program's reference: its answer in float64 or in mpmath at 256 bits, from which errors are measured.

To confirm a reference, a few of its outputs are computed again at 512 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array, spacing
from fpsim.array.exact import Exact
from fpsim.array.rounding.random_bits import sampled
from fpsim.compute.confirmation import MPMATH_OUTPUTS, MPMATH_TERMS, Confirmation
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.precise import PreciseArray
from fpsim.compute.programs.traced import UNTRACED, Trace
from fpsim.ieee.formats import BINARY32, Format

# Makes an array of some kind, with its own copy of an input's values.
Lift = Callable[[Array], ProgramArray]
Runner = Callable[[Lift], ProgramArray]

DOUBLE_BITS = 53
# Enough for binary64's digits to cancel three times over and leave as many again.
PRECISE_BITS = 256
# mpmath takes microseconds an element, which nobody notices on inputs this small.
SMALL_INPUT = 256
# The reference is confirmed if it is within this many ULPs of mpmath's value...
AGREEMENT_ULPS = 2.0**-8
# ...where an output that has cancelled to below this share of the median one counts as that large.
CANCELLED = 2.0**-12


def reference_bits(formats: Sequence[Format], elements: int) -> int:
    """The precision of the reference. float64 has 29 bits more than binary32, and room for its products."""
    return DOUBLE_BITS if elements > SMALL_INPUT and all(map(BINARY32.holds, formats)) else PRECISE_BITS


def check_precise(*sizes: int) -> None:
    """Refuse inputs or a result too large for the precise reference."""
    limits.check(f"elements for a {PRECISE_BITS}-bit reference", max(sizes), limits.PRECISE_ELEMENTS)


def precise_answer(run: Runner) -> Exact:
    answer = run(partial(PreciseArray.of, bits=PRECISE_BITS))
    assert isinstance(answer, PreciseArray)
    return answer.exact()


@dataclass(frozen=True)
class Sample:
    """The outputs at these flat `places`, as mpmath computes them at twice the precision of any reference."""

    places: Array
    values: Exact | None

    @classmethod
    def of(cls, run: Runner) -> Sample:
        """A fixed random choice of outputs: fewer if they are costly, and none if even one takes too long."""
        trace = Trace()
        numbers = run(trace.array).parts[1].ravel()
        traced = np.flatnonzero(numbers != UNTRACED)
        places = traced[sampled(rng.stream(0, rng.Purpose.SAMPLE), len(traced), MPMATH_OUTPUTS)]
        while len(places):
            if (values := trace.replay(numbers[places], 2 * PRECISE_BITS, MPMATH_TERMS)) is not None:
                return cls(places, values.exact())
            places = places[: len(places) // 4]
        return cls(places, None)

    def confirm(self, reference: Exact, fmt: Format) -> Confirmation:
        agrees = self.values is None or _agrees(reference, self.places, self.values, fmt)
        return Confirmation(len(self.places), reference.special.size, agrees)


def _agrees(reference: Exact, sample: Array, theirs: Exact, fmt: Format) -> bool:
    special = reference.special.ravel()[sample]
    if not np.array_equal(special, theirs.special, equal_nan=True):
        return False
    finite = special == 0
    gaps = theirs.plus(-reference.numerators.ravel()[sample], reference.exponent).floats()[finite]
    sizes = np.abs(theirs.floats()[finite])
    in_range = np.isfinite(sizes)  # Past float64's range there are no ULPs to count.
    if not in_range.any():
        return True
    sizes = np.maximum(sizes[in_range], CANCELLED * np.median(sizes[in_range]))
    return bool((np.abs(gaps[in_range]) <= AGREEMENT_ULPS * spacing(sizes, fmt)).all())
