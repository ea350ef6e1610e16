"""What a computation returns: its value, and on request how that compares with the exact answer."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array, read_only, to_bits
from fpsim.compute.attribution import Attribution, attribute
from fpsim.compute.bounds import Bounds, unwrapped
from fpsim.compute.confirmation import Confirmation, confirm
from fpsim.compute.problem import Problem, Progress
from fpsim.gpu.devices import WARP
from fpsim.gpu.machine.runs import Run
from fpsim.gpu.machine.schedule import Schedule
from fpsim.ieee.decimals import exact_text
from fpsim.ieee.formats import Format
from fpsim.orders.replay import TreeOrder
from fpsim.strict_json import SCHEMA, nested


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A simulated result. `value` is a NumPy scalar or a read-only array, float32 if that holds the format.

    Every other field is worked out on first use, from a private copy of the inputs. Each has the shape of
    `value`, is read-only too, and is a plain Python number where that is a scalar.
    """

    value: Any
    seed: int
    _problem: Problem
    _runs: list[Run] = field(default_factory=list)

    @classmethod
    def _of(cls, problem: Problem, seed: int, values: Array, runs: list[Run]) -> Result:
        return cls(read_only(values)[()], seed, problem, runs)

    def __repr__(self) -> str:
        bits = f", bits={self.format.hex(self.bits)}" if np.ndim(self.value) == 0 else ""
        return f"Result(value={self.value}{bits}, order={str(self._problem.settings.order)!r})"

    def __float__(self) -> float:
        return float(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype)

    def _shaped(self, values: Array) -> Any:
        return unwrapped(np.asarray(values).reshape(np.shape(self.value)))

    @property
    def format(self) -> Format:
        """The format of `value`."""
        return self._problem.settings.result_format

    @property
    def order(self) -> Any:
        """The order, in a form that `order=` takes back."""
        order = self._problem.settings.order
        return order.tree if isinstance(order, TreeOrder) else str(order)

    @property
    def settings(self) -> dict[str, Any]:
        """Every option, with defaults filled in."""
        problem = self._problem
        return {"op": problem.task.op, **problem.settings.to_dict(), "seed": self.seed, **problem.options}

    @cached_property
    def bits(self) -> Any:
        """The bit pattern."""
        return unwrapped(to_bits(np.asarray(self.value), self.format))

    @cached_property
    def exact(self) -> Any:
        """The answer for the stored inputs with no rounding: a Fraction, or a float infinity or NaN."""
        return self._shaped(self._problem.exact.fractions())

    @cached_property
    def _errors(self) -> tuple[Array, Array]:
        exact = self._problem.exact
        return exact.errors(np.reshape(self.value, exact.special.shape), self.format)

    @property
    def error(self) -> Any:
        """value - exact, as the nearest float."""
        return self._shaped(self._errors[0])

    @property
    def ulps(self) -> Any:
        """The signed error in units of the spacing at the exact value."""
        return self._shaped(self._errors[1])

    @cached_property
    def magnitude(self) -> Any:
        """The same computation on the terms' magnitudes: the sum of |x|, or |A||B|."""
        return self._shaped(self._problem.magnitude / self._problem.task.divisor)

    @cached_property
    def condition(self) -> Any:
        """magnitude / |exact|: how much the terms cancel."""
        with np.errstate(all="ignore"):
            exact = np.abs(self._problem.exact.floats()).reshape(np.shape(self.value))
            return self._shaped(np.where(np.equal(self.magnitude, 0), 1.0, self.magnitude / exact))

    @property
    def backward_error(self) -> Any:
        """|error| / magnitude: the least relative change to the terms that would make the value exact."""
        with np.errstate(all="ignore"):
            return self._shaped(np.where(np.equal(self.error, 0), 0.0, np.abs(self.error) / self.magnitude))

    @cached_property
    def storage_error(self) -> Any:
        """How far rounding the inputs into storage moved the exact answer."""
        return self._shaped(self._problem.storage_error())

    @cached_property
    def bounds(self) -> Bounds:
        """The worst-case, running and probabilistic bounds."""
        return Bounds(self._problem, self.seed, np.asarray(self.value), partial(getattr, self, "error"))

    @property
    def bound(self) -> Any:
        """The guaranteed worst-case bound on |error|."""
        return self.bounds.worst_case.value

    @property
    def schedule(self) -> Schedule | None:
        """When the warps of the first launch ran, or None if the order launches nothing."""
        return self._runs[0].schedule if self._runs else None

    @property
    def first_warps(self) -> list[int] | None:
        """The first eight warps to finish, leaving out those past the end of the data."""
        if self.schedule is None:
            return None
        order, problem = self.schedule.warp_order, self._problem
        thread_a_term = problem.settings.order.divisible and problem.task.op != "scatter_add"
        return list((order[order * WARP < problem.task.n] if thread_a_term else order)[:8].tolist())

    @property
    def simulated_seconds(self) -> float | None:
        """The launches' time on the model's clock, or None if there are none or they stand for a batch."""
        problem = self._problem
        launched_whole = problem.task.op == "matmul" and not problem.settings.order.divisible
        whole = (
            math.prod(problem.batch[: -2 if launched_whole else None]) == 1 or problem.settings.order.name == "scatter"
        )
        return sum(run.stats.seconds for run in self._runs) if self._runs and whole else None

    @property
    def evidence(self) -> str:
        """How far the model is confirmed: hardware, compiled-code, source or model."""
        return self._problem.evidence

    @cached_property
    def confirmation(self) -> Confirmation:
        """mpmath's independent check of `exact`."""
        return confirm(self._problem)

    @cached_property
    def why(self) -> Attribution:
        """The error of a single sum or mean, traced exactly to single additions."""
        return attribute(self._problem, self.seed, float(self.value) if np.ndim(self.value) == 0 else None)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON. `exact` is decimal text with every digit."""
        return {
            "schema": SCHEMA,
            "value": nested(self.value),
            "bits": nested(self.bits, self.format.hex),
            "settings": self.settings,
            "n": self._problem.task.n,
            "exact": nested(np.asarray(self.exact, dtype=object), exact_text),
            "error": nested(self.error),
            "ulps": nested(self.ulps),
            "condition": nested(self.condition),
            "storage_error": nested(self.storage_error),
            "bound": nested(self.bound),
            "bounds": self.bounds.to_dict(),
            "depth": self.bounds.depth,
            "evidence": self.evidence,
            "mpmath": asdict(self.confirmation),
            "first_warps": self.first_warps,
            "simulated_seconds": self.simulated_seconds,
        }


def solve(problem: Problem, seed: int, progress: Progress | None = None) -> Result:
    """Run a problem under one seed."""
    seed = rng.check_seed(seed)
    return Result._of(problem, seed, *problem.solve(seed, progress))
