"""The result of a JAX function that returns a pytree: a `Result` for each float leaf, and pytrees of their fields."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeGuard

from fpsim import rng
from fpsim.array.containers import Array, read_only
from fpsim.array.exact import Exact
from fpsim.compute.confirmation import Confirmation
from fpsim.compute.operations.base import Operation, Progress
from fpsim.compute.operations.jax_function import FloatLeaf, JaxFunction
from fpsim.compute.result import Result, result_of, solve
from fpsim.errors import InputError
from fpsim.gpu.machine.finished_run import Run
from fpsim.orders.base import PassCache
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA


@dataclass(eq=False)
class _LeafOperation(Operation):
    """One leaf of a function. All the leaves share its reference."""

    name = "function"

    whole: JaxFunction
    leaf: FloatLeaf

    @classmethod
    def prepare(cls, whole: JaxFunction, leaf: FloatLeaf) -> Self:
        settings = replace(whole.settings, result_format=leaf.format)
        return cls(settings, leaf.shape, whole.options, lambda: leaf.of(whole.storage_error()), whole, leaf)

    def solve(
        self, seed: int, progress: Progress | None = None, cache: PassCache | None = None
    ) -> tuple[Array, list[Run]]:
        values, runs = self.whole.solve(seed, progress, cache)
        return self.leaf.of(values), runs

    @cached_property
    def exact(self) -> Exact:
        exact = self.whole.exact
        return replace(exact, numerators=self.leaf.of(exact.numerators), special=self.leaf.of(exact.special))

    def confirm(self) -> Confirmation:
        return self.whole.confirm()

    @property
    def reference_bits(self) -> int:
        return self.whole.reference_bits

    @property
    def stated_options(self) -> dict[str, Any]:
        return self.whole.stated_options

    @property
    def seeded(self) -> bool:
        return self.whole.seeded


def _of_each_leaf(name: str) -> Any:
    def pytree(result: PytreeResult) -> Any:
        operation = result._operation
        fields = (getattr(result.leaves[x.name], name) if x.format else None for x in operation.traced.leaves)
        return operation.traced.pytree(list(fields))

    return property(pytree, doc=f"A pytree of each float leaf's `{name}`, with None for the other leaves.")


@prints_as("jax_functions.pytree_text")
@dataclass(frozen=True, eq=False)
class PytreeResult(Result):
    """`value` is the function's own pytree, and so are `exact`, `error` and the like.

    `leaves` has a `Result` for each float leaf, by its path.
    """

    _operation: JaxFunction
    leaves: dict[str, Result] = field(default_factory=dict)

    bits, exact, error, ulps = map(_of_each_leaf, ("bits", "exact", "error", "ulps"))
    magnitude, condition, backward_error = map(_of_each_leaf, ("magnitude", "condition", "backward_error"))
    storage_error, bounds, bound = map(_of_each_leaf, ("storage_error", "bounds", "bound"))

    @property
    def names(self) -> list[str]:
        """The path of every leaf, be it of floats or not."""
        return [leaf.name for leaf in self._operation.traced.leaves]

    def arrays_in(self, value: Any) -> tuple[Array, ...]:
        """Those leaves of a pytree like this result's."""
        return self._operation.traced.arrays_in(value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise InputError("this result is a pytree, and not one array: take one of its .leaves, or its .value")

    def __float__(self) -> float:
        return float(self.__array__())

    def to_dict(self) -> dict[str, Any]:
        """Each float leaf's result as strict JSON, under `leaves`."""
        leaves = {name: result.to_dict() for name, result in self.leaves.items()}
        return {"schema": SCHEMA, "value": None, "bits": None, "settings": self.settings, "leaves": leaves}


def returns_pytree(operation: Operation) -> TypeGuard[JaxFunction]:
    return isinstance(operation, JaxFunction) and not operation.traced.is_one_array


def solve_as_given(operation: Operation, seed: int, cache: PassCache | None = None) -> Result:
    """`solve`, but a function that returns a pytree gets one back."""
    if not returns_pytree(operation):
        return solve(operation, seed, cache=cache)
    seed = rng.check_seed(seed)
    values, runs = operation.simulated_leaves(seed)
    leaves = {}
    for leaf in operation.float_leaves:
        leaves[leaf.name] = result_of(_LeafOperation.prepare(operation, leaf), seed, values[leaf.number], runs)
        values[leaf.number] = read_only(values[leaf.number])
    return PytreeResult(operation.traced.pytree(values), seed, operation, runs, leaves)
