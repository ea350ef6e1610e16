"""The error of a sum whose order is unknown, estimated without running it.

Each addition errs by up to half a unit in the last place of the running sum. A chain has the largest running sums of
any usual order, so it stands for them all, and the errors' random signs make their total grow as the root of their
number. Two things make it grow faster. Terms that repeat, or are too small to count, round the same way each time.
And a tensor core truncates, always toward zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fpsim.array.containers import Array, pieces
from fpsim.ieee.arithmetic import Arithmetic
from fpsim.ieee.formats import Format
from fpsim.orders.products.split_search import MOST_SPLITS_SEARCHED

# A number drawn evenly from -1 to 1 has this standard deviation.
EVEN = 1 / math.sqrt(3)
# The running sum is looked at this many times along the way, to notice data that is sorted.
SEGMENTS = 8
# Spacings of the running sum, in units of its size times the unit roundoff, at which rounding is tried. They are not
# powers of two, since another implementation may scale its terms first.
TRIAL_SPACINGS = (1.83, 1.31, 0.87)
# Residues of random sign seldom add up to this many of their deviations. Only what lies beyond counts as bias.
CHANCE_DEVIATIONS = 3
# Over several repeated values, the mean size of an error is this share of the unit roundoff times the running sum.
REPEAT_BIAS = 0.5
# Up to this many terms, the deviation covers even errors that all fall one way.
SHORT_SUM = 16
# A matrix product's terms are formed only for a sample of outputs, with about this many terms in all.
SAMPLED_TERMS = 2**16
# A tensor core loses up to a unit in the last place for each term, which is up to two unit roundoffs. On average it
# loses half of that, and this leaves room for constant data.
CORE_BIAS = 1.5
# A library cuts a product into slices of about this many terms or more.
SHORTEST_SLICE = 64
# A prime step visits rows and columns that lie far apart, and all of them before any twice.
_STEP = 1_000_003


class Terms(NamedTuple):
    """What the error of each sum depends on, with sizes in some `unit` that keeps their squares in range.

    `squares` adds up the terms' squares, and `running` is the mean square of the running sum in the given order or
    its reverse. `mean_error` is an addition's mean error, in units of the running sum's size times the unit roundoff.
    """

    length: int
    total: Array
    squares: Array
    running: Array
    mean_error: Array | float


def largest_size(values: Array, axis: int) -> Array:
    """The largest finite size along an axis, which is kept."""
    sizes = np.abs(values)
    largest = sizes.max(axis, keepdims=True, initial=0)
    if not np.isfinite(largest).all():
        largest = sizes.max(axis, keepdims=True, initial=0, where=np.isfinite(sizes))
    return np.asarray(largest)


def unit_of(values: Array, axis: int) -> Array:
    """`largest_size`, or 1 where that is zero."""
    largest = largest_size(values, axis)
    return np.asarray(np.where(largest > 0, largest, 1.0))


def root_sum_square(values: Array) -> Array:
    """Along the last axis."""
    unit = unit_of(values, -1)
    return np.asarray(np.linalg.norm(values / unit, axis=-1) * unit[..., 0])


def _running_size(total: Array, squares: Array, running: Array | float) -> Array:
    """The running sum's root mean square, in the given order or a shuffled one, whichever is larger."""
    return np.asarray(np.sqrt(np.maximum((np.square(total) + squares) / 3, running)))


def _repeats(values: Array, largest_error: Array) -> tuple[Array, Array] | tuple[float, float]:
    """Along the last axis: how many terms equal an earlier one, and how many ordered pairs of terms are equal.

    A term that is smaller than the `largest_error` of an addition counts for less, since it can err only by itself.
    """
    ordered = np.sort(values)
    repeated = (ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != 0)
    if not repeated.any():
        return 0.0, 0.0
    places = np.arange(1, values.shape[-1])
    equals_before = places - np.maximum.accumulate(np.where(repeated, 0, places), -1)
    weights = np.where(repeated, np.fmin(np.abs(ordered[..., 1:]) / largest_error[..., None], 1), 0.0)
    return weights.sum(-1), 2 * (equals_before * np.square(weights)).sum(-1)


def _mean_error(segments: Iterable[Array], count: int, size: Array, arithmetic: Arithmetic) -> Array:
    """How far the errors of adding these terms lean one way, along the last axis.

    Adding a term to a far larger sum drops its residue modulo that sum's spacing, whatever the order. Equal terms
    drop equal residues, so a few values that each come many times err far more than as many different ones.
    """
    mean_error = np.zeros(size.shape)
    if count <= SHORT_SUM:
        return mean_error
    residues = np.zeros((len(TRIAL_SPACINGS), *size.shape))
    repeated = pairs = np.zeros(size.shape)
    for values in segments:
        more, more_pairs = _repeats(values, arithmetic.unit_roundoff * size)
        repeated, pairs = repeated + more, pairs + more_pairs
        for i, trial in enumerate(TRIAL_SPACINGS):
            steps = values / (trial * arithmetic.unit_roundoff * size[..., None])
            residues[i] += (steps - np.rint(steps)).sum(-1)
    chance = CHANCE_DEVIATIONS * EVEN / 2 * math.sqrt(count)
    for trial, residue in zip(TRIAL_SPACINGS, residues, strict=True):
        mean_error = np.fmax(mean_error, trial * (np.abs(residue) - chance) / count)
    # Up to one pair for each term, the deviation covers them.
    together = CHANCE_DEVIATIONS * EVEN * np.sqrt(np.maximum(pairs - count, 0))
    return np.asarray(np.fmax(mean_error, np.minimum(together, REPEAT_BIAS * repeated) / count))


def summed_terms(segments: Callable[[], Iterable[Array]], arithmetic: Arithmetic) -> Terms:
    """The terms along the last axis. Each call of `segments` gives them all again, some at a time."""
    count = 0
    total = squares = so_far = forwards = backwards = np.zeros(())
    for values in segments():
        count += values.shape[-1]
        total, squares = total + values.sum(-1), squares + np.square(values).sum(-1)
    for values in segments():
        forward = values.cumsum(-1) + so_far[..., None]
        forwards = forwards + np.square(forward).sum(-1)
        backwards = backwards + np.square(total[..., None] - forward).sum(-1)
        so_far = so_far + values.sum(-1)
    running = np.maximum(forwards, backwards) / max(count, 1)
    mean_error = _mean_error(segments(), count, _running_size(total, squares, running), arithmetic)
    return Terms(count, total, squares, running, mean_error)


def _sampled_mean_error(a: Array, b: Array, shape: tuple[int, ...], arithmetic: Arithmetic) -> float:
    """The largest mean error among a sample of the outputs of a @ b."""
    count = a.shape[-1]
    outputs = math.prod(shape)
    picks = np.arange(min(outputs, max(SAMPLED_TERMS // count, 1))) * _STEP % outputs
    *batch, rows, columns = np.unravel_index(picks, shape)
    left = np.broadcast_to(a, shape[:-2] + a.shape[-2:])[(*batch, rows)]
    right = np.broadcast_to(b, shape[:-2] + b.shape[-2:]).swapaxes(-1, -2)[(*batch, columns)]
    products = [left * right]
    return float(np.max(summed_terms(lambda: products, arithmetic).mean_error))


def product_terms(a: Array, b: Array, start: Array | float, arithmetic: Arithmetic) -> Terms:
    """The terms of start + a @ b, by matrix products alone."""
    count = a.shape[-1]
    squares = np.square(a) @ np.square(b) + np.square(start)
    if count <= SHORT_SUM or not squares.size:
        total = a @ b + start
        return Terms(count + 1, total, squares, np.square(start) + np.zeros(total.shape), 0.0)
    segments = list(pieces(count, -(-count // SEGMENTS)))
    forward = np.zeros(squares.shape)
    sums = np.zeros(squares.shape)
    sums_of_squares = np.zeros(squares.shape)
    for segment in segments:
        forward += a[..., segment] @ b[..., segment, :]
        sums += forward
        sums_of_squares += np.square(forward)
    mean_square = sums_of_squares / len(segments)
    backward = mean_square + forward * (forward - 2 * sums / len(segments))
    running = np.maximum(mean_square, backward) + np.square(start)
    return Terms(count + 1, forward + start, squares, running, _sampled_mean_error(a, b, squares.shape, arithmetic))


def addition_errors(terms: Terms, arithmetic: Arithmetic, on_cores: bool = False) -> tuple[Array, Array]:
    """The deviation and the bias that adding up these terms makes, in their unit."""
    size = _running_size(terms.total, terms.squares, terms.running)
    deviation = EVEN * arithmetic.unit_roundoff * np.sqrt(terms.length * np.square(size) + terms.squares)
    directed = not arithmetic.mode.nearest and not arithmetic.stochastic
    mean_error = CORE_BIAS if on_cores else 1.0 if directed else terms.mean_error
    return deviation, mean_error * terms.length * arithmetic.unit_roundoff * size


def most_slices(depth: int) -> int:
    """The most slices that a product with `depth` terms is likely to be cut into."""
    return min(-(-depth // SHORTEST_SLICE), MOST_SPLITS_SEARCHED)


def merge_deviation(terms: Terms, fmt: Format) -> Array:
    """The deviation of rounding a product's running sum into `fmt` between its slices, in the terms' unit."""
    roundings = max(most_slices(terms.length - 1) - 1, 0)  # One of the terms is the start.
    size = _running_size(terms.total, terms.squares, terms.running)
    return np.asarray(EVEN * Arithmetic(fmt).unit_roundoff * math.sqrt(roundings) * size)
