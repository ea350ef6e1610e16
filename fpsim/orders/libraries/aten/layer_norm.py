"""layer_norm (layer_norm_kernel.cu): one kernel for rows of aligned vectors, and one for all other rows."""

from __future__ import annotations

import numpy as np

from fpsim.array.adders.calculator import values_of
from fpsim.array.containers import Array
from fpsim.ieee.formats import BINARY32, BINARY64
from fpsim.orders.libraries.aten.context import KernelContext
from fpsim.orders.libraries.aten.moments import Moments, Welford, unpacked
from fpsim.orders.libraries.aten.threads import block_total, idle_threads, take_vectors

VECTOR = 4
VECTOR_THREADS = 128
SCALAR_THREADS = 512
# The vectorised kernel counts in binary32.
LONGEST_VECTORISED = 2**BINARY32.precision


class ReciprocalWelford(Welford):
    """The vectorised kernel's moments. It multiplies by 1/n, and merges an empty side like any other."""

    def moved_mean(self, mean: Array, delta: Array, n: Array) -> Array:
        return self.launch.mul_add(delta, self.launch.apply("div", self.one, n), mean)

    def merged(self, own: Array, incoming: Array) -> Array:
        apply = self.launch.apply
        a, b = unpacked(incoming), unpacked(own)
        delta = apply("sub", b.mean, a.mean)
        n = apply("add", a.n, b.n)
        reciprocal = apply("div", self.one, n)
        share_of_a = apply("mul", a.n, reciprocal)
        share_of_b = apply("mul", b.n, reciprocal)
        mean = self.launch.mul_add(share_of_a, a.mean, apply("mul", share_of_b, b.mean))
        both = self.packed(Moments(mean, self.merged_squares(a, b, delta, share_of_b), n))
        return np.where(values_of(n) > 0, both, self.zeros(()))


def _vectorised(launch: KernelContext, x: Array) -> bool:
    n = x.shape[-1]
    aligned = n % VECTOR == launch.offset_once_contiguous(x) % VECTOR == 0
    return aligned and n <= LONGEST_VECTORISED and launch.call.storage != BINARY64


def statistics(launch: KernelContext, x: Array, eps: float) -> tuple[Array, Array]:
    """Each row's mean and 1 / sqrt(variance + eps), as the calculator's items. PyTorch saves them for backward."""
    items = launch.load(x).reshape(-1, x.shape[-1]).T
    if _vectorised(launch, x):
        adder: Welford = ReciprocalWelford(launch)
        threads = take_vectors(adder, idle_threads(adder, VECTOR_THREADS, items), items, VECTOR)
    else:
        adder = Welford(launch)
        threads = take_vectors(adder, idle_threads(adder, SCALAR_THREADS, items), items, 1)
    moments = unpacked(block_total(adder, threads))
    variance = launch.apply("div", moments.squares, moments.n)
    scale = launch.apply("rsqrt", launch.apply("add", variance, launch.constant(eps)))
    shape = (*x.shape[:-1], 1)
    return moments.mean.reshape(shape), scale.reshape(shape)


def layer_norm(
    launch: KernelContext, x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    if not x.size:
        return launch.store(launch.load(x))
    return normalised(launch, x, *statistics(launch, x, eps), weight, bias)


def normalised(
    launch: KernelContext, x: Array, mean: Array, scale: Array, weight: Array | None, bias: Array | None
) -> Array:
    """The output, from the rows' `statistics`."""
    gamma = None if weight is None else launch.load(weight, 1)
    beta = None if bias is None else launch.load(bias, 2)
    if not _vectorised(launch, x):
        gamma = launch.constant(1) if gamma is None else gamma
        beta = launch.constant(0) if beta is None else beta
    centred = launch.apply("sub", launch.load(x), mean)
    factors = (scale, centred) if gamma is None else (gamma, launch.apply("mul", scale, centred))
    return launch.store(launch.apply("mul", *factors) if beta is None else launch.mul_add(*factors, beta))
