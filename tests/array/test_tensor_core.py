"""The tensor core on arrays equals its plain specification."""

import numpy as np
import pytest

import fpsim
from fpsim import TensorCore
from fpsim.array.containers import from_bits
from fpsim.gpu.devices import DEVICES, Device
from fpsim.ieee.formats import BINARY16, BINARY32
from fpsim.matrix_units.single_precision import single_chain
from fpsim.matrix_units.tensor_core import plain_chain
from tests.array.test_elementwise import hard_patterns
from tests.oracles import same

CORES = list(dict.fromkeys(core for name in DEVICES for core in Device(name).tensor_cores))
CORES = [core for core in CORES if isinstance(core, fpsim.TensorCore)]
CORES.append(TensorCore("binary32", k=3, fraction_bits=40, precision=11, floor=-120, half_floor=-10))


def hard_values(fmt, shape, seed):
    patterns = np.array(hard_patterns(fmt, np.prod(shape), seed), dtype=np.uint64)
    return from_bits(patterns, fmt).reshape(shape)


@pytest.mark.slow
@pytest.mark.parametrize("output", [BINARY16, BINARY32], ids=str)
@pytest.mark.parametrize("core", CORES, ids=lambda core: f"{core.storage}-k{core.k}")
def test_chain_equals_plain_chain(core, output):
    for depth in (1, 2, core.k + 2):
        a, b = (hard_values(core.storage, (depth, 60), seed) for seed in (1, 2))
        c = hard_values(output, (60,), 3)
        # Products that overflow would hide every other case in a long chain.
        for factor in (a, b):
            ordinary = factor[:, 20:]
            ordinary[~(np.abs(ordinary) < 32)] = 1.5
        dots = zip(a.T.tolist(), b.T.tolist(), c.tolist(), strict=True)
        assert same(core.chain(a, b, c, output), [plain_chain(core, *dot, output) for dot in dots])


# The sums of the other cores may not fit in 32 bits.
SINGLE_CORES = [core for core in CORES if core.k << core.fraction_bits <= 2**29]


@pytest.mark.parametrize("core", SINGLE_CORES, ids=lambda core: f"{core.storage}-k{core.k}")
def test_single_chain_equals_plain_chain(core):
    random, shape = np.random.default_rng(0), (2 * core.k + 1, 8)
    top = min(core.storage.max_exponent, 30)
    # Each column has its own range. The first has every term at its largest, and the last no accumulator or product.
    scales = 2.0 ** np.linspace(top - 1, max(core.storage.min_exponent - 2, -29), 8).round()
    factors = random.uniform(1, 1.7, (2, *shape)) * random.integers(-1, 2, (2, *shape)) * scales
    factors[..., 0], factors[0, :, -1] = 1.7 * scales[0], -0.0
    factors[..., 1] /= 2.0 ** random.integers(0, 16, shape[0])
    a, b = fpsim.quantize(factors, arithmetic=core.storage)
    c = np.append(random.choice([-1.1, 1.9], 7) * scales[:-1] ** 2, -0.0).astype(np.float32)
    dots = zip(a.T.tolist(), b.T.tolist(), c.tolist(), strict=True)
    assert same(single_chain(core, a, b, c), [plain_chain(core, *dot, BINARY32) for dot in dots])
    assert single_chain(core, a, b, c * np.float32(2.0**-64)) is None


def test_the_worked_example():
    (core,) = Device("v100").tensor_cores
    assert (core.k, core.fraction_bits) == (4, 23)
    assert plain_chain(core, [2.0**-12] * 4, [2.0**-12] * 4, 1.0, BINARY32) == 1.0
