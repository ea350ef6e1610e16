"""An endless loop is stopped early and in bounded memory, and a launch that is only long keeps its bits."""

import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest

import fpsim
from fpsim import KernelError, RaceWarning
from fpsim.gpu.machine.engines import runaway_loops
from tests.ptx import by_hand

both_engines = pytest.mark.parametrize("engine", ["auto", "stepped"])


def atomics(w, x, out):
    while True:
        w.atomic_add(out, w.lane, 1.0)


def atomics_in_a_miscounted_loop(w, x, out):
    i = w.global_id
    while w.any(i >= 0):
        w.atomic_add(out, 0, w.load(x, w.lane))
        i = i + 1


def shared_atomics(w, x, out):
    sums = w.shared("sums", w.block)
    w.store(sums, w.thread_id, 0.0)
    while True:
        w.atomic_add(sums, w.thread_id, 1.0)


def atomics_that_are_read_back(w, x, out):
    while True:
        w.atomic_add(out, w.global_id, w.load(out, w.global_id))


def loads(w, x, out):
    while True:
        w.load(x, w.global_id, mask=w.global_id % 3 == 0)


def stores(w, x, out):
    while True:
        w.store(out, w.global_id, 1.0)


def barriers(w, x, out):
    while True:
        w.barrier()


def ptx_loop(body, test="setp.eq.u32 %p1, %t, %t;"):
    return by_hand.kernel(f"mov.u32 %r1, 0;\nagain: {body} add.u32 %r1, %r1, 1; {test} @%p1 bra again;")


ENDLESS = {
    **{f.__name__: f for f in (atomics, atomics_in_a_miscounted_loop, shared_atomics, atomics_that_are_read_back)},
    **{f.__name__: f for f in (loads, stores, barriers)},
    "ptx atomics": ptx_loop("red.global.add.f32 [%at_out], 1.0;"),
    "ptx loads": ptx_loop("ld.global.u32 %r2, [%at_x];"),
    "ptx stores": ptx_loop("st.global.u32 [%at_out], %r1;"),
    "ptx barriers": ptx_loop("bar.sync 0;"),
}


def stopped(kernel, grid, **options):
    """The error of a launch, and the most megabytes that it took."""
    x = np.zeros(grid * 32, np.float32)
    tracemalloc.start()
    try:
        with pytest.raises(KernelError) as error:
            fpsim.launch(kernel, x, x.copy(), grid=grid, block=32, **options)
        return str(error.value), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@both_engines
@pytest.mark.parametrize("kernel", ENDLESS.values(), ids=ENDLESS)
def test_an_endless_loop_on_8000_blocks(kernel, engine):
    message, megabytes = stopped(kernel, 8000, engine=engine, max_steps=300)
    assert message.startswith("runaway loop: still running at max_steps=300") and megabytes < 40


def waits_and_counts(w, x, out):
    trips = w.lane * 0
    while w.any(w.load(x, 0) == 0):
        w.atomic_add(out, w.lane, 1.0)
        trips = trips + 1


def waits_and_counts_in_shared_memory(w, x, out):
    sums = w.shared("sums", 32)
    w.store(sums, w.lane, 0.0)
    while w.any(w.load(x, 0) == 0):
        w.atomic_add(sums, w.lane, 1.0)


WAIT = "ld.volatile.global.u32 %r2, [%x]; setp.eq.u32 %p1, %r2, 0;"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "grid", "engine"),
    [
        (waits_and_counts, 128, "auto"),
        (waits_and_counts_in_shared_memory, 128, "auto"),
        (waits_and_counts, 1, "stepped"),
        (ptx_loop("red.global.add.f32 [%at_out], 1.0;", WAIT), 1, "auto"),
    ],
    ids=["lockstep", "shared", "stepped", "ptx"],
)
def test_a_loop_that_no_trial_run_can_judge_stops_recording(monkeypatch, kernel, grid, engine):
    """Four times the steps take no more memory, though their records would take over half a megabyte more."""
    monkeypatch.setattr(runaway_loops, "RECORD_BYTES", 2**17)
    (_, short), (message, long) = (stopped(kernel, grid, engine=engine, max_steps=steps) for steps in (250, 1000))
    assert message.startswith("runaway loop") and long < short + 0.1


@both_engines
def test_waiting_is_a_deadlock_though_unread_memory_changes(engine):
    def kernel(w, x, out):
        while w.any(w.load(x, 0) == 0):
            w.atomic_add(out, 0, 1.0)

    with pytest.raises(KernelError, match=r"deadlock|runaway"):
        fpsim.launch(kernel, [0], [0.0], grid=4, block=64, engine=engine, max_steps=10**9)


def counted(w, x, out):
    for trip in range(12):
        w.atomic_add(out, w.lane % 3, w.load(x, w.global_id) * trip)


def until_the_data_says(w, x, out):
    sums = w.shared("sums", 32)
    w.store(sums, w.lane, 0.0, mask=w.warp_id == 0)
    w.barrier()
    trip = 0
    while w.any(abs(w.load(x, 0)) * 0 + trip < 6):
        value = w.load(x, w.global_id)
        w.atomic_add(sums, w.lane, value)
        w.barrier()
        w.atomic_add(out, w.lane % 3, w.load(sums, w.lane))
        w.barrier()
        trip += 1


def everything(run):
    schedule = [np.asarray(part).tolist() for part in dataclasses.astuple(run.schedule)]
    return [out.tobytes() for out in run.outputs], run.engine, run.stats, schedule


SUM = "ld.global.f32 %r2, [%at_x]; red.global.add.f32 [%out], %r2;"
POLLING_SUM = SUM.replace("ld.global", "ld.volatile.global")


@both_engines
@pytest.mark.parametrize(
    "kernel",
    [counted, until_the_data_says, *(ptx_loop(body, "setp.lt.u32 %p1, %r1, 12;") for body in (SUM, POLLING_SUM))],
    ids=["counted", "on data", "ptx", "ptx that polls"],
)
def test_a_long_launch_is_the_same_in_every_way(monkeypatch, kernel, engine):
    def launched(**options):
        x, out = fpsim.generate("normal", 16 * 64), np.zeros(3, np.float32)
        return everything(fpsim.launch(kernel, x, out, grid=16, block=64, seed=3, engine=engine, **options))

    unwatched = launched(max_steps=2**32)
    monkeypatch.setattr(runaway_loops, "RECORD_BYTES", 2**14)
    assert launched(max_steps=1000) == unwatched


@pytest.mark.parametrize("hidden", [False, True])
def test_races_and_python_state_outlast_a_second_run(monkeypatch, hidden):
    log, counter = [], itertools.count() if hidden else iter

    def kernel(w, x):
        for _ in range(8):
            w.any(w.load(x, w.lane) > 0)
        w.store(x, 0, 1.0)
        log.append(next(counter) if hidden else len(log))

    monkeypatch.setattr(runaway_loops, "RECORD_BYTES", 2**14)
    with pytest.warns(RaceWarning):
        fpsim.launch(kernel, np.zeros(32), grid=4, block=32)
    assert log == [0, 1, 2, 3]


DERIVED = {
    "itself": lambda w, flag: flag,
    "arithmetic": lambda w, flag: w.lane * 0 + flag,
    "where": lambda w, flag: w.where(flag > 0, 1, 0),
    "cast": lambda w, flag: w.cast(w.cast(flag, float), int),
    "ballot": lambda w, flag: w.ballot(flag > 0),
    "a shuffled value": lambda w, flag: w.shfl_down(flag + w.global_id * 0, 1),
    "a shuffle's lane": lambda w, flag: w.shfl(w.lane, flag),
}


@both_engines
@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
def test_a_block_that_waits_for_a_slow_one_is_no_runaway(derive, engine):
    def kernel(w, flag, out):
        if w.any(w.block_id == 1):
            for _ in range(40):
                w.atomic_add(out, 0, 1)
            w.atomic_exchange(flag, 0, 1)
        while w.any(derive(w, w.atomic_fetch_add(flag, 0, 0)) == 0):
            pass

    assert fpsim.launch(kernel, [0], [0], grid=2, block=32, engine=engine, max_steps=600).outputs[1] == 40 * 32


def test_warps_on_different_paths_are_each_allowed_max_steps():
    def loop(label):
        return f"{label}: st.u32 [%at_out], %r1; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 40; @%p1 bra {label};"

    body = f"mov.u32 %r1, 0; setp.lt.u32 %p0, %t, 32; @%p0 bra second;\n{loop('first')} ret;\n{loop('second')}"
    assert by_hand.run(body, block=64, engine="stepped", max_steps=100).outputs[1].tolist() == [39] * 64


def test_warps_that_wait_at_barriers_for_one_that_counts_are_no_deadlock():
    def kernel(w, flag):
        trips = 0
        while w.any(w.load(flag, 0) == 0):
            w.barrier()
            if w.any(w.warp_id == 0):
                trips += 1
                w.store(flag, 0, 1, mask=trips == 30)
            w.barrier()

    assert fpsim.launch(kernel, [0], grid=1, block=128, engine="stepped").outputs[0] == 1


def test_many_warps_may_test_a_loop_more_often_than_their_allowance():
    def kernel(w):
        trips = 0
        while w.any(trips < 40):
            trips += 1

    assert fpsim.launch(kernel, grid=8, block=64, engine="stepped", max_steps=100).stats.races == ()
