"""A CPU's training against a stand-in for CUDA's: cuDNN's LSTM on one flat buffer, its attention and its dropout.

The ops and their gradient formulas are PyTorch's own. Their kernels are stand-ins, which compute on the CPU in float64.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

import fpsim

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from tests.pytorch.two_runs import Net, compared, record  # noqa: E402

aten = torch.ops.aten
WIDTH = 8


def lstm(x, hx, cx, *weights):
    return torch.lstm(x, (hx, cx), weights, True, 1, 0.0, True, False, True)


def attention(q, k, v):
    return (nn.functional.scaled_dot_product_attention(q, k, v),)


def computed(function, inputs, grads=None):
    """The results, or with `grads` the gradients. Another thread has no dispatch mode, and has autograd."""

    def run():
        leaves = [x.detach().double().requires_grad_() for x in inputs]
        results = function(*leaves)
        if grads is not None:
            given = [torch.zeros_like(y) if g is None else g.double() for y, g in zip(results, grads, strict=True)]
            results = torch.autograd.grad(results, leaves, given)
        return [each.detach().float().contiguous() for each in results]

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


class Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        workspace = torch.arange(5, dtype=torch.uint8)
        if op is aten._cudnn_rnn.default:
            return *computed(lstm, [args[0], *args[4:6], *args[1]]), workspace, args[3].clone()
        if op is aten._cudnn_rnn_backward.default:
            grads = computed(lstm, [args[0], *args[4:6], *args[1]], args[7:10])
            return *grads[:3], grads[3:]
        if op is aten._scaled_dot_product_efficient_attention.default:
            return *computed(attention, args[:3]), torch.zeros(2, 1, 32), torch.tensor(7), torch.tensor(0)
        if op is aten._scaled_dot_product_efficient_attention_backward.default:
            return *computed(attention, args[1:4], args[:1]), None
        return op(*args, **(kwargs or {}))


class FlatLstm(nn.LSTM):
    def forward(self, x):
        states = x.new_zeros(1, len(x), WIDTH)
        options = 2, WIDTH, 0, 1, True, 0.0, True, False, [], None
        return aten._cudnn_rnn(x, list(self.parameters()), 4, self.flat, states, states, *options)


class FusedDropout(nn.Dropout):
    def forward(self, x):
        return torch.native_dropout(x, self.p, True)[0]


def on_cuda(causal=False, dropout=0.0):
    model = Net(attention=lambda x: aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.0, causal)[0])
    model.lstm.__class__, model.dropout = FlatLstm, FusedDropout(dropout)
    weights = list(model.lstm.parameters())
    model.lstm.flat = torch.cat([each.detach().ravel() for each in weights])
    for weight, part in zip(weights, model.lstm.flat.split([each.numel() for each in weights]), strict=True):
        weight.data = part.view(weight.shape)
    return model


@pytest.mark.slow
def test_a_correct_run_is_rounding_and_a_bug_is_found(tmp_path):
    def cuda(**options):
        return record(tmp_path / "b", steps=3, dropout=0.2, build=on_cuda, kernels=Kernels, **options)

    cpu = record(tmp_path / "a", steps=3, dropout=0.2)
    audit = fpsim.torch.audit(cpu, against=cuda(adam={"foreach": True}))
    assert (audit.verdict, audit.difference.module) == ("rounding", "lstm") and "_cudnn_rnn" in audit.difference.detail
    found = compared(cpu, cuda(causal=True)).difference
    assert (found.cause, found.module, found.detail) == ("arguments", "attention", "is_causal is False and True.")
    found = compared(cuda(change=lambda model, x: model.lstm.weight_ih_l0.register_hook(torch.neg)), cpu).difference
    assert (found.cause, found.module, found.phase) == ("program", "lstm", "backward")
