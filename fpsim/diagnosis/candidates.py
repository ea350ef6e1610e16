"""Known orders, libraries and devices, run on a user's inputs to see which give their result bit for bit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from fpsim.array.adders import rearranged
from fpsim.array.containers import Array, same_bits
from fpsim.array.rounding import rounder_for
from fpsim.compute.operations.summation import Summation
from fpsim.compute.tiling import cut_tile, tiles
from fpsim.diagnosis.hypotheses import varied
from fpsim.diagnosis.observations import Observation
from fpsim.errors import UnsupportedError
from fpsim.gpu.devices import DEVICES
from fpsim.ieee.formats import BINARY32
from fpsim.orders.base import TreeOrder
from fpsim.orders.tensor import emulates_mma

_SIMPLE = ("sequential", "reverse", "pairwise", "simd:lanes=4", "simd:lanes=8", "simd:lanes=16", "simd:lanes=32")
_SUMS = ("numpy:version=2.3", "numpy:version=2.2", "sorted", "warp", "two-pass", "exact")
_LIBRARIES = ("cupy:version=14", "cupy:version=13.6", "cupy:version=13.3", "torch:version=2.10", "torch:version=2.9")
_SPLITS = tuple(f"split-k:splits={splits},deterministic=true" for splits in (2, 4, 8))
# Below this many terms, no library's order depends on the number of SMs.
_DEVICE_FREE_TERMS = 500_000
_SAMPLE_OUTPUTS = 16


@dataclass(frozen=True)
class Match:
    """A model that gives a result bit for bit. `device` is None where it makes no difference."""

    order: str
    device: str | None
    fma: bool | None
    format: str
    evidence: str

    def __str__(self) -> str:
        return self.order + (f" on {self.device}" if self.device else "") + (" unfused" if self.fma is False else "")


def _specifications(problem: Summation) -> Iterator[tuple[str, str | None, bool | None]]:
    if not problem.task.multiplies:
        slow = not rounder_for(problem.working).native and problem.task.n > 100_000
        yield from ((order, None, None) for order in (*_SIMPLE[: 3 if slow else None], *_SUMS))
        devices = list(DEVICES) if problem.task.n > _DEVICE_FREE_TERMS else [None, "b200"]
        for order in _LIBRARIES:
            yield from ((order, d, None) for d in devices if len(devices) > 2 or d is None or order.endswith("=14"))
        return
    yield from ((order, None, fma) for order in _SIMPLE for fma in (True, False) if fma or order != "pairwise")
    yield from (("numpy:version=2.3", None, False), ("exact", None, True))
    yield from ((order, None, True) for order in _SPLITS if problem.takes_matrices and problem.task.n <= 4096)
    # On binary32 inputs a tensor core means tf32, which is a lower precision and not one more order.
    for device in DEVICES if problem.task.n <= 100_000 and problem.settings.storage != BINARY32 else ():
        yield "tensor-core", device, True
        if emulates_mma(DEVICES[device], problem.settings.storage):
            yield "tensor-core:instruction=mma", device, True


class Candidates:
    """The known models of one problem. Each is tried on a few outputs before it is run on them all."""

    def __init__(self, problem: Summation) -> None:
        self.problem = problem
        self.tile = next(tiles(problem.batch, _SAMPLE_OUTPUTS), ())

    @cached_property
    def _runs(self) -> list[tuple[Match, Summation, Array]]:
        runs = []
        for order, device, fma in _specifications(self.problem):
            with suppress(UnsupportedError):
                run = varied(self.problem, order=order, device=DEVICES[device or "h100"], fma=fma)
                terms = rearranged(run.terms, lambda x: cut_tile(x, self.tile))
                sample = replace(run, terms=terms, shape=terms.shape[1:]).solve(0)[0]
                runs.append((Match(order, device, fma, run.working.format.name, run.evidence), run, sample))
        return runs

    @property
    def _sampled_whole(self) -> bool:
        return math.prod(self.problem.batch) <= _SAMPLE_OUTPUTS

    @property
    def results(self) -> list[Array]:
        """What each order of IEEE additions gives, where the sample is the whole result."""
        ieee = [sample for _, run, sample in self._runs if isinstance(run.settings.order, TreeOrder)]
        return ieee if self._sampled_whole else []

    def matching(self, observation: Observation) -> list[Match]:
        part: Any = (..., *self.tile)
        sampled = Observation(observation.values[part], observation.width[part], observation.format)
        return [
            match
            for match, run, sample in self._runs
            if sampled.agrees(sample).all()
            and (self._sampled_whole or observation.agrees(run.solve(0)[0].reshape(run.batch)).all())
        ]

    def chance(self, step: Array, deviation: Array) -> float:
        """Roughly how likely an unrelated valid order is to match some model, if results lie `step` apart."""
        distinct: list[Array] = []
        for *_, sample in self._runs:
            if not any(same_bits(sample, other).all() for other in distinct):
                distinct.append(sample)
        with np.errstate(all="ignore"):
            each = np.nan_to_num(step / (step + 2.5 * deviation), nan=1.0)
            return float(min(len(distinct) * np.prod(each), 1.0))
