import numpy as np
import pytest

import fpsim
from fpsim import Device, InputError
from fpsim.gpu.schedule import RECORDED_V100, completion_statistics


def test_block_order_matches_the_recorded_v100():
    x = np.zeros(10**6, np.float32)
    runs = [fpsim.reduce(x, order="block:threads=128", device="v100", seed=seed) for seed in range(5)]
    found = completion_statistics(np.array([run.schedule.block_order for run in runs]))
    assert found == pytest.approx(RECORDED_V100, rel=0.2)
    assert found["correlation"] == pytest.approx(RECORDED_V100["correlation"], abs=0.005)


def test_blocks_start_in_order_and_never_exceed_the_resident_limit():
    device = Device("a100", sms=3)
    schedule = fpsim.reduce(np.zeros(50_000), order="block:threads=512", device=device).schedule
    assert sorted(schedule.block_order) == list(range(98))
    assert np.all(np.diff(schedule.block_start) >= 0)
    for sm in range(3):
        start, end = (times[schedule.block_sm == sm] for times in (schedule.block_start, schedule.block_end))
        assert max(np.sum((start <= time) & (time < end)) for time in start) == 4


def test_warps_that_take_turns_finish_in_launch_order_and_later():
    ordered, free = (fpsim.reduce(np.zeros(30_000), order=o, device=Device("t4", sms=2)) for o in ("warp", "random"))
    assert ordered.schedule.warp_order.tolist() == list(range(944))
    assert np.array_equal(ordered.schedule.block_start[8:], ordered.schedule.block_end[:-8])
    assert ordered.simulated_seconds > 2 * free.simulated_seconds


def test_devices():
    assert Device("V100").resident_blocks(128) == 1280
    assert Device("t4").resident_blocks(32) == 640
    assert Device("h100").ridge == 20
    assert Device("RTX 4090").preset and not Device("h100", sms=1).preset
    for options in ({"name": "gtx"}, {"sms": 0}, {"sms": 1, "bandwidth": -1}):
        with pytest.raises(InputError):
            Device(**options)
