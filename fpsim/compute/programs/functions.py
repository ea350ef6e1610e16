"""NumPy's other functions on a `ProgramArray`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim.compute.programs import composites
from fpsim.compute.programs.einsum import einsum
from fpsim.compute.programs.ufuncs import not_simulated

if TYPE_CHECKING:
    from fpsim.compute.programs.base import ProgramArray

# These only move elements about, and so may run on the parts as they are.
REARRANGING = frozenset(
    "reshape ravel transpose swapaxes moveaxis squeeze expand_dims flip roll take repeat tile broadcast_to "  # noqa: SIM905
    "copy diagonal atleast_1d atleast_2d take_along_axis matrix_transpose fliplr flipud delete "
    "sliding_window_view".split()
)
JOINING = frozenset(("concatenate", "stack", "vstack", "hstack", "column_stack"))
# These give integers.
INSPECTING = frozenset(("shape", "ndim", "size", "argsort", "nonzero", "count_nonzero"))
_FILLING = frozenset(("zeros_like", "ones_like", "full_like", "empty_like"))
_METHODS = {"amax": "max", "amin": "min"} | {
    name: name for name in ("sum", "mean", "var", "std", "max", "min", "argmax", "argmin", "cumsum")
}


def method_for(array: Any, name: str) -> Callable[..., Any] | None:
    """The array's method that does the work of NumPy's function of this name."""
    return getattr(array, _METHODS[name]) if name in _METHODS else None


def checked_call(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Call our version of a NumPy function, unless it is given an argument that only NumPy's takes."""
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError:
        raise not_simulated(f"this call of numpy.{name}") from None
    return function(*args, **options)


def dispatch(kind: ProgramArray, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `__array_function__` returns."""
    name = function.__name__
    if not args or options.keys() & {"out", "dtype"}:
        raise not_simulated(f"this call of numpy.{name}")
    first, *rest = args
    if name in JOINING:
        return kind.joined(lambda *parts: function(parts, *rest, **options), *first)
    if name == "where" and len(args) == 3:
        return kind.chosen(*args)
    if name == "einsum" and isinstance(first, str) and options.keys() <= {"optimize"}:
        kind.check_library("einsum", None)
        return einsum(first, *map(kind.lift, rest))
    array = kind.lift(first)
    if name in REARRANGING:
        return array.moved(lambda part: function(part, *rest, **options))
    if name in INSPECTING:
        return function(array.parts[0], *rest, **options)
    if name in _FILLING:
        fill = np.zeros_like if name == "empty_like" else function
        return kind.constant(fill(np.empty_like(array.parts[0], np.float64), *rest, **options))
    if (method := method_for(array, name)) is not None:
        return checked_call(name, method, *rest, **options)
    if (composite := composites.for_function(function)) is not None:
        return checked_call(name, composite, array, *rest, **options)
    raise not_simulated(f"numpy.{name}")
