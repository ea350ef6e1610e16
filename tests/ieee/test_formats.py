import ml_dtypes
import numpy as np
import pytest

from fpsim import Arithmetic, Format, InputError
from fpsim.ieee.decimals import shortest
from fpsim.ieee.formats import BINARY16, BINARY32, BINARY64, as_format
from tests.oracles import as_float, same

DTYPES = [np.float16, ml_dtypes.bfloat16] + [
    getattr(ml_dtypes, name)
    for name in ("float8_e4m3fn", "float8_e5m2", "float8_e4m3", "float6_e3m2fn", "float6_e2m3fn", "float4_e2m1fn")
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pattern_decodes_as_the_real_dtype(dtype):
    fmt = as_format(dtype)
    codes = np.arange(0, 2**fmt.width, 1 if fmt.width <= 8 else 7, dtype=f"u{np.dtype(dtype).itemsize}")
    with np.errstate(invalid="ignore"):
        assert same([as_float(code, fmt) for code in codes], codes.view(dtype).astype(np.float64))
    info = ml_dtypes.finfo(dtype)
    assert (fmt.max_finite, fmt.min_normal, fmt.epsilon) == tuple(map(float, (info.max, info.tiny, info.eps)))


def test_neighbours_and_spacing_equal_numpy():
    for code in [0, 1, 0x3FF, 0x400, 0x3C00, 0x7BFE, 0x8000, 0x8001, 0xBC00]:
        x = np.array(code, dtype=np.uint16).view(np.float16)
        assert BINARY16.decode(BINARY16.next_up(code)) == float(np.nextafter(x, np.float16(np.inf)))
        assert BINARY16.decode(BINARY16.next_down(code)) == float(np.nextafter(x, np.float16(-np.inf)))
        assert BINARY16.ulp(float(x)) == float(np.spacing(abs(x)))
    assert BINARY16.next_up(0x7BFF) == 0x7C00
    assert BINARY16.next_up(0x7C00) is None
    assert as_format("e4m3").next_up(0x7E) is None


def test_names_aliases_and_dtypes():
    for spec in ("FP32", "float32", " single ", "e8m23", np.float32, np.dtype(">f4"), Format(8, 23, name="mine")):
        assert as_format(spec) == BINARY32
    assert as_format(float) == as_format("double") == BINARY64
    assert as_format("e4m3") != Format(4, 3)
    for fmt in (Format(4, 3), Format(6, 9, bias=-3, specials="nan"), Format(3, 4, bias=1), Format(7, 8)):
        assert as_format(fmt.spelling) == fmt


@pytest.mark.parametrize("spec", ["fp33", "e1m1", "e99m3", "e4m3:specials=some", np.int32, 32, None])
def test_unknown_formats_are_refused(spec):
    with pytest.raises(InputError):
        Arithmetic(spec)


def test_shortest_text_is_as_short_as_numpys():
    for x in np.random.RandomState(0).standard_normal(300).astype(np.float32) * np.float32(1e-3):
        assert float(shortest(int(x.view(np.uint32)), BINARY32)) == float(str(x))
