"""What `reproducible` picks where devices pick differently: among ties, NaNs, and writes to one place."""

# ruff: noqa: E402

import math

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional as F

from tests.pytorch.reproducing.op_cases import WAYS, bits

NAN = math.nan
ROWS = [[1, 3, 3, 1, 2, 3], [0.0, -0.0, 0.0, -0.0, 0.0, -0.0], [2, NAN, -math.inf, -NAN, 2, math.inf], [-1] * 6]


@pytest.fixture(params=WAYS, ids=["plain", "without float64", "adversary"])
def way(request):
    return request.param


def in_order(row, descending=False):
    """Python's sort is stable in both directions."""
    return sorted(
        range(len(row)), key=lambda i: (True, 0) if math.isnan(row[i]) else (False, row[i]), reverse=descending
    )


def first_nan_or(index, row):
    return next((i for i, value in enumerate(row) if math.isnan(value)), index)


def test_the_first_tie_wins_and_nan_is_largest(way):
    up, down = ([in_order(row, descending) for row in ROWS] for descending in (False, True))
    least = [first_nan_or(order[0], row) for order, row in zip(up, ROWS, strict=True)]
    middle = [first_nan_or(order[2], row) for order, row in zip(up, ROWS, strict=True)]
    inputs = [torch.tensor(ROWS, dtype=dtype) for dtype in (torch.float32, torch.bfloat16)]
    with way():
        for x in inputs:
            assert x.argsort(1).tolist() == up
            assert x.sort(1, descending=True).indices.tolist() == down
            assert x.topk(4).indices.tolist() == [order[:4] for order in down]
            assert x.topk(4, largest=False).indices.tolist() == [order[:4] for order in up]
            assert x.argmax(1).tolist() == x.max(1).indices.tolist() == [order[0] for order in down]
            assert x.argmin(1).tolist() == x.min(1).indices.tolist() == least
            assert x.kthvalue(2).indices.tolist() == [order[1] for order in up]
            assert x.median(1).indices.tolist() == middle
            assert x[:2].argmax().item() == 1


def test_integers_tie_in_the_same_way(way):
    with way():
        for dtype in (torch.uint8, torch.int32, torch.int64):
            x = torch.tensor(ROWS[0], dtype=dtype)
            assert x.topk(5).indices.tolist() == in_order(ROWS[0], True)[:5]
            assert (x.argmax().item(), x.argmin().item()) == (1, 0)
            assert x.cummax(0).indices.tolist() == [0, 1, 2, 2, 2, 5]
            assert [each.item() for each in x[:4].mode()] == [1, 3]


def test_pooling_sends_the_gradient_to_the_first_tie(way):
    with way():
        x = torch.tensor([[[1, 1, 0, NAN], [1, 1, NAN, 5]]], requires_grad=True)
        for values, indices in (F.max_pool2d(x, 2, return_indices=True), F.adaptive_max_pool2d(x, (1, 2), True)):
            assert indices.flatten().tolist() == [0, 3]
            assert torch.autograd.grad(values.sum(), x)[0].flatten().tolist() == [1, 0, 0, 1, 0, 0, 0, 0]
        lowest = torch.full((1, 1, 2), -math.inf)
        assert F.max_pool1d(lowest, 2, padding=1, return_indices=True)[1].flatten().tolist() == [0, 1]


def test_of_several_writes_the_last_stays(way):
    places, values, answer = torch.tensor([2, 0, 2, 2, 0]), torch.arange(1.0, 6), [5, 0, 4]
    with way():
        for x, v in ((torch.zeros(3), values), (torch.zeros(3, dtype=torch.int64), values.long())):
            assert x.index_put((places,), v).tolist() == answer
            assert x.index_put((places - 3 * (v > 3),), v).tolist() == answer
            assert x.scatter(0, places, v).tolist() == answer
            assert x.index_copy(0, places, v).tolist() == answer
            assert x.put(places, v).tolist() == answer
        table = torch.zeros(2, 3)
        table[:, places] = values
        table[places // 2, places // 2] = -values
        assert table.tolist() == [[-5, 0, 4], [5, -4, 4]]


def test_additions_at_one_place_have_no_order(way):
    generator = torch.Generator().manual_seed(0)
    places, terms = torch.randint(3, (200,), generator=generator), torch.randn(200, generator=generator)
    order, zeros = torch.randperm(200, generator=generator), torch.zeros(3)
    answer = torch.tensor([math.fsum(terms[places == place].tolist()) for place in range(3)])
    with way():
        for at, values in ((places, terms), (places[order], terms[order])):
            assert zeros.index_add(0, at, values).equal(answer)
            assert zeros.scatter_add(0, at, values).equal(answer)
            assert zeros.index_put((at,), values, accumulate=True).equal(answer)
            assert at.bincount(values).equal(answer)


def test_the_signs_of_nan_and_zero_do_not_show(way):
    nans, zeros = torch.tensor([NAN, -NAN]), torch.tensor([0.0, -0.0])
    with way():
        assert nans.signbit().tolist() == [False, False]
        assert torch.ones(2).copysign(nans).tolist() == [1, 1]
        assert bits([zeros.maximum(zeros.flip(0)), zeros.minimum(zeros.flip(0))]) == bits([torch.zeros(2)] * 2)


def test_casts_to_integers_have_one_answer_out_of_range(way):
    with way():
        assert torch.tensor([NAN, -1e30, 2.9, -2.9]).long().tolist() == [0, -(2**63), 2, -2]
        assert torch.tensor([NAN, 300.0, -1.0]).byte().tolist() == [0, 44, 255]
