"""How a verdict sees an operation: what it would give under each mechanism. Nothing else about it is asked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.exact import Exact
from fpsim.compute.operations.base import Operation, Shape
from fpsim.diagnosis.mechanisms import Cause, Mechanism
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.blocks import BlockFormat
from fpsim.ieee.formats import BINARY32, Format

if TYPE_CHECKING:
    from fpsim.diagnosis.fits import Fit


class Runs(NamedTuple):
    """What real orders gave at some outputs: `totals` has a row for each order and a column for each of `at`.

    `at` holds flat indices. `stalled` marks the outputs of which a running sum loses a large share.
    """

    at: Array
    totals: Array
    stalled: Array

    def joined(self, other: Runs) -> Runs:
        """These outputs and then another's."""
        at, stalled = np.concatenate([self.at, other.at]), np.concatenate([self.stalled, other.stalled])
        return Runs(at, side_by_side(self.totals, other.totals), stalled)


def side_by_side(first: Array, second: Array) -> Array:
    """Two tables of totals as one. The one with fewer orders repeats some."""
    orders = np.arange(max(len(first), len(second)))
    return np.concatenate([first[orders % len(first)], second[orders % len(second)]], axis=1)


@dataclass(frozen=True)
class Hypothesis:
    """What an operation gives under one mechanism. Arrays are float64, and broadcast to the result's shape.

    The result is `answer`, moved by random errors of standard deviation `deviation` or by one-sided ones of up to
    `bias`, and by at most `slack` besides. It is then rounded into `result`, which the verdict allows for.
    `remainder` is what float64 cannot hold of the answer. `may_overflow` marks where a step can pass its range.
    """

    mechanism: Mechanism
    result: Format
    answer: Array
    deviation: Array
    bias: Array | float = 0.0
    slack: Array | float = 0.0
    remainder: Array | float = 0.0
    may_overflow: Array | bool = False
    runs: Runs | None = None


@dataclass(frozen=True)
class Match:
    """A model that gives a result bit for bit. `device` is None where it makes no difference."""

    order: str
    device: str | None
    fma: bool | None
    format: str
    evidence: str

    def __str__(self) -> str:
        return self.order + (f" on {self.device}" if self.device else "") + (" unfused" if self.fma is False else "")


class Matches(NamedTuple):
    """The models that agree on the `compared` outputs, and how likely an unrelated order is to agree with one."""

    models: tuple[Match, ...] = ()
    chance: float = 0.0
    compared: int = 0


class Stall(NamedTuple):
    """A chain that absorbed terms whole: the first such term, the running sum there, and how many in all."""

    term: int
    value: float
    absorbed: int


@dataclass(eq=False)
class Subject(ABC):
    """An operation whose results are to be judged. Only `hypothesis` has to be supplied.

    The operation's settings are the stated formats. `own_format` is that of 16-bit inputs when no accumulator was
    named, so that working in it is as legitimate as working in binary32. `input_widths` says, for each input, how
    far its numbers may be from the real ones if they were printed; it is empty if none looks printed.
    `stores_inexactly` is false if the storage format is known to hold every input.
    """

    operation: Operation
    own_format: Format | None = None
    input_widths: tuple[Array | float, ...] = ()
    stores_inexactly: bool = True

    @property
    def shape(self) -> Shape:
        return self.operation.shape

    @property
    def stated(self) -> Mechanism:
        """The first mechanism that is tried: the stated formats, in some order."""
        return Mechanism(Cause.ORDER, self.operation.settings.arithmetic.format)

    def accumulator(self, mechanism: Mechanism) -> Format:
        """The format that sums are kept in under a mechanism."""
        return (mechanism if mechanism.narrows_additions else self.stated).format

    def adds_narrowly(self, mechanism: Mechanism) -> bool:
        return self.accumulator(mechanism).precision < BINARY32.precision

    @abstractmethod
    def hypothesis(self, mechanism: Mechanism) -> Hypothesis | None:
        """A cheap model of every output, or None if the mechanism cannot apply. The stated one always does."""

    def answers_from(self, inputs: Arithmetic, at: Array) -> Array | None:
        """The answers at some flat indices, for inputs rounded so, if they cost far less than a hypothesis."""
        return None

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
