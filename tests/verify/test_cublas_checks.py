"""The check of cuBLAS's splits, run on stand-ins. No output here is a GPU's."""

import numpy as np
import pytest

import fpsim
from fpsim.ieee.formats import as_format
from fpsim.report.verification import verification_text
from fpsim.verify import verification, worker_process
from fpsim.verify.backends.libraries import NumPyBackend, TorchBackend
from fpsim.verify.checks import cublas
from fpsim.verify.suite import Entry

GPU = {"name": "a stand-in", "capability": 90, "sms": 132, "threads_per_sm": 2048}
CASE = {"storage": "binary16", "output": "binary16", "shape": [33, 403, 20]}


def verified(order, monkeypatch, tmp_path, capability=90):
    class StandIn(NumPyBackend):
        """The simulator in one order, standing in for CuPy."""

        def __init__(self):
            self.version, self.name, self.gpu = "0", "cupy", GPU | {"capability": capability}

        def product(self, op, a, b, *, storage):
            return fpsim.matmul(a, b, order=order, storage=storage, result_format=storage).value

    monkeypatch.setattr(verification, "SUITE", {"cupy": [Entry("splits", "cublas-splits", [CASE])]})
    monkeypatch.setattr(worker_process, "BACKENDS", {"cupy": StandIn})
    monkeypatch.setattr(verification, "REFERENCE_CHECKS", {})
    live = verification.verify(record=tmp_path / "stand-in.json")
    assert verification.replay(tmp_path / "stand-in.json").outcomes == live.outcomes
    return live


@pytest.mark.parametrize(
    "options", ["splits=3,merge=running,tile_depth=32", "splits=4,merge=partials", "splits=4,merge=wide", "splits=1"]
)
def test_the_split_that_gives_a_product_is_reported(options, monkeypatch, tmp_path):
    live = verified(f"tensor-core:{options}", monkeypatch, tmp_path)
    assert live.passed and f"33x403x20 is tensor-core:{options}" in " ".join(verification_text(live).split())


@pytest.mark.parametrize("order", ["sequential", "tensor-core:splits=3,merge=running,fraction_bits=20"])
def test_a_product_that_no_split_gives_fails(order, monkeypatch, tmp_path):
    (outcome,) = verified(order, monkeypatch, tmp_path).outcomes
    assert outcome.status == "fail" and "none of the" in outcome.detail


def test_a_gpu_with_no_tensor_cores_is_not_run(monkeypatch, tmp_path):
    (outcome,) = verified("sequential", monkeypatch, tmp_path, capability=61).outcomes
    assert outcome.status == "not run"


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "output"), [("bfloat16", "bfloat16"), ("e4m3", "bfloat16")])
def test_pytorch_takes_the_calls_on_a_cpu(storage, output):
    pytest.importorskip("torch")
    backend = TorchBackend()
    backend.device = "cpu"
    a, b = cublas.matrices({"storage": storage, "shape": [16, 64, 32]})
    product = backend.matrix_product(a, b, as_format(storage), as_format(output))
    np.testing.assert_allclose(product, a.astype(float) @ b, rtol=0.01, atol=1e-3)
