"""Views that are inferred for old captures, against those that today's captures record."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

import fpsim.torch  # noqa: E402
from fpsim.torch.captures import layout, old_views, value_search  # noqa: E402
from fpsim.torch.captures.old_views import with_views  # noqa: E402
from fpsim.torch.captures.reading import Capture  # noqa: E402
from fpsim.torch.captures.records import StoredTensor, tensors_in  # noqa: E402
from tests.torch_models import MODELS, adam, build, train_step  # noqa: E402

FIELDS = ("args", "kwargs", "outputs", "mutated")


def changed(records, change):
    def nest(value):
        if isinstance(value, dict):
            return {name: nest(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(nest, value))
        return change(value) if isinstance(value, StoredTensor) else value

    return [replace(record, **{name: nest(getattr(record, name)) for name in FIELDS}) for record in records]


def stripped(records):
    return changed(records, lambda x: replace(x, view=None))


def tensors(record):
    return [x for x in tensors_in([getattr(record, name) for name in FIELDS]) if x.size]


def elements(tensor):
    """The address of each element in its storage."""
    grid = np.indices(tensor.shape).reshape(len(tensor.shape), tensor.size)
    return tensor.view.offset + np.array(tensor.view.strides, int) @ grid


def replayed(records):
    """For each read, the record and the element of its results that last wrote each element, or -1.

    It also checks that what is read is what was last seen at those addresses.
    """
    storages, reads = {}, []

    def cells(x):
        at = elements(x)
        size = x.view.offset + layout.span(x.shape, x.view.strides)
        new = storages.get(x.view.storage, np.zeros((3, 0), np.int64))
        if size > new.shape[1]:
            new = storages[x.view.storage] = np.hstack([new, np.zeros((3, size - new.shape[1]), np.int64)])
        return new, at, value_search.bits(x).ravel().astype(np.int64)

    for record in records:
        for x in record.inputs:
            if x.size and x.position is not None:
                (writers, values, seen), at, got = cells(x)
                held = slice(None) if x.held is None else x.held_part()[0]
                at, got = at[held], got[held]
                assert ((values[at] == got) | (seen[at] == 0)).all(), f"{record.index} {record.op} reads other values"
                values[at], seen[at] = got, 1
                reads.append((record.index, record.op, writers[at] - 1))
        for number, x in enumerate(tensors_in([record.outputs, record.mutated])):
            if x.size:
                (writers, values, seen), at, got = cells(x)
                writers[at], values[at], seen[at] = (
                    (record.index << 40) + (number << 28) + np.arange(x.size) + 1,
                    got,
                    1,
                )
    return reads


def misplaced(inferred, truth):
    """The reads that do not get each element from the write that really made it."""
    pairs = zip(replayed(inferred), replayed(truth), strict=True)
    return [ours[:2] for ours, theirs in pairs if not np.array_equal(ours[2], theirs[2])]


@pytest.fixture
def captured(tmp_path):
    def capture(function, model=None, **options):
        with torch.random.fork_rng(devices=[]), fpsim.torch.capture(tmp_path / "run.fpsim", model, **options):
            torch.manual_seed(0)
            function()
        return [record for record in Capture(tmp_path / "run.fpsim") if not record.is_mark]

    return capture


def storages_of_weights(records):
    return {(x.name, x.view.storage) for r in records for x in tensors(r) if x.role in ("parameter", "buffer")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "plain", "options"),
    [(torch.float32, False, {"fused": True}), (torch.float32, True, {}), (torch.bfloat16, True, {"foreach": True})],
)
@pytest.mark.parametrize("name", MODELS)
def test_training_steps(captured, name, dtype, plain, options):
    model, x = build(name, dtype)
    optimizer = adam(model, **options)
    attention = SDPBackend.MATH if plain else SDPBackend.FLASH_ATTENTION
    with torch.backends.mkldnn.flags(enabled=not plain, allow_tf32=None), sdpa_kernel(attention):
        truth = captured(lambda: [train_step(model, x, optimizer) for _ in range(2)], model)
    inferred = list(with_views(stripped(truth)))
    assert misplaced(inferred, truth) == []
    pairs = [pair for a, b in zip(inferred, truth, strict=True) for pair in zip(tensors(a), tensors(b), strict=True)]
    # The storages match one to one, and each tensor has the same elements of its own, but for one shift.
    shifts = {(a.view.storage, b.view.storage, *np.unique(elements(a) - elements(b))) for a, b in pairs}
    assert len(shifts) == len({each[0] for each in shifts}) == len({each[1] for each in shifts})
    assert all(len(each) == 3 for each in shifts)


def chunks_in_place(x):
    gates = x + 1
    a, b, c, d = gates.unsafe_chunk(4, -1)
    return a.sigmoid_() * b.tanh_() + c.sigmoid_() * d + a * b, gates.sum()


def thin_views(x):
    h = x + 1
    return (
        h[:, 0] * h[:, -1],
        h[..., 3].exp(),
        h.view(len(h), -1, 4, 8)[:, 5].exp(),
        h[:, 1].T.exp(),
        h.flatten()[::64] * 2,
    )


def thin_view_in_place(x):
    h = x + 1
    h[:, 2].mul_(3)
    return h.sum(), h[:, 2].exp()


def held_parts(x):
    h = x + 1
    h[0].neg_()
    return h[torch.tensor([0, 2])], h[:, 1][torch.tensor([1, 2])]


def assigned_slices(x):
    h = x + 1
    h[:, 1:] = x[:, :-1] * 2
    h[:, 0] = 7
    return h.sum()


def one_assigned_element(x):
    h = x + 1
    h[1, 2, 3] = x.sum()
    return h.sum()


def noise_beside_a_result(x):
    return nn.functional.rrelu(x, training=True).sum(), torch.exp(x[0], out=(x + 1)[1])


def filled_in_a_loop(x):
    outputs = torch.zeros_like(x)
    for t in range(1, x.shape[1]):
        outputs[:, t] = nn.functional.dropout(x[:, t], 0.1).exp()
    return outputs.sum()


def filled_from_empty(x):
    table = torch.empty_like(x)
    table[..., 0::2], table[..., 1::2] = x[..., :16].sin(), x[..., :16].cos()
    return table + x


def gradient_of_an_assignment(x):
    h = x.clone().requires_grad_() * 2
    h[1] = h[0].exp()
    (h * x).sum().backward()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 6, 32), torch.float32), ((8, 24, 32), torch.bfloat16)], ids=["strides kept", "packed"]
)
@pytest.mark.parametrize(
    "function",
    [
        chunks_in_place,
        thin_views,
        thin_view_in_place,
        held_parts,
        assigned_slices,
        one_assigned_element,
        noise_beside_a_result,
        filled_in_a_loop,
        filled_from_empty,
        gradient_of_an_assignment,
    ],
)
def test_views_that_only_their_values_place(captured, function, shape, dtype):
    truth = captured(lambda: function(torch.randn(shape, dtype=dtype)))
    assert misplaced(with_views(stripped(truth)), truth) == []


@pytest.mark.slow
def test_slices_of_values_that_mostly_repeat(captured):
    def run():
        x = torch.randn(16, 64, 32).mul(9).bfloat16()
        outputs = torch.zeros_like(x)
        for t in range(64):
            outputs[:, t] = x[:, t].sigmoid()
        outputs.sum()

    truth = captured(run)
    assert misplaced(with_views(stripped(truth)), truth) == []


def test_equal_slices_are_told_apart_only_by_the_write_that_made_them(captured):
    def run():
        steps = [torch.randn(8, 32, requires_grad=True).exp() for _ in range(24)]
        torch.stack(steps, 1)[:, -1].sum().backward()

    truth = captured(run)
    ours, theirs = replayed(with_views(stripped(truth))), replayed(truth)
    assert [set(each[2] >> 28) for each in ours] == [set(each[2] >> 28) for each in theirs]


def test_a_weight_that_is_first_read_in_slices_keeps_one_storage(captured):
    model, x = nn.MultiheadAttention(8, 2), torch.ones(3, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(x, x.cumsum(0), x.cumsum(1))[0].sum().backward()
        optimizer.step()

    truth = captured(lambda: (step(), step()), model)
    inferred = list(with_views(stripped(truth)))
    assert misplaced(inferred, truth) == [] and len(storages_of_weights(inferred)) == 4


def test_a_weight_keeps_its_storage_over_steps_that_were_left_out(captured):
    model, x = build("lstm")
    optimizer = adam(model)
    truth = captured(lambda: [train_step(model, x, optimizer) for _ in range(3)], model, steps=[0, 2])
    assert len(storages_of_weights(with_views(stripped(truth)))) == len(storages_of_weights(truth)) == 6


@pytest.mark.parametrize("version", [1, 2])
def test_stored_files(version):
    capture = Capture(Path(__file__).parents[1] / "samples" / f"capture-v{version}.fpsim")
    records = list(with_views(capture))
    assert stripped(records) == list(capture)
    writers = [set(each >> 40) for _, _, each in replayed(records)]
    sources = [x.source for record in records for x in record.inputs if x.size and x.position is not None]
    assert writers == [{-1 if source is None else source} for source in sources] and any(sources)


def test_it_reads_only_so_far_ahead_and_forgets(captured, monkeypatch):
    monkeypatch.setattr(old_views, "HELD_BACK", 8)
    monkeypatch.setattr(old_views, "REMEMBERED", 16)

    def run():
        x, weight = torch.randn(4), torch.randn(4)
        for _ in range(100):
            x = x * weight

    truth = captured(run)
    unread = iter(stripped(truth))
    next(with_views(unread))
    assert len(list(unread)) == len(truth) - 9
    assert misplaced(with_views(stripped(truth)), truth) == []


@pytest.mark.slow
def test_forged_records_get_views_too(captured):
    functions = chunks_in_place, thin_view_in_place, held_parts, assigned_slices, filled_from_empty
    records = stripped(captured(lambda: [function(torch.randn(8, 24, 32)) for function in functions]))
    pool = [x for record in records for x in tensors(record)]
    chance = random.Random(0)

    def forged(x):
        other = chance.choice(pool)
        return chance.choice(
            [
                *[x] * 4,
                other,
                replace(x, source=other.source),
                replace(x, role=chance.choice(["parameter", "overwritten"]), name="w"),
                replace(x, dtype="uint8"),
                replace(x, strides=(0,) * len(x.shape)),
                replace(x, shape=(2**15, 2**15), strides=(2**15, 1), position=None, held=0),
            ]
        )

    for _ in range(15):
        for record in with_views(changed(records, forged)):
            for x in tensors(record):
                assert len(x.view.strides) == len(x.shape) and 0 <= x.view.offset < layout.STORAGE_ELEMENTS
