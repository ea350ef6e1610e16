"""What an order is: the sequence and grouping in which a sum's terms are added.

An order is a frozen dataclass with one method, `add_up`, which calls an adder. This is a whole one:

    @dataclass(frozen=True)
    class Halves(TreeOrder):
        '''Each half in a loop, then the two sums.'''

        name, family = "halves", "cpu"

        def add_up(self, terms, adder, context, start):
            half = len(terms) // 2
            return adder.add(adder.fold(terms[:half]), adder.fold(terms[half:])) if half else adder.fold(terms)

Listed in registry.py, it works for sums, products and scatters. An order that treats one of those in its own way also
subclasses `ProductOrder` (products/base.py), `ScatterOrder` (scatters.py) or `LibraryOrder` (libraries/base.py).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from fpsim import limits
from fpsim.array.adders.base import Adder, Terms
from fpsim.array.containers import Array
from fpsim.array.intake.sources import Layout
from fpsim.gpu.devices import Device
from fpsim.gpu.machine.engines.selection import EngineSelector
from fpsim.gpu.machine.finished_run import DeferredRun, Run
from fpsim.gpu.machine.job import Job
from fpsim.gpu.machine.memory import Buffer
from fpsim.gpu.python.front_end import PythonFrontEnd
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import BINARY32, Format

# The lockstep pass of each of an order's launches, kept so that another seed replays only the schedule.
PassCache = dict[int, EngineSelector]


@dataclass(frozen=True)
class Task:
    """What an order is told about the sums that it must add: `n` terms each, stored in `storage`.

    `op` names the operation in messages. Orders go by what it does: whether the terms are products (`multiplies`),
    and whether the sum is then divided by n (`averages`). `layout` and `axis` describe the input of a sum or a mean.
    `converted` means that the input's dtype was not `storage`, so a library would be given a copy of it.
    A product has a `result_format`, in which a kernel may keep partial sums. If only some sums of a batch are wanted,
    `picked` has their flat indices.
    """

    op: str
    arithmetic: Arithmetic
    storage: Format
    device: Device
    n: int
    layout: Layout | None = None
    axis: int | tuple[int, ...] | None = None
    converted: bool = False
    multiplies: bool = False
    averages: bool = False
    result_format: Format | None = None
    picked: Array | None = field(default=None, compare=False, repr=False)

    def positions(self, count: int) -> Array:
        """Where in the whole batch the `count` sums at hand lie, for an order that is not `divisible`."""
        return np.arange(count) if self.picked is None else self.picked

    def only(self, at: Array) -> Task:
        """The task of the sums with these flat indices."""
        return replace(self, picked=at if self.picked is None else self.picked[at])

    @property
    def divisor(self) -> int:
        """What the sum is divided by: a mean's count, or else 1. It is never 0."""
        return max(self.n, 1) if self.averages else 1


@dataclass
class Context:
    """What `add_up` gets besides its terms: the task, the seed, and a way to launch kernels.

    `sizes` gives the terms' magnitudes, where they are known. `runs` collects the launches. `cache`, if given, lets
    a later run with another seed reuse this one's lockstep passes. `unrounded` means that the terms have yet to be
    converted, which a tensor core's compiled loop does as it reads them, to spare a copy.
    """

    task: Task
    seed: int = 0
    sizes: Callable[[], Array] | None = None
    cache: PassCache | None = None
    progress: Callable[[float], None] | None = None
    stepped: bool = False
    unrounded: bool = False
    runs: list[Run] = field(default_factory=list)

    def launch(self, kernel: Callable[..., object], *args: Any, adder: Adder, **options: Any) -> list[Array]:
        """Run one of the built-in kernels, and return its buffers' final cells."""
        job = built_in_job(kernel, args, adder, self.task.device, **options)
        run = self._launcher().run(lambda: job, self.seed)
        self.runs.append(run)
        return run.outputs

    def defer_launch(self, job: Job) -> None:
        """Record the launch of an `empty_job`, for an order that finds its values a quicker way.

        It runs only if its schedule or statistics are asked for.
        """
        self.runs.append(DeferredRun(partial(self._launcher().run, partial(replace, job), self.seed)))

    def _launcher(self) -> EngineSelector:
        launcher = EngineSelector("stepped" if self.stepped else "auto")
        return launcher if self.cache is None else self.cache.setdefault(len(self.runs), launcher)


def built_in_job(kernel: Any, args: tuple[Any, ...], adder: Adder, device: Device, **options: Any) -> Job:
    """The job of one of fpsim's own kernels. They always end, so their steps have no limit."""
    return Job(PythonFrontEnd, kernel, args, adder=adder, device=device, max_steps=np.inf, **options)


def empty_job(kernel: Any, args: tuple[Any, ...], adder: Adder, device: Device, **options: Any) -> Job:
    """A `built_in_job` on a batch of no problems. It is timed alike, if the kernel's path does not depend on data."""

    def emptied(buffer: Buffer) -> Buffer:
        return Buffer(buffer.name, adder.zeros((0, buffer.size)), buffer.format, buffer.shape)

    args = tuple(emptied(arg) if isinstance(arg, Buffer) else arg for arg in args)
    return built_in_job(kernel, args, adder, device, batch=(0,), **options)


def option(default: Any, allowed: Any = None, *, unset: str = "auto") -> Any:
    """An order's option. `allowed` is a range of integers or a tuple of names. `unset` names a default of 0 or None."""
    return field(default=default, metadata={"allowed": allowed, "unset": unset})


@dataclass(frozen=True)
class Order(ABC):
    """A way to add terms up: a `TreeOrder` or a `ValueOrder`.

    Its dataclass fields are its options, and `fpsim list` shows its docstring's first line.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    # Whether the sum starts from +0 rather than from its first term, which decides the sign of a zero.
    from_zero: ClassVar[bool] = False
    # Whether a dot product's c starts the sum rather than being added last.
    chained: ClassVar[bool] = False
    # Whether a whole array is read in the order of its memory rather than of its indices.
    follows_memory: ClassVar[bool] = False
    # Whether the outputs of a batch may be computed a piece at a time.
    divisible: ClassVar[bool] = True
    # Whether its cumsum is one chain, from left to right.
    scans_in_turn: ClassVar[bool] = False
    # Whether it stands for code on a GPU, so that reports name the device and call the result a prediction.
    on_gpu: ClassVar[bool] = False
    # Whether it keeps a rearranged copy of all its terms at once.
    holds_all_terms: ClassVar[bool] = False

    text: str = field(default="", kw_only=True, compare=False)

    def __str__(self) -> str:
        return self.text or self.name

    @property
    def spec(self) -> Any:
        """This order, in a form that `order=` takes back."""
        return str(self)

    @property
    def seeded(self) -> bool:
        """Whether the result can depend on the seed, stochastic rounding apart."""
        return False

    def check(self, task: Task) -> None:
        """Refuse a task that this order has no model for."""
        check_length(self, task.n, task.arithmetic)

    def evidence(self, task: Task) -> str:
        """How far this model is confirmed for the task."""
        return "model"

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        """What stored inputs are converted to as they are read, if anything."""
        return task.arithmetic

    @abstractmethod
    def add_up(self, terms: Terms, adder: Adder, context: Context, start: Array | None) -> Array:
        """The sum of at least one row of terms. `start` is given only to a chained order."""

    def run(self, terms: Terms, adder: Adder, context: Context, start: Array | None = None) -> Array:
        """The sum along the first axis, and `start`."""
        if not len(terms):
            return adder.zeros(terms.shape[1:]) if start is None else np.broadcast_to(start, terms.shape[1:])
        if start is None or self.chained:
            return np.asarray(self.add_up(terms, adder, context, start))
        return adder.add(self.add_up(terms, adder, context, None), start)

    def runs_compiled(self, terms: Terms, adder: Adder, task: Task) -> bool:
        """Whether a compiled loop would take these terms. It holds no term for long, so tiles can be large."""
        return False


def check_length(order: Order, n: int, arithmetic: Arithmetic) -> None:
    """Refuse a sum that would not fit in memory, where an item takes more than four bytes."""
    if order.holds_all_terms and (arithmetic.stochastic or not BINARY32.holds(arithmetic.format)):
        limits.check(f"terms for order {order} in {arithmetic}", n, limits.WIDE_TERMS)


@dataclass(frozen=True)
class TreeOrder(Order):
    """An order that only asks its adder to add. Other adders then give its tree, its depth and its bounds."""

    # Whether it flushes subnormals, as global atomics do. An order whose depth is measured need not say.
    flushes: ClassVar[bool] = False
    # Whether it reads terms as they are stored, so that even a subnormal sum may have to be rounded.
    reads_wider_terms: ClassVar[bool] = False

    def depth(self, n: int) -> int | None:
        """The most additions that a term goes through, if that is quicker stated than measured."""
        return None


@dataclass(frozen=True)
class ValueOrder(Order):
    """An order that looks at values, as a compensated sum does. It has no tree, so it states its own bound."""

    @abstractmethod
    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array:
        """The worst-case error. `magnitude` is the sum of |terms|."""
