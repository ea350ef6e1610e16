"""A mode's properties say what its rounding does."""

import pytest

from fpsim import Arithmetic, Flags
from fpsim.ieee.modes import MODES
from fpsim.ieee.rounding import round_exact, shift_and_round


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_properties_match_the_rounding(mode):
    def quarters(negative, word=0):
        """2.25, 2.5, 2.75 and 3.5 rounded to whole numbers."""
        return [shift_and_round(x, 2, mode.name, negative, word) for x in (9, 10, 11, 14)]

    inward, outward = [2, 2, 2, 3], [3, 3, 3, 4]
    both = quarters(0), quarters(1)
    assert mode.stochastic == (quarters(0) != quarters(0, 2**64 - 1))
    assert mode.nearest == (both[0][::2] == [2, 3])
    assert mode.ties_to_even == (both[0] == [2, 2, 3, 4])
    assert mode.truncates == (both == (inward, inward) and not mode.stochastic)
    assert mode.upward == (both == (outward, inward))
    assert mode.downward == (both == (inward, outward))
    assert mode.jams == (both[0] == [3, 3, 3, 3])
    assert mode.depends_on_sign == (both[0] != both[1])


def test_the_worked_example():
    e4m3 = Arithmetic("e4m3")
    for significand, expected in ((0b1010_1001, 11), (0b1010_1000, 10)):
        bits, flags = round_exact(0, significand, -4, e4m3)
        assert (e4m3.format.decode(bits), flags) == (expected, Flags.INEXACT)
