"""`fpsim run`, its digests, and the runner that it shares with `capture`."""

import re
from pathlib import Path

import pytest

from fpsim.torch.captures.reading import Capture

torch = pytest.importorskip("torch")

from fpsim.torch.reproducing.digests import digest  # noqa: E402

START = """\
import random, sys, numpy, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Dropout(), torch.nn.Linear(3, 1))
data = torch.randn(8, 4) + random.random() + numpy.random.rand()
def train(*optimizers):
    for step in range(3):
        model.zero_grad()
        model(data).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        torch.save(list(model.parameters()), f"{step}.pt")
"""
TRAIN = "train(torch.optim.SGD(model.parameters(), 0.1))"
SUBCLASS = """
torch.optim.SGD(model.parameters())
class Subclass(torch.optim.SGD):
    def step(self):
        super().step()
train(Subclass(model.parameters(), 0.1))
"""
WRAPPER = """
class Wrapper(torch.optim.Optimizer):
    def step(self):
        inner.step()
        model[0].bias.data += 1
inner = torch.optim.SGD(model.parameters(), 0.1)
train(Wrapper(model.parameters(), {}))
"""
LOADER = """
import sys, torch
NOISE = torch.randn(4, 50)
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return NOISE[index].exp() + torch.randn(50)
if __name__ == "__main__":
    model = torch.nn.Linear(50, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(Data(), 2, True, num_workers=1, multiprocessing_context=sys.argv[1]):
        model(batch).sum().backward()
        optimizer.step()
"""
REFUSED = """
@torch.library.custom_op("fpsim_test::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
def call():
    unknown(data)
call()
"""


def script(ending=TRAIN, start=START):
    Path("train.py").write_text(start + ending)
    return "train.py"


def steps(err):
    return [(int(step), weights) for step, weights in re.findall(r"(?m)^fpsim: step (\d+)  weights (.*)$", err)]


@pytest.mark.parametrize("ending", [TRAIN, SUBCLASS, WRAPPER], ids=["plain", "subclass", "wrapper"])
def test_each_step_prints_the_digest_of_its_weights_once(cli, ending):
    finished = cli("run", script(ending + "\nprint(sys.argv[1:])"), "--json", "-h")
    assert finished[:2] == (0, "['--json', '-h']\n") and finished.err.count("\n") == 3
    assert steps(finished.err) == [(step, digest(torch.load(f"{step}.pt"))) for step in range(3)]
    assert len({weights for _, weights in steps(finished.err)}) == 3


@pytest.mark.parametrize(("calls", "numbers"), [("train(a, b)", [0, 0, 1, 1, 2, 2]), ("train(a); train(b)", range(6))])
def test_steps_are_numbered_as_in_a_capture(cli, calls, numbers):
    script(f"a, b = (torch.optim.SGD(model[i].parameters(), 0.1) for i in (0, 2))\n{calls}")
    assert [step for step, _ in steps(cli("run", "train.py").err)] == list(numbers)
    cli("capture", "train.py")
    assert {record.step for record in Capture("run.fpsim") if record.phase == "optimizer"} == set(numbers)


def test_with_no_optimiser_the_outermost_outputs_are_digested(cli):
    ending = """
from torch.utils.checkpoint import checkpoint
outputs = [model(data), checkpoint(model, data, use_reentrant=False)]
outputs[1].sum().backward()
torch.vmap(model[0])(data)
torch.save(outputs, "outputs.pt")
"""
    assert cli("run", script(ending)).err == f"fpsim: 2 module calls  outputs {digest(torch.load('outputs.pt'))}\n"
    assert cli("run", script("")).err.startswith("fpsim: there is no digest")


@pytest.mark.parametrize(
    "ending",
    [
        f"{TRAIN}\nwith torch.no_grad(): model(data * float(sys.argv[1]))",
        "torch.nn.Identity()(torch.distributions.Independent(torch.distributions.Normal(data, float(sys.argv[1])), 1))",
    ],
    ids=["after training", "a distribution"],
)
def test_the_last_line_tells_apart_runs_whose_weights_are_equal(cli, ending):
    first, again, other = (cli("run", "--reproducible", script(ending), scale).err for scale in "112")
    assert first == again != other and steps(first) == steps(other)


def test_a_flag_after_the_script_is_pointed_out(cli):
    with pytest.warns(UserWarning, match="this run is native"):
        assert cli("run", script(), "--reproducible").status == 0


def test_an_unseeded_script_repeats_only_with_the_flag(cli):
    assert steps(cli("run", script()).err) != steps(cli("run", "train.py").err)
    first, second = (cli("run", "--reproducible", "train.py") for _ in range(2))
    assert first == second and len(steps(first.err)) == 3


def test_a_capture_with_the_flag_has_the_same_bits_and_none_of_the_primitives(cli):
    last = steps(cli("run", "--reproducible", script()).err)[-1][1]
    assert cli("capture", "--reproducible", "train.py").status == 0
    assert digest(torch.load("2.pt")) == last
    ops = {record.op for record in Capture("run.fpsim")}
    assert "aten.mean.default" in ops and "aten.hardshrink.default" not in ops


@pytest.mark.parametrize("command", ["run", "capture"])
def test_a_refused_op_is_one_line_with_its_place(cli, command):
    finished = cli(command, "--reproducible", script(REFUSED))
    line = (START + REFUSED).splitlines().index("    unknown(data)") + 1
    assert finished.status == 2 and re.fullmatch(rf"fpsim: train\.py, line {line}: .*unknown.*\n", finished.err)


@pytest.mark.parametrize(("ending", "status", "said"), [("1 / 0", 1, "ZeroDivisionError"), ("sys.exit(7)", 7, "")])
def test_a_failed_script_keeps_its_status(cli, ending, status, said):
    finished = cli("run", script(f"model(data)\n{ending}"))
    assert finished.status == status and said in finished.err and "fpsim" not in finished.err


@pytest.mark.parametrize("name", ["absent.py", "train.py"])
def test_a_script_that_cannot_start_is_one_line(cli, name):
    script("def (:")
    finished = cli("run", "--reproducible", name)
    assert finished.status == 2 and finished.err.count("\n") == 1 and name in finished.err


@pytest.mark.slow
def test_spawned_workers_load_the_same_bits_as_forked_ones(cli):
    """A spawned worker draws NOISE again, so it must have the mode and the seed before it imports the script."""
    path = Path(script(LOADER, "")).resolve()
    forked, spawned = (cli("run", "--reproducible", path, start) for start in ("fork", "spawn"))
    assert spawned.status == 0 and len(steps(spawned.err)) == 2, spawned.err
    assert steps(spawned.err) == steps(forked.err)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64])
def test_a_digest_ignores_layout_and_which_nan(dtype):
    x = torch.arange(6.0).view(2, 3).to(dtype)
    assert re.fullmatch(r"[0-9a-f]{4} [0-9a-f]{4} [0-9a-f]{4}", digest([x]))
    assert digest([x]) == digest([x.T.contiguous().T]) == digest([x.to_sparse()]) == digest([torch.nn.Parameter(x)])
    nan = torch.tensor([0x7FC00000, -1, 0x7F800001], dtype=torch.int32).view(torch.float32).to(dtype)
    assert digest([nan[0]]) == digest([nan[1]]) == digest([nan[2]]) != digest([torch.tensor(torch.inf).to(dtype)])


def test_a_digest_sees_one_bit_the_shape_the_type_and_the_order():
    x, y = torch.ones(4), torch.zeros(4)
    variants = [x, y], [y, x], [x.nextafter(y), y], [x, -y], [x.view(2, 2), y], [x, y.int()], [x], [x, y[:0]], [x > 0]
    assert len(set(map(digest, variants))) == len(variants)


def test_a_digest_passes_over_tensors_with_no_values():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    assert digest([fake, torch.ones(2, device="meta"), torch.nn.LazyLinear(2).weight]) == digest([])


def test_a_digest_is_not_captured_and_draws_nothing(tmp_path):
    from fpsim.torch import capture

    x, state = torch.ones(3, 2).T, torch.get_rng_state()
    with capture(tmp_path / "run.fpsim"):
        digest([x + 1])
    assert [record.op for record in Capture(tmp_path / "run.fpsim")] == ["aten.add.Tensor"]
    assert torch.equal(torch.get_rng_state(), state)


THIRTEENTH = "import torch\nprint((torch.full((1,), 169.0){} / 13.0).item())\n"
GPT = str(Path(__file__).parents[2] / "examples" / "cuda_gpt.py")


def test_a_device_simulates_cuda_tensors_or_else_all(cli):
    on_cpu, on_gpu = THIRTEENTH.format(""), THIRTEENTH.format(".cuda()")
    finished = cli("run", "--device", "a100", script(on_cpu + on_gpu, ""))
    assert finished[:2] == (0, "13.0\n13.000000953674316\n")
    assert "Simulated a100, seed 0: 1 of 1 call " in finished.err
    assert cli("run", "--device", "a100", script(on_cpu, ""))[1] == "13.000000953674316\n"


@pytest.mark.parametrize(
    ("flags", "ending", "cause"),
    [
        (["--device", "h900"], "", "h900"),
        (["--device", "mi300x"], "", "CUDA"),
        (["--seed", "1"], "", "needs --device"),
        (["--device", "h100"], "(", "line 1"),
        (["--device", "h100"], "import torch\ntorch.cuda.CUDAGraph()", "train.py, line 2: a simulated GPU has no CUDA"),
    ],
)
def test_what_a_device_cannot_run_gets_one_line(cli, flags, ending, cause):
    finished = cli("run", *flags, script(ending, ""))
    assert finished.status == 2 and finished.err.count("\n") == 1 and cause in finished.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "status", "last_line"),
    [
        ("atomic_sum[(4,)](out, x, 100, TILE=32)", 0, "Races in Triton kernels: none found"),
        ("racing_sum[(3,)](out, x, TILE=32)", 1, "Races in Triton kernels: some"),
        ("scale_unmasked[(4,)](x, x, 2.0, TILE=32)", 2, "fpsim: train.py, line 4: out-of-bounds"),
    ],
)
@pytest.mark.filterwarnings("ignore::fpsim.RaceWarning")
def test_a_triton_kernel_s_race_or_fault_sets_the_status(cli, launch, status, last_line):
    pytest.importorskip("triton")
    start = (
        "import torch\nfrom tests.ptx.triton_kernels import *\nx, out = torch.ones(100).cuda(), torch.zeros(1).cuda()\n"
    )
    finished = cli("run", "--device", "h100", script(launch, start))
    assert finished.status == status and finished.err.splitlines()[-1].startswith(last_line)
    assert "Traceback" not in finished.err


@pytest.mark.slow
def test_the_reproducible_mode_gives_the_cpus_bits_on_a_simulated_device(cli):
    runs = [cli("run", "--reproducible", *flags, GPT, "--steps", "1") for flags in ([], ["--device", "h100"])]
    assert "Simulated NVIDIA H100" in runs[1][1] and steps(runs[0].err) == steps(runs[1].err) != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dropout", "status", "finding"), [("0", 0, "verdict: rounding"), ("0.1", 1, "random draws differ")]
)
def test_a_cuda_script_is_captured_and_compared_with_its_run_on_a_cpu(cli, dropout, status, finding):
    own = [GPT, "--steps", "1", "--dtype", "float32", "--dropout", dropout]
    assert cli("capture", "--steps", "1", "--device", "h100", "-o", "gpu.fpsim", *own).status == 0
    assert cli("capture", "--steps", "1", "-o", "cpu.fpsim", *own).status == 0
    finished = cli("audit", "gpu.fpsim", "--against", "cpu.fpsim")
    assert finished.status == status and finding in finished[1] and "a simulated h100" in " ".join(finished[1].split())
    assert "No weight" not in finished[1]
