"""`asarray`: an array whose every operator rounds, for trying out an algorithm of your own.

It is the array that `evaluate` simulates on (programs/rounding.py), in the user's hands. So its values can be read
out, it can change its arithmetic, and a sum can name an order of its own.
"""

from __future__ import annotations

import sys
from typing import Any, Self

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array, finish, to_bits
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Layout, Source
from fpsim.compute import read_out
from fpsim.compute.programs.axes import Axis
from fpsim.compute.programs.layouts import laid_out
from fpsim.compute.programs.rounding import RoundingArray
from fpsim.compute.programs.simulation import Simulation
from fpsim.compute.settings import Settings
from fpsim.errors import InputError, UnsupportedError
from fpsim.gpu.devices import as_device
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.ieee.decimals import shortest
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, Format
from fpsim.orders.products.base import ProductOrder
from fpsim.orders.registry import as_order

_NUMPY_DTYPES: dict[Format, np.dtype[Any]] = {
    BINARY16: np.dtype("f2"),
    BINARY32: np.dtype("f4"),
    BINARY64: np.dtype("f8"),
}


class SimulatedArray(RoundingArray):
    """Values of one format. Arithmetic on them rounds in one arithmetic, and comparisons give NumPy booleans.

    Whatever cannot be simulated raises UnsupportedError. `numpy.asarray` and `float` read the values out.
    """

    # The code and the instruction that last asked this array for `__array__`.
    _asked_by: tuple[int, int] | None = None

    @property
    def arithmetic(self) -> Arithmetic:
        return self._settings.arithmetic

    @property
    def dtype(self) -> np.dtype[Any] | Format:
        """NumPy's dtype for the format, or the Format if NumPy has none. `astype` and `arithmetic=` take both."""
        return _NUMPY_DTYPES.get(self.arithmetic.format, self.arithmetic.format)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`dtype=x.dtype` asks for no change, so it is let through."""
        if options.get("dtype") is self.dtype:
            options = {key: value for key, value in options.items() if key != "dtype"}
        return super().__array_function__(function, types, args, options)

    def lift(self, operand: Any) -> Self:
        """Another simulated array must round as this one does. Once they meet, they share their random bits' count."""
        if not isinstance(operand, type(self)):
            return super().lift(operand)
        if operand.simulation is not self.simulation:
            if operand.arithmetic != self.arithmetic:
                both = f"one array is in {self.arithmetic} and the other in {operand.arithmetic}"
                raise InputError(f"{both}; convert one with .astype()")
            if operand._settings != self._settings:
                raise InputError("the arrays have different orders or devices; give fpsim.asarray the same for both")
            self.simulation.merge(operand.simulation)
        return operand

    def astype(self, arithmetic: Any) -> Self:
        """The values rounded into another arithmetic. A format name keeps this one's rounding."""
        target = arithmetic if isinstance(arithmetic, Arithmetic) else self.arithmetic.replace(format=arithmetic)
        simulation = self.simulation.changed(arithmetic=target, storage=target.format, result_format=target.format)
        return type(self)(laid_out(simulation.operate("convert", self.parts[0]), self._in_memory), simulation)

    # Sums in an order of their own

    def _summed(self, name: str, axis: Axis, order: Any, device: Any, seed: int | None, **options: Any) -> Self:
        simulation = self.simulation
        if (order, device, seed) != (None, None, None):
            if isinstance(order := self._sum_order if order is None else as_order(order), ProductOrder):
                raise UnsupportedError(f"order {order.name} is for dot and matmul, not for {name}")
            own_seed = None if self.arithmetic.stochastic else simulation.seed
            device = self._settings.device if device is None else as_device(device)
            simulation = self.simulation.changed(
                own_seed if seed is None else rng.check_seed(seed), order=order, device=device
            )
        array = RoundingArray(self.parts[0], simulation, self._template)
        return self.with_parts(*getattr(array, name)(axis, **options).parts)

    def sum(
        self, axis: Axis = None, *, order: Any = None, device: Any = None, seed: int | None = None,
        keepdims: bool = False,
    ) -> Self:  # fmt: skip
        """The sum in any of `reduce`'s orders. The order, the device and the schedule's seed default to the array's."""
        return self._summed("sum", axis, order, device, seed, keepdims=keepdims)

    def mean(
        self, axis: Axis = None, *, order: Any = None, device: Any = None, seed: int | None = None,
        keepdims: bool = False,
    ) -> Self:  # fmt: skip
        """The sum, divided by the exact count with one rounding."""
        return self._summed("mean", axis, order, device, seed, keepdims=keepdims)

    def var(
        self, axis: Axis = None, *, ddof: float = 0, order: Any = None, device: Any = None, seed: int | None = None,
        keepdims: bool = False,
    ) -> Self:  # fmt: skip
        """The variance in two passes, or by a library's own kernel."""
        return self._summed("var", axis, order, device, seed, ddof=ddof, keepdims=keepdims)

    def std(
        self, axis: Axis = None, *, ddof: float = 0, order: Any = None, device: Any = None, seed: int | None = None,
        keepdims: bool = False,
    ) -> Self:  # fmt: skip
        return self._summed("std", axis, order, device, seed, ddof=ddof, keepdims=keepdims)

    # Reading the values out

    def _values(self) -> Array:
        return laid_out(finish(self.parts[0], self.arithmetic.format), self._in_memory)

    def _as_source(self) -> Source:
        return Source(self._values(), self.arithmetic.format, Layout.of(self._in_memory), private=True)

    @property
    def bits(self) -> Any:
        """The bit patterns."""
        bits = to_bits(self._values(), self.arithmetic.format)
        return bits if self.ndim else bits.item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        caller = sys._getframe(1)
        read_out.refuse_store(caller)
        read_out.refuse_list(caller)
        self._asked_by = id(caller.f_code), caller.f_lasti
        return np.asarray(self._values(), dtype=dtype)

    def __float__(self) -> float:
        caller = sys._getframe(1)
        read_out.refuse_store(caller)
        if self._asked_by == (id(caller.f_code), caller.f_lasti):  # NumPy asks for both of a number in a list.
            raise UnsupportedError(read_out.COPIED)
        return self.item()

    def item(self) -> float:
        return float(self._values().item())

    def tolist(self) -> Any:
        return self._values().tolist()

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        return str(self._values()) if self.ndim else shortest(self.bits, self.arithmetic.format)

    def __repr__(self) -> str:
        return f"SimulatedArray({self}, {self.arithmetic})"


def asarray(
    values: Any, *, arithmetic: Any, order: Any = "sequential", device: Any = "h100", seed: int = 0
) -> SimulatedArray:
    """Values rounded once, to nearest-even, into an array whose operators round in `arithmetic`.

    Its sums and products follow `order`, as in `evaluate`. It is a copy, but a library's order sees the input's layout
    in memory. Under stochastic rounding every operation draws fresh random bits, which `seed` decides.

    `values` is a list or any library's array, and `device` is the GPU for orders that run on one. Returns a
    SimulatedArray. Raises InputError for values that are not real numbers, or a bad option.
    """
    resolved = as_arithmetic(arithmetic)
    settings = Settings(resolved, resolved.format, resolved.format, as_order(order), as_device(device))
    simulation = Simulation(settings, rng.check_seed(seed), keeps_layouts=True)
    if isinstance(values, SimulatedArray):
        simulation.merge(values.simulation)
    source = as_source(values)
    return SimulatedArray.of(settings.store(source), source, simulation)
