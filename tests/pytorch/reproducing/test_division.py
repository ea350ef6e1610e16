"""Quotients, roots, remainders, casts and scalings, each against a statement in Python's integers and fractions."""

import math
import random
from fractions import Fraction
from functools import cache

import pytest

torch = pytest.importorskip("torch")

from fpsim.torch.reproducing.primitives import ways  # noqa: E402
from fpsim.torch.reproducing.primitives.division import divide, fmod, sqrt  # noqa: E402
from fpsim.torch.reproducing.primitives.floats import FIELDS, flush, nearest, scaled  # noqa: E402

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
COUNT = 1500


def rounded(exact, dtype):
    """The nearest float, with ties to even, and +0 for the least normal one and all below it."""
    fields, size = FIELDS[dtype], abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = Fraction(2) ** (exponent - fields.fraction_bits)
    size = round(size / ulp) * ulp
    if size <= fields.least_normal:
        return 0.0
    return (math.inf if size >= 2 ** (fields.bias + 1) else float(size)) * (-1 if exact < 0 else 1)


@cache
def quotient(a, b, dtype):
    if math.isnan(a) or math.isnan(b) or a == b == 0 or abs(a) == abs(b) == math.inf:
        return math.nan
    if math.isinf(a) or b == 0:
        return math.inf * math.copysign(1, a) * math.copysign(1, b)
    return 0.0 if math.isinf(b) else rounded(Fraction(a) / Fraction(b), dtype)


@cache
def root(x, dtype):
    if not 0 < x < math.inf:
        return math.nan if x < 0 else x
    square = int(Fraction(x) * 4**700)
    below = math.isqrt(square)
    return rounded(Fraction(2 * below + (below * below != square), 2**701), dtype)


@cache
def remainder(a, b, dtype):
    if not math.isfinite(a) or math.isnan(b) or b == 0:
        return math.nan
    return a if math.isinf(b) else rounded(Fraction(a) - int(Fraction(a) / Fraction(b)) * Fraction(b), dtype)


@cache
def times_power_of_two(x, exponent, dtype):
    bias = FIELDS[dtype].bias
    return rounded(Fraction(x) * Fraction(2) ** max(exponent, 2 - 2 * bias), dtype) if math.isfinite(x) else x


def floats(values, dtype):
    return flush(torch.tensor(values, dtype=dtype))


def specials(dtype):
    info = torch.finfo(dtype)
    sizes = [1, 1 + info.eps, 1 - info.eps / 2, 2 - info.eps, 2, 3, 4, info.max, math.inf]
    sizes += [info.tiny * factor for factor in (1 + info.eps, 2 - info.eps, 2, 2 + 2 * info.eps)]
    return floats([0, math.nan, *sizes, *(-size for size in sizes)], dtype)


def any_floats(draw, dtype, exponents=None):
    bias = FIELDS[dtype].bias
    exponents = exponents or (1 - bias, bias)
    sizes = [math.ldexp(1 + draw.random(), draw.randint(*exponents)) for _ in range(COUNT)]
    return floats([draw.choice([-1, 1]) * size for size in sizes], dtype)


def nearly_tied_quotients(draw, dtype):
    """Significands for which a 2^(p + 1) = t b +- 1 with t odd, so that a / b is as near to a tie as can be."""
    precision, pairs = FIELDS[dtype].fraction_bits + 1, []
    for _ in range(COUNT):
        b = draw.getrandbits(precision) | 1 | 1 << (precision - 1)
        a = draw.choice([-1, 1]) * pow(2, -precision - 1, b) % b
        pairs.append((a, b))
    return floats(pairs, dtype)


def nearly_tied_roots(dtype):
    """The floats within a few units of the square of a tie t: t^2 is 1, 9, 17... or -7, -15... in its low bits."""
    precision, squares = FIELDS[dtype].fraction_bits + 1, []
    for rest in range(-799, 800, 8):
        t = 1
        for bit in range(3, precision + 2):
            t += ((t * t - rest) >> bit & 1) << (bit - 1)
        squares += [float(tie * tie - rest) for tie in (t, 2 ** (precision + 1) - t, t ^ 1 << precision)]
    return floats(squares, dtype)


@cache
def pairs(dtype):
    draw, bias = random.Random(1), FIELDS[dtype].bias
    ranges = [(None, None), ((-3, 30), (-3, 3)), ((1 - bias, 4 - bias), (-2, 3)), ((bias - 2, bias), (-3, 1))]
    ranges.append(((1 - bias, 30 - bias), (1 - bias, 30 - bias)))
    drawn = [torch.stack([any_floats(draw, dtype, exponents) for exponents in both], 1) for both in ranges]
    listed = torch.cartesian_prod(specials(dtype), specials(dtype))
    return torch.cat([*drawn, listed, nearly_tied_quotients(draw, dtype)]).unbind(1)


@cache
def radicands(dtype):
    draw = random.Random(2)
    squares = floats([n * n for n in range(1, 4096, 7)], dtype)
    beside = [squares.nextafter(squares * factor) for factor in (0, 2)]
    return torch.cat([any_floats(draw, dtype), specials(dtype), nearly_tied_roots(dtype), squares, *beside])


def assert_stated(got, statement, tensors, dtype):
    points = list(zip(*(tensor.flatten().tolist() for tensor in torch.broadcast_tensors(*tensors)), strict=True))
    assert got.dtype == dtype
    for value, point in zip(got.flatten().tolist(), points, strict=True):
        assert value.hex() == statement(*point, dtype).hex(), point


@pytest.fixture(params=["with float64", "without float64"])
def run(request, monkeypatch):
    """Calls a function by one of the ways, and checks that flushing subnormal numbers changes nothing."""
    way = ways.WITH_FLOAT64 if request.param == "with float64" else ways.WITHOUT_FLOAT64
    monkeypatch.setitem(ways.WAYS, torch.device("cpu"), way)

    def call(function, *arguments):
        torch.set_flush_denormal(True)
        try:
            flushing = function(*arguments)
        finally:
            torch.set_flush_denormal(False)
        result = function(*arguments)
        assert str(flushing.tolist()) == str(result.tolist())
        return result

    return call


@pytest.mark.parametrize(("function", "statement"), [(divide, quotient), (fmod, remainder)])
def test_quotient_and_remainder(function, statement, dtype, run):
    a, b = pairs(dtype)
    for tensors in [(a, b), (a[::40], b[2000]), (a[2000], b[::40]), (a[::400, None], b[::400]), (a[:0], b[:0])]:
        assert_stated(run(function, *tensors), statement, tensors, dtype)


def test_root(dtype, run):
    x = radicands(dtype)
    for tensor in (x, x.abs()[5], x[:0]):
        assert_stated(run(sqrt, tensor), root, [tensor], dtype)


@pytest.mark.parametrize("ulps", [-100, -4, -1, 1, 4, 100])
def test_the_integer_root_mends_a_wrong_native_one(dtype, ulps, monkeypatch):
    calls = []

    def wrong_root(x):
        calls.append(x)
        return (torch.sqrt(x).view(FIELDS[dtype].integers) + ulps).view(dtype)

    monkeypatch.setitem(ways.WAYS, torch.device("cpu"), ways.WITHOUT_FLOAT64)
    monkeypatch.setattr(torch.Tensor, "sqrt", wrong_root)
    assert_stated(sqrt(radicands(dtype)), root, [radicands(dtype)], dtype)
    assert calls


def test_nearest(dtype, run):
    draw, precision = random.Random(3), FIELDS[dtype].fraction_bits + 1
    sizes = [draw.getrandbits(draw.randint(1, 63)) for _ in range(COUNT)]
    sizes += [2**k + step for k in range(63) for step in (-1, 0, 1)]
    for shift in range(63 - precision):
        ties = [(draw.getrandbits(precision) | 1 << precision | 1) << shift for _ in range(6)]
        sizes += [tie + step for tie in ties for step in (-1, 0, 1)]
    integers = torch.tensor([*sizes, *(-size for size in sizes), 2**63 - 1, -(2**63)])
    assert_stated(run(nearest, integers, dtype), rounded, [integers], dtype)


@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_scaled(dtype, integers, run):
    draw, bias = random.Random(4), FIELDS[dtype].bias
    x = any_floats(draw, dtype)
    exponents = torch.tensor([draw.randint(-3 * bias, 3 * bias) for _ in x], dtype=integers)
    edges = torch.tensor([k * bias + step for k in range(-2, 3) for step in range(-3, 4)], dtype=integers)
    for tensors in [(x, exponents), (specials(dtype)[:, None], edges)]:
        assert_stated(run(scaled, *tensors), times_power_of_two, tensors, dtype)
