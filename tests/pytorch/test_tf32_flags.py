"""`simulate` takes tf32 from PyTorch's own flags, as a GPU does."""

# ruff: noqa: E402

import copy
import os
import subprocess
import sys

import pytest

import fpsim
from tests.oracles import normal_tensor as normal

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fpsim.torch import simulate
from fpsim.torch.captures.reading import Capture

backends = torch.backends
HAS_LEVELS = hasattr(backends, "fp32_precision")
# It has one more bit than tf32 holds.
FINE = 1 + 2.0**-11 + 2.0**-20


@pytest.fixture(autouse=True)
def default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.enabled = backends.cudnn.allow_tf32 = True
    if HAS_LEVELS:
        for level in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
            level.fp32_precision = "none"


def in_tf32():
    """Which of a product, a convolution and an RNN lose the last bits of an input."""
    x, first = torch.full((2, 2), FINE), torch.eye(2)
    network = nn.RNN(2, 2, nonlinearity="relu", bias=False)
    network.weight_ih_l0.data, network.weight_hh_l0.data = first, first * 0
    results = {"matmul": x @ first, "conv": F.conv1d(x, first[..., None]), "rnn": network(x)[0]}
    assert {y[0, 0].item() for y in results.values()} <= {FINE, 1 + 2.0**-10}
    return " ".join(kind for kind, y in results.items() if y[0, 0] != FINE)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("", "conv rnn"),
        ("backends.cuda.matmul.allow_tf32 = True", "matmul conv rnn"),
        ("torch.set_float32_matmul_precision('high')", "matmul conv rnn"),
        ("torch.set_float32_matmul_precision('medium')", "matmul conv rnn"),
        ("backends.cudnn.allow_tf32 = False", ""),
        ("backends.cudnn.enabled = False", ""),
        ("backends.cudnn.enabled = False; backends.cuda.matmul.allow_tf32 = True", "matmul conv rnn"),
        ("backends.cuda.matmul.fp32_precision = 'tf32'", "matmul conv rnn"),
        ("backends.cudnn.conv.fp32_precision = 'ieee'", "rnn"),
        ("backends.cudnn.rnn.fp32_precision = 'ieee'", "conv"),
        ("backends.fp32_precision = 'tf32'", "matmul conv rnn"),
        ("backends.cudnn.allow_tf32 = False; backends.cudnn.fp32_precision = 'tf32'", "matmul conv rnn"),
        ("backends.fp32_precision = 'tf32'; backends.cuda.matmul.fp32_precision = 'ieee'", "conv rnn"),
    ],
)
def test_each_spelling_of_the_flags(script, expected):
    if "fp32_precision" in script and not HAS_LEVELS:
        pytest.skip("this PyTorch has no fp32_precision")
    with simulate():
        exec(script)
        assert in_tf32() == expected
    for tf32, forced in ((True, "matmul conv rnn"), (False, "")):
        with simulate(tf32=tf32):
            assert in_tf32() == forced


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_flags_are_read_at_each_op(context):
    with simulate(), context():
        with backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert in_tf32() == ""
        assert in_tf32() == "conv rnn"


@pytest.mark.parametrize("device", ["v100", "t4"])
def test_a_device_with_no_tf32_uses_float32(device):
    torch.set_float32_matmul_precision("high")
    with simulate(device) as report:
        assert in_tf32() == ""
    assert not report.in_tf32


def test_nvidias_override_turns_it_all_off(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    backends.cuda.matmul.allow_tf32 = True
    with simulate():
        assert in_tf32() == ""


@pytest.mark.parametrize(("override", "allowed"), [("0", False), ("1", True)])
def test_a_capture_respects_nvidias_override(tmp_path, monkeypatch, override, allowed):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    backends.cuda.matmul.allow_tf32 = True
    with fpsim.torch.capture(tmp_path / "run.fpsim"):
        torch.ones(2)
    flags = Capture(tmp_path / "run.fpsim").flags
    assert [flags[name] for name in ("matmul_tf32", "cudnn_tf32", "cudnn_rnn_tf32")] == [allowed] * 3


@pytest.mark.slow
def test_pytorchs_override_turns_it_on():
    script = "from tests.pytorch.test_tf32_flags import *\nwith simulate(): print(in_tf32())"
    environment = {**os.environ, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout == "matmul conv rnn\n", done.stderr


def test_kernels_that_no_flag_reaches():
    backends.cuda.matmul.allow_tf32 = True
    a, image, filters = normal(8, 8), normal(2, 4, 5, 5), normal(4, 1, 3, 3)
    with simulate() as report:
        a @ a[0], a[0] @ a[0], a.addr(a[0], a[0]), F.scaled_dot_product_attention(image, image, image)
        F.conv2d(image, filters, groups=4)
        assert not report.in_tf32
        F.conv2d(image.contiguous(memory_format=torch.channels_last), filters, groups=4)
    assert report.in_tf32 == {"convolution": 1}
    assert "Ran in tf32: convolution (1)" in str(report)
    assert "cuDNN's flag for convolutions" in str(report)
    assert report.to_dict()["in_tf32"] == {"convolution": 1}


def gradients(layer, x, run, **options):
    layer, x = copy.deepcopy(layer), x.clone().requires_grad_()
    with simulate(**options):
        y = run(layer, x)
        y.backward(normal(*y.shape))
    return torch.cat([each.flatten() for each in (y, x.grad, *(p.grad for p in layer.parameters()))])


def packed(layer, x):
    return layer(nn.utils.rnn.pack_padded_sequence(x, [3, 3, 2, 1]))[0].data


@pytest.mark.parametrize(
    ("make", "run", "tf32"),
    [
        (lambda: nn.Conv1d(4, 3, 2), lambda f, x: f(x), True),
        (lambda: nn.ConvTranspose1d(4, 3, 2), lambda f, x: f(x), True),
        (lambda: nn.LSTM(5, 4, proj_size=2, bidirectional=True), lambda f, x: f(x)[0], True),
        (lambda: nn.GRU(5, 4), packed, True),
        (lambda: nn.RNN(5, 4, 2), lambda f, x: f(x)[1], True),
        (lambda: nn.LSTMCell(5, 4), lambda f, x: f(x[0])[0], False),
        (lambda: nn.Linear(5, 4), lambda f, x: f(x), False),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_backward_pass_follows_the_same_flag(make, run, tf32):
    layer, x = make(), normal(3, 4, 5)
    default = gradients(layer, x, run)
    assert torch.equal(default, gradients(layer, x, run, tf32=tf32))
    assert not torch.equal(default, gradients(layer, x, run, tf32=not tf32))


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_that_a_checkpoint_runs_again_keep_their_own_flag(reentrant):
    layers, x = nn.ModuleList([nn.Linear(5, 5), nn.RNN(5, 4, nonlinearity="relu")]), normal(3, 4, 5)

    def run(layers, x):
        return layers[1](layers[0](x))[1]

    again = gradients(layers, x, lambda *both: checkpoint(run, *both, use_reentrant=reentrant))
    assert torch.equal(again, gradients(layers, x, run))


@pytest.mark.skipif(not hasattr(backends.cuda.matmul, "allow_fp16_accumulation"), reason="this PyTorch lacks the flag")
def test_the_flag_for_a_half_accumulator():
    a = normal(4, 512, dtype=torch.float16)
    backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        with simulate():
            y = a @ a.T
    finally:
        backends.cuda.matmul.allow_fp16_accumulation = False
    narrow, wide = (
        fpsim.matmul(a, a.T, arithmetic=fmt, storage="binary16", order="tensor-core")
        for fmt in ("binary16", "binary32")
    )
    assert y.tolist() == narrow.value.tolist() != torch.tensor(wide.value).half().tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [False, True, True]), ({"device": "v100"}, [False] * 3), ({"tf32": True}, [True] * 3)],
)
def test_a_capture_records_what_decided(tmp_path, options, expected):
    with simulate(**options), fpsim.torch.capture(tmp_path / "run.fpsim"):
        F.conv1d(torch.ones(1, 2, 2), torch.ones(2, 2, 1))
    flags = list(Capture(tmp_path / "run.fpsim"))[-1].flags
    assert [flags[name] for name in ("matmul_tf32", "cudnn_tf32", "cudnn_rnn_tf32")] == expected
