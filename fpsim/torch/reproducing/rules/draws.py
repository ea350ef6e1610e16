"""Random draws. Each call takes one key from the generator, and element i in row-major order takes word i."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fpsim.torch.reproducing import elementary
from fpsim.torch.reproducing.device_array import DeviceArray
from fpsim.torch.reproducing.primitives.casts import cast, flushed, widened, working_type
from fpsim.torch.reproducing.primitives.floats import Tensor, all_finite
from fpsim.torch.reproducing.primitives.grids import largest_power, over
from fpsim.torch.reproducing.primitives.random_words import fractions, next_key, open_fractions, top_bits, words
from fpsim.torch.reproducing.primitives.ways import for_sorting, piece_size
from fpsim.torch.reproducing.rules.choices import topk
from fpsim.torch.reproducing.rules.table import require, tensor_rule

_PROBABILITY_BITS = 53
# `multinomial` takes at most 2^24 categories, so the sum of their weights fits an int64.
_WEIGHT_BITS = 32


def _array(x: Tensor) -> DeviceArray:
    return DeviceArray.of(x, working_type(x.dtype), x.device)


def _drawn(like: Tensor, generator: Any, make: Callable[[Tensor], Any], dtype: torch.dtype | None = None) -> Tensor:
    """A tensor of this shape, with what `make` gives for each word. It is filled a piece at a time."""
    key, size = next_key(generator), piece_size(like.device) // 4
    result = like.new_empty(like.shape, dtype=dtype)
    for number, piece in enumerate(result.view(-1).split(size)):
        values = make(words(key, number * size, len(piece), like.device))
        piece.copy_(values.tensor if isinstance(values, DeviceArray) else values)
    return result


def _open(words: Tensor, like: Tensor) -> Any:
    return _array(open_fractions(words, working_type(like.dtype)))


def _normal(words: Tensor, like: Tensor) -> Any:
    """Box and Muller's method. The word's two halves give the radius and the angle."""
    angle = _array(fractions(words << 32, working_type(like.dtype)))
    return np.sqrt(np.log(_open(words, like)) * -2) * angle.apply(elementary.sin_of_turns, angle)


@tensor_rule("uniform", renames={"from": "low", "to": "high"})
def _uniform(x: Tensor, low: float, high: float, generator: Any) -> Tensor:
    """A draw that rounds up to `high` becomes `low`, as on CUDA."""
    require(x.is_floating_point() or x.is_complex(), f"uniform_ is not implemented for {x.dtype}")
    require(low <= high, f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    drawn = _drawn(x, generator, lambda each: _array(fractions(each, working_type(x.dtype))) * (high - low) + low)
    return drawn.masked_fill_(drawn >= x.new_full((), high), low)


@tensor_rule("normal")
def _normal_op(mean: Any, std: Any, generator: Any, x: Tensor | None = None, call: Any = None) -> Tensor:
    if x is None:
        (meta,) = call.on_meta()
        x = torch.empty(meta.shape, dtype=meta.dtype, device=call.device)
    require(x.is_floating_point() or x.is_complex(), f"normal_ is not implemented for {x.dtype}")
    require((flushed(std) >= 0).all() if torch.is_tensor(std) else std >= 0, "normal expects std >= 0.0")
    if not torch.is_tensor(mean) and not torch.is_tensor(std):
        return _drawn(x, generator, lambda each: _normal(each, x) * std + mean)
    dtype = working_type(x.dtype)
    mean, std = (DeviceArray.of(each, dtype, x.device) if torch.is_tensor(each) else each for each in (mean, std))
    return cast((_array(_drawn(x, generator, lambda each: _normal(each, x), dtype)) * std + mean).tensor, x.dtype)


@tensor_rule("log_normal")
def _log_normal(x: Tensor, mean: float, std: float, generator: Any) -> Tensor:
    require(std > 0, f"log_normal_ expects std > 0.0, but found std={std}")
    return _drawn(x, generator, lambda each: np.exp(_normal(each, x) * std + mean))


@tensor_rule("exponential")
def _exponential(x: Tensor, lambd: float, generator: Any) -> Tensor:
    require(lambd > 0, f"exponential_ expects lambda > 0.0, but found lambda={lambd}")
    return _drawn(x, generator, lambda each: np.log(_open(each, x)) / -lambd)


@tensor_rule("cauchy")
def _cauchy(x: Tensor, median: float, sigma: float, generator: Any) -> Tensor:
    def draw(words: Tensor) -> Any:
        angle = (_open(words, x) - 0.5) * math.pi
        return angle.apply(elementary.tan, angle) * sigma + median

    require(sigma > 0, f"cauchy_ expects sigma > 0.0, but found sigma={sigma}")
    return _drawn(x, generator, draw)


@tensor_rule("geometric")
def _geometric(x: Tensor, p: float, generator: Any) -> Tensor:
    def draw(words: Tensor) -> Tensor:
        u = _open(words, x)
        return cast((np.log(u) / np.log1p(u.lift(-p))).tensor.ceil(), x.dtype)

    require(0 < p < 1, f"geometric_ expects p to be in (0, 1), but got p={p}")
    return _drawn(x, generator, draw)


def _chances(x: Tensor, p: float, generator: Any, dtype: torch.dtype) -> Tensor:
    require(0 <= p <= 1, f"the probability must be in [0, 1], but got p={p}")
    return _drawn(x, generator, lambda each: top_bits(each, _PROBABILITY_BITS) < int(p * 2**_PROBABILITY_BITS), dtype)


@tensor_rule("bernoulli")
def _bernoulli(x: Tensor, generator: Any, p: Any = None) -> Tensor:
    if isinstance(p, int | float):
        return _chances(x, p, generator, x.dtype)
    chances = _array(x if p is None else p).tensor.to(x.device)
    require(((chances >= 0) & (chances <= 1)).all(), "bernoulli expects every probability to be in [0, 1]")
    drawn = _drawn(x, generator, lambda each: fractions(each, chances.dtype), chances.dtype)
    return (drawn < chances).to(x.dtype)


@tensor_rule("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    if train is False:
        return [x.clone(), torch.ones_like(x, dtype=torch.bool)]
    kept = _chances(x, 1 - p, None, torch.bool)
    return [(_array(x) * _array(kept) * (1 / (1 - p) if p < 1 else 0.0)).tensor.to(x.dtype), kept]


@tensor_rule("rrelu_with_noise")
def _rrelu(x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: Any) -> Tensor:
    values: Any = _array(x)
    slope: Any = _array(_uniform(x, lower, upper, generator)) if training else (lower + upper) / 2
    slopes: Any = np.where(values <= 0, slope, 1)
    if training:
        noise.copy_(slopes.tensor)
    return (values * slopes).tensor.to(x.dtype)


@tensor_rule("random", renames={"from": "low", "to": "high"})
def _integers(x: Tensor, generator: Any, low: int = 0, high: int | None = None) -> Tensor:
    """With no `high`, up to the last integer before the type has gaps."""
    if high is None:
        floating = x.is_floating_point()
        high = (
            2
            if x.dtype == torch.bool
            else 1 + (int(2 / torch.finfo(x.dtype).eps) if floating else torch.iinfo(x.dtype).max)
        )
    require(low < high, f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")
    if not x.is_floating_point() and x.dtype != torch.bool:
        fits = torch.iinfo(x.dtype).min <= low and high - 1 <= torch.iinfo(x.dtype).max
        require(fits, f"the range [{low}, {high}) is out of bounds for {x.dtype}")
    return _drawn(x, generator, lambda each: cast(_below(each, high - low) + low, x.dtype))


def _below(words: Tensor, count: int) -> Tensor:
    """Each word, read as unsigned, modulo `count`, in int64's arithmetic."""
    if count >= 2**63:
        # Then count goes into a word once at most, and flipping the sign bit compares as unsigned.
        return words if count == 2**64 else words - ((words ^ -(2**63)) >= count - 2**63) * (count - 2**64)
    return top_bits(words, 63) % count


@tensor_rule("randperm")
def _randperm(n: int, generator: Any = None, call: Any = None) -> Tensor:
    require(n >= 0, f"n must be non-negative, got {n}")
    order = for_sorting(words(next_key(generator), 0, n, call.device)).argsort(stable=True)
    return cast(order.to(call.device), call.given["out"].dtype)


@tensor_rule("multinomial")
def _multinomial(x: Tensor, num_samples: int, replacement: bool, generator: Any, call: Any = None) -> Tensor:
    """With replacement, by a search of running sums of integers. Without, the first of exponential waits to end."""
    require(x.ndim in (1, 2) and x.is_floating_point(), "multinomial takes floating probabilities of 1 or 2 dimensions")
    require(num_samples > 0, "cannot sample n_sample <= 0 samples")
    require(
        replacement or num_samples <= x.shape[-1],
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
    )
    weights = widened(x)
    require(
        all_finite(weights) and (weights >= 0).all(), "probability tensor contains either `inf`, `nan` or element < 0"
    )
    require((weights.amax(-1) > 0).all(), "invalid multinomial distribution (sum of probabilities <= 0)")
    scaled: Any = _array(weights) * _array(over(1, largest_power(weights)))
    if not replacement and num_samples > 1:
        return topk((scaled / _array(_exponential(weights, 1.0, generator))).tensor, num_samples, -1, True)[1]
    ends = (scaled.tensor * 2.0**_WEIGHT_BITS).ceil().long().cumsum(-1)
    picks = _drawn(ends.new_empty((*x.shape[:-1], num_samples)), generator, lambda each: top_bits(each, 63))
    return torch.searchsorted(ends, picks % ends[..., -1:], right=True)
