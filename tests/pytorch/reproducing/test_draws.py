"""Random draws under `reproducible`: their statement in integers, their distributions, and their generators."""

# ruff: noqa: E402

import math

import pytest

torch = pytest.importorskip("torch")

from torch import distributions as d
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fpsim import rng
from fpsim.torch import reproducible
from tests.pytorch.reproducing.op_cases import DRAWS, WAYS, bits

COUNT = 20_000


def words(count, seed=5):
    """Those of the first call after seeding. Its key is the generator's first integer."""
    key = torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed)).item()
    return [rng.word(key, i) for i in range(count)]


def seeded(draw, seed=5):
    torch.manual_seed(seed)
    return draw()


def first_above(pick, ends):
    return next(i for i, end in enumerate(ends) if end > pick % ends[-1])


def test_a_draw_equals_its_statement_in_integers():
    some, weights = words(40), torch.tensor([0.25, 0, 1, 0.5])
    statements = [
        (lambda: torch.rand(5, 8), [(w >> 40) / 2**24 for w in some]),
        (lambda: torch.rand(40, dtype=torch.float64), [(w >> 11) / 2**53 for w in some]),
        (lambda: torch.empty(40).uniform_(-2, 2), [(w >> 40) / 2**22 - 2 for w in some]),
        (lambda: torch.randint(-3, 1000, (40,)), [(w >> 1) % 1003 - 3 for w in some]),
        (lambda: torch.empty(40, dtype=torch.int64).random_(), [w % 2**63 for w in some]),
        (lambda: torch.empty(40, dtype=torch.int64).random_(-5, None), [w % (2**63 + 5) - 5 for w in some]),
        (lambda: torch.empty(40, dtype=torch.uint8).random_(), [(w >> 1) % 256 for w in some]),
        (lambda: torch.empty(40).bernoulli_(0.3), [w >> 11 < int(0.3 * 2**53) for w in some]),
        (lambda: torch.full((40,), 0.375).bernoulli(), [w >> 61 < 3 for w in some]),
        (lambda: F.dropout(torch.ones(40), 0.75), [4 * (w >> 62 == 0) for w in some]),
        (lambda: torch.randperm(40), sorted(range(40), key=lambda i: some[i] ^ 2**63)),
        (lambda: weights.multinomial(40, True), [first_above(w >> 1, [n << 31 for n in (1, 1, 5, 7)]) for w in some]),
    ]
    with reproducible():
        for draw, statement in statements:
            assert seeded(draw).flatten().tolist() == statement


def test_a_long_draw_goes_on_with_the_same_stream():
    with reproducible():
        drawn = seeded(lambda: torch.rand(70_000))
    assert drawn.tolist() == [(w >> 40) / 2**24 for w in words(70_000)]


def test_normal_draws_are_box_and_mullers():
    with reproducible():
        drawn = seeded(lambda: torch.randn(500))
    radii = [math.sqrt(-2 * math.log((w >> 40 | 1) / 2**24)) for w in words(500)]
    sines = [math.sin(2 * math.pi * (w >> 8 & 2**24 - 1) / 2**24) for w in words(500)]
    assert drawn.tolist() == pytest.approx([r * s for r, s in zip(radii, sines, strict=True)], rel=5e-7)


def test_every_way_gives_the_same_draws():
    x, results = seeded(lambda: torch.rand(4, 5)), []
    for way in WAYS:
        with way():
            results.append({name: bits(seeded(lambda draw=draw: draw(x))) for name, draw in DRAWS.items()})
    assert results[0] == results[1] == results[2]


def sampler(kind, *parameters):
    return lambda: kind(*parameters).sample((COUNT,))


def filler(fill, *arguments):
    return lambda: fill(torch.empty(COUNT), *arguments)


SAMPLERS = {
    "uniform": sampler(d.Uniform, -1.0, 3.0),
    "normal": sampler(d.Normal, 2.0, 0.5),
    "normal in bfloat16": lambda: torch.randn(COUNT, dtype=torch.bfloat16),
    "normal in float64": lambda: torch.randn(COUNT, dtype=torch.float64),
    "log-normal": filler(torch.Tensor.log_normal_, 0.5, 2),
    "truncated normal": filler(nn.init.trunc_normal_, 0, 1, -0.5, 1),
    "exponential": sampler(d.Exponential, 3.0),
    "cauchy": sampler(d.Cauchy, 1.0, 2.0),
    "laplace": sampler(d.Laplace, 0.0, 1.0),
    "gumbel": sampler(d.Gumbel, 0.0, 1.0),
    "geometric": filler(torch.Tensor.geometric_, 0.2),
    "bernoulli": sampler(d.Bernoulli, 0.1),
    "categorical": sampler(d.Categorical, torch.tensor([0.1, 0, 0.6, 0.3])),
    "second without replacement": lambda: torch.tensor([0.1, 0, 0.6, 0.3]).expand(COUNT, 4).multinomial(2)[:, 1],
    "rrelu": lambda: F.rrelu(-torch.ones(COUNT), training=True),
    **{f"gamma {shape}": sampler(d.Gamma, shape, 2.0) for shape in (0.2, 1.0, 1e5)},
    "beta": sampler(d.Beta, 0.4, 2.0),
    "student": sampler(d.StudentT, 3.0),
    **{f"poisson {rate}": sampler(d.Poisson, rate) for rate in (0.3, 4.5, 300.0)},
    **{f"binomial {count}": sampler(d.Binomial, count, torch.tensor(0.3)) for count in (2, 100)},
}


@pytest.mark.slow
def test_draws_have_the_distributions_of_pytorchs_own():
    """By Kolmogorov and Smirnov's test of two samples, at a level of 1 in 10,000."""
    with reproducible():
        samples = {name: seeded(sample) for name, sample in SAMPLERS.items()}
    for name, sample in SAMPLERS.items():
        native = seeded(sample)
        assert (samples[name].dtype, samples[name].shape) == (native.dtype, native.shape)
        ours, theirs = samples[name].double().sort().values, native.double().sort().values
        points = torch.cat([ours, theirs])
        gaps = torch.searchsorted(ours, points, right=True) - torch.searchsorted(theirs, points, right=True)
        assert gaps.abs().max() / COUNT < 2.23 * math.sqrt(2 / COUNT), name


def test_certain_outcomes_are_certain():
    with reproducible():
        assert torch.binomial(torch.tensor([9.0, 9, 0]), torch.tensor([0.0, 1, 0.5])).tolist() == [0, 9, 0]
        assert torch.poisson(torch.zeros(2)).tolist() == [0, 0]
        assert torch.tensor([0.0, 1]).bernoulli().tolist() == [0, 1]
        assert F.dropout(torch.ones(2), 1.0).tolist() == [0, 0]
        assert torch.rand(5000, dtype=torch.bfloat16).max() < 1


def test_orthogonal_weights_are_orthogonal():
    with reproducible():
        w = nn.init.orthogonal_(torch.empty(12, 30), gain=2)
    torch.testing.assert_close(w @ w.T, 4 * torch.eye(12))


def test_a_draw_does_not_depend_on_the_layout():
    with reproducible():
        for fill in (torch.Tensor.normal_, torch.Tensor.uniform_, torch.rand_like, lambda x: F.dropout(x.fill_(1))):
            layouts = torch.empty(4, 6), torch.empty(6, 4).T, torch.empty(4, 12)[:, ::2]
            first, *others = (bits(seeded(lambda x=x, fill=fill: fill(x))) for x in layouts)
            assert others == [first, first]


def test_draws_follow_the_generator():
    with reproducible():
        first = seeded(lambda: torch.randn(9))
        state = torch.get_rng_state()
        second = torch.randn(9)
        assert not first.equal(second)
        assert not first.equal(seeded(lambda: torch.randn(9), seed=6))
        torch.set_rng_state(state)
        own = torch.Generator().manual_seed(5)
        assert torch.randn(9, generator=own).equal(first)
        with torch.random.fork_rng():
            torch.rand(3)
        assert torch.randn(9).equal(second)
        assert torch.randn(9, generator=own).equal(second)


def test_an_explicit_generator_leaves_the_default_one_alone():
    x, own = torch.full((4,), 2.5), {"generator": torch.Generator()}
    state = torch.get_rng_state()
    with reproducible():
        for draw in (torch.poisson, torch._standard_gamma, torch._sample_dirichlet, torch.normal):
            draw(x, **own)
        x.multinomial(2, **own), torch.randperm(4, **own), torch.binomial(x, x / 5, **own)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout_gives_the_same_gradients(reentrant):
    def gradients(call):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 6), nn.Dropout())
        x = torch.randn(5, 6, requires_grad=True)
        call(model, call(model, x)).square().sum().backward()
        return bits([x.grad, [p.grad for p in model.parameters()], torch.rand(3)])

    with reproducible():
        assert gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)) == gradients(lambda f, x: f(x))


def test_bad_parameters_are_rejected_as_natively():
    x = torch.ones(3)
    mistakes = [
        lambda: x.clone().uniform_(1, 0),
        lambda: x.clone().normal_(0, -1),
        lambda: x.long().normal_(),
        lambda: torch.normal(x, -x),
        lambda: x.clone().exponential_(0),
        lambda: x.clone().geometric_(1),
        lambda: x.clone().bernoulli_(2),
        lambda: (x * 2).bernoulli(),
        lambda: x.byte().random_(300),
        lambda: torch.randint(3, 3, (2,)),
        lambda: torch.randperm(-1),
        lambda: x.multinomial(4),
        lambda: (x * 0).multinomial(1),
        lambda: (x / 0).multinomial(1),
        lambda: torch.poisson(-x),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError):
            mistake()
    with reproducible():
        for mistake in mistakes:
            with pytest.raises(RuntimeError):
                mistake()
