"""Each op under `reproducible`: near native float64, forward and backward, and with the same bits by every way."""

# ruff: noqa: E402

import math
from functools import cache
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F

from fpsim.errors import NotReproducibleError
from fpsim.torch import reproducible
from fpsim.torch.reproducing import mode, programs
from fpsim.torch.reproducing.composites import COMPOSITES
from fpsim.torch.reproducing.rules import handlers
from fpsim.torch.reproducing.rules.table import DECOMPOSITIONS, FORMULAS, TENSOR_RULES
from fpsim.torch.schemas import FOREACH, base_name
from tests.pytorch.reproducing.op_cases import (
    CASES,
    CLASSES,
    DRAWS,
    SINGLE,
    WAYS,
    bits,
    outputs_of,
    prepared,
    with_gradients,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
# Opening a block costs more than a case does, so the cases go in groups.
GROUPS = [list(CASES)[start::6] for start in range(6)]
# PyTorch has the hard sigmoid's slope only in float32, and the trigamma function only to nine digits.
ROUGH_NATIVELY = "hardsigmoid", "digamma", "rarer functions"
by_group = pytest.mark.parametrize("group", range(len(GROUPS)))


@cache
def cases(group):
    return {name: prepared(name) for name in GROUPS[group]}


def each_case(group, run, *arguments, among=CASES):
    return {name: run(*case, *arguments) for name, case in cases(group).items() if name in among}


def differing(first, second):
    return [name for name in first if bits(first[name]) != bits(second[name])]


@cache
def plain_results(group):
    cases(group)
    with reproducible():
        return each_case(group, with_gradients)


def check_close(name, results, answers, tolerance):
    for number, (result, answer) in enumerate(zip(results, answers, strict=True)):
        scale = answer.double().nan_to_num(0, 0, 0).abs().max().clamp(min=1) if answer.numel() else 1
        # Whatever the data's type, a result may have a narrower one.
        close = max(tolerance, torch.finfo(result.dtype).eps * 2) if result.is_floating_point() else 0
        torch.testing.assert_close(
            *(result.double(), answer.double()),
            rtol=0,
            atol=float(close * scale),
            equal_nan=True,
            msg=lambda text, number=number: f"{name}, result {number}: {text}",
        )


@by_group
def test_float32_is_near_native_float64(group):
    answers, natives = each_case(group, with_gradients, torch.float64), each_case(group, with_gradients)
    for name, results in plain_results(group).items():
        assert [x.dtype for x in results] == [x.dtype for x in natives[name]], name
        check_close(name, results, answers[name], 4e-6)


@by_group
def test_float64_is_near_native_float64(group):
    answers = each_case(group, with_gradients, torch.float64)
    with reproducible():
        results = each_case(group, with_gradients, torch.float64)
    for name in results:
        check_close(name, results[name], answers[name], 1e-7 if name in ROUGH_NATIVELY else 1e-13)


@by_group
@pytest.mark.parametrize("way", WAYS[1:], ids=["without float64", "adversary"])
def test_every_way_gives_the_same_bits(way, group):
    plain = plain_results(group)
    with way():
        results = each_case(group, with_gradients)
    assert not differing(results, plain)


@by_group
def test_a_call_gives_the_same_bits_in_pieces(group):
    plain = plain_results(group)
    with reproducible(), mock.patch.object(programs, "piece_size", lambda device: 100):
        results = each_case(group, with_gradients)
    assert not differing(results, plain)


@by_group
def test_inference_mode_gives_the_same_bits(group):
    plain = plain_results(group)
    with reproducible(), torch.inference_mode():
        results = each_case(group, outputs_of)
    assert not differing(results, {name: plain[name][: len(results[name])] for name in results})


@by_group
def test_16_bit_results_are_float32_results_rounded_once(group):
    def both(function, inputs, dtype):
        narrow = outputs_of(function, inputs, dtype)
        wide = outputs_of(function, [x.to(dtype) for x in inputs])
        assert all(x.dtype == dtype for x, y in zip(narrow, wide, strict=True) if y.is_floating_point())
        # Adding zero turns -0 into +0.
        return [[(y.to(x.dtype) + 0) for x, y in zip(narrow, ys, strict=True)] for ys in (narrow, wide)]

    cases(group)
    for dtype in (torch.bfloat16, torch.float16):
        with reproducible():
            pairs = each_case(group, both, dtype, among=SINGLE)
        assert not [name for name, (narrow, wide) in pairs.items() if bits(narrow) != bits(wide)], dtype


def rule_name(op):
    name = op.name().removeprefix("aten::")
    return name if name in COMPOSITES else base_name(op)


def every_overload():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and FOREACH not in name:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def has_rule(op):
    """PyTorch takes its own composites apart, and an op with no rule is tried on integers."""
    if rule_name(op) not in COMPOSITES and torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    ):
        return False
    handler = handlers.handler_for(op)
    return handler is not None and handler.run is not handlers._on_integers


def test_every_rule_has_a_case():
    called = set()

    def spy(op):
        called.add(op)
        return handlers.handler_for(op)

    every = [prepared(name) for name in CASES]
    with mock.patch.object(mode, "handler_for", spy), reproducible():
        for case in every:
            with_gradients(*case)
            with torch.inference_mode():  # Only then do composites reach the mode.
                outputs_of(*case)
        for draw in DRAWS.values():
            draw(torch.rand(4, 5))
        with torch.inference_mode():
            F.dropout(torch.ones(3))
    reachable = {rule_name(op) for op in every_overload() if has_rule(op)}
    listed = {*FORMULAS, *TENSOR_RULES, *DECOMPOSITIONS, *handlers._EXPANDED, *handlers._DECOMPOSED}
    known = {name.removesuffix("_") for name in listed if hasattr(torch.ops.aten, name)} | set(COMPOSITES)
    assert not (reachable | known) - {rule_name(op) for op in called if op.namespace == "aten"}


def test_subnormal_inputs_give_the_same_bits_under_flush_to_zero():
    tiny = torch.finfo().tiny
    x = torch.tensor([tiny / 4, -tiny / 8, tiny * 1.5, -tiny * 1.25, -0.0, 0.0, tiny, 1e-20, 0.5, -1e-19]).repeat(2, 1)
    calls = (
        *(torch.abs, torch.sign, torch.ceil, torch.relu, torch.sqrt, torch.log, torch.sin, torch.nonzero, torch.unique),
        *(torch.sum, torch.sort, torch.argmax, torch.square, torch.Tensor.bfloat16, torch.Tensor.bool, torch.cov),
        *(lambda x: x > 0, lambda x: x + x.flip(1), lambda x: x @ x.T, lambda x: F.max_pool1d(x, 2)),
    )
    with reproducible():
        kept = [call(x) for call in calls]
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush to zero")
        try:
            flushed = [call(x) for call in calls]
        finally:
            torch.set_flush_denormal(False)
    assert bits(kept) == bits(flushed)


@pytest.mark.parametrize("special", [math.inf, math.nan])
def test_infinities_and_nans_reach_only_what_they_would_natively(special):
    names = (
        "products",
        "linear",
        "conv2d",
        "softmax",
        "sum",
        "cumsum",
        "avg_pool2d",
        "max_pool2d",
        "index add",
        "lerp",
    )
    for name in names:
        function, inputs = prepared(name)
        inputs[0].detach().view(-1)[2] = special
        answers = outputs_of(function, inputs, torch.float64)
        with reproducible():
            results = outputs_of(function, inputs)
        check_close(name, results, answers, 4e-6)


@pytest.mark.parametrize("antialias", [False, True])
def test_an_image_of_bytes_is_resized_in_float32_and_rounded(antialias):
    image = torch.randint(256, (1, 3, 9, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    for kind in ("bilinear", "bicubic"):
        answer = F.interpolate(image.double(), (5, 13), mode=kind, antialias=antialias).clamp(0, 255)
        with reproducible():
            result = F.interpolate(image, (5, 13), mode=kind, antialias=antialias)
        assert result.dtype == torch.uint8
        assert (result - answer).abs().max() < 0.501


def test_autograd_follows_a_gradient_penalty():
    def penalty(x, w):
        y = F.layer_norm(F.conv1d(x, w).tanh(), (7,)).softmax(-1).square().sum()
        return torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    inputs = prepared("conv1d")[1]
    answers = with_gradients(penalty, inputs, torch.float64)
    with reproducible():
        results = with_gradients(penalty, inputs)
    check_close("penalty", results, answers, 1e-5)


def ones(*shape):
    return torch.ones(shape)


MISTAKES = [
    lambda: ones(3) + ones(4),
    lambda: ones(2, 3) @ ones(2, 3),
    lambda: ones(2, 2) @ ones(2, 2).double(),
    lambda: ones(2, 3).sum(2),
    lambda: ones(3).long().add_(0.5),
    lambda: ones(1).expand(3).mul_(2),
    lambda: ones(0).max(),
    lambda: ones(2, 0).argmax(1),
    lambda: ones(3).topk(4),
    lambda: ones(3).kthvalue(0),
    lambda: torch.sort(ones(3), out=(ones(3).long(), ones(3).long())),
    lambda: ones(3).index_add(0, torch.tensor([3]), ones(1)),
    lambda: ones(3, 2).index_add(0, torch.tensor([0, 1]), ones(2)),
    lambda: ones(3).scatter_add(0, torch.tensor([-1]), ones(1)),
    lambda: ones(3).index_put((torch.tensor([3]),), ones(1), accumulate=True),
    lambda: F.linear(ones(2, 3), ones(4, 2), ones(4)),
    lambda: F.conv1d(ones(1, 3, 5), ones(2, 2, 3)),
    lambda: F.conv1d(ones(1, 2, 2), ones(2, 2, 3)),
    lambda: F.max_pool1d(ones(1, 1, 2), 3),
    lambda: F.layer_norm(ones(2, 3), (2,)),
    lambda: F.rms_norm(ones(2, 3), (3,), ones(1)),
    lambda: F.batch_norm(ones(2, 3), ones(1), ones(1)),
    lambda: F.cross_entropy(ones(4, 4), CLASSES),
    lambda: F.cross_entropy(ones(4, 5), -CLASSES),
    lambda: F.cross_entropy(ones(3, 5), CLASSES),
    lambda: F.binary_cross_entropy(ones(2) * 2, ones(2)),
    lambda: F.ctc_loss(ones(3, 1, 5), CLASSES, [4], [4]),
    lambda: F.grid_sample(ones(1, 1, 2, 2), ones(1, 2, 2, 3)),
    lambda: torch.cdist(ones(2, 3), ones(2, 1)),
    lambda: torch.histc(ones(3), 4, 2, 1),
    lambda: nn.LSTMCell(3, 4)(ones(2, 3), (ones(3, 4), ones(3, 4))),
]


def raises(call):
    try:
        call()
    except (RuntimeError, IndexError, ValueError) as error:
        return not isinstance(error, NotReproducibleError)
    return False


def test_a_call_that_pytorch_rejects_is_rejected():
    assert all(map(raises, MISTAKES))
    with reproducible():
        assert not [number for number, call in enumerate(MISTAKES) if not raises(call)]


def test_an_op_without_a_rule_is_refused_by_name():
    z = torch.ones(2, 2, dtype=torch.complex64)
    calls = {
        "linalg_inv_ex": lambda: torch.eye(2).inverse(),
        "_fft_r2c": lambda: torch.fft.rfft(ones(4)),
        "special_i0e": lambda: torch.special.i0e(CLASSES),
        "scatter_reduce": lambda: ones(5).scatter_reduce(0, CLASSES, ones(4), "prod"),
        "mm": lambda: z @ z,
        "linalg_qr": lambda: torch.linalg.qr(z),
    }
    with reproducible():
        for name, call in calls.items():
            with pytest.raises(NotReproducibleError, match=rf"aten\.{name}\."):
                call()
