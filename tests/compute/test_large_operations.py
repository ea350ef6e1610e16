"""An operation's memory follows its inputs and its result, and a limit is met before any work."""

import weakref

import numpy as np
import pytest

import fpsim
from fpsim.array.compiled.loader import forced
from fpsim.cli.main import run
from fpsim.compute.operations import program
from fpsim.compute.operations.registry import OPERATIONS, prepare, result_shape
from fpsim.diagnosis.noise import program_estimate
from tests.memory import no_collector, peak_of
from tests.oracles import normal

BLOCKED = {
    "attention": ([(2, 50, 4), (2, 40, 4), (2, 40, 3)], {}),
    "causal attention": ([(50, 4)] * 3, {"causal": True}),
    "masked attention": ([(2, 50, 4)] * 3, {"mask": normal((50, 50)) > 0.5}),
    "attention with one row of mask": ([(50, 4)] * 3, {"mask": normal(50)}),
    "conv2d": ([(2, 4, 11, 9), (6, 2, 3, 2), 6], {"stride": (2, 1), "padding": 1, "groups": 2}),
}


def peak_bytes(function):
    """The most memory that a call takes, apart from loading mpmath and compiled loops."""
    assert fpsim.evaluate("softmax", [1.0]).confirmation.agrees
    with forced(False):
        return peak_of(function)[1]


@pytest.mark.parametrize("op", ["softmax", "layer_norm", "norm", lambda x: x * x])
def test_inputs_are_freed_with_the_result(op):
    with no_collector():
        result = fpsim.evaluate(op, np.arange(1, 25).reshape(3, 8) / 7, arithmetic="binary32")
        assert np.any(result.storage_error) and result.confirmation.agrees
        stored = weakref.ref(result._operation.inputs[0])
        del result
        assert stored() is None


@pytest.mark.parametrize("order", ["sequential", "atomic", "tensor-core"])
@pytest.mark.parametrize("case", BLOCKED)
def test_blocks_change_no_bit(case, order, monkeypatch):
    shapes, options = BLOCKED[case]
    op = "conv2d" if case == "conv2d" else "attention"
    inputs = [np.float32(normal(shape, seed)) for seed, shape in enumerate(shapes)]
    whole = fpsim.evaluate(op, *inputs, order=order, seed=3, **options)
    errors = whole.error
    monkeypatch.setattr(program, "BLOCK_ELEMENTS", 500)
    blocked = fpsim.evaluate(op, *inputs, order=order, seed=3, **options)
    assert np.array_equal(blocked.bits, whole.bits) and np.allclose(blocked.error, errors, rtol=0, atol=1e-13)
    assert blocked.confirmation.agrees and blocked.confirmation.checked


@pytest.mark.slow
def test_attention_never_holds_all_its_scores(monkeypatch):
    monkeypatch.setattr(program, "BLOCK_ELEMENTS", 2**13)
    monkeypatch.setattr("fpsim.compute.programs.reference.MPMATH_OUTPUTS", 1)
    q = np.float32(normal((1500, 2)))

    def report():
        result = fpsim.evaluate("attention", q, q, q, causal=True, order="pairwise")
        assert result.confirmation.agrees and abs(result.error).max() < 1e-4
        assert fpsim.diagnose("attention", q, q, q, got=result.value, causal=True).verdict == "rounding"

    assert peak_bytes(report) < 4 * len(q) ** 2


@pytest.mark.slow
def test_diagnosing_a_norm_takes_a_few_copies_of_its_input():
    x = np.random.default_rng(0).random(4_000_000, dtype=np.float32)
    verdicts = []
    peak = peak_bytes(lambda: verdicts.append(fpsim.diagnose("norm", x, got=np.linalg.norm(x)).verdict))
    assert verdicts == ["rounding"] and peak < 12 * x.nbytes


@pytest.mark.parametrize("op", ["norm", "var", "softmax", "layer_norm"])
def test_noise_is_the_same_in_stretches(op, monkeypatch):
    x = np.float32(np.sort(normal((3, 700))) + 1)
    got = fpsim.evaluate(op, x).value
    whole = fpsim.diagnose(op, x, got=got).tolerance.elementwise
    monkeypatch.setattr(program_estimate, "SEGMENT_ELEMENTS", 100)
    monkeypatch.setattr(program_estimate, "SHORTEST_SEGMENT", 10)
    assert np.allclose(fpsim.diagnose(op, x, got=got).tolerance.elementwise, whole, rtol=1e-6, atol=0)


@pytest.mark.parametrize("op", sorted(OPERATIONS.keys() - {"scatter_add"}))
def test_a_result_s_shape_follows_from_the_inputs_shapes(op):
    shapes = OPERATIONS[op].input_shapes(5)
    assert result_shape(op, *shapes) == np.shape(prepare(op, *map(normal, shapes)).solve(0)[0])


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("evaluate softmax --shape 11000x10000", "outputs to compare"),
        ("evaluate softmax --shape 5000x5000 --format fp64", "256-bit reference"),
        ("evaluate layer_norm --shape 4000x4000 --json", "outputs for --json"),
        ("evaluate var --shape 900000000", "elements in an input"),
        ("evaluate conv2d --shape 8x64x512x512 --shape 64x64x3x3", "outputs in a product"),
        ("evaluate conv2d --shape 1x512x300x300 --shape 512x512x3x3", "multiplications"),
        ("evaluate attention --shape 40000x64 --shape 40000x64 --shape 40000x64", "multiplications"),
        ("evaluate linear --shape 9000x9000 --shape 9000x9000", "outputs in a product"),
        ("matmul --shape 4000x10x4000 --json", "outputs for --json"),
        ("reduce -n 2x200000000 --axis 0", "outputs to compare"),
        ("reduce -n 1e9 --order sorted --format fp64", "terms for order sorted"),
        ("sweep -n 1e9 --order atomic --rounding stochastic", "terms for order atomic"),
        ("sweep --op conv2d -n 10 -n 1e8", "too many"),
    ],
)
def test_a_command_is_refused_from_its_shapes(line, limit, capsys, monkeypatch):
    monkeypatch.setattr("fpsim.data.generators.Generated._as_source", lambda self: pytest.fail("it began the work"))
    assert run(line.split()) == 2
    errors = capsys.readouterr().err
    assert limit in errors and errors.count("\n") == 1
