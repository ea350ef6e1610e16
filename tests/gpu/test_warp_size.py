"""A device whose warps have 64 threads."""

import numpy as np
import pytest

import fpsim
from fpsim import Device
from fpsim.errors import InputError
from tests.gpu import kernels

WIDE = Device("wide", sms=2, warps_per_sm=4, warp_size=64)


@pytest.mark.parametrize("engine", ["lockstep", "stepped"])
def test_lanes_shuffles_and_ballots_span_the_warp(engine):
    def kernel(w, out):
        columns = w.lane, w.warp_id, w.shfl_xor(w.thread_id, 32), w.ballot(w.lane == 40), w.warp_size
        for column, value in enumerate(columns):
            w.store(out, (w.thread_id, column), value)

    (out,) = fpsim.launch(kernel, np.zeros((128, 5), int), grid=1, block=128, device=WIDE, engine=engine).outputs
    assert out.tolist() == [[t % 64, t // 64, t ^ 32, 2**40, 64] for t in range(128)]


@pytest.mark.parametrize("kernel", [kernels.grid_stride, kernels.histogram, kernels.in_place])
def test_the_engines_agree(kernel):
    arrays = fpsim.generate("normal", 1500), np.zeros(4)
    options = {"grid": 5, "block": 150, "device": WIDE, "seed": 2}
    quick, stepped = (fpsim.launch(kernel, *arrays, engine=engine, **options) for engine in ("auto", "stepped"))
    assert (quick.engine, quick.schedule.warps_per_block) == ("lockstep", 3)
    assert [out.tobytes() for out in quick.outputs] == [out.tobytes() for out in stepped.outputs]
    assert quick.schedule.warp_end.tolist() == stepped.schedule.warp_end.tolist()
    assert quick.stats == stepped.stats


def test_the_warp_order_halves_64_values():
    x = fpsim.generate("normal", 640).astype(np.float32)
    warps = x.reshape(-1, 64)
    while warps.shape[1] > 1:
        warps = np.add(*np.hsplit(warps, 2))
    assert fpsim.reduce(x, order="warp", device=WIDE).value == np.add.accumulate(warps.ravel())[-1]


@pytest.mark.parametrize("order", ["random", "atomic", "block", "two-pass", "binned"])
def test_every_kernel_order_adds_every_term(order):
    assert fpsim.reduce(np.arange(1000, dtype=np.float32), order=order, device=WIDE).value == 499_500


def test_a_warp_has_32_or_64_threads():
    assert (Device("a100").warp_size, str(Device("a100:warp_size=64"))) == (32, "a100:warp_size=64")
    assert WIDE.resident_blocks(128) == 4
    for size in (48, 32.0, "wide"):
        with pytest.raises(InputError, match="warp_size must be 32 or 64"):
            Device("a100", warp_size=size)
