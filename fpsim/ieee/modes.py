"""The rounding modes, and what other code may ask about one. `rounding.increment` says how each rounds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    """A rounding mode. Code asks these properties, and never tests the name."""

    name: str
    description: str
    # It gives the nearer neighbour, so it errs by half an ulp at most. The others err by up to a whole one.
    nearest: bool = False
    ties_to_even: bool = False
    # It always moves toward zero, or always toward one of the infinities.
    truncates: bool = False
    upward: bool = False
    downward: bool = False
    # It jams the lost bits into the last one kept, so it never carries.
    jams: bool = False
    stochastic: bool = False

    @property
    def directed(self) -> bool:
        """Whether it is one of IEEE 754's directed roundings, whose errors on like terms share a sign."""
        return self.truncates or self.upward or self.downward

    @property
    def depends_on_sign(self) -> bool:
        """Whether x and -x can round to different magnitudes."""
        return self.upward or self.downward

    def overflows_to_infinity(self, negative: int) -> bool:
        """Whether too large a result of this sign becomes infinite, and not the largest finite number."""
        toward_zero = self.upward if negative else self.downward
        return not (toward_zero or self.truncates or self.jams)

    @property
    def shows_overflow(self) -> bool:
        """Whether an overflow of either sign gives an infinity."""
        return self.overflows_to_infinity(negative=False) and self.overflows_to_infinity(negative=True)


_MODES = (
    Mode(
        "nearest-even",
        "the nearer neighbour; a tie goes to the even one (IEEE 754's default)",
        nearest=True,
        ties_to_even=True,
    ),
    Mode("nearest-away", "the nearer neighbour; a tie goes away from zero", nearest=True),
    Mode("toward-zero", "drop the extra bits", truncates=True),
    Mode("up", "toward +infinity", upward=True),
    Mode("down", "toward -infinity", downward=True),
    Mode("odd", "the neighbour whose last bit is 1, unless the result is exact", jams=True),
    Mode("stochastic", "either neighbour, with probability proportional to its nearness", stochastic=True),
)
MODES = {mode.name: mode for mode in _MODES}
