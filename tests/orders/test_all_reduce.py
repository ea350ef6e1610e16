"""gloo against real processes, and nccl against ranks that pass messages as its source describes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fpsim
from fpsim import InputError, UnsupportedError
from fpsim.orders.libraries.all_reduce import children
from tests.oracles import normal, same

RANKS = 5


def all_reduce(buffers, order, **options):
    return fpsim.reduce(buffers, axis=0, order=order, **options)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_gloo_equals_real_processes(tmp_path):
    pytest.importorskip("torch")
    cases = [
        (dtype, (ranks, *shape))
        for dtype in ("float16", "bfloat16", "float32", "float64")
        for ranks in range(2, RANKS + 1)
        for shape in ((1,), (3,), (10,), (11,), (257,), (7, 33), (20_011,))
    ]
    # Past two segments of 1 MiB a rank, the chunks' lengths change.
    cases += [("float64", (3, 786_448)), ("float32", (3, 1_572_868))]
    inputs = {
        f"{dtype} {shape}": fpsim.quantize(normal(shape, seed, dtype=np.float64), arithmetic=dtype)
        for seed, (dtype, shape) in enumerate(cases)
    }
    np.savez(tmp_path / "inputs.npz", **inputs)
    script = Path(__file__).with_name("gloo_ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, str(RANKS), tmp_path], env=environment, check=True, timeout=300)
    real = [dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in range(RANKS)]
    for name, buffers in inputs.items():
        simulated = all_reduce(buffers, "gloo", arithmetic=name.split()[0])
        assert simulated.evidence == "hardware"
        assert all(same(simulated.value, sums[name]) for sums in real[: len(buffers)]), name


def passed_round(buffers, ring, chunk):
    """At each step, the rank at place p adds chunk p - step to what its predecessor sent, and sends that on."""
    ranks, length = buffers.shape
    out = np.empty_like(buffers[0])
    grain = 16 // buffers.itemsize
    for start in range(0, length, ranks * chunk):
        if length - start < ranks * chunk:
            chunk = -(-(length - start) // (ranks * grain)) * grain
        parts = [slice(start + j * chunk, start + (j + 1) * chunk) for j in range(ranks)]
        sent = [buffers[rank, parts[place - 1]] for place, rank in enumerate(ring)]
        for step in range(2, ranks + 1):
            sent = [sent[place - 1] + buffers[rank, parts[place - step]] for place, rank in enumerate(ring)]
        for place in range(ranks):
            out[parts[place]] = sent[place]
    return out


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_nccl_s_ring(dtype, ranks):
    size = np.dtype(dtype).itemsize
    ring = [0, *np.random.default_rng(ranks).permutation(range(1, ranks)).tolist()]
    listed = "-".join(map(str, np.roll(ring, 1)))
    for length in (1, 9, 64 * ranks // size, 1001):
        x = normal((ranks, length), length).astype(dtype)
        assert same(all_reduce(x, "nccl").value, passed_round(x, range(ranks), 2**21 // size))
        assert same(all_reduce(x, f"nccl:ring={listed},chunk_bytes=64").value, passed_round(x, ring, 64 // size))
    x = normal((ranks, 3 * 2**14 // size)).astype(dtype)
    shares = [passed_round(share, range(ranks), 2**21 // size) for share in np.split(x, 3, axis=1)]
    assert same(all_reduce(x, "nccl:channels=3").value, np.concatenate(shares))


def test_nccl_s_trees():
    """The trees of 12 and 13 ranks are those that NCCL's source draws."""
    x = normal((13, 2**13))

    def node(rank, *below):
        total = x[rank]
        for child in below:
            total = total + (x[child] if isinstance(child, int) else child)
        return total

    first = node(0, node(8, node(4, node(2, 1, 3), node(6, 5, 7)), node(10, 9, 11)))
    mirrored = node(11, node(3, node(7, node(9, 10, 8), node(5, 6, 4)), node(1, 2, 0)))
    shifted = node(1, node(9, node(5, node(3, 2, 4), node(7, 6, 8)), node(0, node(11, 10, 12))))
    assert same(all_reduce(x[:12], "nccl:algorithm=tree").value, first)
    both = "nccl:algorithm=tree,channels=2"
    assert same(all_reduce(x[:12], both).value, np.concatenate([first[:4096], mirrored[4096:]]))
    assert same(all_reduce(x, both).value[4096:], shifted[4096:])
    for ranks in range(1, 70):
        assert sorted(child for rank in range(ranks) for child in children(rank, ranks)) == list(range(1, ranks))


@pytest.mark.parametrize(("order", "depth"), [("gloo", 7), ("nccl", 7), ("nccl:algorithm=tree", 5)])
def test_bounds_and_evidence(order, depth):
    result = all_reduce(normal((8, 20_000)), order, arithmetic="bfloat16")
    assert result.bounds.depth == depth
    assert np.all(np.abs(result.error) <= np.minimum(result.bound, result.bounds.running.value))
    assert result.evidence == ("hardware" if order == "gloo" else "source")
    assert all_reduce(np.zeros((8, 0)), order).value.shape == (0,)
    one = fpsim.reduce(normal(8), order=order, arithmetic="bfloat16")
    assert one.error != 0 and float(one.why.total) == pytest.approx(one.error)


@pytest.mark.parametrize(
    ("order", "options", "error", "message"),
    [
        ("gloo", {"axis": 1}, UnsupportedError, "axis 0"),
        ("gloo", {"axis": None}, UnsupportedError, "axis 0"),
        ("nccl", {"op": "mean"}, UnsupportedError, "scale the buffers"),
        ("nccl", {"arithmetic": "e4m3"}, UnsupportedError, "e4m3"),
        ("nccl", {"device": "mi300x"}, UnsupportedError, "CUDA"),
        ("nccl:channels=2", {}, UnsupportedError, "40 bytes on 2 channels"),
        ("nccl:algorithm=tree,channels=4", {}, UnsupportedError, "over 2 channels"),
        ("nccl:algorithm=nvls", {}, InputError, "ring or tree"),
        ("nccl:algorithm=tree,ring=0-1-2", {}, InputError, "options of algorithm=ring"),
        ("nccl:ring=0-1-1", {}, InputError, "each rank once"),
        ("nccl:ring=0-1", {}, InputError, "lists 2 ranks, but axis 0 has 3"),
    ],
)
def test_refusals(order, options, error, message):
    with pytest.raises(error, match=message):
        fpsim.reduce(normal((3, 10)), order=order, **{"axis": 0, **options})


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", ["gloo", "nccl", "nccl:channels=4", "nccl:algorithm=tree,channels=2", "nccl:ring=0-3-1-2-7-5-6-4"]
)
@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 2**18), (np.float16, 2**15)])
def test_diagnose_names_the_order_of_ranks_and_still_finds_a_lost_rank(order, dtype, length):
    x = normal((8, length)).astype(dtype)
    got = all_reduce(x, order).value.astype(dtype)
    (finding,) = fpsim.diagnose("sum", x, got=got, axis=0).findings
    assert (finding.verdict, [match.order for match in finding.matches]) == ("rounding", [order])
    got[-100:] -= x[3, -100:]
    assert fpsim.diagnose("sum", x, got=got, axis=0).verdict == "not-rounding"
