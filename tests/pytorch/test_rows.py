"""A row against its batch: the first op whose bits depend on the batch, and what becomes of the top token."""

import pytest

import fpsim

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from tests import torch_models  # noqa: E402
from tests.pytorch.two_runs import Apply, compared, other_kernels, record  # noqa: E402


def by_batch_size(x):
    """A stand-in for a kernel that picks its order by the batch size. Both orders give 0.3 x without rounding."""
    return x * 0.3 if len(x) > 2 else x * 0.1 + x * 0.2


def mixed():
    return nn.Sequential(Apply(torch.abs), Apply(by_batch_size), nn.Linear(3, 5))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("rows", [slice(2, 3), slice(2, 4), [3, 0]], ids=str)
def test_the_first_op_that_depends_on_the_batch_is_named(tmp_path, rows, swap):
    runs = [
        record(tmp_path / name, build=mixed, shape=(4, 6, 3), rows=each)
        for name, each in (("a", slice(None)), ("b", rows))
    ]
    comparison = compared(*runs[:: -1 if swap else 1])
    found = comparison.difference
    assert (comparison.verdict, found.cause, found.module) == ("rounding", "batch", "1")
    assert comparison.top_tokens.changed == 0 and comparison.rows


@pytest.mark.slow
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_a_row_of_a_real_model_is_rounding(tmp_path, name):
    model, x = torch_models.build(name)
    with torch.no_grad(), fpsim.torch.capture(tmp_path / "a", model.eval()):
        model(x)
    with other_kernels(), fpsim.torch.capture(tmp_path / "b", model):
        model(x[1:])
    comparison = compared(tmp_path / "a", tmp_path / "b")
    assert (
        comparison.verdict == "rounding"
        and "part 1 of the first run's 2" in comparison.rows
        and comparison.final.size < 1e-5
    )


def test_an_op_that_mixes_rows_is_not_rounding(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    batch, row = (record(tmp_path / str(n), build=build, shape=(4, 6, 3), rows=slice(n)) for n in (4, 1))
    found = compared(batch, row).difference
    assert (found.verdict, found.cause, found.module) == ("not-rounding", "batch", "1")


@pytest.mark.slow
def test_accumulated_gradients_are_compared_with_the_whole_batchs(tmp_path):
    def in_halves(weight):
        def step(model, x, optimizer):
            optimizer.zero_grad()
            for half in x.chunk(2):
                (weight * model(half).square().mean()).backward()
            optimizer.step()

        return record(tmp_path / "b", steps=2, step=step)

    whole = record(tmp_path / "a", steps=2)
    assert compared(whole, in_halves(0.5)).verdict == "rounding"
    found = compared(in_halves(1.0), whole).difference
    assert (found.verdict, found.cause) == (
        "not-rounding",
        "batch",
    ) and "first run takes the batch in parts" in found.detail
    found = compared(whole, record(tmp_path / "b", steps=2, rows=slice(1))).difference
    assert (found.verdict, found.cause) == ("not-rounding", "inputs")


def test_what_is_done_with_a_rows_output_is_compared(tmp_path):
    model, x = torch_models.build("lstm")
    for name, rows, temperature in (("a", x, 2.0), ("b", x[1:], 2.0), ("c", x[1:], 3.0)):
        with fpsim.torch.capture(tmp_path / name, model):
            (model(rows) / temperature).sigmoid()
    assert [compared(tmp_path / "a", tmp_path / name).verdict for name in "bc"] == ["rounding", "not-rounding"]


def test_a_row_without_its_padding_is_compared(tmp_path):
    model, tokens = torch_models.build("gpt")
    for name, rows in (("batch", tokens), ("start", tokens[1:, :5]), ("end", tokens[1:, 3:])):
        with torch.no_grad(), fpsim.torch.capture(tmp_path / name, model):
            model(rows)
    start, end = (compared(tmp_path / "batch", tmp_path / name) for name in ("start", "end"))
    assert start.verdict == "rounding" and "positions 0 to 4 of 8" in start.rows and start.top_tokens.positions == 5
    # The model is causal and has no mask for padding, so it sees what is on a row's left.
    assert (end.verdict, end.difference.cause, end.difference.module) == ("not-rounding", "batch", "attention")


def test_other_data_is_not_taken_for_a_row(tmp_path):
    batch = record(tmp_path / "a", build=mixed, shape=(4, 6, 3))
    other = record(tmp_path / "b", build=mixed, shape=(4, 6, 3), rows=slice(1), change=lambda model, x: x.add_(1))
    assert compared(batch, other).difference.cause == "inputs"


def test_a_changed_top_token_is_reported_with_its_margin(tmp_path):
    """The two logits are equal without rounding, and only the first is computed in the batch's own way."""
    x = torch.rand(64, 1, generator=torch.Generator().manual_seed(0))
    model = Apply(lambda x: torch.cat([by_batch_size(x), x * 0.3], -1))
    row = next(i for i in range(len(x)) if model(x[i : i + 1]).argmax() != model(x)[i].argmax())
    for name, rows in (("a", x), ("b", x[row : row + 1])):
        with fpsim.torch.capture(tmp_path / name, model):
            logits = model(rows)[0]
    comparison = compared(tmp_path / "a", tmp_path / "b")
    top = comparison.top_tokens
    assert (top.changed, top.alone, top.in_batch, top.margin) == (1, 1, 0, float(logits[1] - logits[0]))
    assert "CHANGES" in str(comparison)
