"""Usual mistakes in a program's implementation. Each is made on purpose, to see whether it gives the wrong result."""

from __future__ import annotations

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fpsim.array.containers import Array, spacing
from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, merged
from fpsim.compute.programs.double import DoubleArray
from fpsim.errors import FpsimError

# What an option is often set to instead. The epsilons are the defaults of well-known libraries and models.
USUAL_OPTIONS: dict[str, tuple[Any, ...]] = {
    "eps": (0.0, 1e-12, 1e-8, 2.0**-23, 1e-6, 1e-5, 1e-4, 1e-3),
    "ddof": (0, 1),
    "causal": (False, True),
    "mask": (None,),
    "scale": (1.0,),
    "axis": (0, -1),
}
# Each kind of step that can slip, and how. `which` says which step of that kind it was.
SLIPS = {
    "divisor": "{which} mean was divided by n - 1",
    "sum": "{which} sum left out its last term",
    "product": "{which} matrix product left out its last term",
    "erf": "{which} erf was approximated by tanh, as in GELU's fast form",
}
# Only the first few steps of each kind are tried.
ORDINALS = ("first", "second", "third", "fourth")
# The cubic coefficient of GELU's fast form, 0.044715, for an argument that is smaller by the root of 2.
_TANH_CUBIC = 2 * 0.044715
# A wrong result has rounding errors of its own, which may be this many times those of the right one.
LEEWAY = 2


@dataclass
class _Slip:
    """Step number `step` of this `kind` goes wrong. `seen` counts the steps of each kind so far."""

    kind: str = ""
    step: int = 0
    seen: Counter[str] = field(default_factory=Counter)

    def strikes(self, kind: str) -> bool:
        self.seen[kind] += 1
        return (kind, self.seen[kind] - 1) == (self.kind, self.step)


class _SlippingArray(DoubleArray):
    def __init__(self, values: Array, slip: _Slip) -> None:
        super().__init__(values)
        self.slip = slip

    def with_parts(self, *parts: Array) -> Self:
        return type(self)(parts[0], self.slip)

    def constant(self, values: Array) -> Self:
        return self.with_parts(np.array(values, dtype=np.float64))

    def over(self, count: float) -> Self:
        return super().over(count - self.slip.strikes("divisor"))

    def sum_over(self, axes: Shape) -> Self:
        if self.slip.strikes("sum"):
            return self.with_parts(merged(self.parts[0], axes)[..., :-1].sum(-1))
        return super().sum_over(axes)

    def product(self, b: Self, c: Self | None) -> Self:
        if self.slip.strikes("product"):
            return DoubleArray.product(self[..., :-1], b[..., :-1, :], c)
        return super().product(b, c)

    def apply(self, name: str, *operands: Self) -> Self:
        if name == "erf" and self.slip.strikes("erf"):
            x = operands[0].parts[0]
            return self.with_parts(np.tanh(2 / math.sqrt(math.pi) * (x + _TANH_CUBIC * x**3)))
        return super().apply(name, *operands)


def _answer(operation: Program, slip: _Slip) -> Array:
    return operation.run(lambda values: _SlippingArray(values.astype(np.float64), slip)).parts[0]


def _mistakes(operation: Program) -> Iterator[tuple[str, str, Program, _Slip]]:
    """Each mistake's family, its description, and the computation that makes it."""
    for name, value in operation.options.items():
        for other in USUAL_OPTIONS.get(name, ()):
            if np.ndim(value) or other != value:
                changed = replace(operation, options=operation.options | {name: other})
                yield name, f"it was computed with {name}={other}", changed, _Slip()
    parameters = inspect.signature(operation.program).parameters.values()
    for number, (parameter, values) in enumerate(zip(parameters, operation.inputs, strict=False)):
        if parameter.default is None and values is not None:
            inputs = (*operation.inputs[:number], None, *operation.inputs[number + 1 :])
            yield parameter.name, f"the {parameter.name} was left out", replace(operation, inputs=inputs), _Slip()
    counted = _Slip()
    _answer(operation, counted)
    for (kind, phrase), (step, ordinal) in itertools.product(SLIPS.items(), enumerate(ORDINALS)):
        if step < counted.seen[kind]:
            which = "the" if counted.seen[kind] == 1 else f"the {ordinal}"
            yield f"{kind} {step}", phrase.format(which=which), operation, _Slip(kind, step)


def likely_mistakes(operation: Program, values: Array, room: Array) -> list[str]:
    """The mistakes that give `values` to within rounding's `room`: the closest of each family."""
    closest: dict[str, tuple[float, str]] = {}
    for family, description, mistaken, slip in _mistakes(operation):
        with suppress(FpsimError), np.errstate(all="ignore"):
            answer = _answer(mistaken, slip)
            if answer.shape != values.shape:
                continue
            apart = np.where(answer == values, 0.0, np.abs(answer - values))
            # The room is the right answer's, and this one may be far larger.
            if np.all(apart <= LEEWAY * (room + spacing(answer, operation.settings.result_format))):
                closest[family] = min(closest.get(family, (np.inf, "")), (float(apart.sum()), description))
    return [description for _, description in closest.values()]
