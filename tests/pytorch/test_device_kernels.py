"""The references for CUDA's and MPS's kernels, on stand-in records.

No GPU made these records. Each has a GPU op's real schema, and holds what the CPU's own modules and autograd give.
"""

import pytest

import fpsim

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fpsim.torch import tf32  # noqa: E402
from fpsim.torch.audits import chunks  # noqa: E402
from fpsim.torch.lowering.table import RULES  # noqa: E402

aten = torch.ops.aten
NOTHING = torch.zeros(0)


class StandIn(TorchDispatchMode):
    """Answers a GPU's op with given results."""

    def __init__(self, results):
        super().__init__()
        self.results = results

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.results


def audit_stand_in(path, op, results, given):
    """Audit one call. Arguments that are not given are placeholders of the schema's types."""
    fillers = {"Tensor": NOTHING, "int": 0, "float": 0.0, "bool": False, "List[int]": []}
    arguments = {
        each.name: given.get(each.name, fillers.get(str(each.type)))
        for each in op.default._schema.arguments
        if each.name in given or not each.has_default_value()
    }
    returns = op.default._schema.returns
    results = (*results, *(0 if str(each.type) == "int" else NOTHING for each in returns[len(results) :]))
    with torch.no_grad(), StandIn(results if len(returns) > 1 else results[0]), fpsim.torch.capture(path):
        op.default(**arguments)
    return fpsim.torch.audit(path)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """The right results pass, whole and in chunks, and the last of them fails once it is 1% off."""
    torch.manual_seed(0)

    def off(value):
        return [*value[:-1], off(value[-1])] if isinstance(value, list | tuple) else value * 1.01

    def run(op, results, /, **given):
        audit = audit_stand_in(tmp_path / "stand-in", op, results, given)
        assert audit.verdict == "rounding" and "never met a real capture" in " ".join(audit.notes), audit
        if RULES[op.__name__].tf32_flag is not tf32.RNN:
            with monkeypatch.context() as patched:
                patched.setattr(chunks, "CHUNK_WORK", 30)
                assert fpsim.torch.audit(tmp_path / "stand-in").verdict == "rounding"
        assert audit_stand_in(tmp_path / "stand-in", op, off(results), given).first is not None

    return run


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def backward(outputs, inputs):
    """Random gradients of the outputs, and those of the inputs that follow."""
    given = [torch.randn_like(each) for each in outputs]
    return given, list(torch.autograd.grad(outputs, inputs, given))


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_cuda_attention(check, kernel, causal):
    q, k, v, bias = leaves(*[(2, 2, 5, 4)] * 3, (2, 2, 5, 5))
    bias = None if causal or kernel == "flash" else bias
    out = functional.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, scale=0.3)
    given = {"query": q, "key": k, "value": v, "attn_bias": bias, "is_causal": causal, "scale": 0.3}
    check(getattr(aten, f"_scaled_dot_product_{kernel}_attention"), [out], **given)
    of_bias = kernel == "efficient" and bias is not None
    (grad,), grads = backward([out], [q, k, v, bias][: 3 + of_bias])
    given |= {"grad_out": grad, "grad_out_": grad, "out": out, "grad_input_mask": [True] * 3 + [of_bias]}
    check(getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward"), grads, **given)


def test_mps_attention_with_shared_heads(check):
    q, k, v, mask = leaves((1, 4, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4), (3, 5))
    out = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    check(aten._scaled_dot_product_attention_math_for_mps, [out], query=q, key=k, value=v, attn_mask=mask)


NETWORKS = {
    "relu": (0, lambda **stack: nn.RNN(3, 4, nonlinearity="relu", **stack)),
    "tanh": (1, lambda **stack: nn.RNN(3, 4, bias=False, **stack)),
    "lstm": (2, lambda **stack: nn.LSTM(3, 4, **stack)),
    "projected": (2, lambda **stack: nn.LSTM(3, 4, proj_size=2, **stack)),
    "gru": (3, lambda **stack: nn.GRU(3, 4, **stack)),
}
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": False}
SHALLOW = {"num_layers": 1, "bidirectional": False, "batch_first": True}


def run_network(kind, stack):
    network = NETWORKS[kind][1](**stack)
    count = network.num_layers * (1 + network.bidirectional)
    x, *states = leaves((2, 3, 3) if network.batch_first else (3, 2, 3), (count, 2, network.proj_size or 4))
    states += leaves((count, 2, 4)) if isinstance(network, nn.LSTM) else []
    y, ends = network(x, tuple(states) if len(states) == 2 else states[0])
    return x, states, list(network.parameters()), [y, *ends] if len(states) == 2 else [y, ends]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("kind", "stack"), [*((kind, SHALLOW) for kind in NETWORKS), ("gru", DEEP)])
def test_cudnn_networks(check, kind, stack):
    x, states, weights, outputs = run_network(kind, stack)
    given = {"input": x, "weight": weights, "mode": NETWORKS[kind][0], **stack}
    given |= zip(("hx", "cx"), states, strict=False)
    check(aten._cudnn_rnn, outputs, **given)
    incoming, grads = backward(outputs, [x, *states, *weights])
    given |= zip(("grad_output", "grad_hy", "grad_cy"), incoming, strict=False)
    of_cell = grads[2] if len(states) == 2 else NOTHING
    check(aten._cudnn_rnn_backward, [*grads[:2], of_cell, grads[-len(weights) :]], output_mask=[True] * 4, **given)


@pytest.mark.slow
def test_mps_lstm(check):
    x, states, weights, outputs = run_network("lstm", SHALLOW | {"num_layers": 2})
    given = {"input": x, "hx": states, "params": weights, **SHALLOW, "num_layers": 2}
    check(aten._lstm_mps, outputs, **given)
    (grad,), grads = backward(outputs[:1], [x, *states, *weights])
    check(aten.lstm_mps_backward, [grads[0], grads[1:3], grads[3:]], grad_y=grad, **given)


@pytest.mark.slow
def test_a_long_sequence_does_not_excuse_an_error(check):
    network, (x, hx, cx) = nn.LSTM(3, 32, batch_first=True), leaves((1, 48, 3), (1, 1, 32), (1, 1, 32))
    y, ends = network(x, (hx, cx))
    check(aten._lstm_mps, [y, *ends], input=x, hx=[hx, cx], params=list(network.parameters()), **SHALLOW)


def fused_cell_arguments(cell, x, h):
    gates = {"input_gates": x @ cell.weight_ih.T, "hidden_gates": h @ cell.weight_hh.T}
    return gates | {"input_bias": cell.bias_ih, "hidden_bias": cell.bias_hh}


def test_fused_lstm_cell(check):
    """With identity matrices for weights, the gradient of the input is that of the gates."""
    cell, (x, h, c) = nn.LSTMCell(8, 2), leaves((3, 8), (3, 2), (3, 2))
    nn.init.eye_(cell.weight_ih)
    given = fused_cell_arguments(cell, x, h)
    gates = functional.linear(h, cell.weight_hh, cell.bias_hh) + functional.linear(x, cell.weight_ih, cell.bias_ih)
    i, f, g, o = gates.chunk(4, 1)
    workspace = torch.cat([i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()], 1)
    hy, cy = cell(x, (h, c))
    check(aten._thnn_fused_lstm_cell, [hy, cy, workspace], cx=c, **given)
    (of_h, of_c), grads = backward([hy, cy], [x, c, cell.bias_ih])
    saved = {"cx": c, "cy": cy, "workspace": workspace, "has_bias": True}
    check(aten._thnn_fused_lstm_cell_backward_impl, grads, grad_hy=of_h, grad_cy=of_c, **saved)


def test_fused_gru_cell(check):
    cell, (x, h) = nn.GRUCell(5, 2), leaves((3, 5), (3, 2))
    given = fused_cell_arguments(cell, x, h)
    of_x = (given["input_gates"] + cell.bias_ih).chunk(3, 1)
    of_h = (given["hidden_gates"] + cell.bias_hh).chunk(3, 1)
    reset, update = (of_x[0] + of_h[0]).sigmoid(), (of_x[1] + of_h[1]).sigmoid()
    new = (of_x[2] + reset * of_h[2]).tanh()
    workspace = torch.cat([reset, update, new, h, of_h[2]], 1)
    check(aten._thnn_fused_gru_cell, [cell(x, h), workspace], hx=h, **given)
    direct = h.detach().requires_grad_()
    inputs = [given["input_gates"], given["hidden_gates"], direct, cell.bias_ih, cell.bias_hh]
    (grad,), grads = backward([torch.lerp(new, direct, update)], inputs)
    check(aten._thnn_fused_gru_cell_backward, grads, grad_hy=grad, workspace=workspace, has_bias=True)


def test_mps_linear_backward(check):
    x, weight, bias = leaves((2, 3, 4), (5, 4), (5,))
    (grad,), grads = backward([functional.linear(x, weight, bias)], [x, weight, bias])
    check(aten.linear_backward, grads, self=x, grad_output=grad, weight=weight, output_mask=[True] * 3)


def test_convolutions(check):
    x, weight, bias = leaves((2, 4, 7, 6), (4, 2, 3, 2), (4,))
    options = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2}
    given = {"self": x, "weight": weight, "bias": bias, **options}
    check(aten.cudnn_convolution, [functional.conv2d(x, weight, **options)], **given)
    y = functional.conv2d(x, weight, bias, **options)
    check(aten._mps_convolution, [y], **given)
    check(aten.miopen_convolution, [y], **given)
    (grad,), grads = backward([y], [x, weight, bias])
    check(aten.mps_convolution_backward, grads, grad_output=grad, output_mask=[True] * 3, **given)
    wide = functional.conv_transpose2d(x, weight, output_padding=[1, 0], **options)
    ungrouped = options | {"groups": 1}
    plain = given | ungrouped | {"self": x[:, :2]}
    check(aten._mps_convolution, [functional.conv2d(x[:, :2], weight, bias, **ungrouped)], **plain)
    for op in (aten.cudnn_convolution_transpose, aten._mps_convolution_transpose):
        check(op, [wide], output_padding=[1, 0], **given)
    (grad,), grads = backward([wide], [x, weight])
    given |= {"grad_output": grad, "output_padding": [1, 0], "output_mask": [True] * 2}
    check(aten.mps_convolution_transpose_backward, grads, **given)


@pytest.mark.parametrize(
    "window", [{}, {"stride": [2, 1], "padding": [1, 1], "dilation": [1, 2], "ceil_mode": True}], ids=["plain", "all"]
)
def test_mps_max_pool_backward(check, window):
    x = torch.randn(2, 3, 8, 7).round().requires_grad_()
    (grad,), grads = backward([functional.max_pool2d(x, [3, 2], **window)], [x])
    check(aten.max_pool2d_backward, grads, self=x, grad_output=grad, kernel_size=[3, 2], **window)


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_batch_norm(check, library):
    x, weight, bias = leaves((4, 3, 2, 2), (3,), (3,))
    given = {"input": x, "weight": weight, "bias": bias, "epsilon": 1e-3}
    y, mean, rstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-3)
    forward = getattr(aten, f"{library}_batch_norm")
    check(forward, [y, mean, rstd], training=True, **given)
    running = {"running_mean": torch.randn(3), "running_var": torch.rand(3)}
    check(forward, [functional.batch_norm(x, *running.values(), weight, bias, eps=1e-3)], **given, **running)
    (grad,), grads = backward([y], [x, weight, bias])
    saved = {"save_mean": mean, "save_var": rstd}
    check(getattr(aten, f"{library}_batch_norm_backward"), grads, grad_output=grad, **given, **saved)


def test_what_the_source_does_not_settle_is_unjudged(tmp_path):
    q, k = leaves((1, 1, 3, 4), (1, 1, 5, 4))
    x, (hx, cx), weights, outputs = run_network("lstm", DEEP)
    attention = {"query": q, "key": k, "value": k}
    network = {"input": x, "weight": weights, "hx": hx, "cx": cx, "mode": 2, **DEEP}
    for op, results, given, reason in (
        (aten._scaled_dot_product_flash_attention, [q], attention | {"dropout_p": 0.1}, "dropout"),
        (aten._scaled_dot_product_flash_attention, [q], attention | {"is_causal": True}, "not square"),
        (aten._cudnn_rnn, outputs, network | {"dropout": 0.1, "train": True}, "dropout"),
        (aten._cudnn_rnn, outputs, network | {"batch_sizes": [2, 1]}, "packed"),
    ):
        audit = audit_stand_in(tmp_path / "stand-in", op, results, given)
        assert audit.verdict == "undecided" and reason in audit.unjudged[0].reason


def test_each_reference_names_a_real_op():
    names = [name for name, rule in RULES.items() if rule.from_source]
    assert "_cudnn_rnn" in names and all(hasattr(aten, name) for name in names)
