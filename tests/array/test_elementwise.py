"""The array path equals the scalar path bit for bit."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fpsim
from fpsim import Arithmetic, Format, InputError, ieee, rng
from fpsim.array.containers import CHUNK, from_bits, to_bits
from fpsim.array.rounding.random_bits import consecutive_bits
from fpsim.ieee.formats import BINARY64, as_format
from tests.oracles import MODES, as_float, normal, same

ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "sqrt": 1, "fma": 3}
FORMATS = ["e4m3", "binary16", "bfloat16", "binary32", "binary64", "e8m30", "e11m8", "e11m51", "e5m25"]


def hard_patterns(fmt, count, seed):
    """Patterns that crowd around zero, one and overflow, with long runs of equal bits."""
    random = np.random.RandomState(seed)
    top, ones = 2**fmt.exponent_bits - 1, 2**fmt.fraction_bits - 1
    out = []
    for _ in range(count):
        centre = random.choice([0, fmt.bias, fmt.bias, fmt.bias, fmt.bias // 2, top])
        reach = random.choice([1, 3, fmt.precision + 3, 2 * fmt.precision + 9])
        exponent = int(np.clip(centre + random.randint(-reach, reach + 1), 0, top))
        noise, run = int(random.randint(0, ones + 1, dtype=np.int64)), random.randint(fmt.precision)
        fraction = [noise, noise, 0, ones >> run, ones << run & ones, noise >> run << run][random.randint(6)]
        out.append(int(random.randint(2)) * fmt.sign_bit | exponent << fmt.fraction_bits | fraction)
    return out


def scalar_results(name, columns, arithmetic):
    function = getattr(ieee, name)
    rows = enumerate(zip(*columns, strict=True))
    return [function(*row, arithmetic=arithmetic, seed=5, index=i).bits for i, row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [as_format(name) for name in FORMATS], ids=str)
def test_operations_equal_the_scalar_path(fmt):
    columns = [hard_patterns(fmt, 700, seed) for seed in range(3)]
    arrays = [from_bits(np.array(column, dtype=np.uint64), fmt) for column in columns]
    for mode, edges, (name, arity) in itertools.product(MODES, (False, True), ARITY.items()):
        arithmetic = Arithmetic(fmt, mode, flush_subnormals=edges, saturate=edges)
        got = getattr(fpsim.array, name)(*arrays[:arity], arithmetic=arithmetic, seed=5)
        assert to_bits(got, fmt).tolist() == scalar_results(name, columns[:arity], arithmetic), (name, arithmetic)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
@pytest.mark.parametrize("operation", ["add", "mul", "div"])
def test_small_formats_exhaustively(name, operation):
    fmt = as_format(name)
    a, b = (x.ravel() for x in np.indices((2**fmt.width, 2**fmt.width)))
    if operation == "div" and fmt.nan_bits is None:
        a, b = (x[(a | b) & (fmt.sign_bit - 1) != 0] for x in (a, b))
    for mode in MODES:
        arithmetic = Arithmetic(fmt, mode)
        got = getattr(fpsim.array, operation)(from_bits(a, fmt), from_bits(b, fmt), arithmetic=arithmetic, seed=5)
        assert to_bits(got, fmt).tolist() == scalar_results(operation, (a.tolist(), b.tolist()), arithmetic)


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [as_format(name) for name in [*FORMATS, "e2m1", "e6m4:bias=-20"]], ids=str)
def test_quantize_equals_scalar_conversion(fmt, loops):
    exact = from_bits(np.array(hard_patterns(fmt, 300, 1), dtype=np.uint64), fmt).astype(np.float64)
    wild = from_bits(np.array(hard_patterns(BINARY64, 300, 2), dtype=np.uint64), BINARY64)
    with np.errstate(over="ignore"):
        values = np.concatenate([wild, exact, exact * (1 + 2.0**-fmt.precision), exact * 0.75, exact * 1.0001])
    values = values[~np.isnan(values)]
    for mode, flush, saturate in itertools.product(MODES, (False, True), (False, True)):
        arithmetic = Arithmetic(fmt, mode, flush_subnormals=flush, saturate=saturate)
        want = [
            ieee.convert(bits, BINARY64, arithmetic=arithmetic, seed=9, index=i).bits
            for i, bits in enumerate(values.view(np.uint64).tolist())
        ]
        assert to_bits(fpsim.quantize(values, arithmetic=arithmetic, seed=9), fmt).tolist() == want, arithmetic


def test_stochastic_index_is_the_logical_position_across_chunks():
    arithmetic = Arithmetic("bfloat16", "stochastic")
    x = np.asfortranarray(normal((3, CHUNK + 5), dtype=np.float64))
    got = fpsim.quantize(x, arithmetic=arithmetic, seed=2).ravel()
    for i in range(0, x.size, 97):
        want = ieee.convert(int(x.flat[i].view(np.uint64)), "binary64", arithmetic=arithmetic, seed=2, index=i)
        assert got[i] == as_float(want.bits, arithmetic.format)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16])
def test_quantize_equals_real_casts_from_float32(dtype):
    x = normal(50_000) * np.exp2(np.arange(50_000) % 60 - 35).astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        assert same(fpsim.quantize(x, arithmetic=dtype), x.astype(dtype).astype(np.float32))


def test_the_hash_is_splitmix64_on_both_paths():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [rng.word(1234567, i) for i in range(3)] == consecutive_bits(1234567, 3).tolist() == published


def test_defaults_follow_the_dtype():
    assert fpsim.array.add(np.float64(0.1), 0.2) == 0.1 + 0.2
    assert fpsim.array.add([0.1], [0.2]).dtype == np.float32
    assert fpsim.array.add(np.float16(2048), 1) == 2048
    assert fpsim.array.mul(np.ones((2, 1)), np.ones(3), arithmetic="bf16").shape == (2, 3)
    assert fpsim.array.sqrt([], arithmetic="bf16").shape == (0,)


def test_nan_results_are_the_positive_quiet_nan():
    inf = np.float32([np.inf])
    assert fpsim.array.sub(inf, inf).view(np.uint32).tolist() == [0x7FC00000]
    assert fpsim.quantize(np.float32([-np.nan]), arithmetic="fp32").view(np.uint32).tolist() == [0x7FC00000]


def test_the_result_never_aliases_the_input():
    x = normal(4)
    assert not np.shares_memory(fpsim.quantize(x, arithmetic="binary32"), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fpsim.array.add([1, 2], [1, 2, 3]), "broadcast"),
        (lambda: fpsim.array.add([1]), "operand"),
        (lambda: fpsim.quantize([1], arithmetic=Arithmetic(rounding="stochastic")), "seed"),
        (lambda: fpsim.quantize([1], arithmetic=Format(15, 112)), "binary64"),
        (lambda: fpsim.quantize([np.nan], arithmetic="e2m1"), "no NaN"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
