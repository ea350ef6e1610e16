"""Triton's kernels from their stored PTX, which needs neither Triton nor PyTorch."""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim.errors import KernelError, RaceWarning
from tests.ptx.triton_ptx import FOLDER, STORED

SOURCE = Path(__file__).with_name("triton_kernels.py")


def line_of(text):
    """How a message names the one line of the Triton source that holds `text`."""
    (number,) = (number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)
    return f"{SOURCE.name}:{number}"


def launch(name, *args, grid, edit=lambda ptx: ptx, **options):
    ptx = (FOLDER / f"triton_{name}.ptx").read_text()
    shared = int(re.search(r"(\d+) bytes", ptx)[1])
    # Triton adds two pointers to scratch memory, which these kernels do not use.
    kernel, scratch = fpsim.load_kernel(edit(ptx)), (None, None)
    options = {"device": "a100", **options}
    return fpsim.launch(kernel, *args, *scratch, grid=grid, block=32 * STORED[name][2], shared=shared, **options)


def on_both_engines(name, *args, **options):
    """The launch in lockstep, once the stepped engine has given the same bits, schedule and counts."""
    fast, slow = (launch(name, *args, engine=engine, seed=5, **options) for engine in ("auto", "stepped"))
    assert (fast.engine, slow.engine) == ("lockstep", "stepped")
    assert fast.outputs[0].tobytes() == slow.outputs[0].tobytes()
    assert np.array_equal(fast.schedule.warp_end, slow.schedule.warp_end)
    assert (fast.stats.flops, fast.stats.bytes, slow.stats.races) == (slow.stats.flops, slow.stats.bytes, ())
    return fast


def normal(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def test_softmax():
    x = normal((6, 201)) * 3
    x[1], x[2], x[3, :100] = 7, np.sort(x[2]), -np.inf
    done = on_both_engines("softmax", np.zeros_like(x), x, 201, 201, grid=6)
    np.testing.assert_allclose(done.outputs[0], softmax(x.astype("f8")), rtol=3e-6)
    assert re.search(rf"ex2\.approx.*{line_of('tl.exp(row')}\b", "\n".join(map(str, done.approximate)))


def test_layer_norm():
    x, gain, bias = normal((5, 300), "f2") + 3, normal(300, "f2", 1), normal(300, "f2", 2)
    x[4] = 2
    done = on_both_engines("layer_norm", np.zeros_like(x), x, gain, bias, 300, 1e-5, grid=5)
    wide = x.astype("f8")
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * gain + bias
    np.testing.assert_allclose(done.outputs[0], expected, rtol=2**-11, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["a100", "h100"])
def test_matmul_has_the_bits_of_the_tensor_core_order(device):
    a, b = normal((48, 112), "f2"), normal((112, 16), "f2", 1)
    done = on_both_engines("matmul", np.zeros((48, 16), "f4"), a, b, 48, 16, 112, grid=(2, 1), device=device)
    expected = fpsim.matmul(a, b, order="tensor-core", storage="binary16", arithmetic="binary32", device=device)
    assert done.outputs[0].tobytes() == expected.value.tobytes()
    np.testing.assert_allclose(done.outputs[0], a.astype("f8") @ b.astype("f8"), atol=1e-4)
    assert not done.approximate


@pytest.mark.slow
def test_attention():
    q, k, v = (normal((2, 96, 16), "f2", seed) for seed in range(3))
    done = on_both_engines("attention", np.zeros_like(q), q, k, v, 96, 0.25, grid=(3, 2))
    scores = np.where(np.tri(96), q.astype("f8") @ k.astype("f8").swapaxes(1, 2) * 0.25, -np.inf)
    np.testing.assert_allclose(done.outputs[0], softmax(scores) @ v, atol=2e-3)


def test_atomics_make_the_sum_depend_on_the_seed():
    x = normal(4000)
    args = np.zeros(1, "f4"), x, len(x)
    on_both_engines("atomic_sum", *args, grid=63)
    totals = {float(launch("atomic_sum", *args, grid=63, seed=seed).outputs[0][0]) for seed in range(8)}
    assert len(totals) > 1
    assert all(total == pytest.approx(math.fsum(x), abs=1e-3) for total in totals)


@pytest.mark.parametrize("engine", ["auto", "stepped"])
def test_a_missing_mask_names_its_line(engine):
    with pytest.raises(KernelError, match=rf"out-of-bounds.*block 1.*{line_of('values = tl.load(x + place)')}\b"):
        launch("scale_unmasked", np.zeros(128, "f4"), normal(100), 2.0, grid=2, engine=engine)


def test_a_race_names_its_lines():
    with pytest.warns(RaceWarning) as caught:
        launch("racing_sum", np.zeros(1, "f4"), np.ones(128, "f4"), grid=4)
    said = " ".join(str(warning.message) for warning in caught)
    assert line_of("total = tl.load(out)") in said and line_of("tl.store(out, total + part)") in said


def test_a_pipeline_that_does_not_wait_for_its_copies_is_caught():
    a = normal((32, 32), "f2")
    edit = partial(re.sub, r"cp\.async\.wait_group \d;", "")
    with pytest.raises(KernelError, match=r"cp\.async.*triton_kernels\.py:\d+"):
        launch("matmul", np.zeros((32, 32), "f4"), a, a, 32, 32, 32, grid=1, edit=edit)
