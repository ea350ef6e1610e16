"""`Subject`: the operation under diagnosis, as verdicts.py uses it.

The verdict asks "what would this give if its inputs were rounded to tf32?" by calling `hypothesis` with that mechanism.
It gets an answer and a quick estimate of the noise. If the subject `doubts` how a result fits, `refined` measures the
noise. `matches` runs known orders, and `suspects` tries usual bugs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.compute.operations.base import Operation, Shape
from fpsim.diagnosis.findings import Matches, Stall
from fpsim.diagnosis.fits import Fit, Hypothesis
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY32, Format


@dataclass(eq=False)
class Subject(ABC):
    """An operation whose results are to be judged. Only `hypothesis` has to be supplied.

    The operation's settings are the stated formats. `own_format` is that of 16-bit inputs when no accumulator was
    named, so that working in it is as legitimate as working in binary32. `input_widths` says, for each input, how
    far its numbers may be from the real ones if they were printed; it is empty if none looks printed.
    `stores_inexactly` is false if the storage format is known to hold every input. `rounds_intermediates` says whether
    the kernel keeps values between its steps in `own_format`, if that is known. A `thorough` subject measures its noise
    even where the verdict does not need it, for the sake of the tolerances.
    """

    operation: Operation
    own_format: Format | None = None
    input_widths: tuple[Array | float, ...] = ()
    stores_inexactly: bool = True
    rounds_intermediates: bool | None = None
    thorough: bool = False

    @property
    def shape(self) -> Shape:
        return self.operation.shape

    @property
    def stated(self) -> Mechanism:
        """The first mechanism that is tried: the stated formats, in some order."""
        return Mechanism(Cause.ORDER, self.operation.settings.arithmetic.format)

    @property
    def makes_choices(self) -> bool:
        """Whether it compares or truncates computed values, so that a small error can make an output jump."""
        return False

    def accumulator(self, mechanism: Mechanism) -> Format:
        """The format that sums are kept in under a mechanism."""
        return (mechanism if mechanism.narrows_additions else self.stated).format

    def adds_narrowly(self, mechanism: Mechanism) -> bool:
        return self.accumulator(mechanism).precision < BINARY32.precision

    @abstractmethod
    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        """A quick estimate of every output, or None if the mechanism cannot apply. The stated one always does."""

    def answers_under(self, mechanism: Mechanism, at: Array) -> Array | None:
        """Some outputs, by flat index, with the mechanism's narrow format really used. None if it cannot apply."""
        return None

    def doubts(self, fit: Fit) -> bool:
        """Whether a measurement could change how a result fits."""
        return not fit.explains

    def proves_nothing(self, fit: Fit) -> bool:
        """Whether a result fits only because rounding could do almost anything to this operation."""
        return False

    def refined(self, hypothesis: Hypothesis, doubted: Fit | None = None) -> Hypothesis:
        """The hypothesis after a closer look: at the outputs that a fit leaves in doubt, or else at a sample."""
        return hypothesis

    def matches(self, fit: Fit) -> Matches:
        """The known orders, libraries and devices that give the observed bits under the fit's mechanism."""
        return Matches()

    def block_formats(self, stated: Fit) -> Iterable[BlockFormat]:
        """The block formats that are worth trying on the inputs, where the stated formats fit this badly."""
        return ()

    def suspects(self, fit: Fit) -> list[str]:
        """Bugs of this kind of operation that account for the fit's outliers, in words."""
        return []

    def stall(self, fit: Fit, at: tuple[int, ...]) -> Stall | None:
        """Where a running sum stagnates, if that accounts for the error of the output `at`."""
        return None

    def exact_at(self, at: tuple[int, ...]) -> Exact | None:
        """One output's exact value, if that can be had more accurately than the stated hypothesis has it."""
        return None

    def bounds(self) -> tuple[float, float]:
        """The guaranteed and the probabilistic bound on the error of any output, or infinity."""
        return np.inf, np.inf
