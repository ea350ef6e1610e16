"""What a correct CUDA kernel may give passes an audit, and a fault in the same op does not.

No GPU made these records. Each is a stand-in: CUDA's formula, restated here, in a record whose device is set to cuda.
"""

import pytest

import fpsim

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from fpsim.torch.audits import exact_calls, lazy_tensors  # noqa: E402
from fpsim.torch.captures.records import Record  # noqa: E402

aten = torch.ops.aten
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Kernel(TorchDispatchMode):
    """Answers each op by a function of its arguments."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return self.function(*args, **(kwargs or {}))


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """Audit one call of an op, as if `kernel` had computed it `on` a device. A kernel may also be just its results."""
    torch.manual_seed(0)

    def run(op, kernel, *args, on="cuda:0", **kwargs):
        mode = Kernel(kernel if callable(kernel) else lambda *_, **__: kernel)
        with torch.no_grad(), mode, fpsim.torch.capture(tmp_path / "stand-in"):
            op(*args, **kwargs)
        monkeypatch.setattr(Record, "device", on)
        return fpsim.torch.audit(tmp_path / "stand-in")

    return run


@pytest.fixture
def verdict(audit):
    return lambda *args, **kwargs: audit(*args, **kwargs).verdict


@pytest.mark.parametrize(
    ("found_inf", "count", "after"), [(1.0, 1, (512.0, 0)), (0.0, 1, (1024.0, 2)), (0.0, 2, (2048.0, 0))]
)
def test_a_gradient_scalers_update(verdict, found_inf, count, after):
    def judged(new_scale, new_count):
        def kernel(scale, tracker, *_):
            tracker.fill_(new_count)
            return scale.fill_(new_scale)

        state = torch.tensor(1024.0), torch.tensor(count, dtype=torch.int32), torch.tensor(found_inf)
        return verdict(aten._amp_update_scale_.default, kernel, *state, 2.0, 0.5, 3)

    assert judged(*after) == "rounding"
    assert judged(after[0] * 2, after[1]) == judged(after[0], after[1] + 1) == "not-rounding"


@pytest.mark.slow
def test_a_step_under_a_gradient_scaler_passes(tmp_path):
    torch.manual_seed(0)
    model, scaler = torch.nn.Linear(4, 3), torch.amp.GradScaler("cpu")
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    with fpsim.torch.capture(tmp_path / "run", model):
        scaler.scale(model(torch.ones(2, 4)).sum()).backward()
        scaler.step(optimiser)
        scaler.update()
    assert fpsim.torch.audit(tmp_path / "run").verdict == "rounding"


def fma(a, b, c):
    """In float32. The product of two float32 values is exact in float64."""
    a, b, c = (torch.as_tensor(x, dtype=F32).double() for x in (a, b, c))
    return (a * b + c).float()


def f32(value):
    return torch.tensor(value, dtype=F32)


def changed(x, at, value):
    x = x.clone()
    x[at] = value
    return x


# Formulas that differ on CUDA


def cuda_adam(decoupled, pow_ulps=0, bug=""):
    def kernel(params, grads, means, squares, _, steps, *, lr, beta1, beta2, weight_decay, eps, **__):
        lr, beta1, beta2, decay = map(f32, (lr, beta1, beta2, weight_decay))
        for stored in zip(params, grads, means, squares, steps, strict=True):
            p, g, m, v, step = (x.float() for x in stored)
            step = step + (bug == "step")
            first, second = (1 - (beta.double() ** step).float() - pow_ulps * 2.0**-24 for beta in (beta1, beta2))
            p, g = (fma(-lr * decay, p, p), g) if decoupled else (p, fma(p, decay, g))
            m, v = fma(beta1, m, fma(-beta1, g, g)), fma(beta2, v, fma(-beta2, g * g, g * g))
            p = p - lr * (1.002 if bug == "lr" else 1) / first * m / (v.sqrt() / second.sqrt() + eps)
            for target, value in zip(stored[:4], (p, stored[1], m, v), strict=True):
                target.copy_(value)

    return kernel


def adam_step(verdict, op, kernel, step, dtype=F32, **where):
    torch.manual_seed(step)
    p, g, m, v = (torch.randn(300) * scale for scale in (0.01, 1, 0.1 * (step > 1), 0.03 * (step > 1)))
    tensors = [[x.to(dtype)] for x in (p, g, m, v * v)]
    options = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8}
    return verdict(op.default, kernel, *tensors, [], [f32(step)], amsgrad=False, maximize=False, **options, **where)


@pytest.mark.parametrize(("step", "pow_ulps"), [(1, 0), (2, 1), (3, -2), (1000, 0)])
@pytest.mark.parametrize("decoupled", [False, True])
def test_fused_adam_holds_its_betas_in_float32(verdict, decoupled, step, pow_ulps):
    op = aten._fused_adamw_ if decoupled else aten._fused_adam_
    assert adam_step(verdict, op, cuda_adam(decoupled, pow_ulps), step) == "rounding"


@pytest.mark.slow
def test_only_that_is_excused_in_fused_adam(verdict):
    op = aten._fused_adamw_
    assert adam_step(verdict, op, cuda_adam(True), 2, on="cpu") == "not-rounding"
    assert adam_step(verdict, op, op.default, 2) == "rounding"  # Older versions keep the betas in float64.
    assert adam_step(verdict, op, cuda_adam(True), 2, BF16) == "rounding"
    for kernel in (cuda_adam(False), cuda_adam(True, bug="step"), cuda_adam(True, bug="lr")):
        assert adam_step(verdict, op, kernel, 2) == "not-rounding"


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * fma(0.044715, x**3, x)))


@pytest.mark.slow
def test_a_product_with_gelu_has_the_tanh_form(verdict):
    bias, a, b = torch.randn(8), torch.randn(6, 4), torch.randn(4, 8)

    def judged(activation, **where):
        return verdict(aten._addmm_activation.default, activation(a @ b + bias), bias, a, b, use_gelu=True, **where)

    assert judged(tanh_gelu) == "rounding"
    assert judged(tanh_gelu, on="cpu") != "rounding"
    assert judged(lambda x: x * torch.sigmoid(1.702 * x)) == "not-rounding"
    assert verdict(aten.gelu.default, tanh_gelu(a * 2), a * 2) == "not-rounding"


@pytest.mark.slow
def test_so_has_the_fused_encoder_layer(verdict):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, tanh_gelu, batch_first=True).requires_grad_(False)
    x, heads = torch.randn(2, 5, 8), layer.self_attn
    layer.linear1.weight.mul_(3)
    rest = [each for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for each in part.parameters()]
    args = (x, 8, 2, *heads.parameters(), True, False, 1e-5, *rest)
    op, right = aten._transformer_encoder_layer_fwd.default, layer(x)
    assert verdict(op, right, *args) == "rounding"
    assert verdict(op, right, *args, on="cpu") != "rounding"
    layer.activation = F.silu
    assert verdict(op, layer(x), *args) == "not-rounding"


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_dropout_is_judged_by_its_own_mask(audit, verdict, dtype):
    x, mask, other = torch.randn(200).to(dtype), torch.rand(200) < 0.7, torch.rand(200) < 0.7

    def kept(mask, scale):
        return (x.float() * mask * scale).to(dtype)

    op, backward = aten.native_dropout.default, aten.native_dropout_backward.default
    right = audit(op, (kept(mask, 1 / f32(0.7)), mask), x, 0.3, True)
    assert right.verdict == "rounding" and "not checked" in " ".join(right.notes)
    assert verdict(op, (x.clone(), mask | True), x, 0.3, False) == "rounding"
    assert verdict(op, (x * 0, mask & False), x, 1.0, True) == "rounding"
    assert verdict(backward, kept(mask, f32(1 / 0.7)), x, mask, 1 / 0.7) == "rounding"
    for wrong in (kept(mask, 1), kept(other, 1 / 0.7)):
        assert verdict(op, (wrong, mask), x, 0.3, True) == verdict(backward, wrong, x, mask, 1 / 0.7) == "not-rounding"


# Ops with more than one right answer


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
def test_ranges_of_fractions(verdict, dtype):
    steps = torch.arange(700)
    ranged = fma(steps, 0.01, -2.3).to(dtype)
    assert verdict(aten.arange.start_step, ranged, -2.3, 4.695, 0.01, dtype=dtype) == "rounding"
    wrong = ranged * (1 + 8 * torch.finfo(dtype).eps)
    assert verdict(aten.arange.start_step, wrong, -2.3, 4.695, 0.01, dtype=dtype) == "not-rounding"

    def spaced(gaps):
        start, end, count = (torch.tensor(value, dtype=dtype) for value in (-0.7, 3.1, gaps))
        step, up, down = (end - start) / count, steps.to(dtype), (699 - steps).to(dtype)
        if dtype == F32:
            return torch.where(steps < 350, fma(step, up, start), fma(-step, down, end))
        return torch.where(steps < 350, start + step * up, end - step * down)

    assert verdict(aten.linspace.default, spaced(699), -0.7, 3.1, 700, dtype=dtype) == "rounding"
    wrong = spaced(700 if dtype == F32 else 760)
    assert verdict(aten.linspace.default, wrong, -0.7, 3.1, 700, dtype=dtype) == "not-rounding"


def test_a_range_of_whole_numbers_is_exact(verdict):
    wrong = changed(torch.arange(200, dtype=BF16), 190, 191)
    assert verdict(aten.arange.default, wrong, 200, dtype=BF16) == "not-rounding"


@pytest.mark.parametrize("large", [False, True])
def test_division_by_a_scalars_reciprocal(verdict, monkeypatch, large):
    if large:
        monkeypatch.setattr(lazy_tensors, "LARGEST_LOADED", 8)
        monkeypatch.setattr(exact_calls, "CHUNK_ELEMENTS", 64)
    x, op = torch.arange(200.0), aten.div.Tensor_mode
    cut = (x * (1 / f32(41))).trunc()
    assert cut[41] == 0
    assert verdict(op, cut, x, 41, rounding_mode="trunc") == "rounding"
    assert verdict(op, cut, x, 41, rounding_mode="trunc", on="cpu") == "not-rounding"
    assert verdict(op, cut, x, torch.full((200,), 41.0), rounding_mode="trunc") == "not-rounding"
    assert verdict(op, cut, x, 41, rounding_mode="floor") == "not-rounding"
    assert verdict(op, changed(cut, 83, 1), x, 41, rounding_mode="trunc") == "not-rounding"


def test_floor_division_of_a_large_value(verdict):
    x = torch.arange(1, 200.0) * 1e9
    floor = ((x - x.fmod(41)) * (1 / f32(41))).floor()
    assert verdict(aten.floor_divide.default, floor, x, 41) == "rounding"
    assert verdict(aten.floor_divide.default, floor, x, 41, on="cpu") == "not-rounding"


TIED = torch.tensor([[3.0, 7.0, 1.0, 7.0, 3.0], [5.0, 5.0, 5.0, 0.0, 2.0]])
# The op, its other arguments, right indices that a CPU does not give, and wrong ones.
CHOICES = [
    (aten.max.dim, [1], [3, 2], [[0, 2], [3, 5], [-2, 2]]),
    (aten.min.dim, [1, True], [[2], [3]], [[[2], [4]]]),
    (aten.sort.default, [1], [[2, 4, 0, 3, 1], [3, 4, 2, 0, 1]], [[[2, 4, 4, 3, 1], [3, 4, 2, 0, 1]]]),
    (aten.topk.default, [2], [[3, 1], [2, 1]], [[[3, 3], [2, 1]], [[3, 0], [2, 1]]]),
    (aten.topk.default, [3], [[3, 1, 4], [2, 1, 0]], [[[4, 1, 3], [2, 1, 0]]]),
    (aten.topk.default, [3, 1, True, False], [[1, 4, 3], [2, 0, 1]], [[[1, 2, 3], [2, 0, 1]], [[1, 4, 1], [2, 0, 1]]]),
    (aten.cummax.default, [1], [[0, 1, 1, 1, 1], [0, 0, 1, 2, 0]], [[[0, 1, 3, 1, 1], [0, 0, 1, 2, 0]]]),
]


@pytest.mark.parametrize(("op", "args", "right", "wrong"), CHOICES, ids=[str(each[0]) for each in CHOICES])
def test_any_index_of_equal_values_is_right(verdict, op, args, right, wrong):
    def judged(indices, shift=0):
        indices = torch.tensor(indices)
        values = TIED.gather(1, indices.view(2, -1) % 5).view(indices.shape)
        return verdict(op, (values + shift, indices), TIED, *args)

    assert judged(right) == "rounding"
    assert {judged(right, 1), *map(judged, wrong)} == {"not-rounding"}


def test_ties_in_a_stable_sort_and_in_argmax(verdict):
    swapped = torch.tensor([[2, 4, 0, 3, 1], [3, 4, 2, 0, 1]])
    assert verdict(aten.sort.stable, (TIED.gather(1, swapped), swapped), TIED, stable=True) == "not-rounding"
    assert [verdict(aten.argmax.default, torch.tensor(at), TIED) for at in (3, 4)] == ["rounding", "not-rounding"]


@pytest.mark.parametrize(("op", "size"), [(aten.max_pool2d_with_indices, [2, 2]), (aten.adaptive_max_pool2d, [1, 2])])
def test_a_pool_may_choose_any_maximum_in_its_window(verdict, op, size):
    x = torch.tensor([[[1.0, 1.0, 1.0, 0.0], [0.0, 1.0, 1.0, 1.0]]])
    verdicts = [
        verdict(op.default, (torch.ones(1, 1, 2), torch.tensor([[at]])), x, size) for at in ([5, 7], [4, 7], [2, 7])
    ]
    assert verdicts == ["rounding", "not-rounding", "not-rounding"]


@pytest.mark.parametrize("op", ["scatter_", "index_copy_", "index_put_"])
def test_any_of_the_values_written_to_one_place_may_stay(verdict, op):
    index, source = torch.tensor([2, 0, 2, 2]), torch.arange(1.0, 9).view(4, 2)
    overload, args = {
        "scatter_": (aten.scatter_.src, (0, index[:, None].expand(4, 2), source)),
        "index_copy_": (aten.index_copy_.default, (0, index, source)),
        "index_put_": (aten.index_put_.default, ([index - 3], source)),
    }[op]

    def judged(*rows):
        return verdict(overload, lambda x, *_: x.copy_(torch.tensor(rows)), torch.zeros(3, 2), *args)

    assert judged([3, 4], [0, 0], [1, 6]) == "rounding"
    for wrong in ([3, 6], [0, 6], [2, 6], [13, 6]):
        assert judged([3, 4], [0, 0], wrong) == "not-rounding"
    assert judged([3, 4], [1, 0], [1, 6]) == "not-rounding"


def test_a_cast_out_of_an_integers_range(verdict):
    x = torch.tensor([3e9, -3e9, float("nan"), float("inf"), -2.7, 2.0**31])
    clamped = torch.tensor([2**31 - 1, -(2**31), 0, 2**31 - 1, -2, 2**31 - 1], dtype=torch.int32)
    for got, expected in ((clamped, "rounding"), (changed(clamped, 4, -3), "not-rounding")):
        assert verdict(aten._to_copy.default, got, x, dtype=torch.int32) == expected
        assert verdict(aten.copy_.default, lambda to, _, got=got: to.copy_(got), torch.zeros_like(got), x) == expected
    assert verdict(aten._to_copy.default, clamped[:1], torch.tensor([2**40]), dtype=torch.int32) == "not-rounding"


def test_setting_up_a_cudnn_network(audit):
    weights = list(torch.nn.GRU(2, 3).requires_grad_(False).parameters())

    def flattened(order):
        buffer = torch.cat([torch.cat([x.ravel(), torch.zeros(2)]) for x in order])
        return audit(aten._cudnn_rnn_flatten_weight.default, buffer, weights, 4, 2, 3, 3, 0, 1, False, False).verdict

    assert flattened(weights[::-1]) == "rounding"
    assert flattened([weights[0].T, *weights[1:]]) == flattened([weights[0] * 0, *weights[1:]]) == "not-rounding"
    state = torch.ones(8, dtype=torch.uint8)
    assert not audit(aten._use_cudnn_rnn_flatten_weight.default, True).unjudged
    assert not audit(aten._cudnn_init_dropout_state.default, state, 0.1, True, 7, dtype=torch.uint8).unjudged


# Lost writes


def lost(x, *_, out=None, **__):
    return x if out is None else out


@pytest.mark.parametrize(
    ("op", "count"), [(aten.addcmul_.default, 2), (aten.clamp_min_.Tensor, 1), (aten._foreach_add_.List, 1)], ids=str
)
def test_a_write_that_a_strided_tensor_lost(audit, op, count):
    def finding(x, kernel=lost):
        args = [x, *(torch.randn(x.shape) for _ in range(count))]
        if "foreach" in str(op):
            return audit(op, lambda xs, _: (kernel(xs[0]), None)[1], *([each] for each in args), on="mps:0").first
        return audit(op, kernel, *args, on="mps:0").first

    strided, plain = finding(torch.randn(4, 6).T), finding(torch.randn(6, 4))
    assert strided.verdict == plain.verdict == "not-rounding"
    assert "is unchanged, and is strided" in strided.cause and "[1, 6]" in strided.cause and "contiguous" in strided.fix
    assert "unchanged" in plain.cause and "strided" not in plain.cause and "contiguous" not in plain.fix
    assert "unchanged" not in finding(torch.randn(4, 6).T, lambda x, *_: x.mul_(2)).cause


@pytest.mark.parametrize("op", [aten.exp.out, aten.abs.out], ids=str)
@pytest.mark.parametrize("old", [torch.zeros, torch.rand])
def test_a_lost_write_into_out(audit, op, old):
    x = torch.randn(4, 3)
    finding = audit(op, lost, x, out=old(4, 6)[:, ::2]).first
    assert "unchanged" in finding.cause and "strided" in finding.cause and "contiguous" in finding.fix
    assert "strided" not in audit(op, lost, x, out=old(4, 3)).first.cause


# CUDA's other formulas. Steps are in float32, and R rounds to the tensors' type.


def gelu_backward(R, g, x):
    return g * (x * ((-0.5 * x * x).exp() * (2 * torch.pi) ** -0.5) + 0.5 * (1 + (x * 0.5**0.5).erf()))


def tanh_gelu_backward(R, g, x):
    beta = (2 / torch.pi) ** 0.5
    t = (beta * fma(0.044715, x * x * x, x)).tanh()
    return g * (0.5 * x * fma(-t, t, 1) * (beta * fma(3 * 0.044715, x * x, 1)) + 0.5 * (1 + t))


def silu_backward(R, g, x):
    s = 1 / (1 + (-x).exp())
    return g * s * fma(x, 1 - s, 1)


def softmax_backward(R, g, y):
    t = R(g * y)
    return fma(-y, t.sum(1, keepdim=True), t)


def running(step):
    """A scan that rounds at every step."""

    def scan(R, x):
        totals = [x[:, 0]]
        for column in x.T[1:]:
            totals.append(R(step(totals[-1], column)))
        return torch.stack(totals, 1)

    return scan


def mean_and_rstd(x):
    return x.float().mean(1, keepdim=True), (x.float().var(1, correction=0, keepdim=True) + 1e-5).rsqrt()


def layer_norm_backward(R, g, x):
    (mean, r), n, w = mean_and_rstd(x), x.shape[1], x[0]
    first, second = (g * w).sum(1, keepdim=True), (g * w * (x - mean) * r).sum(1, keepdim=True)
    return (fma(n * w, g, -((x - mean) * r * second)) - first) * ((1 / f32(n)) * r)


def of_layer_norm(g, x):
    return g, x, [x.shape[1]], *mean_and_rstd(x), x[0], None, [True, False, False]


DATA = {
    "x": lambda x: x * 4,
    "g": lambda x: x,
    "p": lambda x: (x * 1.3).exp() + 0.01,
    "s": lambda x: (x * 4).sigmoid(),
    "t": lambda x: (x * 2).tanh(),
    "y": lambda x: (x * 3).softmax(1),
    "l": lambda x: (x * 3).log_softmax(1),
    "w": lambda x: (x * 12).exp(),
    "n": lambda x: 1 + x / 50,
}
# The op, a letter of DATA for each tensor, the formula, and the op's other arguments or a function that gives them all.
FORMULAS = [
    (aten.div.Tensor, "x", lambda R, x: x * f32(1 / 13), [13.0]),
    (aten.add.Tensor, "xg", lambda R, a, b: fma(0.3, b, a), {"alpha": 0.3}),
    (aten.addcmul.default, "gxx", lambda R, a, b, c: fma(0.001, b * c, a), {"value": 0.001}),
    (aten.addcdiv.default, "gxp", lambda R, a, b, c: fma(-0.1, b / c, a), {"value": -0.1}),
    (aten.lerp.Scalar, "xg", lambda R, a, b: fma(0.1, b - a, a), [0.1]),
    (aten.lerp.Scalar, "xg", lambda R, a, b: fma(a - b, 1 - f32(0.999), b), [0.999]),
    (aten.sigmoid.default, "x", lambda R, x: 1 / (1 + (-x).exp()), []),
    (aten.sigmoid_backward.default, "gs", lambda R, g, y: R(g * R(1 - y)) * y, []),
    (aten.silu.default, "x", lambda R, x: x / (1 + (-x).exp()), []),
    (aten.silu_backward.default, "gx", silu_backward, []),
    (aten.mish.default, "x", lambda R, x: x * x.exp().log1p().tanh(), []),
    (aten.softplus.default, "x", lambda R, x: x.exp().log1p(), []),
    (aten.elu.default, "x", lambda R, x: torch.where(x > 0, x, x.expm1()), []),
    (aten.tanh_backward.default, "gt", lambda R, g, y: g * R(1 - R(y * y)), []),
    (aten.gelu.default, "x", lambda R, x: x * 0.5 * (1 + (x * 0.5**0.5).erf()), []),
    (aten.gelu.default, "x", lambda R, x: tanh_gelu(x), {"approximate": "tanh"}),
    (aten.gelu_backward.default, "gx", gelu_backward, []),
    (aten.gelu_backward.default, "gx", tanh_gelu_backward, {"approximate": "tanh"}),
    (aten.pow.Tensor_Scalar, "x", lambda R, x: R(x * x) * x, [3]),
    (aten.pow.Tensor_Scalar, "p", lambda R, x: 1 / R(x * x), [-2]),
    (aten.pow.Tensor_Scalar, "w", lambda R, x: x ** R(f32(0.3)), [0.3]),
    (aten.pow.Scalar, "x", lambda R, x: R(f32(1.003)) ** (x * 16), lambda x: (1.003, x * 16)),
    (aten._softmax_backward_data.default, "gy", softmax_backward, lambda g, y: (g, y, 1, g.dtype)),
    (
        aten._log_softmax_backward_data.default,
        "gl",
        lambda R, g, y: fma(-y.exp(), g.sum(1, keepdim=True), g),
        lambda g, y: (g, y, 1, g.dtype),
    ),
    (aten.native_layer_norm_backward.default, "gx", layer_norm_backward, of_layer_norm),
    (aten.cumsum.default, "g", running(torch.add), [1]),
    (aten.cumprod.default, "n", running(torch.mul), [1]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("op", "data", "formula", "rest"), FORMULAS, ids=[str(each[0]) for each in FORMULAS])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_cudas_formulas_are_rounding(verdict, op, data, formula, rest, dtype):
    tensors = [DATA[letter](torch.randn(8, 100)).to(dtype) for letter in data]
    got = formula(lambda x: x.to(dtype).float(), *(x.float() for x in tensors)).to(dtype)
    args = rest(*tensors) if callable(rest) else tensors + (rest if isinstance(rest, list) else [])

    def judged(got):
        results = (got, None, None) if len(op._schema.returns) > 1 else got
        return verdict(op, results, *args, **(rest if isinstance(rest, dict) else {}))

    assert judged(got) == "rounding"
    if dtype == F32:
        assert judged(got * 1.01) == "not-rounding"
