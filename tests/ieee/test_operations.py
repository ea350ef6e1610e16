"""The scalar model against MPFR, and exhaustively against a search through each small format."""

import itertools
import math
import operator
from fractions import Fraction

import gmpy2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpsim import Arithmetic, Flags, Format, InputError, ieee
from fpsim.ieee.formats import FORMATS
from tests.oracles import MODES, MPFR_MODES, as_float, ladder, mpfr, mpfr_context, same, search_round

ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "sqrt": 1, "fma": 3, "remainder": 2}
formats = st.sampled_from([FORMATS[n] for n in ("binary16", "bfloat16", "tf32", "binary32", "binary64")]) | (
    st.builds(Format, st.integers(2, 11), st.integers(1, 52))
)


@st.composite
def patterns(draw, fmt):
    top, ones = 2**fmt.exponent_bits - 1, 2**fmt.fraction_bits - 1
    exponent = draw(st.sampled_from([0, 1, fmt.bias, fmt.bias + 1, top - 1, top]) | st.integers(0, top))
    fraction = draw(st.sampled_from([0, 1, ones]) | st.integers(0, ones))
    return draw(st.booleans()) * fmt.sign_bit | exponent << fmt.fraction_bits | fraction


@pytest.mark.slow
@pytest.mark.parametrize("name", ARITY)
@given(st.data(), formats, st.sampled_from(list(MPFR_MODES)))
def test_operations_equal_mpfr(name, data, fmt, rounding):
    operands = [data.draw(patterns(fmt)) for _ in range(ARITY[name])]
    got = getattr(ieee, name)(*operands, arithmetic=Arithmetic(fmt, rounding))
    values = [as_float(bits, fmt) for bits in operands]
    context = mpfr_context(fmt, rounding)
    assert same(as_float(got.bits, fmt), float(getattr(context, name)(*(gmpy2.mpfr(x, 53) for x in values))))
    assert bool(got.flags & Flags.INEXACT) == context.inexact
    assert bool(got.flags & Flags.OVERFLOW) == context.overflow
    assert bool(got.flags & Flags.DIVIDE_BY_ZERO) == context.divzero
    if not any(map(math.isnan, values)):
        assert bool(got.flags & Flags.INVALID) == context.invalid


@given(st.data(), formats, formats, st.sampled_from(list(MPFR_MODES)))
def test_conversion_and_integral_equal_mpfr(data, source, target, rounding):
    bits = data.draw(patterns(source))
    x = as_float(bits, source)
    converted = ieee.convert(bits, source, arithmetic=Arithmetic(target, rounding))
    assert same(as_float(converted.bits, target), mpfr("mul", [x, 1.0], target, rounding))
    whole = ieee.round_to_integral(bits, arithmetic=Arithmetic(source, rounding))
    assert same(as_float(whole.bits, source), mpfr("rint", [x], source, rounding))


@given(formats, st.integers(0, 10**30), st.integers(-340, 320), st.sampled_from(list(MPFR_MODES)))
def test_decimal_text_equals_mpfr(fmt, digits, exponent, rounding):
    text = f"-{digits}e{exponent}"
    ratio = gmpy2.mpfr(-digits * 10 ** max(exponent, 0), 2000), gmpy2.mpfr(10 ** max(-exponent, 0), 2000)
    want = float(mpfr_context(fmt, rounding).div(*ratio))
    got = ieee.parse(text, arithmetic=Arithmetic(fmt, rounding))
    assert as_float(got.bits, fmt) == want


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
@pytest.mark.parametrize("operation", ["add", "mul", "div"])
def test_small_formats_exhaustively(name, operation):
    fmt = FORMATS[name]
    values = ladder(fmt)[:-1]
    exact = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}[operation]
    modes = [Arithmetic(fmt, mode, saturate=True) for mode in MODES[:-1]]
    wanted = {}
    for a, b, sign in itertools.product(range(len(values)), range(1, len(values)), (0, fmt.sign_bit)):
        result = exact(values[a], -values[b] if sign else values[b])
        if not result:
            continue
        if result not in wanted:
            codes = [search_round(result, fmt, mode.rounding) for mode in modes]
            wanted[result] = [min(code, fmt.max_finite_bits) | fmt.sign_bit * (result < 0) for code in codes]
        assert [getattr(ieee, operation)(a, b | sign, arithmetic=m).bits for m in modes] == wanted[result]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
def test_small_formats_exhaustively_in_the_other_operations(name):
    """Every root, conversion and remainder, and every fma of the 4-bit format."""
    fmt = FORMATS[name]
    values = ladder(fmt)[:-1]
    codes = range(1, len(values))

    def check(function, operands, exact, target=fmt):
        for mode in MODES[:-1] if exact else ():
            want = min(search_round(exact, target, mode), target.max_finite_bits) | target.sign_bit * (exact < 0)
            assert function(*operands, arithmetic=Arithmetic(target, mode, saturate=True)).bits == want

    for a in codes:
        # A float64 root is exact, or else too far from any value of the format to round differently.
        check(ieee.sqrt, [a], Fraction(math.sqrt(values[a])))
        for target in ("e2m1", "e2m3", "e3m2", "e4m3", "e5m2"):
            check(ieee.convert, [a | fmt.sign_bit, fmt], -values[a], FORMATS[target])
        for b in codes:
            assert fmt.decode(ieee.remainder(a, b, arithmetic=fmt).bits) == math.remainder(values[a], values[b])
    for a, b, c in itertools.product(range(16), repeat=3) if name == "e2m1" else ():
        check(ieee.fma, [a, b, c], fmt.decode(a) * fmt.decode(b) + fmt.decode(c))


def test_text_forms():
    def bits(text, arithmetic="binary32"):
        return ieee.parse(text, arithmetic=arithmetic).bits

    assert bits("0.1") == 0x3DCCCCCD
    assert bits("1/3") == 0x3EAAAAAB
    assert bits("0x1.8p3") == bits("12") == bits(" +1.2E1 ") == 0x41400000
    assert bits("-0") == 0x80000000
    assert bits("-Infinity") == 0xFF800000
    assert bits("-nan") == 0x7FC00000
    assert ieee.parse("1e999999999999999999999") == (0x7F800000, Flags.OVERFLOW | Flags.INEXACT)
    assert bits("1e-999999999", Arithmetic(rounding="up")) == 1
    assert bits("0." + "0" * 9000 + "1e9001") == 0x3F800000
    for text in ("", "1e", "0x", "1/0", "1,5", "one", "1" * 30_000):
        with pytest.raises(InputError):
            bits(text)


def test_underflow_flag_depends_on_tininess():
    a, b = 0x3F7FFFFE, 0x00800001  # The product is just under the smallest normal, and rounds up to it.
    assert ieee.mul(a, b) == (0x00800000, Flags.INEXACT)
    before = ieee.mul(a, b, arithmetic=Arithmetic(tininess="before"))
    assert before == (0x00800000, Flags.INEXACT | Flags.UNDERFLOW)


def test_flush_acts_on_operands_and_results():
    flush = Arithmetic(flush_subnormals=True)
    assert ieee.mul(0x00000001, 0x7F000000, arithmetic=flush).bits == 0
    assert ieee.mul(0x80800000, 0x3F000000, arithmetic=flush) == (0x80000000, Flags.UNDERFLOW | Flags.INEXACT)


def test_formats_without_specials():
    assert ieee.parse("inf", arithmetic="e4m3").bits == 0x7F
    assert ieee.parse("-1e9", arithmetic="e2m1").bits == 0xF
    assert ieee.parse("-inf", arithmetic=Arithmetic("e5m2", saturate=True)).bits == 0xFB
    with pytest.raises(InputError, match="no NaN"):
        ieee.div(0, 0, arithmetic="e2m1")


def test_stochastic_rounding_needs_a_seed_and_is_unbiased():
    stochastic = Arithmetic("bfloat16", "stochastic")
    with pytest.raises(InputError, match="seed"):
        ieee.parse("0.1", arithmetic=stochastic)
    text = str(1 + Fraction(3, 10) / 128)
    ups = [ieee.parse(text, arithmetic=stochastic, seed=1, index=i).bits - 0x3F80 for i in range(10_000)]
    assert set(ups) == {0, 1}
    assert sum(ups) / len(ups) == pytest.approx(0.3, abs=0.015)


def test_bad_operands_are_refused():
    for operands in [(1,), (1, 2**32), (1, -1), (1.0, 2.0)]:
        with pytest.raises(InputError):
            ieee.add(*operands)
