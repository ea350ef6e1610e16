"""Whether an operation is one sum for each output, however it was written.

`"sum"`, `lambda x: x.sum()` and `np.sum` are the same computation, and so are `"linear"` and `x @ w.T + b`. A user's
function is run once, and the steps that round are logged. If they spell a sum, a mean, a dot product or a matrix
product, the function is judged as that operation, with its exact answer, its bounds and all its known orders.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from fpsim.array.containers import Array, container, same_bits
from fpsim.array.intake.sources import Layout, Source
from fpsim.array.rounding.operations import operate
from fpsim.compute.operations.array_mean import Mean
from fpsim.compute.operations.array_sum import Sum
from fpsim.compute.operations.base import Operation
from fpsim.compute.operations.dot_product import Dot
from fpsim.compute.operations.function import Function
from fpsim.compute.operations.matrix_product import Matmul
from fpsim.compute.operations.summation import Summation
from fpsim.compute.programs.axes import Shape, count_along, merged
from fpsim.compute.programs.double import DoubleArray
from fpsim.compute.programs.numpy_composites import scatter_turns
from fpsim.errors import FpsimError, UnsupportedError
from fpsim.ieee.arithmetic import Arithmetic

# The longest sequences of steps that make one sum. The last step of each may be missing.
_SPELLINGS = (("sum", "div"), ("mul", "sum", "add"), ("product", "add"))
# A scatter is a sum if its elements' terms, padded to one length, are at most so many.
MOST_PADDED_TERMS = 2**25


class _Step(NamedTuple):
    name: str
    operands: list[Array]
    result: Array
    axes: Shape = ()


def _more_than_a_sum(*_: Any) -> NoReturn:
    raise UnsupportedError("the function is more than one sum")


def _starts_a_spelling(names: tuple[str, ...]) -> bool:
    return any(spelling[: len(names)] == names for spelling in _SPELLINGS)


def could_spell_a_sum(names: tuple[str, ...]) -> bool:
    """Whether a function whose steps have these names may be one sum."""
    return names not in ((), ("mul",)) and _starts_a_spelling(names)


class _LoggingArray(DoubleArray):
    shared: list[_Step]

    def _logged(self, name: str, operands: Any, compute: Any, axes: Shape = ()) -> Self:
        if not _starts_a_spelling((*(step.name for step in self.shared), name)):
            _more_than_a_sum()
        result: Self = compute()
        self.shared.append(_Step(name, [x.parts[0] for x in operands], result.parts[0].copy(), axes))
        # What was logged must stay as it is, so a function that would write to it is left to be a program.
        for operand in operands:
            operand.parts[0].flags.writeable = False
        return result

    def apply(self, name: str, *operands: Self) -> Self:
        return self._logged(name, operands, lambda: DoubleArray.apply(self, name, *operands))

    def sum_over(self, axes: Shape) -> Self:
        return self._logged("sum", [self], lambda: DoubleArray.sum_over(self, axes), axes)

    def product(self, b: Self, c: Self | None) -> Self:
        result = self._logged("product", [self, b], lambda: DoubleArray.product(self, b, None))
        return result if c is None else self.apply("add", result, c)

    def scattered(self, index: Array, terms: Self) -> Self:
        """A row for each element, with its terms in turn and then zeros."""
        by_element, turns = scatter_turns(index)
        shape = self.size, 2 + turns.max(initial=-1)
        if self.shared or math.prod(shape) > MOST_PADDED_TERMS:
            _more_than_a_sum()
        table = np.zeros(shape)
        table[:, 0], table[index[by_element], 1 + turns] = self.parts[0], terms.parts[0][by_element]
        return self.with_parts(table).sum_over((1,))

    cumsum_along = rounded = _more_than_a_sum  # type: ignore[assignment]


def _is(values: Array, step: _Step) -> bool:
    """Whether these are the step's results, in any shape."""
    return values.size == step.result.size and bool(same_bits(values.ravel(), step.result.ravel()).all())


def _stored(values: Array, function: Function) -> Source:
    """An operand that the storage format holds, as it does the function's inputs."""
    storage = function.settings.storage
    if not same_bits(operate("convert", (values,), Arithmetic(storage)), values).all():
        _more_than_a_sum()
    values = values.astype(container(storage))
    return Source(values, storage, Layout.of(values), private=True)


def _spelled(function: Function, log: list[_Step]) -> Summation:
    """The operation that the logged steps make, if each takes the result of the one before."""
    settings, first, last = function.settings, log[0], log[-1]
    formats = {name: getattr(settings, name) for name in ("arithmetic", "storage", "result_format")}
    if first.name == "sum":
        (terms,) = first.operands
        count = count_along(first.axes, terms.shape)
        if last is not first and not (_is(last.operands[0], first) and np.all(last.operands[1] == count)):
            _more_than_a_sum()
        return (Sum if last is first else Mean).prepare(_stored(terms, function), axis=first.axes, **formats)

    kind: type[Dot] = Matmul
    factors, total = first.operands, first
    if first.name == "mul":
        if last is first or log[1].operands[0].shape != first.result.shape or not _is(log[1].operands[0], first):
            _more_than_a_sum()
        total = log[1]
        kind, factors = Dot, [merged(x, total.axes) for x in np.broadcast_arrays(*factors)]
    if last is not total:
        product, c = last.operands if _is(last.operands[0], total) else last.operands[::-1]
        if not _is(product, total) or last.result.size != product.size:
            _more_than_a_sum()
        factors = [*factors, np.broadcast_to(c, last.result.shape).reshape(total.result.shape)]
    return kind.prepare(*(_stored(x, function) for x in factors), **formats)


def as_one_sum(operation: Operation) -> Summation | None:
    """The same computation as a `Summation`, or None if it has other steps that round."""
    if isinstance(sums := operation.as_sums(), Summation):
        return sums
    if not isinstance(operation, Function):
        return None
    log: list[_Step] = []
    try:
        result = operation.run(partial(_LoggingArray.of, shared=log))
        if not log or not _is(result.parts[0], log[-1]):
            return None
        spelled = _spelled(operation, log)
    except FpsimError:
        return None
    return replace(spelled, shape=operation.shape, storage_error=partial(_storage_error, operation, spelled.batch))


def _storage_error(function: Function, batch: Shape) -> Array:
    return function.storage_error().reshape(batch)
