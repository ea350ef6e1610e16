"""The elementary functions against MPFR and mpmath, and what keeps their bits the same on every device."""

import hashlib
import math
import random
from functools import cache

import gmpy2
import mpmath
import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from fpsim.torch.reproducing import elementary  # noqa: E402
from fpsim.torch.reproducing.primitives import ways  # noqa: E402
from fpsim.torch.reproducing.primitives.floats import FIELDS, flush  # noqa: E402

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
every_function = pytest.mark.parametrize("name", elementary.__all__)

ULPS = {
    **dict.fromkeys(["exp2", "log", "log2", "log10"], 0.55),
    **dict.fromkeys(["pow", "sin", "cos"], 0.9),
    **dict.fromkeys(["exp", "log1p", "cosh", "acos"], 1.2),
    **dict.fromkeys(["expm1", "sinh", "atan", "atan2", "asinh", "atanh"], 2.1),
    **dict.fromkeys(["tanh", "tan", "asin", "acosh", "erf", "sin_of_turns"], 2.6),
    **dict.fromkeys(["erfc", "erfinv", "lgamma", "digamma", "trigamma"], 5.0),
}


def exact_erfinv(x):
    if not abs(x) < 1:
        return x * math.inf if abs(x) == 1 else gmpy2.nan()
    y = gmpy2.mpfr(torch.tensor(float(x), dtype=torch.float64).erfinv().item())
    for _ in range(3):
        y -= (gmpy2.erf(y) - x) * gmpy2.exp(y * y) * gmpy2.sqrt(gmpy2.const_pi()) / 2
    return y


def exact_trigamma(x):
    """The slope of MPFR's digamma over a step far below a float's last bit."""
    if x <= 0 and x == gmpy2.floor(x):
        return gmpy2.inf()
    with gmpy2.context(precision=256):
        step = x * 2.0**-140
        return (gmpy2.digamma(x + step) - gmpy2.digamma(x)) / step


EXACT = {
    "erfinv": exact_erfinv,
    "lgamma": lambda x: gmpy2.lgamma(x)[0],
    "pow": lambda x, y: x**y,
    "sin_of_turns": lambda t: gmpy2.sin(2 * gmpy2.const_pi() * t) if gmpy2.fmod(t, 0.5) else gmpy2.mpfr(0),
    "trigamma": exact_trigamma,
}


@cache
def arguments(name, dtype, count=250):
    """Any exponent, the usual sizes, both sides of the integers and halves, and the ends of exp's range."""
    draw, bits, bias = random.Random(name), FIELDS[dtype].fraction_bits, FIELDS[dtype].bias

    def sized(least, most):
        return math.ldexp(draw.choice([-1, 1]) * (1 + draw.random()), draw.randint(least, most))

    kinds = [
        lambda: sized(1 - bias, bias - 1),
        lambda: sized(1 - bias, 8 - bias),
        lambda: sized(bias - 3, bias),
        lambda: sized(-bits - 4, bits + 4),
        lambda: sized(-6, 4),
        lambda: draw.uniform(-1, 1),
        lambda: draw.uniform(-7, 7),
        lambda: draw.choice([-1, 1]) + sized(-bits, -2),
        lambda: draw.randint(-8, 8) / 2 + sized(-bits, -2),
        lambda: draw.choice([-1, 1]) * (bias + draw.uniform(-3, 3)) * draw.choice([1, 0.6931]),
        lambda: math.sqrt(draw.uniform(0, 0.7 * bias)),
    ]
    x = [kind() for kind in kinds for _ in range(count)]
    columns = [x]
    if name == "sin_of_turns":
        columns = [[abs(t) % 1 for t in x]]
    if name == "atan2":
        columns.append([draw.choice([draw.choice(x), y * draw.uniform(-2, 2)]) for y in x])
    if name == "pow":
        # Most exponents are chosen to put the result anywhere in range.
        x = torch.tensor(x, dtype=dtype).tolist()
        y = [draw.uniform(-bias, bias) / (float(gmpy2.log2(abs(base))) or 1) for base in x]
        columns.append([float(round(power)) if base < 0 else power for base, power in zip(x, y, strict=True)])
    return tuple(flush(torch.tensor(column, dtype=dtype)) for column in columns)


def specials(name, dtype):
    info = torch.finfo(dtype)
    sizes = [0.5, 1, 2, 3, 2.5, 1 / info.eps + 1, 1e30, info.tiny * (1 + info.eps), info.max, math.inf]
    x = torch.tensor([0, math.nan, -math.nan, *sizes, *(-size for size in sizes)], dtype=dtype)
    return torch.cartesian_prod(x, x).unbind(1) if name in ("pow", "atan2") else (x,)


def everything(name, dtype):
    return [torch.cat(parts) for parts in zip(arguments(name, dtype), specials(name, dtype), strict=True)]


def bits_of(x):
    return torch.where(x.isnan(), -1, x.view(FIELDS[x.dtype].integers))


def least_size(name, x):
    """Near its zeros, a gamma function's error is measured against the terms that cancel there."""
    if name == "lgamma":
        return 1 if x > -1 else gmpy2.lgamma(2 - x)[0] + 1
    if name == "digamma":
        return 1 if x > 0 else gmpy2.log(1 - x) + 1
    return 0


def errors_in_ulps(name, tensors):
    """Beyond the range of normal numbers, a result and the exact value both count as the end of that range."""
    fields = FIELDS[tensors[0].dtype]
    exact_of = EXACT.get(name) or getattr(gmpy2, name)
    results = getattr(elementary, name)(*tensors).tolist()
    with gmpy2.context(precision=160):
        least, most = gmpy2.mpfr(fields.least_normal), gmpy2.exp2(fields.bias + 1)
        for got, *point in zip(results, *(tensor.tolist() for tensor in tensors), strict=True):
            exact = exact_of(*map(gmpy2.mpfr, point))
            if math.isnan(got) or gmpy2.is_nan(exact):
                yield (0 if math.isnan(got) == gmpy2.is_nan(exact) else math.inf), point
                continue
            got, exact = (
                gmpy2.copy_sign(min(max(abs(value), least), most), gmpy2.mpfr(value or exact))
                for value in (gmpy2.mpfr(got), exact)
            )
            size = min(max(abs(exact), least_size(name, gmpy2.mpfr(point[0]))), most * 0.75)
            yield (
                float(abs(got - exact) / gmpy2.exp2(gmpy2.get_exp(gmpy2.mpfr(size)) - 1 - fields.fraction_bits)),
                point,
            )


@pytest.fixture
def cpu_way(monkeypatch):
    return lambda way: monkeypatch.setitem(ways.WAYS, torch.device("cpu"), way)


@both_types
@every_function
def test_error_in_ulps(name, dtype):
    tensors = arguments(name, dtype, 40 if name in ("digamma", "trigamma") else 250)
    for error, point in errors_in_ulps(name, tensors):
        in_top_half_binade = name == "exp" and point[0] > (FIELDS[dtype].bias + 0.49) * math.log(2)
        assert error <= ULPS[name] + in_top_half_binade, point


@both_types
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_floats_nearest_to_multiples_of_half_pi(name, dtype):
    """For each exponent, continued fractions find the significand that the reduction cancels most."""
    bits, hard = FIELDS[dtype].fraction_bits, []
    with gmpy2.context(precision=1400):
        for exponent in range(-bits, FIELDS[dtype].bias - bits + 1):
            quarters = gmpy2.frac(gmpy2.exp2(exponent + 1) / gmpy2.const_pi())
            earlier, significand = 0, 1
            while significand < 2 ** (bits + 1):
                whole, quarters = gmpy2.modf(1 / quarters)
                earlier, significand = significand, int(whole) * significand + earlier
            hard.append(math.ldexp(earlier, exponent))
    assert max(errors_in_ulps(name, [torch.tensor(hard, dtype=dtype)]))[0] <= ULPS[name]


@both_types
@pytest.mark.parametrize("name", sorted(set(elementary.__all__) - {"sin_of_turns", "trigamma"}))
def test_special_values_are_the_native_ones(name, dtype):
    tensors = specials(name, dtype)
    native = flush(getattr(torch, name)(*(tensor.double() for tensor in tensors)).to(dtype))
    got, info = getattr(elementary, name)(*tensors), torch.finfo(dtype)
    torch.testing.assert_close(got, native, rtol=16 * info.eps, atol=2 * info.tiny, equal_nan=True)


@both_types
def test_trigamma_is_infinite_at_its_poles(dtype):
    got = elementary.trigamma(torch.tensor([0, -1, -2, -1e30, math.inf, -math.inf, math.nan], dtype=dtype))
    assert got[:5].tolist() == [math.inf] * 4 + [0]
    assert got[5:].isnan().all()


@both_types
def test_exact_cases_are_exact(dtype):
    def run(function, *columns):
        return function(*(torch.tensor(column, dtype=dtype) for column in columns)).tolist()

    exponents = list(range(2 - FIELDS[dtype].bias, FIELDS[dtype].bias + 1))
    powers = [2.0**k for k in exponents]
    assert run(elementary.exp2, exponents) == run(elementary.pow, 2, exponents) == powers
    assert run(elementary.log2, powers) == exponents
    with gmpy2.context(precision=FIELDS[dtype].fraction_bits + 1):
        assert run(elementary.log, powers) == [float(gmpy2.log(power)) for power in powers]
    assert run(elementary.log10, [10**k for k in range(11)]) == list(range(11))
    cases = [(b, k, b**k) for b in range(-300, 300) for k in range(34) if abs(b**k) < 2 / torch.finfo(dtype).eps]
    bases, counts, results = zip(*cases, strict=True)
    assert run(elementary.pow, bases, counts) == list(results)
    assert run(elementary.pow, [n * n for n in range(4096)], 0.5) == list(range(4096))
    assert run(elementary.sin_of_turns, [0, 0.25, 0.5, 0.75, 1]) == [0, 1, 0, -1, 0]
    assert run(elementary.lgamma, [1, 2]) == [0, 0]
    assert run(elementary.exp, 0) == run(elementary.cos, 0) == run(elementary.cosh, 0) == run(elementary.erfc, 0) == 1


@both_types
@pytest.mark.parametrize("name", ["tanh", "erf"])
def test_saturating_functions_reach_one_and_stay_there(name, dtype):
    x = torch.linspace(2, 30, 100_000, dtype=dtype)
    got = getattr(elementary, name)(x)
    assert got.max() == got[-1] == 1
    assert torch.equal(getattr(elementary, name)(-x), -got)


@both_types
@every_function
def test_bits_depend_on_neither_subnormals_nor_the_way(name, dtype, cpu_way):
    function, tensors = getattr(elementary, name), everything(name, dtype)
    expected = bits_of(flush(function(*tensors)))
    for way in (ways.WITH_FLOAT64, ways.WITHOUT_FLOAT64):
        cpu_way(way)
        for flushing in (False, True):
            torch.set_flush_denormal(flushing)
            try:
                got = function(*tensors)
            finally:
                torch.set_flush_denormal(False)
            assert torch.equal(bits_of(got), expected)


@both_types
@every_function
def test_any_layout_gives_the_same_bits_and_is_left_alone(name, dtype, monkeypatch):
    function, tensors = getattr(elementary, name), everything(name, dtype)
    before, expected = [bits_of(tensor) for tensor in tensors], function(*tensors)
    layouts = [
        lambda x: x[1::3],
        lambda x: x[:2700].view(30, 9, 10).permute(2, 0, 1),
        lambda x: x[::50].expand(3, -1),
        lambda x: x[1300],
        lambda x: x[:0].view(0, 3),
    ]
    for layout in layouts:
        assert torch.equal(bits_of(function(*map(layout, tensors))), bits_of(layout(expected)))
    monkeypatch.setattr(elementary.evaluation, "_PIECE_BYTES", 8000 // torch.get_num_threads())
    assert torch.equal(bits_of(function(*map(layouts[1], tensors))), bits_of(layouts[1](expected)))
    assert expected.dtype == dtype
    assert all(torch.equal(bits_of(tensor), bits) for tensor, bits in zip(tensors, before, strict=True))


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_two_arguments_broadcast(name):
    function, (a, b) = getattr(elementary, name), arguments(name, torch.float32)
    column, row = a[::9, None], b[::9]
    rows = [function(one, row) for one in column[:3, 0]]
    assert torch.equal(bits_of(function(column, row)[:3]), bits_of(torch.stack(rows)))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.options, self.types, self.devices = set(), set(), set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        self.ops.add(op.overloadpacket.__name__.strip("_"))
        self.options.update(kwargs or {})
        self.types.update(tensor.dtype for tensor in tensors)
        self.devices.update(tensor.device.type for tensor in tensors)
        if op is torch.ops.aten._to_copy.default and args[0].is_floating_point() and not result.is_floating_point():
            self.ops.add("cast to an integer")
        return result


PORTABLE = """add sub rsub mul abs neg sign round floor clamp minimum maximum where copysign hardshrink eq ne lt le gt
ge isnan isinf bitwise_and bitwise_or bitwise_not bitwise_left_shift lshift rshift index_select to_copy view detach
unsafe_view slice expand clone zeros_like"""


@every_function
def test_float32_needs_only_portable_ops_on_its_own_device(name, monkeypatch):
    """The meta device stands in for a GPU. It has no values, so a function that waited for one would fail."""
    for module in (elementary.exponentials, elementary.logarithms, elementary.trigonometric, elementary.special):
        monkeypatch.setattr(module, "divide", torch.mul)
        monkeypatch.setattr(module, "sqrt", torch.abs, raising=False)
    function = getattr(elementary, name)
    tensors = [torch.empty(4, device="meta") for _ in specials(name, torch.float32)]
    function(*tensors)
    with Recorder() as seen:
        function(*tensors)
    assert seen.ops <= set(PORTABLE.split())
    assert "alpha" not in seen.options
    assert seen.types <= {torch.float32, torch.int32, torch.int64, torch.bool}
    assert seen.devices == {"meta"}


def test_a_fit_ignores_and_keeps_the_precision_of_mpmath():
    def cosine():
        return elementary.evaluation.fitted(0, 1)(lambda mp, x: (x, mp.cos(x), 1))

    x = torch.linspace(0, 1, 100, dtype=torch.float64)
    with mpmath.workprec(10):
        got = cosine()(x)
        assert mpmath.mp.prec == 10
    assert torch.equal(got, cosine()(x))
    torch.testing.assert_close(got, x.cos(), rtol=0, atol=5e-16)


@pytest.mark.parametrize(
    ("dtype", "pinned"), [(torch.float32, "86526078c27392d7"), (torch.float64, "b7e513ba0001d884")]
)
def test_bits_are_the_pinned_ones(dtype, pinned):
    """A change here changes every user's digests, whether it comes from this code, from mpmath or from the machine."""
    digest = hashlib.sha256()
    for name in sorted(elementary.__all__):
        digest.update(str(bits_of(getattr(elementary, name)(*everything(name, dtype))).tolist()).encode())
    assert digest.hexdigest()[:16] == pinned
