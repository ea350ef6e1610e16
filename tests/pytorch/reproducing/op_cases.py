"""The calls that the op tests make, and ways to run and compare them."""

import math
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from fpsim.torch import reproducible
from tests.pytorch.reproducing.adversary import adversary

aten = torch.ops.aten
CLASSES = torch.tensor([1, 0, 4, 1])
PICKS = torch.tensor([[1, 0, 1, 1], [2, 2, 0, 2]])
LABELS = torch.tensor([[3, 0, -1, 1, 2], [1, 1, 4, 2, -1], [-1, 0, 0, 0, 0], [0, 1, 2, 3, 4]])
HIDDEN = torch.tensor([[False] * 5, [False, False, False, True, True]])
ROWS, LINE, IMAGE, VOLUME, HEADS = (4, 5), (2, 4, 9), (2, 4, 7, 6), (2, 2, 5, 4, 6), (2, 4, 5, 8)


class Between(NamedTuple):
    """A uniform input. A bare shape stands for a normal one."""

    low: float
    high: float
    shape: tuple = ROWS


class Fixed(NamedTuple):
    """An input that gets no gradient."""

    input: tuple


class Layer(NamedTuple):
    """A module in place of a function. Its parameters become inputs, and its buffers outputs."""

    make: object
    arguments: object = lambda *inputs: inputs


CHANCES = Between(0.05, 0.95)
STATISTICS = (4,), (4,), Fixed((4,)), Fixed(Between(0.5, 2, (4,)))


def each(names, source, call, *inputs):
    return {name: (partial(call, getattr(source, name)), *inputs) for name in names.split()}


def plainly(f, *inputs):
    return f(*inputs)


def resized(mode, shape, **options):
    sizes = {"size": (9, 3, 4)[: len(shape) - 2]}, {"scale_factor": 1.5}
    return lambda x: [F.interpolate(x, mode=mode, **size, **options) for size in sizes], shape


def sampled(modes):
    paddings = (("zeros", False), ("border", True), ("reflection", False), ("reflection", True))
    return lambda x, grid: [F.grid_sample(x, grid, mode, *padding) for mode in modes for padding in paddings]


def batch_norms(x, w, b, mean, var):
    def fresh():
        return x, w, b, mean.clone(), var.clone()

    return [
        aten._native_batch_norm_legit(*fresh(), True, 0.1, 1e-5)[0],
        aten._native_batch_norm_legit_no_training(*fresh(), 0.1, 1e-5)[0],
        aten._batch_norm_with_update(*fresh(), 0.1, 1e-5)[0],
        aten._batch_norm_no_update(*fresh(), 0.1, 1e-5)[0].detach(),
    ]


def bags(w, scales):
    starts = torch.tensor([0, 3, 3])
    modes = [F.embedding_bag(CLASSES, w, starts, mode=mode) for mode in ("sum", "mean", "max")]
    weighted = F.embedding_bag(CLASSES, w, starts, mode="sum", per_sample_weights=scales)
    return *modes, weighted, F.embedding_bag(PICKS, w, padding_idx=0), torch.embedding_bag(w, CLASSES, starts)[0]


def transcribed(x):
    """The last sequence is too short for its labels."""
    log_probs, lengths = x.log_softmax(2), ([6, 3], [4, 4])
    return [
        F.ctc_loss(log_probs, PICKS + 1, *lengths, reduction="none", zero_infinity=True),
        F.ctc_loss(log_probs, CLASSES[1:], torch.tensor([5, 6]), torch.tensor([0, 3]), blank=3),
        F.ctc_loss(log_probs[:, 0], CLASSES[2:], [6], [2], reduction="sum"),
    ]


def rotated(x, angles, sizes):
    turns = torch.polar(sizes, angles)
    z = torch.view_as_complex(x) * turns
    return torch.view_as_real(z), z.abs(), torch.view_as_real((z - turns.conj()).add(z, alpha=0.5j).sum(0) * 2)


def unscaled(x):
    grads, found = [x.float().clone(), x.float() / 0], torch.zeros(1)
    torch._amp_foreach_non_finite_check_and_unscale_(grads, found, torch.tensor(0.25))
    return grads, found


def ranges(x):
    like = {"dtype": x.dtype}
    windows = (torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window)
    made = (make(9, **like) for make in (*windows, torch.fft.fftfreq, torch.fft.rfftfreq))
    spaced = torch.linspace(-1, 2.3, 8, **like), torch.logspace(-2, 3, 7, **like), torch.linspace(4.3, 0, 6, dtype=int)
    return *made, *spaced, torch.arange(0.1, 2, 0.3, **like), aten.range.step(0, 2, 0.25, **like)


def distributions(a, b, x):
    d = torch.distributions
    pairs = (d.Normal, d.Laplace, d.Cauchy, d.LogNormal, d.Gamma, d.Beta, d.Gumbel, d.Weibull, d.StudentT)
    return [
        *(kind(a, b).log_prob(x) for kind in pairs),
        d.Poisson(a).log_prob(CLASSES[:, None]),
        d.Binomial(7, a).log_prob(CLASSES[:, None]),
        d.Categorical(logits=a).log_prob(CLASSES),
        d.Bernoulli(a).entropy(),
        d.Dirichlet(a).log_prob(x.softmax(1)),
        d.kl_divergence(d.Normal(a, b), d.Normal(x, a)),
    ]


def packed(x):
    return (pack_padded_sequence(x, [4, 2, 1]),)


# A function and its inputs. Each output of these is rounded once, whatever its type.
SINGLE = {
    **each("exp exp2 expm1 sin cos tan sinh cosh tanh asinh atan erf erfc sigmoid", torch, plainly, ROWS),
    **each("abs sign sgn floor ceil trunc frac round relu signbit deg2rad rad2deg", torch, plainly, ROWS),
    **each("log log2 log10 log1p sqrt rsqrt reciprocal asin acos atanh erfinv logit", torch, plainly, CHANCES),
    **each("lgamma digamma acosh", torch, plainly, Between(1.1, 9)),
    **each("add sub rsub mul div hypot atan2 logaddexp logaddexp2 fmod remainder", torch, plainly, ROWS, (5,)),
    **each("maximum minimum fmax fmin copysign ldexp", torch, plainly, ROWS, ROWS),
    **each("eq ne lt le gt ge equal isin logical_and logical_or logical_xor", torch, plainly, ROWS, ROWS),
    **each("all any logical_not count_nonzero nonzero", torch, lambda f, x: f(x.relu()), ROWS),
    **each("floor_divide heaviside", torch, plainly, Fixed(ROWS), Fixed(ROWS)),
    **each("addcmul addcdiv", torch, lambda f, *x: f(*x, value=0.3), ROWS, ROWS, ROWS),
    **each("gelu silu mish elu selu celu hardsigmoid hardswish hardtanh", F, plainly, Between(-5, 5)),
    **each("softplus logsigmoid leaky_relu relu6 rrelu softshrink hardshrink", F, plainly, Between(-5, 7)),
    **each("sum nansum mean var std var_mean std_mean logsumexp amax amin", torch, lambda f, x: f(x, (0, -1)), LINE),
    **each("softmax log_softmax cumsum prod cumprod logcumsumexp", torch, lambda f, x: f(x, 1), (3, 7, 2)),
    **each("max min argmax argmin cummax cummin sort median nanmedian mode", torch, lambda f, x: f(x, 1), ROWS),
    **each("topk kthvalue", torch, lambda f, x: f(x, 2), ROWS),
    **each("mse_loss huber_loss smooth_l1_loss", F, plainly, ROWS, ROWS),
    "other powers": (lambda x, y: (x**2, x**3, x**-2, x**1.7, x**-0.5, 100**x, x**y), CHANCES, ROWS),
    "scalars": (lambda x: (0.3 - x, x * 1.7, x / 3, x.add(x, alpha=0.3), x.round(decimals=1)), ROWS),
    "rounded quotients": (lambda x, y: [x.div(y, rounding_mode=way) for way in ("floor", "trunc")], ROWS, ROWS),
    "clamps": (lambda x: (x.clamp(-0.5, 1), x.clamp_min(0), x.clamp_max(0), F.threshold(x, 0.5, 2)), ROWS),
    "lerp": (lambda x, y, w: (x.lerp(y, 0.1), x.lerp(y, 0.9), x.lerp(y, w)), ROWS, ROWS, CHANCES),
    "entropies": (lambda x, y: (x.xlogy(y), torch.special.xlog1py(x, y), torch.special.entr(y)), ROWS, CHANCES),
    "gated": (lambda x, w: (F.gelu(x, approximate="tanh"), F.glu(x, 0), F.prelu(x, w)), ROWS, (5,)),
    "wholes": (lambda x: (x.sum(), x.mean(), x.max(), x.min(), x.median(), x.argmax(), x.trace(), x.prod()), ROWS),
    "norms": (lambda x: (x.norm(), x.norm(1), x.norm(3, 1), x.norm(math.inf), aten.norm(x), x.renorm(2, 0, 2)), ROWS),
    "products": (lambda c, a, b: (a @ b, c.addmm(a, b), c.addmm(a, b, beta=0.5, alpha=2)), (5,), (3, 4), ROWS),
    "batches": (lambda c, a, b: (a @ b, c.baddbmm(a, b), c.addbmm(a, b, beta=2)), (4, 5), (2, 4, 3), (2, 3, 5)),
    "vectors": (lambda a, v: (a @ v, v @ v, v.vdot(v), v.addmv(a, v), a.addr(v, v)), (4, 4), (4,)),
    "tensordot": (lambda a, b: [torch.tensordot(a, b, dims) for dims in (1, ([-1, 0], [0, 1]))], ROWS, (5, 4)),
    "activated": (lambda c, a: torch._addmm_activation(c, a, a), Fixed((4,)), Fixed((4, 4))),
    "linear": (lambda x, w, b: (F.linear(x, w, b), F.linear(x.transpose(0, 1), w, b)), LINE, (5, 9), (5,)),
    "conv1d": (lambda x, w: F.conv1d(x, w, padding="same"), LINE, (3, 4, 3)),
    "conv2d": (lambda *x: F.conv2d(*x, stride=(2, 1), padding=1, dilation=(1, 2), groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "depthwise": (lambda *x: F.conv2d(*x, (2, 1), (2, 1), (1, 2), groups=4), IMAGE, (4, 1, 3, 2), (4,)),
    "depthwise 1-D": (lambda x, w: F.conv1d(x, w, stride=3, groups=4), LINE, (4, 1, 4)),
    "conv3d": (F.conv3d, VOLUME, (3, 2, 2, 3, 2)),
    "transposed": (lambda *x: F.conv_transpose2d(*x, 2, 1, 1, 2), IMAGE, (4, 3, 3, 3), (6,)),
    "traced conv": (
        lambda x, w: torch._convolution(x, w, None, [1], [0], [1], False, [0], 1, False, False, True, True),
        *(Fixed(LINE), Fixed((3, 4, 3))),
    ),
    "layer norm": (lambda x, w, b: (F.layer_norm(x, ROWS, w, b), F.layer_norm(x, (5,))), (3, 4, 5), ROWS, ROWS),
    "rms norm": (lambda x, w: F.rms_norm(x, (9,), w, 1e-6), LINE, (9,)),
    "group norm": (lambda x, w, b: (F.group_norm(x, 2, w, b), F.instance_norm(x, weight=w)), IMAGE, (4,), (4,)),
    "batch norm": (Layer(lambda: nn.BatchNorm2d(4)), IMAGE),
    "frozen batch norm": (lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b), IMAGE, *STATISTICS),
    "exported batch norms": (batch_norms, IMAGE, *STATISTICS),
    "weight norm": (lambda v, g: (torch._weight_norm(v, g), aten._weight_norm_interface(v, g)[0]), ROWS, (4, 1)),
    **each("max_pool1d avg_pool1d adaptive_max_pool1d adaptive_avg_pool1d", F, lambda f, x: f(x, 2), LINE),
    **each("max_pool2d avg_pool2d", F, lambda f, x: f(x, 3, 2, 1, ceil_mode=True), IMAGE),
    **each("max_pool3d avg_pool3d", F, lambda f, x: f(x, 2, 1, 1), VOLUME),
    **each("adaptive_max_pool2d adaptive_avg_pool2d", F, lambda f, x: f(x, (3, 4)), IMAGE),
    **each("adaptive_max_pool3d adaptive_avg_pool3d", F, lambda f, x: f(x, (2, 3, 4)), VOLUME),
    "fractional 2d": (
        lambda x, u: aten.fractional_max_pool2d(x, (2, 2), (4, 3), u),
        IMAGE,
        Fixed(Between(0, 1, (2, 4, 2))),
    ),
    "fractional 3d": (
        lambda x, u: aten.fractional_max_pool3d(x, (2, 1, 2), (2, 2, 3), u),
        *(VOLUME, Fixed(Between(0, 1, (2, 2, 3)))),
    ),
    "unpool 2d": (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGE),
    "unpool 3d": (lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2), VOLUME),
    **{
        f"{mode} {len(shape) - 2}d": (lambda x, mode=mode: F.pad(x, (1, 2) * (x.ndim - 2), mode), shape)
        for mode in ("reflect", "replicate")
        for shape in (LINE, IMAGE, VOLUME)
    },
    "windows": (lambda x: (x.unfold(1, 3, 2), F.fold(x, (4, 4), 2)), LINE),
    **{
        f"{mode} {len(shape) - 2}d": resized(mode, shape)
        for linear, shape in (("linear", LINE), ("bilinear", IMAGE), ("trilinear", VOLUME))
        for mode in ("nearest", "nearest-exact", linear)
    },
    "bicubic": resized("bicubic", IMAGE, align_corners=True),
    **{f"antialiased {mode}": resized(mode, IMAGE, antialias=True) for mode in ("bilinear", "bicubic")},
    "sampled image": (sampled(("bilinear", "nearest")), IMAGE, Between(-1.6, 1.6, (2, 3, 2, 2))),
    "sampled volume": (sampled(("bilinear", "nearest")), VOLUME, Between(-1.6, 1.6, (2, 2, 3, 2, 3))),
    "embedding": (lambda w: (F.embedding(CLASSES, w, 0), F.embedding(CLASSES, w, scale_grad_by_freq=True)), (6, 5)),
    "max norm": (lambda w: (F.embedding(CLASSES, table := w.clone(), max_norm=1.5), table), Fixed((6, 5))),
    "bags": (bags, (6, 5), (4,)),
    "lookups": (lambda x: (x[CLASSES], x.index_select(1, CLASSES), x.gather(1, PICKS), x.take(PICKS)), (6, 5)),
    "index add": (lambda x, y: x.index_add(1, CLASSES, y, alpha=0.3), (3, 5), (3, 4)),
    "index reduce": (lambda x, y: [x.index_reduce(1, CLASSES, y, way) for way in ("mean", "amax")], (3, 5), (3, 4)),
    "index put": (lambda x, y: (x.index_put((CLASSES,), y, True), x.put(CLASSES, y[:, 0], True)), (5, 3), (4, 3)),
    "scatters": (
        lambda x, y: [
            x.scatter_add(1, PICKS, y),
            *(x.scatter_reduce(1, PICKS, y, way, include_self=way != "mean") for way in ("sum", "mean", "amin")),
        ],
        *((2, 3), (2, 4)),
    ),
    "writes": (
        lambda x, y: (
            x.scatter(1, PICKS, y),
            x.flatten().index_copy(0, CLASSES, y[0]),
            x.index_put((PICKS % 2,), y[0, :3]),
        ),
        *(Fixed((2, 3)), Fixed((2, 4))),
    ),
    "nll": (
        lambda x, w: [F.nll_loss(x, CLASSES, w, ignore_index=0, reduction=way) for way in ("none", "mean")],
        ROWS,
        Fixed(Between(0.5, 2, (5,))),
    ),
    "nll of pixels": (lambda x: F.nll_loss(x, CLASSES.view(1, 2, 2), reduction="sum"), (1, 5, 2, 2)),
    "bce": (lambda x, y: (F.binary_cross_entropy(x, y), F.binary_cross_entropy_with_logits(x, y)), CHANCES, CHANCES),
    "margins": (lambda x: (F.multi_margin_loss(x, CLASSES, 2), F.multilabel_margin_loss(x, LABELS)), ROWS),
    "distances": (lambda x, y: (torch.cdist(x, y), torch.cdist(x, y[:3], 1), F.pdist(x, 3)), ROWS, (27, 5)),
    "attention": (lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), HEADS, HEADS, HEADS),
    "grouped attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, ~HIDDEN[:, None, None], enable_gqa=True),
        *(HEADS, (2, 2, 5, 8)),
    ),
    **{name: (Layer(partial(getattr(nn, name), 3, 4)), (2, 3)) for name in ("LSTMCell", "GRUCell", "RNNCell")},
    "relu cell": (Layer(partial(nn.RNNCell, 3, 4, nonlinearity="relu")), (2, 3)),
    **{
        f"{name} {form}": (Layer(partial(make, 3, 4, bidirectional=form == "padded"), *arguments), (4, 3, 3))
        for name, make in {
            "lstm": nn.LSTM,
            "gru": nn.GRU,
            "rnn": nn.RNN,
            "relu rnn": partial(nn.RNN, nonlinearity="relu"),
        }.items()
        for form, *arguments in (("padded",), ("packed", packed))
    },
}
# These round several times, or take only wide types.
SEVERAL = {
    **each("softsign tanhshrink normalize", F, plainly, ROWS),
    **each("l1_loss cosine_similarity pairwise_distance poisson_nll_loss", F, plainly, ROWS, ROWS),
    **each("soft_margin_loss multilabel_soft_margin_loss", F, lambda f, x, y: f(x, y.sign()), ROWS, Fixed(ROWS)),
    "kl": (lambda x, y: F.kl_div(x, y, reduction="batchmean"), ROWS, CHANCES),
    "cross entropy": (lambda x, y: [F.cross_entropy(x, t, label_smoothing=0.1) for t in (CLASSES, y)], ROWS, CHANCES),
    "triplets": (lambda a, b, c: (F.triplet_margin_loss(a, b, c), F.gaussian_nll_loss(a, b, c)), ROWS, ROWS, CHANCES),
    "ctc": (transcribed, (6, 2, 5)),
    "rarer functions": (lambda x: (x.sinc(), x.mvlgamma(2), x.detach().polygamma(1), x.frexp()), Between(1.1, 5)),
    "rarer norms": (lambda x, y: (x.dist(y, 3), x.allclose(y), aten.linalg__powsum(x.detach(), 2)), ROWS, ROWS),
    "in place and out": (
        lambda x: (x.clone().add_(2).renorm_(2, 0, 1), torch.mul(x, 3, out=x.new_empty(0)), x.new_empty(5).copy_(x[0])),
        Fixed(ROWS),
    ),
    "lists": (lambda *x: (torch._foreach_norm(x), torch._foreach_addcdiv(x, x, x, 0.3)), Fixed(ROWS), Fixed((3,))),
    "integers": (lambda x: (x * CLASSES + CLASSES / 3 + CLASSES.cumsum(0), (x * 9).long(), x.half()), (4,)),
    "next": (lambda x: (x.nextafter(x + 1) > x, x.aminmax(dim=0), x.nonzero_static(size=3)), Fixed(ROWS)),
    "counts": (
        lambda x: (x.histc(4, -1, 1), x.histc(3), CLASSES.bincount(x[:, 0]), torch.bucketize(x, x[0].sort()[0])),
        Fixed(ROWS),
    ),
    "searches": (lambda x: (torch.searchsorted(x.sort()[0], x), x.quantile(0.3, 1)), ROWS),
    "distinct values": (
        lambda x: (
            [[x.round().unique(dim=dim), x.round().unique_consecutive(dim=dim)] for dim in (None, 1)]
            + [aten._unique(x.round())[0], aten.unique_dim_consecutive(x.round(), 0)[0]]
        ),
        Fixed(ROWS),
    ),
    "raw writes": (
        lambda x: (
            aten._index_put_impl_(x.clone(), [CLASSES % 4], x, True),
            aten._unsafe_index_put(x, [CLASSES % 4], x),
        ),
        Fixed(ROWS),
    ),
    "other products": (
        lambda x, w: (
            F.bilinear(x, x, w),
            torch.einsum("ij,kjl->ikl", x, w),
            x.cross(x.flip(0), 1),
            torch.conv_tbc(w, w, x[0]),
        ),
        *((4, 3), (2, 3, 3)),
    ),
    "warped": (
        lambda x, t: F.grid_sample(x, F.affine_grid(t, IMAGE, False), "bicubic", align_corners=False),
        IMAGE,
        (2, 2, 3),
    ),
    "empty batch": (lambda x, w: F.interpolate(F.max_pool1d(F.conv1d(x, w), 2), 5).softmax(1), (0, 4, 9), (3, 4, 3)),
    "empty loss": (lambda x: (F.mse_loss(x, -x), F.smooth_l1_loss(x, -x)), (0, 4)),
    "local norm": (lambda x: (F.local_response_norm(x, 2), F.lp_pool2d(x, 2, 2)), IMAGE),
    "rotary": (rotated, (3, 4, 5, 2), ROWS, CHANCES),
    "qr": (
        lambda x: (torch.linalg.qr(x), torch.linalg.qr(x.mT), torch.linalg.qr(x.detach().mT.triu(), "complete")),
        (2, 3, 5),
    ),
    "unscaled": (unscaled, Fixed(ROWS)),
    "ranges": (ranges, Fixed(())),
    "distributions": (distributions, CHANCES, CHANCES, CHANCES),
    "encoder": (
        Layer(lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), lambda x: (x, None, HIDDEN)),
        (2, 5, 8),
    ),
}
if hasattr(aten, "_upsample_lanczos2d_aa"):
    SINGLE["antialiased lanczos"] = resized("lanczos", IMAGE, antialias=True)
CASES = SINGLE | SEVERAL


def filled(name, *arguments):
    return lambda x: getattr(x.clone(), name)(*arguments)


def gradient_of(function):
    def run(x):
        x = x.clone().requires_grad_()
        y = function(x)
        return y, torch.autograd.grad(y, x, torch.ones_like(y))

    return run


# Each takes a matrix of numbers between 0 and 1.
DRAWS = {
    **{name: filled(name) for name in ("uniform_", "normal_", "log_normal_", "exponential_", "cauchy_", "bernoulli_")},
    **{name: getattr(torch, name) for name in ("rand_like", "randn_like", "bernoulli", "_standard_gamma")},
    "geometric_": filled("geometric_", 0.3),
    "random_": filled("random_", 50),
    "factories": lambda x: (torch.rand(5), torch.randn(5), torch.randint(9, (5,)), torch.randint_like(x, 9)),
    "normal": lambda x: (torch.normal(x, x), torch.normal(1.0, 2.0, (3,)), aten.normal_functional(x)),
    "randperm": lambda x: torch.randperm(20),
    "multinomial": lambda x: (x.multinomial(3), x.multinomial(1), x.multinomial(9, replacement=True)),
    "dropout": gradient_of(F.dropout),
    "rrelu": gradient_of(lambda x: F.rrelu(x - 0.5, training=True)),
    "other dropouts": lambda x: (F.dropout1d(x), F.alpha_dropout(x, training=True), F.gumbel_softmax(x)),
    "dirichlet": torch._sample_dirichlet,
    "poisson": lambda x: torch.poisson(x * 30),
    "binomial": lambda x: torch.binomial(torch.full_like(x, 20), x),
    "truncated": lambda x: (nn.init.trunc_normal_(x.clone()), nn.init.trunc_normal_(x.clone(), a=1, b=1.5)),
    "orthogonal": lambda x: nn.init.orthogonal_(torch.empty(x.shape)),
}


def drawn(kind):
    if isinstance(kind, Fixed):
        return drawn(kind.input).detach()
    x = torch.rand(kind.shape) * (kind.high - kind.low) + kind.low if isinstance(kind, Between) else torch.randn(kind)
    return x.requires_grad_()


def prepared(name):
    """A case's function and its float32 inputs. Call it outside the mode."""
    function, *kinds = CASES[name]
    torch.manual_seed(0)
    inputs = [drawn(kind) for kind in kinds]
    if not isinstance(function, Layer):
        return function, inputs
    layer = function.make()
    parameters = dict(layer.named_parameters())

    def run(x, *values):
        buffers = {
            key: b.to(x.dtype if b.is_floating_point() else b.dtype, copy=True) for key, b in layer.named_buffers()
        }
        given = dict(zip(parameters, values, strict=True)) | buffers
        return torch.func.functional_call(layer, given, function.arguments(x)), buffers

    return run, [*inputs, *parameters.values()]


def tensors(values):
    return [torch.as_tensor(x) for x in tree_leaves(values) if x is not None]


def outputs_of(function, inputs, dtype=torch.float32):
    return tensors(function(*(x.detach().to(dtype) for x in inputs)))


def with_gradients(function, inputs, dtype=torch.float32):
    """The outputs, and then the gradients of the inputs."""
    inputs = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in inputs]
    outputs = tensors(function(*inputs))
    if not (ends := [y for y in outputs if y.requires_grad]):
        return outputs
    seeds = [(torch.arange(y.numel()) * 7 % 11 - 4).to(y.dtype).view(y.shape) for y in ends]
    gradients = torch.autograd.grad(ends, [x for x in inputs if x.requires_grad], seeds, materialize_grads=True)
    return [y.detach() for y in (*outputs, *gradients)]


def bits(values):
    """Tensors in a form that `==` compares bit by bit. All NaNs count as one."""
    plain = [x.detach().masked_fill(x.isnan(), math.nan) if x.is_floating_point() else x for x in tensors(values)]
    flat = [x.new_empty(x.numel()).copy_(x.flatten()).view(torch.uint8).tolist() for x in plain]
    return [(x.dtype, x.shape, each) for x, each in zip(plain, flat, strict=True)]


@contextmanager
def against_the_adversary():
    with adversary(), reproducible():
        yield


# The plain way first.
WAYS = reproducible, partial(reproducible, float64=False), against_the_adversary
