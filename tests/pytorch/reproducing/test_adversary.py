"""The adversary changes whatever a device may change, and nothing else."""

import math

import pytest

torch = pytest.importorskip("torch")

from tests.pytorch.reproducing.adversary import adversary  # noqa: E402

F = torch.nn.functional
X, Y = torch.randn(2, 40, 40, generator=torch.Generator().manual_seed(0))
WHOLE = (X * 20).round()
BINS = torch.arange(40) % 3
PRODUCTS = {
    "mm": lambda: X @ Y,
    "bmm": lambda: X[None] @ Y[None],
    "mv": lambda: X @ Y[0],
    "addmm_": lambda: X.clone().addmm_(X, Y, beta=2, alpha=0.5),
    "mm with out": lambda: torch.mm(X, Y, out=torch.empty(0)),
    "convolution": lambda: F.conv1d(X[None], Y[:, :, None]),
}
ROUNDED = PRODUCTS | {
    "sum": lambda: X.sum(0),
    "mean": lambda: X.mean(1, keepdim=True),
    "var": lambda: X.var(1),
    "norm": lambda: X.norm(dim=1),
    "cumsum": lambda: X.cumsum(1),
    "scatter_add": lambda: torch.zeros(3, 40).scatter_add_(0, BINS[:, None].expand(40, 40), X),
    "index_add": lambda: torch.zeros(3, 40).index_add(0, BINS, X),
    "index_put": lambda: torch.zeros(3, 40).index_put_((BINS,), X, accumulate=True),
    "exp": X.exp,
    "pow": lambda: 2**X,
    "softmax": lambda: X.softmax(1),
    "sqrt_": lambda: X.abs().sqrt_(),
    "rsqrt": lambda: X.abs().rsqrt(),
    "div": lambda: X / Y,
    "reciprocal": X.reciprocal,
    "div by a number": lambda: X / 7,
    "add with alpha": lambda: X.add(Y, alpha=0.3),
    "addcmul": lambda: X.addcmul(X, Y, value=0.3),
    "lerp": lambda: X.lerp(Y, 0.3),
}
EXACT = {
    "add and mul": lambda: X * Y + X - 0.1,
    "a product of small integers": lambda: WHOLE @ WHOLE,
    "a sum of integers": lambda: WHOLE.sum() + WHOLE.cumsum(0),
    "an exact root": lambda: (WHOLE * WHOLE).sqrt(),
    "an exact quotient": lambda: WHOLE * 3 / torch.tensor(3.0),
    "integer division": lambda: WHOLE.long() // 7,
    "a stable sort": lambda: WHOLE.sort(stable=True).indices,
    "distinct maxima": lambda: X.argmax() + X.max(1).indices + X.topk(3).indices.T + X.max().long(),
    "pooling": lambda: F.max_pool2d(X[None], 3, 2, 1, ceil_mode=True, return_indices=True)[1],
    "distinct writes": lambda: X.index_put((X > 0,), torch.tensor(1.0)).scatter(1, X.argsort(), Y),
    "draws": lambda: torch.manual_seed(0) and (X @ Y).isnan() + torch.rand(40),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", ROUNDED)
def test_it_changes_what_rounds_but_not_by_much(name, inference):
    native = ROUNDED[name]()
    with torch.inference_mode(inference), adversary():
        changed = ROUNDED[name]()
    tolerance = 0.02 if name in PRODUCTS else 1e-6
    assert changed.shape == native.shape and 0 < (changed - native).abs().max() < tolerance * native.abs().max()


@pytest.mark.parametrize("name", EXACT)
def test_it_leaves_exact_results_alone(name):
    with adversary():
        result = EXACT[name]()
    assert torch.equal(result, EXACT[name]())


def test_it_breaks_ties_and_duplicate_writes_the_other_way():
    ones, first = torch.ones(4), torch.zeros(4, dtype=torch.long)

    def choices():
        pooled = F.max_pool2d(ones.view(1, 2, 2), 2, return_indices=True)[1]
        found = [ones.argmax(), ones.min(0).indices, ones.sort().indices[0], pooled]
        return [int(index) for index in found]

    def winners():
        values = torch.arange(4.0)
        writes = ones.scatter(0, first, values), ones.index_put((first,), values), ones.index_copy(0, first, values)
        return [int(written[0]) for written in writes]

    assert (choices(), winners()) == ([0] * 4, [3] * 3)
    top = ones.topk(1).indices
    with adversary():
        assert (choices(), winners()) == ([3] * 4, [0] * 3) and ones.topk(1).indices != top


def test_its_casts_saturate():
    x = torch.tensor([1e30, -math.inf, math.nan, -2.5])
    with adversary():
        assert x.long().tolist() == [2**63 - 1, -(2**63), 0, -2]
        assert torch.empty(4, dtype=torch.int32).copy_(x).tolist() == [2**31 - 1, -(2**31), 0, -2]


def test_it_has_float64_and_true_division_only_if_asked():
    for make in (X.double, lambda: torch.ones(1, dtype=torch.float64), lambda: torch.tensor(1, dtype=torch.float64)):
        with adversary(), pytest.raises(TypeError, match="no float64"):
            make()
    with adversary(float64=True):
        quotient, total, root = X / Y, X.double() @ Y.double().exp(), X.double().abs().sqrt()
    assert torch.equal(quotient, X / Y) and not torch.equal(root, X.double().abs().sqrt())
    assert 0 < (total - X.double() @ Y.double().exp()).abs().max() < 1e-12
