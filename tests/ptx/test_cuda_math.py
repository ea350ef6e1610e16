"""CUDA's own math library, compiled by NVRTC and run by fpsim, stays within the errors that NVIDIA documents.

Each function is many instructions that depend on each other's exact bits, so this tests them against NVIDIA's reading
of the ISA. The approximate instructions are correctly rounded here, so a GPU's errors may be larger than these.
"""

import math

import mpmath
import numpy as np
import pytest

import fpsim

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.slow

COUNT = 128
# The reference, the range of the inputs, and the most units in the last place for float and for double, from the
# tables of the CUDA C++ Programming Guide. They count from the correctly rounded result.
FUNCTIONS = {
    "exp(x)": (mpmath.exp, -100, 88, 2, 1),
    "expm1(x)": (mpmath.expm1, -5, 5, 1, 1),
    "log(x)": (mpmath.log, 0, 1e30, 1, 1),
    "log1p(x)": (mpmath.log1p, -1, 10, 1, 1),
    "sin(x)": (mpmath.sin, -1e30, 1e30, 2, 2),
    "cos(x)": (mpmath.cos, -100, 100, 2, 2),
    "tan(x)": (mpmath.tan, -100, 100, 4, 2),
    "tanh(x)": (mpmath.tanh, -20, 20, 2, 1),
    "erf(x)": (mpmath.erf, -5, 5, 2, 2),
    "erfc(x)": (mpmath.erfc, -5, 9, 4, 5),
    "asin(x)": (mpmath.asin, -1, 1, 2, 2),
    "cbrt(x)": (mpmath.cbrt, 0, 1e30, 1, 1),
    "rsqrt(x)": (lambda x: 1 / mpmath.sqrt(x), 0, 1e30, 2, 1),
    "sqrt(x)": (mpmath.sqrt, 0, 1e30, 0, 0),
    "pow(x, y)": (mpmath.power, 0, 15, 4, 2),
    "atan2(x, y)": (mpmath.atan2, -10, 10, 3, 2),
    "hypot(x, y)": (mpmath.hypot, -1e30, 1e30, 3, 2),
    "fmod(x, y)": (mpmath.fmod, 0, 1e10, 0, 0),
    "x / y": (mpmath.fdiv, -1e10, 1e10, 0, 0),
}


def elementwise(source_type, result_type, expressions, x, y, result_dtype, options=()):
    """Row i of the result is expression i of row i of `x` and `y`, which may have one row for all."""
    x, y = (np.broadcast_to(values, (len(expressions), values.shape[-1])).copy() for values in (x, y))
    rows = "".join(f"x = a[i]; y = b[i]; out[i] = {text}; i += blockDim.x;\n" for text in expressions)
    headers = "#include <cuda_fp8.h>\n" if "__" in source_type + "".join(expressions) else ""
    source = f"""{headers}__global__ void each(const {source_type}* a, const {source_type}* b, {result_type}* out) {{
        int i = threadIdx.x; {source_type} x, y; {rows} }}"""
    kernel = fpsim.load_kernel(source, options=options)
    return fpsim.launch(kernel, x, y, np.zeros(x.shape, result_dtype), grid=1, block=x.shape[1]).outputs[2]


def inputs(draw, low, high, dtype):
    """Half spread evenly over a range, and half over the magnitudes within it."""
    values = draw.uniform(low, high, COUNT)
    values[::2] *= np.exp(draw.uniform(-math.log(high) - 8, 0, COUNT // 2))
    return values.astype(dtype)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_functions_are_within_their_documented_errors(name, dtype):
    draw = np.random.default_rng(0)
    x, y = (np.array([inputs(draw, *row[1:3], dtype) for row in FUNCTIONS.values()]) for _ in range(2))
    results = elementwise(name, name, list(FUNCTIONS), x, y, dtype)
    for row, (text, (reference, _, _, *allowed)) in enumerate(FUNCTIONS.items()):
        operands = np.transpose([x[row], y[row]] if "y" in text else [x[row]]).tolist()
        with mpmath.workprec(200):
            wanted = np.array([float(reference(*map(mpmath.mpf, values))) for values in operands]).astype(dtype)
        ulps = np.abs(results[row] - wanted) / np.spacing(np.abs(wanted))
        assert ulps.max() <= allowed[name == "double"], text


def test_long_integers_divide_and_multiply_as_in_c():
    draw = np.random.default_rng(1)
    x, y = draw.integers(-(2**63), 2**63, (2, COUNT)) >> draw.integers(0, 60, (2, COUNT)) | 1

    def quotient(a, b):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)

    expected = {
        "x / y": quotient,
        "x % y": lambda a, b: a - b * quotient(a, b),
        "(unsigned long long) x / y": lambda a, b: a % 2**64 // (b % 2**64),
        "x / 1000003": lambda a, b: quotient(a, 1000003),
        "__mul64hi(x, y)": lambda a, b: a * b >> 64,
        "__ffsll(x - 1)": lambda a, b: (a - 1 & 1 - a).bit_length(),
        "(__int128) x * x / y": lambda a, b: quotient(a * a, b),
    }
    results = elementwise("long long", "long long", list(expected), x, y, np.int64, ["--device-int128"])
    for (text, function), row in zip(expected.items(), results.view(np.uint64).tolist(), strict=True):
        assert row == [function(a, b) % 2**64 for a, b in zip(x.tolist(), y.tolist(), strict=True)], text


# For older targets the headers do much of this in integer code, and for newer ones each is one instruction.
@pytest.mark.parametrize("target", [75, 90])
def test_narrow_types_round_as_ml_dtypes_does(target):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    draw = np.random.default_rng(2)
    x, y = (draw.standard_normal((2, 1024)) * 2.0 ** draw.integers(-14, 6, (2, 1024))).astype(np.float32)
    large = np.float32(4096) * x
    expected = {}
    for pair, dtype in (("__floats2half2_rn", np.float16), ("__floats2bfloat162_rn", ml_dtypes.bfloat16)):
        a, b = x.astype(dtype), y.astype(dtype)
        expected[f"__low2float({pair}(x, y) + {pair}(y, y))"] = a + b
        expected[f"__high2float({pair}(x, y) * {pair}(y, x))"] = a * b
        expected[f"__high2float(__hmax2({pair}(x, y), -{pair}(y, x)))"] = np.maximum(b, -a)
        expected[f"__low2float(h2sqrt(__habs2({pair}(x, y))))"] = np.sqrt(np.abs(a))
    for name, dtype in (("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)):
        largest = float(ml_dtypes.finfo(dtype).max)
        expected[f"float(__nv_fp8_{name}(x))"] = x.astype(dtype)
        expected[f"float(__nv_fp8_{name}(4096 * x))"] = np.clip(large, -largest, largest).astype(dtype)
    results = elementwise("float", "float", list(expected), x, y, np.float32, [f"-arch=compute_{target}"])
    for (text, wanted), row in zip(expected.items(), results, strict=True):
        assert row.tobytes() == wanted.astype(np.float32).tobytes(), text
