"""`fpsim.triton.simulate`, with the real compiler. PyTorch on the CPU is the reference."""

import re
import warnings

import numpy as np
import pytest

import fpsim
from fpsim.errors import InputError, KernelError, RaceWarning, UnsupportedError
from tests.oracles import normal_tensor as normal
from tests.ptx import triton_ptx
from tests.ptx.test_triton_ptx import line_of

triton = pytest.importorskip("triton")
torch = pytest.importorskip("torch")
tl = triton.language
kernels = pytest.importorskip("tests.ptx.triton_kernels")
simulate = fpsim.triton.simulate
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::fpsim.errors.RaceWarning")]


@triton.jit
def affine(out, x, bias, n, factor, TILE: tl.constexpr = 32):
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    values = tl.load(x + place, mask=place < n) * factor
    if bias is not None:
        values += tl.load(bias + place, mask=place < n)
    tl.store(out + place, values, mask=place < n)


def test_the_stored_ptx_has_the_sources_lines():
    """Otherwise run `python -m tests.ptx.triton_ptx`."""
    stored = (triton_ptx.FOLDER / "triton_racing_sum.ptx").read_text()
    fresh = triton_ptx.portable(triton_ptx.compiled("racing_sum").asm["ptx"])
    assert set(re.findall(r"\.loc 1 \d+", stored)) == set(re.findall(r"\.loc 1 \d+", fresh))


@pytest.mark.parametrize(("dtype", "device"), [(torch.float32, "a100"), (torch.bfloat16, "h100")])
def test_softmax_and_layer_norm(dtype, device):
    x, gain, bias = (normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate([(7, 333), (333,), (333,)]))
    weights, normed = torch.empty_like(x), torch.empty_like(x)
    with simulate(device) as launches:
        kernels.softmax[(7,)](weights, x, 333, 333, TILE=512)
        kernels.layer_norm[(7,)](normed, x, gain, bias, 333, 1e-5, TILE=128)
    wide = [each.double() for each in (x, gain, bias)]
    torch.testing.assert_close(weights, wide[0].softmax(1).to(dtype))
    torch.testing.assert_close(normed, torch.layer_norm(wide[0], (333,), *wide[1:]).to(dtype))
    assert [(each.engine, each.schedule.seed) for each in launches] == [("lockstep", 0), ("lockstep", 1)]
    assert np.array_equal(launches[0].outputs[0], weights.float().numpy())
    assert f"sm_{fpsim.Device(device).capability}" in str(launches[0]) and "other bits" not in str(launches[0])


def test_attention():
    q, k, v = (normal(2, 64, 32, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    out = torch.empty(q.shape)
    with simulate():
        kernels.attention[(2, 2)](out, q, k, v, 64, 32**-0.5, WIDTH=32, TILE=32)
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    torch.testing.assert_close(out, expected, atol=6e-3, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "storage", "device", "options"),
    [
        (torch.float16, "binary16", "a100", ""),
        (torch.float16, "binary16", "h100", ""),
        (torch.bfloat16, "bfloat16", "rtx4090", ""),
        (torch.bfloat16, "bfloat16", "b200", ""),
        (torch.float32, "binary32", "a100", ":tf32=truncate"),
        (torch.float8_e4m3fn, "e4m3", "l40s", ""),
        (torch.float8_e4m3fn, "e4m3", "h100", ""),
    ],
)
def test_dot_has_the_bits_of_the_tensor_core_order(dtype, storage, device, options):
    a, b, out = normal(70, 96, dtype=dtype), normal(96, 48, dtype=dtype, seed=1), torch.empty(70, 48)
    with simulate(device) as launches:
        kernels.matmul[(2, 1)](out, a, b, 70, 48, 96, TILE=64, DEPTH=32)
    formats = {"storage": storage, "arithmetic": "binary32"}
    expected = fpsim.matmul(a.float(), b.float(), order=f"tensor-core{options}", device=device, **formats)
    assert out.numpy().tobytes() == expected.value.tobytes()
    (evidence,) = (line for line in launches[0].notes if "Triton" in line)
    assert f"for sm_{fpsim.Device(device).capability}" in evidence
    assert ("without tcgen05, so the device's own code may give other bits" in evidence) == (device == "b200")
    assert evidence in launches[0].to_dict()["notes"]


def test_views_and_aliases_are_changed_in_place():
    memory = torch.arange(100.0)
    expected = memory.clone()
    expected[3:43] = 2 * expected[3:43] + expected[57:97]
    with simulate() as launches:
        affine[(2,)](memory[3:], memory[3:43], memory[57:], 40, 2.0, num_warps=1)
    assert torch.equal(memory, expected)
    assert [len(out) for out in launches[0].outputs] == [97, 40, 43]


def test_two_tensors_over_one_array_are_the_same_memory():
    array = np.ones(96, "f4")
    with simulate(), pytest.warns(RaceWarning):
        affine[(2,)](torch.from_numpy(array[32:]), torch.from_numpy(array[:64]), None, 64, 2.0, num_warps=1)
    assert (array[:32] == 1).all() and (array[32:64] == 2).all()


@pytest.mark.parametrize(("n", "factor"), [(1, 1), (16, -3), (20, 2**40), (20, True), (20, 0.1), (20, 1e60)])
def test_scalars_keep_their_types_however_triton_specialises_them(n, factor):
    x, out = torch.arange(1.0, 33), torch.zeros(32)
    with simulate():
        affine[lambda meta: (triton.cdiv(n, meta["TILE"]),)](out, x, factor=factor, bias=None, n=n, num_warps=1)
    assert torch.equal(out[:n], x[:n] * torch.tensor(factor, dtype=torch.float32)) and not out[n:].any()


@triton.jit
def fill(pair, half: tl.float16, brain: tl.bfloat16, double: tl.float64):
    out, places = pair
    first, step = places
    tl.store(out + first, half)
    tl.store(out + first + step, brain)
    tl.store(out + first + 2 * step, double)


def test_tuples_and_annotated_scalars():
    out = torch.zeros(5, dtype=torch.float64)
    with simulate():
        fill[(1,)]((out, (2, 1)), 0.1, 0.3, 0.7)
    # Triton's launcher rounds to binary16, and cuts to bfloat16.
    assert out.tolist() == [0, 0, float(np.float16(0.1)), 0.298828125, 0.7]


@triton.jit
def copy_tile(out, source):
    tl.store(out + tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :], source.load([4, 0]))


@pytest.mark.parametrize("device", ["a100", "h100"])
def test_a_tensor_descriptor(device):
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, out = normal(6, 8), torch.ones(4, 8)
    with simulate(device):
        copy_tile[(1,)](out, TensorDescriptor.from_tensor(x, [4, 8]))
    assert torch.equal(out, torch.cat([x[4:], torch.zeros(2, 8)]))


@triton.jit
def address_bits(out, x):
    tl.store(out, x.to(tl.int64) % 16)


def test_a_storage_that_starts_unaligned_stays_so():
    out, x = torch.zeros(1, dtype=torch.int64), torch.from_numpy(np.zeros(8, np.float32)[1:])
    with simulate():
        address_bits[(1,)](out, x)
    assert out.item() == x.data_ptr() % 16 != 0


def test_an_empty_grid_launches_nothing_and_an_empty_tensor_is_a_pointer():
    with simulate() as launches:
        affine[(0,)](torch.empty(0), torch.empty(0), None, 0, 2.0)
        assert not launches
        affine[(1,)](torch.empty(0), torch.empty(0), None, 0, 2.0)
    assert launches[0].stats.bytes == 0


def test_autotune_and_heuristics():
    configs = [triton.Config({"TILE": 64}, num_stages=12), triton.Config({"TILE": 32}), triton.Config({"TILE": 16})]
    deep = triton.heuristics({"DEPTH": lambda args: args["k"] // 2})(kernels.matmul)
    tuned = triton.autotune(configs, key=["m"])(deep)
    a, out = normal(128, 128, dtype=torch.float16), torch.empty(128, 128)
    with simulate() as launches:
        tuned[lambda meta: (128 // meta["TILE"],) * 2](out, a, a, m=128, n=128, k=128)
    torch.testing.assert_close(out, a.float() @ a.float(), atol=1e-4, rtol=0)
    assert tuned.best_config is configs[1], "the first needs too much shared memory"
    assert len(launches) == 1 and re.search("timed nothing.*TILE=32", str(launches[0]))
    assert not tuned.cache, "a real GPU must still tune"


def test_a_kernel_compiled_ahead_is_launched_with_all_its_arguments():
    x, out = normal(32), torch.empty(32)
    with simulate():
        compiled = affine.warmup(out, x, None, 32, 2.0, grid=(1,))
        compiled._init_handles()
        compiled[(1, 1, 1)](out, x, None, 32, 2.0, 32)
    assert torch.equal(out, 2 * x) and 0 < compiled.n_regs < 256


def test_seeds_and_engines():
    def total(seed, engine="auto"):
        out = torch.zeros(1)
        with simulate(seed=seed, engine=engine):
            kernels.atomic_sum[(40,)](out, normal(5000), 5000, TILE=128)
        return out.item()

    totals = [total(seed) for seed in range(6)]
    assert len(set(totals)) > 1 and total(3) == total(3, "stepped") == totals[3]


def test_faults_name_the_triton_source():
    out = torch.zeros(128)
    with simulate():
        with pytest.raises(KernelError, match=rf"out-of-bounds.* of 'x'.*{line_of('values = tl.load(x + place)')}\b"):
            kernels.scale_unmasked[(2,)](out, normal(100), 2.0, TILE=64)
        assert not out.any(), "a launch that fails changes nothing"
        with pytest.warns(RaceWarning, match=rf"out.*{line_of('tl.store(out, total + part)')}\b"):
            kernels.racing_sum[(4,)](out, normal(128), TILE=32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: affine[(1,)](x, x, None, 32, 2.0, TILE=24), r"compile affine at test_triton.py:\d+: .*power of 2"),
        (lambda x: affine[(1,)](x, x), "cannot compile affine.*missing"),
        (lambda x: affine[(1,)](x, x.to("meta"), None, 32, 2.0), "x is on meta"),
        (lambda x: affine[1](x, x, None, 32, 2.0), "grid"),
        (lambda x: affine[(-1,)](x, x, None, 32, 2.0), "grid"),
    ],
)
def test_bad_launches_are_refused_in_one_line(call, message):
    with simulate(), pytest.raises(InputError, match=message) as caught:
        call(torch.zeros(32))
    assert "\n" not in str(caught.value)


def test_bad_options_and_tensors_without_memory_are_refused():
    with pytest.raises(InputError, match="unknown engine"), simulate(engine="quick"):
        pass
    with torch._subclasses.FakeTensorMode():
        fake = torch.zeros(32)
    with simulate(), warnings.catch_warnings(), pytest.raises(InputError, match="out is a FakeTensor with no memory"):
        warnings.simplefilter("ignore")
        affine[(1,)](fake, fake, None, 32, 2.0)


def test_timing_is_refused():
    with simulate(), pytest.raises(UnsupportedError, match="cannot be timed"):
        triton.testing.do_bench(lambda: None)


def test_tritons_state_is_restored_after_nesting_and_errors():
    def state():
        classes = triton.runtime.JITFunction, triton.runtime.Autotuner, triton.compiler.CompiledKernel
        return [dict(vars(each)) for each in (triton.runtime.driver, *classes)], dict(affine.device_caches)

    before, x = state(), torch.ones(32)
    with pytest.raises(ZeroDivisionError), simulate("a100") as outer:
        with simulate("t4") as inner:
            affine[(1,)](x, x, None, 32, 2.0, num_warps=1)
        affine[(1,)](x, x, None, 32, 2.0, num_warps=1)
        raise ZeroDivisionError
    assert state() == before
    assert [launch.device.name for launch in inner + outer] == ["t4", "a100"] and (x == 4).all()


def test_a_launch_on_the_cuda_of_a_simulated_script():
    def launched():
        x = torch.arange(40.0, device=triton.runtime.driver.active.get_active_torch_device()).cuda()
        affine[(2,)](out := torch.empty_like(x), x, None, 40, 3.0)
        assert out.is_cuda
        return out.tolist()

    with fpsim.torch.simulate("a100") as report:
        assert launched() == list(range(0, 120, 3))
        with simulate() as launches:
            assert launched() == list(range(0, 120, 3))
    assert report.faithful["affine"] == len(launches) == 1 and not report.nondeterministic


def test_a_script_s_kernel_can_vary_if_its_atomics_meet():
    with fpsim.torch.simulate("a100") as report:
        x, out = torch.ones(512, device="cuda"), torch.zeros(1, device="cuda")
        for programs in (1, 4, 4):
            kernels.atomic_sum[(programs,)](out, x, 512, TILE=128)
    assert [(entry.op, entry.calls) for entry in report.nondeterministic] == [("atomic_sum", 2)]
