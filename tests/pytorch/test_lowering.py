"""Each lowering against the real op: to float64's precision, and as a diagnosis judges it in narrower formats."""

# ruff: noqa: E402

from functools import partial

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fpsim
from fpsim.compute.programs.double import DoubleArray
from fpsim.diagnosis.diagnosing import judge
from fpsim.errors import InputError, UnsupportedError
from fpsim.torch.audits.chunks import Chunk
from fpsim.torch.audits.one_call import judge_chunk
from fpsim.torch.audits.rerunning import run_exact
from fpsim.torch.lowering import lower
from fpsim.torch.schemas import bound, mapped, tensors_in

aten = torch.ops.aten
CLASSES = torch.tensor([1, 0, 4, 1])
IMAGE = (2, 4, 7, 6)
HEADS = (2, 4, 5, 8)
HIDDEN = torch.tensor([[False] * 5, [False, False, False, True, True]])


def module(make, call=lambda layer, *inputs: layer(*inputs), train=True):
    def run(*inputs):
        layer = make().to(inputs[0].dtype).train(train)
        with torch.set_grad_enabled(train and torch.is_grad_enabled()):
            return call(layer, *inputs)

    return run


def optimiser(kind, **options):
    def run(*inputs):
        parameters = [x.detach().clone() for x in inputs]
        stepper = kind(parameters, lr=0.01, **options)
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            stepper.step()

    return run


def encoder(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)


def each(names, source, call, *shapes):
    return {name: (lambda *x, name=name: call(getattr(source, name), *x), *shapes) for name in names.split()}


# A function, and the shapes of its random inputs. Its backward pass is run too.
CASES = {
    **each("exp exp2 expm1 sin cos tan sinh cosh tanh erf erfc sigmoid square", torch, lambda f, x: f(x), (40,)),
    **each("log log2 log10 log1p sqrt rsqrt reciprocal atanh", torch, lambda f, x: f(x.sigmoid() * 0.9), (40,)),
    **each("add sub mul div rsub hypot logaddexp", torch, lambda f, x, y: f(x, y), (3, 9), (9,)),
    **each("addcmul addcdiv", torch, lambda f, *x: f(*x, value=0.3), (40,), (40,), (40,)),
    **each("gelu silu mish elu selu celu hardsigmoid hardswish", F, lambda f, x: f(x * 3), (4, 10)),
    **each("softplus logsigmoid leaky_relu glu relu relu6 normalize", F, lambda f, x: f(x * 3), (4, 10)),
    **each("sum nansum mean var std var_mean std_mean logsumexp", torch, lambda f, x: f(x, (0, -1)), (3, 4, 5)),
    **each("softmax log_softmax cumsum prod", torch, lambda f, x: f(x, 1), (3, 7, 2)),
    **each("mse_loss l1_loss smooth_l1_loss huber_loss", F, lambda f, x, y: f(x, y), (4, 5), (4, 5)),
    "scalars": (lambda x: (0.3 - x) * 1.7 + x / 3 - 0.1 + torch.add(x, x, alpha=0.3), (40,)),
    "powers": (lambda x: (x**2, x**3, x**4, x**-2, x.abs() ** 1.7, x.abs() ** -0.5, 10000**x, x.abs() ** x), (9,)),
    "integers": (lambda x: x * CLASSES + CLASSES / 3 + (CLASSES + 1).sum() + CLASSES.cumsum(0), (4,)),
    "in place and out": (lambda x: torch.mul(x.detach().clone().add_(2), 3, out=torch.empty_like(x)), (9,)),
    "lerp": (lambda x, y: (x.lerp(y, 0.1), x.lerp(y, 0.9), torch.xlogy(x, y.abs())), (40,), (40,)),
    "tanh gelu": (lambda x: F.gelu(x * 2, approximate="tanh"), (40,)),
    "prelu": (F.prelu, (3, 4), (4,)),
    "whole reductions": (lambda x: (x.sum(), x.mean(), x.var(correction=0), x.norm(), x.norm(1), x.norm(3)), (4, 5)),
    "clipping": (lambda *x: torch._foreach_norm([each.detach() for each in x]), (4, 5), (3,)),
    "typed norms": (lambda *x: torch._foreach_norm([each.detach() for each in x], 1, torch.float64), (4, 5), (3,)),
    "addmm": (lambda c, a, b: (c.addmm(a, b), c.addmm(a, b, beta=0.5, alpha=2)), (5,), (3, 4), (4, 5)),
    "baddbmm": (lambda c, a, b: (c.baddbmm(a, b), a @ b), (2, 3, 5), (2, 3, 4), (2, 4, 5)),
    "vectors": (lambda a, v: (a @ v, v @ v, v.addmv(a, v), a.addr(v, v), v.outer(v)), (4, 4), (4,)),
    "linear": (F.linear, (2, 3, 4), (5, 4), (5,)),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), (2, 3, 4), (2, 5, 4)),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding="same"), (2, 3, 9), (4, 3, 3)),
    "conv2d": (lambda *x: F.conv2d(*x, stride=(2, 1), padding=1, dilation=(1, 2), groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "unbatched": (lambda x, w, v: (F.conv2d(x, w), F.conv_transpose2d(x, v)), IMAGE[1:], (4, 4, 3, 2), (4, 4, 2, 2)),
    "plain conv2d": (lambda *x: (F.conv2d(*x), F.conv_transpose2d(*x)), IMAGE, (4, 4, 3, 2), (4,)),
    "conv3d": (F.conv3d, (1, 2, 4, 4, 4), (3, 2, 2, 3, 2)),
    "transposed": (lambda *x: F.conv_transpose2d(*x, 2, 1, 1, 2), IMAGE, (4, 3, 3, 3), (6,)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), (6, 4, 5), (4, 5), (4, 5)),
    "bare layer norm": (lambda x: F.layer_norm(x, (9,)), (3, 9)),
    "rms norm": (lambda x, w: F.rms_norm(x, (9,), w, 1e-6), (3, 9), (9,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "batch norm": (module(lambda: nn.BatchNorm2d(4)), IMAGE),
    "frozen batch norm": (lambda x, m, w: F.batch_norm(x, m.detach(), m.detach().exp(), w, w), IMAGE, (4,), (4,)),
    "instance norm": (F.instance_norm, IMAGE),
    "max pool": (lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, 4)), IMAGE),
    "avg pool": (lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, 1, 1, False, False)), IMAGE),
    "adaptive pool": (lambda x: (F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_avg_pool2d(x, 1)), IMAGE),
    "padding": (lambda x: (F.pad(x, (1, 2, 2, 0), "reflect"), F.pad(x, (1, 2, 2, 0), "replicate")), IMAGE),
    "unfold": (lambda x: x.unfold(1, 3, 2), (2, 9, 2)),
    **{
        mode: (lambda x, mode=mode: [F.interpolate(x, *size, mode=mode) for size in ([(9, 4)], [None, 1.7])], IMAGE)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    },
    "corners": (lambda x: F.interpolate(x, 11, mode="linear", align_corners=True), (2, 3, 5)),
    "embedding": (lambda w: (F.embedding(CLASSES, w, 0), F.embedding(CLASSES, w, scale_grad_by_freq=True)), (6, 5)),
    "lookups": (lambda x: (x[CLASSES], x.index_select(1, CLASSES), x.gather(1, CLASSES[None])), (6, 5)),
    "index add": (lambda x, y: x.index_add(1, CLASSES, y, alpha=0.3), (3, 5), (3, 4)),
    "cross entropy": (lambda x: F.cross_entropy(x, CLASSES, ignore_index=0), (4, 5)),
    "weighted": (lambda x, w: F.cross_entropy(x, CLASSES, w.detach().exp(), reduction="none"), (4, 5), (5,)),
    "pixels": (lambda x: F.cross_entropy(x, CLASSES.view(1, 2, 2), reduction="sum"), (1, 5, 2, 2)),
    "bce": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()), (20,), (20,)),
    "logits": (lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), (20,), (20,)),
    "causal": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), HEADS, HEADS, HEADS),
    "masked": (lambda *x: F.scaled_dot_product_attention(*x, ~HIDDEN[:, None, None], scale=0.2), HEADS, HEADS, HEADS),
    "shared mask": (lambda q, m: F.scaled_dot_product_attention(q, q * 2, -q, m.detach()), (4, 4, 4, 8), (4, 4, 4)),
    "three axes": (lambda q: F.scaled_dot_product_attention(q, q * 2, -q, is_causal=True), (5, 5, 8)),
    "grouped": (lambda q, k: F.scaled_dot_product_attention(q, k, k * 2, enable_gqa=True), HEADS, (2, 2, 5, 8)),
    "math attention": (F.scaled_dot_product_attention, (2, 5, 8), (2, 5, 8), (2, 5, 4)),
    "encoder": (module(encoder, lambda f, x: f(x, src_key_padding_mask=HIDDEN), train=False), (2, 5, 8)),
    "norm first": (module(lambda: encoder(norm_first=True, activation="gelu"), train=False), (2, 5, 8)),
    "heads": (module(lambda: encoder().self_attn, lambda f, x: f(x, x, x, HIDDEN), train=False), (2, 5, 8)),
    "lstm": (module(lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True)), (2, 5, 3)),
    "bare lstm": (module(lambda: nn.LSTM(3, 4, bias=False)), (5, 2, 3)),
    "cells": (lambda x: [module(partial(kind, 3, 4))(x) for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)], (2, 3)),
    "weight norm": (torch._weight_norm, (4, 6), (4, 1)),
    "cosine": (F.cosine_similarity, (4, 6), (1, 6)),
    "trace": (lambda x: x.detach().trace(), (4, 4)),
    "fold": (lambda x: F.unfold(x, 3, padding=1, stride=2), IMAGE),
    "activated": (
        lambda c, a: torch._addmm_activation(c.detach(), a.detach(), a.detach(), use_gelu=True),
        (4,),
        (4, 4),
    ),
    "kl": (lambda x, y: F.kl_div(x, y.detach().softmax(1), reduction="sum"), (4, 5), (4, 5)),
    "logit": (lambda x: x.sigmoid().logit(), (20,)),
    "gru": (module(lambda: nn.GRU(3, 4)), (3, 2, 3)),
    "rnn": (module(lambda: nn.RNN(3, 4)), (3, 2, 3)),
    **{
        f"{kind.__name__} {form}": (
            optimiser(kind, weight_decay=0.1, **{form: form != "maximize"}, **more),
            (37,),
            (2, 3),
        )
        for kind, more in (
            (torch.optim.Adam, {}),
            (torch.optim.AdamW, {"amsgrad": True}),
            (torch.optim.SGD, {"momentum": 0.9}),
            (torch.optim.Adagrad, {"lr_decay": 0.1}),
        )
        for form in ("maximize", "foreach", "fused")
    },
}


class Calls(TorchDispatchMode):
    """Each op, with its arguments before and after, and what it returned."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def copied(value):
            return mapped(lambda x: x.detach().clone(), value)

        def arguments():
            return copied(args), {key: copied(value) for key, value in (kwargs or {}).items()}

        before = arguments()
        returned = op(*args, **(kwargs or {}))
        if op.namespace == "aten":
            self.calls.append((op, before, (*arguments(), copied(returned))))
        return returned


def calls_of(case, dtype, inference=False, seed=0):
    function, *shapes = CASES[case]
    torch.manual_seed(seed)
    inputs = [torch.randn(shape).to(dtype).requires_grad_(not inference) for shape in shapes]
    with torch.inference_mode(inference), Calls() as mode:
        outputs = [y for y in tensors_in(function(*inputs)) if y.requires_grad and not inference]
        torch.autograd.backward(outputs, [torch.randn_like(y) for y in outputs])
    return mode.calls


def parts_of(calls):
    """Each program among the calls. Exact ones are checked on the way."""
    for op, before, after in calls:
        lowering = lower(op, *before)
        assert lowering.kind != "unknown", lowering.reason
        if lowering.kind == "exact":
            again = run_exact(op, *before, sum(x.numel() for x in tensors_in(after[2])))
            torch.testing.assert_close(again[1], after[2], rtol=0, atol=0, equal_nan=True)
        for part in lowering.parts:
            yield part, [slot.find(bound(op._schema, *after[:2]), after[2]) for slot in part.slots]


def check_values(calls):
    for part, results in parts_of(calls):
        answers = part.run(*(DoubleArray.of(x.double().numpy()) for x in part.inputs))
        for answer, result in zip(answers, results, strict=True):
            # PyTorch has a few of its constants only in float32.
            close = 1e-5 if result.dtype == torch.float32 else 1e-7 if "hardsigmoid" in part.name else 1e-11
            assert answer.shape == result.shape, part.name
            np.testing.assert_allclose(answer.parts[0], result.numpy(), rtol=close, atol=close, err_msg=part.name)
        if part.named:
            whole = fpsim.evaluate(part.named.name, *part.named.inputs, **part.named.options).value
            np.testing.assert_allclose(np.ravel(whole), results[0].ravel(), rtol=1e-5, atol=1e-5, err_msg=part.name)


@pytest.mark.slow
@pytest.mark.parametrize("inference", [False, True], ids=["training", "inference"])
@pytest.mark.parametrize("case", CASES)
def test_a_lowering_gives_what_the_op_gives(case, inference):
    check_values(calls_of(case, torch.float64, inference))


@pytest.mark.parametrize("case", ["lstm", "bare lstm"])
def test_onednn_runs_an_lstm_only_in_float32(case):
    check_values(calls_of(case, torch.float32))


def alarms(calls):
    for part, results in parts_of(calls):
        for which, result in enumerate(results):
            verdict = judge_chunk(Chunk.whole(part, result), which).kind
            if verdict != "rounding":
                yield part.name, which, verdict


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "case", ["conv2d", "batch norm", "causal", "bare lstm", "cross entropy", "scalars", "Adam fused"]
)
def test_real_results_are_rounding(case, dtype):
    assert not list(alarms(calls_of(case, dtype)))


@pytest.mark.slow
def test_float32_gradients_of_a_bfloat16_lstm_still_show_a_fault():
    layers = [each for each in parts_of(calls_of("bare lstm", torch.bfloat16)) if each[0].rule.widens_results]
    if not layers:
        pytest.skip("on this CPU, oneDNN has no bfloat16 LSTM")
    ((part, (grad_x, *_)),) = layers
    wrong = grad_x.clone()
    wrong[2, 1, 0] += grad_x.std() / 4
    assert judge_chunk(Chunk.whole(part, wrong), 0).kind == "not-rounding"


def test_the_wrong_gelu_is_not_rounding():
    x = torch.linspace(-4, 4, 200)
    (part,) = lower("aten.gelu.default", [x]).parts
    assert judge(part.function(0), x, got=F.gelu(x, approximate="tanh"))[1].verdict == "not-rounding"


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten.save", "aten.add.__class__", "aten.__class__", "os.system", "aten.add.op"]
)
def test_only_listed_ops_are_run(op):
    assert lower(op, []).kind == "unknown"
    with pytest.raises(UnsupportedError, match="not an exact op"):
        run_exact(op, [], {}, 10)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten.zeros.default", [[10**6, 10**6]]),
        ("aten.repeat.default", [torch.ones(2), [10**12]]),
        ("aten.eq.Tensor", [torch.ones(10**3, 1), torch.ones(10**3)]),
        ("aten.one_hot.default", [torch.tensor([10**12])]),
    ],
)
def test_an_exact_op_makes_no_more_than_was_captured(op, args):
    with pytest.raises(InputError, match="more than the 10 elements"):
        run_exact(op, args, {}, 10)


def test_an_argument_without_a_model_is_not_ignored():
    lowering = lower(aten.cross_entropy_loss.default, [torch.ones(4, 5), CLASSES, None, 1, -100, 0.1])
    assert lowering.kind == "unknown"
    assert "label_smoothing" in lowering.reason


def test_dropout_is_random_only_while_training():
    kinds = [lower("aten.dropout.default", [torch.ones(3), 0.5, train]).kind for train in (True, False)]
    assert kinds == ["random", "exact"]


def test_a_program_makes_no_more_than_was_captured():
    for op in ("aten.add.Tensor", "aten.mm.default"):
        (part,) = lower(op, [torch.ones(1000, 1), torch.ones(1, 1000)]).parts
        with pytest.raises(InputError, match=r"shape \[1000, 1000\]"):
            part.check_fits(torch.ones(3))


@pytest.mark.slow
def test_a_long_recurrence_does_not_excuse_a_small_error(monkeypatch):
    monkeypatch.setitem(CASES, "long", (module(lambda: nn.LSTM(16, 32)), (48, 4, 16)))
    layers = [each for each in parts_of(calls_of("long", torch.float32)) if "rnn" in each[0].name]
    for part, results in layers:
        subject, (verdict, _) = judge(part.function(0), *part.inputs, got=results[0])
        stated = subject.hypothesis(subject.stated)
        assert verdict == "rounding"
        assert (stated.deviation + stated.bias).max() < 1e-4 * results[0].abs().mean()
