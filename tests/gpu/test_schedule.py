import dataclasses

import numpy as np
import pytest

import fpsim
from fpsim import Device, InputError
from fpsim.gpu.devices import DEVICES
from fpsim.gpu.machine import clock
from fpsim.gpu.machine.schedule import RECORDED_V100, completion_statistics
from fpsim.gpu.scheduler_presets import SCHEDULERS


def block_orders(device):
    x = np.zeros(500_000, np.float32)
    runs = [fpsim.reduce(x, order="block:threads=64", device=device, seed=seed) for seed in range(9)]
    return np.array([run.schedule.block_order for run in runs])


@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=str)
@pytest.mark.parametrize("slots", [3, 132, 1056])
@pytest.mark.parametrize(("least", "most"), [(0, 1), (0, 4000), (900, 901), (900, 3000)])
def test_blocks_dispatched_together_start_as_they_do_one_at_a_time(scheduler, slots, least, most, monkeypatch):
    durations = np.random.default_rng(0).integers(least, most, 5000)
    together = clock.dispatch(scheduler, durations, slots)
    monkeypatch.setattr(clock, "_FEWEST_TOGETHER", len(durations) + 1)
    assert np.array_equal(together, clock.dispatch(scheduler, durations, slots))


def test_the_default_scheduler_matches_the_recorded_v100():
    orders = block_orders("v100")
    found = completion_statistics(orders)
    assert found == pytest.approx(RECORDED_V100, rel=0.15)
    assert found["correlation"] == pytest.approx(0.992, abs=0.005)
    assert np.median(orders[:, :100].max(axis=1)) == pytest.approx(378, rel=0.3)


def test_every_device_is_paced():
    assert {device.scheduler.name for device in (*DEVICES.values(), Device("mine", sms=4))} == {"paced"}
    with pytest.raises(InputError, match="unknown scheduler 'slots'"):
        Device("h100:scheduler=slots")


def test_options_follow_a_device_name():
    paced = Device("v100:scheduler=paced")
    assert paced == Device("v100", scheduler="paced") == Device("v100")
    assert Device("A100: sms=4, clock=1e9") == Device("a100", sms=4, clock=1e9)
    assert Device("mine:sms=4") == Device("mine", sms=4)
    assert fpsim.reduce([1.0], device="v100:sms=4").to_dict()["settings"]["device"] == "v100:sms=4"
    assert fpsim.reduce([1.0], order="cupy", device=paced).evidence == "compiled-code"
    for bad in ("v100:", "v100:scheduler=fast", "v100:sms=x", "v100:sms=1,sms=2", "v100:cores=3", "v101:clock=1"):
        with pytest.raises(InputError):
            Device(bad)


@pytest.mark.parametrize("name", ["v100", "b200"])
def test_a_name_decides_no_bits(name):
    real = Device(name, sms=1)
    renamed, x = dataclasses.replace(real, name="other"), fpsim.generate("normal", 400_000)
    for order in ("cupy", "torch", "block"):
        assert fpsim.reduce(x, order=order, device=renamed).bits == fpsim.reduce(x, order=order, device=real).bits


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
