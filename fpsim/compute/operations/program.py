"""`Program`: an operation of several steps, such as softmax, written once as a function of NumPy-style arrays.

The function runs on a `RoundingArray` to give the simulated bits, and on float64 or mpmath arrays to give the
reference. softmax.py is a short example.
"""

from __future__ import annotations

import copy
import inspect
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from fpsim.array.containers import Array, finish, pieces, same_bits
from fpsim.array.exact import Exact
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.compute.confirmation import Confirmation
from fpsim.compute.operations.arguments import shared_and_own
from fpsim.compute.operations.base import Operation, Progress, Shape
from fpsim.compute.programs import reference
from fpsim.compute.programs.base import ProgramArray
from fpsim.compute.programs.double import DoubleArray
from fpsim.compute.programs.reference import Lift
from fpsim.compute.programs.rounding import RoundingArray, order_for_sums
from fpsim.compute.programs.simulation import Simulation
from fpsim.compute.settings import Settings, resolve
from fpsim.errors import InputError, UnsupportedError, quoted
from fpsim.gpu.machine.finished_run import Run
from fpsim.orders.base import PassCache
from fpsim.orders.libraries.base import LibraryCall, LibraryOrder, check_operation, library_kernel
from fpsim.strict_json import json_number

# Where a step would be far larger than the inputs and the result, it is taken about this many elements at a time.
BLOCK_ELEMENTS = 2**21


@dataclass(eq=False)
class Program(Operation):
    """An operation that is a function of arrays. `inputs` are as stored, and None where one was left out.

    A subclass writes `program`, whose signature gives the inputs and the options, and refuses bad ones in `check`.
    With a `result_shape` too, it is refused or accepted before any work is done.
    """

    takes_matrices: ClassVar[bool] = True

    sources: tuple[Source | None, ...]
    inputs: tuple[Array | None, ...]

    @staticmethod
    @abstractmethod
    def program(*inputs: Any, **options: Any) -> Any:
        """The operation, on arrays of any kind."""

    @classmethod
    def check(cls, *shapes: Any, **options: Any) -> dict[str, Any]:
        """The options as `program` takes them, if they suit inputs of these shapes."""
        return options

    @classmethod
    def signature(cls) -> inspect.Signature:
        return inspect.signature(cls.program)

    @classmethod
    def prepare(cls, *inputs: Any, **options: Any) -> Self:
        """The registry has already filled in the operation's own defaults."""
        shared, own = shared_and_own(options)
        given = [None if x is None else as_source(x) for x in inputs]
        shapes = [None if x is None else x.values.shape for x in given]
        own = cls.check(*shapes, **own)
        shape = cls.result_shape(*shapes, **own)
        settings = cls._settings(given, shared)
        check_operation(settings.order, cls.name, settings.arithmetic.format, own)
        return cls._made(tuple(None if x is None else x.snapshot() for x in given), settings, shape, own)

    @classmethod
    def _settings(cls, sources: Sequence[Source | None], shared: dict[str, Any]) -> Settings:
        return resolve([source for source in sources if source is not None], cls.takes_blocks, **shared)

    @classmethod
    def _made(
        cls, sources: tuple[Source | None, ...], settings: Settings, shape: Shape | None, options: Any, *more: Any
    ) -> Self:
        stored = cls.store(sources, settings)
        operation = cls(settings, (), options, partial(np.zeros, ()), sources, stored, *more)
        operation.shape = operation.approximate.shape if shape is None else shape
        # Its own method would make a cycle, and the inputs would stay in memory until the collector next ran.
        operation.storage_error = copy.copy(operation).moved_by_storage
        return operation

    @classmethod
    def store(cls, sources: tuple[Source | None, ...], settings: Settings) -> tuple[Array | None, ...]:
        """The inputs, rounded into storage."""
        return tuple(None if source is None else settings.store(source) for source in sources)

    def call(self, *arrays: ProgramArray | None) -> ProgramArray:
        """The program's result for these inputs."""
        with np.errstate(all="ignore"):
            result: ProgramArray = self.program(*arrays, **self.options)
        return result

    def run(self, lift: Lift) -> ProgramArray:
        """The program's result for the stored inputs, on the kind of array that `lift` makes."""
        return self.call(*(None if x is None else lift(x) for x in self.inputs))

    # The reference

    def reference_program(self, *arrays: Any) -> ProgramArray:
        """The same function, in a form that loses less if there is one."""
        return self.call(*arrays)

    def _reference(self, inputs: Sequence[Array | None], lift: Lift) -> ProgramArray:
        with np.errstate(all="ignore"):
            return self.reference_program(*(None if x is None else lift(x) for x in inputs))

    @cached_property
    def approximate(self) -> Array:
        """The answer as float64 computes it."""
        return self._reference(self.inputs, DoubleArray.of).parts[0]

    @cached_property
    def reference_bits(self) -> int:
        formats = (self.settings.arithmetic.format, self.settings.storage, self.settings.result_format)
        return reference.reference_bits(formats, sum(x.size for x in self.inputs if x is not None))

    @cached_property
    def exact(self) -> Exact:
        if self.reference_bits == reference.DOUBLE_BITS:
            return Exact.of(self.approximate)
        reference.check_precise(math.prod(self.shape), *(x.size for x in self.inputs if x is not None))
        answer = reference.precise_answer(partial(self._reference, self.inputs))
        self._check_shape(answer.special.shape)
        return answer

    @cached_property
    def sample(self) -> reference.Sample:
        return reference.Sample.of(partial(self._reference, self.inputs))

    def confirm(self) -> Confirmation:
        return self.sample.confirm(self.exact, self.settings.result_format)

    def moved_by_storage(self) -> Array:
        """How far storing the inputs moved the answer, as float64 sees it."""
        given = [None if source is None else source.values for source in self.sources]
        if all(a is None or b is None or same_bits(a, b).all() for a, b in zip(given, self.inputs, strict=True)):
            return np.zeros(self.shape)
        unstored = self._reference(given, DoubleArray.of).parts[0]
        self._check_shape(unstored.shape)
        with np.errstate(all="ignore"):
            return np.where(same_bits(self.approximate, unstored), 0.0, self.approximate - unstored)

    def _check_shape(self, shape: Shape) -> None:
        if shape != self.shape:
            raise UnsupportedError(f"the result's shape depends on rounding: it is both {self.shape} and {shape}")

    # The simulation

    def _library_call(self, seed: int) -> LibraryCall:
        settings = self.settings
        layout = next(source.layout for source in self.sources if source is not None)
        return LibraryCall(settings.arithmetic, settings.storage, settings.result_format, settings.device, seed, layout)

    @property
    def evidence(self) -> str:
        order = self.settings.order
        if isinstance(order, LibraryOrder) and order.kernel(self.name) is not None:
            return order.kernel_evidence(self.name, self._library_call(0), self.options)
        return "model"

    @property
    def seeded(self) -> bool:
        order = self.settings.order
        if isinstance(order, LibraryOrder) and order.kernel(self.name) is not None:
            return super().seeded or order.kernel_is_seeded(self.name, self._library_call(0), self.options)
        return super().seeded

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        simulation = Simulation(self.settings, seed, progress)
        if (kernel := library_kernel(self.settings.order, self.name)) is not None:
            values = kernel(self._library_call(seed), *self.inputs, **self.options)
        else:
            given = zip(self.inputs, self.sources, strict=True)
            arrays = (None if x is None or own is None else RoundingArray.of(x, own, simulation) for x, own in given)
            values = self.call(*arrays).parts[0]
        self._check_shape(np.shape(values))
        values = simulation.converted(values, self.settings.arithmetic.format, self.settings.result_format)
        return finish(np.array(values), self.settings.result_format), simulation.runs

    @property
    def stated_options(self) -> dict[str, Any]:
        stated = {name: _stated(value) for name, value in self.options.items()}
        if (other := order_for_sums(self.settings.order)) is not self.settings.order:
            stated["sum_order"] = str(other)
        return stated


def _stated(option: Any) -> Any:
    """An option as JSON can hold it."""
    if isinstance(option, tuple | list):
        return [_stated(item) for item in option]
    if isinstance(option, np.generic):
        return _stated(option.item())
    if isinstance(option, float):
        return json_number(option)
    if option is None or isinstance(option, int | str):
        return option
    return f"an array of shape {tuple(option.shape)}" if hasattr(option, "shape") else quoted(option)


def row_blocks(rows: int, row_size: int, shared_size: int) -> list[slice]:
    """Blocks of a result's rows, each of which makes `row_size` elements on the way and reads all of `shared_size`."""
    return list(pieces(max(rows, 1), max(max(BLOCK_ELEMENTS, shared_size) // max(row_size, 1), 1)))


def check_fits(name: str, shape: Shape | None, wanted: Shape) -> None:
    """Refuse a weight or a bias of the wrong shape."""
    if shape is not None and shape != wanted:
        raise InputError(f"{name} must have shape {wanted}, not {shape}")
