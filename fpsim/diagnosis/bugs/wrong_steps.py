"""Usual bugs in a program: a wrong option, a missing input, or a slip in one step.

Each is made on purpose, in float64, to see whether it gives the user's result. To add one, list an option's usual
values in `USUAL_OPTIONS`, or name a slip in `SLIPS` and make it in `_SlippingArray`.
"""

from __future__ import annotations

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from fpsim.array.containers import Array, same_bits, spacing
from fpsim.compute.operations.program import Program
from fpsim.compute.programs.axes import Shape, count_along, merged
from fpsim.compute.programs.double import DoubleArray
from fpsim.diagnosis.bugs.one_pass_variance import one_pass_variance
from fpsim.diagnosis.fits import Fit, accounts_for, finite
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
    "variance": "{which} variance was divided by n - 1",
    "sum": "{which} sum left out its last term",
    "start": "{which} sum left out its first term",
    "product": "{which} matrix product left out its last term",
    "product start": "{which} matrix product left out its first term",
    "erf": "{which} erf was approximated by tanh, as in GELU's fast form",
}
# Only the first few steps of each kind are tried.
ORDINALS = ("first", "second", "third", "fourth")
# The cubic coefficient of GELU's fast form, 0.044715, for an argument that is smaller by the root of 2.
_TANH_CUBIC = 2 * 0.044715
# A wrong result has rounding errors of its own, which may be this many times those of the right one.
LEEWAY = 2
REMEMBERED_OUTPUTS = 2**16


@dataclass
class _Slip:
    """Step number `step` of this `kind` goes wrong, or each one if it is None. `seen` counts the steps so far."""

    kind: str = ""
    step: int | None = 0
    seen: Counter[str] = field(default_factory=Counter)

    def strikes(self, kind: str) -> bool:
        self.seen[kind] += 1
        return kind == self.kind and self.step in (None, self.seen[kind] - 1)


def _kept(without_first: bool) -> slice:
    return slice(1, None) if without_first else slice(-1)


class _SlippingArray(DoubleArray):
    """`squares` says whether its elements, or the terms that they add up, are squares. A sum has its `count`."""

    shared: _Slip
    squares = False
    count = 0

    def reshape(self, *shape: Any) -> Self:
        result = super().reshape(*shape)
        result.squares, result.count = self.squares, self.count
        return result

    def sum_over(self, axes: Shape) -> Self:
        last, first = self.shared.strikes("sum"), self.shared.strikes("start")
        terms = merged(self.parts[0], axes)[..., _kept(first)] if last or first else None
        total = super().sum_over(axes) if terms is None else self.with_parts(terms.sum(-1))
        total.squares, total.count = self.squares, count_along(axes, self.shape)
        return total

    def product(self, b: Self, c: Self | None) -> Self:
        last, first = self.shared.strikes("product"), self.shared.strikes("product start")
        if last or first:
            return DoubleArray.product(self[..., _kept(first)], b[..., _kept(first), :], c)
        return super().product(b, c)

    def apply(self, name: str, *operands: Self) -> Self:
        if name == "erf" and self.shared.strikes("erf"):
            x = operands[0].parts[0]
            return self.with_parts(np.tanh(2 / math.sqrt(math.pi) * (x + _TANH_CUBIC * x**3)))
        total, last = operands[0], operands[-1]
        is_mean = name == "div" and total.count and not last.ndim and last.parts[0] == total.count
        if is_mean and self.shared.strikes("variance" if total.squares else "divisor"):
            operands = total, self.constant(last.parts[0] - 1)
        result = super().apply(name, *operands)
        result.squares = name == "mul" and total is last
        return result


def _answer(operation: Program, slip: _Slip) -> Array:
    return operation.run(partial(_SlippingArray.of, shared=slip)).parts[0]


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
    for kind, phrase in SLIPS.items():
        count = counted.seen[kind]
        for step, ordinal in enumerate(ORDINALS[:count]):
            which = "the" if count == 1 else f"the {ordinal}"
            yield f"{kind} {step}", phrase.format(which=which), operation, _Slip(kind, step)
        if count > 1:
            yield f"every {kind}", phrase.format(which="every"), operation, _Slip(kind, None)


class WrongSteps:
    """The usual bugs of one program. What each gives is remembered, unless the result is large."""

    def __init__(self, program: Program, remembers: bool = False) -> None:
        self.program = program
        self._remembers = remembers or math.prod(program.shape) <= REMEMBERED_OUTPUTS

    def _answers(self) -> Iterator[tuple[str, str, Array]]:
        for family, description, mistaken, slip in _mistakes(self.program):
            with suppress(FpsimError):
                if (answer := _answer(mistaken, slip)).shape == self.program.shape:
                    yield family, description, answer

    @cached_property
    def _remembered(self) -> list[tuple[str, str, Array]]:
        return list(self._answers())

    def suspects(self, fit: Fit, part: Callable[[Array], Array]) -> list[str]:
        """The bugs that account for a fit's errors in that `part` of the result: the closest of each family."""
        values, right = fit.observation.values, fit.hypothesis.answer
        closest: dict[str, tuple[float, str]] = {}
        for family, description, whole in self._remembered if self._remembers else self._answers():
            answer = part(whole)
            change = np.where(same_bits(answer, values), fit.error, answer - right)
            # The room is the right answer's, and this one may be far larger.
            room = LEEWAY * (fit.room + spacing(finite(answer), self.program.settings.result_format))
            if accounts_for(change, fit.error, room):
                apart = float(finite(np.abs(answer - values)).sum())
                closest[family] = min(closest.get(family, (np.inf, "")), (apart, description))
        if closest or values.shape != self.program.shape:
            return [description for _, description in closest.values()]
        return one_pass_variance(self.program, fit)
