"""What an order is, and what it may know about the sum it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from fpsim.array.adders import Adder, Terms
from fpsim.array.containers import Array
from fpsim.array.sources import Layout
from fpsim.errors import InputError, quoted
from fpsim.gpu.devices import Device
from fpsim.gpu.machine.groups import Job
from fpsim.gpu.machine.lockstep import Recording, record
from fpsim.gpu.machine.runs import Run
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format


@dataclass(frozen=True)
class Task:
    """The job that an order is asked to do. `layout` and `axis` describe the input of a sum or a mean.

    `converted` means that the input's dtype was not `storage`, so a library would be given a copy of it.
    """

    op: str
    arithmetic: Arithmetic
    storage: Format
    device: Device
    n: int
    layout: Layout | None = None
    axis: int | None = None
    converted: bool = False

    @property
    def divisor(self) -> int:
        """What takes an error or a size from the sum's scale to the result's: a mean's count, and never 0."""
        return max(self.n, 1) if self.op == "mean" else 1


@dataclass
class Context:
    """One run of an order.

    `sizes` gives the terms' magnitudes, where they are known. `runs` collects the launches. `recordings`,
    if given, lets a later run with another seed reuse this one's lockstep passes.
    """

    task: Task
    seed: int = 0
    sizes: Callable[[], Array] | None = None
    recordings: dict[int, Recording] | None = None
    progress: Callable[[float], None] | None = None
    stepped: bool = False
    runs: list[Run] = field(default_factory=list)

    def launch(self, kernel: Callable[..., object], *args: Any, adder: Adder, **options: Any) -> list[Array]:
        """Run one of the built-in kernels, and return its buffers' final cells."""
        job = Job(kernel, args, adder=adder, device=self.task.device, max_steps=np.inf, **options)
        if self.stepped:
            from fpsim.gpu.machine.stepped import step

            run = step(job, self.seed)
        else:
            recording = (self.recordings or {}).get(len(self.runs)) or record(job, self.seed)
            if self.recordings is not None and recording.reusable:
                self.recordings[len(self.runs)] = recording
            run = recording.run(self.seed)
        self.runs.append(run)
        return run.outputs


def option(default: Any, allowed: Any = None) -> Any:
    """An order's option. `allowed` is a range of integers or a tuple of words."""
    return field(default=default, metadata={"allowed": allowed})


@dataclass(frozen=True)
class Order(ABC):
    """A way to add terms up. Its dataclass fields are its options, and its docstring's first line lists it."""

    name: ClassVar[str]
    family: ClassVar[str]
    # Whether the sum starts from +0 rather than from its first term, which decides the sign of a zero.
    from_zero: ClassVar[bool] = False
    # Whether a dot product's c starts the sum rather than being added last.
    chained: ClassVar[bool] = False
    # Whether the order is a program over any adder, and so has a tree and a depth.
    traceable: ClassVar[bool] = True
    # Whether a whole array is read in the order of its memory rather than of its indices.
    follows_memory: ClassVar[bool] = False
    # Whether the outputs of a batch may be computed a piece at a time.
    divisible: ClassVar[bool] = True
    # Whether it flushes subnormals, as global atomics do. An order whose depth is measured need not say.
    flushes: ClassVar[bool] = False
    # Whether it stands for code on a GPU, so that reports name the device and call the result a prediction.
    on_gpu: ClassVar[bool] = False

    text: str = field(default="", kw_only=True, compare=False)

    def __str__(self) -> str:
        return self.text or self.name

    @property
    def seeded(self) -> bool:
        """Whether the result can depend on the seed, stochastic rounding apart."""
        return False

    def check(self, task: Task) -> None:  # noqa: B027
        """Refuse a task that this order has no model for."""

    def evidence(self, task: Task) -> str:
        """How far this model is confirmed for the task."""
        return "model"

    def working_arithmetic(self, task: Task) -> Arithmetic:
        """What the order adds in."""
        return task.arithmetic

    def dividing_arithmetic(self, task: Task) -> Arithmetic:
        """What a mean's division rounds in."""
        return self.working_arithmetic(task)

    def operand_arithmetic(self, task: Task) -> Arithmetic | None:
        """What stored inputs are converted to as they are read, if anything."""
        return self.working_arithmetic(task)

    def own_bound(self, task: Task, terms: Terms, start: Array | None, magnitude: Array) -> Array | None:
        """The worst-case error of an order that has no tree to measure. `magnitude` is the sum of |terms|."""
        return None

    def depth(self, n: int) -> int | None:
        """The most additions that a term goes through, if that is quicker stated than measured."""
        return None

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


def parse_version(order: str, text: str) -> tuple[int, int]:
    """(major, minor) of a library version. A bare major number means that series' last release."""
    parts = text.split(".")
    if not (len(parts) <= 3 and all(part.isascii() and part.isdigit() and len(part) < 5 for part in parts)):
        raise InputError(f"order {order}: version must look like 2.3, not {quoted(text)}")
    return int(parts[0]), int(parts[1]) if len(parts) > 1 else 9999
