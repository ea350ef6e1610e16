"""The screen and the workers make an audit quicker, and change none of its verdicts."""

# ruff: noqa: E402

from dataclasses import replace

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import fpsim.torch
from benchmarks.corpus import torch_faults
from fpsim.torch.audits import chunks, one_call, whole_capture, workers
from tests.pytorch.test_audit import aten, normal
from tests.pytorch.test_lowering import CASES, calls_of, parts_of


def moved(got, roundings, everywhere):
    """`got` with errors of so many roundings of its largest value, in all its elements or in one."""
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], got.numel()))
    signs[1:] *= everywhere
    step = roundings * torch.finfo(got.dtype).eps * got.nan_to_num(0, 0, 0).abs().max().double()
    return (got.double() + step * signs.reshape(got.shape)).to(got.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@np.errstate(all="ignore")
def test_the_worst_result_that_the_screen_passes_is_rounding(dtype):
    screened = 0
    for number, case in enumerate(list(CASES)[dtype is torch.bfloat16 :: 2]):
        try:
            calls = calls_of(case, dtype, False)
        except (NotImplementedError, RuntimeError):  # The CPU has no such kernel for this type.
            continue
        for part, results in parts_of(calls):
            for which, got in enumerate(results):
                if got is None or not got.numel():
                    continue
                chunk = next(chunks.chunks(part, which, got.detach()))
                tried = (replace(chunk, got=moved(chunk.got, size, number % 2)) for size in (1024, 32, 8, 2, 0.5, 0))
                if worst := next((each for each in tried if one_call._passes_screen(each, which)), None):
                    screened += 1
                    assert any(each.verdict == "rounding" for _, each in one_call._attempts(worst, which)), case
    assert screened > 100


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """A capture with a wrong product, an overflow, an underflow and a draw, and its audit in one process."""
    a, b, path = normal(64, 16), normal(16, 64), tmp_path / "run.fpsim"
    wrong = torch_faults.Planted(lambda op, args, kwargs: op(*args, **kwargs) * (1.01 if op is aten.mm.default else 1))
    with wrong, fpsim.torch.capture(path):
        (a @ b).tanh().sum(), (a * 1e4).half().exp(), (a * 1e-8).half(), torch.rand(3)
    alone = fpsim.torch.audit(path)
    assert alone.verdict == "not-rounding" and alone.overflows and alone.underflows
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(workers, "WORKER_SECONDS", 1e-9)
    monkeypatch.setattr(workers, "_BATCH_SECONDS", 0)
    return path, alone


@pytest.mark.slow
def test_workers_give_the_same_audit(faulty, monkeypatch):
    path, alone = faulty
    monkeypatch.delattr(whole_capture, "judge_record")  # This process may judge nothing itself.
    shared = fpsim.torch.audit(path)
    assert (shared.to_dict(), str(shared)) == (alone.to_dict(), str(alone))


def test_what_a_dead_worker_was_sent_is_still_judged(faulty, monkeypatch):
    path, alone = faulty
    monkeypatch.setattr(workers, "_START", "raise SystemExit(9)")
    assert fpsim.torch.audit(path).to_dict() == alone.to_dict()
