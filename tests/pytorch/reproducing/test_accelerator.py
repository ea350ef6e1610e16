"""The mode gives the CPU's bits on a stand-in for a GPU. That cannot be removed again, so it gets its own process."""

# ruff: noqa: E402

import json
import os
import runpy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
if not hasattr(torch._C, "_acc"):
    pytest.skip("this PyTorch has no backends in Python", allow_module_level=True)

from torch import nn
from torch.utils.checkpoint import checkpoint

from fpsim.torch import reproducible
from fpsim.torch.reproducing import mode, trainings
from fpsim.torch.reproducing.composites import autocast
from fpsim.torch.reproducing.digests import digest
from tests.pytorch.reproducing import accelerator

pytestmark = pytest.mark.slow
KINDS = "like CUDA", "like MPS"
OPTIMISERS = "SGD Adam AdamW NAdam RAdam Adamax RMSprop Adagrad Adadelta ASGD Rprop Adafactor"
# Their many rounds take seconds on the stand-in, and the gamma draws that they are made of are kept.
LEFT_OUT = "poisson", "binomial"


def network(device):
    layers = nn.Linear(6, 8), nn.Tanh(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(), nn.SiLU(), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(device), torch.randn(5, 6, device=device, requires_grad=True)


def gradient_penalty(device):
    model, x = network(device)
    (slope,) = torch.autograd.grad((y := model(x)).sum(), x, create_graph=True)
    return torch.autograd.grad(y.square().mean() + slope.square().sum(), list(model.parameters()))


def checkpointed(device):
    model, x = network(device)
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), [x, *model.parameters()])


def autocast_in_a_thread(device):
    (model, x), results = network(device), []
    thread = threading.Thread(target=lambda: results.append(torch.autocast(device.type)(model)(x)))
    thread.start()
    thread.join()
    return results


def autocast_turned_off_for_the_cpu(device):
    model, x = network(device)
    with torch.autocast(device.type):
        with torch.autocast("cpu", enabled=False):
            wide = model(x)
        narrow = model(x)
    return wide, narrow, model(x)


def at_nan_and_bounds(device):
    x = torch.tensor([-1, 0, 0.5, 6, torch.nan] * 5, device=device, requires_grad=True)
    ys = [f(x) for f in (nn.ReLU(), nn.ReLU6(), nn.Threshold(0.5, 2), nn.Hardshrink(), nn.Softshrink())]
    return *ys, x.sign(), *(torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in ys)


def sorted_integers(device):
    x = torch.randint(4, (3, 9), device=device) + 2**40
    return *x.sort(descending=True), *x.topk(2), *x.unique(return_counts=True), torch.randperm(9, device=device)


def with_the_hosts_tensors(device):
    """Scalars, indices and a generator on the CPU, and copies that change both the type and the device."""
    x, rows, scalar = torch.randn(4, 5, device=device), torch.tensor([1, 3, 1]), torch.tensor(0.3, dtype=torch.float64)
    added, written = x.clone().index_put_((rows,), torch.tensor(0.7), True), x.clone()
    written[rows] = x[:3]
    drawn = torch.randn(3, device=device, generator=torch.Generator().manual_seed(1))
    there = x.to("cpu", torch.float64).exp()
    back = there.to(device, torch.bfloat16, non_blocking=True), x.clone().copy_(there)
    return x / scalar, scalar - x, x > scalar, x.maximum(scalar), added, written, drawn, *back


def optimised(name, device):
    weight = torch.randn(3, 4, device=device, requires_grad=True)
    optimiser = getattr(torch.optim, name)([weight], 0.1)
    for _ in range(2):
        weight.grad = torch.randn_like(weight)
        nn.utils.clip_grad_norm_([weight], 1.0)
        optimiser.step()
    return [weight]


PROGRAMS = {
    **{f.__name__: f for f in (gradient_penalty, checkpointed, autocast_in_a_thread, autocast_turned_off_for_the_cpu)},
    **{f.__name__: f for f in (at_nan_and_bounds, sorted_integers, with_the_hosts_tensors)},
    **{name: partial(optimised, name) for name in OPTIMISERS.split()},
}


def outcome(name, program, device):
    print(name, file=sys.stderr)  # An error in a backward pass aborts a process that has a backend in Python.
    torch.manual_seed(0)
    results = program()
    return digest(results) if results and all(x.device.type == device.type for x in results) else None


def outcomes(device, share):
    """Digests by name. A share of the trainings and op cases runs. The cases make tensors on a default device."""
    with reproducible():
        found = {name: outcome(name, partial(program, device), device) for name, program in PROGRAMS.items()}
        with device:
            cases = runpy.run_module("tests.pytorch.reproducing.op_cases")
            programs = {
                **{name: lambda n=name: cases["with_gradients"](*cases["prepared"](n)) for name in cases["CASES"]},
                **{name: lambda f=f: cases["tensors"](f(torch.rand(4, 5))) for name, f in cases["DRAWS"].items()},
            }
            names = [name for name in programs if name not in LEFT_OUT][share]
            found |= {name: outcome(name, programs[name], device) for name in names}
    names = list(trainings.TRAININGS)[share]
    return found | {name: trainings.train_reproducibly(name, device.type, float64=True) for name in names}


def errors(device):
    x, found = torch.ones(3, device=device), []
    for mistake in (lambda: x + torch.ones(3), lambda: x.gather(0, torch.tensor([0])), x.numpy, x.double):
        try:
            mistake()
        except (RuntimeError, TypeError) as error:
            found.append(type(error).__name__)
    return found


def main():
    device = accelerator.install()
    # The mode has autocast's list only for the kinds of device that it names.
    autocast._KEYS[device.type] = "AutocastPrivateUse1"
    setattr(torch._C.DispatchKey, f"Autocast{device.type.upper()}", torch._C.DispatchKey.AutocastPrivateUse1)
    report = {"cpu": outcomes(torch.device("cpu"), slice(None))}
    for start, kind in enumerate(KINDS):
        accelerator.State.is_like_mps = kind == "like MPS"
        with mock.patch.dict(mode._TESTED, clear=True):
            report[kind] = outcomes(device, slice(start, None, len(KINDS)))
    print(json.dumps(report | {"errors": errors(device)}))


def test_results_stay_on_a_strict_device_and_have_the_cpus_bits():
    command = [sys.executable, "-W", "ignore", "-m", __name__]
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    run = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert run.returncode == 0, run.stderr[-3000:]
    report = json.loads(run.stdout)
    for kind in KINDS:
        assert len(report[kind]) > 140
        assert not [(kind, name) for name, own in report[kind].items() if own is None or own != report["cpu"][name]]
    assert report["errors"] == ["RuntimeError", "RuntimeError", "TypeError", "TypeError"]


if __name__ == "__main__":
    main()
