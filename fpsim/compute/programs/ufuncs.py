"""NumPy's elementwise functions on a `ProgramArray`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim.array.elementwise import broadcast_shape
from fpsim.array.operands import COMPARISONS, INTEGRAL, TESTS
from fpsim.compute.programs import composites
from fpsim.errors import UnsupportedError

if TYPE_CHECKING:
    from fpsim.compute.programs.base import ProgramArray

_SAME_NAME = ("sqrt", "fma", "exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "rsqrt")
# NumPy's names for what rounds once, and the names that `ProgramArray.apply` takes.
_PRIMITIVES = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}
_PRIMITIVES |= {name: name for name in _SAME_NAME}
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "negative": lambda x: x.negated(),
    "positive": lambda x: x.copy(),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "absolute": lambda x: x.chosen(np.signbit(x), -x, x),
    "fabs": abs,
    "copysign": lambda x, sign: x.chosen(np.signbit(x) == np.signbit(sign), x, -x),
    "maximum": lambda a, b: a.chosen((a >= b) | np.isnan(a), a, b),
    "minimum": lambda a, b: a.chosen((a <= b) | np.isnan(a), a, b),
    "fmax": lambda a, b: a.chosen((a >= b) | np.isnan(b), a, b),
    "fmin": lambda a, b: a.chosen((a <= b) | np.isnan(b), a, b),
}
# Powers that NumPy itself computes by a simpler operation.
_POWERS = {2: "square", 0.5: "sqrt", -1: "reciprocal"}
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}


def not_simulated(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} is not simulated, and fpsim will not use the host's instead")


def call(kind: ProgramArray, name: str, *given: Any) -> Any:
    """The ufunc of this name. Plain operands become arrays like `kind`."""
    if name == "power" and isinstance(given[1], int | float) and given[1] in _POWERS:
        return call(kind, _POWERS[given[1]], given[0])
    operands = [kind.lift(operand) for operand in given]
    first = operands[0]
    if name == "matmul":
        return first.matmul(operands[1])
    if any(operand.shape != first.shape for operand in operands):
        broadcast_shape(*(operand.shape for operand in operands))
    with np.errstate(all="ignore"):
        if name in _PRIMITIVES:
            return kind.apply(_PRIMITIVES[name], *operands)
        if name in _COMPOSITES:
            return _COMPOSITES[name](*operands)
        if name in COMPARISONS:
            return first.compared(name, operands[1])[()]
        if name in TESTS:
            return getattr(np, name)(first.parts[0])
        if name in INTEGRAL or name == "sign":
            return first.stepped(name)
    raise not_simulated(f"numpy.{name}")


def dispatch(kind: ProgramArray, name: str, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `__array_ufunc__` returns."""
    if method == "__call__" and not options:
        return call(kind, name, *inputs)
    writes = options["out"][0] if "out" in options else inputs[0] if method == "at" else kind
    if not isinstance(writes, type(kind)):
        raise UnsupportedError(
            "a store into a plain array leaves the simulated array; make it with numpy.zeros_like(x, shape=...)"
        )
    if method == "__call__" and options.keys() == {"out"}:
        writes[...] = call(kind, name, *inputs)
        return writes
    if method == "at" and name == "add":
        return composites.add_at(*inputs)
    if method == "outer" and not options:
        a, b = (kind.lift(operand) for operand in inputs)
        return call(kind, name, a.reshape(a.shape + (1,) * b.ndim), b)
    if method == "reduce" and name in _REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
        return getattr(kind, _REDUCTIONS[name])(**{"axis": 0, **options})
    called = name if method == "__call__" else f"{name}.{method}"
    raise not_simulated(f"numpy.{called} with {', '.join(options)}=" if options else f"numpy.{called}")
