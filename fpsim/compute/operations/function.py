"""The user's own function as an operation, as in `evaluate(lambda x: (x * x).sum(), data)`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from fpsim.array.exact import Exact
from fpsim.array.intake.foreign_arrays import as_source, integer_array
from fpsim.compute.operations.arguments import shared_and_own
from fpsim.compute.operations.program import Program
from fpsim.compute.programs import reference
from fpsim.errors import FpsimError, InputError, UnsupportedError, first_line


def _is_data(argument: Any) -> bool:
    """Whether an argument is to be simulated. Ints and arrays of ints or booleans count, index and mask."""
    if argument is None or isinstance(argument, int | str) or callable(argument):
        return False
    return isinstance(argument, list | tuple) or integer_array(argument) is None


def _plain(argument: Any) -> Any:
    """An argument that is not simulated, out of the caller's reach."""
    return integer_array(argument) if getattr(argument, "shape", ()) else argument


@dataclass(eq=False)
class Function(Program):
    """Float arguments are simulated, and are in `inputs`. Ints, masks and the like are in `arguments`, unchanged."""

    name = "function"
    takes_matrices = False

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    @classmethod
    def prepare(cls, function: Callable[..., Any], /, *inputs: Any, **options: Any) -> Self:
        shared, options = shared_and_own(options)
        if not inputs:
            raise InputError("a function needs at least one array as its input")
        simulated = [_is_data(x) for x in inputs]
        simulated[0] |= not any(simulated)
        sources = tuple(as_source(x).snapshot() if data else None for x, data in zip(inputs, simulated, strict=True))
        arguments = tuple(None if data else _plain(x) for x, data in zip(inputs, simulated, strict=True))
        return cls._made(sources, cls._settings(sources, shared), None, options, function, arguments)

    @cached_property
    def reference_bits(self) -> int:
        """A function may cancel more digits than float64 has to spare, which mpmath's sample shows."""
        if super().reference_bits == reference.PRECISE_BITS:
            return reference.PRECISE_BITS
        confirmation = self.sample.confirm(Exact.of(self.approximate), self.settings.result_format)
        return reference.DOUBLE_BITS if confirmation.agrees else reference.PRECISE_BITS

    @property
    def stated_options(self) -> dict[str, Any]:
        return {"function": self._function_name, **super().stated_options}

    @property
    def _function_name(self) -> str:
        return getattr(self.function, "__name__", "the function")

    def program(self, *arrays: Any, **options: Any) -> Any:  # type: ignore[override]
        given = [copy.copy(plain) if x is None else x for x, plain in zip(arrays, self.arguments, strict=True)]
        name = self._function_name
        try:
            result = self.function(*given, **options)
        except FpsimError:
            raise
        except Exception as error:
            if isinstance(error.__cause__, FpsimError):  # NumPy wraps what goes wrong in a store.
                raise error.__cause__ from None
            raise InputError(
                f"{name} failed on simulated arrays: {type(error).__name__}: {first_line(error)}"
            ) from error
        if type(result) not in {type(x) for x in arrays if x is not None}:
            raise UnsupportedError(
                f"{name} returned a plain {type(result).__name__}, not one simulated array: "
                "compute the result from the arguments, and join several with numpy.stack"
            )
        return result
