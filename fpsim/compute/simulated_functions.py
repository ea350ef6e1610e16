"""NumPy's functions on a `SimulatedArray`, which keep track of its tags and its layout."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim.array.containers import Array
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.metadata import refuse_masked
from fpsim.compute import layout_templates as layouts
from fpsim.compute.draw_history import DrawHistory
from fpsim.compute.programs import composites
from fpsim.compute.programs.functions import INSPECTING, JOINING, REARRANGING, checked_call, method_for
from fpsim.compute.programs.ufuncs import not_simulated

if TYPE_CHECKING:
    from fpsim.compute.simulated_array import SimulatedArray


def history_of(operands: Iterable[Any]) -> DrawHistory:
    """The history of values computed from these operands, of which only simulated arrays have one."""
    return DrawHistory.joining(x._history for x in operands if hasattr(x, "_history"))


def template_of(operand: Any) -> Array:
    if isinstance(operand, np.ndarray | np.generic | float):
        return np.asarray(operand).view()
    template: Array = operand._template if hasattr(operand, "_template") else as_source(operand).values.view()
    return template


def _is_memory_order(argument: Any) -> bool:
    return isinstance(argument, str) and argument.upper() in ("A", "K")


def _rearranged(array: SimulatedArray, function: Any, rest: list[Any], options: dict[str, Any]) -> SimulatedArray:
    if function.__name__ in ("ravel", "reshape") and any(map(_is_memory_order, (*rest, *options.values()))):
        array = array._like(layouts.laid_out(array._data, array._template), array._history)
    return array._moved(lambda x: function(x, *rest, **options))


def dispatch(kind: SimulatedArray, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `__array_function__` returns."""
    name = function.__name__
    if not args or options.keys() & {"out", "dtype"}:
        raise not_simulated(f"this call of numpy.{name}")
    first, *rest = args
    if isinstance(first, type(kind)):
        if (method := method_for(first, name)) is not None and options.keys() <= {"axis", "keepdims", "ddof"}:
            return checked_call(name, method, *rest, **options)
        if name in REARRANGING:
            return _rearranged(first, function, rest, options)
        if name in INSPECTING:
            return function(np.asarray(first), *rest, **options)
        if name in ("zeros_like", "ones_like") and not rest:
            filled = function(np.asarray(first), **options)
            return kind._like(kind._items(filled), history_of([first]), filled)
    if name in JOINING:
        parts = list(first)
        items = function([kind._items(part) for part in parts], *rest, **options)
        template = function([layouts.of_copy(template_of(part)) for part in parts], *rest, **options)
        return kind._like(items, history_of(parts), template)
    if name == "where" and len(args) == 3:
        refuse_masked(first)
        items = np.where(np.asarray(first), kind._items(args[1]), kind._items(args[2]))
        return kind._result(name, items, True, args)
    if (composite := composites.for_function(function)) is not None:
        return checked_call(name, composite, *args, **options)
    raise not_simulated(f"this call of numpy.{name}")
