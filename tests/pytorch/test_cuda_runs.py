"""What a correct CUDA kernel may give passes an audit, and a fault in the same op does not.

No GPU made these records. Each is a stand-in: CUDA's formula, restated here, in a record whose device is set to cuda.
"""

import pytest

import fpsim

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fpsim.torch.captures.records import Record  # noqa: E402

aten = torch.ops.aten
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Kernel(TorchDispatchMode):
    """Answers each op by a function of its arguments."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.function(*args, **(kwargs or {}))


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Audit one call of an op, as if `kernel` had computed it on `device`. A kernel may also be just its results."""
    torch.manual_seed(0)

    def run(op, kernel, *args, on="cuda:0", **kwargs):
        mode = Kernel(kernel if callable(kernel) else lambda *_, **__: kernel)
        with torch.no_grad(), mode, fpsim.torch.capture(tmp_path / "stand-in"):
            op(*args, **kwargs)
        monkeypatch.setattr(Record, "device", on)
        return fpsim.torch.audit(tmp_path / "stand-in")

    return run


@pytest.fixture
def verdict(audit):
    return lambda *args, **kwargs: audit(*args, **kwargs).verdict


@pytest.mark.parametrize(
    ("found_inf", "count", "after"), [(1.0, 1, (512.0, 0)), (0.0, 1, (1024.0, 2)), (0.0, 2, (2048.0, 0))]
)
def test_a_gradient_scalers_update(verdict, found_inf, count, after):
    def judged(new_scale, new_count):
        def kernel(scale, tracker, *_):
            tracker.fill_(new_count)
            return scale.fill_(new_scale)

        state = torch.tensor(1024.0), torch.tensor(count, dtype=torch.int32), torch.tensor(found_inf)
        return verdict(aten._amp_update_scale_.default, kernel, *state, 2.0, 0.5, 3)

    assert judged(*after) == "rounding"
    assert judged(after[0] * 2, after[1]) == judged(after[0], after[1] + 1) == "not-rounding"


@pytest.mark.slow
def test_a_step_under_a_gradient_scaler_passes(tmp_path):
    torch.manual_seed(0)
    model, scaler = torch.nn.Linear(4, 3), torch.amp.GradScaler("cpu")
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with fpsim.torch.capture(tmp_path / "run", model):
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        scaler.step(optimiser)
        scaler.update()
    assert fpsim.torch.audit(tmp_path / "run").verdict == "rounding"
