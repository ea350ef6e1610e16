"""Integers, booleans, infinities and NaN in lowered ops, against PyTorch's own kernels: simulated, and audited."""

# ruff: noqa: E402

import math
from contextlib import suppress

import pytest

import fpsim

torch = pytest.importorskip("torch")

from torch.nn import functional as F

from fpsim.torch import simulate
from fpsim.torch.audits.chunks import Chunk
from fpsim.torch.audits.one_call import judge_chunk
from fpsim.torch.lowering import lower
from fpsim.torch.schemas import tensors_in
from tests.oracles import normal_tensor as normal
from tests.pytorch.test_lowering import CASES, HIDDEN, IMAGE, Calls, alarms, encoder, module, parts_of

INF, NAN = math.inf, math.nan


def verdict(tmp_path, function):
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        function()
    return fpsim.torch.audit(tmp_path / "run.fpsim").verdict


def assert_same(got, wanted, tolerance=0.0):
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


# Integers

WHOLE = torch.arange(16).reshape(4, 4) * 2**17 + 1
INTEGER_WORK = {
    "linear": lambda a: F.linear(a, a, a[0]),
    "convolutions": lambda a: (F.conv1d(a, a[..., None], a[0]), F.conv_transpose2d(a[None], a[None, None])),
    "added": lambda a: (a.addmm(a, a, alpha=2), a[None].baddbmm(a[None], a[None], beta=3), a[0].addmv(a, a[0])),
    "float factor": lambda a: (a.addmm(a, a, alpha=2.0), a.addcmul(a, a, value=3.0)),
    "vectors": lambda a: (a.addr(a[0], a[1]), a @ a[0], a[0].vdot(a[1]), a[0].outer(a[1])),
    "reductions": lambda a: (a.cumprod(1), (a * a).nansum(), (a * a).trace(), torch.einsum("ij,kj", a, a)),
    "pooling": lambda a: F.avg_pool2d((a * a)[None], 2),
    "lists": lambda a: (torch._foreach_mul([a, a * a], 3), torch._foreach_add([a * a, a / 4], 1)[0]),
    "booleans": lambda a: (torch.addr(a > 1, a[0] > 1, a[1] > 1), (a > 1).cumprod(0), (a > 1) * True),
}


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", INTEGER_WORK)
def test_integer_work_is_exact(name, context):
    with context(), simulate():
        got = INTEGER_WORK[name](WHOLE)
    assert_same(got, INTEGER_WORK[name](WHOLE))


def test_the_audit_holds_integer_work_to_its_one_answer(tmp_path):
    def work():
        return [function(WHOLE) for name, function in INTEGER_WORK.items() if name != "lists"]

    assert verdict(tmp_path, work) == "rounding"
    with Calls() as mode:
        work()
    assert {lower(op, *before).kind for op, before, _ in mode.calls} == {"exact"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_integers_beside_floats_are_cast_as_pytorch_casts_them(dtype):
    x, n = normal(4, 4, dtype=dtype), torch.tensor([2049, -3, 2**11 + 3, 7])

    def work():
        return x.addr(n, x[0]), x * n, (x * 0 - 1) ** n, x + (n > 0), F.mse_loss(n % 5, x[0]), n / 7, n * 0.5, n.sin()

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(dtype, torch.float32))
    try:
        with simulate(tf32=False):
            got = work()
        with Calls() as mode:
            wanted = work()
        assert not list(alarms(mode.calls))
    finally:
        torch.set_default_dtype(before)
    assert_same(got, wanted, 4 * torch.finfo(dtype).eps)


# Infinities and NaN


def test_no_made_up_zero_meets_an_infinity(tmp_path):
    c, factor = torch.tensor([[1.0, 2.0]]), torch.full((2, 2), INF)

    def work():
        return F.conv_transpose1d(torch.ones(1, 2), torch.tensor([[[1, INF]]]), stride=2), c.addmm(
            factor[:1], factor, alpha=0
        )

    with simulate():
        assert [y.tolist() for y in work()] == [[[1, INF, 1, INF]], [[1, 2]]]
    assert verdict(tmp_path, work) == "rounding"


LONG = (1, 2, 40, 4)
ALL_HIDDEN = HIDDEN | torch.tensor([[True], [False]])
SPECIAL_CASES = {
    "zero factors": (
        lambda c, a: (c.addmm(a, a, alpha=0), c.addmm(a, a, beta=0), c.addr(a[0], a[0], alpha=0)),
        (3, 3),
        (3, 3),
    ),
    "zero scalars": (lambda x, y: (x.add(y, alpha=0), x.lerp(y, 0), x**0, x.xlogy(y), (x * 0).xlogy(y)), (9,), (9,)),
    "roots": (lambda x: (x**0.5, x**-0.5, x.hypot(x * 0), x.norm(0)), (9,)),
    "strided": (
        lambda x, w: (F.conv2d(x, w, None, 3, 1), F.conv_transpose2d(x, w, None, 3, 1, 2)),
        IMAGE,
        (4, 4, 2, 2),
    ),
    "long causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), LONG, LONG, LONG),
    "on the inputs": (
        lambda x: [F.interpolate(x, size, mode=mode) for size in ((7, 6), (21, 6)) for mode in ("bilinear", "bicubic")],
        IMAGE,
    ),
    "cropped": (lambda x: (F.pad(x, (-1, 2, 1, -2), "reflect"), F.pad(x, (-1, 2, 1, -2), "replicate")), IMAGE),
    "no key": (module(encoder, lambda f, x: f(x, src_key_padding_mask=ALL_HIDDEN), train=False), (2, 5, 8)),
}
# These differ from the CPU's kernels only in which of the elements that cannot be trusted are NaN.
REARRANGED = {
    "layer norm",
    "group norm",
    "frozen batch norm",
    "var_mean",
    "weight norm",
    "long causal",
    "on the inputs",
    "no key",
    "elu",
    "hardswish",
}
SWEPT = [
    *SPECIAL_CASES,
    *sorted(REARRANGED - SPECIAL_CASES.keys()),
    "conv1d",
    "conv2d",
    "transposed",
    "avg pool",
    "max pool",
    "cross entropy",
    "index add",
]


def spoiled_runs(case):
    """Functions that run the case forward and backward, each with one special value in an input or the gradient."""
    function, *shapes = (CASES | SPECIAL_CASES)[case]
    for at in range(len(shapes) + 1):
        for value in (INF, NAN) if at % 2 else (-INF, NAN):

            def made(shape, seed, at=at, value=value):
                x = normal(*shape, seed=seed) if shape else torch.ones(())
                if seed == at:
                    x.view(-1)[-1 if at % 2 else 0] = value
                return x

            def run(made=made):
                torch.manual_seed(0)
                inputs = [made(shape, seed).requires_grad_() for seed, shape in enumerate(shapes)]
                outputs = tensors_in(function(*inputs))
                with suppress(RuntimeError):  # Some of the cases have no gradient.
                    torch.autograd.backward(outputs, [made(y.shape, len(shapes)) for y in outputs])
                return [y.detach() for y in outputs] + [x.grad for x in inputs if x.grad is not None]

            yield run


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in SWEPT if case not in REARRANGED])
def test_simulated_special_values_are_the_plain_kernels(case, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for run in spoiled_runs(case):
        with simulate(tf32=False):
            got = run()
        assert_same(got, run(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", SWEPT)
def test_every_kernels_special_values_are_rounding(case, monkeypatch):
    for run in spoiled_runs(case):
        for onednn in (True, False) if "conv" in case or case == "strided" else (True,):
            monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
            with Calls() as mode:
                run()
            special = [call for call in mode.calls if not all(x.isfinite().all() for x in tensors_in(call[1][0]))]
            assert not list(alarms(special or mode.calls))


def judged_with(function, changes):
    """The verdict on the first result of the last program, with some of its elements changed."""
    with Calls() as mode:
        function()
    part, (got, *_) = list(parts_of(mode.calls))[-1]
    for at, value in changes.items():
        got[at] = value
    return judge_chunk(Chunk.whole(part, got), 0).kind


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "rounding"),
        ({(0, 0, 0): NAN}, "rounding"),  # As a kernel gives that multiplies by the gaps.
        ({(0, 0, 0): 7.0}, "not-rounding"),
        ({(0, 0, 1): 0.0}, "not-rounding"),
        ({(0, 0, 1): -INF}, "not-rounding"),
        ({(0, 1, 0): NAN}, "not-rounding"),  # This channel's filter is finite.
    ],
)
def test_a_fault_beside_an_infinity_is_still_found(changes, expected):
    weight = torch.tensor([[[1, INF], [1, 2]]])
    assert judged_with(lambda: F.conv_transpose1d(torch.ones(1, 1, 2), weight, stride=2), changes) == expected


def test_nan_from_finite_inputs_or_another_head_is_still_found():
    q, v = normal(1, 2, 4, 4), normal(1, 2, 4, 4, seed=1)
    v[0, 0, 3, 0] = INF
    mask = torch.full((4, 4), -INF).triu()
    assert (
        judged_with(lambda: F.scaled_dot_product_attention(q, q, v, is_causal=True), {(0, 1, 0, 0): NAN}) != "rounding"
    )
    assert judged_with(lambda: F.scaled_dot_product_attention(q, q, q, mask), {(0, 0, 0, 0): NAN}) != "rounding"
    assert judged_with(lambda: F.layer_norm(v, (4,)), {(0, 0, 0, 0): NAN}) != "rounding"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_cpus_half_transposed_convolution_is_rounding(dtype):
    x, weight = normal(*IMAGE, dtype=dtype), normal(4, 3, 3, 3, dtype=dtype)
    assert judged_with(lambda: F.conv_transpose2d(x, weight, stride=2), {}) == "rounding"
    assert judged_with(lambda: F.conv_transpose2d(x, weight, stride=2), {(1, 1, 4, 4): 30.0}) == "not-rounding"


def test_hypot_keeps_its_squares_in_range():
    x = torch.tensor([3e30, 3e-30, 0.0, 3e38, 1e-44])
    with simulate():
        got = x.hypot(x / 2)
    torch.testing.assert_close(got, x.hypot(x / 2), rtol=3e-7, atol=2e-45)
