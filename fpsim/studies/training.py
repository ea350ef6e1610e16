"""`train`: one small network, trained twice from the same weights, with only the arithmetic's details differing.

Four days of temperatures predict the next. The network is 4-16-1 with z / (1 + |z|), trained on half the mean
squared error by full-batch gradient descent with momentum. Every operation goes through the simulator, and the
order applies to the batch sum of the gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fpsim import limits, rng
from fpsim.array.containers import Array, freeze_arrays, to_bits
from fpsim.array.exact import exact_sums
from fpsim.array.intake.foreign_arrays import as_source
from fpsim.array.intake.sources import Source
from fpsim.array.rounding.random_bits import uniform
from fpsim.compute.simulated_array import SimulatedArray, asarray
from fpsim.data.generators import synthetic_temperatures
from fpsim.errors import InputError, quoted, whole_number
from fpsim.gpu.devices import as_device
from fpsim.ieee.arithmetic import Arithmetic, as_arithmetic
from fpsim.orders.base import Order
from fpsim.orders.registry import as_order
from fpsim.printing import prints_as
from fpsim.strict_json import SCHEMA, json_number, nested

WINDOW = 4
HIDDEN = 16
WEIGHTS = WINDOW * HIDDEN + 2 * HIDDEN + 1
CENTRE = 17
SCALE = 10
MOMENTUM = 0.9
WINDOWS = 1024


@prints_as("training.training_text")
@dataclass(frozen=True, eq=False)
class Training:
    """Two training runs. Arrays with a first axis of 2 have a row for each run, and then a column for each step.

    `weight_gap` is the largest difference between the runs' weights after each step. `gradient_error` is the
    largest error of the batch mean of the gradient, over its largest exact entry. `forecasts` is in the
    series' own unit, for each window after training.
    """

    settings: dict[str, Any]
    weight_gap: Array = field(repr=False)
    loss: Array = field(repr=False)
    gradient_error: Array = field(repr=False)
    forecasts: Array = field(repr=False)
    weights: Array = field(repr=False)
    first_difference: int | None

    def __post_init__(self) -> None:
        freeze_arrays(self)

    @property
    def max_weight_gap(self) -> float:
        """The largest weight gap at any step."""
        return float(np.fmax.reduce(self.weight_gap))

    @property
    def forecast_gap(self) -> float:
        """The most that the two trained networks disagree on any window."""
        return _gap(*self.forecasts)

    def to_dict(self) -> dict[str, Any]:
        """The study as strict JSON. `value` and `bits` are the two final losses."""
        formats = [as_arithmetic(run["format"]).format for run in self.settings["runs"]]
        return {
            "schema": SCHEMA,
            "value": nested(self.loss[:, -1]),
            "bits": [fmt.hex(int(to_bits(loss, fmt))) for fmt, loss in zip(formats, self.loss[:, -1], strict=True)],
            "settings": self.settings,
            "first_difference": self.first_difference,
            "max_weight_gap": json_number(self.max_weight_gap),
            "forecast_gap": json_number(self.forecast_gap),
            "weight_gap": nested(self.weight_gap),
            "loss": nested(self.loss),
            "gradient_error": nested(self.gradient_error),
        }


def _gap(a: Array, b: Array) -> float:
    """The largest difference: infinite if one side has overflowed, and NaN if both have."""
    finite = bool(np.isfinite(a).all()), bool(np.isfinite(b).all())
    if not all(finite):
        return math.inf if any(finite) else math.nan
    with np.errstate(over="ignore"):
        return float(np.abs(np.subtract(a, b, dtype=np.float64)).max())


class _Run:
    """One network in training."""

    def __init__(
        self, series: Source, initial: Array, order: Order, arithmetic: Arithmetic, seed: int, options: dict[str, Any]
    ) -> None:
        self.order = order
        self.seed = seed
        self.options = options

        def simulated(values: Any, part: int) -> SimulatedArray:
            return asarray(values, arithmetic=arithmetic, seed=rng.stream(seed, rng.Purpose.WEIGHTS, part))

        scaled = (simulated(series, 1) - CENTRE) / SCALE
        starts = np.arange(len(scaled) - WINDOW)
        self.windows = scaled[starts[:, None] + np.arange(WINDOW)]
        chosen = starts[:WINDOWS][:: max(min(len(starts), WINDOWS) // options["samples"], 1)][: options["samples"]]
        self.inputs = self.windows[chosen]
        self.targets = scaled[chosen + WINDOW]
        self.weights = simulated(initial, 2)
        self.velocity = simulated(np.zeros(WEIGHTS), 3)
        self.rate = simulated(options["lr"], 4)
        self.momentum = simulated(MOMENTUM, 5)
        self.one = simulated(1, 6)

    def forward(self, inputs: SimulatedArray) -> tuple[SimulatedArray, SimulatedArray, SimulatedArray]:
        """The outputs, the hidden activations, and the activations' denominators."""
        first = self.weights[: WINDOW * HIDDEN].reshape(WINDOW, HIDDEN)
        bias = self.weights[WINDOW * HIDDEN : -HIDDEN - 1]
        z = inputs @ first + bias
        denominator = self.one + abs(z)
        hidden = z / denominator
        return hidden @ self.weights[-HIDDEN - 1 : -1] + self.weights[-1], hidden, denominator

    def step(self, number: int) -> tuple[float, float]:
        """Update the weights. Returns the loss before it, and the gradient's rounding error."""
        outputs, hidden, denominator = self.forward(self.inputs)
        residual = (outputs - self.targets)[:, None]
        count = len(outputs)
        back = residual * self.weights[-HIDDEN - 1 : -1] / (denominator * denominator)
        outer = (self.inputs[:, :, None] * back[:, None, :]).reshape(count, -1)
        parts: Any = [outer, back, residual * hidden, residual]
        per_sample: Any = np.concatenate(parts, axis=1)
        schedule = rng.word(rng.stream(self.seed, rng.Purpose.STEP), number)
        gradient = per_sample.mean(axis=0, order=self.order, device=self.options["device"], seed=schedule)
        self.velocity = self.momentum * self.velocity + gradient
        self.weights = self.weights - self.rate * self.velocity
        exact = exact_sums(np.asarray(per_sample)).over(count)
        with np.errstate(all="ignore"):
            error = np.abs(exact.plus_floats(-np.asarray(gradient)).floats()).max() / np.abs(exact.floats()).max()
        return float((residual * residual).mean() / 2), float(error)


def pair(name: str, spec: Any) -> list[Any]:
    """An option's value for each of the two runs."""
    values = list(spec) if isinstance(spec, list | tuple) else [spec]
    if len(values) not in (1, 2):
        raise InputError(f"there are two runs, so {name} takes one value or two, not {len(values)}")
    return [values[0], values[-1]]


def train(
    series: Any = None,
    *,
    order: Any = None,
    arithmetic: Any = "binary32",
    seed: Any = 0,
    device: Any = "h100",
    lr: float = 0.5,
    steps: int = 1000,
    samples: int = 64,
    init_seed: int = 0,
    progress: Callable[[float], None] | None = None,
) -> Training:
    """Train twice and compare. `order`, `arithmetic` and `seed` each take one value, or a pair for the two runs.

    With no order, two seeds compare schedules of "atomic", two arithmetics use "sequential", and otherwise "sequential"
    is compared with "warp". With no series, a synthetic one is used.

    A small network learns to forecast `series`, from weights that `init_seed` decides. It takes so many `steps` at the
    rate `lr`, on a batch of `samples`. `device` is the simulated GPU, and `progress` gets the share that is done.

    Returns a Training, with the gap between the runs at each step. Raises InputError for a bad option, or too short a
    series.
    """
    arithmetics = [as_arithmetic(spec) for spec in pair("arithmetic", arithmetic)]
    seeds = [rng.check_seed(spec) for spec in pair("seed", seed)]
    if order is None:
        order = ("sequential", "warp") if arithmetics[0] == arithmetics[1] else "sequential"
        order = "atomic" if seeds[0] != seeds[1] else order
    orders = [as_order(spec) for spec in pair("order", order)]
    steps = whole_number("steps", steps, 1, limits.TRAINING_STEPS)
    if not isinstance(lr, int | float) or not 0 < lr < math.inf:
        raise InputError(f"lr must be a positive number, not {quoted(lr)}")
    source = as_source(synthetic_temperatures(1461) if series is None else series)
    if source.values.ndim != 1 or source.values.size <= WINDOW or not np.isfinite(source.values).all():
        raise InputError(f"the series must be one column of at least {WINDOW + 1} finite numbers")
    options = {"lr": lr, "samples": whole_number("samples", samples, 1, WINDOWS), "device": as_device(device)}
    initial = uniform(rng.stream(rng.check_seed(init_seed, "init_seed"), rng.Purpose.WEIGHTS), WEIGHTS) - 0.5
    # Both runs must start from the same numbers, so those are the narrower format's.
    initial = as_source(initial).store(min((a.format for a in arithmetics), key=lambda fmt: fmt.precision))
    runs = [_Run(source, initial, *spec, options) for spec in zip(orders, arithmetics, seeds, strict=True)]
    gaps = np.zeros(steps)
    history = np.zeros((steps, 2, 2))
    first = None
    for number in range(steps):
        history[number] = [run.step(number) for run in runs]
        gaps[number] = _gap(*(np.asarray(run.weights) for run in runs))
        first = first or (number + 1 if gaps[number] > 0 else None)
        if progress is not None:
            progress((number + 1) / steps)
    settings = {
        "runs": [
            {"order": str(o), **a.to_dict(), "seed": s} for o, a, s in zip(orders, arithmetics, seeds, strict=True)
        ],
        "series": "synthetic" if series is None else "given",
        "device": as_device(device).name,
        "lr": lr,
        "steps": steps,
        "samples": len(runs[0].targets),
        "init_seed": init_seed,
    }
    forecasts = np.array([np.asarray(run.forward(run.windows)[0] * SCALE + CENTRE) for run in runs], dtype=np.float64)
    weights = np.array([np.asarray(run.weights) for run in runs], dtype=np.float64)
    return Training(settings, gaps, history[:, :, 0].T, history[:, :, 1].T, forecasts, weights, first)
