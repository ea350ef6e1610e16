"""The list of ops that can vary on CUDA, in the report of `simulate`."""

import json
from collections import OrderedDict
from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fpsim.torch import simulate  # noqa: E402
from fpsim.torch.simulation.varying import CHECKS  # noqa: E402

TWICE, ONCE = torch.tensor([1, 0, 1, 1]), torch.tensor([1, 0, 3, 2])
IMAGE, VOLUME, HEADS = (1, 2, 5, 5), (1, 1, 5, 5, 5), (1, 2, 3, 8)
ATTENTION = "scaled_dot_product_attention_backward"


@contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def listed(function, shape):
    torch.manual_seed(0)
    x = torch.randn(shape, requires_grad=True)
    with simulate() as report:
        y = function(x)
        if y.requires_grad:
            y.backward(torch.ones_like(y))
    return report.nondeterministic


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def math_attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return attention(x)


def sampled(x, grid):
    return F.grid_sample(x, grid, align_corners=False)


def lookup(count, size):
    return lambda x: F.embedding(torch.arange(count) % size, x[:size])


def ctc(x):
    return F.ctc_loss(x.log_softmax(2), torch.tensor([[1, 2]]), [4], [2])


def peak(x):
    """An image whose centre is the largest element of every window that holds it."""
    return x + 9 * F.one_hot(torch.tensor(x[0, 0].numel() // 2), x[0, 0].numel()).view(x.shape[2:])


def pixels(x, **options):
    return F.nll_loss(x, torch.zeros(1, 5, 5, dtype=torch.long), **options)


def resized(mode, size=7, **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def scattered(method, index, **options):
    return lambda x: getattr(x.detach(), method)(0, index, x.detach(), **options)


# The op, the input's shape, whether the flag is its fix, a call that can vary, and calls like it that cannot.
CASES = [
    ("index_add", 4, True, scattered("index_add", TWICE), scattered("index_add", ONCE)),
    ("index_add", 4, True, lambda x: x.index_select(0, TWICE), lambda x: x[TWICE]),
    ("scatter_add", 4, True, lambda x: x.gather(0, TWICE), lambda x: ONCE.scatter_add(0, TWICE, ONCE)),
    ("scatter_add", (4, 4), True, lambda x: x.gather(1, TWICE.expand(4, 4)), lambda x: x.gather(1, ONCE.expand(4, 4))),
    ("scatter_reduce", 4, False, *(scattered("scatter_reduce", TWICE, reduce=how) for how in ("prod", "amax"))),
    ("scatter_reduce", 4, True, *(scattered("scatter_reduce", at, reduce="mean") for at in (TWICE, ONCE))),
    ("index_reduce", 4, False, *(scattered("index_reduce", TWICE, reduce=how) for how in ("mean", "amin"))),
    ("scatter", 4, True, lambda x: ONCE.scatter(0, TWICE, ONCE), lambda x: ONCE.scatter(0, TWICE, TWICE)),
    ("index_copy", 4, True, scattered("index_copy", TWICE), lambda x: ONCE.scatter(0, TWICE, 1)),
    ("index_put", (4, 2), True, *(lambda x, at=at: x.detach().index_put((at,), x.detach()) for at in (TWICE, ONCE))),
    ("index_put", 2, True, *(lambda x, n=n: torch.zeros(4).index_put((torch.tensor([3, n]),), x) for n in (-1, -2))),
    ("put", 4, False, lambda x: x.take(TWICE), lambda x: x.take(ONCE)),
    ("bincount", 4, False, lambda x: TWICE.bincount(x.detach()), lambda x: TWICE.bincount()),
    (
        "max_unpool2d",
        (1, 1, 4),
        False,
        *(lambda x, at=at: F.max_unpool1d(x, at[None, None], 2) for at in (TWICE, ONCE)),
    ),
    ("median", 4, False, lambda x: TWICE.median(0).indices, lambda x: TWICE.median(), lambda x: x.median(0).values),
    ("embedding_dense_backward", (600, 2), True, lookup(3100, 9), lookup(3000, 9), lookup(3100, 600)),
    (
        "_embedding_bag_backward",
        (2, 3),
        False,
        *(lambda x, how=how: F.embedding_bag(TWICE.expand(2, 4), x, mode=how) for how in ("max", "sum")),
    ),
    (
        "cumsum",
        6000,
        True,
        lambda x: x.detach().cumsum(0),
        lambda x: x.view(50, -1).cumsum(1),
        lambda x: x[:5760].cumsum(0),
    ),
    ("cumprod", 6000, False, lambda x: x.detach().cumprod(0), lambda x: x.long().cumsum(0)),
    (
        ATTENTION,
        HEADS,
        True,
        attention,
        math_attention,
        lambda x: attention(x.detach()),
        lambda x: attention(x.double()),
    ),
    (ATTENTION, HEADS, True, lambda x: attention(x, dropout_p=0.1), lambda x: attention(x[0]), lambda x: x.softmax(3)),
    (
        "convolution_backward",
        IMAGE,
        True,
        lambda x: F.conv2d(x, x),
        lambda x: F.conv2d(x, x.view(2, 1, 5, 5), groups=2),
    ),
    (
        "convolution",
        (2, 2, 3),
        True,
        lambda x: F.conv_transpose1d(*[x.detach()] * 2),
        lambda x: F.conv1d(*[x.detach()] * 2),
    ),
    (
        "grid_sampler_2d_backward",
        IMAGE,
        False,
        lambda x: sampled(x, x[..., :2]),
        lambda x: sampled(x.detach(), x[..., :2]),
    ),
    ("upsample_bilinear2d_backward", IMAGE, True, resized("bilinear"), resized("nearest"), resized("bilinear", 5)),
    ("upsample_bicubic2d_backward", IMAGE, False, resized("bicubic")),
    ("_upsample_bilinear2d_aa_backward", IMAGE, False, resized("bilinear", antialias=True)),
    ("upsample_linear1d_backward", (1, 2, 5), False, resized("linear")),
    ("_adaptive_avg_pool2d_backward", IMAGE, False, *(nn.AdaptiveAvgPool2d(size) for size in (3, 1, (5, 1)))),
    (
        "adaptive_max_pool2d_backward",
        IMAGE,
        False,
        lambda x: F.adaptive_max_pool2d(peak(x), 2),
        nn.AdaptiveMaxPool2d(1),
    ),
    ("max_pool3d_with_indices_backward", VOLUME, True, lambda x: F.max_pool3d(peak(x), 3, 2), nn.MaxPool3d(2)),
    ("avg_pool3d_backward", VOLUME, False, nn.AvgPool3d(3, 2), nn.AvgPool3d(2)),
    ("reflection_pad2d_backward", IMAGE, False, nn.ReflectionPad2d(1), nn.ZeroPad2d(1), nn.MaxPool2d(3, 1)),
    ("replication_pad2d_backward", IMAGE, True, nn.ReplicationPad2d(2), nn.ReplicationPad2d(0)),
    ("nll_loss2d_forward", IMAGE, False, pixels, lambda x: pixels(x, reduction="none")),
    ("_ctc_loss_backward", (4, 1, 3), False, ctc, lambda x: ctc(x.detach())),
]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_only_calls_that_can_vary_are_listed(case):
    op, shape, flag_fixes, varies, *steady = case
    (entry,) = listed(varies, shape)
    assert entry.op.rstrip("_") == op and entry.calls == 1
    assert entry.fix.startswith("call torch.use_deterministic_algorithms(True)") == flag_fixes
    assert not any(listed(function, shape) for function in steady)
    if op != "max_unpool2d":  # The CPU's own kernel objects to the flag.
        with deterministic():
            assert listed(varies, shape) == ([] if flag_fixes else [entry])


def test_each_check_names_a_real_op():
    assert all(hasattr(torch.ops.aten, name) for name in CHECKS)


def test_attention_still_varies_if_the_flag_only_warns():
    with deterministic(warn_only=True):
        assert [entry.op for entry in listed(attention, HEADS)] == [ATTENTION]


def test_cudnns_own_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert not listed(lambda x: F.conv2d(x, x), IMAGE)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert ["benchmark = False" in entry.fix for entry in listed(lambda x: F.conv2d(x, x), IMAGE)] == [True, True]


class Encoder(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem = nn.Sequential(OrderedDict(conv=nn.Conv1d(2, 2, 1), up=nn.Upsample(8, mode="linear")))
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        return self.layer(x) if self.reentrant is None else checkpoint(self.layer, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_report_names_the_modules_of_the_backward_pass(reentrant):
    model = Encoder(reentrant)
    with simulate() as report:
        for _ in range(2):
            model(torch.ones(1, 2, 3)).sum().backward()
    assert [(entry.op, entry.module, entry.phase, entry.calls) for entry in report.nondeterministic] == [
        (ATTENTION, "layer.self_attn", "backward", 2),
        ("upsample_linear1d_backward", "stem.up", "backward", 2),
        ("convolution_backward", "stem.conv", "backward", 2),
    ]
    assert json.loads(json.dumps(report.to_dict()))["nondeterministic"][1] == vars(report.nondeterministic[1])
    text = str(report)
    assert (
        "Non-deterministic on CUDA: 6 calls" in text
        and "stem.up's backward pass (2)" in text
        and "SDPBackend.MATH" in text
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Using `torch.compile")
def test_a_compiled_module_is_followed_without_a_warning():
    with simulate() as report:
        torch.compile(nn.Conv1d(2, 2, 1), backend="eager")(torch.ones(1, 2, 3)).sum().backward()
    assert [entry.op for entry in report.nondeterministic] == ["convolution_backward"]
