"""Kernels in the usual styles against references in NumPy and MPFR: from stored PTX, and compiled again by NVRTC."""

import re
from functools import cache

import gmpy2
import numpy as np
import pytest

import fpsim
from fpsim.verify.checks import ptx_samples
from fpsim.verify.checks.ptx_samples import SAMPLES
from tests.ptx import sample_ptx

# In C++ a template is named with its arguments.
SOURCE_NAMES = {"butterfly_sum": "butterfly_sum<double, 4>"}


def padded(x, *shape):
    return np.pad(x, (0, int(np.prod(shape)) - len(x))).reshape(shape)


def in_turn(x):
    """The sum along the last axis, left to right."""
    return np.add.accumulate(x, axis=-1)[..., -1]


def halved(x):
    """The sum along the last axis, adding the upper half to the lower until one is left."""
    while x.shape[-1] > 1:
        x = np.add(*np.split(x, 2, axis=-1))
    return x[..., 0]


def paired(x):
    """The sum along the last axis, adding neighbours until one is left."""
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


def fma(a, b, c, width=32):
    with gmpy2.context(gmpy2.ieee(width)):
        fused = np.vectorize(lambda *operands: float(gmpy2.fma(*(gmpy2.mpfr(float(x)) for x in operands))))
        return fused(a, b, c).astype(np.float32)


def shuffle_sum(x, n, out):
    threads = in_turn(padded(x, 3, 8, 4, 32).transpose(1, 2, 3, 0))
    return halved(halved(threads))


def shared_sum(x, n, out):
    return halved(padded(x, -(-n // 128), 128))


def block_scan(x, n, out):
    sums = padded(x, 3, 128)
    for distance in (1, 2, 4, 8, 16, 32, 64):
        sums[:, distance:] = sums[:, :-distance] + sums[:, distance:]
    assert np.allclose(sums, np.cumsum(padded(x, 3, 128), axis=1, dtype=float), atol=1e-5)
    return sums.ravel()[:n]


def butterfly_sum(x, n, out):
    return halved(in_turn(padded(x, 12, 32, 4)))


def tiled_matmul(a, b, rows, depth, columns, total):
    for k in range(depth):
        total = fma(a[:, k, None], b[k], total)
    return total


def group_sum(x, n, out):
    return halved(padded(x, 16, 16))


def cub_sum(x, n, out):
    """As CUB's headers say: a tree over each thread's items, shuffles of growing distance, and the warps in turn."""
    return in_turn(paired(paired(padded(x, 8, 4, 32, 4))))


def half_pairs(a, b, pairs, out):
    total = in_turn(fma(a, b, a, width=16).reshape(-1, 2))
    with gmpy2.context(precision=8):
        return np.array([float(gmpy2.mpfr(float(x))) for x in total], np.float32)


def contractions(a, b, c, d, out):
    fused = [fma(a[0], b[0], c[0]), fma(a[1], b[1], -c[1]), fma(-a[2], b[2], c[2]), fma(a[3], b[3], c[3] * d[3])]
    return np.array([*fused, *(a[4:] * b[4:] + c[4:]), a[6] * b[6]])


def softmax(x, rows, columns, out):
    weights = np.exp(x.astype(float))
    return weights / weights.sum(axis=1, keepdims=True)


def layer_norm(x, weight, bias, columns, eps, out):
    x = x.astype(float)
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + eps) * weight + bias


EXACT = (shuffle_sum, shared_sum, block_scan, butterfly_sum, tiled_matmul, group_sum, cub_sum, half_pairs, contractions)


@cache
def loaded(name, origin):
    sample = SAMPLES[name]
    if origin == "stored":
        return fpsim.load_kernel(sample_ptx.FOLDER / f"{sample.file}.ptx", sample.entry)
    pytest.importorskip("cuda.bindings.nvrtc")
    return fpsim.load_kernel(sample_ptx.FOLDER / f"{sample.file}.cu", SOURCE_NAMES.get(name, name))


def launched(name, origin, engine, seed=0):
    sample = SAMPLES[name]
    shape = {"grid": sample.grid, "block": sample.block, "shared": sample.shared}
    run = fpsim.launch(loaded(name, origin), *sample.arguments(), **shape, engine=engine, seed=seed)
    assert run.engine == engine and not run.stats.races
    return run


each_way = pytest.mark.parametrize(
    ("origin", "engine"),
    [("stored", "lockstep"), ("stored", "stepped"), pytest.param("compiled", "lockstep", marks=pytest.mark.slow)],
)


@pytest.mark.slow
@each_way
@pytest.mark.parametrize("reference", EXACT, ids=lambda reference: reference.__name__)
def test_a_kernel_gives_the_bits_of_its_order(reference, origin, engine):
    run = launched(reference.__name__, origin, engine)
    expected = reference(*SAMPLES[reference.__name__].arguments())
    assert run.outputs[-1].tobytes() == expected.tobytes()
    assert not run.approximate


@pytest.mark.slow
@each_way
@pytest.mark.parametrize(
    ("reference", "instruction", "call"), [(softmax, "ex2", "expf("), (layer_norm, "rsqrt", "rsqrtf(")]
)
def test_a_layer_is_accurate_and_names_its_approximate_lines(reference, instruction, call, origin, engine):
    name = reference.__name__
    arguments = SAMPLES[name].arguments()
    run = launched(name, origin, engine)
    np.testing.assert_allclose(run.outputs[-1], reference(*arguments), rtol=1e-6, atol=3e-7 * (name == "layer_norm"))
    assert run.outputs[-1].tobytes() == launched(name, "stored", "lockstep").outputs[-1].tobytes()
    lines = (sample_ptx.FOLDER / "layers.cu").read_text().splitlines()
    named = {int(re.search(rf"{instruction}\.approx.*layers\.cu\D+(\d+)", str(each))[1]) for each in run.approximate}
    assert named == {number for number, line in enumerate(lines, 1) if call in line}


@pytest.mark.parametrize("seed", range(4))
def test_atomics_add_the_blocks_totals_as_they_finish(seed):
    totals = shared_sum(*SAMPLES["atomic_sum"].arguments())
    runs = [launched("atomic_sum", "stored", engine, seed) for engine in ("lockstep", "stepped")]
    assert runs[0].outputs[-1] == runs[1].outputs[-1] == in_turn(totals[runs[0].schedule.block_order])


def test_the_inputs_tell_every_contraction_from_none():
    a, b, c, d, out = SAMPLES["contractions"].arguments()
    unfused = [a[0] * b[0] + c[0], a[1] * b[1] - c[1], c[2] - a[2] * b[2], a[3] * b[3] + c[3] * d[3]]
    others = np.array([*unfused, *fma(a[4:], b[4:], c[4:])])
    rows = contractions(a, b, c, d, out)
    assert (others != rows[:7]).sum(axis=1).min() >= 10
    assert (fma(c[3], d[3], a[3] * b[3]) != rows[3]).sum() >= 10
    a, b, *_ = arguments = SAMPLES["tiled_matmul"].arguments()
    assert (in_turn(a[:, None] * b.T) != tiled_matmul(*arguments)).sum() >= 100


@pytest.mark.parametrize("stored", sample_ptx.STORED, ids=lambda path: path.name)
def test_stored_ptx_has_no_paths(stored):
    assert not re.search(r'"[^"\n]*[/\\]', stored.read_text())


def test_every_sample_is_checked_here_and_by_verify():
    here = {reference.__name__ for reference in (*EXACT, softmax, layer_norm)} | {"atomic_sum"}
    assert here == set(SAMPLES) == {name for names in ptx_samples.GROUPS.values() for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("stored", sample_ptx.STORED, ids=lambda path: path.name)
def test_stored_ptx_is_up_to_date(stored):
    pytest.importorskip("cuda.bindings.nvrtc")
    fresh, kept = sample_ptx.compiled(sample_ptx.STORED[stored]).splitlines(), stored.read_text().splitlines()
    if fresh[0] != kept[0]:
        pytest.skip("another release of the compiler wrote it")
    assert fresh == kept
