"""A replay of a capture equals PyTorch's own float64 run, and follows views and writes through storages."""

import numpy as np
import pytest

import fpsim

torch = pytest.importorskip("torch")

from fpsim.torch.captures.reading import Capture  # noqa: E402
from fpsim.torch.captures.records import OUTPUT  # noqa: E402
from fpsim.torch.replay.memory import Memory, blank, widened  # noqa: E402
from fpsim.torch.replay.operations import inputs_of, replayed  # noqa: E402
from tests import torch_models  # noqa: E402
from tests.pytorch.two_runs import Apply, other_kernels  # noqa: E402


def replay(path):
    """The exact values of the last output, and whether any result was read as if it came from outside."""
    memory, changes = Memory(), []

    def outside(stored):
        changes.append(stored.view.storage in memory)
        return widened(stored), None

    for record in Capture(path):
        inputs = [memory.read(x, outside)[0] if is_read else blank(x) for x, is_read in inputs_of(record)]
        if record.op == OUTPUT:
            output = inputs[0]
        elif not record.is_mark:
            for result in replayed(record, inputs).results:
                memory.write(result.stored, widened(result.stored) if result.exact is None else result.exact, None)
    return output, any(changes)


@pytest.mark.slow
@pytest.mark.parametrize("name", torch_models.MODELS)
def test_a_replay_of_bfloat16_training_is_float64_training(tmp_path, name):
    def train(model, x):
        torch_models.train_step(model, x, torch_models.adam(model))
        return model(x)

    with other_kernels():
        model, x = torch_models.build(name, torch.bfloat16)
        with fpsim.torch.capture(tmp_path / "a", model):
            train(model, x)
        model, x = torch_models.build(name, torch.bfloat16)
        right = train(model.double(), x.double() if x.is_floating_point() else x).detach().numpy()
    exact, changed = replay(tmp_path / "a")
    assert not changed and np.allclose(exact, right, rtol=1e-9, atol=1e-11)


def test_parts_of_a_storage_are_followed(tmp_path):
    def in_parts(x):
        out = x.new_empty(40, 200)
        for row in reversed(range(len(out))):
            out[row] = x / (row + 3)
        out[::3, 1::2].sigmoid_()
        return out[:, 7] + out.t()[150]

    x = torch.randn(200, generator=torch.Generator().manual_seed(0))
    with fpsim.torch.capture(tmp_path / "a"):
        Apply(in_parts)(x)
    exact, changed = replay(tmp_path / "a")
    assert not changed and np.allclose(exact, in_parts(x.double()), rtol=1e-14, atol=0)


def test_a_write_through_numpy_replaces_only_its_elements(tmp_path):
    def patched(x):
        y = x / 3
        y.numpy()[1] = 5
        return y + 1

    with fpsim.torch.capture(tmp_path / "a"):
        Apply(patched)(torch.ones(3))
    exact, changed = replay(tmp_path / "a")
    assert changed and exact.tolist() == [1 / 3 + 1, 6, 1 / 3 + 1]
