"""A JAX function as an operation, as in `evaluate(jax.grad(loss), params, batch)`.

A function is first run on simulated arrays, as one in NumPy's style. If that fails for a reason that points to JAX, it
is traced instead, and `fpsim.jax` runs its jaxpr. The operation's result is its float leaves, end to end.
"""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fpsim.array.containers import Array, finish
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.compute.operations.arguments import shared_and_own
from fpsim.compute.operations.base import Progress, Shape
from fpsim.compute.operations.function import Function
from fpsim.compute.programs.double import DoubleArray
from fpsim.compute.programs.reference import Lift
from fpsim.compute.programs.rounding import RoundingArray
from fpsim.compute.programs.simulation import Simulation
from fpsim.compute.settings import resolve
from fpsim.errors import InputError
from fpsim.gpu.machine.finished_run import Run
from fpsim.ieee.formats import Format
from fpsim.orders.base import PassCache

if TYPE_CHECKING:
    from fpsim.jax.tracing import Traced


class FloatLeaf(NamedTuple):
    """The leaf with this `number` among all of them lies at `places` in the flat result, and is in `format`."""

    number: int
    name: str
    shape: Shape
    format: Format
    places: slice

    def of(self, flat: Any) -> Array:
        """Its part of an array with an element for each output, or of one number that stands for all."""
        return np.asarray(np.ravel(flat)[self.places].reshape(self.shape) if np.ndim(flat) else flat)


def _failed_in_jax(error: BaseException) -> bool:
    """Whether JAX was handed a simulated array, or the function asked one for something that only JAX's have."""
    error = error.__cause__ or error
    if isinstance(error, TypeError | ValueError | AttributeError) and DoubleArray.__name__ in str(error):
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] == "jax" for module in modules)


def traced_instead(
    function: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any], error: Exception
) -> Traced:
    """The trace of a function that gave `error` on simulated arrays. If it is no JAX function, that is raised."""
    if "jax" not in sys.modules:
        raise error
    import jax

    from fpsim.jax.tracing import Traced, holds_jax_values

    if not (holds_jax_values(inputs) or isinstance(function, jax.stages.Wrapped) or _failed_in_jax(error)):
        raise error
    try:
        return Traced(function, inputs, shared_and_own(options)[1])
    except InputError as refusal:
        uses_numpy = isinstance(refusal.__cause__, jax.errors.TracerArrayConversionError)
        ran_as_numpy = error.__cause__ is not None or "not simulated" in str(error)
        raise error if uses_numpy and ran_as_numpy and not _failed_in_jax(error) else refusal from refusal.__cause__


@dataclass(eq=False)
class JaxFunction(Function):
    """The function's widest float type takes the arithmetic, and a narrower one keeps its own rounding."""

    traced: Traced
    float_leaves: tuple[FloatLeaf, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], traced: Traced, options: dict[str, Any]) -> Self:
        """A format that `options` leave out is the function's own."""
        shared, own = shared_and_own(options)
        shared = {name: value for name, value in shared.items() if value is not None}
        if "arithmetic" not in shared:
            shared = {"arithmetic": traced.wide, "storage": traced.storage} | shared
        # One array is needed to make the constants from, even if the only argument is a key.
        sources = (*traced.sources, None if any(traced.sources) else as_source(np.zeros(1, np.float32)))
        settings, leaves, size = resolve([], **shared), [], 0
        for number, (name, shape, fmt) in enumerate(traced.leaves):
            if fmt is not None:
                own_format = "result_format" not in shared and fmt != traced.wide
                places = slice(size, size := size + math.prod(shape))
                leaves.append(FloatLeaf(number, name, shape, fmt if own_format else settings.result_format, places))
        if not leaves:
            raise InputError(f"{traced.name} returns no floats, so there is nothing to round")
        if len(formats := {leaf.format for leaf in leaves}) == 1:
            settings = resolve([], **shared | {"result_format": formats.pop()})
        shape = leaves[0].shape if traced.is_one_array else (size,)
        return cls._made(sources, settings, shape, own, function, (), traced, tuple(leaves))

    @property
    def seeded(self) -> bool:
        return super().seeded or bool(self.traced.varying)

    @property
    def has_narrow_types(self) -> bool:
        return len(self.traced.formats | {self.traced.wide}) > 1

    def _leaves(self, arrays: Sequence[Any]) -> list[Any]:
        from fpsim.jax.interpreter import run

        with np.errstate(all="ignore"):
            return run(self.traced, arrays, next(array for array in arrays if array is not None))

    def leaves_on(self, lift: Lift) -> list[Any]:
        """Every leaf of the result, on the kind of array that `lift` makes."""
        return self._leaves([None if x is None else lift(x) for x in self.inputs])

    @cached_property
    def reference_leaves(self) -> list[Any]:
        return self.leaves_on(DoubleArray.of)

    def program(self, *arrays: Any, **options: Any) -> Any:  # type: ignore[override]
        leaves = self._leaves(arrays)
        if self.traced.is_one_array:
            return leaves[0].copy()
        return np.concatenate([leaves[leaf.number].ravel() for leaf in self.float_leaves])

    def simulated_leaves(self, seed: int, progress: Progress | None = None) -> tuple[list[Any], list[Run]]:
        """Every leaf as a plain array, and the launches behind them."""
        simulation = Simulation(self.settings, seed, progress)
        given = zip(self.inputs, self.sources, strict=True)
        leaves = self._leaves(
            [None if x is None or own is None else RoundingArray.of(x, own, simulation) for x, own in given]
        )
        for leaf in self.float_leaves:
            values = simulation.converted(leaves[leaf.number].parts[0], self.settings.arithmetic.format, leaf.format)
            leaves[leaf.number] = finish(np.array(values), leaf.format)
        return leaves, simulation.runs

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        leaves, runs = self.simulated_leaves(seed, progress)
        return np.concatenate([leaves[leaf.number].ravel() for leaf in self.float_leaves]).reshape(self.shape), runs
