"""Both engines give the same bits and the same schedule."""

import importlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fpsim
from fpsim import Arithmetic, Device
from fpsim.array.adders.calculator import Calculator, values_of
from fpsim.orders.base import Context, Task
from fpsim.orders.gpu_kernels import warp_sum
from fpsim.orders.registry import as_order
from tests.gpu import kernels
from tests.oracles import MODES, normal, same

# So few slots that blocks must wait for them.
SMALL = Device("small", sms=2, warps_per_sm=8, blocks_per_sm=2)
arithmetics = st.builds(Arithmetic, st.sampled_from(["bf16", "fp16", "fp32", "fp64"]), st.sampled_from(MODES))
seeds, devices = st.integers(0, 2**64 - 1), st.sampled_from([SMALL, Device("h100"), Device("v100")])


def assert_same_schedule(a, b):
    for name in ("block_start", "block_sm", "warp_end"):
        assert np.array_equal(getattr(a, name), getattr(b, name)), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "order",
    [f"{name}:threads=64" for name in ("random", "warp", "atomic", "block", "two-pass", "binned")]
    + ["block:threads=96", "tiled:tile=7", "split-k:tile=6", "split-k:tile=6,deterministic=true"],
)
@settings(max_examples=12)
@given(arithmetics, st.integers(1, 700), seeds, devices)
def test_built_in_kernels(order, arithmetic, n, seed, device):
    order, calculator = as_order(order), Calculator(arithmetic, seed)

    def items(shape, part):
        return calculator.leaves(fpsim.quantize(normal(shape, part), arithmetic=arithmetic.format), part)

    multiplies = order.family == "matmul"
    depth = n % 20 + 1 if multiplies else n

    def run(context):
        if multiplies:
            return order.multiply(items((9, depth), 0), items((depth, 8), 1), n % 2, calculator, context, None)
        return order.run(items((n, 2), 0), calculator, context)

    task = Task("test", arithmetic, arithmetic.format, device, depth, multiplies=multiplies)
    lockstep, stepped = (Context(task, seed, stepped=stepped) for stepped in (False, True))
    assert same(*(values_of(run(context)) for context in (lockstep, stepped)))
    assert [run.engine for run in (lockstep.runs[0], stepped.runs[0])] == ["lockstep", "stepped"]
    assert_same_schedule(lockstep.runs[0].schedule, stepped.runs[0].schedule)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [k for k in vars(kernels).values() if callable(k)], ids=lambda k: k.__name__)
@settings(max_examples=20)
@given(arithmetics, st.integers(1, 900), st.integers(1, 7), st.integers(4, 130), seeds, devices)
def test_user_kernels(kernel, arithmetic, n, grid, block, seed, device):
    options = {"grid": grid, "block": block, "arithmetic": arithmetic, "seed": seed, "device": device}
    auto, stepped = (fpsim.launch(kernel, normal(n), np.zeros(4), engine=e, **options) for e in ("auto", "stepped"))
    assert all(same(a, b) for a, b in zip(auto.outputs, stepped.outputs, strict=True))
    assert_same_schedule(auto.schedule, stepped.schedule)
    assert auto.stats.races == stepped.stats.races == ()


@pytest.mark.parametrize(
    ("kernel", "engine"),
    [
        (kernels.grid_stride, "lockstep"),
        (kernels.histogram, "lockstep"),
        (kernels.in_place, "lockstep"),
        (kernels.counting_loop, "stepped"),
        (kernels.branch_by_warp, "stepped"),
        (kernels.early_exit, "stepped"),
    ],
)
def test_auto_steps_only_when_it_must(kernel, engine):
    assert fpsim.launch(kernel, normal(700), np.zeros(4, np.float32), grid=3, block=96).engine == engine


@pytest.mark.slow
def test_both_engines_agree_where_the_pace_and_the_slots_both_bind():
    x, device = normal(32 * 1200), Device("v100:sms=14")
    options = {"grid": 1200, "block": 32, "device": device, "seed": 5}
    auto, stepped = (
        fpsim.launch(warp_sum, x, np.zeros(1, np.float32), engine=e, **options) for e in ("auto", "stepped")
    )
    assert auto.engine == "lockstep" and same(auto.outputs[1], stepped.outputs[1])
    assert_same_schedule(auto.schedule, stepped.schedule)


def test_the_size_of_a_lockstep_group_changes_nothing(monkeypatch):
    def results():
        own = fpsim.launch(kernels.histogram, normal(5000), np.zeros(4, np.float32), grid=50, block=100, seed=1)
        stochastic = Arithmetic(rounding="stochastic")
        return [*own.outputs[1], fpsim.reduce(normal(5000), order="block", arithmetic=stochastic).value]

    before = results()
    monkeypatch.setattr("fpsim.gpu.machine.engines.lockstep.GROUP_LANES", 700)
    assert results() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fpsim.RaceWarning")
@pytest.mark.parametrize("name", ["block_reduction", "last_block_done", "missing_barrier", "divergence", "autotuning"])
@settings(max_examples=10)
@given(arithmetics, st.integers(1, 600), st.sampled_from([32, 64, 128]), seeds, devices)
def test_example_kernels(name, arithmetic, n, block, seed, device):
    kernel = importlib.import_module(f"examples.{name}").kernel
    block = 32 if name == "last_block_done" else block
    grid = 1 if name == "autotuning" else -(-n // block)
    args = [normal(n), np.zeros(n), *([np.zeros(grid), [0]] if name == "last_block_done" else [])]
    options = {"grid": grid, "block": block, "arithmetic": arithmetic, "seed": seed, "device": device}
    auto, stepped = (fpsim.launch(kernel, *args, engine=engine, **options) for engine in ("auto", "stepped"))
    assert same(auto.outputs[1], stepped.outputs[1])
    assert bool(auto.stats.races) == (name == "missing_barrier" and block > 64)


INDICES = [
    lambda w: w.thread_id,
    lambda w: w.thread_id,
    lambda w: w.global_id,
    lambda w: w.thread_id ^ 1,
    lambda w: w.thread_id ^ 32,
    lambda w: w.thread_id + w.block_id,
    lambda w: w.block_id * 64,
    lambda w: w.lane,
    lambda w: 3,
]
MASKS = [lambda w: None, lambda w: w.warp_id == 1, lambda w: w.global_id == 70, lambda w: w.lane == w.block_id]
instructions = st.tuples(
    st.sampled_from(["load", "load", "store", "atomic_add", "barrier", "barrier"]),
    st.booleans(),
    st.integers(0, len(INDICES) - 1),
    st.integers(0, len(MASKS) - 1),
)


@pytest.mark.filterwarnings("ignore::fpsim.RaceWarning")
@settings(max_examples=max(300, settings().max_examples))
@given(st.lists(instructions, max_size=6), seeds)
@pytest.mark.slow
def test_lockstep_misses_no_race_in_random_programs(program, seed):
    def kernel(w, x, out):
        shared, value = w.shared("s", 192), w.global_id / 7
        for third in range(3):
            w.store(shared, w.thread_id + 64 * third, value)
        w.barrier()
        for name, in_shared, index, mask in program:
            where = (shared if in_shared else x, INDICES[index](w))
            if name == "load":
                value = value + w.load(*where, mask=MASKS[mask](w))
            else:
                w.barrier() if name == "barrier" else getattr(w, name)(*where, value, mask=MASKS[mask](w))
        w.store(out, w.global_id, value)

    options = {"grid": 3, "block": 64, "seed": seed, "device": Device("one SM", sms=1, blocks_per_sm=2)}
    auto, stepped = (fpsim.launch(kernel, normal(192), normal(192), engine=e, **options) for e in ("auto", "stepped"))
    assert auto.stats.races == stepped.stats.races
    assert same(auto.outputs, stepped.outputs)
