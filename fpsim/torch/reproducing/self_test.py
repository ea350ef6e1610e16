"""The self-test that a device takes before its first use: it must do exactly what the primitives assume of it.

Each check gives pairs of what the device computed and what the host says is right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fpsim import rng
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.errors import NotReproducibleError, first_line
from fpsim.torch.reproducing.primitives import division
from fpsim.torch.reproducing.primitives.floats import Tensor, flush, nearest
from fpsim.torch.reproducing.primitives.integer_products import factor, integer_product
from fpsim.torch.reproducing.primitives.random_words import words
from fpsim.torch.reproducing.primitives.ways import WAYS, WITH_FLOAT64, WITHOUT_FLOAT64, Way, for_sorting

Pairs = Iterator[tuple[Tensor, Any]]
_COUNT = 4096
# NVIDIA's generations whose float64 runs at half the speed of float32, and not at a 32nd or a 64th.
_FAST_FLOAT64 = ((6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


class _Samples:
    """Integers and floats on the host, and `put`, which copies them to the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bits = consecutive_bits(1, _COUNT).view(np.int64)
        # Significands of 1 to 24 bits, so that many results are exact or tied.
        significands = ((self.bits >> 40 | 1) >> (self.bits >> 8 & 31) % 24) | 1
        self.a = np.ldexp(significands.astype(np.float32), (self.bits & 15).astype(np.int32) - 20)
        self.b = np.roll(self.a, 1)

    def put(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.device)


def _arithmetic(s: _Samples) -> Pairs:
    a, b = s.put(s.a), s.put(s.b)
    yield from ((a + b, s.a + s.b), (a - b, s.a - s.b), (a * b, s.a * s.b), (a * 0.1, s.a * np.float32(0.1)))
    yield from ((a.round(), np.rint(s.a)), (a.floor(), np.floor(s.a)), (a.long(), s.a.astype(np.int64)))


def _special_values(s: _Samples) -> Pairs:
    x = s.put(np.array([1, -(2**31), 2**23, 2**23 + 1, 255 << 23, 511 << 22], np.int32).view(np.float32))
    yield flush(x).view(torch.int32)[:5], [0, 0, 0, 2**23 + 1, 255 << 23]
    one = torch.ones_like(x)
    for kept in (
        flush(x),
        x.maximum(one),
        one.minimum(x),
        x.clamp(0, 1),
        x.clamp_min(0),
        x.round(),
        x.amax(0, True),
        x.max(),
    ):
        yield kept.flatten()[-1], math.nan
    yield x[4] * 0, math.nan
    yield s.put(np.float32(2.0**127)) * 2, math.inf


def _casts(s: _Samples) -> Pairs:
    small = s.a * np.float32(2.0**-12)
    yield s.put(small).half().float(), small.astype(np.float16)
    bits = s.a.view(np.uint32)
    yield s.put(s.a).bfloat16().float(), ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)
    if WAYS[s.device].float64:
        wide = s.a.astype(np.float64) * s.b
        yield s.put(wide).float(), wide.astype(np.float32)


def _integers(s: _Samples) -> Pairs:
    yield words(7, 0, 64, s.device), np.array([rng.word(7, i) for i in range(64)], np.uint64).view(np.int64)
    n, divisor = s.bits >> 1 & (2**62 - 1), (s.bits & (2**40 - 1)) + 1
    yield from ((s.put(n) // s.put(divisor), n // divisor), (s.put(n) % s.put(divisor), n % divisor))
    for whole in (s.bits, s.bits.view(np.int32)):
        yield (s.put(whole) << 23) - (s.put(whole) >> 1), (whole << 23) - (whole >> 1)
    yield s.put(s.bits >> 16).cumsum(0), (s.bits >> 16).cumsum()
    floats = (s.bits >> 2).astype(np.float32)
    yield s.put(floats).long(), floats.astype(np.int64)
    yield nearest(s.put(shifted := s.bits >> (s.bits & 63)), torch.float32), shifted.astype(np.float32)
    ends = 2**40 + np.arange(_COUNT)
    yield torch.searchsorted(s.put(ends), s.put(ends), right=True), ends - ends[0] + 1


def _strides(s: _Samples) -> Pairs:
    """Apple's kernels have often been wrong on tensors that are not contiguous, above all in place."""

    def view(x: Any) -> Any:
        return x.reshape(64, -1)[1:, 2::2].T

    a, bits = view(s.a), view(s.a).view(np.int32)
    yield flush(view(s.put(s.a))), a
    yield flush(s.put(a), out=view(s.put(s.b))), a
    yield torch.mul(view(s.put(s.a)), s.put(a[:, :1]), out=view(s.put(s.b))), a * a[:, :1]
    yield view(s.put(s.a)).mul_(view(s.put(s.b))).round_(), np.rint(a * view(s.b))
    yield view(s.put(s.a)).view(torch.int32).bitwise_and_(-(2**16)) >> 3, (bits & -(2**16)) >> 3
    yield torch.where(view(s.put(s.a) < 0), view(s.put(s.b)), 1), np.where(a < 0, view(s.b), 1)
    yield view(s.put(s.a)).amax(-1), a.max(-1)


def _exact_sums(s: _Samples) -> Pairs:
    whole = (s.bits.reshape(4, -1) & (2**14 - 1)).astype(np.float32)
    yield s.put(whole).sum(1), whole.sum(1, np.float64)
    # Some rows are long and even, and the last has the largest digits.
    rows = np.resize(s.bits >> 42, (16, 1024))
    rows[-1] = 2**20 + 2**17 + 2**8
    exact = factor(s.put(rows.astype(np.float32))[None])
    yield integer_product(exact, exact, torch.float32)[0], (rows @ rows.T).astype(np.float64).astype(np.float32)


def _scatters(s: _Samples) -> Pairs:
    places, terms, sums, largest = s.bits & 7, s.bits >> 16, np.zeros(8, np.int64), np.zeros(8, np.float32)
    added = s.put(sums).index_add_(0, s.put(places), s.put(terms))
    topped = s.put(largest).scatter_reduce(0, s.put(places), s.put(s.a), "amax")
    np.add.at(sums, places, terms)
    np.maximum.at(largest, places, s.a)
    yield from ((added, sums), (topped, largest))


def _sorting(s: _Samples) -> Pairs:
    """The keys differ in their highest and lowest bits, so that no narrower type tells them apart."""
    keys = s.bits >> 60 << 60 | s.bits & 15
    x, unequal = for_sorting(s.put(keys)), keys >> 60 << 60 | np.arange(_COUNT)
    yield x.sort(stable=True).indices, keys.argsort(kind="stable")
    yield x.sort(stable=True, descending=True).indices, (~keys).argsort(kind="stable")
    yield for_sorting(s.put(unequal)).topk(5).indices, unequal.argsort()[:-6:-1]
    yield from zip(x.unique(return_inverse=True), np.unique(keys, return_inverse=True), strict=True)


def _quotients(s: _Samples) -> Pairs:
    yield division.divide(s.put(s.a), s.put(s.b)), s.a / s.b
    a, b = np.array([[1, -1, 0, 1, math.inf, math.inf], [0, 0, 0, math.inf, -3, math.inf]], np.float32)
    yield division.divide(s.put(a), s.put(b)), [math.inf, -math.inf, math.nan, 0, -math.inf, math.nan]
    yield division.sqrt(s.put(abs(s.a))), np.sqrt(abs(s.a))


# By what a device that fails does not do.
_CHECKS: dict[str, Callable[[_Samples], Pairs]] = {
    "round float32 arithmetic to nearest, ties to even": _arithmetic,
    "keep infinities and NaN": _special_values,
    "round casts to nearest, ties to even": _casts,
    "compute exactly in int64": _integers,
    "work on tensors that are not contiguous": _strides,
    "add and multiply matrices of small integers exactly": _exact_sums,
    "add int64 or take maxima exactly at repeated indices": _scatters,
    "sort stably": _sorting,
    "divide and take roots correctly": _quotients,
}


def _fastest_way(device: torch.device) -> Way:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return WITHOUT_FLOAT64
    if device.type == "cuda" and torch.cuda.get_device_capability(device) not in _FAST_FLOAT64:
        return Way(float64=True, float64_products=False)
    return WITH_FLOAT64


def tested_way(device: torch.device, float64: bool) -> Way:
    """The way that this device takes, once it has passed every check by that way."""
    way = WAYS[device] = _fastest_way(device) if float64 else WITHOUT_FLOAT64
    samples = _Samples(device)
    for assumption, check in _CHECKS.items():
        refusal = f"{device} cannot give reproducible results: its self-test shows that it does not {assumption}"
        try:
            passed = all(np.array_equal(got.cpu().numpy(), right, equal_nan=True) for got, right in check(samples))
        except (RuntimeError, TypeError) as error:
            raise NotReproducibleError(f"{refusal} ({first_line(error)})") from error
        if not passed:
            raise NotReproducibleError(refusal)
    return way
