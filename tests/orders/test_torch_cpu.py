"""The order torch-cpu against real PyTorch on this machine's CPU."""

import json
import platform
import sys

import numpy as np
import pytest

import fpsim
from fpsim import UnsupportedError
from fpsim.cli.main import run
from fpsim.verify.backends.libraries import Unavailable
from fpsim.verify.checks import cpu_sums
from fpsim.verify.checks.registry import CHECKS
from tests.oracles import normal, same

DTYPES = ("float16", "bfloat16", "float32", "float64")
X86 = {"machine": "x86_64"}


@pytest.fixture
def torch():
    library = pytest.importorskip("torch")
    if platform.machine().lower() not in cpu_sums.X86:
        pytest.skip("the model is of x86")
    before = library.get_num_threads()
    yield library
    library.set_num_threads(before)


def revealing(torch, shape, dtype, axis=0, seed=0):
    """Values whose sum shows its order. A half type needs two large terms that cancel."""
    x = normal(shape, seed, dtype=np.float64)
    if dtype in DTYPES[:2] and x.shape[axis] > 3:
        x /= 256
        terms = np.moveaxis(x, axis, 0)
        terms[1], terms[len(terms) // 2] = 2.0**14, -(2.0**14)
    return torch.from_numpy(x).to(getattr(torch, dtype))


def agrees(torch, tensor, threads, op="sum", axis=None):
    torch.set_num_threads(threads)
    real = getattr(tensor, op)(dim=axis)
    torch.set_num_threads(1)
    simulated = fpsim.reduce(tensor, op=op, axis=axis, order=f"torch-cpu:threads={threads}")
    return simulated.evidence == "hardware" and same(np.asarray(simulated.value, float), real.double().numpy())


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_short_length(torch, dtype):
    for n in (*range(70), 127, 128, 511, 512, 513, 1025, 8191, 8192, 16_385):
        assert agrees(torch, revealing(torch, n, dtype, seed=n), 1), n


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_to_sixteen_threads(torch, dtype):
    for n in (32_767, 32_768, 32_769, 65_537, 131_072, 250_007, 530_003):
        tensor = revealing(torch, n, dtype, seed=n)
        for threads in range(1, 17):
            assert agrees(torch, tensor, threads), (n, threads)


@pytest.mark.slow
def test_long_cascades_and_data_as_users_have_it(torch):
    x = revealing(torch, 2**21 + 77, "float32")
    for tensor in (x, x.sort().values, torch.full_like(x, 0.1), x.abs().bfloat16(), x.abs().half() / 64):
        for threads in (1, 3):
            assert agrees(torch, tensor, threads) and agrees(torch, tensor, threads, "mean")
    # A strided row this long has chains of 32.
    assert agrees(torch, revealing(torch, 2**22 + 99, "float32")[::2], 1)


@pytest.mark.slow
def test_any_axes_and_layout_is_right_or_refused(torch):
    random = np.random.default_rng(0)
    compared = 0
    while compared < 500:
        shape = random.choice([1, 2, 3, 5, 7, 9, 17, 33, 38, 70, 133, 1100, 9000], random.integers(1, 5)).tolist()
        if np.prod(shape) > 200_000:
            continue
        axes = tuple(random.choice(len(shape), min(len(shape), random.integers(1, 3)), replace=False).tolist())
        order = random.permutation(len(shape)).tolist() if random.random() < 0.5 else list(range(len(shape)))
        tensor = revealing(torch, shape, random.choice(DTYPES), order[axes[0]], compared).permute(order)
        if random.random() < 0.3:
            tensor = tensor[tuple(slice(None, None, random.integers(1, 3)) for _ in shape)]
        if random.random() < 0.2:
            tensor = tensor.expand([5 if size == 1 else size for size in tensor.shape])
        case = int(random.integers(1, 17)), str(random.choice(["sum", "mean"])), axes if random.random() < 0.8 else None
        try:
            assert agrees(torch, tensor, *case), (tensor.shape, tensor.stride(), tensor.dtype, case)
        except UnsupportedError:
            continue
        compared += 1


def test_a_wider_dtype(torch):
    tensor = revealing(torch, 5000, "bfloat16")
    for name, dtype in (("binary32", torch.float32), ("binary64", torch.float64)):
        simulated = fpsim.reduce(tensor, storage="bfloat16", arithmetic=name, order="torch-cpu")
        assert simulated.value == tensor.sum(dtype=dtype).item()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, **o: fpsim.reduce(x[::-1], **o), "reversed"),
        (lambda x, **o: fpsim.reduce(x, axis=(0, 2), **o), "do not adjoin"),
        (lambda x, **o: fpsim.reduce(x[:, :2], **o), "do not adjoin"),
        (lambda x, **o: fpsim.reduce(x, arithmetic="e4m3", **o), "e4m3"),
        (lambda x, **o: fpsim.reduce(x, storage="fp32", arithmetic="fp16", **o), "store them"),
        (lambda x, **o: fpsim.reduce(x.astype("f2")[0, 0, ::2], op="mean", **o), "first convert"),
        (lambda x, **o: fpsim.reduce(np.broadcast_to(x[0, 0, 0], 2**24 + 1), op="mean", **o), "rounds that count"),
        (lambda x, **o: fpsim.dot(x, x, **o), "covers sum and mean"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(UnsupportedError, match=message):
        call(normal((3, 4, 5)), order="torch-cpu")


@pytest.mark.slow
@pytest.mark.parametrize("arithmetic", ["binary32", "bfloat16"])
def test_the_tree_bounds_and_attribution_of_a_threaded_sum(arithmetic):
    x = normal(70_001)
    result = fpsim.reduce(x, order="torch-cpu:threads=9", arithmetic=arithmetic)
    tree = fpsim.trace(x, order="torch-cpu:threads=9", arithmetic=arithmetic)
    assert fpsim.reduce(x, order=tree, arithmetic=arithmetic).bits == result.bits
    assert abs(result.error) <= result.bounds.running.value <= result.bound
    assert float(result.why.total) == pytest.approx(result.error)


def test_a_batch_is_as_deep_as_its_deepest_loop():
    def depth(columns):
        return fpsim.reduce(normal((300, columns)), axis=0, order="torch-cpu").bounds.depth

    cascades, rows = depth(32), depth(3)
    assert cascades != rows and depth(35) == max(cascades, rows)


@pytest.mark.slow
def test_diagnose_names_the_thread_count_of_a_real_sum(torch):
    x = fpsim.generate("cancelling", 400_000)
    for threads in (1, 6, 11):
        torch.set_num_threads(threads)
        (finding,) = fpsim.diagnose("sum", x, got=torch.from_numpy(x).sum()).findings
        named = [match.order for match in finding.matches if match.order.startswith("torch-cpu")]
        assert f"torch-cpu:threads={threads}" in named and len(named) <= 4
    # Only a sample of these outputs is simulated, and each must keep its place in the batch.
    x = normal((300, 4006))
    (finding,) = fpsim.diagnose("sum", x, got=torch.from_numpy(x).sum(0), axis=0).findings
    assert finding.compared < 4006 and finding.matches[0].order.startswith("torch-cpu")


@pytest.mark.slow
def test_the_report_runs_real_pytorch_at_each_thread_count(torch, capsys):
    before = torch.get_num_threads()
    command = ["reduce", "-n", "100000", "--format", "bf16", "--order", "torch-cpu:threads=3"]
    assert run(command) == 0
    assert "the same value (PyTorch" in " ".join(capsys.readouterr().out.split())
    assert run([*command, "--order", "torch-cpu", "--order", "pairwise", "--json"]) == 0
    three, one, other = json.loads(capsys.readouterr().out)["results"]
    assert three["real"]["pytorch"]["bits"] == three["bits"] and one["real"]["pytorch"]["bits"] == one["bits"]
    assert "pytorch" not in other["real"] and torch.get_num_threads() == before


def test_the_report_says_when_pytorch_is_absent(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert run(["reduce", "--order", "torch-cpu"]) == 0
    assert "not run: PyTorch is not installed" in capsys.readouterr().out


@pytest.mark.slow
def test_verify_passes_and_tells_the_models_from_their_neighbours(torch, monkeypatch):
    check = CHECKS["torch-cpu"]
    observed = [(case, check.observe(None, case)) for cases in cpu_sums.ENTRIES.values() for case in cases]

    def failing(most=10**7):
        small = [(case, real) for case, real in observed if np.prod(case["shape"]) < most]
        return {case["format"] for case, real in small if check.judge(case, real, X86)}

    assert not failing()
    for name, wrong in (("VECTOR_BYTES", 64), ("VECTOR_BYTES", 16), ("CASCADES", 2), ("SHORTEST_CHAIN", 32)):
        with monkeypatch.context() as patch:
            patch.setattr(f"fpsim.orders.libraries.torch_cpu.{name}", wrong)
            assert failing(10**5) == set(cpu_sums.FORMATS), name
    for name, wrong in (("torch_cpu.GRAIN", 16_384), ("all_reduce.GLOO_SEGMENT_BYTES", 2**21)):
        with monkeypatch.context() as patch:
            patch.setattr(f"fpsim.orders.libraries.{name}", wrong)
            assert failing(), name
    with pytest.raises(Unavailable, match="x86"):
        check.judge(*observed[0], {"machine": "arm64"})
