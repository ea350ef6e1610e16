"""Known orders, libraries and devices, run on a sum or a product to see which give the user's result bit for bit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fpsim.array.adders.base import factors_of
from fpsim.array.containers import Array
from fpsim.array.rounding.to_format import rounder_for
from fpsim.compute.operations.summation import Summation
from fpsim.compute.tiling import cut_terms, cut_tile, tiles
from fpsim.diagnosis.findings import Match, Matches
from fpsim.diagnosis.fits import Fit, chance_of_match
from fpsim.diagnosis.known_orders.by_value import BY_VALUE
from fpsim.diagnosis.known_orders.parallel import parallel_orders, searched_rings
from fpsim.diagnosis.known_orders.splits import SplitSearch, most_telling
from fpsim.diagnosis.observations import Observation
from fpsim.diagnosis.subjects.samples import selected, spread, varied
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import DEVICES, NO_CUDA, MatrixUnit
from fpsim.ieee.formats import BINARY32
from fpsim.orders.base import Order
from fpsim.orders.products.shared_sums import usual_orders
from fpsim.orders.products.tensor_core import TensorCoreOrder, emulates_mma
from fpsim.verify.backends.libraries import NumPyBackend

SIMPLE_ORDERS = ("sequential", "reverse", "pairwise", "simd:lanes=4", "simd:lanes=8", "simd:lanes=16", "simd:lanes=32")
_SUMS = ("numpy:version=2.3", "numpy:version=2.2", "sorted", "warp", "two-pass", "exact")
# These run on the simulated GPU, which on a longer sum would take more time than all the other orders together.
_LAUNCHED = ("warp", "two-pass")
_MOST_LAUNCHED_TERMS = 2**24
_LIBRARIES = ("cupy:version=14", "cupy:version=13.6", "cupy:version=13.3", "torch:version=2.10", "torch:version=2.9")
_ALONG_AXES = ("cupy:version=14.2", "cupy:accelerator=none")
_SPLITS = tuple(f"split-k:splits={splits},deterministic=true" for splits in (2, 4, 8))
# Below this many terms, no library's order depends on the number of SMs.
_DEVICE_FREE_TERMS = 500_000
# AMD's blocks are short, so a longer chain takes seconds. Most layers of a model are within this.
_MATRIX_CORE_TERMS = 16_384
# cuBLAS's kernels on ordinary cores have a dozen settings, which on a longer product would take most of the time.
_SHARED_SUM_TERMS = 2**16
# Every model is tried on this many outputs. One that passes is run on all, or on a sample with this many terms.
_TRIAL_OUTPUTS = 8
_WHOLE_TERMS = 1_000_000
_SAMPLE_TERMS = 100_000
# Sorting a longer sum several times would take most of a diagnosis.
_MOST_SORTED_TERMS = 2**22
# These turn an infinite term into NaN, which no other order does.
_COMPENSATED = ("kahan", "neumaier")
# NumPy has no BLAS for 16-bit types, and takes seconds beyond this many products.
_SLOW_NUMPY_TERMS = 20_000_000


def _specifications(problem: Summation) -> Iterator[tuple[str, str | None, bool | None]]:
    if not problem.task.multiplies:
        slow = not rounder_for(problem.working).native and problem.task.n > 100_000
        sums = [order for order in _SUMS if order not in _LAUNCHED or problem.task.n <= _MOST_LAUNCHED_TERMS]
        yield from ((order, None, None) for order in (*SIMPLE_ORDERS[: 3 if slow else None], *sums))
        devices = list(DEVICES) if problem.task.n > _DEVICE_FREE_TERMS else [None, "b200"]
        for order in _LIBRARIES:
            yield from ((order, d, None) for d in devices if len(devices) > 2 or d is None or order.endswith("=14"))
        yield from ((order, None, None) for order in _ALONG_AXES if problem.task.axis is not None)
        yield from ((order, None, None) for order in parallel_orders(problem))
        return
    yield from ((order, None, fma) for order in SIMPLE_ORDERS for fma in (True, False) if fma or order != "pairwise")
    yield from (("numpy:version=2.3", None, False), ("exact", None, True))
    yield from ((order, None, True) for order in _SPLITS if problem.takes_matrices and problem.task.n <= 4096)
    # cuBLAS's ordinary cores add in binary32 or wider.
    if problem.working.format.holds(BINARY32) and 1 < problem.task.n <= _SHARED_SUM_TERMS:
        yield from ((order, None, True) for order in usual_orders(problem.task.n))
        if problem.start is not None:
            yield "sliced:slices=1", None, True  # A BLAS adds its bias after one chain.
    # On binary32 inputs a tensor core means tf32, which is a lower precision and not one more order.
    for device in DEVICES if problem.task.n <= 100_000 and problem.settings.input_format != BINARY32 else ():
        if DEVICES[device].capability == NO_CUDA and problem.task.n > _MATRIX_CORE_TERMS:
            continue
        yield "tensor-core", device, True
        if emulates_mma(DEVICES[device], problem.settings.storage):
            yield "tensor-core:instruction=mma", device, True


class _Model(NamedTuple):
    match: Match
    run: Summation
    trial: Array


class Candidates:
    """The known models of one problem. Each is tried on a few outputs before it is run on more."""

    def __init__(self, problem: Summation) -> None:
        self.problem = problem
        self.outputs = math.prod(problem.batch)
        self.tile = next(tiles(problem.batch, _TRIAL_OUTPUTS), ())
        self.in_trial = cut_tile(np.arange(self.outputs).reshape(problem.batch), self.tile).ravel().copy()
        self.splits = SplitSearch(problem)
        self._unit_trials: dict[tuple[str, MatrixUnit], Array] = {}

    def _trial(self, run: Summation) -> Array:
        """What a model gives for the first few outputs."""
        terms = cut_terms(run.terms, self.tile)
        start = None if run.start is None else cut_tile(run.start, self.tile)
        task = run.task.only(self.in_trial)
        try:
            return replace(run, task=task, terms=terms, start=start, shape=terms.shape[1:]).solve(0)[0]
        except UnsupportedError:
            # A library's order may depend on the whole batch.
            if self.outputs * run.n > _WHOLE_TERMS:
                raise
            return cut_tile(run.solve(0)[0].reshape(run.batch), self.tile)

    def _shared_trial(self, run: Summation) -> Array:
        """`_trial`, run once for all the devices that have the same matrix unit."""
        order = run.settings.order
        if not isinstance(order, TensorCoreOrder):
            return self._trial(run)
        order.check(run.task)
        key = str(order), replace(order.core(run.task), evidence="model")
        if key not in self._unit_trials:
            self._unit_trials[key] = self._trial(run)
        return self._unit_trials[key]

    def _model(self, problem: Summation, order: str | Order, device: str | None, fma: bool | None) -> Iterator[_Model]:
        with suppress(UnsupportedError):
            run = varied(problem, order=order, device=DEVICES[device or "h100"], fma=fma)
            trial = self._shared_trial(run)
            yield _Model(Match(str(order), device, fma, run.working.format.name, run.evidence), run, trial)

    @cached_property
    def _usual(self) -> list[_Model]:
        return [model for each in _specifications(self.problem) for model in self._model(self.problem, *each)]

    def _unusual(self, fit: Fit) -> Iterator[_Model]:
        """Orders that err far more than any usual one, and so are known only by their bits."""
        problem = self.problem
        if np.isnan(fit.observation.values).any():
            for order in _COMPENSATED:
                yield from self._model(problem, order, None, False if problem.task.multiplies else None)
        # A narrow format has so few values that more models would only add chance matches.
        if problem.working.format.holds(BINARY32) and problem.n <= _MOST_SORTED_TERMS and not fit.explains_most:
            for by_value in BY_VALUE:
                yield from self._model(problem, by_value, None, False if problem.task.multiplies else None)

    def _compared(self, fit: Fit) -> Array:
        """The flat indices of the outputs that a model must reproduce. A sample has the worst ones in it."""
        if self.outputs <= _TRIAL_OUTPUTS or self.outputs * self.problem.n <= _WHOLE_TERMS:
            return np.arange(self.outputs)
        count = max(_SAMPLE_TERMS // self.problem.n, _TRIAL_OUTPUTS)
        # Most outputs of a narrow format come out alike in every order.
        narrow = not fit.observation.format.holds(BINARY32)
        return np.union1d(spread(self.outputs, count), most_telling(fit, count) if narrow else fit.in_doubt[:count])

    def _results(self, model: _Model, at: Array) -> Array:
        if self.outputs <= _TRIAL_OUTPUTS:
            return model.trial.ravel()
        return (model.run if len(at) == self.outputs else selected(model.run, at)).solve(0)[0].ravel()

    @cached_property
    def _real_numpy(self) -> tuple[Match, Array] | None:
        """What this machine's NumPy gives for a dot product or a product of two matrices."""
        problem, storage = self.problem, self.problem.settings.storage
        if problem.numpy_name is None or not problem.task.multiplies or problem.start is not None:
            return None
        if not storage.holds(BINARY32) and self.outputs * problem.n > _SLOW_NUMPY_TERMS:
            return None
        a, b = factors_of(problem.terms)
        if problem.batch:
            a, b = np.moveaxis(a[..., 0], 0, -1), np.moveaxis(b[..., 0, :], 0, -2)
        backend = NumPyBackend()
        real = backend.product(problem.numpy_name, np.ascontiguousarray(a), np.ascontiguousarray(b), storage=storage)
        label = Match(f"NumPy {backend.version} and its BLAS", "this machine", None, storage.name, "hardware")
        return None if real is None else (label, np.reshape(real, problem.shape))

    def _agreeing(self, models: list[_Model], observation: Observation, at: Array) -> list[Match]:
        trial, compared = observation.at(self.in_trial), observation.at(at)
        passed = [model for model in models if trial.agrees(model.trial.ravel()).all()]
        return [model.match for model in passed if compared.agrees(self._results(model, at)).all()]

    def matching(self, fit: Fit) -> Matches:
        observation, at = fit.observation, self._compared(fit)
        models = self._usual if fit.explains else [*self._usual, *self._unusual(fit)]
        found = self._agreeing(models, observation, at)
        if not found:
            rings = searched_rings(self.problem, observation)
            models = [model for order in rings for model in self._model(self.problem, order, None, None)]
            found = self._agreeing(models, observation, at)
        if self._real_numpy is not None and observation.agrees(self._real_numpy[1]).all():
            found.append(self._real_numpy[0])
        if not found:
            return Matches()
        different = len({model.trial.tobytes() for model in self._usual})
        return Matches(tuple(found), chance_of_match(fit, at, different), len(at))
