"""The error function, the logarithm of the gamma function, and their relatives."""

from __future__ import annotations

import math

import torch

from fpsim.torch.reproducing.elementary.evaluation import Context, Real, Sample, fitted, in_pieces
from fpsim.torch.reproducing.elementary.exponentials import bounded_expm1, exp_of_minus_square
from fpsim.torch.reproducing.elementary.logarithms import log, log_as_pair
from fpsim.torch.reproducing.elementary.trigonometric import sin_of_quarter_turns
from fpsim.torch.reproducing.primitives.division import divide, sqrt
from fpsim.torch.reproducing.primitives.floats import Tensor, constant, flush

# Where erf rounds to 1, and where erfc underflows.
_ERF_END = {torch.float32: 4.0, torch.float64: 6.0}
_ERFC_END = {torch.float32: 9.5, torch.float64: 27.0}
# From here on, the gamma functions are polynomials in 1 / x. Below, they come from polynomials around 2.
_ASYMPTOTIC = 2.5


@fitted(0, _ERF_END[torch.float32], high_in_float64=_ERF_END[torch.float64], extra_bits=2)
def _erf_exponent(mp: Context, x: Real) -> Sample:
    """The p for which erfc x = exp(-x - x p)."""
    rest = mp.erfc(x)
    return x, -mp.log(rest) / x - 1, x * rest / (1 - rest) + 2.0**-50


@fitted(-5 / 7, 0.52, high_in_float64=0.8)
def _erfc_factor(mp: Context, t: Real) -> Sample:
    """The p for which erfc x = exp(-x^2) (1 + p) / (1 + 2x), where t = (x - 3) / (x + 3), from x = 1/2 on."""
    x = 3 * (1 + t) / (1 - t)
    factor = mp.erfc(x) * mp.exp(x**2) * (2 * x + 1)
    return t, factor - 1, 1 / factor


def _erfinv_sample(mp: Context, y: Real) -> Sample:
    """-log(1 - x^2) and y / x, where x = erf y."""
    x = mp.erf(y)
    return -mp.log(1 - x**2), y / x, x / y


@fitted(0, 1.85)
def _erfinv_middle(mp: Context, y: Real) -> Sample:
    w, ratio, weight = _erfinv_sample(mp, y)
    return w - 1, ratio - 1, weight


@fitted(1 / 1.83, 1 / 3.85, high_in_float64=1 / 5.88)
def _erfinv_end(mp: Context, inverse: Real) -> Sample:
    w, ratio, weight = _erfinv_sample(mp, 1 / inverse)
    return 1 / mp.sqrt(w) - 0.375, ratio - mp.sqrt(w), weight


@fitted(-0.5, 0.5)
def _lgamma_near_two(mp: Context, t: Real) -> Sample:
    return t, mp.loggamma(2 + t) / t, 2


@fitted(0, 1 / _ASYMPTOTIC)
def _lgamma_far(mp: Context, u: Real) -> Sample:
    return u, mp.loggamma(1 / u) - (1 / u - 0.5) * (-mp.log(u) - 1), 1 / mp.loggamma(1 / u)


@fitted(-0.5, 0.5)
def _digamma_near_two(mp: Context, t: Real) -> Sample:
    return t, mp.digamma(2 + t), 2


@fitted(0, 1 / _ASYMPTOTIC)
def _digamma_far(mp: Context, u: Real) -> Sample:
    return u, (mp.digamma(1 / u) + mp.log(u)) / u, u


@fitted(0, 1 / _ASYMPTOTIC)
def _trigamma_far(mp: Context, u: Real) -> Sample:
    return u, (mp.psi(1, 1 / u) - u) / u**2, u


@in_pieces
def erf(x: Tensor) -> Tensor:
    size = x.abs().clamp_(max=_ERF_END[x.dtype])
    # p is about 1/8 near zero, where x p could underflow if x were not scaled up.
    larger = size * constant(16, x)
    return bounded_expm1(_erf_exponent(size).mul_(larger).add_(larger).mul_(constant(-1 / 16, x))).copysign_(x)


@in_pieces
def erfc(x: Tensor) -> Tensor:
    one, three = constant(1, x), constant(3, x)
    bounded = x.clamp(0.5, _ERFC_END[x.dtype])
    decay = exp_of_minus_square(bounded)
    factor = _erfc_factor(divide(bounded - three, bounded + three)).add_(one)
    return torch.where(x < 0.5, one - erf(x), divide(decay.mul_(factor), (bounded + bounded).add_(one)))


@in_pieces
def erfinv(x: Tensor) -> Tensor:
    one = constant(1, x)
    w = log((one - x).mul_(one + x)).abs_()
    root = sqrt(w)
    middle = _erfinv_middle(w - one).add_(one)
    end = _erfinv_end(divide(one, root).sub_(constant(0.375, x))).add_(root)
    return flush(torch.where(w < 4, middle, end).mul_(x))


def _sine_and_cosine_of_pi_times(x: Tensor) -> tuple[Tensor, Tensor]:
    """Both have the wrong sign where the integer nearest to x is odd."""
    quarters = (x - x.round()).mul_(constant(2, x))
    return sin_of_quarter_turns(quarters), sin_of_quarter_turns(constant(1, x) - quarters.abs())


@in_pieces
def lgamma(x: Tensor) -> Tensor:
    one, reflected = constant(1, x), x < -0.5
    z = torch.where(reflected, -x, x)
    whole = z.round()
    t = z - whole
    divisor = torch.where(whole == 0, (z + one).mul_(z).abs_(), torch.where(whole == 1, z, one))
    near = _lgamma_near_two(t).mul_(t).sub_(log(divisor))
    high, low = log_as_pair(z)
    far = high.sub_(one).add_(low).mul_(z - constant(0.5, x)).add_(_lgamma_far(divide(one, z)))
    direct = torch.where(z < _ASYMPTOTIC, near, far)
    sine = _sine_and_cosine_of_pi_times(x)[0]
    reflection = log(divide(constant(math.pi, x), sine.mul_(z).abs_()))
    result = torch.where(reflected, reflection - direct, direct)
    return flush(torch.where(x.isinf() | (reflected & (t == 0)), constant(math.inf, x), result))


@in_pieces
def digamma(x: Tensor) -> Tensor:
    one, reflected = constant(1, x), x < -0.5
    z = torch.where(reflected, one - x, x)
    whole, u = z.round(), divide(one, z)
    steps = torch.where(whole == 0, divide(one, z + one).add_(u), u * (whole == 1))
    near = _digamma_near_two(z - whole).sub_(steps)
    direct = torch.where(z < _ASYMPTOTIC, near, _digamma_far(u).mul_(u).add_(log(z)))
    sine, cosine = _sine_and_cosine_of_pi_times(x)
    reflection = torch.where(sine == 0, constant(math.nan, x), divide(cosine.mul_(constant(math.pi, x)), sine))
    return torch.where(reflected, direct - reflection, direct)


@in_pieces
def trigamma(x: Tensor) -> Tensor:
    one, reflected = constant(1, x), x < -0.5
    z = torch.where(reflected, one - x, x)
    u = divide(one, z + constant(3, x))
    direct = _trigamma_far(u).mul_(u).mul_(u).add_(u)
    for step in (2, 1, 0):
        shifted = z + constant(step, x)
        direct += divide(divide(one, shifted), shifted)
    sine = _sine_and_cosine_of_pi_times(x)[0]
    return torch.where(reflected, divide(constant(math.pi * math.pi, x), flush(sine * sine)) - direct, direct)
