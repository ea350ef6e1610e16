"""A capture holds what the operations read, and nothing else of a data set."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import fpsim.torch  # noqa: E402
from benchmarks.corpus import torch_faults  # noqa: E402
from fpsim.torch.captures.reading import Capture  # noqa: E402

ROWS = torch.tensor([7, 2, -1, 7])
READS = {
    "rows": lambda x: x[:2],
    "every third row": lambda x: x[::3],
    "columns": lambda x: x[:, :2],
    "a column": lambda x: x[:, 1],
    "a broadcast column": lambda x: x[:, 1:2].expand(-1, 3),
    "a diagonal": lambda x: x.diagonal(),
    "windows": lambda x: x[:, 0].unfold(0, 3, 2),
    "a batch": lambda x: x[ROWS],
    "a batch of some columns": lambda x: x[:, :3][ROWS],
    "pairs": lambda x: x[ROWS, [0, 1, 2, 3]],
    "a mask": lambda x: x[torch.arange(40) < 3],
    "no rows": lambda x: x[ROWS[:0]],
    "index_select": lambda x: x.index_select(0, ROWS[:2]),
    "index_select into out": lambda x: torch.index_select(x, 0, ROWS[:2], out=torch.empty(2, 6)),
    "gather": lambda x: x.gather(0, ROWS[None, :2]),
    "take": lambda x: x.take(ROWS),
    "masked_select": lambda x: x.masked_select(torch.arange(6) == 1),
    "embedding": lambda x: torch.nn.functional.embedding(ROWS[:2], x),
    "new_zeros": lambda x: x.new_zeros(3),
    "ones_like": torch.ones_like,
    "type_as": lambda x: torch.ones(2, dtype=torch.float64).type_as(x),
    "to": lambda x: torch.ones(2, dtype=torch.float64).to(x),
}


def data_set(order="C"):
    return torch.from_numpy(np.random.default_rng(0).uniform(10, 11, (40, 6)).astype(np.float32, order=order))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_the_file_has_only_what_was_read(tmp_path, read, order, inference):
    x, path = data_set(order), tmp_path / "run.fpsim"
    with fpsim.torch.capture(path), torch.inference_mode(inference):
        read(x) * 2
    contents = path.read_bytes()
    saved = {float(value) for value in x.numpy().ravel() if value.tobytes() in contents}
    assert saved == set(read(x).flatten().tolist()) - {0, 1}
    assert fpsim.torch.audit(path).verdict == "rounding"


LOADS = {
    "tensor": torch.tensor,
    "a list": lambda a: torch.tensor(a.tolist()),
    "a cast": lambda a: torch.tensor(a.astype(np.float64), dtype=torch.float32),
    "from_numpy": lambda a: torch.from_numpy(a.astype(np.float64)).float().clone(),
    "a file": lambda a: torch.load("data.pt").T.contiguous().T,
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_loading_a_data_set_does_not_save_it(tmp_path, monkeypatch, load):
    monkeypatch.chdir(tmp_path)
    torch.save(data_set(), "data.pt")
    values = data_set().numpy()
    with fpsim.torch.capture("run.fpsim"):
        load(values)[:2] * 2
    contents = (tmp_path / "run.fpsim").read_bytes()
    assert [value for value in values.ravel() if value.tobytes() in contents] == list(values[:2].ravel())


def test_a_load_that_is_wrong_or_overflows_is_saved(tmp_path):
    def doubled(op, args, kwargs):
        return 2 * op(*args, **kwargs) if op is torch.ops.aten._to_copy.default else None

    with torch_faults.Planted(doubled), fpsim.torch.capture(tmp_path / "run.fpsim"):
        torch.tensor(np.ones(3)).neg()
    assert fpsim.torch.audit(tmp_path / "run.fpsim").verdict == "not-rounding"
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        torch.tensor(np.array([1e6])).half()
    assert "float16" in fpsim.torch.audit(tmp_path / "run.fpsim").overflow.cause


def test_a_view_keeps_its_strides_and_its_source(tmp_path):
    x = data_set()
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        x[:, :2].neg()
        y = x * 2
        y[:, 1:3].neg_()
        y[1:-1].neg()
    columns, _, changed, last = Capture(tmp_path / "run.fpsim")
    assert columns.args[0].strides == (6, 1) and torch.equal(columns.args[0].torch(), x[:, :2])
    assert last.args[0].source == changed.index and torch.equal(last.args[0].torch(), y[1:-1])


def test_a_data_set_may_be_larger_than_its_capture(tmp_path):
    x, path = torch.arange(2.0**25).view(-1, 4), tmp_path / "run.fpsim"
    with fpsim.torch.capture(path):
        x[ROWS] + x.new_ones(4)
    assert path.stat().st_size < 10_000 and fpsim.torch.audit(path).verdict == "rounding"


def test_a_wrong_gather_is_still_found(tmp_path):
    x = data_set()

    def next_rows(op, args, kwargs):
        return op(args[0], [args[1][0] + 1]) if op is torch.ops.aten.index.Tensor else None

    with torch_faults.Planted(next_rows), fpsim.torch.capture(tmp_path / "run.fpsim"):
        x[ROWS]
    assert fpsim.torch.audit(tmp_path / "run.fpsim").verdict == "not-rounding"


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: x, None), (torch.clone, None), (lambda x: x.add_(1), "inputs")]
)
def test_runs_are_compared_on_what_both_hold(tmp_path, change, cause):
    """A run that copies its data set to a device has all of it in its file."""
    first, second, x = tmp_path / "first.fpsim", tmp_path / "second.fpsim", data_set()
    with fpsim.torch.capture(first):
        x[ROWS] * 2
    if cause:
        x = change(x)
    with fpsim.torch.capture(second):
        (x if cause else change(x))[ROWS] * 2
    difference = fpsim.torch.audit(first, against=second).difference
    assert (difference and difference.cause) == cause
