"""Each check of the suite accepts the model and rejects its near neighbours. No output here is a GPU's."""

import hashlib
import sys

import mpmath
import numpy as np
import pytest

import fpsim
from fpsim.array.containers import to_bits
from fpsim.array.elementwise import add
from fpsim.gpu.machine.schedule import completion_statistics
from fpsim.gpu.scheduler_presets import Scheduler
from fpsim.ieee.formats import as_format
from fpsim.verify import suite
from fpsim.verify.backends.libraries import CuPyBackend, Unavailable, device_of
from fpsim.verify.checks import approximations, registry, schedules
from fpsim.verify.checks import atomics as atomic_checks
from tests.verify import stand_in

GPU = {"name": "simulated", "capability": 70, "sms": 80, "threads_per_sm": 2048}
V100 = {"name": "cupy", "version": "14.0", "gpu": GPU}


def cases_of(check):
    return [case for entry in suite.SUITE["cupy"] if entry.check == check for case in entry.cases]


def name_of(case):
    return "-".join(map(str, case.values()))


@pytest.mark.slow
@pytest.mark.parametrize("case", cases_of("distribution"), ids=name_of)
def test_a_distribution_tells_the_model_from_a_uniform_shuffle_and_from_launch_order(case):
    case, x = case | {"runs": 20}, schedules.run_input(case)
    runs = fpsim.ensemble(fpsim.reduce, x, order=case["order"], device=device_of(GPU), seeds=range(500, 520))
    # What each block of 256 threads adds to the total: halving trees over warps or the block, or its elements.
    atomics = {"random": 8, "atomic": 256, "block": 1}[case["order"]]
    addends = np.pad(x, (0, -len(x) % 256)).reshape(-1, atomics, 256 // atomics)
    while (half := addends.shape[2] // 2) > 0:
        addends = addends[:, :, :half] + addends[:, :, half:]
    generator = np.random.default_rng(0)
    shuffled = np.array([np.cumsum(generator.permutation(addends))[-1] for _ in range(20)])
    launch_order = np.full(20, np.cumsum(addends)[-1])

    judge = registry.CHECKS["distribution"].judge
    assert judge(case, runs.values, V100) is None
    for wrong in (shuffled, launch_order, runs.values + 20 * runs.spread):
        assert "really" in judge(case, wrong, V100)


@pytest.mark.slow
def test_the_recorded_v100_passes_the_completion_check_and_other_orders_fail():
    case, judge = cases_of("completion")[0], registry.CHECKS["completion"].judge
    assert (case["order"], case["n"]) == ("block:threads=64", 500_000)
    assert judge(case, np.array([0.992, 225, 177, 803, 309]), V100) is None
    generator, blocks = np.random.default_rng(0), np.arange(7813)
    values = np.ones(case["n"], np.float32)
    unpaced = fpsim.Device("v100", scheduler=Scheduler("unpaced", "Every free slot starts a block at once."))
    rushed = [fpsim.reduce(values, order=case["order"], device=unpaced, seed=s).schedule.block_order for s in range(3)]
    for orders in (rushed, [blocks] * 3, [generator.permutation(blocks) for _ in range(3)]):
        assert "mean is really" in judge(case, np.array(list(completion_statistics(orders).values())), V100)


def neighbours(case):
    """The outputs of each atomic that differs from the model in one respect."""
    fmt, (a, b) = as_format(case["format"]), atomic_checks.operands(case)
    flushes = (case["format"], case["space"]) == ("binary32", "global")

    def added(inputs=flushes, result=flushes, signed=True, **arithmetic):
        def flushed(x, wanted):
            zero = np.copysign(np.float32(0), x) if signed else np.float32(0)
            return np.where(wanted & (np.abs(x) < float(fmt.min_normal)) & (x != 0), zero, x)

        total = add(flushed(a, inputs), flushed(b, inputs), arithmetic=fpsim.Arithmetic(fmt, **arithmetic))
        return flushed(total, result)

    return added(), {
        "inputs": added(inputs=not flushes),
        "results": added(result=not flushes),
        "both": added(inputs=not flushes, result=not flushes),
        "to +0": added(inputs=True, result=True, signed=False),
        "saturating": added(saturate=True),
        **{mode: added(rounding=mode) for mode in ("nearest-away", "toward-zero", "up", "down")},
    }


@pytest.mark.slow
@pytest.mark.parametrize("case", cases_of("atomics"), ids=name_of)
def test_an_atomics_check_rejects_every_neighbour(case):
    (true, others), fmt, judge = neighbours(case), as_format(case["format"]), registry.CHECKS["atomics"].judge
    assert judge(case, to_bits(true, fmt), V100) is None
    assert [name for name, outputs in others.items() if judge(case, to_bits(outputs, fmt), V100) is None] == []


@pytest.mark.slow
@pytest.mark.parametrize("case", cases_of("atomics"), ids=name_of)
def test_the_atomic_kernels_agree_on_a_stand_in(case, host_kernels, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", stand_in.stand_in_cupy(host_kernels, 90))
    check = registry.CHECKS["atomics"]
    assert check.judge(case, check.observe(CuPyBackend(), case), V100) is None


@pytest.mark.parametrize("capability", [61, 72, 87, 103, 110, 120, 121, 130])
def test_a_capability_with_no_model_is_not_taken_for_its_neighbour(capability):
    with pytest.raises(Unavailable, match="no model of compute capability"):
        device_of(GPU | {"capability": capability})


@pytest.mark.parametrize("op", approximations.TABLES)
def test_version_2_s_offsets_are_from_correct_rounding(op, monkeypatch):
    table = approximations.TABLES[op]
    inputs = table.inputs()[::40_009]
    monkeypatch.setitem(approximations.TABLES, op, table._replace(inputs=lambda: inputs))
    others = {"rcp": lambda x: 1 / x, "ex2": lambda x: 2**x, "rsqrt": lambda x: x**-0.5}
    function = (others | {"lg2": lambda x: mpmath.log(x, 2)}).get(op) or getattr(mpmath, op)
    with mpmath.workprec(100):
        exact = [function(mpmath.mpf(x)) for x in inputs.tolist()]
    with mpmath.workprec(24):
        rounded = np.array([float(+x) for x in exact], np.float32)
    offsets = np.random.default_rng(0).integers(-(2**31), 2**31, len(inputs), dtype=np.int32)
    evidence = {"offsets": offsets, "near_ties": np.array([5]), "results_near_ties": np.float32([7])}
    results = (rounded.view(np.int32) + offsets).view(np.float32)
    results[5] = 7
    assert approximations.restored(op, evidence).tobytes() == results.tobytes()


def test_the_published_tables_have_their_ranges_and_only_their_hashes_pass():
    ranges = {"rcp": (1, 2 - 2**-23, 2**23), "ex2": (0, 1 - 2**-23, 2**23), "rsqrt": (1, 4 - 2**-22, 2**24)}
    for op, published in approximations.PUBLISHED.items():
        inputs, case = approximations.TABLES[op].inputs(), {"op": op, "inputs": "exhaustive"}
        assert (inputs[0], inputs[-1], len(inputs)) == ranges[op] and (np.diff(inputs) > 0).all()
        assert approximations.judge(case, np.frombuffer(bytes.fromhex(published), np.uint8), V100) is None
        assert published in approximations.judge(case, np.frombuffer(hashlib.sha256().digest(), np.uint8), V100)
