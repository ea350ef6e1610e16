"""PyTorch's optimisers, gradient scaler and clipping under `reproducible`: one set of bits in all their forms."""

# ruff: noqa: E402

import inspect
import math

import pytest

torch = pytest.importorskip("torch")

from torch import optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from fpsim.torch import reproducible
from tests.pytorch.reproducing.op_cases import WAYS, against_the_adversary, bits

# SparseAdam takes only sparse gradients, which are refused.
NAMES = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
]
OPTIONS = {"weight_decay": 0.1, "momentum": 0.9, "amsgrad": True, "centered": True, "lr_decay": 0.1, "max_iter": 2}
# Muon works in bfloat16, whatever its parameters are.
TOLERANCES = {"Muon": 2e-3}
START = [torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in ((5, 7), (3, 2))]


def parameters_of(name):
    return inspect.signature(getattr(optim, name)).parameters


def forms_of(name):
    forms = [{"foreach": False}, {"foreach": True}, {"fused": True}]
    return [form for form in forms if form.keys() <= parameters_of(name).keys()] or [{}]


def started(name, form, dtype=torch.float32):
    weights = [x.to(dtype, copy=True).requires_grad_() for x in START]
    options = {key: value for key, value in OPTIONS.items() if key in parameters_of(name)}
    return weights, getattr(optim, name)(weights, lr=0.02, **options, **form)


def loss_of(weights):
    return sum((w * w * (w * w - w + 1)).sum() for w in weights)


def trained(name, form, dtype=torch.float32):
    """Seven steps, since RAdam changes its formula at the sixth."""
    weights, optimiser = started(name, form, dtype)

    def closure():
        optimiser.zero_grad()
        loss = loss_of(weights)
        loss.backward()
        return loss

    for _ in range(7):
        optimiser.step(closure)
    return weights


@pytest.mark.slow
def test_every_form_of_every_optimiser_gives_one_set_of_bits_near_float64():
    with reproducible():
        results = {name: [trained(name, form) for form in forms_of(name)] for name in NAMES}
    with against_the_adversary():
        for name in NAMES:
            results[name].append(trained(name, forms_of(name)[-1]))
    for name, (first, *others) in results.items():
        assert all(bits(other) == bits(first) for other in others), name
        answers, tolerance = trained(name, forms_of(name)[0], torch.float64), TOLERANCES.get(name, 2e-6)
        for result, answer, start in zip(first, answers, START, strict=True):
            assert (result - answer).abs().max() < tolerance < (result - start).abs().max() / 10, name


def trained_with_a_scaler(name, form, dtype=torch.float32):
    """The second step overflows, and is skipped."""
    weights, optimiser = started(name, form, dtype)
    scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
    for factor in (1, math.inf, 1, 1, 1):
        optimiser.zero_grad()
        scaler.scale(loss_of(weights) * factor).backward()
        scaler.step(optimiser)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**16, 2**15, 2**15, 2**16, 2**16]
    return weights


@pytest.mark.parametrize("name", [name for name in NAMES if "fused" in parameters_of(name)])
def test_a_gradient_scaler_gives_one_set_of_bits(name):
    with reproducible():
        first, *others = (trained_with_a_scaler(name, form) for form in forms_of(name))
    assert all(bits(other) == bits(first) for other in others)
    torch.testing.assert_close(first, trained_with_a_scaler(name, {}, torch.float64), check_dtype=False)


def clipped(foreach, dtype=torch.float32):
    results = []
    for clip, *limits in ((clip_grad_norm_, 0.7), (clip_grad_norm_, 0.7, math.inf), (clip_grad_value_, 0.7)):
        weights = [x.to(dtype, copy=True).requires_grad_() for x in START]
        loss_of(weights).backward()
        results += [clip(weights, *limits, foreach=foreach), *(w.grad for w in weights)]
    return results


def test_clipping_gives_one_set_of_bits():
    results = []
    for way in WAYS:
        with way():
            results += [clipped(foreach) for foreach in (False, True)]
    assert all(bits(each) == bits(results[0]) for each in results)
    torch.testing.assert_close(results[0], clipped(False, torch.float64), check_dtype=False)


def test_pytorchs_own_forms_come_back():
    before = bits(trained("NAdam", {"foreach": True}))
    with reproducible():
        assert bits(trained("NAdam", {"foreach": True})) != before
    assert bits(trained("NAdam", {"foreach": True})) == before
