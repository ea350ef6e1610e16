import os
import random
import shlex
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim.cli.main import run
from fpsim.errors import InputError
from fpsim.torch.captures import layout
from fpsim.torch.captures.reading import Capture
from fpsim.torch.captures.writing import Writer

SAMPLE = Path(__file__).parent.parent / "samples" / "capture-v1.fpsim"
SCRIPT = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if __name__ == "__main__":
    for step in range(3):
        optimizer.zero_grad()
        model(torch.ones(1, 3)).sum().backward()
        optimizer.step()
    print(sys.argv[1:])
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def models(torch):
    from tests import torch_models

    return torch_models


@pytest.fixture
def script(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(ending=""):
        Path("train.py").write_text(SCRIPT + ending)
        return "train.py"

    return write


def test_importing_fpsim_and_reading_a_capture_import_no_torch():
    code = (
        f"import sys, fpsim.torch.captures.reading as r; r.Capture({str(SAMPLE)!r}); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=SAMPLE.parents[2])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_sample_of_each_version_opens_whole(version):
    capture = Capture(SAMPLE.with_stem(f"capture-v{version}"))
    assert capture.finished and {record.phase for record in capture} == {"forward", "backward", "optimizer"}
    product = next(record for record in capture if record.op == "aten.addmm.default")
    bias, x, weight = (tensor.numpy() for tensor in product.args)
    assert product.module == "0"
    np.testing.assert_allclose(product.outputs[0].numpy(), x @ weight + bias, rtol=1e-6)


def test_a_tensor_that_is_held_in_part_loads_with_zeros_elsewhere():
    data = next(iter(Capture(SAMPLE.with_stem("capture-v2")))).args[0].numpy()
    assert np.array_equal(data, np.arange(30).reshape(10, 3) / 32 * np.isin(np.arange(10), [2, 7])[:, None])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_sample_of_each_version_audits(torch, version):
    assert fpsim.torch.audit(SAMPLE.with_stem(f"capture-v{version}")).verdict == "rounding"


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_format_that_numpy_lacks_is_widened(torch, tmp_path, dtype):
    x = torch.arange(-6.0, 6).view(3, 4).to(getattr(torch, dtype))
    views = [x.T, x[1:, ::2], x[:0]]
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        wanted = [view.float().tolist() for view in views]
    assert [record.args[0].numpy().tolist() for record in Capture(tmp_path / "run.fpsim")] == wanted


def test_a_cut_or_damaged_file_is_refused(tmp_path):
    whole, path, draw = SAMPLE.read_bytes(), tmp_path / "bad.fpsim", random.Random(0)
    for at in [*range(40), *draw.sample(range(len(whole)), 150)]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
        for contents in (whole[:at], flipped):
            path.write_bytes(contents)
            with pytest.raises(InputError, match=r"empty|truncated|damaged|not a capture"):
                Capture(path)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [2**40]},
        {"shape": [2**30], "strides": [0]},
        {"strides": [-1]},
        {"position": 2**50},
        {"dtype": "object"},
        {"held": 2},
        {"view": None},
        {"view": [0]},
        {"view": [0, -1]},
        {"view": [0, 0, [1, 1]]},
        {"view": [0, 0, [2**60]]},
        {"shape": [2**29], "held": 0, "position": None},
        {"shape": [900], "held": 800},
    ],
)
def test_a_forged_tensor_is_refused_before_it_is_loaded(tmp_path, change):
    def forged(fields):
        summary = {"versions": {}, "devices": {}, "skipped": {}, "notes": [], "stopped": ""}
        writer = Writer(tmp_path / "forged.fpsim", summary)
        position = writer.add_data(memoryview(bytes(8)))
        tensor = {"kind": "tensor", "dtype": "float32", "shape": [2], "strides": [1], "device": "cpu", "source": None}
        tensor |= {"position": position, "view": [0, 0]}
        place = {"module": "", "module_type": "", "phase": "forward", "step": 0}
        values = {"args": [tensor | fields], "kwargs": {}, "outputs": [], "mutated": {}}
        writer.add_json(layout.OPERATION, {"op": "aten.neg.default", **place, **values})
        writer.commit(finished=True)
        writer.close()
        return tmp_path / "forged.fpsim"

    assert len(Capture(forged({}))) == 1
    with pytest.raises(InputError, match="damaged"):
        Capture(forged(change))


@pytest.mark.parametrize("name", ["gpt", "resnet", "lstm", "encoder"])
def test_capturing_changes_no_bit(torch, models, tmp_path, name):
    def results():
        model, x = models.build(name)
        torch.manual_seed(1)
        models.train_step(model, torch.dropout(x, 0.1, True) if x.is_floating_point() else x, models.adam(model))
        with torch.no_grad():
            return [model.eval()(x), *model.state_dict().values(), torch.rand(3)]

    plain = results()
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        captured = results()
    assert all(torch.equal(a, b) for a, b in zip(plain, captured, strict=True))


@pytest.mark.slow
def test_memory_does_not_grow_with_steps(models, tmp_path):
    model, x = models.build("lstm")
    optimizer, used = models.adam(model), []
    tracemalloc.start()
    try:
        with fpsim.torch.capture(tmp_path / "run.fpsim", model):
            for _ in range(40):
                models.train_step(model, x, optimizer)
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    step_bytes = os.path.getsize(tmp_path / "run.fpsim") / 40
    assert min(used[-10:]) - min(used[15:25]) < step_bytes


def test_a_script_runs_as_it_would_alone(script, capsys):
    assert run(["capture", "-o", "out.fpsim", script(), "--steps", "9", "-o"]) == 0
    assert capsys.readouterr().out == "['--steps', '9', '-o']\n"
    capture = Capture("out.fpsim")
    assert capture.finished and {record.step for record in capture} == {0, 1, 2}
    assert {("0", "forward"), ("1", "backward"), ("0", "optimizer")} <= {(r.module, r.phase) for r in capture}


def test_limits_are_kept_and_noted(script):
    assert run(["capture", "--step", "1", "--module", "1", script()]) == 0
    capture = Capture("run.fpsim")
    assert {(record.step, record.module) for record in capture} == {(1, "1")} and len(capture.skipped) == 2
    with pytest.warns(UserWarning, match="limit"):
        assert run(["capture", "--max-bytes", "4KB", script()]) == 0
    assert "past the size limit of 4,000 bytes" in Capture("run.fpsim").skipped


@pytest.mark.parametrize(("ending", "status", "said"), [("1 / 0", 1, "ZeroDivisionError"), ("sys.exit(7)", 7, "")])
def test_a_failed_script_keeps_its_status_and_its_capture(script, capsys, ending, status, said):
    assert run(["capture", script(ending)]) == status
    errors = capsys.readouterr().err
    assert said in errors and "runpy" not in errors
    capture = Capture("run.fpsim")
    assert not capture.finished and len(capture) > 10


@pytest.mark.slow
def test_a_killed_script_leaves_a_capture_that_is_not_called_passed(script):
    command = [sys.executable, "-m", "fpsim", "capture", script("os.kill(os.getpid(), 9)")]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(SAMPLE.parents[2])}, check=False).returncode
    assert "killed" in Capture("run.fpsim").stopped
    assert fpsim.torch.audit("run.fpsim").verdict == "undecided"


@pytest.mark.parametrize(
    "line",
    [
        *("absent.py", "broken.py", "idle.py", "--steps 0 train.py", "--max-bytes big train.py"),
        *("-o train.py train.py", "-o model.py train.py", "-o no/x train.py", "-o new.fpsim broken.py"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(script, capsys, line):
    script()
    Path("model.py").write_text("x = 1")
    Path("broken.py").write_text("import torch\ndef (:")
    Path("idle.py").write_text("import torch")
    shutil.copy(SAMPLE, "run.fpsim")
    assert run(["capture", *line.split()]) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert Path("run.fpsim").read_bytes() == SAMPLE.read_bytes() and Path("train.py").read_text() == SCRIPT
    assert Path("model.py").read_text() == "x = 1" and len(os.listdir()) == 5


def test_python_refuses_another_kind_of_file_and_keeps_an_earlier_capture(torch, tmp_path):
    (source := tmp_path / "model.py").write_text("x = 1")
    with pytest.raises(InputError, match="is not a capture"), fpsim.torch.capture(source):
        pytest.fail("the block ran")
    shutil.copy(SAMPLE, path := tmp_path / "run.fpsim")
    with pytest.raises(InputError, match="no operations"), fpsim.torch.capture(path):
        pass
    with pytest.raises(KeyError), fpsim.torch.capture(path):
        raise KeyError
    assert source.read_text() == "x = 1" and path.read_bytes() == SAMPLE.read_bytes()


def test_a_run_that_breaks_off_keeps_the_earlier_capture_too(script):
    assert run(["capture", script()]) == 0
    good = Path("run.fpsim").read_bytes()
    with pytest.warns(UserWarning, match=r"kept as run\.fpsim\.1"):
        assert run(["capture", script("1 / 0")]) == 1
    assert run(["capture", script("torch.ones(1); 1 / 0")]) == 1 and not Capture("run.fpsim").finished
    assert run(["capture", script()]) == 0 and Capture("run.fpsim").finished
    assert Path("run.fpsim.1").read_bytes() == good and sorted(os.listdir()) == ["run.fpsim", "run.fpsim.1", "train.py"]


@pytest.mark.slow
@pytest.mark.parametrize("room", [100, 4000])
def test_a_full_disk_is_a_failure_that_loses_nothing(script, room):
    """A limit on the size of files stands in for the disk. The system fails the write in the same way."""
    resource = pytest.importorskip("resource")
    shutil.copy(SAMPLE, "run.fpsim")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "fpsim", "capture", script()],
        env={**os.environ, "PYTHONPATH": str(SAMPLE.parents[2])},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "cannot write" in done.stderr
    assert SAMPLE.read_bytes() in [path.read_bytes() for path in Path().glob("run.fpsim*")]


def test_a_script_that_ends_before_its_model_runs_keeps_the_earlier_capture(script):
    shutil.copy(SAMPLE, "run.fpsim")
    Path("usage.py").write_text("import torch\nMEAN = torch.ones(3) * 255")
    with pytest.warns(UserWarning, match="no call of a module"):
        assert run(["capture", "usage.py"]) == 0
    assert Path("run.fpsim.1").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize(
    "load",
    [
        "torch.from_dlpack(a).float()",
        "torch.frombuffer(a, dtype=torch.float32).view(-1, 4).clone()",
        "torch.empty(50, 4).copy_(torch.from_numpy(a))",
        "copy.deepcopy(torch.from_numpy(a))",
        "torch.tensor(a).share_memory_()",
    ],
)
def test_a_script_may_load_its_data_in_any_way(script, load):
    np.save("data.npy", data := np.random.default_rng(0).uniform(10, 11, (50, 4)).astype(np.float32))
    Path("load.py").write_text(f"import copy, numpy, torch\na = numpy.load('data.npy')\n{load}[:2] * 2")
    assert run(["capture", "load.py"]) == 0
    contents = Path("run.fpsim").read_bytes()
    assert [value for value in data.ravel() if value.tobytes() in contents] == list(data[:2].ravel())


CASTS = """
import numpy, torch
class Cast(torch.nn.Module):
    def forward(self, x):
        return torch.empty(2, 3).copy_(x.T.contiguous().T.half()).clone()
model = torch.nn.Sequential(torch.nn.Linear(3, 3), Cast())
data = torch.from_numpy(numpy.ones((2, 3))).float()
model(data)
"""


def test_a_selection_keeps_the_copies_of_results_that_it_left_out(script):
    Path("casts.py").write_text(CASTS)
    assert run(["capture", "-o", "all.fpsim", "casts.py"]) == run(["capture", "--module", "1", "casts.py"]) == 0
    wanted = ["aten.clone.default", "aten._to_copy.default", "aten.copy_.default", "aten.clone.default"]
    wanted.insert(0, "fpsim.settings")
    assert [record.op for record in Capture("all.fpsim") if record.module == "1"] == wanted
    assert not any(record.op == "aten._to_copy.default" for record in Capture("all.fpsim") if not record.module)
    assert [record.op for record in Capture("run.fpsim")] == wanted


@pytest.mark.parametrize("loaded", [False, True])
def test_a_copy_onto_its_own_source_is_saved_before_it_runs(torch, tmp_path, loaded):
    with fpsim.torch.capture(path := tmp_path / "run.fpsim"):
        x = torch.tensor([3.5, 4.5]) if loaded else torch.arange(3.5, 5)
        x.view(torch.int32).copy_(x)
    assert list(Capture(path))[-1].args[1].numpy().tolist() == [3.5, 4.5]
    assert fpsim.torch.audit(path).verdict == "rounding"


def test_a_cast_of_a_sparse_tensor_is_counted_as_left_out(torch, tmp_path):
    x = torch.eye(2).to_sparse()
    with fpsim.torch.capture(path := tmp_path / "run.fpsim"):
        x.half(), torch.ones(2)
    assert "sparse" in fpsim.torch.audit(path).incomplete


def test_an_extensions_op_is_not_taken_for_its_namesake(torch, tmp_path):
    x = torch.ones(2)
    with torch.library._scoped_library("mine", "DEF") as library:
        for name in ("copy_", "empty"):
            library.define(f"{name}(Tensor(a!) x) -> Tensor(a!)")
            library.impl(name, lambda x: x.add_(1), "CPU")
        with fpsim.torch.capture(path := tmp_path / "run.fpsim"):
            torch.ops.mine.empty(torch.ops.mine.copy_(x))
    assert [record.args[0].numpy()[0] for record in Capture(path)] == [1, 2]


def test_the_suggested_command_keeps_a_name_as_text(script, capsys):
    name = "a b,'\"$(touch x)`touch y`.fpsim"
    assert run(["capture", "-o", name, script()]) == 0
    assert shlex.split(capsys.readouterr().err.partition("Next: ")[2]) == ["fpsim", "audit", name]
