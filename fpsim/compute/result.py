"""What a computation returns: its value, and on request how that compares with the exact answer."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fpsim import rng
from fpsim.array.containers import Array, read_only, to_bits
from fpsim.compute.attribution import Attribution, attribute
from fpsim.compute.bounds import Bounds, unwrapped
from fpsim.compute.confirmation import Confirmation
from fpsim.compute.operations.base import Operation, Progress
from fpsim.compute.sum_bounds import bounds_for
from fpsim.errors import InputError
from fpsim.gpu.machine.finished_run import Run
from fpsim.gpu.machine.schedule import Schedule
from fpsim.ieee.decimals import exact_text
from fpsim.ieee.formats import Format
from fpsim.orders.base import PassCache
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, nested

if TYPE_CHECKING:
    from fpsim.compute.steps import Steps


@prints_as("results.reports.result_text")
@dataclass(frozen=True, eq=False)
class Result:
    """A simulated result. `value` is a NumPy scalar or a read-only array, float32 if that holds the format.

    Every other field is worked out on first use, from a private copy of the inputs. Each has the shape of
    `value`, is read-only too, and is a plain Python number where that is a scalar.
    """

    value: Any
    seed: int
    _operation: Operation
    _runs: list[Run] = field(default_factory=list)

    def __float__(self) -> float:
        return float(self.value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype=dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `value`: float32 if that holds the format, and else float64. `format` is the format itself."""
        return np.asarray(self.value).dtype

    def item(self) -> float:
        """A single value as a Python float. Raises InputError if the result has any other number of them."""
        if np.size(self.value) != 1:
            raise InputError(f"item() needs a result of one value, and this has shape {np.shape(self.value)}")
        return float(self.value.item())

    def _shaped(self, values: Array) -> Any:
        return unwrapped(np.asarray(values).reshape(np.shape(self.value)))

    @property
    def format(self) -> Format:
        """The format of `value`."""
        return self._operation.settings.result_format

    @property
    def order(self) -> Any:
        """The order, in a form that `order=` takes back."""
        return self._operation.settings.order.spec

    @property
    def settings(self) -> dict[str, Any]:
        """Every option, with defaults filled in."""
        operation = self._operation
        return {"op": operation.name, **operation.settings.to_dict(), "seed": self.seed, **operation.stated_options}

    @cached_property
    def bits(self) -> Any:
        """The bit pattern."""
        return unwrapped(to_bits(np.asarray(self.value), self.format))

    @cached_property
    def exact(self) -> Any:
        """The answer for the stored inputs with no rounding: a Fraction, or a float infinity or NaN.

        Unless `reference_bits` is None, it is only a high-precision value of that answer.
        """
        return self._shaped(self._operation.exact.fractions())

    @property
    def reference_bits(self) -> int | None:
        """The precision that `exact` was computed in, or None where it is the answer itself."""
        return self._operation.reference_bits

    @cached_property
    def _errors(self) -> tuple[Array, Array]:
        return self._operation.errors(self.value, self.format)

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
        """What rounding errors are relative to. For a sum that is the sum of |x|, or |A||B|; else perhaps NaN."""
        return self._shaped(self._operation.error_scale())

    @cached_property
    def condition(self) -> Any:
        """magnitude / |exact|: how much the terms cancel."""
        with np.errstate(all="ignore"):
            exact = np.abs(self._operation.exact.floats()).reshape(np.shape(self.value))
            return self._shaped(np.where(np.equal(self.magnitude, 0), 1.0, self.magnitude / exact))

    @property
    def backward_error(self) -> Any:
        """|error| / magnitude: the least relative change to the terms that would make the value exact."""
        with np.errstate(all="ignore"):
            return self._shaped(np.where(np.equal(self.error, 0), 0.0, np.abs(self.error) / self.magnitude))

    @cached_property
    def storage_error(self) -> Any:
        """How far rounding the inputs into storage moved the exact answer."""
        return self._shaped(self._operation.storage_error())

    @cached_property
    def bounds(self) -> Bounds:
        """The worst-case, running and probabilistic bounds."""
        return bounds_for(self._operation, self.seed, np.asarray(self.value), partial(getattr, self, "error"))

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
        return list(self._operation.warps_with_data(self.schedule.warp_order)[:8].tolist())

    @property
    def simulated_seconds(self) -> float | None:
        """The launches' time on the model's clock, or None if there are none or they stand for a batch."""
        if not self._runs or not self._operation.launched_whole:
            return None
        return sum(run.stats.seconds for run in self._runs)

    @property
    def evidence(self) -> str:
        """How far the model is confirmed: hardware, compiled-code, source or model."""
        return self._operation.evidence

    @cached_property
    def confirmation(self) -> Confirmation:
        """mpmath's independent check of `exact`."""
        return self._operation.confirm()

    @cached_property
    def why(self) -> Attribution:
        """The error of a single sum or mean, traced exactly to single additions."""
        return attribute(self._operation, self.seed, np.asarray(self.value))

    @cached_property
    def steps(self) -> Steps:
        """Every addition of a single sum or mean, with its value and its error. Print it, or give it to `plot`."""
        from fpsim.compute.steps import steps_of

        return steps_of(self._operation, self.seed, np.asarray(self.value))

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON. `exact` is decimal text with every digit."""
        return {
            "schema": SCHEMA,
            "value": nested(self.value),
            "bits": nested(self.bits, self.format.hex),
            "settings": self.settings,
            "n": self._operation.n,
            "exact": nested(np.asarray(self.exact, dtype=object), exact_text),
            "reference_bits": self.reference_bits,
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


def operation_of(result: Result) -> Operation:
    """The operation behind a result, for the packages that report on one."""
    return result._operation


def result_of(operation: Operation, seed: int, values: Array, runs: list[Run]) -> Result:
    """The result that holds these values of an operation."""
    return Result(read_only(values)[()], seed, operation, runs)


def solve(operation: Operation, seed: int, progress: Progress | None = None, cache: PassCache | None = None) -> Result:
    """Run an operation under one seed."""
    seed = rng.check_seed(seed)
    values, runs = operation.solve(seed, progress, cache)
    return result_of(operation, seed, values, runs)
