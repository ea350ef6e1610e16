"""The elementary functions, scalar and array, against MPFR."""

import math
from fractions import Fraction

import gmpy2
import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Flags, Format, ieee
from fpsim.array.elementary.estimates import ERROR, ESTIMATES
from fpsim.ieee.elementary import FUNCTIONS, POLES
from fpsim.ieee.formats import as_format
from fpsim.ieee.numbers import to_float
from tests.oracles import MODES, MPFR_MODES, mpfr_context, same

UNARY = [name for name in FUNCTIONS if name != "pow"]
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 4, 0.25, 9, 1.5, -2.5, 100, -100]


def mpfr_function(context, name):
    if name != "rsqrt":
        return getattr(context, name)
    # MPFR gives +infinity at -0, and IEEE 754 gives -infinity.
    return lambda x: context.rec_sqrt(x) if x else math.copysign(math.inf, x)


def by_mpfr(name, operands, fmt, rounding):
    function = mpfr_function(mpfr_context(fmt, rounding), name)
    columns = [map(gmpy2.mpfr, column.tolist()) for column in operands]
    return np.array(list(map(float, map(function, *columns))))


def by_scalar(name, operands, arithmetic):
    fmt = arithmetic.format
    columns = [[ieee.parse(x.hex(), arithmetic=fmt).bits for x in column.tolist()] for column in operands]
    rows = enumerate(zip(*columns, strict=True))
    return [to_float(getattr(ieee, name)(*row, arithmetic=arithmetic, seed=5, index=i).bits, fmt) for i, row in rows]


def samples(name, fmt, count):
    """Special values, random patterns, and values of everyday sizes, near 1 and near the ends of exp's range."""
    state = np.random.RandomState(count)

    def column():
        patterns = [to_float(int.from_bytes(state.bytes(8), "big") >> (64 - fmt.width), fmt) for _ in range(count)]
        everyday = state.standard_normal(2 * count) * 2.0 ** state.randint(-8, 5, 2 * count)
        near_one = 1 + state.standard_normal(count) * 2.0 ** state.randint(-fmt.precision, 0, count)
        ends = state.uniform(0.65, 1.1, count) * state.choice([fmt.min_exponent, fmt.max_exponent], count)
        return state.permutation(np.concatenate([patterns, everyday, near_one, ends]))

    if name == "pow":
        x, y = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))
        operands = [np.concatenate([x, np.abs(column()), column()]), np.concatenate([y, column(), np.rint(column())])]
    else:
        operands = [np.concatenate([SPECIAL, column()])]
    return [fpsim.quantize(x, arithmetic=fmt).astype(np.float64) for x in operands]


def check(name, operands, fmt, roundings=MPFR_MODES):
    for rounding in roundings:
        got = getattr(fpsim.array, name)(*operands, arithmetic=Arithmetic(fmt, rounding))
        assert same(got, by_mpfr(name, operands, fmt, rounding)), rounding


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["binary16", "bfloat16"])
@pytest.mark.parametrize("name", UNARY)
def test_every_16_bit_value(name, fmt):
    fmt = as_format(fmt)
    check(name, [np.array([to_float(bits, fmt) for bits in range(2**16)])], fmt, ("nearest-even", "down"))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", ["binary64", "binary32", "e5m2", "e11m30", "e6m40", "e11m4"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_samples_agree_with_mpfr(name, fmt):
    check(name, samples(name, as_format(fmt), 100), as_format(fmt))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_arrays_agree_with_the_scalar_model(name):
    formats = ["binary64", "binary32", "e4m3", Format(4, 3, bias=40), Format(5, 30, bias=-3, specials="nan")]
    for i, fmt in enumerate(map(as_format, formats)):
        operands = [x[:: 9 if name == "pow" else 1] for x in samples(name, fmt, 8)]
        for j, rounding in enumerate(MODES):
            arithmetic = Arithmetic(fmt, rounding, flush_subnormals=(i + j) % 3 == 0, saturate=(i + j) % 4 == 1)
            got = getattr(fpsim.array, name)(*operands, arithmetic=arithmetic, seed=5)
            assert same(got, by_scalar(name, operands, arithmetic)), arithmetic


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY)
def test_hard_cases_in_binary32(name):
    """Of a million values, those whose results lie nearest a boundary, as binary64 shows it."""
    x = np.random.RandomState(0).randint(0x38000000, 0x42000000, 2**20).astype(np.uint32).view(np.float32)
    x = x.astype(np.float64)
    host = {"erf": np.vectorize(math.erf), "rsqrt": lambda x: x**-0.5}.get(name) or getattr(np, name)
    tail = (host(x).view(np.int64) + 2**27) % 2**28 - 2**27
    published = [float.fromhex(h) for h in ("0x1.f37c8ap+95", "0x1.47d0fep+34", "0x1.2f1fd6p+3", "-0x1.d2259ap+3")]
    hardest = x[np.argsort(np.where(tail == 0, 2**28, np.abs(tail)))[:100]]
    operands = [np.concatenate([hardest, published])]
    fmt = as_format("binary32")
    check(name, operands, fmt)
    assert same(by_scalar(name, operands, Arithmetic(fmt)), by_mpfr(name, operands, fmt, "nearest-even"))


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_estimates_keep_well_within_their_stated_error(name, wide):
    state = np.random.RandomState(1)
    x, y = (state.uniform(-1, 1, (2, 1500)) * 2.0 ** state.randint(-6, 4, (2, 1500))).clip(-7.5, 7.5)
    x = np.abs(x) + POLES.get(name, 0) if name in (*POLES, "pow") else x
    operands = [x, y][: FUNCTIONS[name]]
    with np.errstate(all="ignore"):
        anchor, correction, scale, slack = ESTIMATES[name](*operands, wide)
    function = mpfr_function(gmpy2.context(precision=200), name)
    columns = np.broadcast_arrays(anchor, correction.high, correction.low if wide else 0.0, scale, slack, *operands)
    for base, high, low, power, extra, *row in zip(*(column.tolist() for column in columns), strict=True):
        true = Fraction(*map(int, function(*map(gmpy2.mpfr, row)).as_integer_ratio())) / Fraction(2) ** power
        assert abs(true - sum(map(Fraction, (base, high, low)))) <= ERROR[wide] / 8 * (abs(high) + extra)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_format_wider_than_binary64(name):
    fmt = as_format("e15m112")
    context = mpfr_context(fmt, "up")
    for text in ("0.1", "7.3", "1e-4000", "1e4000", "11000.5"):
        bits = [ieee.parse(each, arithmetic=fmt).bits for each in (text, "-0.3")[: FUNCTIONS[name]]]
        wanted = mpfr_function(context, name)(*(gmpy2.mpfr(gmpy2.mpq(fmt.decode(b)), 113) for b in bits))
        got = fmt.decode(getattr(ieee, name)(*bits, arithmetic=Arithmetic(fmt, "up")).bits)
        assert got == (math.inf if gmpy2.is_infinite(wanted) else Fraction(*map(int, wanted.as_integer_ratio())))


@pytest.mark.parametrize(
    ("name", "operands", "flags"),
    [
        ("exp", ["0"], 0),
        ("exp", ["1"], Flags.INEXACT),
        ("exp", ["100"], Flags.INEXACT | Flags.OVERFLOW),
        ("exp", ["-1e30"], Flags.INEXACT | Flags.UNDERFLOW),
        ("exp", ["inf"], 0),
        ("exp2", ["-149"], 0),
        ("log", ["0"], Flags.DIVIDE_BY_ZERO),
        ("log", ["-1"], Flags.INVALID),
        ("log1p", ["-1"], Flags.DIVIDE_BY_ZERO),
        ("log2", ["1024"], 0),
        ("sin", ["inf"], Flags.INVALID),
        ("sin", ["nan"], 0),
        ("tanh", ["1e30"], Flags.INEXACT),
        ("rsqrt", ["0.25"], 0),
        ("pow", ["81", "0.75"], 0),
        ("pow", ["0", "-1"], Flags.DIVIDE_BY_ZERO),
        ("pow", ["0", "-inf"], 0),
        ("pow", ["-8", "0.5"], Flags.INVALID),
    ],
)
def test_flags(name, operands, flags):
    assert getattr(ieee, name)(*(ieee.parse(x).bits for x in operands)).flags == flags


def test_stochastic_rounding_is_unbiased():
    results = fpsim.array.exp(np.ones(40_000), arithmetic=Arithmetic("bfloat16", "stochastic"), seed=1)
    assert len(set(results.tolist())) == 2
    assert abs(results.mean(dtype=np.float64) - math.e) < 2e-4


def test_simulated_arrays():
    values = np.array([0.3, 1.7, 5.0], dtype=np.float16)
    x, fmt = fpsim.asarray(values, arithmetic="binary16"), as_format("binary16")
    results = {"exp": np.exp(x), "log1p": np.log1p(x), "erf": fpsim.array.erf(x), "rsqrt": fpsim.array.rsqrt(x)}
    for name, result in results.items():
        assert type(result) is type(x)
        assert same(np.asarray(result), by_mpfr(name, [values], fmt, "nearest-even"))
    three = np.full(3, 3.0)
    assert same(np.asarray(x**3), by_mpfr("pow", [values, three], fmt, "nearest-even"))
    assert same(np.asarray(3**x), by_mpfr("pow", [three, values], fmt, "nearest-even"))
